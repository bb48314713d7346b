"""Connections to servers: proxies, TLS, gateway headers and the HTTP client. This package does not import Scrapy."""
