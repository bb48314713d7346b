"""Decides which of the default branch's files to fetch or to delete, and stores the fetched ones."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import orjson

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue
from copima.planning.access import FetchOptions
from copima.records import Gap, Record
from copima.steps import downloads
from copima.steps.targets import StreamTarget
from copima.storage.contents import has_blob_id, is_content_intact
from copima.storage.mirror import Mirror
from copima.storage.paths import assign_file_paths, require_relative_path
from copima.storage.streams import StreamTracker
from copima.streams import KeepRecords, StreamKey


class MissingFile(NamedTuple):
    path: str
    blob_id: str
    # Relative to the project's directory.
    stored_path: str


class FileCounts(NamedTuple):
    blob_count: int
    stored_count: int
    missing_count: int


def get_tree_namespace(area_id: str) -> str:
    """Return the staging namespace of a project's tree, separate from its commits. It is also the tree's barrier."""
    return f"{area_id} tree"


def is_file_selected(path: str, options: FetchOptions) -> bool:
    def matches_any(globs: tuple[str, ...]) -> bool:
        texts = (path, path.rpartition("/")[2])
        return any(
            fnmatchcase(path, glob) or any(fnmatchcase(t, glob.removeprefix("**/")) for t in texts) for glob in globs
        )

    return (not options.files_include or matches_any(options.files_include)) and not matches_any(options.files_exclude)


class FileStore:
    def __init__(self, mirror: Mirror, staging: StagingStore, tracker: StreamTracker) -> None:
        self._mirror, self._staging, self._tracker = mirror, staging, tracker
        self.root = mirror.root

    def iterate_entries(self, area_id: str) -> Iterator[Record]:
        return map(orjson.loads, self._staging.iterate_bodies(get_tree_namespace(area_id), "entry"))

    def _get_verification_time(self, target: StreamTarget) -> float:
        return self._tracker.get_verification_time(
            self._tracker.find_current_view(target.key, target.context, target.options)
        )

    def has_damaged_files(self, target: StreamTarget) -> bool:
        directory, verified_at = self._mirror.get_directory(target.area.id), self._get_verification_time(target)
        return not all(
            is_content_intact(directory, record, verified_at) for record in self._mirror.iterate_records(target.key)
        )

    def delete_files(self, area_id: str, retained_paths: Collection[str]) -> None:
        """Delete the stored files whose path is not in `retained_paths`. The history keeps their blob ids."""
        records = list(self._mirror.iterate_records(StreamKey(area_id, "files")))
        kept_files = {record["_file"] for record in records if record["path"] in retained_paths}
        for stored_path in {record["_file"] for record in records} - kept_files:
            self._delete_file(area_id, stored_path)

    def _delete_file(self, area_id: str, stored_path: str) -> None:
        require_relative_path(stored_path)
        path = self._mirror.get_directory(area_id) / stored_path
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            path.unlink()
        with suppress(OSError):
            for directory in path.parents[: stored_path.count("/")]:
                directory.rmdir()

    def plan_files(self, target: StreamTarget, sizes: dict[str, int], batch: ResponseBatch) -> FileCounts:
        """Stage the files of the staged tree that must be fetched. `sizes` has the known sizes by blob id."""
        area_id, options, blob_ids = target.area.id, target.options, {}
        for entry in self.iterate_entries(area_id):
            if entry.get("type") == "blob":
                blob_ids[entry["path"]] = entry["id"]
            elif entry.get("type") == "commit" and is_file_selected(entry["path"], options):
                batch.gaps.append(
                    Gap(*target.key, "unsupported", "a submodule: its files are another repository's", entry["path"])
                )
        if blob_ids or self._tracker.is_confirmation(target.key):
            self.delete_files(area_id, blob_ids)
        directory, max_megabytes = self._mirror.get_directory(area_id), options.max_file_mb or 0
        records = {
            record["path"]: record for record in self._mirror.iterate_records(target.key) if record["path"] in blob_ids
        }
        owned_paths = {record["_file"] for record in records.values()}
        stored_paths = assign_file_paths(
            blob_ids.items(), lambda path, blob_id: path not in owned_paths and _is_occupied(directory, path, blob_id)
        )
        for stored_path in owned_paths.difference(stored_paths.values()):
            self._delete_file(area_id, stored_path)
        verified_at, missing_count = self._get_verification_time(target), 0
        for file in (MissingFile(path, blob_id, stored_paths[path]) for path, blob_id in blob_ids.items()):
            record, path = records.get(file.path, {}), directory / file.stored_path
            is_intact = record.get("_file") == file.stored_path and is_content_intact(directory, record, verified_at)
            if (is_intact and record["id"] == file.blob_id) or (path.is_file() and has_blob_id(path, file.blob_id)):
                mark_stored(area_id, file, path.stat().st_size, batch)
            elif not is_file_selected(file.path, options) and is_intact:  # narrower globs leave the stored version
                batch.effects.append(KeepRecords(target.key, [file.path]))
            elif not is_file_selected(file.path, options):
                path.unlink(missing_ok=True)
            elif sizes.get(file.blob_id, 0) > max_megabytes * downloads.MEGABYTE:
                self.skip_large_file(area_id, file, max_megabytes, batch)
            else:
                batch.staged_values.append(
                    StagedValue(get_tree_namespace(area_id), "missing", file.path, body=orjson.dumps(tuple(file)))
                )
                missing_count += 1
        return FileCounts(len(blob_ids), len(records), missing_count)

    def list_missing_files(self, area_id: str) -> list[MissingFile]:
        namespace = get_tree_namespace(area_id)
        finished_paths = self._staging.get_values(namespace, "stored")
        files = (MissingFile(*orjson.loads(body)) for body in self._staging.iterate_bodies(namespace, "missing"))
        return [file for file in files if file.path not in finished_paths]

    def list_skipped_paths(self, area_id: str) -> set[str]:
        """Return the files that exceed the size limit."""
        stored_paths = self._staging.get_values(get_tree_namespace(area_id), "stored")
        return {path for path, stored_path in stored_paths.items() if not stored_path}

    def install_if_valid(self, area_id: str, file: MissingFile, source: Path, batch: ResponseBatch) -> bool:
        if is_valid := has_blob_id(source, file.blob_id):
            mark_stored(area_id, file, source.stat().st_size, batch)
            downloads.install_file(source, self._mirror.get_directory(area_id) / file.stored_path)
        return is_valid

    def skip_large_file(self, area_id: str, file: MissingFile, max_megabytes: int, batch: ResponseBatch) -> None:
        (self._mirror.get_directory(area_id) / file.stored_path).unlink(missing_ok=True)
        batch.gaps.append(Gap(area_id, "files", *downloads.describe_size_limit(max_megabytes), file.path))
        batch.staged_values.append(StagedValue(get_tree_namespace(area_id), "stored", file.path))


def _is_occupied(directory: Path, stored_path: str, blob_id: str) -> bool:
    """Return True if a user's file is at `stored_path`, or a link or a file is in place of a parent directory."""
    path = directory / stored_path
    if any(each.is_symlink() or each.is_file() for each in path.parents[: stored_path.count("/") - 1]):
        return True
    return os.path.lexists(path) and (path.is_symlink() or not path.is_file() or not has_blob_id(path, blob_id))


def mark_stored(area_id: str, file: MissingFile, size: int, batch: ResponseBatch) -> None:
    namespace = get_tree_namespace(area_id)
    batch.staged_values.append(StagedValue(namespace, "stored", file.path, file.stored_path))
    batch.staged_values.append(StagedValue(namespace, "size", file.blob_id, str(size)))
