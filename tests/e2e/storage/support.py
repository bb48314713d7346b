"""Helpers for the tests of a mirror's retained records and reported coverage."""

import copy
import json
import signal
from collections import Counter

from harness import read_records

from copima.demo.rows import RECORD_TYPES

HOUR, DAY = 3600, 86_400


def read_history(output):
    """Return the entries of all history files, including those of removed areas."""
    return [entry for path in sorted(output.rglob("history.jsonl*")) for entry in read_records(path)]


def count_deletions(output):
    return Counter(entry["resource"] for entry in read_history(output) if entry["change"] == "gone")


def read_files(output, ignored_names=(".copima", "progress.yaml")):
    paths = (path for path in output.rglob("*") if path.is_file())
    files = {path.relative_to(output): path.read_bytes() for path in paths}
    return {str(path): content for path, content in files.items() if path.parts[0] not in ignored_names}


def read_status(shell):
    return json.loads(shell.run_command("status", "--json").stdout)


def back_up_world(world):
    """Return a copy of `world` that shares its clock."""
    shared = [world.clock, *RECORD_TYPES.values()]
    return copy.deepcopy(world, {id(each): each for each in shared})


def kill_at_request(shell, gitlab, is_last_request, *arguments):
    """Run a command, and kill it at the first request for which `is_last_request` returns True."""
    gitlab.request_log.clear()
    process = shell.start_command(*arguments)
    gitlab.intercept = lambda call: process.send_signal(signal.SIGKILL) if is_last_request(call) else None
    assert process.wait().exit_code == -signal.SIGKILL
    gitlab.intercept = None
