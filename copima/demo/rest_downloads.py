"""The REST routes that return files or patches: archives, diffs, uploads, job logs and artifacts."""

import hashlib
import io
import tarfile
from fnmatch import fnmatch
from pathlib import PurePosixPath

from copima.demo.disk_repository import DiskCommit
from copima.demo.git import Commit, Executable, Repository, Submodule, Symlink, get_file_mode
from copima.demo.git_http import record_download
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.rest import (
    create_not_found_error,
    paginate_by_offset,
    register_route,
    require_permission,
    require_user,
)
from copima.demo.rest_repository import require_repository
from copima.demo.rows import Fields, Row

FILE_CONTENT_FIELDS = {"attachments": "content", "jobs": "artifacts"}  # by resource


def get_git_attributes(files: dict[str, bytes], path: str) -> set[str]:
    """Return the attributes that the root .gitattributes sets for `path` or for one of its parent directories."""
    paths = [PurePosixPath(path), *PurePosixPath(path).parents[:-1]]
    rules = [line.split() for line in files.get(".gitattributes", b"").decode().splitlines() if line.strip()]
    return {
        attribute
        for pattern, *rule_attributes in rules
        if any(fnmatch(text, pattern.lstrip("/")) for candidate in paths for text in (str(candidate), candidate.name))
        for attribute in rule_attributes
    }


def create_archive_member(
    name: str, content: bytes, attributes: set[str], commit: Commit
) -> tuple[tarfile.TarInfo, bytes]:
    member = tarfile.TarInfo(name)
    member.mtime, member.mode = int(commit.timestamp), 0o775 if isinstance(content, Executable | Submodule) else 0o664
    if isinstance(content, Submodule):
        member.type, content = tarfile.DIRTYPE, b""
    elif isinstance(content, Symlink):
        member.type, member.linkname, content = tarfile.SYMTYPE, content.decode(errors="surrogateescape"), b""
    if "export-subst" in attributes:
        content = content.replace(b"$Format:%H$", commit.sha.encode())
    if "eol=crlf" in attributes:
        content = content.replace(b"\n", b"\r\n")
    member.size = len(content)
    return member, content


@register_route("/projects/{project}/repository/archive.tar.gz", "/projects/{project}/repository/archive")
def download_archive(request: FakeRequest, project: Row) -> bytes:
    git, ref = require_repository(request, project), request.params.get("sha")
    if not git.resolve_ref(ref):
        raise create_not_found_error("File")
    record_download(request, project)
    commit, files, buffer = git.commits[git.resolve_ref(ref)[0]], git.get_files(ref), io.BytesIO()
    prefix = f"{project['path']}-{(ref or str(git.default_branch)).replace('/', '-')}-{commit.sha}"
    exported_files = {
        path: attributes for path in files if "export-ignore" not in (attributes := get_git_attributes(files, path))
    }
    directories = {
        str(directory) for path in exported_files for directory in PurePosixPath(prefix, path).parents[:-1]
    } | {prefix}
    members = [
        create_archive_member(directory, Submodule(), set(), commit) for directory in directories
    ]  # a submodule is archived as an empty directory
    members += [
        create_archive_member(f"{prefix}/{path}", files[path], attributes, commit)
        for path, attributes in exported_files.items()
    ]
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, pax_headers={"comment": commit.sha}) as tar:
        for member, content in sorted(members, key=lambda pair: pair[0].name):
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def compute_commit_diff(git: Repository, commit: Commit) -> list[Fields]:
    """Return the diff of `commit`, with exactly the line counts of its stats."""
    if isinstance(commit, DiskCommit):
        return commit.list_diffs()
    parent_files, removed_line_count, files = (
        git.get_files(commit.parents[0]) if commit.parents else {},
        commit.get_stats()[1],
        [],
    )
    for path, content in sorted(commit.changes.items()):
        added_lines = (content or b"").decode(errors="replace").split("\n")[:-1]
        lines = ["-earlier line\n"] * removed_line_count + [f"+{line}\n" for line in added_lines]
        patch = (
            f"@@ -{min(1, removed_line_count)},{removed_line_count} +{min(1, len(added_lines))},{len(added_lines)} @@\n"
            + "".join(lines)
        )
        files.append(
            {"diff": patch if lines else f"Binary files a/{path} and b/{path} differ\n"}
            | {
                "new_path": path,
                "old_path": path,
                "a_mode": get_file_mode(parent_files.get(path)),
                "b_mode": get_file_mode(content),
            }
            | {"new_file": path not in parent_files, "renamed_file": False, "deleted_file": content is None}
        )
        removed_line_count = 0
    return files


@register_route("/projects/{project}/repository/commits/{sha}/diff")
def get_commit_diff(request: FakeRequest, project: Row, ref: str) -> FakeResponse:
    def serialize_diff(file: Fields) -> Fields:
        is_too_large = len(file["diff"]) > request.settings.diff_max_bytes
        diff = {"diff": "" if is_too_large else file["diff"]}
        if request.settings.edition == "old":
            return file | diff
        return diff | {"collapsed": False, "too_large": is_too_large} | file | diff | {"generated_file": None}

    git = require_repository(request, project, not_found_if_disabled=True)
    for sha in git.resolve_ref(ref):
        return paginate_by_offset(
            request, compute_commit_diff(git, git.commits[sha])[: request.settings.diff_max_files], serialize_diff
        )
    raise create_not_found_error("Commit")


def compute_signature(row: Row) -> str:
    return hashlib.sha256(row.id.encode()).hexdigest()


def create_download_response(request: FakeRequest, row: Row | None) -> FakeResponse:
    if row is None or row[FILE_CONTENT_FIELDS[row.kind.name]] is None:
        raise HttpError(404, message="404 Not found")
    if origin := request.settings.storage_origin:
        location = f"{origin}/storage/{row.kind.name}/{row.number}?X-Amz-Signature={compute_signature(row)}"
        return FakeResponse(302, b"", {"Location": location})
    return FakeResponse(body=row[FILE_CONTENT_FIELDS[row.kind.name]])


@register_route("/{kind}/{number}", root="/storage")
def download_stored_object(request: FakeRequest, resource: str, numeric_id: str) -> FakeResponse:
    """Serve a signed URL. Like S3, reject a request that also has an Authorization header."""
    row = (
        request.world.tables[resource].get(int(numeric_id))
        if resource in FILE_CONTENT_FIELDS and numeric_id.isdecimal()
        else None
    )
    if request.token:
        return FakeResponse(400, "<Error><Code>InvalidArgument</Code></Error>")
    if row is None or request.params.get("X-Amz-Signature") != compute_signature(row):
        return FakeResponse(403, "<Error><Code>SignatureDoesNotMatch</Code></Error>")
    return FakeResponse(body=row[FILE_CONTENT_FIELDS[resource]])


@register_route("/projects/{project}/uploads/{secret}/{name}", "/groups/{group}/uploads/{secret}/{name}", recent=True)
def download_upload(request: FakeRequest, area: Row, secret: str, name: str) -> FakeResponse:
    require_permission(request, area, "attachments")
    return create_download_response(
        request,
        next((upload for upload in area.get_list("attachments") if upload["record_key"] == f"{secret}/{name}"), None),
    )


def find_job(request: FakeRequest, project: Row, numeric_id: str, field: str) -> Row:
    require_permission(request, project, "pipelines")
    job = request.world.tables["jobs"].get(int(numeric_id)) if numeric_id.isdecimal() else None
    if job is None or job.area is not project or not request.viewer.can_fetch_row(job):
        raise HttpError(404, message="404 Not found")
    require_permission(request, job, field)
    return job


@register_route("/projects/{project}/jobs/{number}/trace")
def download_job_log(request: FakeRequest, project: Row, numeric_id: str) -> FakeResponse:
    require_user(request)
    return FakeResponse(
        200, find_job(request, project, numeric_id, "log")["log"] or b"", {"Content-Type": "text/plain"}
    )


@register_route("/projects/{project}/jobs/{number}/artifacts")
def download_artifacts(request: FakeRequest, project: Row, numeric_id: str) -> FakeResponse:
    return create_download_response(request, find_job(request, project, numeric_id, "artifacts"))
