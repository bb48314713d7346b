"""The interface through which a crawl, or a command without one, pseudonymizes records.

To pseudonymize a plain mirror offline, call `set_namespaces` with the `get_namespace` of its areas, `add_identities`
with the `find_identities` of its records, and then `pseudonymize_record` for each record. The result depends only on
the key and on those two sets.
"""

import hmac
import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES
from copima.privacy.aliases import AliasTable
from copima.privacy.fields import USER_ID_PREFIX, has_ref_key
from copima.privacy.identities import Identity
from copima.privacy.known_names import KnownNameReplacer
from copima.privacy.name_replacer import ADJACENT_PSEUDONYMS, NameReplacer, TextType
from copima.privacy.pseudonyms import NAME_PSEUDONYM, PseudonymGenerator
from copima.privacy.records import RecordPseudonymizer, get_namespace
from copima.records import Gap, Record

__all__ = ["NullPseudonymizer", "Pseudonymizer", "create_prefilter", "get_namespace"]
# With more words than this, searching for each one takes longer than parsing the records.
MAX_PREFILTER_WORD_COUNT = 100


class NullPseudonymizer:
    """Returns every value unchanged."""

    fingerprint: str | None = None

    def set_namespaces(self, is_group_by_path: Mapping[str, bool], base_urls: Iterable[str]) -> None:
        """Set the known top-level namespaces, and the external URLs of the instance."""

    def load_namespaces(self, sealed_namespaces: Iterable[str]) -> None:
        """Set the namespaces from `StateHeader.sealed_namespaces`."""
        namespaces = [orjson.loads(self.unseal(sealed_namespace)) for sealed_namespace in sealed_namespaces]
        base_urls = {base_url for _, _, base_url in namespaces if base_url}
        self.set_namespaces({path: is_a_group for path, is_a_group, _ in namespaces}, base_urls)

    def pseudonymize_record(self, resource: str, record: Record) -> Record:
        return record

    def pseudonymize_gap(self, gap: Gap) -> Gap:
        return gap

    def get_output_path(self, area: Record) -> str:
        return str(area["fullPath"])

    def pseudonymize_user_id(self, key: str) -> str:
        return key

    def pseudonymize_path(self, path: str) -> str:
        return path

    def pseudonymize_account(self, user_id: int, username: str) -> tuple[int, str]:
        return user_id, username

    def get_real_user_id(self, stored_id: int) -> int:
        return stored_id

    def seal(self, text: str) -> str:
        return text

    def unseal(self, text: str) -> str:
        return text


class Pseudonymizer(NullPseudonymizer):
    def __init__(self, key: bytes, host: str) -> None:
        self._generator, self._host = PseudonymGenerator(key), host
        self._cipher = AESSIV(hmac.digest(key, b"seal", "sha512"))
        self._aliases = AliasTable(self._generator)
        self.fingerprint = self._generator.fingerprint
        self.set_namespaces({}, ())

    def set_namespaces(self, is_group_by_path: Mapping[str, bool], base_urls: Iterable[str]) -> None:
        base_urls = {self._host, *base_urls}
        self._first_stage = RecordPseudonymizer(self._generator, self._host, base_urls, is_group_by_path)
        self._names = NameReplacer(self._generator, self._aliases, base_urls)
        self._second_stage = KnownNameReplacer(self._generator, self._names)
        self.namespace_owners = {Identity(path) for path, group in is_group_by_path.items() if not group}
        self.add_identities(self.namespace_owners)

    def add_identities(self, identities: Iterable[Identity]) -> set[str]:
        """Register `identities` as known users. Return the words for `create_prefilter`."""
        return self._aliases.add_identities(identities)

    def pseudonymize_record(self, resource: str, record: Record) -> Record:
        return self.replace_known_names(resource, self._first_stage.pseudonymize_record(resource, record))

    def pseudonymize_gap(self, gap: Gap) -> Gap:
        key, text = gap.key, self._first_stage.text
        if key and key.startswith("gid://"):
            key = self.pseudonymize_user_id(key)
        elif key and has_ref_key(gap.resource):
            key = self.replace_known_names_in_key(gap.resource, self._first_stage.pseudonymize_ref(key))
        elif key:
            is_area_path = gap.resource in AREA_RESOURCES and gap.reason != "unsupported"
            key = text.pseudonymize_path(key) if is_area_path else text.pseudonymize_text(key)
        return replace(gap, key=key, detail=self.replace_known_names_in_text(text.pseudonymize_text(gap.detail)))

    def replace_known_names(self, resource: str, record: Record) -> Record:
        """Replace the names of all currently known users in the pseudonymized `record`."""
        return self._second_stage.replace_in_record(resource, record)

    def replace_known_names_in_key(self, resource: str, key: str) -> str:
        return self._names.replace_names(key, TextType.REF) if has_ref_key(resource) else key

    def replace_known_names_in_text(self, text: str) -> str:
        return self._names.replace_names(text)

    def get_output_path(self, area: Record) -> str:
        return self._first_stage.pseudonymize_area_path(area)

    def pseudonymize_user_id(self, key: str) -> str:
        return str(self._first_stage.pseudonymize_identity("id", key)) if key.startswith(USER_ID_PREFIX) else key

    def pseudonymize_path(self, path: str) -> str:
        return self._first_stage.text.pseudonymize_path(path)

    def pseudonymize_account(self, user_id: int, username: str) -> tuple[int, str]:
        return self._generator.permute_id(user_id), self._generator.hash_username(username)

    def get_real_user_id(self, stored_id: int) -> int:
        return self._generator.permute_id(stored_id, is_inverse=True)

    def seal(self, text: str) -> str:
        """Encrypt deterministically, so that equal texts have equal results."""
        return self._cipher.encrypt(text.encode(), None).hex()

    def unseal(self, text: str) -> str:
        try:
            return self._cipher.decrypt(bytes.fromhex(text), None).decode()
        except InvalidTag, ValueError:
            raise UsageError("The mirror's saved scope cannot be decrypted. Pass --group or --project again.") from None


def create_prefilter(new_words: Set[str]) -> Callable[[bytes], bool] | None:
    """Return a predicate that is false only for stored lines that the aliases with `new_words` cannot change."""

    def may_change(lines: bytes) -> bool:
        if ADJACENT_PSEUDONYMS.search(text := lines.decode(errors="replace")):
            return True
        folded_text = re.sub(NAME_PSEUDONYM, " ", text).casefold()
        return any(word in folded_text for word in new_words)

    return may_change if len(new_words) <= MAX_PREFILTER_WORD_COUNT else None
