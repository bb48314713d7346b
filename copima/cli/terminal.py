"""Terminal output that escapes control characters, and TTY detection."""

import sys

import typer

from copima.utils.text import escape_control_characters


def print_message(text: str, *, err: bool = False) -> None:
    typer.echo(escape_control_characters(text), err=err)


def is_interactive() -> bool:
    """Return True if both stdin and stdout are terminals."""
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))
