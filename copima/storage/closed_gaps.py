"""Logs the gaps that were removed from gaps.jsonl, for queries about an earlier time.

No entry has a path or a name, so neither a purge nor a new pseudonym has to rewrite this file.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from copima.storage.gaps import GapLine
from copima.storage.lines import read_lines
from copima.storage.paths import GAPS_FILE, STATE_DIRECTORY
from copima.utils import filesystem
from copima.utils.text import get_current_timestamp

CLOSED_GAPS_FILE = f"{STATE_DIRECTORY}/closed_gaps.ndjson"
# Any other key is the name of a branch or a file, for example.
ANONYMOUS_KEY = re.compile(r"gid://gitlab/[\w:]+/\d+|[0-9a-f]{40,64}|\d+|Group|Project")


class ClosedGap(msgspec.Struct):
    closed_at: str
    gap: GapLine


def append_closed_gaps(root: Path, earlier_content: bytes) -> None:
    """Log the gaps that `earlier_content` has and the current gaps.jsonl lacks."""
    if (content := b"".join(read_lines(root / GAPS_FILE))) != earlier_content:
        timestamp, open_gaps = get_current_timestamp(), set(_encode_without_paths(content))
        closed_gaps = [text for text in _encode_without_paths(earlier_content) if text not in open_gaps]
        gaps = (_remove_names(msgspec.json.decode(text, type=GapLine)) for text in closed_gaps)
        # The line break comes first, so that a torn line cannot damage the next one.
        if lines := [b"\n" + msgspec.json.encode(ClosedGap(timestamp, gap)) for gap in gaps]:
            filesystem.append_to_files([(root / CLOSED_GAPS_FILE, lines)])


def _encode_without_paths(content: bytes) -> Iterator[bytes]:
    for text in content.splitlines():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.encode(replace(msgspec.json.decode(text, type=GapLine), full_path=None))


def _remove_names(gap: GapLine) -> GapLine:
    return gap if not gap.key or ANONYMOUS_KEY.fullmatch(gap.key) else replace(gap, key="", detail="")


def read_closed_gaps(root: Path) -> Iterator[ClosedGap]:
    for text in read_lines(root / CLOSED_GAPS_FILE):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.decode(text, type=ClosedGap)
