"""Mirror a GitLab instance into a directory of JSONL files. The Python API is described in docs/api.md."""

from importlib import import_module

__version__ = "0.1.0"

# Imported on first use, so that `copima --help` stays fast. __init__.pyi has the same names for type checkers.
_NAMES_BY_MODULE = {
    "copima.api.crawling": ("IncompleteCrawlError", "run_crawl", "run_sync"),
    "copima.api.mirror": ("CoverageWarning", "Mirror", "open_mirror"),
    "copima.api.types": ("Area", "Changes", "Coverage", "Gap", "RunResult"),
    "copima.exceptions": ("CopimaError", "UsageError"),
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = [*_MODULES]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
