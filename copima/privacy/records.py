"""The first stage: replaces the identities that are recognized by field name or by text syntax."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from copima.gitlab.resources import AREA_RESOURCES
from copima.privacy.declared_fields import replace_declared_fields
from copima.privacy.fields import NUMERIC_ROUTE, TIMESTAMP, USER_ID_PREFIX, FieldType, classify_field, is_user
from copima.privacy.pseudonyms import PSEUDONYM, PseudonymGenerator
from copima.privacy.text import TextPseudonymizer, replace_username
from copima.records import Record, get_numeric_id, is_group

IDENTITY_KINDS = {
    FieldType.USER_ID: "id",
    FieldType.NAME: "name",
    FieldType.EMAIL: "email",
    FieldType.IP_ADDRESS: "ip",
    FieldType.KEY_FINGERPRINT: "text",
}
# Every other field of a user is replaced.
KEPT_USER_FIELDS = frozenset(["state", "type", "createdAt", "created_at", "confirmedAt", "_area"])
# A provider's name is the instance's own, such as ldapmain. The flags among the private fields are kept as booleans.
KEPT_USER_FIELDS |= {"lastActivityOn", "identityProviders"}
# An audit event's details can name a user under any other key.
KEPT_AUDIT_DETAILS = frozenset(["add", "remove", "change", "as", "with", "author_class", "target_type", "event_name"])
# GitLab's private commit address starts with the user's id and username (lib/gitlab/private_commit_email.rb).
NO_REPLY_ADDRESS = re.compile(r"\s*(\d{1,18})-([^@]+)@.*noreply", re.IGNORECASE)
# A ref of only these characters is the only one with its pseudonymized form.
CANONICAL_REF = re.compile(r"[a-z0-9._@/-]*")


def get_namespace(area: Record) -> tuple[str, bool, str | None]:
    """Return the area's top-level namespace in lower case, whether that is a group, and the instance's external URL."""
    in_group = is_group(area["id"]) or area.get("group") or is_group((area.get("namespace") or {}).get("id", ""))
    path, url = area["fullPath"], area.get("webUrl") or ""
    base_url = url.removesuffix(f"/{path}").removesuffix("/groups") if url.endswith(f"/{path}") else None
    return path.partition("/")[0].lower(), bool(in_group), base_url


class RecordPseudonymizer:
    def __init__(
        self, generator: PseudonymGenerator, host: str, base_urls: Iterable[str], is_group_by_path: Mapping[str, bool]
    ) -> None:
        self._generator, self._host, base_urls = generator, host, {host, *base_urls}
        group_paths = {path for path, is_a_group in is_group_by_path.items() if is_a_group}
        # Only a location relies on the personal namespaces, because its own is always known. In other text, the
        # second stage replaces them, so that it makes no difference when they become known.
        self.text = TextPseudonymizer(generator, base_urls, group_paths)
        self._locations = TextPseudonymizer(generator, base_urls, group_paths, is_group_by_path.keys() - group_paths)
        self._pseudonymize_area_url = lru_cache(1000)(self._locations.pseudonymize_text)

    def pseudonymize_record(self, resource: str, record: Record) -> Record:
        result = self._replace_known_fields(resource, record)
        replace_declared_fields(resource, record, result, self.pseudonymize_identity)
        return result

    def _replace_known_fields(self, resource: str, record: Record) -> Record:
        if resource not in AREA_RESOURCES or "fullPath" not in record:
            return self._replace_object(self.text, resource, record)
        result = self._replace_object(self._create_area_pseudonymizer(record), resource, record)
        namespace, in_group, _ = get_namespace(record)
        for name in () if in_group else (name for name in ("name", "path") if result.get(name)):
            result[name] = replace_username(self._generator, namespace, result[name])
        if (origin := record.get("forkedFrom")) and origin.get("fullPath"):
            result["forkedFrom"]["fullPath"] = self.pseudonymize_area_path(origin)
        return result

    def pseudonymize_area_path(self, area: Record) -> str:
        return self._create_area_pseudonymizer(area).pseudonymize_path(area["fullPath"])

    def pseudonymize_ref(self, ref: str) -> str:
        """Pseudonymize `ref`. Pseudonyms ignore letter case and refs do not, so a suffix keeps refs distinct."""
        result = self.text.pseudonymize_text(ref, replace_ips=False)
        is_ambiguous = (result != ref and not CANONICAL_REF.fullmatch(ref)) or PSEUDONYM.search(ref)
        return result + self._generator.create_key_suffix(ref) if is_ambiguous else result

    def pseudonymize_identity(self, kind: str, value: Any) -> Any:
        generator = self._generator
        if value is None or value == "" or isinstance(value, bool):
            return value
        match kind:
            case "id" if isinstance(value, int):
                return generator.permute_id(value) if value > 0 else value  # -1 is GitLab itself
            case "id" if str(value).startswith(USER_ID_PREFIX):
                return f"{USER_ID_PREFIX}{generator.permute_id(int(get_numeric_id(value)))}"
            case "username":
                return generator.hash_username(str(value))
            case "name":
                return generator.hash_name(str(value))
            case "email":
                return generator.hash_email(str(value))
        return generator.hash_value(kind, str(value))

    def _create_area_pseudonymizer(self, area: Record) -> TextPseudonymizer:
        """Return a pseudonymizer that depends only on `area`, so that its directory is the same in every scope."""
        namespace, in_group, base_url = get_namespace(area)
        base_urls = {self._host, base_url or self._host}
        return TextPseudonymizer(self._generator, base_urls, [namespace] * in_group, [namespace] * (not in_group))

    def _replace_object(self, text: TextPseudonymizer, object_type: str, record: Record) -> Record:
        if is_user(record):
            return {name: self._replace_user_field(name, value) for name, value in record.items()}
        result = {name: self._replace_field(text, object_type, name, value) for name, value in record.items()}
        for role in ("entity", "target"):
            if record.get(f"{role}_type") == "User":
                result[f"{role}_id"] = self.pseudonymize_identity("id", record.get(f"{role}_id"))
        if record.get("user_id") and "access_level_description" in record:
            result["access_level_description"] = self.pseudonymize_identity("name", record["access_level_description"])
        for name in ("author_email", "committer_email", "authorEmail"):
            if isinstance(address := record.get(name), str) and (match := NO_REPLY_ADDRESS.match(address)):
                result[f"{name}_user_id"] = self._generator.permute_id(int(match[1]))
                result[f"{name}_username"] = self._generator.hash_username(match[2])
        return result

    def _replace_field(self, text: TextPseudonymizer, object_type: str, name: str, value: Any) -> Any:
        if value is None or value is True or value is False:
            return value
        if isinstance(value, list):
            return [self._replace_field(text, object_type, name, each) for each in value]
        if isinstance(value, dict):
            if name.endswith("trailers"):
                return {label: _replace_trailer(text, label, value[label]) for label in value}
            return self._replace_details(text, value) if name == "details" else self._replace_object(text, name, value)
        field_type = classify_field(object_type, name)
        if kind := IDENTITY_KINDS.get(field_type):
            return self.pseudonymize_identity(kind, value)
        if not isinstance(value, str) or field_type is FieldType.FILE_PATH:
            return value
        if value.startswith("gid://") and " " not in value:
            return text.pseudonymize_text(value) if "User" in value else value
        if field_type is FieldType.GENERATED and TIMESTAMP.fullmatch(value):
            return value
        if field_type is FieldType.REF:
            return self.pseudonymize_ref(value)
        if field_type is FieldType.FULL_PATH:
            return text.pseudonymize_path(value)
        if field_type is FieldType.LOCATION and text is self.text:
            text, (area_url, _, route) = self._locations, value.partition("/-/")
            if NUMERIC_ROUTE.fullmatch(route):
                return f"{self._pseudonymize_area_url(area_url, False)}/-/{route}"
        return text.pseudonymize_text(value, replace_ips=field_type is FieldType.PROSE)

    def _replace_details(self, text: TextPseudonymizer, details: Record) -> Record:
        def replace_detail(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return self._replace_details(text, value)
            if isinstance(value, list):
                return [replace_detail(name, each) for each in value]
            if name == "target_id" and details.get("target_type") == "User":
                return self.pseudonymize_identity("id", value)
            is_identity = classify_field("details", name) in IDENTITY_KINDS
            if is_identity or name in KEPT_AUDIT_DETAILS or not isinstance(value, str):
                return self._replace_field(text, "details", name, value)
            return text.pseudonymize_path(value) if name == "entity_path" else self.pseudonymize_identity("text", value)

        return {name: replace_detail(name, value) for name, value in details.items()}

    def _replace_user_field(self, name: str, value: Any) -> Any:
        if name in KEPT_USER_FIELDS or isinstance(value, bool):
            return value
        if name == "lastSignInAt" and isinstance(value, str):  # its exact time would identify the user in any log
            return f"{value[:10]}T00:00:00Z"
        if isinstance(value, dict):
            return {inner_name: self._replace_user_field(inner_name, each) for inner_name, each in value.items()}
        if isinstance(value, list):
            return [self._replace_user_field(name, each) for each in value]
        normalized_name = name.lower().replace("_", "")
        if normalized_name == "weburl" and value:
            base_url, _, username = value.rpartition("/")
            return f"{base_url}/{self._generator.hash_username(username)}"
        kind = next((each for each in ("username", "email", "name", "id") if normalized_name.endswith(each)), "text")
        return self.pseudonymize_identity("avatar" if normalized_name == "avatarurl" else kind, value)


def _replace_trailer(text: TextPseudonymizer, label: str, value: Any) -> Any:
    """Return the same value as in the commit's pseudonymized message."""
    if isinstance(value, list):
        return [_replace_trailer(text, label, each) for each in value]
    return text.pseudonymize_text(f"{label}: {value}").partition(": ")[2]
