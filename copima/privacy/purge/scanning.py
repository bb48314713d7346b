"""Reads every stored version of the records, including those in histories and in removed areas."""

from collections.abc import Callable, Collection, Iterator
from itertools import batched
from typing import NamedTuple

from copima.gitlab.resources import RESOURCES, get_nesting_depth
from copima.records import Record
from copima.storage.layout import list_file_resources
from copima.storage.lines import decode_object, decode_record, read_lines
from copima.storage.paths import HISTORY
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState

type Prefilter = Callable[[bytes], bool]


class Version(NamedTuple):
    area: AreaState
    resource: str
    record: Record
    # The `change` of a history entry, or None for a line of the resource's own file.
    change: str | None = None


def list_areas(mirror: MirrorReader) -> list[AreaState]:
    return [*mirror.state.areas.values(), *mirror.state.removed_areas]


def scan_area(
    mirror: MirrorReader, area: AreaState, resources: Collection[str] | None = None, prefilter: Prefilter | None = None
) -> Iterator[Version]:
    """Yield parents before their children, and events, which quote both, last.

    A line that `prefilter` rejects is not parsed.
    """
    history = list(scan_history(mirror, area, prefilter))
    names = list_file_resources(area.id) & RESOURCES.keys() if resources is None else resources
    for resource in sorted(names, key=lambda name: (name == "events", get_nesting_depth(name), name)):
        is_stored = area.is_removed or (resource in area.streams and area.streams[resource].file.size)
        for line in _filter_lines(mirror, area, resource, prefilter) if is_stored else ():
            if record := decode_record(line, area.id, resource):
                yield Version(area, resource, record)
        yield from (version for version in history if version.resource == resource)


def scan_history(mirror: MirrorReader, area: AreaState, prefilter: Prefilter | None = None) -> Iterator[Version]:
    for entry in filter(None, map(decode_object, _filter_lines(mirror, area, HISTORY, prefilter))):
        resource, record = str(entry.get("resource")), entry.get("record")
        if resource in RESOURCES and isinstance(record, dict) and RESOURCES[resource].key in record:
            yield Version(area, resource, record, str(entry.get("change")))


def _filter_lines(mirror: MirrorReader, area: AreaState, resource: str, prefilter: Prefilter | None) -> Iterator[bytes]:
    for lines in batched(read_lines(mirror.root / area.get_file_name(resource)), 200, strict=False):
        if not prefilter or prefilter(b"".join(lines)):
            yield from filter(prefilter, lines)
