"""Replaces the aliases of known users in text that has passed the first stage.

A distinctive alias is replaced everywhere. Any other may be a common word, so it is replaced only where a name is
likely: in a ref or a path, in generated text, beside an address, and in what that user has written.

The result does not depend on when a user becomes known. Each pass expands the pseudonyms of known aliases again, and
then takes the longest alias at each word. So if "ann" was replaced in "ann-lee/fix" before "ann-lee" was known, the
next pass corrects that. For the same reason, a word that is replaced with some users known must also be replaced with
more users known, and no rule may depend on the letter case of a word that is already replaced.
"""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from copima.privacy.aliases import WORD, AliasTable
from copima.privacy.pseudonyms import EMAIL_DOMAIN, KEY_SUFFIX, NAME_PSEUDONYM, PSEUDONYM, PseudonymGenerator
from copima.privacy.text import (
    NEXT_SEGMENT,
    REFERENCE_SUFFIX,
    SEGMENT,
    TOP_LEVEL_ROUTES,
    URL_PREFIX,
    WORD_START,
    fill_instance_urls,
)

ADJACENT_PSEUDONYMS = re.compile(rf"{NAME_PSEUDONYM}[^\w@]{{0,3}}_?{NAME_PSEUDONYM}")
QUOTED_REF = r"""['"`][^\s'"`]{1,255}['"`]"""
PATH_DELIMITERS = r"""\s<>()\[\]"'`,"""
NAME_CONTEXT = re.compile(
    rf"(?<![^{PATH_DELIMITERS}])[^{PATH_DELIMITERS}/\\]*+[/\\][^{PATH_DELIMITERS}]*"
    r"|\bmerged? (?:remote-tracking |remote )?(?:branch|tag|pull request|in\b)[^\n<]*"
    r"|\bgit (?:checkout|switch|branch|merge|rebase|push|pull|fetch|config)\b[^\n`]*"
    rf"|\b(?:branch(?:es)?|tags?):? (?:from )?{QUOTED_REF}(?: (?:to|into|and) {QUOTED_REF})?"
    # An importer or a mail client attributes text with these.
    r"|\b(?:created|reported|posted|written|authored) by\W{1,4}[\w.-]+|(?<![\w.-])[\w.-]{1,255}+ wrote:",
    re.IGNORECASE,
)
# The first stage has replaced the namespace in a path on the instance. The rest is the name of a directory in the
# mirror, so replacing it here would reveal which name a pseudonym replaces.
KEPT_TEXT_PATTERN = (
    rf"(?:{URL_PREFIX})(?:(?!(?:{'|'.join(sorted(TOP_LEVEL_ROUTES - {'groups'}))})/){SEGMENT}{NEXT_SEGMENT}{{0,40}})?"
    rf"|{WORD_START}{SEGMENT}{NEXT_SEGMENT}{{1,40}}(?:{REFERENCE_SUFFIX})"
    rf"|(?<![a-z0-9@])@{SEGMENT}{NEXT_SEGMENT}{{1,40}}"
    r"|/-/[\w-]{1,60}|</\w{1,20}>|\b(?:april|may|june|august) \d{1,2}, \d{4}"
)
# Besides an email address: a mention or a link to a profile, if a name can be adjacent to it.
USER_PSEUDONYM = "(user-[0-9a-f]{16})"
PROFILE_PATTERN = (
    rf"\(@{USER_PSEUDONYM}\)|(?<!\w)@{USER_PSEUDONYM} \("
    rf"|\]\((?:https?://(?:HOSTS)(?::\d{{1,5}})?)?(?:ROOTS)/{USER_PSEUDONYM}\)"
)
# The number of other words that can occur between a name and its address, as in `Ann B. at ADDRESS`.
MAX_WORDS_BEFORE_ADDRESS, MAX_WORDS_AFTER_ADDRESS = 2, 1


class TextType(Enum):
    PROSE = auto()
    # GitLab has generated the text, so any word that is not reserved may be a name.
    GENERATED = auto()
    REF = auto()


@dataclass
class _ExpandedText:
    """A text in which each pseudonym of a known alias is replaced with that alias. Any other pseudonym is one word."""

    text: str = ""
    # For each word: its offsets in `text`, and its case-folded form.
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    # By the index of its first word: each pseudonym, and the index after its last word.
    pseudonyms: dict[int, tuple[str, int]] = field(default_factory=dict)
    # The first and the end index of each address's words.
    addresses: list[tuple[int, int]] = field(default_factory=list)

    def get_span(self, first_index: int, end_index: int) -> str:
        return self.text[self.starts[first_index] : self.ends[end_index - 1]]


class NameReplacer:
    def __init__(self, generator: PseudonymGenerator, aliases: AliasTable, base_urls: Iterable[str]) -> None:
        self._generator, self._aliases, base_urls = generator, aliases, list(base_urls)
        self._kept_text = re.compile(fill_instance_urls(KEPT_TEXT_PATTERN, base_urls), re.IGNORECASE)
        self._profile = re.compile(fill_instance_urls(PROFILE_PATTERN, base_urls))

    def replace_names(
        self, text: str, text_type: TextType = TextType.PROSE, related_text: str = "", author: str = ""
    ) -> str:
        """Replace the known users' aliases in `text`.

        `related_text` has the record's refs and names, and `author` is its author's username, all pseudonymized. A word
        that one of those pseudonyms replaces would identify it, so it is replaced in prose too.
        """
        if not self._may_contain_alias(text):
            return text
        expanded, aliases = self._expand_text(text), self._aliases
        matches = self._find_aliases(expanded)
        related_words = {*aliases.list_words(f"{related_text} {author}"), *aliases.get_name_parts(author)}
        if not (matches or expanded.addresses) and related_words.isdisjoint(expanded.words):
            return text
        end_indexes = self._select_names(expanded, matches, text_type, related_words)
        result, replaced_text = self._replace_spans(expanded, end_indexes)
        if text_type is TextType.REF and replaced_text != replaced_text.casefold() and not KEY_SUFFIX.search(text):
            return result + self._generator.create_key_suffix(expanded.text)
        return result

    def _may_contain_alias(self, text: str) -> bool:
        if "user-" in text or "Person " in text:
            if ADJACENT_PSEUDONYMS.search(text):
                return True
            text = PSEUDONYM.sub(" ", text)
        return self._aliases.has_any_word(text)

    def _expand_text(self, text: str) -> _ExpandedText:
        expanded, pieces, length, position = _ExpandedText(), [], 0, 0
        # By the offset of the pseudonym in a mention or a link: the number of the link's words before it.
        url_word_counts = {
            (start := match.start(match.lastindex or 0)): len(WORD.findall(text, match.start(), start))
            for match in self._profile.finditer(text)
        }

        def add_piece(piece: str, spans: Iterable[tuple[int, int]]) -> None:
            nonlocal length
            for start, end in spans:
                expanded.starts.append(length + start)
                expanded.ends.append(length + end)
                expanded.words.append(piece[start:end].casefold())
            pieces.append(piece)
            length += len(piece)

        def add_words(piece: str) -> None:
            add_piece(piece, map(re.Match.span, WORD.finditer(piece)))

        for match in PSEUDONYM.finditer(text):
            add_words(text[position : match.start()])
            pseudonym, first_index, position = match[0], len(expanded.words), match.end()
            if spelling := self._aliases.find_spelling(pseudonym):
                add_words(spelling)
            else:
                add_piece(pseudonym, [(0, len(pseudonym))])
            expanded.pseudonyms[first_index] = pseudonym, len(expanded.words)
            if pseudonym.endswith(EMAIL_DOMAIN) or match.start() in url_word_counts:
                expanded.addresses.append((first_index - url_word_counts.get(match.start(), 0), len(expanded.words)))
        add_words(text[position:])
        expanded.text = "".join(pieces)
        return expanded

    def _find_aliases(self, expanded: _ExpandedText) -> list[tuple[int, int, bool]]:
        """Return the first and the end word index of every alias in the text, and whether it is distinctive."""
        matches, word_count = [], len(expanded.words)
        max_word_counts, is_distinctive_by_alias = self._aliases.max_word_counts, self._aliases.is_distinctive_by_alias
        for index, word in enumerate(expanded.words):
            if max_word_count := max_word_counts.get(word):
                for end_index in range(index + 1, min(index + max_word_count, word_count) + 1):
                    is_distinctive = is_distinctive_by_alias.get(expanded.get_span(index, end_index).casefold())
                    if is_distinctive is not None:
                        matches.append((index, end_index, is_distinctive))
        return matches

    def _select_names(
        self,
        expanded: _ExpandedText,
        matches: list[tuple[int, int, bool]],
        text_type: TextType,
        related_words: Set[str],
    ) -> dict[int, int]:
        """Return, for each word to replace, the end index of the longest span to replace that starts with it."""
        starts, ends = expanded.starts, expanded.ends
        beside_address = self._find_words_beside_addresses(expanded, matches) if expanded.addresses else set()
        related = (index for index, word in enumerate(expanded.words) if word in related_words)
        spans = [
            (each, each + 1) for each in (*beside_address, *(i for i in related if self._is_name_part(expanded, i)))
        ]
        context = _create_mask(NAME_CONTEXT, expanded.text) if text_type is TextType.PROSE else None
        for index, end_index, is_distinctive in matches:
            is_name_likely = context is None or context[starts[index]] or index in beside_address
            if is_distinctive or is_name_likely or related_words >= set(expanded.words[index:end_index]):
                spans.append((index, end_index))
        if spans and text_type is not TextType.REF:
            kept = _create_mask(self._kept_text, expanded.text)
            spans = [(index, end) for index, end in spans if kept.find(1, starts[index], ends[end - 1]) < 0]
        spans += [(index, end_index) for index, (_, end_index) in expanded.pseudonyms.items()]
        # Where two aliases overlap, the words of the second that the first does not cover are replaced individually.
        return {each: each + 1 for index, end_index in spans for each in range(index, end_index)} | dict(sorted(spans))

    def _find_words_beside_addresses(self, expanded: _ExpandedText, matches: list[tuple[int, int, bool]]) -> set[int]:
        """Return the indexes of the aliases' words, and of the capitalized first and last names, beside an address."""
        name_indexes = {each for index, end_index, _ in matches for each in range(index, end_index)}
        name_indexes.update(each for index, (_, end) in expanded.pseudonyms.items() for each in range(index, end))
        address_indexes, result = {each for span in expanded.addresses for each in range(*span)}, set()
        for first_index, end_index in expanded.addresses:
            for indexes, remaining_count in (
                (range(first_index - 1, -1, -1), MAX_WORDS_BEFORE_ADDRESS),
                (range(end_index, len(expanded.words)), MAX_WORDS_AFTER_ADDRESS),
            ):
                for index in indexes:
                    if index in address_indexes or remaining_count < 0:
                        break
                    if index in name_indexes or self._is_name_part(expanded, index):
                        result.add(index)
                    else:
                        remaining_count -= 1
        return result

    def _is_name_part(self, expanded: _ExpandedText, index: int) -> bool:
        return expanded.words[index] in self._aliases.name_parts and not expanded.text[expanded.starts[index]].islower()

    def _replace_spans(self, expanded: _ExpandedText, end_indexes: dict[int, int]) -> tuple[str, str]:
        """Return the text with pseudonyms, and the concatenated spellings that the new pseudonyms replace."""
        pieces, spellings, position, next_index = [], [], 0, 0
        for index, end_index in sorted(end_indexes.items()):
            if index < next_index:
                continue
            pseudonym, stored_end_index = expanded.pseudonyms.get(index, ("", 0))
            if stored_end_index != end_index:
                spellings.append(spelling := expanded.get_span(index, end_index))
                pseudonym = self._aliases.create_pseudonym(spelling)
            pieces += [expanded.text[position : expanded.starts[index]], pseudonym]
            position, next_index = expanded.ends[end_index - 1], end_index
        return "".join([*pieces, expanded.text[position:]]), "".join(spellings)


def _create_mask(pattern: re.Pattern[str], text: str) -> bytearray:
    """Return one byte for each character of `text`, which is 1 inside a match."""
    mask = bytearray(len(text))
    for match in pattern.finditer(text):
        mask[match.start() : match.end()] = b"\1" * len(match[0])
    return mask
