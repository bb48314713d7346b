"""scrapyd-deploy builds its egg with this file. All package metadata is in pyproject.toml."""

from setuptools import setup

setup()
