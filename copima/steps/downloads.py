"""Responses that are files. Each is streamed to a temporary file, and moved into an area's directory when complete."""

import os
from pathlib import Path
from urllib.parse import urlencode

from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.rest import RestTask, classify_failure
from copima.records import GapReason
from copima.storage.paths import DOWNLOADS_DIRECTORY
from copima.utils import filesystem

MEGABYTE = 1_000_000
DOWNLOAD_TIMEOUT_SECONDS = 3600


def get_download_path(root: Path, task_id: int) -> Path:
    filesystem.create_directory(root / DOWNLOADS_DIRECTORY)
    return root / DOWNLOADS_DIRECTORY / str(task_id)


def build_download_request(root: Path, task: RestTask, max_megabytes: int, path: str = "") -> ApiRequest:
    """Return the download request of `task`. `path` overrides the task's path."""
    path = path or f"{task.path}?{urlencode({**task.source.endpoint.params, **task.params})}".removesuffix("?")
    output_file = get_download_path(root, task.id)
    return ApiRequest(
        path, max_bytes=max_megabytes * MEGABYTE, timeout=DOWNLOAD_TIMEOUT_SECONDS, output_file=output_file
    )


def describe_size_limit(max_megabytes: int) -> tuple[GapReason, str]:
    return "truncated", f"larger than the limit of {max_megabytes} MB (--max-file-mb)"


def classify_download_failure(response: ApiResponse, max_megabytes: int) -> tuple[GapReason, str] | None:
    """Return the gap reason and detail for a failed download, or None if it succeeded."""
    if response.is_too_large:
        return describe_size_limit(max_megabytes)
    return classify_failure(response) if response.error or response.status != 200 else None


def install_file(source: Path, target: Path) -> None:
    with source.open("r+b") as content:
        os.fsync(content.fileno())
    source.chmod(0o600)
    filesystem.create_directory(target.parent)
    source.replace(target)
    filesystem.fsync_directory(target.parent)
