"""Runs the `git` program without any of the user's or the system's configuration."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO

MIN_VERSION = (2, 31)  # for --diff-merges=first-parent
# A small repository can have a tree with billions of entries.
MAX_OUTPUT_BYTES = 2 * 2**30
MAX_BUFFERED_BYTES, READ_SIZE = 4 * 2**20, 2**16
# Without HOME and XDG_CONFIG_HOME, Git finds no configuration and no attributes of the user's.
INHERITED_VARIABLES = ("PATH", "SYSTEMROOT", "LD_LIBRARY_PATH", "DEVELOPER_DIR")
FIXED_VARIABLES = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_FLUSH": "0",
    "LC_ALL": "C",
}
# Standard input ends when the parent closes it or dies. A process that is being killed may still create a file.
WATCHDOG_SCRIPT = 'trap "" TERM; read -r line; kill -TERM -$$; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'


class GitError(Exception):
    """Git has failed, or the server's response is not valid in Git's protocol."""


def _create_environment(variables: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    return {**inherited, **FIXED_VARIABLES, **variables}


@cache
def find_program_problem() -> str:
    """Return why the `git` program cannot be used, or an empty string if it can."""
    try:
        output = subprocess.run(["git", "--version"], env=_create_environment({}), capture_output=True).stdout
    except FileNotFoundError:
        return "the git program is not on the PATH"
    except OSError as error:
        return f"the git program cannot be run ({error.strerror})"
    if not (match := re.match(rb"git version (\d+)\.(\d+)", output)):
        return "the git program does not report its version"
    if (int(match[1]), int(match[2])) < MIN_VERSION:
        return (
            f"the git program has version {int(match[1])}.{int(match[2])}, older than {MIN_VERSION[0]}.{MIN_VERSION[1]}"
        )
    return ""


class ScratchDirectory:
    """A directory that is deleted, after its Git processes are terminated, on `close` or if this process is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._watchdog = None
        if os.name == "posix":
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", WATCHDOG_SCRIPT, "copima-watchdog", path.absolute()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                cwd="/",
                process_group=0,
            )

    @property
    def process_group(self) -> int | None:
        """The process group of the Git processes. It is not the terminal's, so Ctrl-C does not interrupt them."""
        return self._watchdog.pid if self._watchdog else None

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.communicate()
        shutil.rmtree(self.path, ignore_errors=True)


def run_git(
    arguments: Sequence[str], stdin: bytes, directory: Path, variables: Mapping[str, str], scratch: ScratchDirectory
) -> IO[bytes]:
    """Run Git in `directory`, and return its output as an anonymous file. Raise GitError if Git fails."""
    output = SpooledTemporaryFile(MAX_BUFFERED_BYTES, dir=str(scratch.path))  # noqa: SIM115 (the caller closes it)
    with TemporaryFile(dir=scratch.path) as input_file, TemporaryFile(dir=scratch.path) as error_file:
        input_file.write(stdin)
        input_file.seek(0)
        with subprocess.Popen(
            ["git", *arguments],
            stdin=input_file,
            stdout=subprocess.PIPE,
            stderr=error_file,
            cwd=directory,
            env=_create_environment(variables),
            process_group=scratch.process_group,
        ) as process:
            assert process.stdout
            while (chunk := process.stdout.read(READ_SIZE)) and output.tell() <= MAX_OUTPUT_BYTES:
                output.write(chunk)
            if chunk:
                process.kill()
        if process.returncode or chunk:
            output.close()
            error_file.seek(0)
            lines = error_file.read(READ_SIZE).decode(errors="replace").strip().splitlines()
            cause = f"its output exceeds {MAX_OUTPUT_BYTES:,} bytes" if chunk else lines[-1][:300] if lines else ""
            raise GitError(f"git {arguments[0]} failed: {cause or f'exit status {process.returncode}'}")
    output.seek(0)
    return output
