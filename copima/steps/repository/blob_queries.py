"""Requests the sizes or the text of many files in one GraphQL query, where REST takes a request per file."""

from collections.abc import Iterator, Sequence
from itertools import batched
from mimetypes import guess_file_type
from typing import Any, ClassVar

from copima.core.tasks import ResponseBatch, SchedulingInfo, StagedValue
from copima.core.transports import RequestTask
from copima.gitlab.areas import AreaInfo
from copima.gitlab.capabilities import COMPLEXITY_ERROR
from copima.gitlab.http import GRAPHQL_PATH, MAX_PAGE_SIZE, ApiRequest, ApiResponse, get_error_messages
from copima.gitlab.rest import MAX_UNPAGINATED_SIZE
from copima.steps import downloads
from copima.steps.base import Handlers
from copima.steps.repository.files import FileStore, MissingFile, get_tree_namespace
from copima.steps.targets import StreamTarget
from copima.streams import StreamKey
from copima.utils import filesystem

QUERY = (
    "query($project:ID!,$ref:String,$paths:[String!]!,$first:Int){project(fullPath:$project)"
    "{repository{blobs(ref:$ref,paths:$paths,first:$first){nodes{path %s}}}}}"
)
TEXT_BATCH_SIZE = 50  # the server loads up to 10 MB of each file, even of one that turns out to be binary
MIN_SPLIT_SIZE = 10
BINARY_TYPES = ("image/", "audio/", "video/", "font/", "application/pdf", "application/zip")


class BlobQuery(RequestTask, frozen=True):
    blob_field: ClassVar[str]
    resource: ClassVar[str]
    area_id: str
    project_path: str
    commit_id: str | None
    files: tuple[MissingFile, ...] = ()

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, self.resource)


class FetchBlobSizes(BlobQuery, frozen=True):
    blob_field, resource = "size", "tree"


class FetchTextBlobs(BlobQuery, frozen=True, kw_only=True):
    """GraphQL re-encodes some files. Those do not match their blob ids, and are fetched singly."""

    blob_field, resource = "rawTextBlob", "files"
    max_megabytes: int


def _may_be_text(path: str) -> bool:
    media_type, compression = guess_file_type(path)
    return not compression and not (media_type or "").startswith(BINARY_TYPES)


class BlobQueries:
    def __init__(self, files: FileStore) -> None:
        self._files, self._max_path_count = files, MAX_PAGE_SIZE
        self.handlers = Handlers(request={FetchBlobSizes: self, FetchTextBlobs: self})

    def create_text_tasks(
        self, target: StreamTarget, commit_id: str | None, scheduling: SchedulingInfo
    ) -> Iterator[BlobQuery]:
        files = [file for file in self._files.list_missing_files(target.area.id) if _may_be_text(file.path)]
        task = FetchTextBlobs(
            target.area.id,
            target.area.path,
            commit_id,
            max_megabytes=target.options.max_file_mb or 0,
            scheduling=scheduling,
        )
        return self._split_files(task, files if len(files) > 1 else [], TEXT_BATCH_SIZE)

    def create_size_tasks(
        self, area: AreaInfo, commit_id: str | None, paths_by_blob_id: dict[str, str], scheduling: SchedulingInfo
    ) -> Iterator[BlobQuery]:
        files = [MissingFile(path, blob_id, "") for blob_id, path in paths_by_blob_id.items()]
        return self._split_files(FetchBlobSizes(area.id, area.path, commit_id, scheduling=scheduling), files)

    def _split_files(
        self, task: BlobQuery, files: Sequence[MissingFile], size: int = MAX_PAGE_SIZE
    ) -> Iterator[BlobQuery]:
        return (
            task.create_follow_up(files=each) for each in batched(files, min(size, self._max_path_count), strict=False)
        )

    def build_request(self, task: BlobQuery) -> ApiRequest:
        paths = [file.path for file in task.files]
        variables = {"project": task.project_path, "ref": task.commit_id, "paths": paths, "first": len(paths)}
        body = {"query": QUERY % task.blob_field, "variables": variables}
        return ApiRequest(GRAPHQL_PATH, body, use_extended_retries=len(paths) == 1, max_bytes=MAX_UNPAGINATED_SIZE)

    def parse_response(self, task: BlobQuery, response: ApiResponse, batch: ResponseBatch) -> None:
        try:
            nodes = response.data["data"]["project"]["repository"]["blobs"]["nodes"]
            values = {
                node["path"]: node[task.blob_field] for node in nodes if node and node[task.blob_field] is not None
            }
        except KeyError, TypeError:
            values = {}
        remaining_files = [
            f for f in task.files if f.path not in values or not self._store_value(task, f, values[f.path], batch)
        ]
        remaining_files = [
            file for file in remaining_files if isinstance(task, FetchBlobSizes) or file.path not in values
        ]
        messages, file_count = get_error_messages(response.data), len(task.files)
        if file_count > 1 and (rejection := next(filter(None, map(COMPLEXITY_ERROR.search, messages)), None)):
            # The complexity of a path differs between versions, so it is derived from the error.
            self._max_path_count = max(1, min(file_count - 1, file_count * int(rejection[2]) // int(rejection[1])))
            batch.add_tasks(self._split_files(task, remaining_files))
        elif (messages or response.error) and (len(remaining_files) < file_count or file_count > MIN_SPLIT_SIZE):
            batch.add_tasks(
                self._split_files(
                    task,
                    remaining_files,
                    max(1, len(remaining_files) // 2) if len(remaining_files) < file_count else MIN_SPLIT_SIZE,
                )
            )
        elif isinstance(task, FetchBlobSizes):
            for file in remaining_files:
                batch.add_gap(
                    task,
                    "failed",
                    f"size: {response.error or (messages[0][:300] if messages else 'the server returned none')}",
                    file.path,
                )

    def _store_value(self, task: BlobQuery, file: MissingFile, value: Any, batch: ResponseBatch) -> bool:
        """Return False if the value is unusable."""
        if not isinstance(task, FetchTextBlobs):
            if is_size := str(value).isdecimal():
                batch.staged_values.append(
                    StagedValue(get_tree_namespace(task.area_id), "size", file.blob_id, str(value))
                )
            return is_size
        if len(content := str(value).encode()) > task.max_megabytes * downloads.MEGABYTE:
            return False
        with filesystem.open_private(path := downloads.get_download_path(self._files.root, task.id)) as output:
            output.write(content)
        is_valid = self._files.install_if_valid(task.area_id, file, path, batch)
        path.unlink(missing_ok=True)
        return is_valid
