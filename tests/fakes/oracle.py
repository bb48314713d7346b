"""The test oracle: the records that a complete mirror of a fake GitLab holds, computed without a request."""

import hashlib
import json
from collections import defaultdict
from typing import NamedTuple

from fakes.expected_fields import SELECTIONS, FieldSelector
from harness import find_record_files, read_keys, read_records

from copima.demo import USER_TOKEN, Row
from copima.demo.access import SERIALIZERS, serialize_approval_settings
from copima.demo.authorizations import list_visible_shares, serialize_share
from copima.demo.optional_resolvers import (
    get_issue_links,
    get_readable_timelogs,
    get_work_item_id,
    serialize_merge_request_commit,
)
from copima.demo.optional_types import THREAD_EVENT_RESOURCES, get_merge_request_commits
from copima.demo.permissions import Viewer
from copima.demo.rest_downloads import compute_commit_diff
from copima.demo.rest_optional import AUDIT_EVENT_RESOURCES, REST_SERIALIZERS
from copima.demo.rest_records import serialize_audit_event, serialize_project_features
from copima.demo.rest_repository import serialize_branches, serialize_commit, serialize_tags
from copima.demo.rows import RECORD_TYPES
from copima.demo.schema import build_schema

ENTERPRISE_RESOURCES = {"epics", "iterations", "vulnerabilities", *AUDIT_EVENT_RESOURCES}
ENTERPRISE_RESOURCES |= {"approval_rules", "approval_settings"}
UNSUPPORTED_RESOURCES = {
    "ee": set(),
    "ce": ENTERPRISE_RESOURCES,
    "old": ENTERPRISE_RESOURCES | {"issue_links", "closing_merge_requests", "attachments"},
}
AUTHENTICATED_RESOURCES = {*THREAD_EVENT_RESOURCES, "commit_comments", "environments", "deployments", "job_logs"}
AUTHENTICATED_RESOURCES |= {"shares", "approval_settings", *SERIALIZERS}
UNSTARTED_JOB_STATUSES = ("CREATED", "WAITING_FOR_RESOURCE", "PREPARING", "PENDING", "SKIPPED", "MANUAL", "SCHEDULED")
LINKING_RESOURCES = (
    *("issues", "merge_requests", "epics", "notes", "milestones", "releases", "snippets", "snippet_notes"),
)
# The crawler follows no user reference in these.
RESOURCES_WITHOUT_USER_REFERENCES = (*THREAD_EVENT_RESOURCES, "commit_comments", "deployments", *SERIALIZERS)
KEY_FIELDS = {
    **dict.fromkeys(("branches", "tags", "protected_branches"), ("name",)),
    **dict.fromkeys(("tree", "files"), ("path",)),
    **dict.fromkeys(("merge_request_files", "snippet_files"), ("_parent", "path")),
    "wikis": ("slug",),
    "shares": ("group_id",),
    "merge_request_commits": ("_parent", "sha"),
    "commit_diffs": ("_parent", "new_path"),
    "issue_links": ("_parent", "linkId"),
    "issue_children": ("_parent", "id"),
}


class ExpectedRecord(NamedTuple):
    area: Row | None
    resource: str
    fields: dict


def get_record_key(resource, record):
    values = [record[name] for name in KEY_FIELDS.get(resource, ("id",))]
    return values[0] if len(values) == 1 else " ".join(values)


def canonicalize_value(value):
    """Return `value` as JSON types, with each list of objects sorted, since GitLab guarantees no order for those."""
    if isinstance(value, dict):
        return {name: canonicalize_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(canonicalize_value, value))
        has_objects = any(isinstance(item, dict) for item in items)
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True)) if has_objects else items
    return value


def get_expected_records(gitlab, token=USER_TOKEN, *, with_optional=False):
    """Return {area path, or "" for the instance: {resource: {key: record}}}."""
    mirror = defaultdict(lambda: defaultdict(dict))
    for area, resource, fields in Oracle(gitlab, token, with_optional).generate_records():
        has_area_field = area and resource not in ("groups", "projects")
        record = canonicalize_value(fields | ({"_area": area.id} if has_area_field else {}))
        mirror[area["fullPath"] if area else ""][resource][get_record_key(resource, record)] = record
    return {path: dict(resources) for path, resources in mirror.items()}


def get_expected_keys(gitlab, token=USER_TOKEN):
    """Return {area path, or "" for the instance: {resource: keys}} for a crawl of the default resources."""
    mirror = get_expected_records(gitlab, token)
    return {path: {resource: set(by_key) for resource, by_key in files.items()} for path, files in mirror.items()}


def assert_mirror_matches_server(output_directory, gitlab, token=USER_TOKEN):
    """Assert that the mirror holds each record of the default resources once, with exactly the expected fields."""
    expected = get_expected_records(gitlab, token)
    assert read_keys(output_directory) == get_expected_keys(gitlab, token)
    for path in find_record_files(output_directory):
        area_path = "/".join(name.removesuffix("~") for name in path.relative_to(output_directory).parts[:-1])
        for record in read_records(path):
            assert canonicalize_value(record) == expected[area_path][path.stem][get_record_key(path.stem, record)], path


def get_area(row):
    return next((ancestor for ancestor in row.get_lineage() if ancestor.is_area), None)


def describe_download(key, content, relative_path):
    return {"id": key, "size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "_file": relative_path}


class Oracle:
    def __init__(self, gitlab, token, with_optional):
        self._world, self._settings, self._with_optional = gitlab.world, gitlab.settings, with_optional
        self._viewer = Viewer(gitlab.world.tokens[token] if token else None)
        schema = build_schema(self._settings.edition, frozenset(self._settings.without))
        self._selector = FieldSelector(schema, self._viewer)
        self._unavailable = UNSUPPORTED_RESOURCES[self._settings.edition] | (
            set() if token else AUTHENTICATED_RESOURCES
        )

    def generate_records(self):
        world, viewer = self._world, self._viewer
        users = {user for user in world.get_rows("users") if viewer.can_list_user(user) and viewer.can_fetch_row(user)}
        for kind in RECORD_TYPES.values():
            if kind.name == "users" or not (kind.is_default or (kind.is_optional and self._with_optional)):
                continue
            for row in filter(self._is_fetched, world.get_rows(kind.name)):
                yield from self._generate_own_records(row)
                yield from self._generate_repository_records(row)
                if self._with_optional:
                    nested_records = self._generate_nested_records(row)
                    yield from (record for record in nested_records if record.resource not in self._unavailable)
                if not row.is_area and kind.name not in RESOURCES_WITHOUT_USER_REFERENCES:
                    users.update(self._find_referenced_users(row))
        yield from (ExpectedRecord(None, "users", self._selector.select_row(user)) for user in users)

    def _is_fetched(self, row):
        viewer = self._viewer
        if not viewer.can_fetch_row(row) or any(
            ancestor.kind.name in self._unavailable for ancestor in row.get_lineage()
        ):
            return False
        match row.kind.name:
            case "issue_links":  # nested in both issues
                return False
            case "shares":
                return row in list_visible_shares(row.area, viewer)
            case "personal_access_tokens":
                return viewer.role == "admin" or row["user"] is viewer.user
            case "instance_audit_events":
                return viewer.role == "admin"
            case "wikis":
                return row.area.type == "Project" or self._settings.edition == "ee"
            case "timelogs":
                return row in get_readable_timelogs(viewer, row.area)
            case "packages":
                return row["status"] not in ("PROCESSING", "PENDING_DESTRUCTION")
            case "commit_comments":
                git = row.area["git"]
                return viewer.can_read_field(row.area, "repository") and row["sha"] in git.find_reachable_shas(
                    git.get_public_tips()
                )
            case "attachments":
                return self._is_upload_linked(row)
        return True

    def _is_upload_linked(self, upload):
        link = f"/uploads/{upload['secret']}/"
        rows = (row for resource in LINKING_RESOURCES for row in self._world.get_rows(resource))
        linking_rows = (row for row in rows if link in (row["description"] or row["body"] or ""))
        return any(get_area(row) is upload.area and self._is_fetched(row) for row in linking_rows)

    def _find_referenced_users(self, row):
        """Yield the users that the record of `row` refers to, including those in its inline lists."""
        for name, value in row.fields.items():
            for target in value if isinstance(value, list) else [value]:
                if (
                    isinstance(target, Row)
                    and self._viewer.can_read_field(row, name)
                    and self._viewer.can_fetch_row(target)
                ):
                    if target.kind.name == "users":
                        yield target
                    elif target.owner is row and not (target.kind.is_default or target.kind.is_optional):
                        yield from self._find_referenced_users(target)

    def _generate_own_records(self, row):
        resource = row.kind.name
        fields = self._serialize_row(row)
        if row.owner and not row.owner.is_area and not row.is_area:
            fields["_parent"] = self._get_record_id(row.owner)
        if resource != "instance_audit_events":
            yield ExpectedRecord(get_area(row), resource, fields)
        if row.is_area:
            yield ExpectedRecord(None, resource, fields)
        if resource == "projects" and self._with_optional and self._viewer.user:
            yield ExpectedRecord(row, "project_features", serialize_project_features(row))
        if row.is_area and self._with_optional:
            yield from self._generate_settings(row)
        if resource in AUDIT_EVENT_RESOURCES and self._with_optional and self._viewer.role == "admin":
            yield ExpectedRecord(None, "instance_audit_events", fields)

    def _generate_settings(self, area):
        resource = "merge_settings" if area.type == "Project" else "group_settings"
        yield ExpectedRecord(area, resource, self._selector.select_fields(area, area.type, SELECTIONS[resource]))
        is_readable = "approval_settings" not in self._unavailable and self._viewer.can_read_field(
            area, "approval_rules"
        )
        if area.type == "Project" and is_readable:
            yield ExpectedRecord(area, "approval_settings", {"id": area.number} | serialize_approval_settings(area))

    def _get_record_id(self, row):
        return get_work_item_id(row) if row.kind.name == "epics" and "Group.epics" in self._settings.without else row.id

    def _serialize_row(self, row):
        resource = row.kind.name
        if self._get_record_id(row) != row.id:
            return self._serialize_epic_work_item(row)
        if resource in SELECTIONS:
            return self._selector.select_row(row)
        if resource in AUDIT_EVENT_RESOURCES:
            return serialize_audit_event(row)
        if resource == "shares":
            return serialize_share(row)
        if resource in SERIALIZERS:
            fields = SERIALIZERS[resource](row)
            return {"deploy_username" if name == "username" else name: value for name, value in fields.items()}
        if resource == "attachments":
            return describe_download(row["record_key"], row["content"], f"@attachments/{row['record_key']}")
        return REST_SERIALIZERS[resource](row) | ({"_parent": row["sha"]} if resource == "commit_comments" else {})

    def _serialize_epic_work_item(self, epic):
        def serialize_reference(target):
            return target and {"id": get_work_item_id(target), "iid": target["iid"]}

        return (
            self._selector.select_row(epic)
            | serialize_reference(epic)
            | {name: epic[name] and epic[name][:10] for name in ("startDate", "dueDate")}
            | {"parent": serialize_reference(epic["parent"])}
            | {"children": list(map(serialize_reference, epic["children"]))}
        )

    def _generate_repository_records(self, project):
        if project.kind.name != "projects" or not self._viewer.can_read_field(project, "repository"):
            return
        git = project["git"]
        yield from (ExpectedRecord(project, "branches", branch) for branch in serialize_branches(project, self._viewer))
        yield from (ExpectedRecord(project, "tags", tag) for tag in serialize_tags(project))
        for commit in git.list_commits(git.get_public_tips()):
            yield ExpectedRecord(
                project, "commits", serialize_commit(project["webUrl"], commit, stats=True, trailers=True)
            )
            for diff in compute_commit_diff(git, commit) if self._with_optional else ():
                flags = {} if self._settings.edition == "old" else {"collapsed": False, "too_large": False}
                yield ExpectedRecord(project, "commit_diffs", diff | flags | {"_parent": commit.sha})
        files = git.get_files() if self._with_optional else {}
        for entry in git.list_tree():
            size = {"size": len(files[entry["path"]])} if entry["path"] in files else {}
            yield ExpectedRecord(project, "tree", entry | size)
            if size:
                fields = {name: entry[name] for name in ("path", "id", "mode")} | {"_file": f"files/{entry['path']}"}
                yield ExpectedRecord(project, "files", fields | size)

    def _generate_nested_records(self, row):
        """Yield the records of optional resources that are derived from `row`, and are not rows themselves."""
        area, parent = get_area(row), {"_parent": row.id}
        match row.kind.name:
            case "merge_requests":
                yield from (ExpectedRecord(area, "merge_request_files", file | parent) for file in row["diffStats"])
                yield from self._generate_merge_request_commits(row)
            case "issues":
                for child in filter(self._viewer.can_fetch_row, row["children"]):
                    yield ExpectedRecord(
                        area, "issue_children", {"id": get_work_item_id(child), "iid": child["iid"]} | parent
                    )
                for link in get_issue_links(self._world, self._viewer, row):
                    target = link["workItem"]
                    reference = {"id": get_work_item_id(target), "iid": target["iid"], "webUrl": target["webUrl"]}
                    yield ExpectedRecord(area, "issue_links", link | {"workItem": reference} | parent)
            case "snippets" | "personal_snippets":
                yield from (ExpectedRecord(area, "snippet_files", blob | parent) for blob in row["blobs"])
            case "jobs" if row["status"] not in UNSTARTED_JOB_STATUSES:
                for resource, field, suffix in (("job_logs", "log", "log"), ("artifacts", "artifacts", "zip")):
                    if row[field] is not None and self._viewer.can_read_field(row, field):
                        fields = describe_download(row.id, row[field], f"@{resource}/{row.number}.{suffix}")
                        yield ExpectedRecord(area, resource, fields)

    def _generate_merge_request_commits(self, merge_request):
        project, resource = merge_request.area, "merge_request_commits"
        reachable_shas = project["git"].find_reachable_shas(project["git"].get_public_tips())
        for commit in get_merge_request_commits(merge_request):
            fields = self._selector.select_fields(
                serialize_merge_request_commit(self._world, commit), "Commit", SELECTIONS[resource]
            )
            yield ExpectedRecord(project, resource, fields | {"_parent": merge_request.id})
            if commit.sha not in reachable_shas and self._viewer.can_read_field(project, "repository"):
                fields = serialize_commit(project["webUrl"], commit, stats=True, trailers=True)
                yield ExpectedRecord(project, "detached_commits", fields)
