"""Per-parent lists whose rows each describe a file to download: a package's files, a release's links."""

import hashlib
from pathlib import Path

from msgspec import field

from copima.core.tasks import ResponseBatch
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.links import list_base_urls
from copima.gitlab.resources.types import ListedFile
from copima.gitlab.rest import RestListHandler, RestPageTask, RestPosition
from copima.records import GapReason, Record
from copima.steps import downloads
from copima.steps.targets import CrawlTargets
from copima.storage.contents import compute_sha256
from copima.storage.mirror import Mirror
from copima.storage.paths import get_safe_name
from copima.streams import KeepRecords, MarkParentFetched


class FetchListedFiles(RestPageTask, frozen=True, kw_only=True):
    """Download the first of `rows` or, if there is none, request the page at `position`.

    The files of one parent are downloaded sequentially, so the last task can check that all have succeeded.
    """

    parent_values: Record
    # None if the parent must be listed again by the next run.
    parent_hash: int | None
    max_megabytes: int
    # The size and SHA-256 of each intact file of this parent, by its stored path.
    stored_files: dict[str, tuple[int, str]] = field(default_factory=dict)
    rows: tuple[Record, ...] = ()
    has_next_page: bool = False
    # The index of the file's API path to request.
    path_index: int = 0

    @property
    def parent_id(self) -> str:
        return str(self.parent_values["id"])


def _has_checksum(path: Path, checksum: tuple[str, str] | None) -> bool:
    if not checksum:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, checksum[0]).hexdigest() == checksum[1].lower()


class ListedFileHandler(RestListHandler[FetchListedFiles]):
    def __init__(self, mirror: Mirror, targets: CrawlTargets) -> None:
        self._mirror, self._targets = mirror, targets

    def _locate_file(self, task: FetchListedFiles, row: Record) -> tuple[ListedFile, str]:
        """Return the file that `row` describes, and its path relative to the area's directory."""
        area, locate_file = self._targets.get_area(task.area_id), task.source.endpoint.locate_file
        assert locate_file
        file = locate_file(task.parent_values, row, area, list_base_urls(self._mirror.manifest.host, area))
        return file, "/".join((f"@{task.stream.resource}", *map(get_safe_name, file.stored_names)))

    def build_request(self, task: FetchListedFiles) -> ApiRequest | None:
        if not task.rows:
            return super().build_request(task)
        path = self._locate_file(task, task.rows[0])[0].api_paths[task.path_index]
        return downloads.build_download_request(self._mirror.root, task, task.max_megabytes, path)

    def parse_response(self, task: FetchListedFiles, response: ApiResponse, batch: ResponseBatch) -> None:
        if not task.rows:
            super().parse_response(task, response, batch)
            return
        row, source = task.rows[0], downloads.get_download_path(self._mirror.root, task.id)
        file, stored_path = self._locate_file(task, row)
        failure = downloads.classify_download_failure(response, task.max_megabytes)
        if response.status == 404 and task.path_index + 1 < len(file.api_paths):
            batch.next_tasks.append(task.create_follow_up(path_index=task.path_index + 1))
        elif failure or not _has_checksum(source, file.checksum):
            # By name, only the newest of a package's files with that name can be downloaded.
            reason: GapReason = "unsupported" if task.path_index else "failed"
            self._skip_file(task, row, *(failure or (reason, "the bytes do not match the checksum")), batch=batch)
            self._continue_list(task, task.rows[1:], batch)
        else:
            size, sha256 = source.stat().st_size, compute_sha256(source)
            downloads.install_file(source, self._mirror.get_directory(task.area_id) / stored_path)
            self.handle_rows(task, [row | {"size": size, "sha256": sha256, "_file": stored_path}], batch)
            self._continue_list(task, task.rows[1:], batch)
        source.unlink(missing_ok=True)

    def handle_page(
        self, task: FetchListedFiles, rows: list[Record], next_position: RestPosition | None, batch: ResponseBatch
    ) -> None:
        is_emptied = task.stored_files and not (rows or next_position or task.position.query)
        if is_emptied and not task.scheduling.attempt_count and batch.retry_task(task):
            return  # one empty response is no evidence that the files are deleted
        missing_rows = []
        for row in rows:
            file, stored_path = self._locate_file(task, row)
            if stored := task.stored_files.get(stored_path):
                self.handle_rows(task, [row | {"size": stored[0], "sha256": stored[1], "_file": stored_path}], batch)
            elif not file.api_paths:
                self.handle_rows(task, [row], batch)
                batch.add_gap(task, "unsupported", "it links to another host, or to a page", str(row["id"]))
            elif (file.size or 0) > task.max_megabytes * downloads.MEGABYTE:
                self._skip_file(task, row, *downloads.describe_size_limit(task.max_megabytes), batch=batch)
            else:
                missing_rows.append(row)
        page_task = task.create_follow_up(position=next_position or task.position, has_next_page=bool(next_position))
        self._continue_list(page_task, tuple(missing_rows), batch)

    def _skip_file(
        self, task: FetchListedFiles, row: Record, reason: GapReason, detail: str, *, batch: ResponseBatch
    ) -> None:
        batch.effects.append(KeepRecords(task.stream, [str(row["id"])]))
        batch.add_gap(task, reason, detail, str(row["id"]))

    def _continue_list(self, task: FetchListedFiles, rows: tuple[Record, ...], batch: ResponseBatch) -> None:
        parent_hash = None if any(gap.reason in ("failed", "denied") for gap in batch.gaps) else task.parent_hash
        if rows or task.has_next_page:
            batch.next_tasks.append(task.create_follow_up(rows=rows, path_index=0, parent_hash=parent_hash))
        elif parent_hash is not None:
            batch.effects.append(MarkParentFetched(task.stream, task.parent_id, parent_hash))
