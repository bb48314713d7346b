"""Erases records, users and text from a mirror, and prevents later crawls from storing them again.

`targets` turns a request into a `Purge`, which `log` saves. `rules` applies the saved purges to one record. `apply`
uses the rules on the stored records, and an item pipeline uses them on those that a crawl fetches.
"""
