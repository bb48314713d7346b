"""The Scrapy components that the user has added in the settings."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

from copima.exceptions import UsageError
from copima.spiders.settings import ITEM_PIPELINES, PSEUDONYM_PRIORITY, WRITE_PRIORITY
from copima.user_code import get_object_name, list_classes_in_traceback

COMPONENT_KINDS = {
    "ITEM_PIPELINES": "pipeline",
    "DOWNLOADER_MIDDLEWARES": "downloader middleware",
    "SPIDER_MIDDLEWARES": "spider middleware",
    "EXTENSIONS": "extension",
    "DOWNLOAD_HANDLERS": "download handler",
    "ADDONS": "add-on",
}


def _iterate_components(settings: BaseSettings) -> Iterator[tuple[str, Any]]:
    """Yield the setting, and the class or import path, of each enabled component."""
    for name in COMPONENT_KINDS:
        for key, value in settings.getdict(name).items():
            if value is not None:
                yield name, value if name == "DOWNLOAD_HANDLERS" else key


def require_importable_components(settings: BaseSettings) -> None:
    for name, path in _iterate_components(settings):
        try:
            load_object(path)
        except Exception as error:
            raise UsageError(
                f"{name}: {path} cannot be loaded ({type(error).__name__}: {error}). "
                "Check the import path, and that its directory is in PYTHONPATH."
            ) from None


def find_user_component(settings: BaseSettings, error: BaseException) -> str | None:
    """Return a phrase such as "the pipeline mine.Filter" if `error` comes from one of the user's components."""
    descriptions = {}
    for name, path in _iterate_components(settings):
        with suppress(Exception):  # a component that cannot be loaded has not run
            if not (class_name := get_object_name(component := load_object(path))).startswith("copima."):
                descriptions[component] = f"the {COMPONENT_KINDS[name]} {class_name}"
    return next((descriptions[each] for each in list_classes_in_traceback(error) if each in descriptions), None)


def validate_pipeline_priorities(settings: BaseSettings) -> None:
    for path, priority in settings.getdict("ITEM_PIPELINES").items():
        if (name := get_object_name(load_object(path))) in ITEM_PIPELINES:
            raise UsageError(f"ITEM_PIPELINES: {name} cannot be moved or disabled. Remove the entry.")
        if priority is not None and PSEUDONYM_PRIORITY <= priority <= WRITE_PRIORITY:
            raise UsageError(
                f"ITEM_PIPELINES: {name} has the priority {priority}, which is between pseudonymization and storage. "
                f"Use at most 1000 to run before both, or more than {WRITE_PRIORITY} to run after both."
            )
