"""Describes runs and mirrors to the user: progress, summaries, status, estimates and comparisons."""
