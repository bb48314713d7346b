"""Classifies a record's fields by their names, so that a new resource needs no rules of its own."""

import re
from enum import IntEnum, auto
from functools import lru_cache

from copima.gitlab.resources import RESOURCES, track_resources
from copima.privacy.declared_fields import is_declared_text
from copima.records import Record

USER_ID_PREFIX = "gid://gitlab/User/"
ENVIRONMENT_TYPES = ("environments", "environment")
# These are most of the strings in a mirror, and no rule can change them. The route follows an area's path in a URL.
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.+Z-]{8,24}")
NUMERIC_ROUTE = re.compile(r"[a-z_]{1,30}/(?:\d{1,18}|[0-9a-f]{40,64})")


class FieldType(IntEnum):
    # The whole value is an identity.
    USER_ID = auto()
    NAME = auto()
    EMAIL = auto()
    IP_ADDRESS = auto()
    # GitLab and GitHub publish each user's SSH keys.
    KEY_FINGERPRINT = auto()
    # A Git ref, a name that is derived from one, or a record's key that a person has chosen.
    REF = auto()
    # A path that starts with a namespace.
    FULL_PATH = auto()
    # A URL or a path that contains a group's or project's path.
    LOCATION = auto()
    # A path in a repository, which is never changed.
    FILE_PATH = auto()
    # An id, a timestamp or an enumeration's value, which cannot contain a name.
    GENERATED = auto()
    # Sentences, in which 1.2.3.4 is an IP address.
    PROSE = auto()
    OTHER_TEXT = auto()


PERSON_PREFIX = "(?i).*(author|committer|user|owner|creator|_by)_?"
# The first pattern that matches the whole field name applies.
FIELD_PATTERNS = {
    # This includes `author_username`, which has had the pseudonym of a name since format 1.
    f"{PERSON_PREFIX}name": FieldType.NAME,
    f"{PERSON_PREFIX}id": FieldType.USER_ID,
    "(?i).*email": FieldType.EMAIL,
    "(?i).*ip_address": FieldType.IP_ADDRESS,
    "fingerprint_sha256": FieldType.KEY_FINGERPRINT,
    "(?i)(file|old|new)_?path": FieldType.FILE_PATH,
    "fullPath": FieldType.FULL_PATH,
    "(?i)(web|readme)_?url|.*url_?to_?repo|(tag)?path|full_path|path_with_namespace|location": FieldType.LOCATION,
    "(?i)(root)?ref|(ref|tag)_?name|.*branch|slug|version|environment_?scope": FieldType.REF,
    "description|body|message|(target_|commit_)?title|content|summary|note": FieldType.PROSE,
    "_area|_parent|ii?d|.*(_ids?|Id|_at|At|_date|Date)|action_name|event_name|change|scopes": FieldType.GENERATED,
    "(?i).*(sha|state|status|type|kind|action|reason|source|severity|visibility)": FieldType.GENERATED,
}


@lru_cache(10_000)
def classify_field(object_type: str, name: str) -> FieldType:
    """Return the type of the field `name`. `object_type` is the resource, or a nested object's field name."""
    key = resource.key if (resource := RESOURCES.get(object_type)) else None
    if name != key and is_declared_text(object_type, name):
        return FieldType.PROSE
    if key == "path" and name in ("path", "name"):
        return FieldType.FILE_PATH
    if object_type in (*ENVIRONMENT_TYPES, "container_repositories") and name in ("name", "slug"):
        return FieldType.REF if name == "name" else FieldType.GENERATED
    matches = (field_type for pattern, field_type in FIELD_PATTERNS.items() if re.fullmatch(pattern, name))
    field_type = next(matches, FieldType.OTHER_TEXT)
    return FieldType.REF if name == key and field_type in (FieldType.PROSE, FieldType.OTHER_TEXT) else field_type


track_resources(classify_field.cache_clear)


def has_ref_key(resource: str) -> bool:
    return resource in RESOURCES and classify_field(resource, RESOURCES[resource].key) is FieldType.REF


def is_user(record: Record) -> bool:
    return "username" in record or (type(user_id := record.get("id")) is str and user_id.startswith(USER_ID_PREFIX))


def is_personal_namespace(record: Record) -> bool:
    """Return True for REST's namespace object of a personal project (lib/api/entities/namespace_basic.rb)."""
    return record.get("kind") == "user" and "full_path" in record
