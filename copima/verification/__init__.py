"""`copima verify --sample`: compares sampled projects of a mirror with GitLab's REST API.

The crawl reads these resources through GraphQL, so this package shares none of its queries, pagination or parsing.
"""
