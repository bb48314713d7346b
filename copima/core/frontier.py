"""The unfinished tasks of a crawl, in SQLite. A task is deleted only after its records are committed to the mirror."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import reduce
from operator import add, or_
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from copima.core.staging import STAGING_SCHEMA, StagingStore
from copima.core.tasks import ResponseBatch, Task
from copima.storage import database
from copima.storage.locking import acquire_lock

FORMAT_VERSION = 2
JOBS_DIRECTORY = "jobs"  # in the state directory, if no JOBDIR is set
READY, LEASED, WAITING = 0, 1, 2
RETRY_GROUP_PREFIX, BUNDLE_PREFIX = "retry ", "bundle "
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS tasks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, transport TEXT, batch TEXT, priority INTEGER, state INTEGER, barrier TEXT,
    resource TEXT, cost INTEGER, is_probe INTEGER, body BLOB);
CREATE INDEX IF NOT EXISTS ready ON tasks (transport, batch, priority DESC, id) WHERE state = {READY};
CREATE INDEX IF NOT EXISTS barriers ON tasks (barrier, state) WHERE barrier IS NOT NULL;
{STAGING_SCHEMA}
"""


@dataclass
class Workload:
    """The tasks of one resource. The costs are in the unit of `Task.cost`."""

    task_count: int = 0
    remaining_cost: int = 0
    probe_count: int = 0
    finished_cost: int = 0

    def __add__(self, other: Workload) -> Workload:
        return Workload(*map(add, astuple(self), astuple(other), strict=True))


class FrontierPosition(msgspec.Struct):
    # The index's commit that holds the records of the last acknowledged tasks.
    commit_count: int


def get_frontier_path(directory: Path, name: str) -> Path:
    return directory / f"{name}.sqlite"


def _get_batch_key(task: Task) -> str:
    if group := task.scheduling.retry_group:
        return RETRY_GROUP_PREFIX + group
    return BUNDLE_PREFIX + bundle if (bundle := task.scheduling.bundle) else task.batch_key


class Frontier:
    def __init__(self, directory: Path, name: str) -> None:
        self._lock = acquire_lock(directory / f"{name}.lock", f"the job state in {directory}")
        try:
            # A power cut may lose the last acknowledgements, which only makes those tasks run again.
            self._db = database.connect_database(get_frontier_path(directory, name), SCHEMA, FORMAT_VERSION, "NORMAL")
            with self._db:
                self._db.execute("UPDATE tasks SET state = ? WHERE state = ?", (READY, LEASED))
        except BaseException:
            self._lock.release()
            raise
        self.staging = StagingStore(self._db)
        # By transport: each batch key that has ready tasks, with their highest priority.
        self._ready: dict[str, dict[str, int]] = defaultdict(dict)
        # By transport: a number that increases whenever its ready tasks change.
        self.versions: dict[str, int] = defaultdict(int)
        self.workloads: dict[str, Workload] = defaultdict(Workload)
        for row in self._db.execute("SELECT transport, batch, max(priority) FROM tasks WHERE state = 0 GROUP BY 1, 2"):
            self._mark_ready(*row)
        for resource, *sums in self._db.execute(
            "SELECT resource, count(*), sum(cost), sum(is_probe) FROM tasks GROUP BY 1"
        ):
            self.workloads[resource] = Workload(*sums)
        self.task_count = sum(workload.task_count for workload in self.workloads.values())

    def set_task_types(self, task_types: Iterable[type[Task]]) -> None:
        self._decoder: msgspec.json.Decoder[Task] = msgspec.json.Decoder(reduce(or_, task_types))

    def load_value[T](self, value_type: type[T]) -> T | None:
        return database.load_value(self._db, value_type)

    def save_value(self, value: msgspec.Struct) -> None:
        with self._db:
            database.save_value(self._db, value)

    def reset(self) -> None:
        with self._db:
            for table in ("tasks", "meta"):
                self._db.execute(f"DELETE FROM {table}")
            self.staging.clear()
        self._ready.clear()
        self.workloads.clear()
        self.task_count = 0
        self._db.execute("VACUUM")

    def save_checkpoint(self, state: msgspec.Struct, tasks: Iterable[Task] = ()) -> None:
        """Store the crawl's state together with new tasks. The mirror relies on this being durable."""
        self._db.commit()
        self._db.execute("PRAGMA synchronous=FULL")
        with self._db:
            database.save_value(self._db, state)
            self._insert_tasks(tasks)
            waiting = self._db.execute("SELECT DISTINCT barrier FROM tasks WHERE state = ?", (WAITING,)).fetchall()
            self._open_barriers(barrier for (barrier,) in waiting)
        self._db.execute("PRAGMA synchronous=NORMAL")

    def _insert_tasks(self, tasks: Iterable[Task]) -> None:
        def create_rows() -> Iterator[tuple[Any, ...]]:
            for task in tasks:
                info, batch_key = task.scheduling, _get_batch_key(task)
                if not info.waits_for_barrier:
                    self._mark_ready(task.transport, batch_key, info.priority)
                state = WAITING if info.waits_for_barrier else READY
                columns = (task.transport, batch_key, info.priority, state, info.barrier or None)
                yield *columns, *self._count_task(task, 1), msgspec.json.encode(task)

        self._db.executemany("INSERT INTO tasks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", create_rows())

    def _count_task(self, task: Task, sign: int) -> tuple[str, int, bool]:
        # A probe behind a barrier counts the rows changed during a listing, which are too few to delay the estimate.
        is_probe = task.is_probe and not task.scheduling.waits_for_barrier
        resource, cost = task.stream.resource, task.remaining_cost
        workload = self.workloads[resource]
        workload.task_count += sign
        workload.remaining_cost += sign * cost
        workload.probe_count += sign * is_probe
        workload.finished_cost += task.cost if sign < 0 else 0
        self.task_count += sign
        return resource, cost, is_probe

    def _mark_ready(self, transport: str, batch_key: str, priority: int) -> None:
        batches = self._ready[transport]
        batches[batch_key] = max(priority, batches.get(batch_key, priority))
        self.versions[transport] += 1

    def list_batch_keys(self, transport: str) -> list[str]:
        """Return the keys that have ready tasks, highest priority first."""
        return sorted(self._ready[transport], key=self._ready[transport].__getitem__, reverse=True)

    def peek_tasks(self, transport: str, batch_key: str, limit: int) -> list[Task]:
        if batch_key not in self._ready[transport]:
            return []
        rows = self._db.execute(
            "SELECT id, body FROM tasks WHERE transport = ? AND batch = ? AND state = 0"
            " ORDER BY priority DESC, id LIMIT ?",
            (transport, batch_key, limit),
        )
        tasks = []
        for row_id, body in rows:
            force_setattr(task := self._decoder.decode(body), "id", row_id)
            tasks.append(task)
        return tasks

    def lease_tasks(self, tasks: Sequence[Task]) -> None:
        self._db.executemany("UPDATE tasks SET state = ? WHERE id = ?", [(LEASED, task.id) for task in tasks])
        for transport, batch_key in {(task.transport, _get_batch_key(task)) for task in tasks}:
            del self._ready[transport][batch_key]
            query = "SELECT priority FROM tasks WHERE transport = ? AND batch = ? AND state = 0 ORDER BY priority DESC"
            if row := self._db.execute(f"{query} LIMIT 1", (transport, batch_key)).fetchone():
                self._mark_ready(transport, batch_key, row[0])

    def acknowledge_batches(self, batches: Sequence[ResponseBatch], position: FrontierPosition) -> None:
        """Replace the batches' tasks with their follow-ups."""
        finished = [task for batch in batches for task in batch.tasks]
        next_tasks = [task for batch in batches for task in batch.next_tasks]
        with self._db:
            self._db.executemany("DELETE FROM tasks WHERE id = ?", [(task.id,) for task in finished])
            for task in finished:
                self._count_task(task, -1)
            self._insert_tasks(next_tasks)
            self.staging.put_values(value for batch in batches for value in batch.staged_values)
            for namespace in (namespace for batch in batches for namespace in batch.cleared_namespaces):
                self.staging.delete_namespace(namespace)
            self._open_barriers({task.scheduling.barrier for task in (*finished, *next_tasks)} - {""})
            database.save_value(self._db, position)

    def _open_barriers(self, barriers: Iterable[str]) -> None:
        for barrier in barriers:
            if self._db.execute("SELECT 1 FROM tasks WHERE barrier = ? AND state < ?", (barrier, WAITING)).fetchone():
                continue
            query = "UPDATE tasks SET state = ? WHERE barrier = ? RETURNING transport, batch, priority"
            for row in self._db.execute(query, (READY, barrier)).fetchall():
                self._mark_ready(*row)

    def close(self) -> None:
        self._db.close()
        self._lock.release()
