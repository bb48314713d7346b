"""Simulates a power cut: the files and directory entries that were not synced return to their last synced state."""

import os
import random
import signal
import stat
from pathlib import Path

# SQLite syncs its own files, and not through `os.fsync`.
IGNORED_NAME = ".copima"


class SyncedState:
    def __init__(self, root):
        self._root = root
        # By inode: a file's content, or a directory's inodes by name.
        self._synced = {}
        self._descriptors = {}
        self._record_tree(root)

    def _open_inode(self, path):
        """Open `path` and return its inode number. The open descriptor prevents reuse of that number."""
        inode = path.stat().st_ino
        if inode not in self._descriptors:
            self._descriptors[inode] = os.open(path, os.O_RDONLY)
        return inode

    def _read_inode(self, inode):
        path = Path(f"/proc/self/fd/{self._descriptors[inode]}")
        if not stat.S_ISDIR(path.stat().st_mode):
            return path.read_bytes()
        names = os.listdir(path) if path.stat().st_nlink else []  # noqa: PTH208
        return {name: self._open_inode(path / name) for name in names if name != IGNORED_NAME and "yaml@" not in name}

    def _record_tree(self, path):
        self.record_sync(path)
        for child in path.iterdir() if path.is_dir() else ():
            if child.name != IGNORED_NAME:
                self._record_tree(child)

    def record_sync(self, path):
        inode = self._open_inode(path)
        self._synced[inode] = self._read_inode(inode)

    def write_tree(self, target, rng, inode=None):
        """Write a possible post-cut disk state to `target`. With `rng`, each file keeps some of its unsynced bytes."""
        inode = inode or self._open_inode(self._root)
        current = self._read_inode(inode)
        content = self._synced.get(inode, type(current)())
        if isinstance(content, dict):
            target.mkdir()
            for name, child in content.items():
                self.write_tree(target / name, rng, child)
        elif rng and current.startswith(content):
            target.write_bytes(current[: rng.choice([len(current), rng.randint(len(content), len(current))])])
        else:
            target.write_bytes(content)


def cut_power_at_fsync(fsync_count, output, target, seed):
    """In place of the fsync after `fsync_count` others, write `output`'s synced state to `target` and send SIGKILL."""
    state, remaining_calls = SyncedState(output), iter(range(fsync_count, -1, -1))

    def record_or_cut(descriptor):
        if not next(remaining_calls):
            state.write_tree(target, random.Random(seed) if seed else None)
            os.kill(os.getpid(), signal.SIGKILL)
        state.record_sync(Path(f"/proc/self/fd/{descriptor}"))

    os.fsync = record_or_cut
