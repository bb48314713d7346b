"""Chooses the transport whose tasks are executed next."""

from collections.abc import Sequence

from copima.core.frontier import Frontier
from copima.core.tasks import Task
from copima.core.transports import TaskBatch, Transport


class Dispatcher:
    def __init__(self, frontier: Frontier, transports: Sequence[Transport]) -> None:
        """`transports` are in order of precedence, except for one that exceeds its share of requests in flight."""
        self._frontier = frontier
        self._transports = {transport.name: transport for transport in transports}

    def lease_batch(self) -> TaskBatch | None:
        for transport in sorted(self._transports.values(), key=lambda transport: transport.has_exceeded_share):
            if batch := transport.create_batch(self._frontier):
                self._frontier.lease_tasks(batch.tasks)
                return batch
        return None

    def release_batch(self, tasks: Sequence[Task]) -> None:
        self._transports[tasks[0].transport].release_batch(tasks[0])
