"""Path tests that raise on a permission error. Path.exists(), is_file() and is_dir() return False instead."""

import stat
from pathlib import Path


def path_exists(path: Path) -> bool:
    """Return True if there is a directory entry at `path`, even a dangling symlink."""
    return _get_mode(path, follow_symlinks=False) is not None


def is_regular_file(path: Path) -> bool:
    return stat.S_ISREG(_get_mode(path) or 0)


def is_directory(path: Path) -> bool:
    return stat.S_ISDIR(_get_mode(path) or 0)


def _get_mode(path: Path, *, follow_symlinks: bool = True) -> int | None:
    try:
        return path.stat(follow_symlinks=follow_symlinks).st_mode
    except FileNotFoundError, NotADirectoryError:
        return None
