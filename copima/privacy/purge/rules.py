"""Applies the saved purges to one record, in its stored form."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, get_parent_resources
from copima.privacy.fields import FieldType, classify_field, has_ref_key, is_user
from copima.privacy.purge.log import Purge, compute_digest
from copima.privacy.purge.phrases import PLACEHOLDER, Context, PhraseEraser
from copima.records import INSTANCE, Gap, Record, get_numeric_id
from copima.storage.lines import get_record_key

# The resources that have commits, and the field of each that has the SHA.
COMMIT_KEY_FIELDS = {"commits": "id", "detached_commits": "id", "merge_request_commits": "sha"}
KEPT_COMMIT_FIELDS = ("id", "short_id", "parent_ids")
# By an event's `target_type`, or its note's `noteable_type`. An event repeats its target's title or text.
EVENT_TARGETS = {
    **dict.fromkeys(("Issue", "WorkItem"), ("issues",)),
    **dict.fromkeys(("Note", "DiffNote", "DiscussionNote", "LegacyDiffNote"), ("notes", "snippet_notes")),
    "MergeRequest": ("merge_requests",),
    "Milestone": ("milestones",),
    "Snippet": ("snippets",),
}
# The resources that a user authors, as opposed to those that only refer to the user.
CONTRIBUTIONS = frozenset(
    ["issues", "merge_requests", "epics", "notes", "snippets", "personal_snippets", "snippet_notes", "events"]
)
# The mirror's structure depends on these.
UNCHANGED_FIELDS = frozenset(["id", "_area", "_parent", "_file", "sha256", "parent_ids"])
# In a job log, it can directly precede a word.
COLOR_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
SIGNATURE_FIELDS = (
    ("author_name", "author_email"),
    ("committer_name", "committer_email"),
    ("authorName", "authorEmail"),
)


def compute_record_digest(area_id: str, resource: str, key: object) -> str:
    """Return a record's digest. A global id is reduced to its number, as REST and GraphQL ids differ in form."""
    key = get_numeric_id(key) if isinstance(key, str) and key.startswith("gid://") and " " not in key else key
    return compute_digest(area_id, "commits" if resource in COMMIT_KEY_FIELDS else resource, key)


def get_record_digest(resource: str, record: Record) -> str:
    key = record.get(COMMIT_KEY_FIELDS[resource]) if resource in COMMIT_KEY_FIELDS else get_record_key(resource, record)
    return compute_record_digest(get_area_id(resource, record), resource, key)


def get_area_id(resource: str, record: Record) -> str:
    return str(record["id"] if resource in AREA_RESOURCES else record.get("_area") or INSTANCE)


@lru_cache(100_000)
def compute_user_digest(user_id: object) -> str:
    return compute_digest("user", get_numeric_id(str(user_id)))


def compute_namespace_digest(path: str) -> str:
    return compute_digest("namespace", path.partition("/")[0].lower())


class PurgeRules:
    def __init__(self, purges: Sequence[Purge], host: str) -> None:
        self._area_ids = {area_id for purge in purges for area_id in purge.area_ids}
        self._records = {record for purge in purges for record in purge.records}
        self._record_area_ids = {record_area_id for purge in purges for record_area_id in purge.record_area_ids}
        self._user_ids = {user_id for purge in purges for user_id in purge.user_ids}
        self._author_ids = {author_id for purge in purges for author_id in purge.author_ids}
        self._namespaces = {namespace for purge in purges for namespace in purge.namespaces}
        phrases = {phrase for purge in purges for phrase in purge.phrases}
        self._phrases = PhraseEraser(phrases, [host.partition("://")[2]])
        self._has_secrets = any(phrase.kind == "secret" for phrase in phrases)
        self.applies_to_all_areas = bool(phrases or self._user_ids)

    def add_record(self, resource: str, record: Record) -> None:
        self._records.add(get_record_digest(resource, record))
        self._record_area_ids.add(get_area_id(resource, record))

    def is_area_purged(self, area_id: str, path: str) -> bool:
        return area_id in self._area_ids or compute_namespace_digest(path) in self._namespaces

    def is_purged(self, resource: str, record: Record) -> bool:
        """Return True if `record`, its parent or the record that it duplicates is purged."""
        area_id = get_area_id(resource, record)
        if area_id in self._area_ids:
            return True
        if self._user_ids and self._belongs_to_purged_user(resource, record):
            return True
        if area_id not in self._record_area_ids or resource in AREA_RESOURCES:
            return False
        parents = get_parent_resources(resource) | ({"commits"} if RESOURCES[resource].step == "repository" else set())
        references = [(name, record.get("_parent")) for name in parents]
        if resource == "commit_diffs":  # a patch repeats its file's content
            references += [(name, record.get(path)) for name in ("files", "tree") for path in ("old_path", "new_path")]
        if resource == "events":
            note = record.get("note") or {}
            for kind, key in (
                (record.get("target_type"), record.get("target_id")),
                (note.get("noteable_type"), note.get("noteable_id")),
            ):
                references += [(name, key) for name in EVENT_TARGETS.get(str(kind), ())]
        digests = [compute_record_digest(area_id, name, key) for name, key in references if key]
        return not self._records.isdisjoint([get_record_digest(resource, record), *digests])

    def _belongs_to_purged_user(self, resource: str, record: Record) -> bool:
        if resource in CONTRIBUTIONS:
            author_id = (record.get("author") or {}).get("id") or record.get("author_id")
            return compute_user_digest(author_id) in self._author_ids
        user = record if resource == "users" else record.get("user") if resource == "members" else None
        return bool(user and self._is_purged_user(user.get("id")))

    def _is_purged_user(self, user_id: object) -> bool:
        return isinstance(user_id, (int, str)) and compute_user_digest(user_id) in self._user_ids

    def erase_fields(self, resource: str, record: Record) -> Record:
        """Return the record without purged users, phrases and commits."""
        area_id = get_area_id(resource, record)
        if not self.applies_to_all_areas and area_id not in self._record_area_ids:
            return record
        result = self._erase_in_object(area_id, resource, record, resource == "users")
        # A key that is no ref identifies a file or a generated id, and must stay as the server has it.
        names = [RESOURCES[resource].key] * (not has_ref_key(resource))
        names += ["fullPath", "path"] * (resource in AREA_RESOURCES)
        return result | {name: record[name] for name in names if name in record}

    def has_secret(self, path: Path) -> bool:
        """Return True if a downloaded text file contains a purged secret."""
        if not self._has_secrets or not path.is_file():
            return False
        with path.open("rb") as file:
            if b"\0" in file.read(8000):
                return False
            file.seek(0)
            chunks = (b"".join(lines) for lines in iter(partial(file.readlines, 2**16), []))
            texts = (COLOR_CODE.sub(" ", chunk.decode(errors="replace")) for chunk in chunks)
            return any(self._phrases.erase_phrases(text, Context.SECRETS_ONLY) != text for text in texts)

    def erase_in_key(self, resource: str, key: str) -> str:
        return self._erase_in_ref(key) if has_ref_key(resource) else key

    def erase_in_gap(self, gap: Gap) -> Gap:
        return replace(
            gap, key=gap.key and self.erase_in_key(gap.resource, gap.key), detail=self.erase_in_text(gap.detail)
        )

    def erase_in_text(self, text: str) -> str:
        return self._phrases.erase_phrases(text, Context.PROSE)

    def _erase_in_ref(self, ref: str) -> str:
        """Erase the purged phrases in `ref`, and append a suffix that keeps distinct refs distinct."""
        result = self._phrases.erase_phrases(ref, Context.REF)
        return ref if result == ref else f"{result}~{compute_digest('ref', ref)[:12]}"

    def _erase_in_object(self, area_id: str, object_type: str, record: Record, is_other_user: bool) -> Record:
        result = {
            name: value
            if name in UNCHANGED_FIELDS
            else self._erase_in_value(area_id, object_type, name, value, is_other_user)
            for name, value in record.items()
        }
        if self._has_commit(area_id, record.get("commit_to")):
            result["commit_title"] = None
        if not self._user_ids and result == record:
            return result
        for role in ("entity", "target"):
            if record.get(f"{role}_type") == "User" and self._is_purged_user(record.get(f"{role}_id")):
                result[f"{role}_id"] = None
        for name, email_name in SIGNATURE_FIELDS:
            if PLACEHOLDER in str(result.get(email_name)) and result.get(name):
                result[name] = PLACEHOLDER
        if isinstance(result.get("details"), dict) and self._is_purged_user(record.get("author_id")):
            result["details"] |= dict.fromkeys(result["details"].keys() & {"ip_address", "author_name", "author_email"})
        return result

    def _erase_in_value(self, area_id: str, object_type: str, name: str, value: Any, is_other_user: bool) -> Any:
        if isinstance(value, list):
            pairs = ((each, self._erase_in_value(area_id, object_type, name, each, is_other_user)) for each in value)
            # A purged user, and that user's reactions and approvals, are removed from a list.
            return [new for old, new in pairs if old is None or not (new is None or _has_lost_user(old, new))]
        if isinstance(value, dict):
            if is_user(value) and self._is_purged_user(value.get("id")):
                return None
            if name == "commit" and self._has_commit(area_id, value.get("id")):
                return {each: value[each] for each in KEPT_COMMIT_FIELDS if each in value}
            return self._erase_in_object(area_id, name, value, is_other_user or is_user(value))
        field_type = classify_field(object_type, name)
        if field_type is FieldType.USER_ID and self._is_purged_user(value):
            return None
        field_type = FieldType.REF if name == "slug" else field_type  # an environment's slug is derived from its name
        if not isinstance(value, str) or field_type in (FieldType.GENERATED, FieldType.FILE_PATH):
            return value
        if is_other_user:
            return self._phrases.erase_phrases(value, Context.PROSE if name == "bio" else Context.SECRETS_ONLY)
        if field_type is FieldType.REF:
            return self._erase_in_ref(value)
        if field_type is FieldType.LOCATION and "/-/" in value:
            area_url, separator, route = value.partition("/-/")
            page, slash, ref = route.partition("/")
            return area_url + separator + page + slash + self._phrases.erase_phrases(ref, Context.REF)
        is_name = field_type is FieldType.NAME or object_type == "details"
        return self._phrases.erase_phrases(value, Context.NAME if is_name else Context.PROSE)

    def _has_commit(self, area_id: str, sha: object) -> bool:
        return bool(sha) and compute_record_digest(area_id, "commits", sha) in self._records


def _has_lost_user(old: Any, new: Any) -> bool:
    return isinstance(old, dict) and bool(old.get("user")) and new.get("user") is None
