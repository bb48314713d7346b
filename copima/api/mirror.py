"""Read-only access to a mirror."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from copima.api.types import Area, Coverage, Gap, convert_gap
from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, get_stored_resources
from copima.planning.selection import parse_resource_names
from copima.records import INSTANCE, Record, is_group
from copima.storage import coverage
from copima.storage.gaps import list_gap_lines
from copima.storage.reader import MirrorReader, open_committed_mirror, require_mirror
from copima.storage.state import AreaState
from copima.streams import StreamKey

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

AREA_PATH_FIELD = "_area_path"


class CoverageWarning(UserWarning):
    """The mirror may have fewer records than the server for the resources being read."""


def open_mirror(path: str | os.PathLike[str] = "output") -> Mirror:
    """Open the mirror in the directory `path`. Raise UsageError if there is none."""
    return Mirror(path)


class Mirror:
    """A read-only mirror. It holds no lock and no open file, and each call reads the current state."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        manifest = require_mirror(self.path)
        self.host: str = manifest.host
        self.is_pseudonymized = bool(manifest.pseudonyms)

    def __repr__(self) -> str:
        return f"<Mirror of {self.host} in {self.path}>"

    def list_areas(self) -> list[Area]:
        """Return the groups and projects, by path."""
        areas = _select_areas(open_committed_mirror(self.path), None)
        return [Area(area.id, area.path, "group" if is_group(area.id) else "project") for area in areas if area.id]

    def count_records(self) -> dict[str, int]:
        """Return the number of records of each resource that has any."""
        counts = open_committed_mirror(self.path).state.count_records()
        return {name: counts[name] for name in RESOURCES if name in counts}

    def iterate_records(self, resource: str, area: str | None = None) -> Iterator[Record]:
        """Yield each current record, with `_area_path` added. `area` is a project, or a group with its descendants."""
        reader = open_committed_mirror(self.path)
        resource, areas = RESOURCES[_parse_resource(resource)].file_stem, _select_areas(reader, area)
        statuses = Counter(each.status for each in _iterate_coverage(reader, resource, areas))
        if statuses.keys() - {"complete"}:
            message = f"{resource}: {coverage.describe_coverage(statuses)}. list_coverage() has the details."
            warnings.warn(message, CoverageWarning, stacklevel=2)
        return _iterate_records(reader, resource, [area for area in areas if resource in get_stored_resources(area.id)])

    def list_coverage(self, resource: str | None = None, area: str | None = None) -> list[Coverage]:
        """Return the coverage of each area, for `resource` or else for the default and the requested resources."""
        reader = open_committed_mirror(self.path)
        resources = [_parse_resource(resource)] if resource else coverage.list_reported_resources(reader.state)
        areas = _select_areas(reader, area)
        return [each for name in resources for each in _iterate_coverage(reader, name, areas)]

    def list_gaps(self) -> list[Gap]:
        return list(map(convert_gap, list_gap_lines(open_committed_mirror(self.path).state)))

    def connect_duckdb(self, *views: str, as_of: datetime | None = None) -> DuckDBPyConnection:
        """Return an in-memory database with the requested views of `copima query`, by default all.

        With `as_of`, the views have the records of that time. A time without an offset is in UTC.
        """
        from copima.analysis.columns import list_file_views
        from copima.analysis.models import MODELS
        from copima.analysis.views import connect_to_views

        require_mirror(self.path)  # this registers the resources of the mirror's plugins
        known_views = [*list_file_views(), *(name for name, model in MODELS.items() if model.is_public)]
        if unknown_views := [name for name in views if name not in known_views]:
            raise UsageError(f"There is no view named {unknown_views[0]}. Choose from: {', '.join(known_views)}.")
        as_of = as_of and as_of.replace(tzinfo=as_of.tzinfo or UTC)
        connection, messages = connect_to_views(self.path, views or None, as_of=as_of)
        if messages:
            warnings.warn("\n".join(messages), CoverageWarning, stacklevel=2)
        return connection


def _parse_resource(name: str) -> str:
    (resource,) = parse_resource_names([name], "resource")
    return resource


def _select_areas(reader: MirrorReader, path: str | None) -> list[AreaState]:
    """Return the areas at or below `path`. If it is None, return all, including the root with the instance's lists."""
    areas = sorted((area for area in reader.state.areas.values() if not area.is_removed), key=lambda each: each.path)
    if path is None:
        return areas
    prefix = f"{path.strip('/').lower()}/"
    if not (areas := [area for area in areas if area.id != INSTANCE and f"{area.path.lower()}/".startswith(prefix)]):
        raise UsageError(f"{reader.root} has no group or project {path!r}. list_areas() returns those that it has.")
    return areas


def _iterate_coverage(reader: MirrorReader, resource: str, areas: list[AreaState]) -> Iterator[Coverage]:
    applicable_ids = set(coverage.list_applicable_areas(reader.state, resource))
    for area in (area for area in areas if area.id in applicable_ids):
        stream = coverage.get_coverage(reader.state, area.id, resource)
        seconds = stream.last_full_refresh
        refreshed_at = None if seconds is None else datetime.fromtimestamp(seconds, UTC)
        yield Coverage(area.path, resource, stream.status, stream.detail, refreshed_at)


def _iterate_records(reader: MirrorReader, resource: str, areas: list[AreaState]) -> Iterator[Record]:
    for area in areas:
        if area.id == INSTANCE and resource in AREA_RESOURCES:  # the flat lists repeat the areas' own records
            continue
        stream, record_count = StreamKey(area.id, resource), 0
        expected_count = reader.state.get_file(*stream).record_count
        for record in reader.iterate_records(stream) if expected_count else ():
            record[AREA_PATH_FIELD], record_count = area.path, record_count + 1
            yield record
        if record_count != expected_count:
            message = (
                f"{reader.get_file_path(stream)} has {record_count:,} valid records instead of {expected_count:,}. "
                "If no crawl is running, the file is damaged, and the next sync repairs it."
            )
            warnings.warn(message, CoverageWarning, stacklevel=2)
