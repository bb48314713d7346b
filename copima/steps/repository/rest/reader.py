"""Plans the REST requests for the data that is derived from a repository's refs and that Git has not supplied."""

from collections.abc import Sequence
from typing import Protocol

from copima.core.tasks import ResponseBatch
from copima.steps.base import Handlers
from copima.steps.repository.refs import RepositoryRefs, list_ref_gaps
from copima.steps.targets import StreamTarget


class ResourceReader(Protocol):
    handlers: Handlers

    def plan_tasks(self, streams: dict[str, StreamTarget], refs: RepositoryRefs, batch: ResponseBatch) -> None:
        """Add the REST tasks to `batch`. `streams` are the project's streams to fetch, by resource."""


class RestReader:
    def __init__(self, readers: Sequence[ResourceReader]) -> None:
        self._readers, self.handlers = readers, Handlers()
        for reader in readers:
            self.handlers |= reader.handlers

    def plan_tasks(self, streams: dict[str, StreamTarget], refs: RepositoryRefs, batch: ResponseBatch) -> None:
        batch.gaps += list_ref_gaps(streams, refs)
        for reader in self._readers:
            reader.plan_tasks(streams, refs, batch)
        if not any(next_task.scheduling.barrier == refs.scheduling.barrier for next_task in batch.next_tasks):
            batch.cleared_namespaces.append(refs.area_id)
