"""Finds and erases phrases of which only the digests are known."""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache

from copima.privacy.aliases import RESERVED_WORDS, WORD
from copima.privacy.purge.log import Phrase, PhraseKind, compute_digest

PLACEHOLDER = "[purged]"
# The digest only has to reject most words quickly, and is too short to confirm a guessed word.
FIRST_WORD_DIGEST_LENGTH = 3
NAME_CONTINUES = re.compile(r"[._-]\w")


class Context(Enum):
    PROSE = auto()
    REF = auto()
    # The whole value can be a username.
    NAME = auto()
    # A field of another user.
    SECRETS_ONLY = auto()


def _find_words(text: str) -> list[re.Match[str]]:
    """Return the words in `text`. A URL escape, such as %40, is a separator."""
    return [match for match in WORD.finditer(text) if match[0][0] != "%"]


def list_words(text: str) -> list[str]:
    return [match[0].casefold() for match in _find_words(text)]


@lru_cache(200_000)
def _compute_first_word_digest(word: str) -> str:
    return compute_digest(word.casefold())[:FIRST_WORD_DIGEST_LENGTH]


def create_phrase(kind: PhraseKind, text: str) -> Phrase | None:
    """Return None if `text` has no word, or is the placeholder."""
    words = list_words(text)
    if words in ([], list_words(PLACEHOLDER)):
        return None
    return Phrase(kind, _compute_first_word_digest(words[0]), len(words), compute_digest(*words))


class PhraseEraser:
    def __init__(self, phrases: Iterable[Phrase], hosts: Iterable[str]) -> None:
        """`hosts` are the instance's URLs without their scheme. A username after one is a link to that user."""
        self._phrases: dict[str, list[Phrase]] = defaultdict(list)
        for phrase in sorted(phrases, key=lambda each: (-each.word_count, each)):
            self._phrases[phrase.first_word_digest].append(phrase)
        self._link_prefixes = ("](/", *(f"{host}/{route}" for host in hosts for route in ("", "users/")))

    def erase_phrases(self, text: str, context: Context) -> str:
        if not self._phrases or self._phrases.keys().isdisjoint(map(_compute_first_word_digest, WORD.findall(text))):
            return text
        words, pieces, position = _find_words(text), [], 0
        for index, word in enumerate(words):
            for phrase in self._phrases.get(_compute_first_word_digest(word[0]), ()):
                span = words[index : index + phrase.word_count]
                start, end = word.start(), span[-1].end()
                if (
                    start >= position
                    and compute_digest(*(each[0].casefold() for each in span)) == phrase.digest
                    and self._is_match(phrase, text, start, end, context)
                ):
                    pieces += [text[position:start], PLACEHOLDER]
                    position = end
        return "".join([*pieces, text[position:]])

    def _is_match(self, phrase: Phrase, text: str, start: int, end: int, context: Context) -> bool:
        if phrase.kind == "secret" or context is Context.SECRETS_ONLY:
            return phrase.kind == "secret"
        span, before, after = text[start:end], text[max(0, start - 300) : start], text[end : end + 2]
        is_mention = bool(re.search(r"(?<!\w)@\Z", before[-2:]))
        if is_mention or before.endswith(self._link_prefixes):
            return not NAME_CONTINUES.match(after)  # @ann.lee is not @ann
        if "@" in span:
            return not re.search(r"\w[.+_-]\Z", before[-2:])  # jo.ann@example.org is not ann@example.org
        if phrase.kind == "word":
            return True
        if phrase.kind == "name":  # a single word, such as "root", can be anyone's name
            return phrase.word_count > 1 or after == " <"
        if any(map(str.isspace, span)) or span.casefold() in RESERVED_WORDS:
            return False
        if phrase.word_count > 1 or any(map(str.isdigit, span)):
            return True
        # This username can be a common word, and a branch that has only that name, such as dev, can be everyone's.
        if context is (Context.NAME if span == text else Context.REF):
            return True
        is_no_reply_address = after.startswith("@") and bool(re.search(r"\d-\Z", before[-2:]))
        return is_no_reply_address or (after.startswith("/") and not re.search(r"[\w./-]\Z", before[-1:]))
