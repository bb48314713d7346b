"""Transports execute tasks. Each task type has a handler in its transport."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from copima.core.frontier import Frontier
from copima.core.tasks import REQUEST_COST, TASK_COST, ResponseBatch, Task
from copima.gitlab.http import ApiRequest, ApiResponse


@dataclass(eq=False)
class TaskBatch:
    """Tasks that are executed together, by one request or, if `request` is None, by `Transport.execute_batch`."""

    transport: Transport
    tasks: list[Task]
    request: ApiRequest | None = None


class Transport(Protocol):
    name: ClassVar[str]

    @property
    def task_types(self) -> list[type[Task]]: ...

    @property
    def has_exceeded_share(self) -> bool:
        """True if the other transports' tasks should be sent first."""

    def create_batch(self, frontier: Frontier) -> TaskBatch | None:
        """Return a batch of ready tasks from `frontier`, or None if they should wait for more."""

    async def execute_batch(self, batch: TaskBatch) -> ResponseBatch: ...

    def parse_response(self, batch: TaskBatch, response: ApiResponse) -> ResponseBatch: ...

    def release_batch(self, first_task: Task) -> None:
        """Called when the batch that starts with `first_task` has been committed."""


class LocalTask(Task, frozen=True):
    """A task that needs no request."""

    transport = "local"


class RequestTask(Task, frozen=True):
    """A task that needs a separate request."""

    transport = "request"

    @property
    def cost(self) -> int:
        return TASK_COST + REQUEST_COST


class RequestHandler[T: RequestTask](Protocol):
    def build_request(self, task: T) -> ApiRequest | None:
        """Return the request for `task`, or None to skip it. `parse_response` then receives an empty response."""

    def parse_response(self, task: T, response: ApiResponse, batch: ResponseBatch) -> None: ...


type LocalHandlers = Mapping[type[LocalTask], Callable[[Any, ResponseBatch], None]]
type RequestHandlers = Mapping[type[RequestTask], RequestHandler[Any]]


class _SingleTaskTransport[Handler]:
    has_exceeded_share = False

    def __init__(self, handlers: Mapping[Any, Handler]) -> None:
        self._handlers = handlers

    @property
    def task_types(self) -> list[type[Task]]:
        return list(self._handlers)

    def release_batch(self, first_task: Task) -> None:
        pass


class LocalTransport(_SingleTaskTransport[Callable[[Any, ResponseBatch], None]]):
    name: ClassVar[str] = LocalTask.transport

    def create_batch(self, frontier: Frontier) -> TaskBatch | None:
        return TaskBatch(self, tasks) if (tasks := frontier.peek_tasks(self.name, "", 1)) else None

    async def execute_batch(self, batch: TaskBatch) -> ResponseBatch:
        (task,), result = batch.tasks, ResponseBatch(batch.tasks)
        self._handlers[type(task)](task, result)
        return result

    def parse_response(self, batch: TaskBatch, response: ApiResponse) -> ResponseBatch:
        raise TypeError("a local task has no response")


class RequestTransport(_SingleTaskTransport[RequestHandler[Any]]):
    name: ClassVar[str] = RequestTask.transport

    def create_batch(self, frontier: Frontier) -> TaskBatch | None:
        if not (tasks := frontier.peek_tasks(self.name, "", 1)):
            return None
        if request := self._handlers[type(tasks[0])].build_request(tasks[0]):
            request.delay = tasks[0].scheduling.delay
        return TaskBatch(self, tasks, request)

    async def execute_batch(self, batch: TaskBatch) -> ResponseBatch:
        return self.parse_response(batch, ApiResponse())

    def parse_response(self, batch: TaskBatch, response: ApiResponse) -> ResponseBatch:
        (task,), result = batch.tasks, ResponseBatch(batch.tasks)
        self._handlers[type(task)].parse_response(task, response, result)
        return result
