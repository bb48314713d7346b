"""The plan of a crawl: its scope, its resources and their filters. This package sends no requests."""
