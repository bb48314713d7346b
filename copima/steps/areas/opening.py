"""Detects that an area, or one of its features, has become public.

Its owner may have deleted comments just before, which an incremental sync can miss. They were never public, so
`publish` omits the area's streams until each has been listed in full again.
"""

from collections.abc import Iterable

from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE, Record
from copima.storage.reader import MirrorReader
from copima.streams import StreamKey

LEVEL_FIELDS = ("issuesAccessLevel", "mergeRequestsAccessLevel")


def list_opened_streams(mirror: MirrorReader, fetched_areas: Iterable[Record]) -> list[StreamKey]:
    """Call this before `fetched_areas` replace the stored records."""
    public_areas = {each["id"]: each for each in fetched_areas if each.get("visibility") == "public"}
    stored_areas = (record for name in AREA_RESOURCES for record in mirror.iterate_records(StreamKey(INSTANCE, name)))
    return [
        StreamKey(area.id, resource)
        for stored in (stored_areas if public_areas else ())
        if (area := mirror.state.areas.get(stored["id"])) and area.id in public_areas
        if _has_opened(stored, public_areas[area.id])
        for resource in area.streams
    ]


def _has_opened(stored: Record, fetched: Record) -> bool:
    levels = ([(each.get(name) or {}).get("stringValue") for each in (stored, fetched)] for name in LEVEL_FIELDS)
    has_opened_feature = any(old not in (None, "ENABLED") and new == "ENABLED" for old, new in levels)
    return stored.get("visibility") in ("private", "internal") or has_opened_feature
