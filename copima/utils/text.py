"""Formats timestamps and tables, and escapes untrusted text for a terminal."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime


def escape_control_characters(text: str) -> str:
    """Return `text` as one line, with each non-printable character replaced by its backslash escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def get_current_timestamp() -> str:
    return format_timestamp(time.time())


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Format `rows` as aligned lines. `alignments` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats, strict=False)).rstrip() for row in rows]
