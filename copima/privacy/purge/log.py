"""The purge log. It stores digests, so that it contains no purged data."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from copima.exceptions import UsageError
from copima.storage.lines import read_lines
from copima.storage.paths import STATE_DIRECTORY
from copima.utils import filesystem

PURGE_LOG_FILE = f"{STATE_DIRECTORY}/purges.ndjson"
# A username can be a common word, so it is erased only where it names a user. A word is erased in any text, and a
# secret also in other users' profiles.
type PhraseKind = Literal["username", "name", "word", "secret"]


class Phrase(Struct, frozen=True, array_like=True, order=True):
    """A sequence of words, with any separators."""

    kind: PhraseKind
    first_word_digest: str
    word_count: int
    digest: str


class Purge(Struct, omit_defaults=True):
    # The ids of the groups and projects that are purged with all their records.
    area_ids: set[str] = field(default_factory=set)
    # The digests of records, from `compute_record_digest`, and the ids of the areas that have them.
    records: set[str] = field(default_factory=set)
    record_area_ids: set[str] = field(default_factory=set)
    # The digests of users' numeric ids, and of their personal namespaces.
    user_ids: set[str] = field(default_factory=set)
    namespaces: set[str] = field(default_factory=set)
    phrases: set[Phrase] = field(default_factory=set)
    # The digests of the numeric ids of the users whose issues, comments and other contributions are purged too.
    author_ids: set[str] = field(default_factory=set)
    # Only the earlier versions of `records`, and of all records in `area_ids`, are purged, and only once.
    is_history_only: bool = False


class _LogEntry(Struct, omit_defaults=True):
    """A log entry. Without `purge`, it confirms that all earlier purges are applied to the stored records."""

    purge: Purge | None = None


def compute_digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()[:32]


def read_purges(root: Path) -> tuple[list[Purge], list[Purge]]:
    """Return the purges that are applied, and those that a killed process has not finished."""
    applied: list[Purge] = []
    pending: list[Purge] = []
    for line in filter(bytes.strip, read_lines(root / PURGE_LOG_FILE)):
        try:
            entry = msgspec.json.decode(line, type=_LogEntry)
        except msgspec.DecodeError, UnicodeDecodeError:
            raise UsageError(
                f"{root / PURGE_LOG_FILE} is damaged, so a crawl could store purged data again. Restore it from a "
                "backup, or delete it and repeat each purge."
            ) from None
        applied, pending = (applied, [*pending, entry.purge]) if entry.purge else (applied + pending, [])
    return applied, pending


def load_finished_purges(root: Path) -> list[Purge]:
    """Return the purges that apply to new records. Raise UsageError if the stored records have an unfinished one."""
    applied, pending = read_purges(root)
    if pending:
        raise UsageError(f"A purge of {root} was interrupted. Run `copima purge` with no other argument to finish it.")
    return [purge for purge in applied if not purge.is_history_only]


def append_purges(root: Path, purges: Iterable[Purge | None]) -> None:
    """Append `purges`, where None confirms the earlier ones. The file is replaced, so that no line is torn."""
    lines = [msgspec.json.encode(_LogEntry(purge), order="deterministic") + b"\n" for purge in purges]
    old_lines = list(read_lines(root / PURGE_LOG_FILE))
    with filesystem.open_replacement(root / PURGE_LOG_FILE) as file:
        file.writelines(old_lines + lines)
