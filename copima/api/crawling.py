"""Runs a crawl in a child process, to isolate the caller's event loop, logging, signals and garbage collector."""

import io
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from types import FunctionType
from typing import IO, Any, Literal, NamedTuple, TextIO

from copima.api.types import RunResult
from copima.config.catalog import CONFIG_SETTING, OPTIONS, find_closest_match
from copima.exceptions import CopimaError, UsageError

type OptionValue = str | os.PathLike[str] | float | date | Iterable[str | os.PathLike[str]] | None

# A token that is passed as an argument replaces these too.
OTHER_CREDENTIAL_OPTIONS = ("token_file", "account", "refresh_token")


class IncompleteCrawlError(CopimaError):
    """The run had a failure or was stopped early. The records that it fetched are stored."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.summary


class RunRequest(NamedTuple):
    mode: Literal["crawl", "sync"]
    # Scrapy's settings and the COPIMA_ settings, with the precedence of the command line.
    settings: dict[str, Any]


def run_crawl(*, check: bool = True, settings: Mapping[str, Any] | None = None, **options: OptionValue) -> RunResult:
    """Run `copima crawl`. Each option has the name of its flag: `host`, `output`, `group`, `with_`, and `token`.

    `settings` are Scrapy settings. With `check`, a run that is not complete raises IncompleteCrawlError.
    """
    return _run_in_child("crawl", check, settings or {}, options)


def run_sync(*, check: bool = True, settings: Mapping[str, Any] | None = None, **options: OptionValue) -> RunResult:
    """Run `copima sync`. It takes the arguments of `run_crawl`, and defaults to the mirror's host and scope."""
    return _run_in_child("sync", check, settings or {}, options)


def _run_in_child(
    mode: Literal["crawl", "sync"], check: bool, settings: Mapping[str, Any], options: Mapping[str, OptionValue]
) -> RunResult:
    options = {name: value for name, value in options.items() if value is not None}
    flags, environment = _split_options(options)
    request = _encode_request(RunRequest(mode, {**settings, **flags}))
    with TemporaryDirectory(prefix="copima-") as directory:
        result_file = Path(directory, "result")
        exit_code = _run_worker(request, result_file, environment)
        if not result_file.exists():
            raise CopimaError(f"The crawl's process ended with the code {exit_code}. Call again to resume the crawl.")
        outcome: RunResult | CopimaError = pickle.loads(result_file.read_bytes())
    if isinstance(outcome, CopimaError):
        raise outcome
    if check and not outcome.is_complete:
        raise IncompleteCrawlError(outcome)
    return outcome


def _split_options(options: Mapping[str, OptionValue]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the COPIMA_ settings and the child's environment, which has the secrets."""
    flags, environment = dict[str, Any](), dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    for name in OTHER_CREDENTIAL_OPTIONS if "token" in options else ():
        for variable in OPTIONS[name].variables:
            environment.pop(variable, None)
    for name, value in options.items():
        if name == "config":
            flags[CONFIG_SETTING] = str(value)
        elif name not in OPTIONS:
            match = find_closest_match(name, {each: each for each in OPTIONS})
            remedy = f"Did you mean {match}?" if match else "docs/configuration.md lists the options."
            raise UsageError(f"{name} is not an option. {remedy}")
        elif OPTIONS[name].secret:
            if not str(value).strip():  # an empty variable counts as unset, so another credential would be used
                raise UsageError(f"{name} is empty. Pass a value, or omit it.")
            environment[OPTIONS[name].setting] = str(value)
        else:
            is_list = isinstance(value, Iterable) and not isinstance(value, str)
            flags[OPTIONS[name].setting] = [str(each) for each in value] if is_list else value  # type: ignore[union-attr]
    return flags, environment


class _RequestPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and (value.__module__ == "__main__" or "<" in value.__qualname__):
            raise UsageError(
                f"settings: {value.__qualname__} cannot be imported by the crawl's own process. "
                "Define it at the top level of a module, and import it from there."
            )
        return NotImplemented


def _encode_request(request: RunRequest) -> bytes:
    try:
        _RequestPickler(buffer := io.BytesIO()).dump(request)
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"A setting cannot be sent to the crawl's process: {error}. Pass plain data.") from None
    return buffer.getvalue()


def _run_worker(request: bytes, result_file: Path, environment: Mapping[str, str]) -> int:
    """Run the worker and return its exit code. It stops when its stdin closes, so it never outlives this process."""
    # A notebook or a test has replaced these streams, and would not show a child's output on the descriptors.
    is_stdout_replaced, is_stderr_replaced = sys.stdout is not sys.__stdout__, sys.stderr is not sys.__stderr__
    with ExitStack() as stack:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "copima.api.worker", result_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if is_stdout_replaced else None,
            stderr=subprocess.PIPE if is_stderr_replaced else None,
            env=environment,
        )
        assert worker.stdin
        for pipe, stream in ((worker.stdout, sys.stdout), (worker.stderr, sys.stderr)):
            if pipe:
                (thread := Thread(target=_copy_lines, args=(pipe, stream), daemon=True)).start()
                stack.callback(thread.join)
        stack.callback(worker.wait)
        stack.callback(_close_pipe, worker.stdin)
        with suppress(BrokenPipeError):
            worker.stdin.write(request)
            worker.stdin.flush()
        return worker.wait()


def _close_pipe(pipe: IO[bytes]) -> None:
    with suppress(BrokenPipeError):
        pipe.close()


def _copy_lines(pipe: IO[bytes], stream: TextIO) -> None:
    with pipe:
        for line in pipe:
            with suppress(OSError, ValueError):  # the pipe must be drained even if the stream is closed
                stream.write(line.decode(errors="replace"))
