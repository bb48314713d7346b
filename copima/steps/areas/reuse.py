"""Consecutive runs of different steps share a discovery. A repeated step runs a new discovery."""

import time

from msgspec import Struct

from copima.core.session import JobDefinition
from copima.planning.access import AccessContext
from copima.planning.saved import SavedPlan, select_scope_options
from copima.storage.index import RecordIndex

MAX_DISCOVERY_AGE_SECONDS = 3600


class LatestDiscovery(Struct):
    # The crawl under whose number the index has the areas, or 0 while a discovery is moving them.
    crawl_number: int = 0
    access: AccessContext | None = None
    scopes: list[SavedPlan] = []
    finished_at: float = 0
    # The steps that have used this discovery.
    steps: set[str] = set()
    record_processors: tuple[str, ...] = ()


def _list_scopes(definition: JobDefinition) -> list[SavedPlan]:
    return [select_scope_options(plan) for plan in definition.plans]


def save_discovery(index: RecordIndex, definition: JobDefinition) -> None:
    scopes = _list_scopes(definition)
    index.save_value(
        LatestDiscovery(
            index.crawl_number, definition.access, scopes, time.time(), definition.steps, definition.record_processors
        )
    )


def adopt_discovery(index: RecordIndex, definition: JobDefinition, crawl_number: int) -> bool:
    """Copy the latest discovery's areas to the crawl `crawl_number`. Return False if it must discover them itself."""
    latest = index.load_value(LatestDiscovery) or LatestDiscovery()
    is_same_scope = (latest.access, latest.scopes) == (definition.access, _list_scopes(definition))
    is_same_scope &= latest.record_processors == definition.record_processors  # processors can drop areas
    is_recent = 0 <= time.time() - latest.finished_at < MAX_DISCOVERY_AGE_SECONDS
    if not (is_same_scope and is_recent and definition.steps.isdisjoint({"areas", *latest.steps})):
        return False
    if not (areas := index.list_discovered_areas(latest.crawl_number)):
        return False
    index.set_discovered_areas(crawl_number, areas)
    latest.crawl_number, latest.steps = crawl_number, latest.steps | definition.steps
    index.save_value(latest)
    return True
