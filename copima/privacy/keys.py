"""Creates and reads the pseudonym key."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from copima.config.secrets import read_secret
from copima.exceptions import UsageError
from copima.utils import filesystem

MIN_KEY_LENGTH = 16


def load_key(path: Path, may_create: bool) -> bytes:
    if may_create and not filesystem.get_stat(path):
        _create_key_file(path)
    try:
        key = read_secret(path)
    except ValueError:
        raise UsageError(
            f"The pseudonym key {path} is missing, unreadable or not one line of text. "
            "Pass the file with this mirror's key as --pseudonym-key-file."
        ) from None
    if len(key) < MIN_KEY_LENGTH:
        raise UsageError(
            f"The pseudonym key {path} has {len(key)} characters. Use at least {MIN_KEY_LENGTH} random characters."
        )
    return key.encode()


def _create_key_file(path: Path) -> None:
    """Create the key file `path`. If another process creates it first, that key is kept."""
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}")
    with filesystem.open_durable(temporary_path) as file:
        file.write(secrets.token_hex(32).encode() + b"\n")
    try:
        with suppress(FileExistsError):
            path.hardlink_to(temporary_path)
    finally:
        temporary_path.unlink()
    filesystem.fsync_directory(path.parent)
