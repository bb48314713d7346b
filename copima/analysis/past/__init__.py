"""Reconstructs the mirror at an earlier time, by reverting the later changes."""
