"""Downloads the contents of files, as an archive or one by one.

`git archive` omits and alters some files, so each is checked against its blob id, and the others are fetched singly.
Nothing is extracted under a name from the archive.
"""

import logging
import shutil
import tarfile
import zlib
from pathlib import Path

from copima.core.tasks import ResponseBatch, StagedValue
from copima.gitlab.http import ApiRequest, ApiResponse
from copima.gitlab.rest import RestTask
from copima.steps import downloads
from copima.steps.repository.files import FileCounts, FileStore, MissingFile, get_tree_namespace
from copima.utils import filesystem

logger = logging.getLogger(__name__)
ARCHIVE_SOURCE, BLOB_SOURCE = "files:Project/repository/archive.tar.gz", "files:Project/repository/blobs/{id}/raw"
MAX_ARCHIVE_MEGABYTES = 4000


class FetchArchive(RestTask, frozen=True, kw_only=True):
    max_megabytes: int


class FetchBlob(RestTask, frozen=True, kw_only=True):
    file: MissingFile
    max_megabytes: int


def is_archive_worthwhile(counts: FileCounts) -> bool:
    """Return True if enough files are missing to justify an archive, which contains the whole repository."""
    return counts.missing_count >= min(1000, max(20 if counts.stored_count else 3, counts.blob_count / 10))


class ArchiveHandler:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    def build_request(self, task: FetchArchive) -> ApiRequest:
        request = downloads.build_download_request(self._files.root, task, MAX_ARCHIVE_MEGABYTES)
        request.use_extended_retries = False  # single blobs can replace it
        return request

    def parse_response(self, task: FetchArchive, response: ApiResponse, batch: ResponseBatch) -> None:
        archive_path = downloads.get_download_path(self._files.root, task.id)
        try:
            if not downloads.classify_download_failure(response, MAX_ARCHIVE_MEGABYTES):
                with tarfile.open(archive_path, "r|*", encoding="utf-8") as archive:
                    self._extract_files(task, archive, filesystem.get_temporary_path(archive_path), batch)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            logger.info("The archive of %s is damaged (%s), so its files are fetched singly", task.area_id, error)
        archive_path.unlink(missing_ok=True)

    def _extract_files(
        self, task: FetchArchive, archive: tarfile.TarFile, temporary_path: Path, batch: ResponseBatch
    ) -> None:
        missing_files = {file.path: file for file in self._files.list_missing_files(task.area_id)}
        while missing_files and (member := archive.next()):
            if not (member.isreg() or member.issym()) or not (
                file := missing_files.pop(member.name.partition("/")[2], None)
            ):
                continue
            if member.size > task.max_megabytes * downloads.MEGABYTE:
                batch.staged_values.append(
                    StagedValue(get_tree_namespace(task.area_id), "size", file.blob_id, str(member.size))
                )
                self._files.skip_large_file(task.area_id, file, task.max_megabytes, batch)
                continue
            with filesystem.open_private(temporary_path) as output:
                if member.issym():  # a link's blob is the text of its target, and that is what is stored
                    output.write(member.linkname.encode(errors="surrogateescape"))
                elif content := archive.extractfile(member):
                    shutil.copyfileobj(content, output)
            self._files.install_if_valid(task.area_id, file, temporary_path, batch)
        temporary_path.unlink(missing_ok=True)


class BlobHandler:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    def build_request(self, task: FetchBlob) -> ApiRequest:
        return downloads.build_download_request(self._files.root, task, task.max_megabytes)

    def parse_response(self, task: FetchBlob, response: ApiResponse, batch: ResponseBatch) -> None:
        source = downloads.get_download_path(self._files.root, task.id)
        if response.is_too_large:
            self._files.skip_large_file(task.area_id, task.file, task.max_megabytes, batch)
        elif failure := downloads.classify_download_failure(response, task.max_megabytes):
            batch.add_gap(task, "failed" if response.status == 404 else failure[0], failure[1], task.file.path)
        elif not (self._files.install_if_valid(task.area_id, task.file, source, batch) or batch.retry_task(task)):
            batch.add_gap(task, "failed", "the downloaded bytes do not match the blob's id", task.file.path)
        source.unlink(missing_ok=True)
