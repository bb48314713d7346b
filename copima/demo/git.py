"""An in-memory model of a Git repository: commits, refs and file contents."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

FileChanges = Mapping[str, bytes | None]  # None deletes the file


class Executable(bytes):
    mode = "100755"


class Symlink(bytes):
    """The target path of a symbolic link."""

    mode = "120000"


class Submodule(bytes):
    """The hexadecimal SHA of the submodule's commit."""

    mode = "160000"


def get_file_mode(content: bytes | None) -> str:
    return "0" if content is None else getattr(content, "mode", "100644")


@dataclass(frozen=True, slots=True, eq=False)
class Commit:
    sha: str
    parents: tuple[str, ...]
    message: str
    author: str
    timestamp: float
    changes: FileChanges  # relative to the first parent
    sequence_number: int

    @property
    def identity(self) -> tuple[str, str]:
        """The author's name and address. `author` is either "Name <address>" or a username."""
        name, _, address = self.author.removesuffix(">").partition(" <")
        return (name, address) if address else (name.capitalize(), f"{name}@example.com")

    def get_stats(self) -> tuple[int, int]:
        """Return the counts of added and removed lines. The removed count is derived from the SHA."""
        added = sum(content.count(b"\n") for content in self.changes.values() if content)
        return added, int(self.sha[:2], 16) % (added + 1) if self.parents else 0


def compute_object_id(object_type: str, content: bytes) -> str:
    return hashlib.sha1(b"%s %d\0%s" % (object_type.encode(), len(content), content)).hexdigest()


class Repository:
    def __init__(self) -> None:
        self.commits: dict[str, Commit] = {}
        self.branches: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self.internal_refs: dict[str, str] = {}  # refs/merge-requests/..., refs/keep-around/...
        self.default_branch: str | None = None
        self._log_cache: tuple[object, list[Commit]] = (None, [])

    def create_commit(
        self, parents: Iterable[str], message: str, author: str, timestamp: float, changes: FileChanges
    ) -> str:
        """Store a commit without updating any ref, and return its SHA."""
        parents, sequence_number = tuple(parents), len(self.commits)
        sha = compute_object_id("commit", repr((parents, message, author, timestamp, sequence_number)).encode())
        self.commits[sha] = Commit(sha, parents, message, author, timestamp, changes, sequence_number)
        return sha

    def resolve_ref(self, ref: str | None) -> list[str]:
        """Return a list of the SHA that `ref` (a branch, tag or SHA) resolves to, or an empty list."""
        name = (self.default_branch or "") if ref in (None, "HEAD") else str(ref)
        branch, tag = name.removeprefix("refs/heads/"), name.removeprefix("refs/tags/")
        sha = self.tags.get(tag) or self.branches.get(branch) or name  # in Git, a tag takes precedence
        return [sha] if sha in self.commits else []

    def get_public_tips(self) -> list[str]:
        return [*self.branches.values(), *self.tags.values()]

    def find_reachable_shas(self, tips: Iterable[str], since: float = 0) -> set[str]:
        """Return the SHAs reachable from `tips`. As in Git, traversal stops at a commit older than `since`."""
        reachable_shas: set[str] = set()
        pending_shas = list(tips)
        while pending_shas:
            commit = self.commits[pending_shas.pop()]
            if commit.sha not in reachable_shas and commit.timestamp >= since:
                reachable_shas.add(commit.sha)
                pending_shas += commit.parents
        return reachable_shas

    def list_commits(self, tips: list[str], excluded_tips: Iterable[str] = (), since: float = 0) -> list[Commit]:
        cache_key = (tips, tuple(excluded_tips), since)
        if self._log_cache[0] != cache_key:  # every page of a listing needs the same result
            commits = [
                self.commits[sha]
                for sha in self.find_reachable_shas(tips, since) - self.find_reachable_shas(cache_key[1])
            ]
            self._log_cache = (
                cache_key,
                sorted(commits, key=lambda commit: (commit.timestamp, commit.sequence_number), reverse=True),
            )
        return self._log_cache[1]

    def get_files(self, ref: str | None = None) -> dict[str, bytes]:
        latest_contents: dict[str, bytes | None] = {}
        shas = self.resolve_ref(ref)
        while shas:
            commit = self.commits[shas[0]]
            for path, content in commit.changes.items():
                latest_contents.setdefault(path, content)
            shas = list(commit.parents)
        return {path: content for path, content in sorted(latest_contents.items()) if content is not None}

    def list_tree(self, ref: str | None = None) -> list[dict[str, str]]:
        """Return every tree entry at `ref` in REST format, directories first."""
        files = self.get_files(ref)
        blobs = {path: compute_object_id("blob", content) for path, content in files.items()}
        directories: dict[str, str] = {}
        for path, blob in blobs.items():
            for directory in map(str, PurePosixPath(path).parents[:-1]):
                directories[directory] = compute_object_id(
                    "tree", f"{directories.get(directory)} {path} {blob}".encode()
                )
        entries = [(path, sha, "tree", "040000") for path, sha in sorted(directories.items())]
        for path, content in files.items():
            sha, object_type = (content.decode(), "commit") if isinstance(content, Submodule) else (blobs[path], "blob")
            entries.append((path, sha, object_type, get_file_mode(content)))
        return [
            {"id": sha, "name": path.rpartition("/")[2], "type": object_type, "path": path, "mode": mode}
            for path, sha, object_type, mode in entries
        ]

    def find_blob(self, blob_id: str) -> bytes | None:
        contents = (content for commit in self.commits.values() for content in commit.changes.values())
        return next(
            (each for each in contents if each is not None and compute_object_id("blob", each) == blob_id), None
        )

    def prune_commits(self) -> None:
        """Delete the unreachable commits, as garbage collection does."""
        reachable_shas = self.find_reachable_shas([*self.get_public_tips(), *self.internal_refs.values()])
        self.commits = {sha: commit for sha, commit in self.commits.items() if sha in reachable_shas}
