"""Fetches pages of commits through REST, and stages them."""

from datetime import datetime
from urllib.parse import urlencode

import orjson

from copima.core.tasks import ResponseBatch, StagedValue
from copima.core.transports import RequestTask
from copima.gitlab.http import MAX_PAGE_SIZE, ApiRequest, ApiResponse
from copima.gitlab.resources import REST_SOURCES
from copima.gitlab.rest import classify_failure, extract_rows
from copima.records import Gap, Record, get_numeric_id
from copima.steps.repository.refs import stage_error
from copima.storage.lines import encode_record
from copima.streams import StreamKey
from copima.utils.text import format_timestamp

SOURCE = REST_SOURCES["commits:Project/repository/commits"]
PAGES_PER_WINDOW = 10
# The keys of staged errors: one that ends the search for missing commits, and one that smaller pages may avoid.
FINAL_ERROR, PAGE_ERROR = "final", "page"


class FetchCommits(RequestTask, frozen=True):
    area_id: str
    page_size: int = MAX_PAGE_SIZE
    # The task schedules the pages after its own.
    continues: bool = False
    # A failure becomes a gap, instead of a request for fewer commits.
    is_last_resort: bool = False
    # The error that a request with stats has caused. The commits are then requested without.
    stats_error: str = ""

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "commits")


class FetchCommitsByDate(FetchCommits, frozen=True):
    """Fetch the newest commits of all refs, up to the committer date `until`."""

    until: int | None = None
    # The history is long, so it is divided into time windows that are fetched concurrently.
    splits_into_windows: bool = False
    window_start: int | None = None


class FetchCommitRange(FetchCommits, frozen=True):
    """Fetch one page of the commits that are reachable from a revision or are in a range."""

    revision: str = ""
    page_index: int = 0
    # The last commit of the previous page. A server that ignores `page` returns it again.
    previous_commit_id: str = ""
    follows_failed_page: bool = False


class FetchCommitsById(RequestTask, frozen=True):
    """Store the commits that Git cannot convert to the server's form. They are in history order."""

    area_id: str
    commit_ids: tuple[str, ...]
    is_single: bool = False

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "commits")


def _build_path(area_id: str, params: dict[str, str]) -> str:
    return f"/api/v4/projects/{get_numeric_id(area_id)}/{SOURCE.endpoint.path}?{urlencode(params)}"


def parse_commit_time(commit: Record) -> int | None:
    """Return the committer time of `commit`, or None if it is invalid. Git accepts any date."""
    try:
        format_timestamp(seconds := int(datetime.fromisoformat(commit["committed_date"]).timestamp()))
    except KeyError, TypeError, ValueError, OverflowError, OSError:
        return None
    return seconds


class CommitPageHandler:
    def build_request(self, task: FetchCommits) -> ApiRequest:
        params = {**SOURCE.endpoint.params, "per_page": str(task.page_size), "page": "1"}
        if isinstance(task, FetchCommitRange):
            params |= {"page": str(task.page_index + 1), "ref_name": task.revision}
        elif isinstance(task, FetchCommitsByDate):
            params |= {"all": "true"} | ({} if task.until is None else {"until": format_timestamp(task.until)})
        if task.stats_error:
            params["with_stats"] = "false"
        return ApiRequest(_build_path(task.area_id, params), use_extended_retries=task.is_last_resort)

    def parse_response(self, task: FetchCommits, response: ApiResponse, batch: ResponseBatch) -> None:
        if (rows := extract_rows(SOURCE, response)) is None:
            _handle_failure(task, response, batch)
            return
        if isinstance(task, FetchCommitsByDate):
            rows.reverse()  # with all=true, each page has its oldest commit first
            _schedule_older_commits(task, rows, batch)
        elif isinstance(task, FetchCommitRange):
            _schedule_next_pages(task, rows, batch)
        for row in rows:
            row["_area"], parent_ids = task.area_id, orjson.dumps(row.get("parent_ids") or []).decode()
            sort_key = 0 if task.continues else parse_commit_time(row) or 0  # only --commits-depth sorts by it
            batch.staged_values.append(
                StagedValue(task.area_id, "commit", row["id"], parent_ids, encode_record(row), sort_key)
            )
            if task.stats_error:
                batch.gaps.append(Gap(*task.stream, "failed", f"stats: {task.stats_error}", row["id"]))


class CommitsByIdHandler:
    """Fetches commits by id. A page can include the next ids too, so the cost is at most that of a full listing."""

    def build_request(self, task: FetchCommitsById) -> ApiRequest:
        is_single = task.is_single or len(task.commit_ids) == 1
        params = {"per_page": str(1 if is_single else MAX_PAGE_SIZE), "ref_name": task.commit_ids[0]}
        return ApiRequest(
            _build_path(task.area_id, {**SOURCE.endpoint.params, **params}), use_extended_retries=is_single
        )

    def parse_response(self, task: FetchCommitsById, response: ApiResponse, batch: ResponseBatch) -> None:
        rows, first_id = extract_rows(SOURCE, response), task.commit_ids[0]
        if rows is None and not task.is_single and len(task.commit_ids) > 1:
            batch.next_tasks.append(task.create_follow_up(is_single=True))
            return
        found = {row["id"]: row for row in rows or () if row["id"] in task.commit_ids}
        for row in found.values():
            batch.add_record(task.stream, row | {"_area": task.area_id})
        if first_id not in found:
            detail = classify_failure(response)[1] if rows is None else "the server does not list it"
            batch.add_gap(task, "failed", detail, first_id)
        if remaining_ids := tuple(each for each in task.commit_ids[1:] if each not in found):
            batch.next_tasks.append(task.create_follow_up(commit_ids=remaining_ids, is_single=False))


def _schedule_next_pages(task: FetchCommitRange, rows: list[Record], batch: ResponseBatch) -> None:
    """Schedule the next pages. The response has no total, so their concurrency grows with the page index."""
    if task.continues and len(rows) == task.page_size and rows[-1]["id"] != task.previous_commit_id:
        page_count = max(1, task.page_index // 16)
        batch.add_tasks(
            task.create_follow_up(
                page_index=task.page_index + n,
                previous_commit_id=rows[-1]["id"],
                continues=n == page_count,
                follows_failed_page=False,
            )
            for n in range(1, page_count + 1)
        )


def _schedule_older_commits(task: FetchCommitsByDate, rows: list[Record], batch: ResponseBatch) -> None:
    """Continue with `until` set to the committer date of the page's oldest commit.

    From GitLab 18.8, every page of all=true but the first repeats the newest commits, because Gitaly applies the
    offset after --reverse (lib/api/commits.rb, Gitaly's find_commits.go). So only page 1 is requested. The commits that
    a date cursor skips are found by the reachability walk, and fetched by `ref_name`.
    """
    first, last = map(parse_commit_time, (rows[0], rows[-1])) if len(rows) == task.page_size else (None, None)
    if not task.continues:  # with --commits-depth, the walk decides whether to continue
        has_more = first is not None and last is not None and first != last
        batch.staged_values.append(
            StagedValue(task.area_id, "until", "", str(min(first or 0, last or 0)) if has_more else "")
        )
        return
    if first is None or last is None or (task.until is not None and min(first, last) > task.until):
        return  # the last page, or the server has ignored `until`
    # `until` is inclusive, so a page of commits from one second would be returned again.
    until = min(first, last) - (min(first, last) == task.until)
    window_seconds = PAGES_PER_WINDOW * abs(first - last)
    if task.window_start is None and task.splits_into_windows and 0 < window_seconds < until:
        batch.next_tasks.append(task.create_follow_up(until=until - window_seconds))
        batch.next_tasks.append(task.create_follow_up(until=until, window_start=until - window_seconds))
    elif until > (-1 if task.window_start is None else task.window_start):
        batch.next_tasks.append(task.create_follow_up(until=until))


def _handle_failure(task: FetchCommits, response: ApiResponse, batch: ResponseBatch) -> None:
    """Handle a failed page. The reachability walk finds its missing commits, and requests smaller pages."""
    reason, detail = classify_failure(response)
    if task.page_size == 1 and reason == "failed" and not task.is_last_resort:
        # Stats are the expensive part: a huge commit can time out with them and succeed without.
        batch.next_tasks.append(task.create_follow_up(is_last_resort=True, continues=False, stats_error=detail))
        return
    is_final = task.is_last_resort or (reason != "failed" and response.status != 400)
    if isinstance(task, FetchCommitRange) and task.continues and not (is_final or task.follows_failed_page):
        batch.next_tasks.append(task.create_follow_up(page_index=task.page_index + 1, follows_failed_page=True))
    batch.staged_values.append(stage_error(task.area_id, FINAL_ERROR if is_final else PAGE_ERROR, reason, detail))
