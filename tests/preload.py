"""The fork server imports this module, so that each command that a test runs starts with its imports done."""

import gc
import pkgutil
from importlib import import_module

import copima

# Not the settings, which each command must import itself, nor DuckDB, whose threads do not survive a fork.
PACKAGES = ("cli", "extensions", "middlewares", "pipelines", "spiders")
LIBRARY_MODULES = (
    *("anyio._backends._asyncio", "httpcore", "pydantic.type_adapter", "pydantic.fields", "typer._adapters"),
    *("twisted.web.http", "scrapy.downloadermiddlewares.stats"),
    *("scrapy.cmdline", "scrapy.extensions.feedexport", "scrapy.extensions.memusage", "scrapy.extensions.closespider"),
)

for name in (*LIBRARY_MODULES, "copima.runner", "copima.download_handler", "copima.scheduler"):
    import_module(name)
for package in PACKAGES:
    for module in pkgutil.walk_packages([f"{copima.__path__[0]}/{package}"], f"copima.{package}."):
        import_module(module.name)
gc.freeze()
