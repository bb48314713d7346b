"""Reads repositories with Git, and keeps their backups.

A fetch is two requests through the crawl's middlewares (`transport.py`), so it has the same token, connection settings,
rate limit and retries as any other request. The `git` program only reads the pack that they return (`reader.py`).
"""
