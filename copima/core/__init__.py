"""Runs tasks to completion and commits their results, independently of any step or resource."""
