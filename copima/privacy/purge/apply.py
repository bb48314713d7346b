"""Applies purges to the stored records. Every step can be repeated after a kill."""

import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from copima.gitlab.resources import AREA_RESOURCES, PARENT_RESOURCES, RESOURCES
from copima.privacy.purge.log import Purge, append_purges, compute_digest, load_finished_purges
from copima.privacy.purge.refs import hash_ref_names
from copima.privacy.purge.rules import PurgeRules, compute_record_digest, get_area_id
from copima.privacy.purge.scanning import Prefilter, list_areas, scan_history
from copima.records import INSTANCE, Record
from copima.storage.cache import delete_cache
from copima.storage.changes import ChangeSet
from copima.storage.directories import DirectoryPlan
from copima.storage.layout import list_file_resources
from copima.storage.mirror import Mirror
from copima.storage.paths import (
    EVIDENCE_DIRECTORY,
    REMOVED_DIRECTORY,
    get_area_directory,
    get_area_slug,
    require_relative_path,
)
from copima.storage.rewrite import Rewrite, rewrite_mirror
from copima.streams import StreamKey

# A key of this form reveals nothing about its record, so the change log keeps it, and reports the deletion under it.
OPAQUE_KEY = re.compile(r"(?:(?:gid://gitlab/[\w:]+/\d+|\d+|[0-9a-f]{40,64}|purged-[0-9a-f]{32})(?: |\Z))+")
DROPPED_ENTRY = b'"change":"dropped"'


def apply_purge(mirror: Mirror, purge: Purge, prefilter: Prefilter | None = None) -> None:
    """Apply `purge` to `mirror`. `prefilter` selects the lines that can change in an area without a purged record."""
    rules = PurgeRules([purge], mirror.manifest.host)
    if purge.is_history_only:
        _purge_history(mirror, rules, {INSTANCE, *purge.area_ids, *purge.record_area_ids})
        return
    if area_ids := purge.area_ids & mirror.state.areas.keys():
        DirectoryPlan(mirror, [], area_ids, may_evict=False).apply()
    _delete_removed_areas(mirror, purge.area_ids)
    record_counts = Counter({StreamKey(a.id, n): s.file.record_count for a, n, s in mirror.state.iterate_streams()})

    def rewrite_record(resource: str, record: Record) -> Record | None:
        if not rules.is_purged(resource, record):
            return rules.erase_fields(resource, record)
        _delete_content(mirror, resource, record)
        return None

    def erase_logged_keys(change_set: ChangeSet) -> ChangeSet:
        return _erase_logged_keys(purge, change_set)

    arguments = rewrite_record, rules.erase_in_key, rules.erase_in_text
    streams = _list_streams({INSTANCE, *purge.record_area_ids})
    rewrite_mirror(mirror, Rewrite(*arguments, rewrite_change_set=erase_logged_keys), streams)
    if rules.applies_to_all_areas:
        rewrite_mirror(mirror, Rewrite(*arguments, prefilter))
    hash_ref_names(mirror.state)
    _count_as_dropped(mirror, purge, record_counts)
    mirror.save_state()


def copy_purges(shard_roots: Iterable[Path], merged: Mirror) -> None:
    """Apply the purges of each shard in `shard_roots` to all records of `merged`, and log them there."""
    if purges := [purge for root in shard_roots for purge in load_finished_purges(root)]:
        for purge in purges:
            apply_purge(merged, purge)
        append_purges(merged.root, [*purges, None])


def erase_dropped_records(mirror: Mirror) -> None:
    """Erase the records that a pipeline or hook has dropped from the history and the removed areas.

    Compaction moves such a record to the history as `dropped`, which marks it for this function.
    """
    if not mirror.state.header.has_record_hooks:
        return
    dropped_ids = {area.id for area in mirror.state.removed_areas} & set(mirror.state.header.scope.dropped_areas)
    scans = (scan_history(mirror, area, lambda lines: DROPPED_ENTRY in lines) for area in list_areas(mirror))
    dropped = [version for scan in scans for version in scan if version.change == "dropped"]
    if not dropped and not dropped_ids:
        return
    delete_cache(mirror.root)
    _delete_removed_areas(mirror, dropped_ids)
    areas = Purge(area_ids={each.record["id"] for each in dropped if each.resource in AREA_RESOURCES} | dropped_ids)
    rules = PurgeRules([areas], mirror.manifest.host)
    for version in dropped:
        rules.add_record(version.resource, version.record)
    _purge_history(mirror, rules, {INSTANCE, *(version.area.id for version in dropped)})


def _list_streams(area_ids: Collection[str]) -> list[StreamKey]:
    return [StreamKey(area_id, resource) for area_id in area_ids for resource in list_file_resources(area_id)]


def _purge_history(mirror: Mirror, rules: PurgeRules, area_ids: Collection[str]) -> None:
    def rewrite_record(resource: str, record: Record) -> Record | None:
        if not rules.is_purged(resource, record):
            return record
        stream = StreamKey(get_area_id(resource, record), resource)
        if "_file" in record and stream.area_id in mirror.state.areas:
            if stream not in current_files:
                current_files[stream] = {record.get("_file") for record in mirror.iterate_records(stream)}
            if record["_file"] not in current_files[stream]:
                _delete_content(mirror, resource, record)
        return None

    current_files: dict[StreamKey, set[object]] = {}
    rewrite_mirror(mirror, Rewrite(rewrite_record, is_history_only=True), _list_streams(area_ids))


def _delete_content(mirror: Mirror, resource: str, record: Record) -> None:
    if not (RESOURCES[resource].is_raw and (name := record.get("_file"))):
        return
    require_relative_path(name)
    for area in (area for area in list_areas(mirror) if area.id == record.get("_area")):
        if not (path := mirror.root / area.directory / name).is_dir():
            path.unlink(missing_ok=True)
        for directory in path.parents[: name.count("/")]:  # a directory's name can be part of the record
            if directory.is_dir() and not any(directory.iterdir()):
                directory.rmdir()


def _delete_removed_areas(mirror: Mirror, area_ids: Collection[str]) -> None:
    """Delete the removed areas in `area_ids`. Their directories contain only files that copima wrote."""
    state = mirror.state
    areas = [area for area in state.removed_areas if area.id in area_ids]
    for area in areas:
        if area.directory.startswith(f"{REMOVED_DIRECTORY}/") and (mirror.root / area.directory).exists():
            shutil.rmtree(mirror.root / area.directory)
        former_directory = mirror.root / get_area_directory(area.path)
        with suppress(OSError):  # a move that recovery has finished leaves its empty directories
            for directory in (former_directory, *former_directory.parents[: area.path.count("/")]):
                if directory.exists():
                    directory.rmdir()
        for path in (mirror.root / EVIDENCE_DIRECTORY).glob(f"{get_area_slug(area.id)}.*"):
            path.unlink()
    if areas:
        state.removed_areas = [area for area in state.removed_areas if area.id not in area_ids]
        mirror.save_state()


def _erase_logged_keys(purge: Purge, change_set: ChangeSet) -> ChangeSet:
    """Return `change_set` with digests for purged keys, since a key can be a branch name or a file path."""
    area_id, resource = change_set.area_id, change_set.resource
    if area_id not in purge.area_ids and area_id not in purge.record_area_ids:
        return change_set

    def erase_key(key: str) -> str:
        is_purged = area_id in purge.area_ids or compute_record_digest(area_id, resource, key) in purge.records
        return f"purged-{compute_digest(key)}" if is_purged and not OPAQUE_KEY.fullmatch(key) else key

    upserts = tuple((erase_key(key), 0 if area_id in purge.area_ids else each) for key, each in change_set.upserts)
    return replace(change_set, upserts=upserts, deletes=tuple(map(erase_key, change_set.deletes)))


def _count_as_dropped(mirror: Mirror, purge: Purge, earlier_counts: Counter[StreamKey]) -> None:
    """Count the purged records as dropped, for `sync` and `verify`, because the server still counts them."""
    header = mirror.state.header
    for area, resource, stream in mirror.state.iterate_streams():
        count = earlier_counts[StreamKey(area.id, resource)] - stream.file.record_count
        if count and _has_own_listing(resource):
            stream.views = tuple(replace(view, dropped_count=view.dropped_count + count) for view in stream.views)
    header.scope.dropped_areas = sorted({*header.scope.dropped_areas, *purge.area_ids})
    header.has_record_hooks = True


def _has_own_listing(resource: str) -> bool:
    return resource in RESOURCES and resource not in PARENT_RESOURCES and not RESOURCES[resource].is_per_parent
