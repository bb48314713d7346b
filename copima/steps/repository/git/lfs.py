"""Finds the Git LFS pointers in a repository, and downloads their objects to the paths that `git lfs` uses."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson

from copima.core.tasks import ResponseBatch, SchedulingInfo
from copima.core.transports import RequestTask
from copima.git.repository import TemporaryRepository
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.records import GapReason, Record
from copima.steps import downloads
from copima.steps.base import Handlers
from copima.steps.repository.git.policy import GitPolicy
from copima.steps.repository.git.tasks import get_repository_path
from copima.steps.targets import CrawlTargets
from copima.storage.contents import compute_sha256
from copima.storage.mirror import Mirror
from copima.storage.repositories import get_backup_name
from copima.streams import StreamKey

POINTER = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*"
    rb"oid sha256:([0-9a-f]{64})\r?\nsize (\d{1,18})\s*"
)
MIN_POINTER_BYTES, MAX_POINTER_BYTES = 120, 1024
BLOB_BATCH_SIZE, OBJECT_BATCH_SIZE = 50_000, 100
BATCH_HEADERS = dict.fromkeys(("Accept", "Content-Type"), "application/vnd.git-lfs+json")
# A link expires after an hour, so the downloads have priority over the next batch.
BATCH_PRIORITY, DOWNLOAD_PRIORITY = 101, 102


class LfsObject(NamedTuple):
    id: str
    size: int

    def create_record(self) -> Record:
        path = f"{get_backup_name('repository')}/lfs/objects/{self.id[:2]}/{self.id[2:4]}/{self.id}"
        return {"id": self.id, "size": self.size, "sha256": self.id, "_file": path}


class _LfsTask(RequestTask, frozen=True):
    area_id: str

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "lfs")


class RequestLfsLinks(_LfsTask, frozen=True):
    objects: tuple[LfsObject, ...]
    is_renewal: bool = False


class DownloadLfsObject(_LfsTask, frozen=True):
    object: LfsObject
    # The link is the second one for this object, so a failure is final.
    is_renewal: bool = False


def list_lfs_objects(repository: TemporaryRepository) -> list[Record]:
    """Return a record for each object that a pointer in any commit references."""
    blob_ids = (
        each.id
        for each in repository.iterate_objects()
        if each.type == "blob" and MIN_POINTER_BYTES <= each.size <= MAX_POINTER_BYTES
    )
    sizes = {
        match[1].decode(): int(match[2])
        for batch in batched(blob_ids, BLOB_BATCH_SIZE, strict=False)
        for match in map(POINTER.fullmatch, repository.iterate_blobs(list(batch)))
        if match
    }
    return [LfsObject(*each).create_record() for each in sorted(sizes.items())]


def create_batch_tasks(area_id: str, objects: Sequence[LfsObject]) -> Iterator[RequestLfsLinks]:
    for batch in batched(objects, OBJECT_BATCH_SIZE, strict=False):
        yield RequestLfsLinks(area_id, batch, scheduling=SchedulingInfo(BATCH_PRIORITY))


def _get_object(value: Any, *names: str) -> dict[str, Any]:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


class LfsDownloader:
    """Downloads LFS objects. Links are credentials, so they stay in memory, and a later run requests them again."""

    def __init__(self, mirror: Mirror, targets: CrawlTargets, policy: GitPolicy) -> None:
        self._mirror, self._targets, self._policy = mirror, targets, policy
        self._links: dict[tuple[str, str], str] = {}
        self.handlers = Handlers(request={RequestLfsLinks: self, DownloadLfsObject: self})

    def build_request(self, task: RequestLfsLinks | DownloadLfsObject) -> ApiRequest | None:
        area = self._targets.get_area(task.area_id)
        if self._policy.find_refusal(area):
            return None
        if isinstance(task, RequestLfsLinks):
            objects = [{"oid": each.id, "size": each.size} for each in task.objects]
            body = orjson.dumps({"operation": "download", "transfers": ["basic"], "objects": objects})
            path = f"{get_repository_path(area)}/info/lfs/objects/batch"
            return ApiRequest(path, is_git=True, raw_body=body, headers=BATCH_HEADERS)
        if not (link := self._links.pop((task.area_id, task.object.id), None)):
            return None
        return ApiRequest(
            link,
            max_bytes=task.object.size + downloads.MEGABYTE,  # an error page may be larger than the object
            timeout=downloads.DOWNLOAD_TIMEOUT_SECONDS,
            output_file=downloads.get_download_path(self._mirror.root, task.id),
        )

    def parse_response(
        self, task: RequestLfsLinks | DownloadLfsObject, response: ApiResponse, batch: ResponseBatch
    ) -> None:
        area = self._targets.get_area(task.area_id)
        if response == ApiResponse() and (refusal := self._policy.find_refusal(area)):
            batch.add_gap(task, *refusal)
        elif isinstance(task, DownloadLfsObject):
            self._install_object(task, response, batch)
        elif response.error or response.status != 200:
            is_denial = not response.error and response.status in (401, 403, 404)
            batch.add_gap(task, "denied" if is_denial else "failed", response.error or response.message)
        else:
            self._store_links(task, area, response.data["objects"], batch)

    def _store_links(self, task: RequestLfsLinks, area: AreaInfo, rows: Any, batch: ResponseBatch) -> None:
        rows_by_id = {str(_get_object(row).get("oid")): row for row in (rows if isinstance(rows, list) else ())}
        for each in task.objects:
            action = _get_object(rows_by_id.get(each.id), "actions", "download")
            if link := self._resolve_link(area, str(action.get("href")), each.id):
                self._links[task.area_id, each.id] = link
                scheduling = SchedulingInfo(DOWNLOAD_PRIORITY)
                batch.next_tasks.append(DownloadLfsObject(task.area_id, each, task.is_renewal, scheduling=scheduling))
                continue
            error = _get_object(rows_by_id.get(each.id), "error")
            reason: GapReason = "denied" if error.get("code") in (403, 404, 410) else "failed"
            batch.add_gap(task, reason, str(error.get("message") or "the server returned no valid link")[:300], each.id)

    def _resolve_link(self, area: AreaInfo, url: str, object_id: str) -> str | None:
        """Return the download path or URL for the LFS link `url`, or None if it is insecure.

        A link to GitLab has its external URL, which may differ from the configured one. Any other link is signed. The
        link's headers repeat the token (app/controllers/repositories/lfs_api_controller.rb), so none is sent.
        """
        if url.endswith(endpoint := f"/gitlab-lfs/objects/{object_id}"):
            return get_repository_path(area) + endpoint
        is_secure = url.startswith(("https://", f"{urlsplit(self._mirror.manifest.host).scheme}://"))
        return url if is_secure else None

    def _install_object(self, task: DownloadLfsObject, response: ApiResponse, batch: ResponseBatch) -> None:
        source, record = downloads.get_download_path(self._mirror.root, task.id), task.object.create_record()
        is_downloaded = response.status == 200 and not response.error
        if is_downloaded and source.stat().st_size == task.object.size and compute_sha256(source) == task.object.id:
            downloads.install_file(source, self._mirror.get_directory(task.area_id) / record["_file"])
            batch.add_record(task.stream, record | {"_area": task.area_id})
        elif (was_skipped := response == ApiResponse()) or not task.is_renewal:
            scheduling = SchedulingInfo(BATCH_PRIORITY)
            batch.next_tasks.append(
                RequestLfsLinks(task.area_id, (task.object,), not was_skipped, scheduling=scheduling)
            )
        else:
            detail = (
                "the downloaded bytes do not match the pointer" if is_downloaded else response.error or response.message
            )
            batch.add_gap(task, "failed", detail, task.object.id)
        source.unlink(missing_ok=True)
