"""Decides which records an anonymous visitor could read. Any record not proven public is omitted, with a reason."""

import re
from collections.abc import Callable, Collection, Iterator
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import orjson

from copima.gitlab.links import iterate_uploads
from copima.gitlab.references import (
    REFERENCE_PATTERN,
    SHA_PATTERN,
    Reference,
    list_ancestor_paths,
    parse_reference,
    parse_web_path,
)
from copima.gitlab.resources import AREA_RESOURCES, PARENT_RESOURCES, RESOURCES, get_area_resource, get_stored_resources
from copima.publishing import rules
from copima.records import ANONYMOUS, INSTANCE, GapCode, Record, get_numeric_id, is_group
from copima.storage.coverage import get_coverage
from copima.storage.lines import find_user_references, get_record_key
from copima.storage.reader import MirrorReader
from copima.streams import StreamKey

ROOT_RELATIVE_LINK = re.compile(r"""(?:\]\(|href=["'])(/[^\s)"'?#]*)""")


class OmissionReason(StrEnum):
    """Each value completes the sentence "It is omitted because …"."""

    AREA = "the group or project is not public"
    FEATURE = "the feature is disabled or restricted to members"
    UNKNOWN_FEATURE = "the mirror does not record whether the feature is restricted to members"
    STALE = "the last crawl could not confirm that it is still visible"
    RESOURCE = "this type of record is not known to be public"
    CONFIDENTIAL = "it is confidential, internal or private"
    AUTHOR = "its author is banned, or could be"
    PARENT = "it belongs to an omitted record"
    SYSTEM_NOTE = "it is a system note that may refer to something non-public"
    UNREFERENCED = "no public record refers to it"
    HISTORY = "it is an earlier version of a record"
    RAW = "it has file contents, in which users cannot be pseudonymized"


class Decision(NamedTuple):
    # If the record is public, it has only its public fields.
    record: Record
    reason: OmissionReason | None


def _select_fields(record: Record, names: Collection[str]) -> Record:
    return {
        name: _select_nested_fields(name, value) if isinstance(value, (dict, list)) else value
        for name, value in record.items()
        if name in names
    }


def _select_nested_fields(name: str, value: Any) -> Any:
    """Return `value` with only the public fields of its nested objects, since a user can add fields to any object."""
    if isinstance(value, list):
        return [_select_nested_fields(name, each) for each in value]
    if not isinstance(value, dict) or name.endswith("trailers"):
        return value
    return _select_fields(value, rules.NESTED_FIELDS.get(name, "").split())


class PublicView:
    """Reads a mirror as `MirrorReader` does, but returns only the public records and fields.

    `on_lookup` receives the path of each area on which a decision depends, so that a caller can cache its results.
    """

    def __init__(self, mirror: MirrorReader, on_lookup: Callable[[str], object] = lambda path: None) -> None:
        self._mirror, self._state, self._on_lookup = mirror, mirror.state, on_lookup
        self._area_records = {r["id"]: r for name in AREA_RESOURCES for r in self._read_records(INSTANCE, name)}
        self._area_ids = {area.path.lower(): area.id for area in self._state.areas.values() if area.id}
        users = self._read_records(INSTANCE, "users")
        self._user_states = {user["id"]: user.get("state") for user in users}
        # In lower case. GitLab hides their threads and notes from all but administrators.
        self.banned_usernames = {str(u.get("username")).lower() for u in users if u.get("state") == "banned"}
        self._is_anonymous = mirror.manifest.accounts == [ANONYMOUS]
        self._may_have_hidden_records = not self._is_anonymous and any(
            context.is_admin or not context.account for context in self._state.header.contexts
        )
        # --inherited-members also lists those of invited groups, which can be private.
        self._may_have_invited_members = not self._is_anonymous and any(
            context.includes_inherited for context in self._state.header.contexts
        )
        self._get_public_keys = lru_cache(50_000)(self._read_public_keys)
        self._get_feature_record = lru_cache(64)(self._read_feature_record)

    def iterate_records(self, stream: StreamKey) -> Iterator[Record]:
        return (record for record, reason in self.classify_records(stream) if reason is None)

    def classify_records(self, stream: StreamKey) -> Iterator[Decision]:
        """Yield a decision for each record of the stream."""
        area_id, resource = stream
        stream_reason = self.check_stream(stream)
        fields = {"_area", "_parent", *rules.RULES[resource].fields.split()} if resource in rules.RULES else set()
        for record in self._read_records(*stream):
            if reason := stream_reason or self._check_record(area_id, resource, record):
                yield Decision(record, reason)
            else:
                record = _select_fields(record, fields)
                changes = self._redact_references(area_id, resource, record)
                yield Decision(record | {name: changes[name] for name in changes if name in record}, None)

    def check_area(self, area_id: str) -> OmissionReason | None:
        if self._area_records.get(area_id, {}).get("visibility") != "public" or area_id not in self._state.areas:
            return OmissionReason.AREA
        path = self._state.areas[area_id].path.lower()
        if path.partition("/")[0] in self.banned_usernames:
            return OmissionReason.AUTHOR
        return OmissionReason.STALE if self._unconfirmed_paths & {"", path, *list_ancestor_paths(path)} else None

    def check_stream(self, stream: StreamKey) -> OmissionReason | None:
        """Return why no record of `stream` is public, or None, in which case single records can still be omitted."""
        area_id, resource = stream
        if area_id == INSTANCE:
            return None if resource in (*AREA_RESOURCES, "users") else OmissionReason.RESOURCE
        if reason := self.check_area(area_id):
            return reason
        if not (rule := rules.RULES.get(resource)) or (resource == "members" and not is_group(area_id)):
            return OmissionReason.RESOURCE
        if resource == "members" and self._may_have_invited_members:
            return OmissionReason.RESOURCE
        for alternatives in rule.features.split():
            reasons = [self._check_feature(stream, feature) for feature in alternatives.split("|")]
            if all(reasons):
                return max(reasons, key=lambda reason: reason == OmissionReason.UNKNOWN_FEATURE)
        coverage, state = get_coverage(self._state, *stream), self._state.find_stream(*stream)
        is_closed = coverage.status in ("denied", "disabled") and not coverage.is_partial
        is_unverified = bool(state and any(view.unverified_count for view in state.views))
        # A stream is invalidated when its area becomes public. Its records are then older than that visibility.
        views = state.views if state and resource not in PARENT_RESOURCES else ()
        is_older = (coverage.last_full_refresh or 0) < self._get_fetch_time(INSTANCE, get_area_resource(area_id))
        is_invalidated = is_older and bool(views) and not any(view.is_current for view in views)
        return OmissionReason.STALE if is_closed or is_unverified or is_invalidated else None

    def set_public_user_ids(self, user_ids: set[str]) -> None:
        """Set the numeric user ids that all public records reference, which saves another pass over the records."""
        self.__dict__["_public_user_ids"] = user_ids

    def get_visibility_cache_key(self) -> tuple[list[str], bool, bool, str]:
        """Return the values on which the visibility of users depends, so that a cache can detect a change."""
        status = get_coverage(self._state, INSTANCE, "users").status
        return sorted(self.banned_usernames), self._is_anonymous, self._may_have_hidden_records, status

    def _read_records(self, area_id: str, resource: str) -> list[Record]:
        """Return the last version of each record, also if a crawl has appended one since the state was read."""
        records = self._mirror.iterate_records(StreamKey(area_id, resource))
        return list({get_record_key(resource, record): record for record in records}.values())

    @cached_property
    def _unconfirmed_paths(self) -> set[str]:
        """The stored areas that the server no longer returns. The empty path represents an unknown set of areas."""
        streams = filter(None, (self._state.find_stream(INSTANCE, name) for name in AREA_RESOURCES))
        codes = (GapCode.AREA_NOT_FOUND, GapCode.UNCONFIRMED_REMOVALS)
        return {(gap.key or "").lower() for stream in streams for gap in stream.list_gaps() if gap.code in codes}

    def _check_feature(self, stream: StreamKey, feature: str) -> OmissionReason | None:
        if is_group(stream.area_id):  # of a group's features, only the wiki has an access level
            return OmissionReason.UNKNOWN_FEATURE if feature == "wiki" and not self._is_anonymous else None
        project = self._area_records[stream.area_id]
        levels = {(project.get(rules.ACCESS_LEVEL_FIELDS.get(feature, "")) or {}).get("stringValue")}
        level = self._get_feature_record(stream.area_id).get(f"{feature}_access_level")
        if self._is_level_evidence(stream, feature, is_open=level == "enabled"):
            levels.add(level)
        known_levels = {str(level).lower() for level in levels if level}
        is_closed = project.get(rules.ENABLED_FIELDS.get(feature, "")) is False
        is_closed |= feature == "builds" and not (project.get("publicJobs") or self._is_anonymous)
        if known_levels - {"enabled"} or is_closed:
            return OmissionReason.FEATURE
        # Merge requests cannot be more visible than the repository (app/models/project_feature.rb).
        is_implied = feature == "repository" and not self._check_feature(stream, "merge_requests")
        return None if known_levels or is_implied or self._is_anonymous else OmissionReason.UNKNOWN_FEATURE

    def _is_level_evidence(self, stream: StreamKey, feature: str, is_open: bool) -> bool:
        """An open level in `project_features` counts only for a stream that the same crawl has fetched.

        The feature may have been closed before or since. Threads must have been listed in full by that crawl.
        """
        level_time, stream_time = (
            self._get_fetch_time(stream.area_id, "project_features"),
            self._get_fetch_time(*stream),
        )
        if not is_open or stream.resource in PARENT_RESOURCES:  # a nested record also depends on its parent
            return level_time >= stream_time
        if feature in rules.ACCESS_LEVEL_FIELDS:
            return level_time == stream_time == get_coverage(self._state, *stream).last_full_refresh or not stream_time
        return level_time == stream_time or not stream_time

    def _get_fetch_time(self, area_id: str, resource: str) -> float:
        """Return the start of the last crawl that fetched the stream, or 0."""
        stream = self._state.find_stream(area_id, resource)
        checkpoints = map(self._state.get_checkpoint, stream.views if stream else ())
        return max((max(each.refreshed_at or 0, each.watermark or 0) for each in checkpoints), default=0)

    def _read_feature_record(self, area_id: str) -> Record:
        is_stored = self._state.get_file(area_id, "project_features").size
        is_current = is_stored and get_coverage(self._state, area_id, "project_features").status == "complete"
        return next(iter(self._read_records(area_id, "project_features")), {}) if is_current else {}

    def _check_record(self, area_id: str, resource: str, record: Record) -> OmissionReason | None:
        match resource:
            case "groups" | "projects":
                return self.check_area(record["id"])
            case "users":
                return None if get_numeric_id(record["id"]) in self._public_user_ids else OmissionReason.UNREFERENCED
            case "attachments":
                return None if record["id"] in self._get_public_keys(area_id, resource) else OmissionReason.UNREFERENCED
            # A flag is missing if its field failed or a hook removed it, and then it may have been true.
            case "issues" | "epics" if record.get("confidential") is not False:
                return OmissionReason.CONFIDENTIAL
            case "notes" | "snippet_notes" if record.get("internal") is not False:
                return OmissionReason.CONFIDENTIAL
            case "snippets" if record.get("visibilityLevel") != "public":
                return OmissionReason.CONFIDENTIAL
            case "members" if not record.get("user"):  # an invitation
                return OmissionReason.CONFIDENTIAL
        parents = rules.RULES[resource].parents
        if parents and not any(self._has_key(area_id, parent, record.get("_parent")) for parent in parents):
            return OmissionReason.PARENT
        if resource != "releases" and self._may_be_banned(record.get("author")):
            return OmissionReason.AUTHOR
        is_system_note = resource in ("notes", "snippet_notes") and record.get("system") is not False
        if is_system_note and not self._is_public_note(area_id, record.get("body") or ""):
            return OmissionReason.SYSTEM_NOTE
        return None

    def _may_be_banned(self, user: Record | None) -> bool:
        state = self._user_states.get(user.get("id")) if user else "active"
        return state == "banned" or (state is None and self._may_have_hidden_records)

    def _is_public_note(self, area_id: str, body: str) -> bool:
        if not rules.PUBLIC_SYSTEM_NOTE.match(body) or rules.UNCHECKED_REFERENCE.search(body):
            return False
        path = self._state.areas[area_id].path
        matches = (match for match in REFERENCE_PATTERN.finditer(body) if not match["username"])
        references: list[Reference | None] = [parse_reference(match, path, is_group(area_id)) for match in matches]
        references += map(parse_web_path, ROOT_RELATIVE_LINK.findall(body))
        if SHA_PATTERN.fullmatch(sha := body.rpartition(" ")[2]):
            references.append(Reference(path, "commits", sha))
        has_required_reference = bool(references) or not body.startswith(("mentioned", "moved", "cloned"))
        return has_required_reference and all(each and self._is_public_reference(each) for each in references)

    def _is_public_reference(self, reference: Reference) -> bool:
        if not (area_id := self._find_public_area(reference.path)):
            return False
        if reference.resource == "commits":
            return not self.check_stream(StreamKey(area_id, "commits"))
        return not reference.resource or self._has_key(area_id, reference.resource, reference.key)

    def _find_public_area(self, path: str) -> str | None:
        self._on_lookup(path)
        area_id = self._area_ids.get(path.lower())
        return area_id if area_id and not self.check_area(area_id) else None

    def _has_key(self, area_id: str, resource: str, key: object) -> bool:
        """Return True if the stream has a public record whose global id or number is `key`."""
        return key in self._get_public_keys(area_id, resource)

    def _read_public_keys(self, area_id: str, resource: str) -> frozenset[str]:
        stored_resources = get_stored_resources(area_id)
        if resource not in stored_resources or self.check_stream(StreamKey(area_id, resource)):
            return frozenset()
        if resource == "attachments":
            streams = (StreamKey(area_id, name) for name in RESOURCES[resource].parent_resources & stored_resources)
            texts = (r.get("description") or r.get("body") or "" for s in streams for r in self.iterate_records(s))
            # An absolute link can point to the upload of a project that is not public.
            return frozenset(each["id"] for text in texts for each in iterate_uploads(text) if "prefix" not in each)
        records = (r for r in self._read_records(area_id, resource) if not self._check_record(area_id, resource, r))
        keys = ((r.get("id"), r.get("iid") or get_numeric_id(str(r.get("id")))) for r in records)
        return frozenset(str(key) for pair in keys for key in pair)

    @cached_property
    def _public_user_ids(self) -> set[str]:
        streams = (StreamKey(area.id, name) for area, name, _ in self._state.iterate_streams() if area.id)
        return {
            user_id.decode()
            for stream in streams
            if stream.resource in rules.RULES and RESOURCES[stream.resource].step == "resources"
            for record in self.iterate_records(stream)
            for user_id, _ in find_user_references(stream.resource, orjson.dumps(record))
        }

    def _redact_references(self, area_id: str, resource: str, record: Record) -> Record:
        """Return new values for the fields of `record` that reference an omitted record."""

        def keep_epic(epic: Record | None) -> Record | None:
            path = self._state.areas[area_id].path
            group_ids = filter(None, map(self._find_public_area, (path, *list_ancestor_paths(path))))
            return epic if epic and any(self._has_key(each, "epics", epic.get("id")) for each in group_ids) else None

        def keep_pipeline(name: str) -> Record:
            return {} if self._has_key(area_id, "pipelines", (record.get(name) or {}).get("id")) else {name: None}

        changes: Record = {}
        if reactions := record.get("awardEmoji"):
            changes["awardEmoji"] = [e for e in reactions if e and not self._may_be_banned(e.get("user"))]
        match resource:
            case "projects":
                if self.check_area((record.get("forkedFrom") or {}).get("id") or ""):
                    changes["forkedFrom"] = None
                # A personal namespace is visible only to its owner (app/policies/namespaces/user_namespace_policy.rb).
                if not is_group((record.get("namespace") or {}).get("id") or ""):
                    changes["namespace"] = None
                if self._check_feature(StreamKey(record["id"], "commits"), "repository"):
                    changes |= {"repository": None, "languages": None}
            case "issues":
                changes["epic"] = keep_epic(record.get("epic"))
            case "epics":
                changes["parent"] = keep_epic(record.get("parent"))
                changes["children"] = list(filter(keep_epic, record.get("children") or ()))
            case "merge_requests":
                changes |= keep_pipeline("headPipeline")
                if self.check_area(f"gid://gitlab/Project/{record.get('sourceProjectId')}"):
                    changes["sourceProjectId"] = None
            case "pipelines":
                changes |= keep_pipeline("upstream")
                if not self._has_key(area_id, "merge_requests", (record.get("mergeRequest") or {}).get("id")):
                    changes["mergeRequest"] = None
            case "releases" if self.check_stream(StreamKey(area_id, "milestones")):
                changes["milestones"] = []
            case "tags" if self._check_feature(StreamKey(area_id, resource), "releases"):
                changes["release"] = None
        return changes
