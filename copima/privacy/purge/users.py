"""Finds a user, and every id, username, name and address under which the mirror has them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from copima.exceptions import UsageError
from copima.privacy.aliases import RESERVED_WORDS
from copima.privacy.fields import is_user
from copima.privacy.pseudonyms import PseudonymGenerator
from copima.privacy.purge.phrases import list_words
from copima.privacy.purge.rules import SIGNATURE_FIELDS
from copima.privacy.purge.scanning import Prefilter, list_areas, scan_area
from copima.privacy.records import NO_REPLY_ADDRESS
from copima.records import INSTANCE, Record, get_numeric_id
from copima.storage.reader import MirrorReader

ADDRESS_FIELDS = ("email", "publicEmail", "public_email")


@dataclass
class Person:
    """A user's identifiers as the mirror stores them. A commit author without an account has no id or username."""

    user_ids: set[str] = field(default_factory=set)
    usernames: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    addresses: set[str] = field(default_factory=set)

    @property
    def spellings(self) -> set[str]:
        return self.usernames | self.names | self.addresses

    def add_user(self, user: Record) -> None:
        self.user_ids.add(get_numeric_id(str(user.get("id"))))
        self.usernames.update(filter(None, [user.get("username")]))
        self.names.update(filter(None, [user.get("name")]))
        self.addresses.update(filter(None, map(user.get, ADDRESS_FIELDS)))


def create_prefilter(spellings: Iterable[str], user_ids: Iterable[str]) -> Prefilter:
    """Return a predicate that is false only for lines that contain none of `spellings` and `user_ids`."""
    words = {max(words, key=len) for words in map(list_words, spellings) if words}
    ids = "|".join(user_ids) or "-"
    id_patterns = [re.compile(rf"{prefix}(?:{ids})\b".encode()) for prefix in ("/User/", 'id":', 'Id":')]

    def may_match_lines(lines: bytes) -> bool:
        text = lines.decode(errors="replace").casefold()
        return any(word in text for word in words) or any(pattern.search(lines) for pattern in id_patterns)

    return may_match_lines


def find_person(mirror: MirrorReader, text: str, generator: PseudonymGenerator | None) -> Person:
    """Find the user by `text`: a username, global id or address. `generator` has a pseudonymized mirror's key."""
    spellings = {text := text.strip().removeprefix("@").casefold()}
    if generator:
        spellings.add(generator.hash_email(text) if "@" in text else generator.hash_username(text))

    def has_spelling(user: Record) -> bool:
        values = filter(None, map(user.get, ("id", "username", *ADDRESS_FIELDS)))
        return any(str(value).casefold() in spellings for value in values)

    person, root = Person(), mirror.state.areas[INSTANCE]
    users = list(scan_area(mirror, root, ["users"]))
    # A username can be reassigned to another account, so its current owner has precedence.
    user_ids = {user.record["id"] for user in users if not user.change and has_spelling(user.record)}
    user_ids = user_ids or {user.record["id"] for user in users if has_spelling(user.record)}
    if not user_ids and "@" not in text:
        objects = _scan_objects(mirror, create_prefilter(spellings, ()))
        user_ids = {get_numeric_id(str(each.get("id"))) for each in objects if is_user(each) and has_spelling(each)}
    if len(user_ids) > 1:
        raise UsageError(f"--user: {text} has named several accounts. Pass one of their ids, as gid://gitlab/User/N.")
    person.user_ids = set(map(get_numeric_id, user_ids))
    for user in (user.record for user in users if get_numeric_id(user.record["id"]) in person.user_ids):
        person.add_user(user)
    person.addresses |= spellings if "@" in text else set()
    if not _add_other_spellings(mirror, person) and not user_ids:
        hint = " For a real name in a pseudonymized mirror, pass its --pseudonym-key-file." * (
            bool(mirror.manifest.pseudonyms) and not generator
        )
        raise UsageError(f"--user: {text} is no username or address in the mirror. It may be purged already.{hint}")
    taken_usernames = {u.record.get("username") for u in users if not u.change and u.record["id"] not in user_ids}
    person.usernames -= taken_usernames
    person.names = {name for name in person.names if not RESERVED_WORDS.issuperset(list_words(name))}
    return person


def _add_other_spellings(mirror: MirrorReader, person: Person) -> bool:
    """Add former usernames, and the names and addresses in the commits of `person`. Return True if there is one.

    A commit matches by address, full name or username. The added spellings are not searched for recursively.
    """
    addresses = {address.casefold() for address in person.addresses}
    full_names = {name.casefold() for name in person.names if len(list_words(name)) > 1}
    full_names |= {username.casefold() for username in person.usernames}
    signatures: set[tuple[str, str]] = set()
    for each in _scan_objects(mirror, create_prefilter(person.spellings, person.user_ids)):
        if is_user(each) and get_numeric_id(str(each.get("id"))) in person.user_ids:
            person.add_user(each)
        for name_field, address_field in (pair for pair in SIGNATURE_FIELDS if each.get(pair[1])):
            name, address = str(each.get(name_field) or ""), str(each[address_field])
            user_id = match[1] if (match := NO_REPLY_ADDRESS.match(address)) else each.get(f"{address_field}_user_id")
            user_id = (each.get("author") or {}).get("id", user_id) if name_field == "authorName" else user_id
            is_own = address.casefold() in addresses or get_numeric_id(str(user_id)) in person.user_ids
            if is_own or name.casefold() in full_names:
                signatures.add((name, address))
    person.names.update(name for name, _ in signatures if name)
    person.addresses.update(address for _, address in signatures if "@" in address)
    return bool(signatures)


def _scan_objects(mirror: MirrorReader, prefilter: Callable[[bytes], bool]) -> Iterator[Record]:
    """Yield each matching record, and every object in it."""
    for area in list_areas(mirror):
        for version in scan_area(mirror, area, prefilter=prefilter):
            pending: list[Any] = [version.record]
            while pending:
                if isinstance(value := pending.pop(), dict):
                    yield value
                children = value.values() if isinstance(value, dict) else value
                pending += [each for each in children if isinstance(each, (dict, list))]
