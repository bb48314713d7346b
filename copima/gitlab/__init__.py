"""Builds requests to GitLab and parses its responses. This package does not import Scrapy."""
