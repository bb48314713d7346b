"""Checks stored contents, such as repository files and attachments, against the records that describe them."""

import hashlib
import stat
from pathlib import Path

from copima.records import Record
from copima.storage.paths import require_relative_path
from copima.utils import filesystem


def has_blob_id(path: Path, blob_id: str) -> bool:
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.new("sha256" if len(blob_id) == 64 else "sha1", header))
    return digest.hexdigest() == blob_id


def compute_sha256(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def is_content_intact(directory: Path, record: Record, verified_at: float = 0) -> bool:
    """Return True if the record's `_file` has its size and hash. One unchanged since `verified_at` is not read."""
    require_relative_path(name := str(record.get("_file")))
    status = filesystem.get_stat(path := directory / name)
    if not status or not stat.S_ISREG(status.st_mode) or status.st_size != record.get("size"):
        return False
    if status.st_ctime < verified_at:
        return True
    return compute_sha256(path) == record["sha256"] if "sha256" in record else has_blob_id(path, record["id"])
