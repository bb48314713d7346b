"""Recognizes a directory that `copima publish` has written. It is a mirror that can only be read."""

from pathlib import Path

from copima.exceptions import UsageError
from copima.storage.manifest import Manifest, read_manifest

ID_PREFIX = "data-set-"


def is_data_set(manifest: Manifest) -> bool:
    return manifest.id.startswith(ID_PREFIX)


def require_no_data_set(root: Path) -> None:
    """Raise UsageError if `root` is a data set: a crawl would add private records, and invalidate its checksums."""
    if (manifest := read_manifest(root)) and is_data_set(manifest):
        raise UsageError(
            f"{root} is a published data set, which cannot be changed. Change its mirror, and publish again."
        )
