"""Requests a page of a declared REST list, and parses the response."""

import re
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from copima.core.tasks import ResponseBatch
from copima.core.transports import RequestTask
from copima.gitlab.http import MAX_EMPTY_PAGES, MAX_PAGE_SIZE, ApiRequest, ApiResponse
from copima.gitlab.resources import REST_SOURCES, RestSource
from copima.records import INSTANCE, GapReason, Record, get_numeric_id
from copima.streams import StreamKey

NEXT_LINK = re.compile(r'<([^>]*)>\s*;\s*rel="?next"?')
# A keyset link repeats the default, page=1.
NUMBERED_PAGE = re.compile(r"(^|&)page(_token)?=([2-9]|\d{2,6})(&|$)")
UNKNOWN_ENDPOINT = "this GitLab has no such endpoint"
MAX_UNPAGINATED_SIZE = 24_000_000  # bytes; a larger list is fetched in pages


class RestTask(RequestTask, frozen=True):
    source_name: str
    area_id: str = INSTANCE
    # The values of the placeholders in the endpoint's path, and parameters that override the declared ones.
    path_values: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)

    @property
    def source(self) -> RestSource:
        return REST_SOURCES[self.source_name]

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, self.source.resource.name)

    @property
    def owner_path(self) -> str:
        owner = self.source.endpoint.owner
        return "" if owner == "Query" else f"{owner.lower()}s/{quote_segment(get_numeric_id(self.area_id))}/"

    @property
    def path(self) -> str:
        values = {name: quote_segment(value) for name, value in self.path_values.items()}
        return f"/api/v4/{self.owner_path}{self.source.endpoint.path.format_map(values)}".removesuffix("/")


class RestPosition(Struct, frozen=True, omit_defaults=True, gc=False):
    # The query string of the page, or None for the first one.
    query: str | None = None
    page_count: int = 0
    fetched_row_count: int = 0
    # An earlier page's last key, renewed at every power of two. A repetition indicates a cycle (Brent's algorithm).
    cycle_check_key: str | None = None
    # The first page's x-total header.
    initial_total: str | None = None
    is_refetch: bool = False
    uses_fallback: bool = False
    uses_page_numbers: bool = False


class RestPageTask(RestTask, frozen=True):
    position: RestPosition = RestPosition()


def quote_segment(text: str) -> str:
    quoted = quote(text, safe="")
    return quoted if quoted.strip(".") else quoted.replace(".", "%2E")


def classify_failure(response: ApiResponse) -> tuple[GapReason, str]:
    """Return the reason and the detail of the gap for a response without rows."""
    if response.error:
        return "failed", response.error
    if response.status == 200:
        return "failed", "the response is not a list of records"
    if response.status == 404 and isinstance(response.data, dict) and "message" not in response.data:
        return "unsupported", UNKNOWN_ENDPOINT
    if response.status == 404 and "Repository" in response.message:
        return "disabled", "the repository is disabled, absent, or restricted for this account"
    return ("denied" if response.status in (401, 402, 403, 404) else "failed"), response.message


def _get_row_key(source: RestSource) -> str:
    return source.endpoint.row_key or source.resource.key


def extract_rows(source: RestSource, response: ApiResponse) -> list[Record] | None:
    """Return the rows that have a key, or None if the response is not a list."""
    data = [response.data] if source.endpoint.is_single and isinstance(response.data, dict) else response.data
    if response.status != 200 or response.error or not isinstance(data, list):
        return None
    key = _get_row_key(source)
    return [row for row in data if isinstance(row, dict) and key in row]


def _get_params(task: RestPageTask) -> dict[str, str]:
    endpoint, position = task.source.endpoint, task.position
    params = dict((endpoint.fallback_params or {}) if position.uses_fallback else endpoint.params)
    if position.uses_page_numbers:
        params.pop("pagination", None)
    page_size = {} if endpoint.is_single else {"per_page": str(MAX_PAGE_SIZE)}
    return {**params, **page_size, **(endpoint.refetch_params if position.is_refetch else {}), **task.params}


class RestListHandler[T: RestPageTask]:
    """Paginates a list, and stores its rows as records. A subclass can use the rows in another way."""

    # An unchanged x-total proves that no row was deleted between two numbered pages.
    trusts_total = True

    def build_request(self, task: T) -> ApiRequest | None:
        params = _get_params(task)
        is_unpaginated = params.get("pagination") == "none"
        path = f"{task.path}?{task.position.query or urlencode(params)}".removesuffix("?")
        return ApiRequest(
            path, use_extended_retries=not is_unpaginated, max_bytes=MAX_UNPAGINATED_SIZE * is_unpaginated
        )

    def parse_response(self, task: T, response: ApiResponse, batch: ResponseBatch) -> None:
        if (rows := extract_rows(task.source, response)) is None:
            self._handle_failure(task, response, batch)
            return
        if len(rows) < (len(response.data) if isinstance(response.data, list) else 1):
            if batch.retry_task(task):
                return
            batch.add_gap(task, "failed", "the response contains an element that is not a record")
        position = None if task.source.endpoint.is_single else self._get_next_position(task, response, rows, batch)
        self.handle_page(task, rows, position, batch)

    def handle_page(
        self, task: T, rows: list[Record], next_position: RestPosition | None, batch: ResponseBatch
    ) -> None:
        self.handle_rows(task, rows, batch)
        if next_position:
            batch.next_tasks.append(task.create_follow_up(position=next_position))

    def handle_rows(self, task: T, rows: list[Record], batch: ResponseBatch) -> None:
        for record in map(task.source.resource.normalize, rows):
            links = {"_area": task.area_id, "_parent": task.parent_id if task.parent_id != record.get("id") else ""}
            batch.add_record(task.stream, record | {name: value for name, value in links.items() if value})

    def _handle_failure(self, task: T, response: ApiResponse, batch: ResponseBatch) -> None:
        reason, detail = classify_failure(response)
        is_rejected = _get_params(task).get("pagination") == "none" or response.status in (400, 405, 422)
        has_fallback = task.source.endpoint.fallback_params is not None and not task.position.uses_fallback
        if reason == "failed" and is_rejected and has_fallback:
            position = RestPosition(is_refetch=task.position.is_refetch, uses_fallback=True)
            batch.next_tasks.append(task.create_follow_up(position=position))
        # The retry middleware accepts a response such as 409 Resource lock, which may still be transient.
        elif reason != "failed" or response.error or not batch.retry_task(task):
            batch.add_gap(task, reason, detail)

    def _get_next_position(
        self, task: T, response: ApiResponse, rows: list[Record], batch: ResponseBatch
    ) -> RestPosition | None:
        position = task.position
        if not (query := _get_next_query(task, response)):
            return self._get_refetch_position(task, response)
        last_key = str(rows[-1][_get_row_key(task.source)]) if rows else query
        is_repeated = query == position.query or last_key == position.cycle_check_key
        if is_repeated or position.page_count > position.fetched_row_count + MAX_EMPTY_PAGES:
            batch.add_gap(task, "failed", "the server's next page leads back to an earlier one")
            return None
        return replace(
            position,
            query=query,
            page_count=position.page_count + 1,
            fetched_row_count=position.fetched_row_count + len(rows),
            cycle_check_key=last_key if (position.page_count + 1).bit_count() == 1 else position.cycle_check_key,
            initial_total=position.initial_total if position.query else response.headers.get("x-total"),
        )

    def _get_refetch_position(self, task: T, response: ApiResponse) -> RestPosition | None:
        """Return the position to refetch from if the last page is ambiguous or rows may have been skipped."""
        position, params = task.position, _get_params(task)
        if not position.query:
            # A full page without pagination headers: page numbers detect whether a proxy has removed them.
            is_ambiguous = str(len(response.data)) == params["per_page"] and "x-next-page" not in response.headers
            return replace(position, uses_page_numbers=True) if is_ambiguous and "pagination" in params else None
        # A deletion between two numbered pages hides a row, which a second listing finds.
        is_steady = (
            self.trusts_total and position.initial_total and response.headers.get("x-total") == position.initial_total
        )
        if NUMBERED_PAGE.search(position.query) and not (is_steady or position.is_refetch):
            return replace(position, query=None, page_count=0, cycle_check_key=None, is_refetch=True)
        return None


def _get_next_query(task: RestPageTask, response: ApiResponse) -> str | None:
    # A link has the server's external URL, which need not be the configured one, so only its query is used.
    if link := NEXT_LINK.search(response.headers.get("link", "")):
        return urlencode(parse_qsl(urlsplit(link[1]).query, keep_blank_values=True))
    params = dict(parse_qsl(task.position.query)) if task.position.query else _get_params(task)
    if "x-next-page" in response.headers:
        next_page = response.headers["x-next-page"].strip()
        return urlencode(params | {"page": next_page}) if next_page else None
    if "link" in response.headers or "pagination" in params or str(len(response.data)) != params.get("per_page"):
        return None
    return urlencode(params | {"page": str(int(params.get("page", 1)) + 1)})  # a proxy has removed the headers
