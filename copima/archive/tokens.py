"""Normalizes text for the search index, and converts the user's words to an FTS5 query and to snippets."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

# Scripts without spaces between words: Thai, Lao, Myanmar, Khmer, kana, Han and, for its suffixes, Hangul.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U000323af"
)
UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
# The accents of Latin, Greek and Cyrillic, Hebrew and Arabic vowel points, and variation selectors.
ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c2\u05c7\u064b-\u065f\ufe00-\ufe0f]")
# Letters that Unicode does not decompose. search.js has the same list.
PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
TOKENIZER = "unicode61 remove_diacritics 0 categories 'L* N* M*'"
TERM = re.compile(r'["“„]([^"“”]+)["”“](\*?)|(\S+)')
SNIPPET_LENGTH, SNIPPET_LEAD_LENGTH = 200, 60


class Term(NamedTuple):
    """A folded word or quoted phrase."""

    text: str
    is_prefix: bool


def fold_text(text: str) -> str:
    """Remove the differences of letter case, accents and character width."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", ACCENT.sub("", decomposed)).translate(PLAIN_LETTERS)


def tokenize_text(text: str) -> str:
    """Return the text to index. Each unspaced run becomes its bigrams and its last character: "ab bc c"."""
    return text if text.isascii() else UNSPACED_RUN.sub(_split_into_bigrams, fold_text(text))


def _split_into_bigrams(match: re.Match[str]) -> str:
    return f" {' '.join(match[0][index : index + 2] for index in range(len(match[0])))} "


def parse_terms(query: str) -> list[Term]:
    terms = []
    for phrase, star, word in TERM.findall(query):
        text = fold_text(phrase or word)
        if any(character.isalnum() for character in text):
            terms.append(Term(re.sub(r"[\x00-\x2f\x3a-\x40]+", " ", text).strip(), (star or word).endswith("*")))
    return terms


def build_match_expression(terms: list[Term]) -> str:
    """Return the FTS5 query for `terms`. Each term is quoted, so none of its characters is FTS5 syntax."""
    phrases = []
    for text, is_prefix in terms:
        # The text can continue after a final unspaced character, which is then the start of a bigram.
        is_prefix |= bool(UNSPACED_RUN.match(text[-1]))
        tokens = tokenize_text(text).strip()
        if UNSPACED_RUN.fullmatch(text[-2:]) and len(text) > 1:
            tokens, is_prefix = tokens[:-2], False
        phrases.append(f'"{tokens}"' + "*" * is_prefix)
    return " AND ".join(phrases)


def create_snippet(text: str, terms: list[Term]) -> list[str]:
    """Return the text around the first match, split so that the parts with odd indexes are the matches."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    folded_text, offsets = text.lower(), list(range(len(text) + 1))
    if not text.isascii():
        characters = list(map(_fold_character, text))
        folded_text = "".join(characters)
        offsets = [index for index, folded in enumerate(characters) for _ in folded] + [len(text)]
    matches = re.finditer("|".join(map(_build_term_pattern, terms)), folded_text)
    spans = [(offsets[match.start()], offsets[match.end() - 1] + 1) for match in matches]
    start = max(0, min(spans[0][0] - SNIPPET_LEAD_LENGTH, len(text) - SNIPPET_LENGTH)) if spans else 0
    end = start + SNIPPET_LENGTH
    bounds = [start, *(min(offset, end) for span in spans if span[0] < end for offset in span), end]
    parts = [text[first:last] for first, last in pairwise(bounds)]
    parts[0] = "…" * bool(start) + parts[0]
    parts[-1] += "…" * (end < len(text))
    return parts if text else []


_fold_character = lru_cache(10_000)(fold_text)


def _build_term_pattern(term: Term) -> str:
    letter = rf"[^\W_{UNSPACED}]"
    pattern = r"[\W_]*".join(map(re.escape, re.findall(r"[^\W_]+", term.text)))
    start = "" if UNSPACED_RUN.match(term.text) else f"(?<!{letter})"
    end = "" if UNSPACED_RUN.match(term.text[-1]) else f"{letter}*" if term.is_prefix else f"(?!{letter})"
    return f"{start}{pattern}{end}"
