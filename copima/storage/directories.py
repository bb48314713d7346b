"""Assigns each group and project a directory, and moves its files when it is moved, removed or restored."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import batched, count
from typing import NamedTuple

from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE, RecordBatch, get_numeric_id, is_group
from copima.storage.changes import ChangeSet
from copima.storage.compaction import compact_mirror, compact_streams
from copima.storage.journal import AreaMove, FileRename, Transaction
from copima.storage.layout import list_file_resources, read_directory_owner
from copima.storage.mirror import Mirror
from copima.storage.paths import (
    DAMAGED_SUFFIX,
    FILES_DIRECTORY,
    MOVING_DIRECTORY,
    REMOVED_DIRECTORY,
    REMOVED_SUFFIX,
    get_area_directory,
    get_area_slug,
)
from copima.storage.reindex import reindex_areas
from copima.storage.rollups import list_rollup_names
from copima.storage.state import AreaState
from copima.storage.views import CrawlInfo
from copima.storage.writer import commit_records
from copima.streams import StreamKey

MOVES_PER_TRANSACTION = 200


class AreaLocation(NamedTuple):
    """An area that exists on the server. `path` is its full path in the output."""

    id: str
    created_at: str | None
    path: str


class DirectoryPlan:
    """Plans each area's directory, and checks for conflicts with the user's files. `apply` performs the moves."""

    def __init__(
        self, mirror: Mirror, found: Sequence[AreaLocation], missing_ids: Collection[str], may_evict: bool
    ) -> None:
        """With `may_evict`, a missing area's directory is reassigned to the area that now has its path."""
        self._mirror, areas = mirror, mirror.state.areas
        self.reused_ids = {new.id for new in found if new.id in areas and not areas[new.id].is_same_area(*new[:2])}
        self._removed_ids = {*missing_ids, *self.reused_ids}
        found_ids = {new.id for new in found}
        absent = [a for a in areas.values() if a.id != INSTANCE and a.id not in found_ids | self._removed_ids]
        taken = set() if may_evict else {area.directory.lower() for area in absent}
        self._targets: dict[str, AreaLocation] = {}
        for location in (*found, *(AreaLocation(a.id, a.created_at, a.path) for a in absent if may_evict)):
            if (directory := get_area_directory(location.path).lower()) not in taken:
                taken.add(directory)
                self._targets[location.id] = location
            elif may_evict and location.id in areas:
                self._removed_ids.add(location.id)
        self._adopted_ids = self._check_targets()
        # The found areas that get a directory.
        self.placed_ids = found_ids & self._targets.keys()

    def _check_targets(self) -> set[str]:
        """Return the areas whose files are already in their new directory, because the state is older than they are."""
        root, areas, adopted_ids = self._mirror.root, self._mirror.state.areas, set()
        owned_directories = {area.directory.lower() for area in areas.values()}
        for location in self._targets.values():
            directory = get_area_directory(location.path)
            if directory.lower() in owned_directories or not os.path.lexists(root / directory):
                continue
            if not (root / directory).is_dir():
                raise _create_conflict_error(self._mirror, directory, location.path)
            names = {f"{resource}.jsonl" for resource in list_file_resources(location.id)}
            if conflicts := names.intersection(path.name for path in (root / directory).iterdir()):
                owner, stored = read_directory_owner(root, directory), areas.get(location.id)
                has_files = stored and any(stream.file.size for stream in stored.streams.values())
                if has_files or not (owner and owner.is_same_area(*location[:2])) or (root / directory).is_symlink():
                    raise _create_conflict_error(self._mirror, f"{directory}/{min(conflicts)}", location.path)
                adopted_ids.add(location.id)
        return adopted_ids

    def apply(self) -> None:
        """Perform the moves. After a kill, this can be repeated with a new plan."""
        mirror, state = self._mirror, self._mirror.state
        self._remove_areas()
        directories = {area_id: get_area_directory(location.path) for area_id, location in self._targets.items()}
        stored = [state.areas[area_id] for area_id in directories.keys() - self._adopted_ids if area_id in state.areas]
        moving = [area for area in stored if area.directory != directories[area.id]]
        # Two areas can swap paths, so all that move go to a temporary directory first.
        aside = [(area, f"{MOVING_DIRECTORY}/{get_area_slug(area.id)}") for area in moving]
        _move_areas(mirror, [(area, target) for area, target in aside if area.directory != target])
        removed = {
            a.id: a for a in state.removed_areas if (new := self._targets.get(a.id)) and a.is_same_area(*new[:2])
        }
        returning = [a for a in removed.values() if a.id not in state.areas and a.id not in self._adopted_ids]
        unindexed_ids = {area.id for area in returning} | self._adopted_ids
        if moving or self._removed_ids:  # the tasks of another step's interrupted crawl may reference these areas
            info, number = mirror.index_info, mirror.index.crawl_number
            info.crawls_by_step = {step: each for step, each in info.crawls_by_step.items() if each == number}
        if unindexed_ids:  # after a kill, the next run completes the index and the change log
            state.header.needs_log_baseline = True
            mirror.save_state()
        _move_areas(mirror, [(area, directories[area.id]) for area in (*moving, *returning)])
        for area_id, location in self._targets.items():
            area = state.areas.setdefault(area_id, AreaState(area_id))
            area.path, area.directory = location.path, directories[area_id]
            area.created_at = location.created_at or area.created_at
        mirror.save_state()
        if unindexed_ids:
            reindex_areas(mirror, [state.areas[area_id] for area_id in unindexed_ids], are_returning=True)
            state.header.needs_log_baseline = False
            mirror.save_state()

    def _remove_areas(self) -> None:
        mirror, moves = self._mirror, []
        used_directories = {area.directory for area in mirror.state.removed_areas}
        for area_id in sorted(self._removed_ids):
            name = get_area_directory(f"{'group-' if is_group(area_id) else ''}{get_numeric_id(area_id)}")
            targets = (f"{REMOVED_DIRECTORY}/{name}{f'~{n}' if n > 1 else ''}" for n in count(1))
            target = next(t for t in targets if t not in used_directories and not os.path.lexists(mirror.root / t))
            moves.append((mirror.state.areas[area_id], target))
        _move_areas(mirror, moves)
        flat_lists = [StreamKey(INSTANCE, resource) for resource in AREA_RESOURCES]
        orphans = {
            key: [row.key for row in mirror.index.iterate_rows(key) if row.hash and row.key not in mirror.state.areas]
            for key in flat_lists
        }
        compact_streams(mirror, {key: keys for key, keys in orphans.items() if keys})


def _create_conflict_error(mirror: Mirror, name: str, area_path: str) -> UsageError:
    return UsageError(
        f"{mirror.root / name} was not written there by copima, and is in the way of the files of {area_path}. "
        "Move it away, or pass another directory as --output."
    )


def _move_areas(mirror: Mirror, moves: Sequence[tuple[AreaState, str]]) -> None:
    for batch in batched(moves, MOVES_PER_TRANSACTION, strict=False):
        transaction, changes, sources = Transaction(), [], [area.directory for area, _ in batch]
        for area, target in batch:
            is_removal = target.startswith(REMOVED_DIRECTORY)
            transaction.moves.append(AreaMove(area.id, area.directory, target, is_removal))
            transaction.renames += _list_renames(mirror, area, target, is_removal)
            streams = [StreamKey(area.id, resource) for resource in area.streams]
            # The move changes the URLs in the area's records, but not their updatedAt.
            transaction.invalidated_streams += streams
            if is_removal:
                changes += [ChangeSet(*key, deletes=_list_stored_keys(mirror, key)) for key in streams]
                mirror.index.delete_area(area.id)
        mirror.commit_transaction(transaction, changes=changes)
        for source in sources:
            with suppress(OSError):
                for directory in (mirror.root / source, *(mirror.root / source).parents[: source.count("/")]):
                    directory.rmdir()


def _list_stored_keys(mirror: Mirror, key: StreamKey) -> list[str]:
    return [row.key for row in mirror.index.iterate_rows(key) if row.position is not None]


def _list_renames(mirror: Mirror, area: AreaState, target: str, is_removal: bool) -> Iterator[FileRename]:
    """Yield the renames of the files of `area`. The user's files, subgroups and projects are not moved."""
    try:
        names = sorted(path.name for path in mirror.root.joinpath(area.directory).iterdir())
    except FileNotFoundError:
        return
    record_files = {f"{resource}.jsonl" for resource in list_file_resources(area.id)}
    rollups = list_rollup_names(mirror, area)
    for name in names:
        plain_name = name.removesuffix(REMOVED_SUFFIX) if area.is_removed else name
        is_content = name.startswith("@") or (name == FILES_DIRECTORY and "files" in area.streams)
        if name in rollups:
            yield FileRename(f"{area.directory}/{name}", None)
        elif is_content or plain_name.removesuffix(DAMAGED_SUFFIX) in record_files:
            new_name = f"{target}/{plain_name}{REMOVED_SUFFIX if is_removal and plain_name in record_files else ''}"
            if os.path.lexists(mirror.root / new_name):
                raise _create_conflict_error(mirror, new_name, area.path)
            yield FileRename(f"{area.directory}/{name}", new_name)


def copy_area_records(mirror: Mirror, crawl: CrawlInfo) -> None:
    """Copy each area's record from the root's flat list into its directory."""
    for resource in AREA_RESOURCES:
        records = (
            each for each in mirror.iterate_records(StreamKey(INSTANCE, resource)) if each["id"] in mirror.state.areas
        )
        for batch in batched(records, 500, strict=False):
            commit_records(mirror, crawl, [RecordBatch(record["id"], resource, [record]) for record in batch])
    compact_mirror(mirror, {})
    copies = (stream for area, name, stream in mirror.state.iterate_streams() if area.id and name in AREA_RESOURCES)
    if repaired := [stream for stream in copies if stream.gaps]:
        for stream in repaired:
            stream.set_gaps([])
        mirror.save_state()
