"""The commands that read commits, patches and trees, and the parsers of their output."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO, NamedTuple

from copima.git.program import GitError

READ_SIZE = 2**18
_EACH_COMMIT = (
    *("log", "--stdin", "--no-walk=unsorted", "--root", "--diff-merges=first-parent", "-l1000"),
    # With a work tree, Git would apply the `ignore` settings in .gitmodules, which a bare repository does not.
    *("--ignore-submodules=none", "--no-ext-diff", "--no-textconv", "--encoding=none"),
)
_COMMIT_FORMAT = "%x00".join(("%H", "%P", "%aN", "%aE", "%aI", "%cN", "%cE", "%cI", "%(trailers:unfold)", "%e", "%B"))
# Both read commit ids from standard input. Gitaly counts lines with Git's default rename threshold, and makes patches
# with 30 % (internal/gitaly/service/commit/stats.go, internal/gitaly/service/diff/commit_diff.go).
LOG_COMMAND = (*_EACH_COMMIT, "-z", "--raw", "--numstat", "--find-renames", f"--format={_COMMIT_FORMAT}")
PATCH_COMMAND = (*_EACH_COMMIT, "--raw", "--patch", "--find-renames=30%", "--format=commit %H")
TREE_COMMAND = ("ls-tree", "-r", "-t", "-l", "-z", "--full-tree")


class CommitFields(NamedTuple):
    id: bytes
    parent_ids: bytes
    author_name: bytes
    author_email: bytes
    author_date: bytes
    committer_name: bytes
    committer_email: bytes
    committer_date: bytes
    trailers: bytes
    # The `encoding` header. Git has converted the other fields from it, in spite of --encoding=none.
    encoding: bytes
    message: bytes


class FileChange(NamedTuple):
    # Git's letter: A, D, M, R or T.
    status: str
    path: bytes
    old_path: bytes | None
    # None for a binary file.
    additions: int | None
    deletions: int | None


class LogEntry(NamedTuple):
    commit: CommitFields
    changes: list[FileChange]


@dataclass
class FilePatch:
    status: str
    old_mode: int
    new_mode: int
    old_path: bytes
    new_path: bytes
    # The hunks, or the line that reports that binary files differ.
    lines: list[bytes] = field(default_factory=list)


class TreeEntry(NamedTuple):
    mode: str
    type: str
    id: str
    # None unless the entry is a blob.
    size: int | None
    path: bytes


def _split_at_nul(output: IO[bytes]) -> Iterator[bytes]:
    def iterate_blocks() -> Iterator[list[bytes]]:
        pending: list[bytes] = []
        while block := output.read(READ_SIZE):
            *tokens, remainder = block.split(b"\0")
            if tokens:
                tokens[0], pending = b"".join([*pending, tokens[0]]), []
            pending.append(remainder)
            yield tokens

    return chain.from_iterable(iterate_blocks())


def parse_log(output: IO[bytes]) -> Iterator[LogEntry]:
    """Parse the output of LOG_COMMAND. Each commit's fields precede a raw line, and then a count, for each file."""
    tokens, entry = _split_at_nul(output), None
    raw_lines: list[tuple[str, bytes, bytes | None]] = []
    for token in tokens:
        if token.startswith((b":", b"\n:")):
            status = chr(token.rpartition(b" ")[2][0])
            old_path = next(tokens) if status == "R" else None
            raw_lines.append((status, next(tokens), old_path))
        elif entry and len(entry.changes) < len(raw_lines):
            additions, deletions, path = token.split(b"\t", 2)
            if not path:  # a rename's two paths follow
                next(tokens), next(tokens)
            counts = (None, None) if additions == b"-" else (int(additions), int(deletions))
            entry.changes.append(FileChange(*raw_lines[len(entry.changes)], *counts))
        else:
            if entry:
                yield entry
            entry, raw_lines = LogEntry(CommitFields(token, *islice(tokens, len(CommitFields._fields) - 1)), []), []
    if entry:
        yield entry


def _unquote_path(text: bytes) -> bytes:
    return codecs.decode(text[1:-1], "unicode_escape").encode("latin-1") if text.startswith(b'"') else text


def _parse_raw_line(line: bytes) -> Iterator[FilePatch]:
    """Parse a raw diff `line`. Git prints a type change, such as file to symlink, as a deletion and an addition."""
    description, *paths = line.removesuffix(b"\n").split(b"\t")
    old_mode, new_mode, _, _, status = description[1:].decode().split()
    old_path, new_path = _unquote_path(paths[0]), _unquote_path(paths[-1])
    if status == "T":
        yield FilePatch("D", int(old_mode, 8), 0, old_path, new_path)
        yield FilePatch("A", 0, int(new_mode, 8), old_path, new_path)
    else:
        yield FilePatch(status[0], int(old_mode, 8), int(new_mode, 8), old_path, new_path)


def parse_patches(output: IO[bytes], max_bytes: int) -> Iterator[tuple[str, list[FilePatch] | None]]:
    """Parse the output of PATCH_COMMAND. Yield each commit's id with its patches, or None if they exceed `max_bytes`.

    Every line of a hunk has a prefix, so no file's content can be mistaken for a header.
    """
    commit_id, patches, section_count, byte_count = "", list[FilePatch](), 0, 0
    hunk_lines: list[bytes] | None = None
    for line in chain(output, [b"commit "]):
        if hunk_lines is not None and line[0] in b" +-@\\":
            if (byte_count := byte_count + len(line)) <= max_bytes:
                hunk_lines.append(line)
        elif line.startswith(b"commit "):
            if section_count != len(patches):
                raise GitError(f"the patch of {commit_id} has {section_count} sections for {len(patches)} files")
            if commit_id:
                yield commit_id, patches if byte_count <= max_bytes else None
            commit_id, patches, section_count, byte_count, hunk_lines = line[7:].decode().strip(), [], 0, 0, None
        elif line.startswith(b":"):
            patches += _parse_raw_line(line)
        elif line.startswith(b"diff --git "):
            section_count, hunk_lines = section_count + 1, None
        elif line.startswith((b"@@ ", b"Binary files ")) and section_count <= len(patches):
            (hunk_lines := patches[section_count - 1].lines).append(line)


def parse_tree(output: IO[bytes]) -> Iterator[TreeEntry]:
    """Parse the output of TREE_COMMAND from its start."""
    output.seek(0)
    for token in _split_at_nul(output):
        description, _, path = token.partition(b"\t")
        mode, object_type, object_id, size = description.decode().split()
        yield TreeEntry(mode, object_type, object_id, int(size) if size.isdecimal() else None, path)
