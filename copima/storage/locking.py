"""The lock that prevents two processes from changing one directory."""

import os
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from copima.exceptions import UsageError
from copima.storage.paths import LOCK_FILE
from copima.utils import filesystem


def acquire_lock(path: Path, description: str) -> FileLock:
    filesystem.create_directory(path.parent)
    lock = FileLock(path, mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=0.2)  # `is_locked` holds it for an instant
    except Timeout:
        raise UsageError(
            f"Another copima process is using {description}. Wait for it to end, or choose another directory."
        ) from None
    return lock


def is_locked(root: Path) -> bool:
    """Return True if a process is changing the mirror. This creates and modifies nothing."""
    if sys.platform == "win32":
        return os.path.lexists(root / LOCK_FILE)  # on Windows, filelock deletes the file
    import fcntl

    try:
        with (root / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
