"""The Scrapy signals that copima's components send in addition to Scrapy's own."""

# The crawl is blocked. Arguments: `cause`, a key, and `description`, a text for the user or None when the wait ends.
wait_changed = object()
# A request starts or stops waiting without using a connection, so the spider can send another one in its place.
request_suspended = object()
request_resumed = object()
# The client-side rate limit was changed during the run. Argument: `requests_per_second`.
rate_limit_changed = object()
