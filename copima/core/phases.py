"""A crawl is a sequence of phases. One begins when the previous one has no task left."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from copima.core.tasks import ResponseBatch, Task
from copima.core.transports import Transport


class Phase(NamedTuple):
    name: str
    step: str
    # Returns the phase's first tasks. After a kill it may be called again, so it must be idempotent.
    begin: Callable[[], Iterable[Task] | None]
    # If the phase had tasks, the crawl continues with the phase of this name instead of the next one.
    loops_to: str | None = None


@dataclass(frozen=True)
class Workflow:
    """The phases, transports and callbacks that the steps contribute to a crawl."""

    phases: Sequence[Phase]
    transports: Sequence[Transport]
    # Each is called with every ResponseBatch, before the item pipelines.
    batch_processors: Sequence[Callable[[ResponseBatch], None]] = ()
    # Each returns lines for the run's summary. It is called after the session is closed.
    notice_sources: Sequence[Callable[[], Iterable[str]]] = ()
    # Each is called when the run ends, before the mirror is closed.
    close_callbacks: Sequence[Callable[[], None]] = ()

    def list_notices(self) -> list[str]:
        return [line for list_lines in self.notice_sources for line in list_lines()]

    def close(self) -> None:
        for callback in self.close_callbacks:
            callback()

    def get_next_phase(self, name: str, had_tasks: bool) -> Phase | None:
        """Return the phase after the one named `name`, the first one for an empty name, or None at the end."""
        names = [phase.name for phase in self.phases]
        index = names.index(name) if name else -1
        loops_to = self.phases[index].loops_to if name and had_tasks else None
        next_index = names.index(loops_to) if loops_to else index + 1
        return self.phases[next_index] if next_index < len(names) else None
