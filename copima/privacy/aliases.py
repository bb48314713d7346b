"""The spellings by which text can name a known user. Each is in lower case, and is called an alias."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from copima.privacy.identities import Identity
from copima.privacy.pseudonyms import PSEUDONYM, PseudonymGenerator

# Japanese, Chinese and Korean text has no space after a name, so each of their characters is a word.
CJK = r"\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3"
WORD = re.compile(rf"(?:[^\W_{CJK}][\u0300-\u036f]*)+|%[0-9a-fA-F]{{2}}|[{CJK}]")
MAX_ALIAS_WORD_COUNT = 12
MAX_CACHED_TOKEN_COUNT, MAX_CACHED_TOKEN_LENGTH = 100_000, 40
MIN_NAME_PART_LENGTH, MIN_DISTINCTIVE_LENGTH, MIN_JOINED_NAME_LENGTH = 3, 5, 8
# The text after the name in "Ann Lee (she/her)" or "Ann Lee | Support".
NAME_ANNOTATION = re.compile(r" *[(\[|].*| - .*")
# Git and GitLab write these words in refs, URLs and system notes. They identify nobody, even if they are a username.
RESERVED_WORDS_TEXT = """
    main master develop head heads origin upstream refs remote remotes tracking branch branches tag tags feature fix
    bugfix hotfix release releases revert cherry pick patch merge merged pull push request requests commit commits
    git gitlab github http https www com org net io mailto mail email name user users username uploads api
    a an the this that all and or as at by for from in into of on to with when is was it its not
    added removed changed marked unmarked mentioned assigned unassigned requested approved unapproved closed reopened
    created deleted restored moved cloned promoted enabled disabled canceled aborted resolved unresolved locked
    unlocked made set left started imported subtracted reset review changes comments issue epic task item incident
    child parent related duplicate blocking source target due start date time estimate spent weight title description
    label labels milestone iteration status draft ready confidential visible everyone automatic pipeline checks
    thread threads discussion line version diff file project group author bot
"""
RESERVED_WORDS = frozenset(RESERVED_WORDS_TEXT.split())


class AliasTable:
    """The known users' aliases. The table depends only on the set of identities, not on their insertion order."""

    def __init__(self, generator: PseudonymGenerator) -> None:
        self._generator = generator
        # True for a distinctive alias, such as "ann lee" or "alee42". Any other, such as "ann", may be a common word.
        self.is_distinctive_by_alias: dict[str, bool] = {}
        # By first word: the largest number of words in an alias.
        self.max_word_counts: dict[str, int] = {}
        # The words of all aliases, and the first and last names among them.
        self._words: set[str] = set()
        self.name_parts: set[str] = set()
        self._name_parts_by_username: dict[str, tuple[str, ...]] = {}
        # A cache of whitespace-delimited tokens that contain none of `_words`.
        self._unrelated_tokens: set[str] = set()
        self._spellings_by_digest: dict[str, str] = {}
        self._unhashed_spellings: list[tuple[str, str]] = []

    def add_identities(self, identities: Iterable[Identity]) -> set[str]:
        """Add the aliases of `identities`, and return the words in those aliases."""
        added_words: set[str] = set()
        for identity in identities:
            username, name = identity.username.casefold(), identity.name.casefold()
            added_words.update(self._add_alias(username, is_joined_name=False))
            if not name or "@" in name or "bot" in WORD.findall(name):
                continue
            for spelling, is_joined_name in _list_name_spellings(name):
                added_words.update(self._add_alias(spelling, is_joined_name))
            parts = {word for word in WORD.findall(_normalize_name(name)) if len(word) >= MIN_NAME_PART_LENGTH}
            parts -= RESERVED_WORDS
            self._unhashed_spellings += [("name", part) for part in parts - self.name_parts]
            self.name_parts |= parts
            added_words |= parts
            if username:
                self._name_parts_by_username[username] = (*parts, *self._name_parts_by_username.get(username, ()))
        self._unhashed_spellings += [("username", word) for word in added_words - self._words]
        self._words |= added_words
        self._unrelated_tokens.clear()
        return added_words

    def _add_alias(self, spelling: str, is_joined_name: bool) -> list[str]:
        """Return the words of `spelling`, or none if it is not usable as an alias."""
        matches = list(WORD.finditer(spelling))
        words = [match[0] for match in matches]
        if len(words) > MAX_ALIAS_WORD_COUNT or all(word in RESERVED_WORDS or word.isdigit() for word in words):
            return []
        alias = spelling[matches[0].start() : matches[-1].end()]
        if len(alias) < 2:
            return []
        if len(words) > 1:
            is_distinctive = len(alias) >= (MIN_DISTINCTIVE_LENGTH if alias.isascii() else MIN_NAME_PART_LENGTH)
            if alias not in self.is_distinctive_by_alias:
                self._unhashed_spellings.append(("name" if " " in alias else "username", alias))
        elif is_joined_name:
            is_distinctive = len(alias) >= MIN_JOINED_NAME_LENGTH
        else:
            is_distinctive = len(alias) >= MIN_DISTINCTIVE_LENGTH and any(map(str.isdigit, alias))
        self.is_distinctive_by_alias[alias] = is_distinctive or self.is_distinctive_by_alias.get(alias, False)
        self.max_word_counts[words[0]] = max(len(words), self.max_word_counts.get(words[0], 0))
        return words

    def has_any_word(self, text: str) -> bool:
        """Return True if `text` contains a word of an alias."""
        if not (tokens := set(text.split()) - self._unrelated_tokens):
            return False
        if not self._words.isdisjoint(WORD.findall(" ".join(tokens).casefold())):
            return True
        if len(self._unrelated_tokens) > MAX_CACHED_TOKEN_COUNT:
            self._unrelated_tokens.clear()
        self._unrelated_tokens.update(token for token in tokens if len(token) <= MAX_CACHED_TOKEN_LENGTH)
        return False

    def create_pseudonym(self, spelling: str) -> str:
        """Return a pseudonym that depends only on `spelling`, since it can be an alias of several users."""
        return self._generator.hash_name(spelling) if " " in spelling else self._generator.hash_username(spelling)

    def find_spelling(self, pseudonym: str) -> str | None:
        """Return the alias, or the word of an alias, that `pseudonym` replaces."""
        if self._unhashed_spellings:
            compute_digest = self._generator.compute_digest
            self._spellings_by_digest |= {compute_digest(kind, text): text for kind, text in self._unhashed_spellings}
            self._unhashed_spellings = []
        return self._spellings_by_digest.get(pseudonym[-16:])

    def list_words(self, text: str) -> list[str]:
        """Return the words that the pseudonyms in `text` replace."""
        spellings = filter(None, map(self.find_spelling, PSEUDONYM.findall(text)))
        return [word for spelling in spellings for word in WORD.findall(spelling)]

    def get_name_parts(self, username_pseudonym: str) -> tuple[str, ...]:
        return self._name_parts_by_username.get(self.find_spelling(username_pseudonym) or "", ())


def _normalize_name(name: str) -> str:
    """Return "ann lee" for "lee, ann (contractor)"."""
    last_name, _, first_name = NAME_ANNOTATION.sub("", name).partition(",")
    return " ".join(part for part in f"{first_name} {last_name}".split() if WORD.search(part))


def _list_name_spellings(name: str) -> Iterator[tuple[str, bool]]:
    """Yield each spelling, and whether it joins several words without a separator."""
    yield name, False
    normalized_name = _normalize_name(name)
    decomposed_name = unicodedata.normalize("NFKD", normalized_name)
    unaccented_name = unicodedata.normalize("NFC", re.sub(r"[\u0300-\u036f'’]", "", decomposed_name))
    for parts in (each.split() for each in {normalized_name, unaccented_name}):
        for form in [parts, [parts[0], parts[-1]]] if len(parts) > 2 else [parts]:
            for separator in (" ", "-", "_", ".", ""):
                yield (spelling := separator.join(form)), not separator and len(form) > 1
                if separator in ("-", "") and not spelling.isascii():  # a ref, as it appears in a URL
                    yield quote(spelling).lower(), False
            if len(form) == 2:
                yield from ((f"{form[1]}{separator}{form[0]}", False) for separator in (" ", ", "))
