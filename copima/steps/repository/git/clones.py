"""The fetches in progress. They exist only in memory and in a scratch directory, so a resumed run starts them again."""

import asyncio
import os
import shutil
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from copima.core.tasks import ResponseBatch
from copima.git.program import ScratchDirectory
from copima.git.protocol import Advertisement
from copima.git.repository import TemporaryRepository
from copima.gitlab.areas import AreaInfo
from copima.steps.repository.git.policy import Refusal
from copima.storage.repositories import RepositoryBackup, RepositoryKind

MAX_CLONE_COUNT = 24
PROCESS_COUNT = min(4, max(2, os.process_cpu_count() or 1))
# A batch is committed when it has about this many records, or this many bytes of text.
MAX_BATCH_RECORDS, MAX_BATCH_BYTES = 4000, 4 * 2**20


class BatchWriter:
    """Runs a coroutine whose results are too many for one ResponseBatch. It is suspended while each is committed."""

    batch: ResponseBatch

    def __init__(self, produce_results: Callable[[BatchWriter], Coroutine[Any, Any, None]]) -> None:
        self._full_batches: asyncio.Queue[bool] = asyncio.Queue()
        self._empty_batches: asyncio.Queue[ResponseBatch] = asyncio.Queue()
        self._record_count = self._byte_count = 0
        self._task = asyncio.create_task(self._run_producer(produce_results))
        self._task.add_done_callback(lambda _: self._full_batches.put_nowait(False))

    async def _run_producer(self, produce_results: Callable[[BatchWriter], Coroutine[Any, Any, None]]) -> None:
        self.batch = await self._empty_batches.get()
        await produce_results(self)

    async def fill_batch(self, batch: ResponseBatch) -> bool:
        """Resume the coroutine. Return True if it has more results, and raise its exception if it has failed."""
        self._empty_batches.put_nowait(batch)
        if not (has_more := await self._full_batches.get()):
            self._task.result()
        return has_more

    async def commit_batch(self) -> None:
        """Return when `batch` is committed, and the tasks that were added to it with the same barrier are done."""
        self._record_count = self._byte_count = 0
        self._full_batches.put_nowait(True)
        self.batch = await self._empty_batches.get()

    def count_results(self, record_count: int, byte_count: int = 0) -> bool:
        """Return True if the batch is full."""
        self._record_count += record_count
        self._byte_count += byte_count
        return self._record_count >= MAX_BATCH_RECORDS or self._byte_count >= MAX_BATCH_BYTES

    def cancel_task(self) -> None:
        self._task.cancel()


@dataclass
class Clone:
    area: AreaInfo
    kind: RepositoryKind
    # The server's response is written to this file.
    response_path: Path
    expected_bytes: int
    # None unless the repository is backed up.
    backup: RepositoryBackup | None
    stored_refs: dict[str, str] = field(default_factory=dict)
    advertisement: Advertisement = field(default_factory=Advertisement)
    has_pack: bool = False
    refusal: Refusal | None = None
    repository: TemporaryRepository | None = None
    writer: BatchWriter | None = None

    @property
    def is_new_wiki(self) -> bool:
        return self.kind == "wiki" and not (self.backup and self.backup.is_present)

    def delete_files(self) -> None:
        self.response_path.unlink(missing_ok=True)
        if self.repository:
            self.repository.delete_directory()


class ClonePool:
    """Limits the clones on disk to `max_bytes` by their expected sizes, but always admits one."""

    def __init__(self, parent_directory: Path, max_bytes: int) -> None:
        self._parent_directory, self._max_bytes = parent_directory.absolute(), max_bytes
        self._clones: dict[tuple[str, RepositoryKind], Clone] = {}
        self._numbers = count()
        self._executor = ThreadPoolExecutor(PROCESS_COUNT, "git")
        self._is_closed = False
        for leftover in parent_directory.glob("git-*"):  # after a power cut
            shutil.rmtree(leftover, ignore_errors=True)

    @cached_property
    def _scratch(self) -> ScratchDirectory:
        return ScratchDirectory(self._parent_directory / f"git-{uuid4().hex}")

    def create_file_path(self) -> Path:
        return self._scratch.path / str(next(self._numbers))

    def create_repository(self, object_format: str) -> TemporaryRepository:
        return TemporaryRepository(self._scratch, str(next(self._numbers)), object_format)

    def has_capacity(self, expected_bytes: int) -> bool:
        total_bytes = expected_bytes + sum(clone.expected_bytes for clone in self._clones.values())
        return not self._clones or (len(self._clones) < MAX_CLONE_COUNT and total_bytes <= self._max_bytes)

    def add_clone(self, clone: Clone) -> None:
        self._clones[clone.area.id, clone.kind] = clone

    def find_clone(self, area_id: str, kind: RepositoryKind) -> Clone | None:
        return self._clones.get((area_id, kind))

    async def delete_clone(self, clone: Clone) -> None:
        await self.run_in_thread(clone.delete_files)
        del self._clones[clone.area.id, clone.kind]

    async def run_in_thread[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function`, which blocks on Git, in a thread. The default executor is reserved for mirror commits."""
        future = asyncio.get_running_loop().run_in_executor(self._executor, partial(function, *args, **kwargs))
        try:
            return await future
        finally:
            if self._is_closed:  # the process was terminated, and the caller must not use the closed mirror
                raise asyncio.CancelledError

    def close(self) -> None:
        self._is_closed = True
        for writer in filter(None, (clone.writer for clone in self._clones.values())):
            writer.cancel_task()
        self._executor.shutdown(wait=False, cancel_futures=True)
        if "_scratch" in vars(self):
            self._scratch.close()
            self._executor.shutdown()
            self._scratch.close()  # a thread may have created a file in the meantime
