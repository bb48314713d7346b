"""The records that were added, changed and deleted between two times, with their old and new values."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from copima.analysis.columns import list_stored_resources
from copima.analysis.past.mirror import PastRecords, describe_lost_versions
from copima.analysis.past.timeline import PointInTime, find_point_in_time
from copima.analysis.query import WRITERS
from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES
from copima.records import Record
from copima.storage.reader import open_committed_mirror
from copima.streams import StreamKey

# The first of these fields that a record has is its label in a table.
NAME_FIELDS = ("fullPath", "username", "title", "name", "tagName", "path", "user", "body", "ref")


class Difference(NamedTuple):
    change: str
    resource: str
    area: str | None
    key: str
    name: str | None
    # A path such as accessLevel.integerValue. None for an added or deleted record, whose value is the whole record.
    field: str | None
    old: Any
    new: Any
    # When the mirror stored the last change to the record.
    seen_at: str


class MirrorDiff:
    def __init__(self, root: Path, since: datetime, until: datetime | None) -> None:
        if until and until < since:
            raise UsageError("--until is before --since. Swap them.")
        self._mirror = mirror = open_committed_mirror(root)
        self._start = PastRecords(mirror, find_point_in_time(root, mirror.state.header, mirror.manifest, since))
        end = find_point_in_time(root, mirror.state.header, mirror.manifest, until or datetime.now().astimezone())
        self._end = PastRecords(mirror, end, self._start.versions)
        self._lost_count = 0

    def list_warnings(self, resources: Collection[str]) -> list[str]:
        """Return the warnings for the diff of `resources`. Call this after `iterate_differences`."""
        start, end = self._start.point, self._end.point
        warnings = [*dict.fromkeys((*start.warnings, *end.warnings)), *describe_lost_versions(self._lost_count)]
        if names := [name for name in resources if _is_fetched(end, name) and not _is_fetched(start, name)]:
            warnings.append(f"Not yet fetched at {start.timestamp}, so listed as added: {', '.join(names)}.")
        return warnings

    def select_resources(self, names: Collection[str]) -> list[str]:
        resources = list_stored_resources()
        if unknown_names := sorted(set(names).difference(resources)):
            raise UsageError(f"--only: {unknown_names[0]!r} is not a resource. `copima resources --list` has them all.")
        return [name for name in resources if name in names or not names]

    def select_areas(self, paths: Collection[str]) -> set[str] | None:
        """Return the areas that were at or below one of `paths` at either time, or None for all."""
        areas = [
            (key, f"{path.lower()}/") for each in (self._start, self._end) for key, path in each.area_paths.items()
        ]
        area_ids = set()
        for path in paths:
            prefix = path.strip().strip("/").lower() + "/"
            if not (matches := {key for key, area_path in areas if key and area_path.startswith(prefix)}):
                raise UsageError(
                    f"--area: the mirror had no group or project {path!r} at either time. Pass a full path."
                )
            area_ids |= matches
        return area_ids if paths else None

    def iterate_differences(self, resources: Collection[str], area_ids: set[str] | None) -> Iterator[Difference]:
        for resource in resources:
            changed_ids = self._start.list_changed_areas(resource)
            for area_id in sorted(changed_ids, key=lambda each: self._get_path(each) or ""):
                if area_ids is None or area_id in area_ids or resource in AREA_RESOURCES:
                    yield from self._compare_stream(StreamKey(area_id, resource), area_ids)

    def _get_path(self, area_id: str) -> str | None:
        return self._end.area_paths.get(area_id) or self._start.area_paths.get(area_id) or None

    def _compare_stream(self, stream: StreamKey, area_ids: set[str] | None) -> Iterator[Difference]:
        versions, is_area_list = self._start.versions, stream.resource in AREA_RESOURCES
        changes = versions.find_changes(stream, self._start.point.sequence, self._end.point.sequence)
        if is_area_list and area_ids is not None:
            changes = {key: change for key, change in changes.items() if key in area_ids}
        keys_by_hash = {each: key for key, change in changes.items() for each in change[:2] if isinstance(each, int)}
        records = versions.read_versions(stream, keys_by_hash)
        for key, (old_hash, new_hash, timestamp) in sorted(changes.items(), key=lambda item: (len(item[0]), item[0])):
            if any(each is not None and each not in records for each in (old_hash, new_hash)):
                self._lost_count += 1
                continue
            old, new = (None if each is None else records[each] for each in (old_hash, new_hash))
            change = "changed" if old and new else "added" if new else "deleted"
            path, name = self._get_path(key if is_area_list else stream.area_id), _get_name(new or old or {})
            for field, old_value, new_value in _compare_values(old, new):
                yield Difference(
                    change, stream.resource, path, key, name, field or None, old_value, new_value, timestamp
                )


def write_differences(differences: Iterable[Difference], output_format: str, output: TextIO) -> None:
    """Write `differences` to `output`. The format "table" omits the key, the time and whole records."""
    if output_format != "table":
        WRITERS[output_format](list(Difference._fields), map(list, differences), output)
        return
    rows = (
        [difference.change, difference.resource, difference.area, difference.name or difference.key, difference.field]
        + ([difference.old, difference.new] if difference.field else [None, None])
        for difference in differences
    )
    WRITERS[output_format](["change", "resource", "area", "record", "field", "old", "new"], rows, output)


def _is_fetched(point: PointInTime, resource: str) -> bool:
    return point.coverage is None or bool(point.coverage.get(resource, {}).keys() - {"never_fetched"})


def _get_name(record: Record) -> str | None:
    value = next(filter(None, map(record.get, NAME_FIELDS)), None)
    return _get_name(value) if isinstance(value, dict) else value and str(value).partition("\n")[0][:80]


def _compare_values(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each differing field's path and values. A reference is one value, and an absent field equals null."""
    if isinstance(old, dict) and isinstance(new, dict) and (not path or old.get("id") == new.get("id")):
        for name in old | new:
            yield from _compare_values(old.get(name), new.get(name), f"{path}.{name}" if path else name)
    elif old != new:
        yield path, old, new
