"""The Python API. Import its names from `copima` itself."""
