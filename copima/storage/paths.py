"""The names in the output directory. No GitLab path contains ~ or @, so names with them cannot collide with one."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import PureWindowsPath
from urllib.parse import quote

from copima.exceptions import UsageError
from copima.records import get_area_type, get_numeric_id

MANIFEST_FILE = "manifest.yaml"
GAPS_FILE = "gaps.jsonl"
PROGRESS_FILE = "progress.yaml"
OMISSIONS_FILE = "@omissions.yaml"
LOCK_FILE = ".lock"
CACHE_DIRECTORY = ".copima"
# No name in here ends in .jsonl, so that a user's **/*.jsonl matches records only.
STATE_DIRECTORY = "@state"
SNAPSHOT_FILE = f"{STATE_DIRECTORY}/state.ndjson"
JOURNAL_FILE = f"{STATE_DIRECTORY}/journal.ndjson"
RUN_LOG_FILE = f"{STATE_DIRECTORY}/runs.ndjson"
CHANGE_LOG_DIRECTORY = f"{STATE_DIRECTORY}/changes"
EVIDENCE_DIRECTORY = f"{STATE_DIRECTORY}/evidence"
REMOVED_DIRECTORY = "@removed"
MOVING_DIRECTORY = "@moving"
DOWNLOADS_DIRECTORY = "@downloads"
FILES_DIRECTORY = "files"
ESCAPED_FILES_DIRECTORY = "@odd"
HISTORY = "history"
REMOVED_SUFFIX = ".old"
DAMAGED_SUFFIX = "@damaged"

MAX_NAME_LENGTH, MAX_PATH_LENGTH = 255, 700
RESERVED_NAME = re.compile(r"^$|^\.|\.$|\.(jsonl|yaml)$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# A directory named .git would make Git read a configuration from the crawled repository.
UNSAFE_NAME = re.compile(r"^\.{0,2}$|^(\.git[. ]*|git~1)$|[\x00-\x1f\x7f/\\]", re.IGNORECASE)
UNSAFE_NAME_ON_WINDOWS = re.compile(r'[<>:"|?*]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def get_area_directory(full_path: str) -> str:
    return "/".join(map(_escape_segment, full_path.split("/")))


def _escape_segment(text: str) -> str:
    name = quote(text, safe="").replace("~", "%7E")  # changes no path that GitLab allows
    name += "~" if RESERVED_NAME.search(name) else ""
    if len(name) > MAX_NAME_LENGTH:
        return f"{name[:200]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name


def get_area_slug(area_id: str) -> str:
    """Return a file name for the area that does not depend on its path, such as Project-7."""
    return _escape_segment(f"{get_area_type(area_id)}-{get_numeric_id(area_id)}")


def require_relative_path(path: str) -> None:
    """Reject a `path` that is outside the mirror. A mirror's state is untrusted input."""
    parsed = PureWindowsPath(path)  # splits at both kinds of separator
    if parsed.anchor or ".." in parsed.parts:
        raise UsageError(
            f"The mirror's state names the path {path!r}, which is outside the mirror. "
            f"Delete {STATE_DIRECTORY} to rebuild it from the files."
        )


def is_safe_name(name: str) -> bool:
    """Return True if a name from a repository or an upload can be used as a file name unchanged."""
    is_short = len(name.encode(errors="surrogatepass")) <= MAX_NAME_LENGTH
    return is_short and not UNSAFE_NAME.search(name) and not (os.name == "nt" and UNSAFE_NAME_ON_WINDOWS.search(name))


def get_safe_name(name: str) -> str:
    return name if is_safe_name(name) else hashlib.sha256(name.encode()).hexdigest()


def assign_file_paths(
    blobs: Iterable[tuple[str, str]], is_occupied: Callable[[str, str], bool] = lambda stored_path, blob_id: False
) -> dict[str, str]:
    """Map each repository path in `blobs` (path, blob id) to where it is stored, relative to the project's directory.

    A path that is unsafe, too long, occupied, or equal to an earlier one except for letter case is stored under its
    blob id. The mirror can then be copied to any file system without loss.
    """
    stored_paths: dict[str, str] = {}
    claimed: dict[str, tuple[str, bool]] = {ESCAPED_FILES_DIRECTORY: ("", False)}
    for path, blob_id in sorted(blobs):
        names = path.split("/")
        claims = {
            unicodedata.normalize("NFC", prefix).casefold(): (prefix, prefix == path)
            for prefix in accumulate(names, "{}/{}".format)
        }
        is_safe = len(path.encode()) <= MAX_PATH_LENGTH and all(map(is_safe_name, names))
        is_unclaimed = all(claimed.get(key, claim) == claim for key, claim in claims.items())
        if is_safe and is_unclaimed and not is_occupied(f"{FILES_DIRECTORY}/{path}", blob_id):
            claimed |= claims
            stored_paths[path] = f"{FILES_DIRECTORY}/{path}"
        else:
            stored_paths[path] = f"{FILES_DIRECTORY}/{ESCAPED_FILES_DIRECTORY}/{get_safe_name(blob_id)}"
    return stored_paths
