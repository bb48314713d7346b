"""Builds a data set from the public records of a mirror."""
