"""Sharded crawls on scrapyd nodes, and remote control of a running crawl. This package does not import Scrapy."""
