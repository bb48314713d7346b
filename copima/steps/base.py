"""The types through which a step contributes to the workflow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from copima.core.tasks import ResponseBatch
from copima.core.transports import LocalTask, RequestHandler, RequestTask
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.tasks import GraphQLTask
from copima.steps.targets import StreamTarget

# Selects the streams that a phase opens.
type StreamFilter = Callable[[StreamTarget], bool]


@dataclass
class Handlers:
    """The handler of each task type by transport, and the functions that are called with every ResponseBatch."""

    local: dict[type[LocalTask], Callable[[Any, ResponseBatch], None]] = field(default_factory=dict)
    request: dict[type[RequestTask], RequestHandler[Any]] = field(default_factory=dict)
    graphql: dict[type[GraphQLTask], GraphQLHandler[Any]] = field(default_factory=dict)
    batch_processors: list[Callable[[ResponseBatch], None]] = field(default_factory=list)

    def __or__(self, other: Handlers) -> Handlers:
        return Handlers(
            self.local | other.local,
            self.request | other.request,
            self.graphql | other.graphql,
            self.batch_processors + other.batch_processors,
        )
