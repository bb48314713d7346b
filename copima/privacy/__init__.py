"""Keyed pseudonyms for the users in a mirror.

A record passes through two stages. `records` replaces the identities that it recognizes by syntax or field name, and is
applied once. `known_names` replaces the names of the mirror's known users. It can be applied again to a stored record
when more users are known, and then gives the same result as if they had been known from the start.
"""
