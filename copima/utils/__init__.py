"""Utilities that are independent of GitLab and of the mirror."""
