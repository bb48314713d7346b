"""The report: one HTML page with the coverage, the group tree and charts."""
