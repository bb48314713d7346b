"""Merges the known users of a pseudonymized crawl's shards. One shard's text can contain another shard's users."""

from collections.abc import Sequence
from pathlib import Path

from copima.exceptions import UsageError
from copima.privacy.identity_log import IdentityLog, has_identity_log
from copima.privacy.keys import load_key
from copima.privacy.pseudonymizer import Pseudonymizer
from copima.storage.mirror import Mirror
from copima.storage.reader import MirrorReader


class IdentityMerger:
    def __init__(self, shards: Sequence[MirrorReader], key_file: Path) -> None:
        """Raise UsageError if `shards` need their key and `key_file` lacks it. Format 1 has no known users."""
        self._roots = [shard.root for shard in shards if has_identity_log(shard.root)]
        self._pseudonymizer, manifest = None, shards[0].manifest
        if manifest.pseudonyms and self._roots:
            self._pseudonymizer = Pseudonymizer(load_key(key_file, may_create=False), manifest.host)
            if self._pseudonymizer.fingerprint != manifest.pseudonyms:
                raise UsageError(
                    f"The shards were pseudonymized with another key than {key_file}. The merge needs their key to "
                    "replace the users that only some of them know. Pass it as --pseudonym-key-file."
                )

    def update_mirror(self, merged: Mirror) -> None:
        if self._pseudonymizer:
            self._pseudonymizer.load_namespaces(merged.state.header.sealed_namespaces)
            log = IdentityLog(merged, self._pseudonymizer)
            log.import_logs(self._roots)
            log.update_stored_records()
