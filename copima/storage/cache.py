"""The per-user directory for data that is derived from a mirror, such as the query cache.

It is outside the mirror, which may be read-only, may be published, or may come from an untrusted source with a forged
cache. It holds copies of private records, so only its owner can read it, and it is deleted once the mirror no longer
exists.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from copima.config.directories import get_home_directory
from copima.storage.paths import MANIFEST_FILE, SNAPSHOT_FILE
from copima.utils import filesystem
from copima.utils.durations import SECONDS_PER_DAY

# This file contains the path of the mirror, and its modification time is that of the last use.
SOURCE_FILE = "source"
MAX_UNUSED_SECONDS = 30 * SECONDS_PER_DAY


def get_cache_directory(root: Path) -> Path:
    """Return the cache directory of the mirror in `root`. It may not exist."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    return (base if base.is_absolute() else get_home_directory() / ".cache") / "copima" / "mirrors" / name


def open_cache_directory(root: Path) -> Path | None:
    """Create the cache directory, and delete obsolete ones. Return None if no private directory is available."""
    directory = get_cache_directory(root)
    try:
        filesystem.create_directory(directory)
        if hasattr(os, "geteuid") and directory.stat().st_uid != os.geteuid():
            return None
        directory.chmod(0o700)
        if not filesystem.get_file_size(source_path := directory / SOURCE_FILE):
            filesystem.replace_file(source_path, os.fsencode(root.resolve()))
        source_path.touch()
    except OSError:
        return None
    for other_directory in directory.parent.iterdir():
        with suppress(OSError):
            if _is_obsolete(other_directory / SOURCE_FILE):
                shutil.rmtree(other_directory)
    return directory


def _is_obsolete(source_path: Path) -> bool:
    root = Path(os.fsdecode(source_path.read_bytes()))
    is_mirror = any(filesystem.get_stat(root / name) for name in (MANIFEST_FILE, SNAPSHOT_FILE))
    return not is_mirror or time.time() - source_path.stat().st_mtime > MAX_UNUSED_SECONDS


def delete_cache(root: Path) -> None:
    """Delete this user's cached data for the mirror in `root`."""
    with suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(get_cache_directory(root))
