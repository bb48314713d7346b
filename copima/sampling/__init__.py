"""Draws a simple random sample of projects, for `copima sample`."""
