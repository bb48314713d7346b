"""Stores which discovered files the user has trusted, with the SHA-256 digest of each file that was covered."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from copima.config.directories import get_data_directory
from copima.utils.filesystem import replace_file

Digests = Mapping[str, str]  # by absolute path


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_trusted_digests(path: Path) -> Digests:
    """Return the digests saved when the user trusted `path`, or none if the record is missing or corrupt."""
    try:
        digests = json.loads(_get_record_path(path).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return {}
    return digests if isinstance(digests, dict) else {}


def save_trusted_digests(path: Path, digests: Digests) -> None:
    record_path = _get_record_path(path)
    record_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(record_path, json.dumps(digests, indent=2).encode())


def revoke_trust(path: Path) -> bool:
    """Delete the trust record of `path`, and return True if there was one."""
    try:
        _get_record_path(path).unlink()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def _get_record_path(path: Path) -> Path:
    # The last component is not resolved: relative paths in a symlinked file refer to the symlink's directory.
    return get_data_directory() / "trusted" / f"{compute_digest(os.fsencode(path.parent.resolve() / path.name))}.json"
