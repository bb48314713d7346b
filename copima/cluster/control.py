"""Discovery of running crawls, and the JSON-RPC client. Each crawl writes its URL and token to a private file."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout

from copima.config.directories import get_config_directory
from copima.exceptions import CopimaError, UsageError
from copima.network.client import send_request
from copima.network.connection import ConnectionConfig
from copima.network.errors import NetworkError
from copima.utils import filesystem

FORMAT_VERSION = 1
REQUEST_TIMEOUT_SECONDS = 120  # a crawl does not respond while it compacts its files


def _get_endpoint_directory() -> Path:
    """Return a directory per machine, because machines can share a home directory."""
    return get_config_directory() / "control" / socket.gethostname()


def _create_lock(endpoint_file: Path) -> FileLock:
    """Return the lock that a running crawl holds. After a kill, another program may use the crawl's port."""
    return FileLock(endpoint_file.with_suffix(".lock"), timeout=0, mode=0o600, thread_local=False)


def _remove_endpoint_files(endpoint_file: Path) -> None:
    for path in (endpoint_file, endpoint_file.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str
    pid: int
    output: str

    @contextmanager
    def publish_file(self) -> Iterator[Path]:
        """Make this endpoint discoverable for the duration of the block."""
        endpoint_file = _get_endpoint_directory() / f"{os.getpid()}.json"
        filesystem.create_directory(endpoint_file.parent)
        try:
            with _create_lock(endpoint_file).acquire(timeout=5):
                filesystem.replace_if_changed(endpoint_file, orjson.dumps({"format": FORMAT_VERSION, **asdict(self)}))
                yield endpoint_file
        finally:
            _remove_endpoint_files(endpoint_file)

    def call_method(self, method: str, **params: Any) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers, connection = {"Authorization": f"Bearer {self.token}"}, ConnectionConfig(use_proxy=False)
        try:
            response = send_request(
                connection, self.url, timeout_seconds=REQUEST_TIMEOUT_SECONDS, headers=headers, json=request
            )
            message = orjson.loads(response.body)
        except NetworkError, orjson.JSONDecodeError:
            raise CopimaError(f"The crawl (process {self.pid}) does not respond. It may have exited.") from None
        if "error" in message:
            raise UsageError(message["error"]["message"])
        return message["result"]


def find_running_crawls() -> Iterator[Endpoint]:
    for endpoint_file in sorted(_get_endpoint_directory().glob("*.json")):
        try:
            with _create_lock(endpoint_file):
                pass
        except Timeout:
            with suppress(FileNotFoundError):
                fields = orjson.loads(endpoint_file.read_bytes())
                if fields.pop("format") == FORMAT_VERSION:
                    yield Endpoint(**fields)
        else:
            _remove_endpoint_files(endpoint_file)


def find_endpoint(output: Path | None) -> Endpoint:
    """Return the crawl that writes to the directory `output` or, if that is None, the only running crawl."""
    endpoints = list(find_running_crawls())
    output_directories = ", ".join(endpoint.output for endpoint in endpoints)
    if not endpoints:
        raise UsageError(
            "No crawl of this user on this machine has JSON-RPC enabled. "
            "Start one with JSONRPC_ENABLED=1 in its environment (for Scrapy, -s JSONRPC_ENABLED=1)."
        )
    if output is None and len(endpoints) > 1:
        raise UsageError(f"Several crawls are running. Select one with --output: {output_directories}.")
    for endpoint in endpoints:
        if output is None or Path(endpoint.output) == output.resolve():
            return endpoint
    raise UsageError(f"No crawl with JSON-RPC enabled writes to {output}. Choose from: {output_directories}.")
