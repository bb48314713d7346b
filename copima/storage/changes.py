"""The change log: which run stored each version of a record, and which run deleted it, in commit order.

A version is identified by its key and the hash of its line. The record itself is in the stream's file or, once it is
superseded, in the area's history.
"""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from copima.storage.lines import compute_hash, measure_file, read_lines
from copima.storage.paths import CHANGE_LOG_DIRECTORY
from copima.storage.state import LogSegment, StateHeader
from copima.utils import filesystem

MAX_SEGMENT_SIZE = 16 * 2**20


class ChangeSet(Struct, omit_defaults=True, gc=False):
    """Changes to one stream. They have consecutive sequence numbers from `sequence`: the upserts, then the deletes."""

    area_id: str
    resource: str
    # Pairs of key and hash.
    upserts: Sequence[tuple[str, int]] = ()
    deletes: Sequence[str] = ()
    sequence: int = 0
    run_id: str = ""
    timestamp: str = ""
    # The records were found in the files, so they were stored at an unknown time before `timestamp`.
    is_baseline: bool = False

    @property
    def change_count(self) -> int:
        return len(self.upserts) + len(self.deletes)

    @property
    def next_sequence(self) -> int:
        return self.sequence + self.change_count


class LogPosition(NamedTuple):
    """The byte offset of a change set's line in a segment."""

    path: Path
    offset: int


_DECODER = msgspec.json.Decoder(ChangeSet)


def get_segment_name(first_sequence: int) -> str:
    return f"{CHANGE_LOG_DIRECTORY}/{first_sequence:012}.ndjson"


def encode_changes(
    header: StateHeader, change_sets: Iterable[ChangeSet], run_id: str, timestamp: str
) -> tuple[LogSegment, LogSegment, list[bytes]]:
    """Number the changes. Return the segment before and after the append, and the lines to append."""
    before = header.log_segments[-1] if header.log_segments else LogSegment(1, 1)
    if before.file.size >= MAX_SEGMENT_SIZE:
        before = LogSegment(before.next_sequence, before.next_sequence)
    sequence, lines = before.next_sequence, []
    for change_set in change_sets:
        change_set.sequence, change_set.run_id, change_set.timestamp = sequence, run_id, timestamp
        sequence += change_set.change_count
        lines.append(msgspec.json.encode(change_set) + b"\n")
    file = before.file.add_lines(sum(map(len, lines)), len(lines), len(lines), sum(map(compute_hash, lines)))
    return before, LogSegment(before.first_sequence, sequence, file), lines


def read_changes(root: Path, header: StateHeader, after_sequence: int = 0) -> Iterator[ChangeSet]:
    """Yield the committed change sets that contain a sequence number greater than `after_sequence`."""
    return (change_set for _, change_set in scan_change_log(root, header, after_sequence))


def scan_change_log(root: Path, header: StateHeader, after_sequence: int) -> Iterator[tuple[LogPosition, ChangeSet]]:
    """Like `read_changes`, with the position of each change set. Damaged lines are skipped."""
    for segment in header.log_segments:
        if segment.next_sequence - 1 > after_sequence:
            path, size = root / get_segment_name(segment.first_sequence), segment.file.size
            start = _find_offset(path, size, after_sequence) if segment.first_sequence <= after_sequence else 0
            for position, change_set in _scan_segment(path, start, size):
                if change_set.next_sequence - 1 > after_sequence:
                    yield position, change_set


def read_change_set(position: LogPosition) -> ChangeSet:
    return _DECODER.decode(next(read_lines(*position)))


def _find_offset(path: Path, size: int, sequence: int) -> int:
    """Return an offset before the line that contains `sequence`, by binary search. It may be inside a line."""

    def get_next_sequence(offset: int) -> int:
        return next((each.next_sequence for _, each in _scan_segment(path, offset, size)), sequence + 1)

    offsets = range(0, size, 2**16)
    return offsets[max(0, bisect_right(offsets, sequence, key=get_next_sequence) - 1)] if size else 0


def _scan_segment(path: Path, offset: int = 0, size: int | None = None) -> Iterator[tuple[LogPosition, ChangeSet]]:
    for text in read_lines(path, offset, size):
        position, offset = LogPosition(path, offset), offset + len(text)
        try:
            yield position, _DECODER.decode(text)
        except msgspec.DecodeError, UnicodeDecodeError:
            continue


def repair_change_log(root: Path, header: StateHeader, *, verify_checksums: bool = False) -> bool:
    """Update `header` to match the segments on disk. Return True if it did not match.

    The log is then compared with every stream, and sequence numbers that were ever used are not used again.
    """
    names = (path.stem for path in (root / CHANGE_LOG_DIRECTORY).glob("*.ndjson"))
    paths = {int(name): root / get_segment_name(int(name)) for name in sorted(names) if name.isdecimal()}
    sizes = {first: size for first, path in sorted(paths.items()) if (size := filesystem.get_file_size(path))}
    expected = {segment.first_sequence: segment.file for segment in header.log_segments if segment.file.size}
    if sizes == {first: file.size for first, file in expected.items()} and (
        not verify_checksums or all(measure_file(paths[first]).has_same_content(expected[first]) for first in sizes)
    ):
        return False
    known_sequence, header.log_segments = header.last_sequence, []
    contiguous_end = header.log_start
    for first in sizes:
        end = first + 1
        for _, change_set in _scan_segment(paths[first]):
            end = max(end, change_set.next_sequence)
            if change_set.sequence == contiguous_end:
                contiguous_end = change_set.next_sequence
        header.log_segments.append(LogSegment(first, end, measure_file(paths[first])))
    next_sequence = max(known_sequence + 1, *(segment.next_sequence for segment in header.log_segments), 1)
    header.log_segments.append(LogSegment(next_sequence, next_sequence))
    header.needs_log_baseline = True
    if contiguous_end != next_sequence:
        restart_change_log(header)
    return True


def restart_change_log(header: StateHeader) -> None:
    """Begin a new log, because entries were lost. The feed then rejects the sequence numbers of the old one.

    The lost entries can have had any number, so the new ones start at the current time in microseconds.
    """
    header.log_start = max(header.last_sequence + 1, time.time_ns() // 1000)
    earlier_segments = [segment for segment in header.log_segments if segment.file.size]
    header.log_segments = [*earlier_segments, LogSegment(header.log_start, header.log_start)]
    header.needs_log_baseline = True
