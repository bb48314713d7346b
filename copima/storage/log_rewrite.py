"""Rewrites the entries of the change log in place. Every entry keeps its sequence number."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from copima.storage.changes import ChangeSet, encode_changes, get_segment_name
from copima.storage.journal import FileRename, Transaction
from copima.storage.lines import read_lines
from copima.storage.mirror import Mirror
from copima.storage.state import FileState, LogSegment
from copima.utils import filesystem
from copima.utils.text import get_current_timestamp


def rewrite_change_log(
    mirror: Mirror,
    transaction: Transaction,
    rewrite_change_set: Callable[[ChangeSet], ChangeSet],
    new_change_sets: Sequence[ChangeSet],
    write_temporary_file: Callable[[str, Iterable[bytes]], FileState],
) -> None:
    """Write the new segments, which end with `new_change_sets`, and add their renames to `transaction`."""
    header, has_renamed_key = mirror.state.header, False
    _, last_segment, new_lines = encode_changes(header, new_change_sets, mirror.run.id, get_current_timestamp())
    for segment in {each.first_sequence: each for each in (*header.log_segments, last_segment)}.values():
        name = get_segment_name(segment.first_sequence)
        old_lines = list(read_lines(mirror.root / name))
        rewritten = [_rewrite_line(line, rewrite_change_set) for line in old_lines]
        has_renamed_key |= any(is_renamed for _, is_renamed in rewritten)
        lines = [line for line, _ in rewritten] + (new_lines if segment is last_segment else [])
        if lines != old_lines:
            transaction.renames.append(FileRename(name + filesystem.TEMPORARY_SUFFIX, name))
            new_segment = LogSegment(segment.first_sequence, segment.next_sequence, write_temporary_file(name, lines))
            if segment is last_segment:
                transaction.log_segment = new_segment
            else:
                transaction.rewritten_log_segments.append(new_segment)
    # The feed cannot report the deletion of an old key without repeating that key.
    transaction.min_feed_cursor = last_segment.next_sequence - 1 if has_renamed_key else 0


def _rewrite_line(line: bytes, rewrite_change_set: Callable[[ChangeSet], ChangeSet]) -> tuple[bytes, bool]:
    """Return the new line, and whether a key in it has changed."""
    try:
        old = msgspec.json.decode(line, type=ChangeSet)
    except msgspec.DecodeError, UnicodeDecodeError:
        return line, False
    new = rewrite_change_set(old)
    if new is old or (list(new.upserts), list(new.deletes)) == (list(old.upserts), list(old.deletes)):
        return line, False
    return msgspec.json.encode(new) + b"\n", _list_keys(new) != _list_keys(old)


def _list_keys(change_set: ChangeSet) -> list[str]:
    return [*(key for key, _ in change_set.upserts), *change_set.deletes]
