"""The files that the portal serves: repos.json and the copied logos."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import orjson

from copima.exceptions import CopimaError, UsageError
from copima.portal import logos
from copima.portal.entries import METADATA_KEY, Entry, build_entries
from copima.portal.repository import Repository
from copima.portal.sanitize import sanitize_url
from copima.utils.filesystem import open_replacement

DEFAULT_FILE_NAME = "repos.json"


class PortalOutput:
    def __init__(self, path: Path, is_directory: bool = False) -> None:
        """Raise UsageError if `path` is not writable."""
        self.path = path / DEFAULT_FILE_NAME if is_directory or path.is_dir() else path
        self._resolved_path = self.path.resolve()
        self._logo_directory = self.path.parent / "data" / f"{self.path.stem}-logos"
        # The runner sets a private umask, but a web server must be able to read these files.
        self._user_umask = os.umask(0o077)
        os.umask(self._user_umask)
        if self.path.exists() and not self.path.is_file():
            raise UsageError(f"--to: {self.path} is not a regular file. Pass a file such as {DEFAULT_FILE_NAME}.")
        directory = next(parent for parent in self._resolved_path.parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise UsageError(
                f"--to: {directory} is not a writable directory. Change its permissions or pass another path."
            )

    def read_entries(self) -> list[Entry]:
        """Return the well-formed entries of the existing file, which another program may have written."""
        try:
            entries = orjson.loads(self._resolved_path.read_bytes())
        except FileNotFoundError, orjson.JSONDecodeError:
            return []
        except OSError as error:
            raise UsageError(f"--to: cannot read {self.path}: {error.strerror}. Check its permissions.") from None
        return [entry for entry in entries if _is_well_formed(entry)] if isinstance(entries, list) else []

    def write_files(self, repositories: Sequence[Repository], now: datetime, is_merged: bool) -> None:
        copies = {
            repository: logos.create_logo_copy(repository) for repository in repositories if repository.logo_content
        }
        directory_url = quote(self._logo_directory.relative_to(self.path.parent).as_posix())
        logo_urls = {repository: f"./{directory_url}/{name}" for repository, (name, _) in copies.items()}
        entries = build_entries(repositories, now, logo_urls, is_merged)
        logo_files, private_umask = dict(copies.values()), os.umask(self._user_umask)
        try:
            if (
                not entries
                and self._resolved_path.exists()
                and METADATA_KEY.encode() in self._resolved_path.read_bytes()
            ):
                raise CopimaError(
                    "No repository was found, which would empty the portal. Check the topic, the visibility and the "
                    f"token's permissions; if the portal is meant to be empty, delete {self.path} first."
                )
            for name, content in logo_files.items():
                if not (self._logo_directory / name).exists():
                    self._replace_file(self._logo_directory / name, content)
            self._replace_file(self._resolved_path, orjson.dumps(entries, option=orjson.OPT_INDENT_2) + b"\n")
        except OSError as error:
            remedy = "Free disk space or fix the permissions, and run again."
            raise CopimaError(f"Cannot write to {error.filename or self.path}: {error.strerror}. {remedy}") from None
        finally:
            os.umask(private_umask)
        for path in self._logo_directory.glob("*"):
            if logos.COPY_NAME_PATTERN.fullmatch(path.name) and path.name not in logo_files:
                path.unlink()

    def _replace_file(self, path: Path, content: bytes) -> None:
        """Replace `path` atomically, preserving its mode and, if permitted, its owner."""
        path.parent.mkdir(parents=True, exist_ok=True)
        old_stat = path.stat() if path.exists() else None
        with open_replacement(path) as file:
            file.write(content)
            Path(file.name).chmod(stat.S_IMODE(old_stat.st_mode) if old_stat else 0o666 & ~self._user_umask)
            if old_stat and hasattr(os, "fchown"):
                with suppress(PermissionError):
                    os.fchown(file.fileno(), old_stat.st_uid if os.geteuid() == 0 else -1, old_stat.st_gid)


def _is_well_formed(entry: object) -> bool:
    match entry:
        case {"id": int() | str(), "full_name": str(), "html_url": str(url)}:
            return sanitize_url(url) is not None
    return False
