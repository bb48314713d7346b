"""The bare repositories that `--with repositories` keeps.

Git never writes to one. A pack is indexed and checked in a temporary repository, and then moved. All refs are in
`packed-refs`, which is replaced atomically after that, so a kill leaves neither a lock nor a ref without its objects.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from copima.git.program import GitError
from copima.git.protocol import REF_LINE
from copima.git.repository import LOSSLESS, PACK_DIRECTORY, TemporaryRepository, format_config, format_packed_refs
from copima.records import Record
from copima.storage.paths import DAMAGED_SUFFIX
from copima.utils import filesystem

type RepositoryKind = Literal["repository", "wiki"]
REFS_FILE = "packed-refs"
# This file marks the repository as copima's. Git ignores it, and it keeps refs/ in copies that omit empty directories.
MARKER_FILE = "refs/.copima"
OVERWRITTEN_PREFIX = "refs/overwritten/"


def get_backup_name(kind: RepositoryKind) -> str:
    return f"@{kind}.git"


class RepositoryBackup:
    def __init__(self, area_directory: Path, kind: RepositoryKind) -> None:
        self.kind, self.directory = kind, area_directory / get_backup_name(kind)

    @property
    def is_present(self) -> bool:
        return filesystem.get_stat(self.directory) is not None

    @property
    def has_marker(self) -> bool:
        return filesystem.get_stat(self.directory / MARKER_FILE) is not None

    def _read_text(self, name: str) -> str:
        try:
            return (self.directory / name).read_bytes().decode(errors=LOSSLESS)
        except FileNotFoundError, NotADirectoryError:
            return ""

    def read_refs(self) -> dict[str, str]:
        return {
            match[2]: match[1] for match in map(REF_LINE.fullmatch, self._read_text(REFS_FILE).split("\n")) if match
        }

    def read_object_format(self) -> str:
        return "sha256" if len(next(iter(self.read_refs().values()), "")) == 64 else "sha1"

    def list_packs(self) -> list[Path]:
        return sorted((self.directory / PACK_DIRECTORY).glob("*.pack"))

    def create_record(self) -> Record:
        refs, head = self.read_refs(), self._read_text("HEAD").removeprefix("ref: ").strip()
        return {
            "id": self.kind,
            "head": head.encode(errors=LOSSLESS).decode(errors="replace"),
            "ref_count": len(refs),
            "overwritten_ref_count": sum(name.startswith(OVERWRITTEN_PREFIX) for name in refs),
            "refs_sha256": hashlib.sha256(format_packed_refs(refs)).hexdigest(),
            "_directory": self.directory.name,
        }

    def is_modified_since(self, timestamp: float) -> bool:
        names = ("HEAD", REFS_FILE, "config", MARKER_FILE, PACK_DIRECTORY)
        paths = [*(self.directory / name for name in names), *(self.directory / PACK_DIRECTORY).glob("*")]
        return any(not stat or stat.st_ctime >= timestamp for stat in map(filesystem.get_stat, paths))

    def find_object_damage(self, repository: TemporaryRepository) -> str:
        """Check each packed object's hash, and that no reachable object is missing. Return the first problem."""
        repository.borrow_objects(self.directory)
        try:
            for pack in self.list_packs():
                if filesystem.get_stat(pack.with_suffix(".idx")):  # Git ignores a pack without an index
                    repository.run_command("index-pack", "--verify", str(pack.absolute())).close()
            repository.check_connectivity(set(self.read_refs().values()))
        except GitError as error:
            return str(error).replace(f"{self.directory.absolute()}/", "")
        return ""

    def iterate_problems(self, record: Record, repository: TemporaryRepository) -> Iterator[str]:
        """Yield how the repository differs from `record`, or why it cannot be cloned."""
        actual = self.create_record()
        if any(record.get(name, actual[name]) != actual[name] for name in ("head", "refs_sha256")):
            yield "its refs differ from those that were fetched"
        if any(path.is_file() and path != self.directory / MARKER_FILE for path in self.directory.glob("refs/**/*")):
            yield "it has refs that copima did not write"
        if not filesystem.get_stat(self.directory / "refs"):
            yield "its refs directory is missing"
        if damage := self.find_object_damage(repository):
            yield damage

    def quarantine_objects(self) -> None:
        """Move the objects and refs to quarantine. They may include overwritten tips that the server no longer has."""
        names = (f"{self.directory.name}{f'~{n}' if n > 1 else ''}{DAMAGED_SUFFIX}" for n in count(1))
        target = next(path for path in map(self.directory.with_name, names) if not os.path.lexists(path))
        self._write_metadata(target, self.read_object_format(), self._read_text("HEAD"))
        for name in (REFS_FILE, "objects"):
            with suppress(FileNotFoundError):
                (self.directory / name).rename(target / name)
        filesystem.fsync_directory(self.directory)

    def install_update(self, source: TemporaryRepository, refs: Mapping[str, str], head: str) -> None:
        """Move the packs of `source` here, and set `refs`. A new repository is installed only when it is complete."""
        is_new = not self.is_present
        directory = source.directory / "backup" if is_new else self.directory
        filesystem.create_directory(packs := directory / PACK_DIRECTORY)
        for suffix in ("pack", "idx"):
            for path in (source.directory / PACK_DIRECTORY).glob(f"*.{suffix}"):
                path.chmod(0o600)
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                path.replace(packs / path.name)
                filesystem.fsync_directory(packs)
        filesystem.replace_if_changed(directory / REFS_FILE, format_packed_refs(refs))
        self._write_metadata(directory, source.object_format, f"ref: {head}\n")
        if is_new:
            filesystem.create_directory(self.directory.parent)
            directory.rename(self.directory)
            filesystem.fsync_directory(self.directory.parent)
        source.borrow_objects(self.directory)

    @staticmethod
    def _write_metadata(directory: Path, object_format: str, head_text: str) -> None:
        filesystem.replace_if_changed(directory / MARKER_FILE, b"")
        filesystem.replace_if_changed(directory / "HEAD", head_text.encode(errors=LOSSLESS))
        if not filesystem.get_stat(directory / "config"):
            filesystem.replace_if_changed(directory / "config", format_config(object_format).encode())

    def combine_packs(self, source: TemporaryRepository) -> None:
        """Replace all packs with one. `source` borrows this repository's objects, and has none of its own."""
        old_packs, packs = self.list_packs(), source.directory / PACK_DIRECTORY
        object_ids = (each.id for each in source.iterate_objects())
        (checksum,) = source.read_lines("pack-objects", "-q", "--delta-base-offset", f"{packs}/pack", stdin=object_ids)
        self.install_update(source, self.read_refs(), self._read_text("HEAD").removeprefix("ref: ").strip())
        for pack in old_packs:
            if pack.stem != f"pack-{checksum}":
                pack.with_suffix(".idx").unlink(missing_ok=True)
                pack.unlink()
