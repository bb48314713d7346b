"""Converts Git's output into the records that GitLab's REST API returns for the same objects.

GitLab guesses the character set of text that is not UTF-8 (lib/gitlab/encoding_helper.rb). That cannot be reproduced,
so these functions return None for such an object, and it is requested from the server. As in a response, the
crawl's own secrets are masked in messages and patches.
"""

import re
from collections import Counter
from collections.abc import Iterator

from copima.config.secrets import redact_body
from copima.git.output import FilePatch, LogEntry, TreeEntry
from copima.gitlab.resources.repository import normalize_diff
from copima.records import Record

COMMIT_FIELDS = {
    *("id", "short_id", "created_at", "parent_ids", "title", "message", "trailers", "extended_trailers", "web_url"),
    *("author_name", "author_email", "authored_date", "committer_name", "committer_email", "committed_date"),
}
# GitLab replaces a longer message, and Gitaly stops at these limits (internal/git/trailerparser/trailerparser.go).
MAX_MESSAGE_BYTES = 10 * 2**20
MAX_TRAILER_COUNT, MAX_TRAILER_KEY_BYTES, MAX_TRAILER_VALUE_BYTES = 64, 128, 512
TRAILER = re.compile(rb"([A-Za-z0-9-]{1,%d}): (.{0,%d})" % (MAX_TRAILER_KEY_BYTES, MAX_TRAILER_VALUE_BYTES))
DATE = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:Z|([+-](?:[01]\d|2[0-3]):[0-5]\d))")
UTF8_NAMES = (b"", b"utf-8", b"utf8")
FIRST_LINE = re.compile(r"[^\r\n]*")
CHANGES = {"A": "added", "D": "deleted", "R": "renamed"}


def _format_date(text: bytes) -> str:
    if not (match := DATE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a valid date")
    return (b"%s.000%s" % (match[1], match[2] or b"+00:00")).decode()


def _parse_trailers(text: bytes) -> dict[str, list[str]]:
    """Parse the trailers in `text`. Gitaly accepts any line with a colon, so its result depends on its Git version."""
    lines, trailers = [line for line in text.split(b"\n") if b":" in line], dict[str, list[str]]()
    for line in lines:
        if len(lines) > MAX_TRAILER_COUNT or not (match := TRAILER.fullmatch(line)):
            raise ValueError("the trailers are irregular")
        trailers.setdefault(match[1].decode(), []).append(match[2].decode().strip())
    return trailers


class CommitConverter:
    """Builds commits with the fields, in the order, of `sample`. A record's hash depends on both."""

    def __init__(self, area_id: str, sample: Record) -> None:
        self._area_id, self._field_names = area_id, (*sample, "stats", "_area")
        self._url_prefix = str(sample.get("web_url")).removesuffix(sample["id"])
        self.unknown_fields = sorted(sample.keys() - COMMIT_FIELDS)

    def convert_commit(self, entry: LogEntry) -> Record | None:
        """Convert `entry` as lib/gitlab/git/commit.rb and lib/api/entities/commit.rb do."""
        commit = entry.commit
        is_converted = commit.encoding.lower() not in UTF8_NAMES and not all(map(bytes.isascii, commit))
        if is_converted or len(commit.message) > MAX_MESSAGE_BYTES:  # GitLab ignores the `encoding` header
            return None
        additions = sum(change.additions or 0 for change in entry.changes)
        deletions = sum(change.deletions or 0 for change in entry.changes)
        try:
            commit_id, message = commit.id.decode(), redact_body(commit.message).decode()
            committed_date, trailers = (
                _format_date(commit.committer_date),
                _parse_trailers(redact_body(commit.trailers)),
            )
            fields = {
                "id": commit_id,
                "short_id": commit_id[:8],
                "created_at": committed_date,
                "parent_ids": commit.parent_ids.decode().split(),
                "title": FIRST_LINE.findall(message)[0] if message.strip() else "No commit message",
                "message": message,
                "author_name": commit.author_name.decode(),
                "author_email": commit.author_email.decode(),
                "authored_date": _format_date(commit.author_date),
                "committer_name": commit.committer_name.decode(),
                "committer_email": commit.committer_email.decode(),
                "committed_date": committed_date,
                "trailers": {key: values[-1] for key, values in trailers.items()},
                "extended_trailers": trailers,
                "web_url": self._url_prefix + commit_id,
                "stats": {"additions": additions, "deletions": deletions, "total": additions + deletions},
                "_area": self._area_id,
            }
        except ValueError:
            return None
        return {name: fields[name] for name in self._field_names}


def convert_changes(area_id: str, entry: LogEntry) -> Iterator[Record]:
    """Yield a record per changed file. Non-UTF-8 bytes in a path are dropped, or escaped if paths would collide."""
    commit_id, paths = entry.commit.id.decode(), [change.path.decode(errors="ignore") for change in entry.changes]
    path_counts = Counter(paths) if len(set(paths)) < len(paths) else None
    for change, path in zip(entry.changes, paths, strict=True):
        yield {
            "path": change.path.decode(errors="backslashreplace") if path_counts and path_counts[path] > 1 else path,
            "old_path": None if change.old_path is None else change.old_path.decode(errors="ignore"),
            "change": CHANGES.get(change.status, "modified"),
            "additions": change.additions,
            "deletions": change.deletions,
            "_area": area_id,
            "_parent": commit_id,
        }


def convert_patches(area_id: str, commit_id: str, patches: list[FilePatch]) -> list[Record] | None:
    """Convert `patches` to records. Unlike Git, GitLab treats any NUL byte as binary (lib/gitlab/git/diff.rb)."""
    try:
        rows: list[Record] = [
            {
                "diff": redact_body(b"".join(patch.lines)).decode(),
                "new_path": patch.new_path.decode(),
                "old_path": patch.old_path.decode(),
                "a_mode": f"{patch.old_mode:o}",
                "b_mode": f"{patch.new_mode:o}",
                "new_file": patch.status == "A",
                "renamed_file": patch.status == "R",
                "deleted_file": patch.status == "D",
            }
            for patch in patches
        ]
    except UnicodeDecodeError:
        return None
    if any("\0" in row["diff"] for row in rows):
        return None
    return [normalize_diff(row) | {"_area": area_id, "_parent": commit_id} for row in rows]


def has_valid_path(entry: TreeEntry) -> bool:
    return entry.path.decode(errors="replace").encode() == entry.path


def convert_tree_entry(entry: TreeEntry) -> Record:
    path = entry.path.decode()
    return {"id": entry.id, "name": path.rpartition("/")[2], "type": entry.type, "path": path, "mode": entry.mode}
