"""The state that the search of one platform shares: its options, its connection and its warnings."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from itertools import batched
from typing import Any

from copima.config.options import Options
from copima.exceptions import CopimaError
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.splitting import split_failed_items
from copima.portal.activity import ActivityWindow
from copima.portal.innersource_metadata import parse_metadata
from copima.portal.repository import Repository
from copima.utils.text import escape_control_characters

logger = logging.getLogger(__name__)
SendFunction = Callable[[ApiRequest, str], Awaitable[ApiResponse]]
SleepFunction = Callable[[float], Awaitable[None]]
# The run fails if the number of failed repositories exceeds both limits.
MAX_FAILURE_COUNT, MAX_FAILURE_RATIO = 3, 0.2


class SearchContext:
    def __init__(self, host: str, options: Options, now: datetime, send: SendFunction, sleep: SleepFunction) -> None:
        self.host, self.options, self.now, self.sleep = host, options, now, sleep
        self.activity_window = ActivityWindow(now)
        self.warning_count = 0
        # Of the repositories with the topic: the number that are included, and the numbers excluded, by reason.
        self.included_count = 0
        self.excluded_counts: Counter[str] = Counter()
        self._send = send
        self._semaphore = asyncio.Semaphore(options.concurrency)
        self._failed_repositories: set[str] = set()

    async def send_request(self, request: ApiRequest, base_url: str | None = None) -> ApiResponse:
        async with self._semaphore:
            await self.sleep(0)  # raises if the run is stopping
            return await self._send(request, base_url or self.host)

    def apply_filters(self, visibility: str | None, is_archived: bool) -> bool:
        """Return True if a repository passes --visibility and --include-archived, and count the result."""
        reason = "archived" if is_archived and not self.options.include_archived else ""
        if visibility not in self.options.visibility:
            reason = visibility or "private"
        if reason:
            self.excluded_counts[reason] += 1
        else:
            self.included_count += 1
        return not reason

    def log_warning(self, full_name: str, message: str) -> None:
        self.warning_count += 1
        logger.warning("%s", escape_control_characters(f"{full_name} on {self.host}: {message}"))

    def record_failure(self, full_name: str, subject: str, cause: str) -> None:
        """Warn that `subject` of a repository failed. Raise if so many fail that the existing file is preferable."""
        self.log_warning(full_name, f"{subject} could not be read ({cause})")
        self._failed_repositories.add(full_name)
        if exceeds_failure_limit(len(self._failed_repositories), self.included_count):
            raise CopimaError(
                f"{self.host} failed on {len(self._failed_repositories)} of {self.included_count} repositories, most "
                f"recently with: {cause}. Check the server and the token's permissions, and run again."
            )

    def load_metadata(self, repository: Repository, text: str | None, byte_count: int) -> None:
        repository.metadata, warnings = parse_metadata(text, byte_count)
        if warnings:
            self.log_warning(repository.full_name, "; ".join(warnings[:5]) + ("; and more" if warnings[5:] else ""))


def exceeds_failure_limit(failure_count: int, total_count: int) -> bool:
    return failure_count > max(MAX_FAILURE_COUNT, MAX_FAILURE_RATIO * total_count)


async def run_concurrently[T](function: Callable[[T], Awaitable[Any]], items: Iterable[T]) -> None:
    await asyncio.gather(*map(function, items))


async def fetch_in_batches[T](
    fetch_batch: Callable[[Sequence[T], bool], Awaitable[Sequence[T]]], items: Sequence[T], batch_size: int
) -> None:
    """Call `fetch_batch(batch, is_last_attempt)`, and retry the items that it returns in halves, and finally alone."""

    async def fetch_with_splitting(batch: Sequence[T], is_retry: bool = False) -> None:
        is_last_attempt = is_retry and len(batch) == 1
        if (failed_items := await fetch_batch(batch, is_last_attempt)) and not is_last_attempt:
            parts = split_failed_items(failed_items, is_timeout=True)
            await run_concurrently(lambda part: fetch_with_splitting(part, True), parts)

    await run_concurrently(fetch_with_splitting, batched(items, batch_size, strict=False))


def get_nested(value: Any, *keys: str) -> Any:
    """Return `value[keys[0]][keys[1]]…`, or None if any level is null or missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def get_nodes(value: Any, *keys: str) -> list[dict[str, Any]]:
    """Return the non-null nodes of the GraphQL connection at `keys`."""
    return list(filter(None, get_nested(value, *keys, "nodes") or ()))


def describe_failure(response: ApiResponse) -> str:
    return response.error or response.message
