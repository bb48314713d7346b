"""Edits YAML text with ruamel.yaml, and preserves its comments, indentation and the spelling of its scalars."""

import io
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.resolver import VersionedResolver

COMMENT = re.compile(r"(?<!\S)#.*")
MAX_LINE_WIDTH = 2**20


class StringResolver(VersionedResolver):
    """Resolves every non-empty plain scalar to a string, so that `007`, `True` and dates are written back unchanged."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, value, (False, True) if value and isinstance(implicit, tuple) else implicit)


def edit_yaml(text: str, edit_document: Callable[[CommentedMap], None]) -> str:
    """Return `text` after `edit_document` has modified its root mapping in place. Lines must end in LF.

    ruamel.yaml stores full-line comments on the preceding value. It deletes them with that value, writes a new key
    below them, and drops those before `---`. They are therefore removed before the round trip and merged back after it.
    """
    content_lines: list[str] = []
    inline_comments: list[str] = []
    comment_blocks: list[list[str]] = [[]]  # comment_blocks[index] precedes content_lines[index]
    for line, masked_line in zip(text.split("\n")[:-1], _mask_scalars(text).split("\n"), strict=False):
        if COMMENT.sub("", masked_line).strip() in ("", "---", "..."):
            comment_blocks[-1].append(line)
        else:
            content_lines.append(line)
            inline_comments.append("".join(COMMENT.findall(masked_line)))
            comment_blocks.append([])
    new_lines = _round_trip("".join(f"{line}\n" for line in content_lines), edit_document).split("\n")[:-1]
    return "".join(f"{line}\n" for line in _merge_comments(content_lines, new_lines, comment_blocks, inline_comments))


def _mask_scalars(text: str) -> str:
    """Replace each line of each scalar with "x", so that a "#" or a blank line inside a scalar is not a comment."""
    parts, offset = [], 0
    for token in yaml.scan(text, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
            start, end = token.start_mark.index, token.end_mark.index
            parts += [text[offset:start], re.sub(r"[^\n]+|(?=\n)", "x", text[start:end])]
            offset = end
    return "".join(parts) + text[offset:]


def _round_trip(text: str, edit_document: Callable[[CommentedMap], None]) -> str:
    editor = YAML()
    editor.Resolver, editor.preserve_quotes, editor.width = StringResolver, True, MAX_LINE_WIDTH
    key_indent = re.search(r"^ +(?=[^\s-])", text, re.MULTILINE)
    item_indent = re.search(r"^( *)\S.*\n\1( *)- ", text, re.MULTILINE)
    dash_offset = len(item_indent[2]) if item_indent else 2
    editor.indent(mapping=len(key_indent[0]) if key_indent else 2, sequence=dash_offset + 2, offset=dash_offset)
    document = editor.load(text)
    if not isinstance(document, CommentedMap):
        document = CommentedMap()
    edit_document(document)
    output = io.StringIO()
    if document:
        editor.dump(document, output)
    return output.getvalue()


def _merge_comments(
    old_lines: list[str], new_lines: list[str], comment_blocks: list[list[str]], inline_comments: list[str]
) -> list[str]:
    """Insert `comment_blocks` into `new_lines`. An inline comment of a removed line becomes a full-line comment."""
    old_keys, new_keys = ([line.partition(":")[0].strip() for line in lines] for lines in (old_lines, new_lines))
    merged_lines: list[str] = []
    for _, old_start, old_end, new_start, new_end in SequenceMatcher(None, old_keys, new_keys, False).get_opcodes():
        for index, new_line in zip_longest(range(old_start, old_end), new_lines[new_start:new_end]):
            if index is None:
                if old_end == len(old_lines) and not new_line.startswith(" ") and "..." not in comment_blocks[-1]:
                    # A new section goes below the final comments, which belong to the preceding section.
                    merged_lines += comment_blocks[-1]
                    merged_lines += [""] if merged_lines and merged_lines[-1].strip() else []
                    comment_blocks[-1] = []
                merged_lines.append(new_line)
                continue
            merged_lines += comment_blocks[index]
            if inline_comments[index] and not (new_line or "").rstrip().endswith(inline_comments[index].rstrip()):
                merged_lines.append(old_lines[index].removesuffix(old_lines[index].lstrip()) + inline_comments[index])
            merged_lines += [] if new_line is None else [new_line]
    return merged_lines + comment_blocks[-1]
