"""Human-readable views of a mirror: one thread, a search, a static site and the report."""
