"""The requests for one parent: a page of its children, or its file."""

from collections import Counter

from msgspec import Struct, field
from msgspec.structs import replace

from copima.core.tasks import ResponseBatch
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.resources.types import TruncationTally
from copima.gitlab.rest import UNKNOWN_ENDPOINT, RestListHandler, RestPageTask, RestPosition, RestTask
from copima.records import INSTANCE, Gap, Record
from copima.steps import downloads
from copima.storage.contents import compute_sha256
from copima.storage.mirror import Mirror
from copima.storage.paths import get_safe_name
from copima.streams import KeepRecords, MarkParentFetched

# An endpoint that has returned "no such endpoint" this often, and nothing else, is not requested again.
MIN_UNSUPPORTED_RESPONSES = 5


class ParentVersion(Struct, frozen=True, array_like=True):
    id: str
    # None if the response must not be reused by a later crawl.
    hash: int | None


class FetchChildPage(RestPageTask, frozen=True, kw_only=True):
    parent: ParentVersion
    has_stored_children: bool = False
    # For an endpoint with `check_truncation`.
    parent_values: Record = field(default_factory=dict)
    tally: TruncationTally = TruncationTally()
    # Another resource's task for the same page. It gets this response, and requests any further page itself.
    shared_task: FetchChildPage | None = None

    @property
    def parent_id(self) -> str:
        return self.parent.id


class DownloadFile(RestTask, frozen=True, kw_only=True):
    parent: ParentVersion
    max_megabytes: int
    # The API path of the group or project that has the file, if that is not the task's area.
    owner: str = ""

    @property
    def parent_id(self) -> str:
        return self.parent.id

    @property
    def owner_path(self) -> str:
        return f"{self.owner}/" if self.owner else super().owner_path


class EndpointSupport:
    """Tracks the endpoints that the server lacks, to avoid a request and a gap for each parent."""

    def __init__(self) -> None:
        self._unsupported_counts: Counter[str] = Counter()
        self._supported: set[str] = set()

    def is_missing(self, task: RestTask) -> bool:
        name = task.source_name
        return self._unsupported_counts[name] >= MIN_UNSUPPORTED_RESPONSES and name not in self._supported

    def record_result(self, task: FetchChildPage | DownloadFile, batch: ResponseBatch) -> None:
        """Record the endpoint's support, and mark the parent as fetched unless it is unfinished, denied or failed."""
        if any(gap.reason == "unsupported" for gap in batch.gaps):
            self._unsupported_counts[task.source_name] += 1
        else:
            self._supported.add(task.source_name)
        is_finished = not batch.next_tasks and all(gap.reason == "truncated" for gap in batch.gaps)
        if is_finished and task.parent.hash is not None:
            batch.effects.append(MarkParentFetched(task.stream, task.parent.id, task.parent.hash))


def _report_if_skipped(task: RestTask, response: ApiResponse, batch: ResponseBatch) -> bool:
    if is_skipped := response == ApiResponse():
        batch.gaps.append(Gap(INSTANCE, task.stream.resource, "unsupported", UNKNOWN_ENDPOINT))
    return is_skipped


class ChildPageHandler(RestListHandler[FetchChildPage]):
    def __init__(self, support: EndpointSupport) -> None:
        self._support = support

    def build_request(self, task: FetchChildPage) -> ApiRequest | None:
        return None if self._support.is_missing(task) else super().build_request(task)

    def parse_response(self, task: FetchChildPage, response: ApiResponse, batch: ResponseBatch) -> None:
        if not _report_if_skipped(task, response, batch):
            super().parse_response(replace(task, shared_task=None), response, batch)
            self._support.record_result(task, batch)
        if task.shared_task:
            self.parse_response(task.shared_task, response, shared_batch := ResponseBatch())
            batch.record_batches += shared_batch.record_batches
            batch.gaps += shared_batch.gaps
            batch.next_tasks += shared_batch.next_tasks
            batch.effects += shared_batch.effects

    def handle_page(
        self, task: FetchChildPage, rows: list[Record], next_position: RestPosition | None, batch: ResponseBatch
    ) -> None:
        is_emptied = task.has_stored_children and not (rows or next_position or task.position.query)
        if is_emptied and not task.scheduling.attempt_count and batch.retry_task(task):
            return  # one empty response is no evidence that the children are deleted
        tally, truncation = task.tally, ""
        if check_truncation := task.source.endpoint.check_truncation:
            tally, truncation = check_truncation(task.parent_values, rows, tally)
        if convert_page := task.source.endpoint.convert_page:
            rows = convert_page(task.parent_values, rows, not (task.position.query or next_position))
        self.handle_rows(task, rows, batch)
        if next_position:
            batch.next_tasks.append(task.create_follow_up(position=next_position, tally=tally))
        elif truncation:
            batch.add_gap(task, "truncated", truncation)


class DownloadHandler:
    def __init__(self, support: EndpointSupport, mirror: Mirror) -> None:
        self._support, self._mirror = support, mirror

    def build_request(self, task: DownloadFile) -> ApiRequest | None:
        is_missing = self._support.is_missing(task)
        return None if is_missing else downloads.build_download_request(self._mirror.root, task, task.max_megabytes)

    def parse_response(self, task: DownloadFile, response: ApiResponse, batch: ResponseBatch) -> None:
        if _report_if_skipped(task, response, batch):
            return
        endpoint, source = task.source.endpoint, downloads.get_download_path(self._mirror.root, task.id)
        if failure := downloads.classify_download_failure(response, task.max_megabytes):
            is_absent = failure[0] == "denied" and response.status == 404 and "Project" not in response.message
            if not (is_absent and endpoint.absent_response == "404"):
                batch.add_gap(task, *failure)
            if response.is_too_large:  # a file that was stored under a higher limit is kept
                batch.effects.append(KeepRecords(task.stream, [task.parent_id]))
        elif (size := source.stat().st_size) or not endpoint.absent_response:
            name = endpoint.download_path.format_map(
                {key: get_safe_name(value) for key, value in task.path_values.items()}
            )
            record = {
                "id": task.parent_id,
                "size": size,
                "sha256": compute_sha256(source),
                "_file": name,
                "_area": task.area_id,
            }
            downloads.install_file(source, self._mirror.get_directory(task.area_id) / name)
            batch.add_record(task.stream, record)
        source.unlink(missing_ok=True)
        self._support.record_result(task, batch)
