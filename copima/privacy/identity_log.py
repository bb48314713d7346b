"""Saves the known users of a pseudonymized mirror, and replaces their names in previously stored records.

The log is a file in the portable state. A line either has encrypted identities, or confirms that the stored records
contain none of the identities above it. So a rewrite that a kill has interrupted is repeated by the next run.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from copima.exceptions import UsageError
from copima.privacy.identities import Identity
from copima.privacy.pseudonymizer import Pseudonymizer, create_prefilter
from copima.storage.cache import delete_cache
from copima.storage.lines import read_lines
from copima.storage.mirror import Mirror
from copima.storage.paths import STATE_DIRECTORY
from copima.storage.rewrite import Rewrite, rewrite_mirror
from copima.utils import filesystem

IDENTITY_LOG_FILE = f"{STATE_DIRECTORY}/identities.ndjson"
# Increase this when the second stage replaces more. Every mirror is then rewritten once.
RULES_VERSION = 1


class _LogEntry(Struct, omit_defaults=True):
    sealed_identities: str = ""
    applied_rules_version: int = 0


class IdentityLog:
    def __init__(self, mirror: Mirror, pseudonymizer: Pseudonymizer) -> None:
        self._mirror, self._pseudonymizer = mirror, pseudonymizer
        self._identities: set[Identity] = set()
        # The words of the identities that stored records may still contain.
        self._pending_words: set[str] = set()
        self._applied_rules_version = 0
        for entry in _read_entries(mirror.root):
            if entry.applied_rules_version:
                self._pending_words, self._applied_rules_version = set(), entry.applied_rules_version
            else:
                self._load_identities(self._unseal_identities(entry))

    def add_identities(self, identities: set[Identity]) -> None:
        """Log `identities`. Call this before their records are committed, since those may never be fetched again."""
        if new_identities := identities - self._identities:
            sealed = self._pseudonymizer.seal(msgspec.json.encode(sorted(new_identities)).decode())
            self._append_entry(_LogEntry(sealed_identities=sealed))
            self._load_identities(new_identities)

    def import_logs(self, roots: Iterable[Path]) -> None:
        """Add the logged identities of the mirrors in `roots`, which must have the same key."""
        entries = (entry for root in roots for entry in _read_entries(root) if entry.sealed_identities)
        self.add_identities({identity for entry in entries for identity in self._unseal_identities(entry)})

    def update_stored_records(self) -> None:
        """Replace the names of all known users in the mirror. If no user is new, this reads no file."""
        pseudonymizer = self._pseudonymizer
        self.add_identities(pseudonymizer.namespace_owners)
        has_current_rules = self._applied_rules_version == RULES_VERSION
        if has_current_rules and not self._pending_words:
            return
        rewrite = Rewrite(
            pseudonymizer.replace_known_names,
            pseudonymizer.replace_known_names_in_key,
            pseudonymizer.replace_known_names_in_text,
            create_prefilter(self._pending_words) if has_current_rules else None,
        )
        rewrite_mirror(self._mirror, rewrite)
        delete_cache(self._mirror.root)  # the cache can contain superseded rows
        self._append_entry(_LogEntry(applied_rules_version=RULES_VERSION))
        self._pending_words, self._applied_rules_version = set(), RULES_VERSION

    def _load_identities(self, identities: set[Identity]) -> None:
        self._identities |= identities
        self._pending_words |= self._pseudonymizer.add_identities(identities)

    def _unseal_identities(self, entry: _LogEntry) -> set[Identity]:
        try:
            return msgspec.json.decode(self._pseudonymizer.unseal(entry.sealed_identities), type=set[Identity])
        except UsageError:
            raise UsageError(
                f"A line in {IDENTITY_LOG_FILE} cannot be decrypted, so that file is damaged. Restore it from a "
                "backup, or delete it and run `copima crawl`, which finds the users again."
            ) from None

    def _append_entry(self, entry: _LogEntry) -> None:
        # The line break comes first too, so that a torn line cannot damage the next one.
        line = b"\n" + msgspec.json.encode(entry) + b"\n"
        filesystem.append_to_files([(self._mirror.root / IDENTITY_LOG_FILE, [line])])


def has_identity_log(root: Path) -> bool:
    return bool(filesystem.get_file_size(root / IDENTITY_LOG_FILE))


def is_rewrite_pending(root: Path) -> bool:
    """Return True if the records of the pseudonymized mirror in `root` can contain a known user's name."""
    entries = list(_read_entries(root))
    return not entries or entries[-1].applied_rules_version != RULES_VERSION


def _read_entries(root: Path) -> Iterator[_LogEntry]:
    """Yield the log entries, skipping a torn line. Its records were not committed, so they are fetched again."""
    for line in read_lines(root / IDENTITY_LOG_FILE):
        try:
            yield msgspec.json.decode(line, type=_LogEntry)
        except msgspec.DecodeError, UnicodeDecodeError:
            continue
