"""Runs each command in a separate process, and reads its output files."""

import asyncio
import json
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from copima.storage.state import read_snapshot, write_snapshot

CHECKOUT_DIRECTORY = Path(__file__).parent.parent
SHARED_DIRECTORY = CHECKOUT_DIRECTORY.parent / "shared"
KEY_FIELDS = {"files": "path", "branches": "name", "tags": "name", "tree": "path", "shares": "group_id"}
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["preload"])


def _run_program(program, arguments, environment, directory, log_directory, setup_function):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for file_descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(log_directory / name, os.O_WRONLY | os.O_CREAT), file_descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [program, *arguments]
    if setup_function:
        setup_function()
    if program == "scrapy":
        from scrapy.cmdline import execute as main
    else:
        from copima.cli.app import main
    main()


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


class CommandProcess:
    def __init__(self, program, arguments, environment, directory, setup_function=None):
        self.log_directory = Path(mkdtemp(dir=directory.parent, prefix="logs"))
        self.process = FORK_SERVER.Process(
            target=_run_program,
            args=(program, list(map(str, arguments)), environment, directory, self.log_directory, setup_function),
        )
        self.process.start()

    def send_signal(self, signal_number):
        if self.process.is_alive():
            os.kill(self.process.pid, signal_number)

    def wait(self, timeout_seconds=300):
        self.process.join(timeout_seconds)
        has_timed_out = self.process.is_alive()
        self.send_signal(signal.SIGKILL)
        self.process.join()
        stdout, stderr = (
            (self.log_directory / name).read_text() if (self.log_directory / name).exists() else ""
            for name in ("out", "err")
        )
        assert not has_timed_out, f"the process was still running after {timeout_seconds} s:\n{stderr}"
        assert "Traceback" not in stderr, stderr
        return CommandResult(self.process.exitcode, stdout, stderr)


class Shell:
    """An environment with empty working and home directories, and no rate limit."""

    def __init__(self, root):
        self.working_directory, self.home_directory = root / "cwd", root / "home"
        self.working_directory.mkdir(parents=True)
        self.home_directory.mkdir()
        self.output_directory = self.working_directory / "output"
        self._processes = []
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home_directory),
            "SCRAPY_SETTINGS_MODULE": "copima.settings",
            "COPIMA_RATE_LIMIT": "0",
        }

    def start_command(self, *arguments, program="copima", setup_function=None, **variables):
        """Start a command. An importable function can run first in its process. A variable set to None is unset."""
        environment = {name: str(value) for name, value in (self.environment | variables).items() if value is not None}
        self._processes.append(CommandProcess(program, arguments, environment, self.working_directory, setup_function))
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            process.send_signal(signal.SIGKILL)

    def run_command(self, *arguments, expected_exit_code=0, **options):
        """Run a command to completion, and assert its exit code, unless the expected one is None."""
        result = self.start_command(*arguments, **options).wait()
        assert expected_exit_code is None or result.exit_code == expected_exit_code, (
            f"exit code {result.exit_code}:\n{result.stdout}{result.stderr}"
        )
        return result

    def set_server(self, gitlab, token):
        self.environment |= {"GITLAB_HOST": gitlab.url, "GITLAB_TOKEN": token}


def wait_until(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def hold_requests(server, substring):
    """Delay the requests whose path or query contains `substring`, until the returned list is cleared."""
    hold_flag = [True]

    async def intercept_request(request):
        while hold_flag and substring in request.path + request.query:
            await asyncio.sleep(0.02)

    server.intercept = intercept_request
    return hold_flag


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line] if path.exists() else []


def find_record_files(output):
    for path in sorted(output.rglob("*.jsonl")):
        parts = path.relative_to(output).parts
        if (
            path.is_file()
            and path.stem not in ("gaps", "history")
            and "files" not in parts[2:]
            and "@" not in "".join(parts)
        ):
            yield path


def read_keys(output):
    """Return {area path: {resource: keys}}, and assert that no file is empty or repeats a key."""
    keys_by_area = {}
    for path in find_record_files(output):
        keys = Counter(record[KEY_FIELDS.get(path.stem, "id")] for record in read_records(path))
        assert keys and max(keys.values()) == 1, f"{path} is empty, or repeats {keys.most_common(1)}"
        area = "/".join(part.removesuffix("~") for part in path.relative_to(output).parts[:-1])
        keys_by_area.setdefault(area, {})[path.stem] = set(keys)
    return keys_by_area


def read_record_lines(output):
    """Return the sorted lines of each record file, by relative path."""
    return {str(path.relative_to(output)): sorted(path.read_bytes().splitlines()) for path in find_record_files(output)}


def edit_state(output, edit):
    """Call `edit` with the mirror's portable state, and save the result."""
    state = read_snapshot(output)
    edit(state)
    write_snapshot(output, state)


def read_gaps(output, reason=None):
    return [gap for gap in read_records(output / "gaps.jsonl") if reason in (None, gap["reason"])]
