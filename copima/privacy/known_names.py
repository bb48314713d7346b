"""The second stage: replaces known users' names in a record. It is idempotent."""

import re
from typing import Any

from copima.privacy.fields import (
    ENVIRONMENT_TYPES,
    NUMERIC_ROUTE,
    FieldType,
    classify_field,
    is_personal_namespace,
    is_user,
)
from copima.privacy.name_replacer import NameReplacer, TextType
from copima.privacy.pseudonyms import PSEUDONYM, PseudonymGenerator
from copima.privacy.text import replace_username
from copima.records import Record

AREA_PATH_FIELDS = ("fullPath", "path_with_namespace", "full_path")
AREA_NAME_FIELDS = ("name", "fullName", "name_with_namespace")
# A system note quotes a title or a commit's subject in bold or in HTML. That part is prose.
QUOTATION = re.compile(r"\*\*|<\w")


class KnownNameReplacer:
    def __init__(self, generator: PseudonymGenerator, names: NameReplacer) -> None:
        self._generator, self._names = generator, names

    def replace_in_record(self, object_type: str, record: Record) -> Record:
        """Replace known names in `record`. `object_type` is the resource, or a nested object's field name."""
        if is_user(record):
            return record
        result = self._replace_project_owner(record) if "path_with_namespace" in record else dict(record)
        related_values, text_fields = [], []
        for name, value in result.items():
            if isinstance(value, str):
                field_type = classify_field(object_type, name)
                if field_type is FieldType.PROSE or field_type is FieldType.OTHER_TEXT:
                    text_fields.append(name)
                elif field_type is not FieldType.GENERATED:
                    result[name] = self._replace_in_value(object_type, name, value)
                    if field_type is FieldType.REF or field_type is FieldType.NAME:
                        related_values.append(result[name])
            elif value and isinstance(value, (dict, list)):
                result[name] = self._replace_in_value(object_type, name, value)
        related_text = " ".join(related_values)
        for name in text_fields:
            result[name] = self._replace_in_text(result, name, related_text)
        if object_type in ENVIRONMENT_TYPES or object_type == "container_repositories":
            self._replace_values_derived_from_name(record, result)
        return result

    def _replace_in_value(self, object_type: str, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._replace_in_value(object_type, name, each) for each in value]
        if isinstance(value, dict):
            return value if name == "details" else self.replace_in_record(name, value)
        if not isinstance(value, str):
            return value
        match classify_field(object_type, name):
            case FieldType.REF:
                return self._names.replace_names(value, TextType.REF)
            case FieldType.LOCATION:
                area_path, separator, route = value.partition("/-/")
                if separator and not NUMERIC_ROUTE.fullmatch(route):
                    return area_path + self._names.replace_names(separator + route)
            case FieldType.PROSE | FieldType.OTHER_TEXT:
                return self._names.replace_names(value)
        return value

    def _replace_in_text(self, record: Record, name: str, related_text: str) -> str:
        text: str = record[name]
        if name in AREA_NAME_FIELDS:
            # A group's or its project's name is kept like its path, which would identify a pseudonym in the name.
            path = next(filter(None, map(record.get, AREA_PATH_FIELDS)), None)
            if path and not PSEUDONYM.match(path):
                return text
        is_generated = record.get("system") is True and name == "body" and not QUOTATION.search(text)
        text_type, author = TextType.GENERATED if is_generated else TextType.PROSE, record.get("author")
        username = author.get("username") if isinstance(author, dict) else None
        return self._names.replace_names(text, text_type, related_text, username or "")

    def _replace_project_owner(self, project: Record) -> Record:
        """Replace the owner in REST's `project` object. As part of the second stage, this also repairs format 1."""
        namespace, generator = project.get("namespace"), self._generator
        if not (isinstance(namespace, dict) and is_personal_namespace(namespace)):
            return dict(project)
        if PSEUDONYM.fullmatch(username := str(namespace["full_path"])):
            return dict(project)
        owner_name = generator.hash_name(str(namespace.get("name")))
        owner: Record = dict.fromkeys(("path", "full_path"), generator.hash_username(username)) | {"name": owner_name}
        if isinstance(namespace.get("id"), int):
            owner["id"] = generator.permute_id(namespace["id"])
        if (avatar_url := namespace.get("avatar_url")) and not PSEUDONYM.search(avatar_url):
            owner["avatar_url"] = generator.hash_value("avatar", avatar_url)  # a Gravatar URL hashes the address
        result = project | {"namespace": namespace | owner}
        for name in (name for name in ("name", "path") if isinstance(project.get(name), str)):
            result[name] = replace_username(generator, username, project[name])
        if "name_with_namespace" in project:
            result["name_with_namespace"] = f"{owner_name} / {result.get('name')}"
        return result

    def _replace_values_derived_from_name(self, record: Record, result: Record) -> None:
        """Replace the fields that repeat an environment's or image's name, which is often a branch name."""
        if not PSEUDONYM.search(name := result.get("name") or ""):
            return
        # GitLab truncates the slug (lib/gitlab/slug/environment.rb), so it can contain part of a username.
        for field_name in (each for each in ("slug", "external_url") if record.get(each)):
            value = record[field_name]
            result[field_name] = value if PSEUDONYM.fullmatch(value) else self._generator.hash_value("text", value)
        for field_name in (each for each in ("path", "location") if record.get(each)):
            result[field_name] = f"{record[field_name].rsplit('/', name.count('/') + 1)[0]}/{name}"
