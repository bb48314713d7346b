"""Finds the usernames and names that records contain as fields."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from copima.privacy.fields import is_personal_namespace
from copima.records import Record

# The usernames of access tokens. Their names describe the token, such as "ci" or "deploy key".
TOKEN_USERNAME = re.compile(r"(?:project|group)_\d+_bot")
COMMIT_NAME_FIELDS = ("author_name", "committer_name", "authorName", "committerName")


class Identity(NamedTuple):
    """A username and a full name. Either value is empty if the record does not have it."""

    username: str
    name: str = ""


def find_identities(records: Iterable[Record]) -> set[Identity]:
    """Return the identities in `records`, which must not be pseudonymized."""
    identities = set()
    pending: list[Any] = list(records)
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += [each for each in value if isinstance(each, (dict, list))]
            continue
        pending += [each for each in value.values() if isinstance(each, (dict, list))]
        username = value.get("path") if is_personal_namespace(value) else value.get("username")
        if isinstance(username, str):
            has_name = isinstance(name := value.get("name"), str) and not TOKEN_USERNAME.match(username)
            identities.add((username, name if has_name else ""))
        for field_name in COMMIT_NAME_FIELDS:
            # Anyone can set a commit's author, and a single word is often a machine's, such as "build" or "unknown".
            if isinstance(name := value.get(field_name), str) and (" " in name or not name.isascii()):
                identities.add(("", name))
    return set(map(Identity._make, identities))
