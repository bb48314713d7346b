"""The optional resources that are derived from a repository."""

import re
from collections.abc import Iterator
from functools import partial

from copima.gitlab.resources.types import ParentResource, Resource, RestEndpoint, TruncationTally
from copima.records import Record

declare_optional = partial(Resource, is_optional=True)
declare_backup = partial(declare_optional, is_raw=True, is_backup=True, role="Reporter")
# The fields of a diff from GitLab 18.4, in their order (lib/api/entities/diff.rb).
DIFF_FIELDS = (
    *("diff", "collapsed", "too_large", "new_path", "old_path", "a_mode", "b_mode"),
    *("new_file", "renamed_file", "deleted_file", "generated_file"),
)


def _extract_commit(record: Record) -> Iterator[Record]:
    yield {"id": record.get("sha") or record["id"]}


def _extract_commit_with_line_count(commit: Record) -> Iterator[Record]:
    yield {"id": commit["id"], "line_count": (commit.get("stats") or {}).get("total") or 0}


def _check_diff_truncation(commit: Record, files: list[Record], tally: TruncationTally) -> tuple[TruncationTally, str]:
    """Detect truncation. GitLab silently omits files beyond its diff limits, and empties an oversized patch."""
    line_count, has_truncated_row, has_rename = tally
    for file in files:
        is_metadata_change = file.get("renamed_file") or file.get("a_mode") != file.get("b_mode")
        if file.get("too_large") or file.get("collapsed") or not (file.get("diff") or is_metadata_change):
            file["_truncated"] = has_truncated_row = True
        # A commit's stats may count a renamed file's lines, which its diff does not show.
        has_rename |= bool(file.get("renamed_file"))
        line_count += len(re.findall(r"^[+-]", file.get("diff") or "", re.MULTILINE))
    is_truncated = has_truncated_row or (line_count < commit["line_count"] and not has_rename)
    detail = (
        f"GitLab returned {line_count} of the commit's {commit['line_count']} changed lines" if is_truncated else ""
    )
    return TruncationTally(line_count, has_truncated_row, has_rename), detail


def normalize_diff(row: Record) -> Record:
    """Return `row` with the same fields for every GitLab release and for Git."""
    limit_flags = dict.fromkeys(("collapsed", "too_large"), None if row.get("_truncated") else False)
    return dict.fromkeys(DIFF_FIELDS) | limit_flags | row


def _count_lines(diff: Record, sign: str) -> int | None:
    text: str = diff.get("diff") or ""
    return None if diff.get("_truncated") or text.startswith("Binary files ") else f"\n{text}".count(f"\n{sign}")


def _convert_diffs(commit: Record, diffs: list[Record], is_only_page: bool) -> list[Record]:
    """Return the records of `commit_files`."""
    files: dict[str, Record] = {}
    for diff in diffs:
        flags = {"added": "new_file", "deleted": "deleted_file", "renamed": "renamed_file"}
        change = next((name for name, flag in flags.items() if diff.get(flag)), "modified")
        additions, deletions = _count_lines(diff, "+"), _count_lines(diff, "-")
        # Gitaly reports a change of type as a deletion and an addition (internal/gitaly/diff/diff.go).
        if removal := files.get(diff["new_path"]):
            change, deletions = "modified", None if additions is None else removal["deletions"]
            additions = None if deletions is None else additions
        files[diff["new_path"]] = {
            "path": diff["new_path"],
            "old_path": diff.get("old_path") if change == "renamed" else None,
            "change": change,
            "additions": additions,
            "deletions": deletions,
        }
    is_whole = is_only_page and not any(diff.get("_truncated") for diff in diffs)
    return _split_weak_rename(commit, list(files.values())) if is_whole else list(files.values())


def _split_weak_rename(commit: Record, files: list[Record]) -> list[Record]:
    """Split a rename into an addition and a deletion, as the stats do below 50 % similarity. A diff's limit is 30 %."""
    surplus = commit["line_count"] - sum((file["additions"] or 0) + (file["deletions"] or 0) for file in files)
    renames = [file for file in files if file["change"] == "renamed" and (file["additions"] or file["deletions"])]
    if surplus <= 0 or surplus % 2 or len(renames) != 1:
        return files
    (rename,) = renames
    additions, deletions = rename["additions"] + surplus // 2, rename["deletions"] + surplus // 2
    return [
        *(file for file in files if file is not rename),
        rename | {"old_path": None, "change": "added", "additions": additions, "deletions": 0},
        rename
        | {"path": rename["old_path"], "old_path": None, "change": "deleted", "additions": 0, "deletions": deletions},
    ]


def _check_commit_presence(commit: Record, rows: list[Record], tally: TruncationTally) -> tuple[TruncationTally, str]:
    """Report `commit` as missing if `rows` is empty, which is the response to an unknown `ref_name`."""
    return tally, "" if rows else "the repository no longer has this commit"


COMMIT_PARENT = ParentResource(
    ("commits",), _extract_commit_with_line_count, is_immutable=True, is_content=True, is_unique=True
)
REPOSITORY_RESOURCES = (
    declare_optional(
        "files",
        "repository",
        (
            # By default, LFS objects replace their pointers, but the tree has the pointers' blob ids.
            RestEndpoint("Project", "repository/archive.tar.gz", {"include_lfs_blobs": "false"}, is_on_demand=True),
            RestEndpoint("Project", "repository/blobs/{id}/raw", is_on_demand=True),
        ),
        key="path",
        fields="id path mode size _file",
        adds_to=("tree",),
        dependencies=("tree",),
        is_raw=True,
        role="Reporter",
        cost="1 archive a project, and 1 for each file that it omits or that changes later",
    ),
    declare_optional(
        "file_sizes",
        "repository",
        dependencies=("tree",),
        adds_to=("tree",),
        fields="size",
        role="Reporter",
        cost="1 for each 100 new files; none for files that are fetched",
    ),
    declare_optional(
        "commit_diffs",
        "repository",
        (
            RestEndpoint(
                "Project",
                "repository/commits/{id}/diff",
                parent=COMMIT_PARENT,
                check_truncation=_check_diff_truncation,
            ),
        ),
        key="new_path",
        is_key_per_parent=True,
        fields="old_path new_path a_mode b_mode new_file renamed_file deleted_file diff _truncated",
        normalize=normalize_diff,
        is_raw=True,
        role="Reporter",
        cost="1 for each commit; none with Git",
    ),
    declare_optional(
        "commit_files",
        "repository",
        (
            RestEndpoint(
                "Project",
                "repository/commits/{id}/diff",
                parent=COMMIT_PARENT,
                check_truncation=_check_diff_truncation,
                row_key="new_path",
                convert_page=_convert_diffs,
            ),
        ),
        key="path",
        is_key_per_parent=True,
        fields="path old_path change additions deletions",
        shares_responses_with="commit_diffs",
        role="Reporter",
        cost="1 for each commit; none with Git",
    ),
    declare_optional(
        "commit_comments",
        "repository",
        (
            RestEndpoint(
                "Project", "repository/commits/{id}/discussions", parent=ParentResource(("commits",), _extract_commit)
            ),
        ),
        fields="id individual_note notes",
        requires_token=True,  # even in a public project
        role="Reporter",
    ),
    declare_optional(
        "detached_commits",
        "repository",
        (
            # The endpoint for one commit adds its pipeline's status, which changes and is not in Git.
            RestEndpoint(
                "Project",
                "repository/commits",
                {"ref_name": "{id}", "per_page": "1", "with_stats": "true", "trailers": "true"},
                is_single=True,
                check_truncation=_check_commit_presence,
                parent=ParentResource(
                    ("merge_request_commits",), _extract_commit, is_immutable=True, excluded_resource="commits"
                ),
            ),
        ),
        fields="id short_id parent_ids title message author_name author_email authored_date committer_name "
        "committer_email committed_date trailers stats web_url",
        dependencies=("commits",),
        role="Reporter",
        cost="1 for each commit that only merge requests refer to; none with Git",
    ),
    declare_backup(
        "repositories",
        "repository",
        tuple(
            RestEndpoint(owner, "PATH.git/info/refs", is_on_demand=True, is_enterprise=owner == "Group")
            for owner in ("Project", "Group")
        ),
        fields="id head ref_count overwritten_ref_count refs_sha256 _directory",
        cost="1 fetch for each repository and each wiki",
    ),
    declare_backup(
        "lfs",
        "repository",
        (RestEndpoint("Project", "PATH.git/info/lfs/objects/batch", is_on_demand=True),),
        fields="id size sha256 _file",
        dependencies=("repositories",),
        cost="1 for each new object, and 1 more for each 100",
    ),
    declare_backup(
        "wiki_attachments",
        "repository",
        tuple(
            RestEndpoint(owner, "PATH.wiki.git/info/refs", is_on_demand=True, is_enterprise=owner == "Group")
            for owner in ("Project", "Group")
        ),
        key="path",
        fields="id path size _file",
        dependencies=("repositories",),
        cost="come with their repositories",
    ),
)
