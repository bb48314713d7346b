"""The four steps of a crawl, each in a package with its tasks and handlers, and their shared code."""
