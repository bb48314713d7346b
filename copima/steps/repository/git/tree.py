"""Reads the default branch's tree and the contents of its files from a fetched repository."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from copima.git.output import TreeEntry, parse_tree
from copima.git.repository import LOSSLESS, TemporaryRepository
from copima.steps import downloads
from copima.steps.repository.files import MissingFile, get_tree_namespace, mark_stored
from copima.steps.repository.git.clones import BatchWriter, ClonePool
from copima.steps.repository.git.records import convert_tree_entry
from copima.steps.repository.refs import RepositoryRefs
from copima.steps.repository.tree import EmitTree, TreeUpdater, stage_entry, stage_size
from copima.steps.targets import StreamTarget
from copima.storage.paths import is_safe_name
from copima.utils import filesystem

MAX_BLOB_BATCH_BYTES, MAX_BLOB_BATCH_COUNT = 64 * downloads.MEGABYTE, 2000
MAX_ATTRIBUTES_BYTES = 10 * downloads.MEGABYTE


def apply_repository_settings(repository: TemporaryRepository, entries: Iterable[TreeEntry]) -> bool:
    """Use HEAD's .gitattributes files and .mailmap, as Gitaly does. Return True if it has a .mailmap."""
    paths, blob_ids, has_mailmap = [], [], False
    for entry in (entry for entry in entries if entry.type == "blob"):
        if entry.path == b".mailmap":
            repository.set_mailmap(entry.id)
            has_mailmap = True
        elif entry.path.rpartition(b"/")[2] == b".gitattributes" and (entry.size or 0) <= MAX_ATTRIBUTES_BYTES:
            names = entry.path.decode(errors=LOSSLESS).split("/")
            if all(map(is_safe_name, names)):
                paths.append(names)
                blob_ids.append(entry.id)
    for names, content in zip(paths, repository.iterate_blobs(blob_ids), strict=True):
        repository.add_attributes_file(names, content)
    return has_mailmap


def write_blobs(repository: TemporaryRepository, blob_ids: dict[Path, str], temporary_path: Path) -> None:
    """Store each blob under its path."""
    for path, content in zip(blob_ids, repository.iterate_blobs(list(blob_ids.values())), strict=True):
        with filesystem.open_private(temporary_path) as file:
            file.write(content)
        downloads.install_file(temporary_path, path)


def _batch_files(files: Iterable[MissingFile], sizes: dict[str, int]) -> Iterator[list[MissingFile]]:
    batch, byte_count = list[MissingFile](), 0
    for file in files:
        if batch and (byte_count + sizes[file.blob_id] > MAX_BLOB_BATCH_BYTES or len(batch) >= MAX_BLOB_BATCH_COUNT):
            yield batch
            batch, byte_count = [], 0
        batch.append(file)
        byte_count += sizes[file.blob_id]
    if batch:
        yield batch


@dataclass
class TreeReader:
    updater: TreeUpdater
    pool: ClonePool
    repository: TemporaryRepository
    area_directory: Path
    streams: dict[str, StreamTarget]
    refs: RepositoryRefs
    writer: BatchWriter

    async def read_tree(self, listing: IO[bytes]) -> None:
        """Read the tree from `listing`, the output of TREE_COMMAND for the default branch."""
        area_id, writer = self.refs.area_id, self.writer
        if not self.updater.begin_update(self.streams, self.refs, writer.batch):
            return
        children, sizes = self.streams["tree"].options.children, {}
        for entry in parse_tree(listing):
            record = convert_tree_entry(entry)
            if not children:
                writer.batch.add_record(self.streams["tree"].key, record | {"_area": area_id})
            else:
                writer.batch.staged_values.append(stage_entry(area_id, record))
            if children and entry.size is not None:
                sizes[entry.id] = entry.size
                if "file_sizes" in children:
                    writer.batch.staged_values.append(stage_size(area_id, entry.id, entry.size))
            if writer.count_results(1):
                await writer.commit_batch()
        if "files" in self.streams:
            await self._read_files(self.streams["files"], sizes)
        if children:
            scheduling = replace(self.refs.scheduling, barrier=get_tree_namespace(area_id))
            writer.batch.next_tasks.append(EmitTree(area_id, scheduling=scheduling))

    async def _read_files(self, target: StreamTarget, sizes: dict[str, int]) -> None:
        area_id, writer, files = self.refs.area_id, self.writer, self.updater.files
        self.updater.stage_stored_sizes(area_id, writer.batch)
        await writer.commit_batch()
        files.plan_files(target, sizes, writer.batch)
        await writer.commit_batch()
        for batch in _batch_files(files.list_missing_files(area_id), sizes):
            blob_ids = {self.area_directory / file.stored_path: file.blob_id for file in batch}
            await self.pool.run_in_thread(write_blobs, self.repository, blob_ids, self.pool.create_file_path())
            for file in batch:
                mark_stored(area_id, file, sizes[file.blob_id], writer.batch)
            if writer.count_results(len(batch)):
                await writer.commit_batch()
