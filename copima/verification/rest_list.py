"""Fetches selected pages of one REST list, and determines which stored records those pages cover."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil
from typing import Any
from urllib.parse import urlencode

from copima.gitlab.http import ApiRequest, ApiResponse
from copima.records import Record
from copima.verification.checks import Field

SendRequest = Callable[[ApiRequest], Awaitable[ApiResponse]]
PAGE_SIZE = 100


@dataclass(frozen=True)
class PageRange:
    """Consecutive pages that have not been fetched."""

    first_page: int
    last_page: int
    has_count_mismatch: bool  # the server and the mirror have different numbers of records in it


@dataclass
class RestList:
    path: str
    parameters: Mapping[str, str]
    sort_field: Field | None
    pages: dict[int, list[Record]] = field(default_factory=dict)  # by page number
    total_count: int | None = None  # GitLab omits X-Total above 10,000 rows
    last_page: int | None = None  # set once a response has announced no next page
    page_size: int = PAGE_SIZE
    error: ApiResponse | None = None

    @property
    def rows(self) -> list[Record]:
        return [row for _, rows in sorted(self.pages.items()) for row in rows]

    async def fetch_page(self, send: SendRequest, page: int) -> None:
        query = urlencode({**self.parameters, "per_page": PAGE_SIZE, "page": page})
        response = await send(ApiRequest(f"{self.path}?{query}"))
        rows = response.data
        is_list = isinstance(rows, list) and all(isinstance(row, dict) and "id" in row for row in rows)
        if response.error or response.status != 200 or not is_list:
            self.error = response
            return
        self.pages[page] = rows
        self.page_size = _read_integer_header(response, "x-per-page") or self.page_size
        self.total_count = _read_integer_header(response, "x-total")
        # A short page is not the last one: GitLab filters rows by permission after paging. A proxy can drop the header.
        if not response.headers.get("x-next-page", len(rows) >= self.page_size):
            self.last_page = min(page, self.last_page or page)

    def covers_record(self, record: Record) -> bool:
        """Return True if `record`, a stored record, would be on a fetched page if the server listed it."""
        value = self.sort_field.get_mirror_value(record) if self.sort_field else None
        for has_start, lower_bound, has_end, upper_bound in self._get_fetched_intervals():
            is_after_start = has_start or (None not in (value, lower_bound) and value > lower_bound)
            if is_after_start and (has_end or (None not in (value, upper_bound) and value < upper_bound)):
                return True
        return False

    def _get_fetched_intervals(self) -> Iterator[tuple[bool, Any, bool, Any]]:
        """Yield (is at start, first value, is at end, last value) for each run of consecutive fetched pages."""
        for first_page in (page for page in self.pages if page - 1 not in self.pages):
            last_page = first_page
            while last_page + 1 in self.pages:
                last_page += 1
            has_end = self.last_page is not None and last_page >= self.last_page
            yield first_page == 1, self._get_sort_value(first_page, 0), has_end, self._get_sort_value(last_page, -1)

    def find_unfetched_ranges(self, stored_records: Sequence[Record]) -> Iterator[PageRange]:
        """Yield the unfetched ranges. Bisecting one with a count mismatch locates a missing or extra record."""
        if self.error or not self.pages:
            return
        row_count = len(stored_records) if self.total_count is None else self.total_count
        last_page = self.last_page or max(ceil(row_count / self.page_size), max(self.pages) + 1)
        values = [self.sort_field.get_mirror_value(record) for record in stored_records] if self.sort_field else []
        for left, right in pairwise([*sorted(page for page in self.pages if page <= last_page), last_page + 1]):
            if right - left > 1:
                lower_bound, upper_bound = self._get_sort_value(left, -1), self._get_sort_value(right, 0)
                stored_count = sum(
                    None not in (value, lower_bound)
                    and value > lower_bound
                    and (not upper_bound or value < upper_bound)
                    for value in values
                )
                server_count = min(row_count, (right - 1) * self.page_size) - left * self.page_size
                yield PageRange(left + 1, right - 1, bool(self.sort_field) and stored_count != server_count)

    def _get_sort_value(self, page: int, index: int) -> Any:
        rows = self.pages.get(page)
        return self.sort_field.get_rest_value(rows[index]) if rows and self.sort_field else None


def _read_integer_header(response: ApiResponse, name: str) -> int | None:
    text = response.headers.get(name, "")
    return int(text) if text.isdecimal() else None
