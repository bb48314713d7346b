"""REST routes for branches, tags, commits, trees and file contents."""

import re
from functools import partial
from typing import cast

from copima.demo.clock import format_timestamp, parse_timestamp
from copima.demo.disk_repository import DiskCommit
from copima.demo.git import Commit, Repository
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.permissions import Viewer, is_feature_disabled
from copima.demo.rest import (
    create_list_response,
    create_not_found_error,
    get_boolean_param,
    paginate_by_keyset,
    paginate_by_offset,
    register_route,
    require_permission,
)
from copima.demo.rows import Fields, Row


def require_repository(request: FakeRequest, project: Row, *, not_found_if_disabled: bool = False) -> Repository:
    if not_found_if_disabled and is_feature_disabled(project, "repository"):
        raise create_not_found_error("Repository")
    require_permission(request, project, "repository")
    git: Repository = project["git"]
    return git


def serialize_commit(web_url: str, commit: Commit, *, stats: bool = False, trailers: bool = False) -> Fields:
    date = format_timestamp(commit.timestamp).replace("Z", ".000+00:00")
    trailer_pairs = (
        re.findall(r"^([\w-]+): (.+)$", commit.message.partition("\n\n")[2], re.MULTILINE) if trailers else []
    )
    fields: Fields = {
        "id": commit.sha,
        "short_id": commit.sha[:8],
        "created_at": date,
        "parent_ids": commit.parents,
        "title": commit.message.partition("\n")[0],
        "message": commit.message,
        "authored_date": date,
        "committed_date": date,
        "trailers": dict(trailer_pairs),
        "extended_trailers": {
            name: [value for key, value in trailer_pairs if key == name] for name, _ in trailer_pairs
        },
        "web_url": f"{web_url}/-/commit/{commit.sha}",
    }
    for role in ("author", "committer"):
        fields |= {f"{role}_name": commit.identity[0], f"{role}_email": commit.identity[1]}
    if isinstance(commit, DiskCommit):
        fields |= commit.fields | (commit.get_trailer_fields() if trailers else {})
    if stats:
        added, removed = commit.get_stats()
        fields["stats"] = {"additions": added, "deletions": removed, "total": added + removed}
    return fields


def paginate_git_entries(request: FakeRequest, entries: list[Fields], key: str) -> FakeResponse:
    if request.params.get("pagination") != "keyset" or not request.settings.has_git_keyset_pagination:
        return paginate_by_offset(request, entries, dict)
    keys, token = [entry[key] for entry in entries], request.params.get("page_token")
    if token and token not in keys:
        raise HttpError(422, message="Invalid page token")
    return paginate_by_keyset(
        request, entries[keys.index(token) + 1 if token else 0 :], dict, "page_token", lambda entry: entry[key]
    )


def serialize_branches(project: Row, viewer: Viewer) -> list[Fields]:
    git: Repository = project["git"]
    merged_shas, web_url = git.find_reachable_shas(git.resolve_ref(None)), project["webUrl"]
    return [
        {
            "name": name,
            "commit": serialize_commit(web_url, git.commits[sha]),
            "merged": sha in merged_shas and sha not in git.resolve_ref(None),
            "protected": name == git.default_branch and project["isDefaultBranchProtected"] is not False,
            "default": name == git.default_branch,
            "developers_can_push": False,
            "developers_can_merge": False,
            "can_push": viewer.is_privileged,
            "web_url": f"{web_url}/-/tree/{name}",
        }
        for name, sha in sorted(git.branches.items())
    ]


def serialize_tags(project: Row) -> list[Fields]:
    git: Repository = project["git"]
    releases = {
        release["tagName"]: {"tag_name": release["tagName"], "description": release["description"]}
        for release in project.get_list("releases")
    }
    return [
        {"name": name, "message": "", "target": sha, "release": releases.get(name), "protected": False}
        | {"commit": serialize_commit(project["webUrl"], git.commits[sha])}
        for name, sha in git.tags.items()
    ]


@register_route("/projects/{project}/repository/branches")
def list_branches(request: FakeRequest, project: Row) -> FakeResponse:
    require_repository(request, project, not_found_if_disabled=True)
    cache = project.fields.setdefault("branchPageCache", {})
    cache_key, now = (request.token, *sorted(request.params.items())), request.world.clock.get_time()
    if cache_key in cache and now - cache[cache_key][0] < request.settings.branch_cache_seconds:
        return cast("FakeResponse", cache[cache_key][1])
    response = paginate_git_entries(request, serialize_branches(project, request.viewer), "name")
    if request.settings.branch_cache_seconds:
        cache[cache_key] = (now, response)
    return response


@register_route("/projects/{project}/repository/tags")
def list_tags(request: FakeRequest, project: Row) -> FakeResponse:
    require_repository(request, project)
    entries = serialize_tags(project)
    sorts_by_name = request.params.get("order_by") == "name"
    entries.sort(key=lambda tag: tag["name"] if sorts_by_name else tag["commit"]["committed_date"])
    return paginate_git_entries(request, entries if request.params.get("sort") == "asc" else entries[::-1], "name")


@register_route("/projects/{project}/repository/commits")
def list_commits(request: FakeRequest, project: Row) -> FakeResponse:
    git, ref = require_repository(request, project, not_found_if_disabled=True), request.params.get("ref_name", "")
    if re.search(r"^-|[\s:\\]", ref):
        raise HttpError(400, error="ref_name is invalid")
    range_start, is_range, range_end = ref.rpartition("..")
    tips, excluded_tips = git.resolve_ref(range_end or None), git.resolve_ref(range_start) if is_range else []
    if get_boolean_param(request, "all"):
        tips, excluded_tips = [*git.get_public_tips(), *git.internal_refs.values()], []
    elif is_range and not excluded_tips:  # a range with an unknown end is empty, not an error
        tips = []
    log = git.list_commits(
        tips, excluded_tips, parse_timestamp(request.params["since"]) if "since" in request.params else 0
    )
    if until := request.params.get("until"):
        log = [commit for commit in log if commit.timestamp <= parse_timestamp(until)]
    serialize = partial(
        serialize_commit,
        project["webUrl"],
        stats=get_boolean_param(request, "with_stats"),
        trailers=get_boolean_param(request, "trailers"),
    )
    response = paginate_by_offset(request, log, serialize, counted=False)
    if get_boolean_param(request, "all"):
        if request.settings.edition != "old":
            # From 18.8 the offset is applied after `--reverse`, so every page repeats the newest commits.
            response.body = [serialize(commit) for commit in log[: len(response.body)]]
        response.body.reverse()
    return response


@register_route("/projects/{project}/repository/commits/{sha}")
def get_commit(request: FakeRequest, project: Row, ref: str) -> Fields:
    git = require_repository(request, project, not_found_if_disabled=True)
    for sha in git.resolve_ref(ref):
        return serialize_commit(project["webUrl"], git.commits[sha], stats=True, trailers=True)
    raise create_not_found_error("Commit")


@register_route("/projects/{project}/repository/tree")
def list_tree(request: FakeRequest, project: Row) -> FakeResponse:
    git, ref = require_repository(request, project), request.params.get("ref")
    if not git.resolve_ref(ref):
        raise create_not_found_error("Tree")
    directory = request.params.get("path", "").strip("/")
    prefix = f"{directory}/" if directory else ""
    entries = [entry for entry in git.list_tree(ref) if entry["path"].startswith(prefix)]
    if directory and not entries:
        raise create_not_found_error("invalid revision or path")
    if not get_boolean_param(request, "recursive"):
        entries = [entry for entry in entries if entry["path"] == prefix + entry["name"]]
    if request.params.get("pagination") != "none":
        return paginate_git_entries(request, entries, "path")
    if request.settings.edition == "old":
        raise HttpError(400, error="pagination does not have a valid value")
    return create_list_response(request, entries, dict, {})


@register_route("/projects/{project}/repository/blobs/{sha}/raw")
def get_raw_blob(request: FakeRequest, project: Row, sha: str) -> bytes:
    if (content := require_repository(request, project).find_blob(sha)) is not None:
        return content
    raise create_not_found_error("Blob")
