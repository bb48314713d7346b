"""The progress display: bars in a terminal, and periodic text lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.constrain import Constrain
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from copima.reporting.summary import format_throughput, list_wait_reasons
from copima.utils.text import escape_control_characters

INITIAL_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 5, 60
STATE_STYLES = {"done": "green", "complete": "green", "running": "cyan", "waiting": "dim", "queued": "dim"}


def has_terminal() -> bool:
    return sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal


def render_progress_bars(rows: list[tuple[str, str, int | None, int, str]]) -> Table:
    """Render one bar per row of (name, state, percent or None, record count, note)."""
    columns = (Column(), Column(ratio=3, max_width=40), Column(justify="right"), Column(justify="right"))
    table = Table.grid(*columns, Column(ratio=2), padding=(0, 1), expand=True)
    for column in table.columns:
        column.no_wrap = True
    for name, state, percent, record_count, note in rows:
        style = STATE_STYLES.get(state, "yellow")
        total = None if percent is None and state == "running" else 100  # a bar without a total pulses
        table.add_row(
            Text(escape_control_characters(name), style="bold"),
            ProgressBar(total, percent or 0, complete_style=style, finished_style=style, pulse_style=style),
            Text("    " if percent is None else f"{percent:3}%"),
            Text(f"{record_count:9,}"),
            Text(escape_control_characters(note), style=style),
        )
    return table


def render_note(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style, no_wrap=False, overflow="fold")


def render_crawl_progress(progress: Mapping[str, Any]) -> RenderableType:
    rows = [
        (name, step["state"], step["percent"], step["records"], step["resource"] or step["state"])
        for name, step in progress.get("steps", {}).items()
    ]
    notes = (render_note(note, "yellow") for note in list_wait_reasons(progress))
    return Group(render_progress_bars(rows), render_note(format_throughput(progress)), *notes)


class LiveDisplay:
    """A transient view below the log lines. The final summary replaces it."""

    MAX_WIDTH = 100

    def __init__(self) -> None:
        console = Console(stderr=True, soft_wrap=True)  # does not insert line breaks into log lines
        self._live = Live(console=console, refresh_per_second=2, transient=True, redirect_stdout=False)
        self._handlers = [handler for handler in logging.root.handlers if type(handler) is logging.StreamHandler]
        self._streams = [handler.stream for handler in self._handlers]
        self._live.start()
        for handler in self._handlers:
            handler.setStream(sys.stderr)  # Rich has replaced sys.stderr with a proxy

    def update_view(self, view: RenderableType) -> None:
        self._live.update(Constrain(view, self.MAX_WIDTH))

    def close(self) -> None:
        for handler, stream in zip(self._handlers, self._streams, strict=True):
            handler.setStream(stream)
        self._live.stop()


class LogInterval:
    """The schedule of progress lines: the interval grows up to a minute, and a change of state is logged at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._interval_seconds: float = INITIAL_INTERVAL_SECONDS
        self._last_logged_at = clock()
        self._last_state: object = None

    def is_due(self, state: object = None) -> bool:
        now = self._clock()
        if now - self._last_logged_at < self._interval_seconds and (state or None) == self._last_state:
            return False
        self._last_logged_at, self._last_state, self._interval_seconds = (
            now,
            state or None,
            min(MAX_INTERVAL_SECONDS, self._interval_seconds * 1.25),
        )
        return True
