"""Durable writes to files that only their owner can read."""

import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

logger = logging.getLogger(__name__)
TEMPORARY_SUFFIX = "@new"
MIN_CONCURRENT_SYNC_COUNT, SYNC_THREAD_COUNT = 64, 16


def _open_descriptor(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def open_private(path: Path, mode: str = "wb") -> BinaryIO:
    return open(path, mode, opener=_open_descriptor)  # type: ignore[return-value]


def get_stat(path: Path) -> os.stat_result | None:
    """Return the stat of `path`, or None if it does not exist. Any other error, such as a denial, is raised."""
    try:
        return path.stat()
    except FileNotFoundError, NotADirectoryError:
        return None


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it does not exist."""
    return stat.st_size if (stat := get_stat(path)) else 0


def fsync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_directory(directory: Path) -> None:
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        fsync_directory(directory.parent)


@contextmanager
def open_durable(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, and sync its content when the block ends."""
    create_directory(path.parent)
    with open_private(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def append_to_files(appends: Iterable[tuple[Path, Iterable[bytes]]]) -> None:
    """Append to each file, and sync them. All are written first, so that the file system can commit them together."""
    paths, changed_directories = [], set()
    for path, chunks in appends:
        if not get_file_size(path):
            changed_directories.add(path.parent)
            for directory in reversed(list(takewhile(lambda parent: not parent.is_dir(), path.parents))):
                directory.mkdir(mode=0o700, exist_ok=True)
                changed_directories.add(directory.parent)
        with open_private(path, "ab") as file:
            file.writelines(chunks)
        paths.append(path)
    _sync_paths(_fsync_file, paths)
    _sync_paths(fsync_directory, changed_directories)


def _fsync_file(path: Path) -> None:
    with open_private(path, "ab") as file:
        os.fsync(file.fileno())


def _sync_paths(sync_path: Callable[[Path], None], paths: Collection[Path]) -> None:
    """Sync `paths`, concurrently if there are many. Each sync waits for a disk flush, and concurrent ones share one."""
    if len(paths) < MIN_CONCURRENT_SYNC_COUNT:
        for path in paths:
            sync_path(path)
    else:
        with ThreadPoolExecutor(SYNC_THREAD_COUNT) as executor:
            list(executor.map(sync_path, paths))


def get_temporary_path(path: Path) -> Path:
    return path.with_name(path.name + TEMPORARY_SUFFIX)


@contextmanager
def open_replacement(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` atomically with the content that the block writes."""
    try:
        with open_durable(get_temporary_path(path)) as file:
            yield file
        get_temporary_path(path).replace(path)
    finally:
        get_temporary_path(path).unlink(missing_ok=True)
    fsync_directory(path.parent)


def replace_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        with open_replacement(path) as file:
            file.write(content)


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a small file atomically, through a unique temporary name, so that several processes can do it at once."""
    target = path.resolve()  # a symlink, as into a dotfiles repository, remains one
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    temporary_path = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        temporary_path.chmod(mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    fsync_directory(target.parent)


def write_status_file(path: Path, content: bytes) -> None:
    """Replace a file that is rewritten every few seconds. It is not synced, and an error is only logged."""
    try:
        with open_private(get_temporary_path(path)) as file:
            file.write(content)
        get_temporary_path(path).replace(path)
    except OSError as error:
        logger.info("Cannot write %s: %s", path, error.strerror)
        with suppress(OSError):
            get_temporary_path(path).unlink()
