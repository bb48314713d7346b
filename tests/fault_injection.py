"""Fault injection: functions that run in a command's process before the command starts."""

import os
import resource
import signal
import sys
from pathlib import Path

from copima.planning import scope


def kill_at_fsync(fsync_count):
    """Send SIGKILL to the process in place of the `os.fsync` call that follows `fsync_count` successful ones."""
    remaining_calls, original_fsync = iter(range(fsync_count, -1, -1)), os.fsync

    def fsync_or_kill(file_descriptor):
        if not next(remaining_calls):
            os.kill(os.getpid(), signal.SIGKILL)
        original_fsync(file_descriptor)

    os.fsync = fsync_or_kill


def limit_file_size(max_file_size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))


def prepend_sys_path(directory):
    sys.path.insert(0, str(directory))


def treat_loopback_as_gitlab_com():
    scope.PUBLIC_SITES = ("127.0.0.1",)


def kill_at_rename(rename_count):
    """Send SIGKILL to the process in place of the `Path.rename` call that follows `rename_count` successful ones."""
    remaining_calls, original_rename = iter(range(rename_count, -1, -1)), Path.rename

    def rename_or_kill(source, target):
        if not next(remaining_calls):
            os.kill(os.getpid(), signal.SIGKILL)
        return original_rename(source, target)

    Path.rename = rename_or_kill
