"""A temporary repository, in which all Git commands run. copima writes its configuration, which runs no program."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

from copima.git.program import GitError, ScratchDirectory, run_git

CONFIG = """\
[core]
\trepositoryformatversion = {format_version}
\tbare = true
{extensions}"""
# As in Gitaly, a larger file counts as binary (internal/git/gitcmd/command_factory.go).
TEMPORARY_CONFIG = "[core]\n\tbigFileThreshold = 50m\n[pack]\n\twriteReverseIndex = false\n"
PACK_DIRECTORY = "objects/pack"
PACK_HEADER_SIZE, CHECKSUM_SIZES = 12, {"sha1": 20, "sha256": 32}
# Ref names and paths are bytes. With this error handler, decoding is lossless.
LOSSLESS = "surrogateescape"


class ObjectInfo(NamedTuple):
    id: str
    type: str
    size: int


def format_config(object_format: str) -> str:
    is_default = object_format == "sha1"
    extensions = "" if is_default else f"[extensions]\n\tobjectformat = {object_format}\n"
    return CONFIG.format(format_version=int(not is_default), extensions=extensions)


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors=LOSSLESS)


def format_packed_refs(refs: Mapping[str, str]) -> bytes:
    return encode_lines(f"{object_id} {name}" for name, object_id in sorted(refs.items()))


@cache
def _create_git_directory(parent: Path, object_format: str) -> Path:
    """Create a Git directory in `parent`. Repositories are mostly small, so they share all of it but their objects."""
    (directory := parent / object_format).joinpath("refs").mkdir(parents=True)
    (directory / "HEAD").write_bytes(b"ref: refs/heads/unborn\n")
    (directory / "config").write_bytes((format_config(object_format) + TEMPORARY_CONFIG).encode())
    return directory


class TemporaryRepository:
    """A temporary Git repository. Its methods block, and can run in several threads concurrently."""

    def __init__(self, scratch: ScratchDirectory, name: str, object_format: str) -> None:
        self._scratch, self.directory, self.object_format = scratch, scratch.path / name, object_format
        self._git_directory = _create_git_directory(scratch.path, object_format)
        self._work_tree = self._git_directory / "refs"  # an empty directory
        self._config_variables: dict[str, str] = {}
        for directory in ("", "objects", PACK_DIRECTORY):
            (self.directory / directory).mkdir()

    def delete_directory(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def run_command(self, *arguments: str, stdin: Iterable[str] = ()) -> IO[bytes]:
        """Run Git with the lines in `stdin` as input, and return its output, which the caller must close."""
        variables = self._config_variables | {
            "GIT_DIR": str(self._git_directory),
            "GIT_OBJECT_DIRECTORY": f"{self.directory}/objects",
            "GIT_WORK_TREE": str(self._work_tree),
        }
        return run_git(arguments, encode_lines(stdin), self._work_tree, variables, self._scratch)

    def read_lines(self, *arguments: str, stdin: Iterable[str] = ()) -> list[str]:
        with self.run_command(*arguments, stdin=stdin) as output:
            return output.read().decode(errors=LOSSLESS).splitlines()

    def borrow_objects(self, git_directory: Path) -> None:
        """Make the objects in `git_directory` readable. Git does not read that repository's configuration."""
        (self.directory / "objects/info").mkdir(exist_ok=True)
        (self.directory / "objects/info/alternates").write_bytes(os.fsencode(git_directory.absolute() / "objects"))

    def set_mailmap(self, blob_id: str) -> None:
        self._config_variables = {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": "mailmap.blob",
            "GIT_CONFIG_VALUE_0": blob_id,
        }

    def add_attributes_file(self, names: Sequence[str], content: bytes) -> None:
        """Add a .gitattributes file to an otherwise empty work tree. Git 2.39 and older read them only from one."""
        (work_tree := self.directory / "attributes").mkdir(exist_ok=True)
        self._work_tree, path = work_tree, work_tree.joinpath(*names)
        with suppress(OSError, UnicodeError):  # the file system may not accept the path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def add_pack(self, path: Path) -> None:
        """Move the pack into the repository, and index it, which checks every object's hash."""
        checksum_size = CHECKSUM_SIZES[self.object_format]
        if (size := path.stat().st_size) < PACK_HEADER_SIZE + checksum_size:
            raise GitError("the response contains no pack")
        with path.open("rb") as pack:
            pack.seek(size - checksum_size)
            target = self.directory / PACK_DIRECTORY / f"pack-{pack.read().hex()}.pack"
        path.replace(target)
        self.run_command("index-pack", str(target)).close()

    def find_objects(self, object_ids: Iterable[str]) -> dict[str, ObjectInfo]:
        """Return those of `object_ids` that the repository has."""
        rows = (line.split() for line in self.read_lines("cat-file", "--batch-check", stdin=object_ids))
        return {row[0]: ObjectInfo(row[0], row[1], int(row[2])) for row in rows if len(row) == 3}

    def iterate_objects(self) -> Iterator[ObjectInfo]:
        with self.run_command("cat-file", "--batch-check", "--batch-all-objects", "--unordered") as output:
            for object_id, object_type, size in map(bytes.split, output):
                yield ObjectInfo(object_id.decode(), object_type.decode(), int(size))

    def iterate_blobs(self, blob_ids: list[str]) -> Iterator[bytes]:
        """Yield the content of each blob, in the order of `blob_ids`."""
        if not blob_ids:
            return
        with self.run_command("cat-file", "--batch", "--buffer", stdin=blob_ids) as output:
            for blob_id in blob_ids:
                if len(header := output.readline().split()) != 3:
                    raise GitError(f"the blob {blob_id} is missing")
                yield output.read(int(header[2]))
                output.read(1)

    def check_connectivity(self, tip_ids: Iterable[str], complete_ids: Iterable[str] = ()) -> None:
        """Raise GitError if an object that is reachable from `tip_ids` but not from `complete_ids` is missing."""
        revisions = [*tip_ids, *(f"^{object_id}" for object_id in complete_ids)]
        self.run_command("rev-list", "--objects", "--quiet", "--stdin", stdin=revisions).close()
