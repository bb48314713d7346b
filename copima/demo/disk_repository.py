"""A real repository behind the fake's REST API. It runs Gitaly's commands, one commit at a time."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from copima.demo.git import Commit, Repository, Submodule, Symlink
from copima.demo.rows import Fields, Row

ENVIRONMENT = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "GIT_NO_REPLACE_OBJECTS": "1"}
IDENTITY = re.compile(rb"(.*?) ?<(.*)> (\d+) ([+-]\d\d)(\d\d)")
CONTENT_TYPES = {"120000": Symlink, "160000": Submodule}


def guess_text(data: bytes) -> str:
    """Decode `data` as UTF-8, or else as Latin-1. The real GitLab detects the character set."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _parse_identity(role: str, date_field: str, line: bytes) -> Fields:
    match = IDENTITY.match(line)
    assert match, line
    minutes = int(match[4]) * 60 + int(match[4][:1] + match[5])
    zone = timezone(timedelta(minutes=minutes if abs(minutes) < 24 * 60 else 0))
    date = datetime.fromtimestamp(int(match[3]), zone).isoformat(timespec="milliseconds")
    return {f"{role}_name": guess_text(match[1]), f"{role}_email": guess_text(match[2]), date_field: date}


@dataclass(frozen=True, slots=True, eq=False)
class DiskCommit(Commit):
    repository: DiskRepository
    # The REST fields that the base class cannot represent.
    fields: Fields

    def _run_diff(self, *options: str) -> bytes:
        base = self.parents[0] if self.parents else self.repository.empty_tree_id
        return self.repository.run_git("diff", "--ignore-submodules=none", *options, base, self.sha)

    def get_stats(self) -> tuple[int, int]:
        rows = [line.split(b"\t") for line in self._run_diff("--numstat").splitlines() if not line.startswith(b"-")]
        return sum(int(row[0]) for row in rows), sum(int(row[1]) for row in rows)

    def get_trailer_fields(self) -> Fields:
        trailers: dict[str, list[str]] = {}
        if ":" in self.message:
            output = self.repository.run_git("show", "-s", "--format=%(trailers:unfold,separator=%x00)", self.sha)
            for key, separator, value in (each.partition(":") for each in guess_text(output).split("\0")):
                if key and separator:
                    trailers.setdefault(key, []).append(value.strip())
        return {"trailers": {key: values[-1] for key, values in trailers.items()}, "extended_trailers": trailers}

    def list_diffs(self) -> list[Fields]:
        summary, _, patch = self._run_diff("--raw", "--patch", "-z", "--find-renames=30%").partition(b"\0\0")
        tokens, sections = iter(summary.split(b"\0")), iter(re.split(rb"(?m)^diff --git .*\n", patch)[1:])
        rows = []
        for token in filter(None, tokens):
            old_mode, new_mode, _, _, status = token[1:].decode().split()
            old_path = next(tokens)
            new_path = next(tokens) if status[0] == "R" else old_path
            modes = [(old_mode, "0"), ("0", new_mode)] if status == "T" else [(old_mode, new_mode)]
            for a_mode, b_mode in ((a.lstrip("0") or "0", b.lstrip("0") or "0") for a, b in modes):
                hunks = re.search(rb"(?ms)^(@@ |Binary files ).*", next(sections))
                rows.append(
                    {"diff": guess_text(hunks[0]) if hunks else ""}
                    | {"new_path": guess_text(new_path), "old_path": guess_text(old_path)}
                    | {"a_mode": a_mode, "b_mode": b_mode}
                    | {"new_file": a_mode == "0", "renamed_file": old_path != new_path, "deleted_file": b_mode == "0"}
                )
        return rows


class _CommitCache(dict[str, Commit]):
    def __init__(self, repository: DiskRepository) -> None:
        self._repository = repository

    def __missing__(self, sha: str) -> Commit:
        self.load_commits([sha])
        return self[sha]

    def __contains__(self, sha: object) -> bool:
        is_object_id = re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", str(sha))
        return bool(is_object_id) and b" commit " in self._repository.run_git(
            "cat-file", "--batch-check", stdin=[str(sha)]
        )

    def load_commits(self, shas: Iterable[str]) -> None:
        missing_shas = [sha for sha in shas if self.get(sha) is None]
        for sha, content in zip(missing_shas, self._repository.read_objects(missing_shas), strict=True):
            header, _, body = content.partition(b"\n\n")
            lines, message = [line.partition(b" ")[::2] for line in header.split(b"\n")], guess_text(body)
            fields = _parse_identity("author", "authored_date", dict(lines)[b"author"])
            fields |= _parse_identity("committer", "committed_date", dict(lines)[b"committer"])
            fields["created_at"] = fields["committed_date"]
            fields["title"] = re.split(r"[\r\n]", message)[0] if message.strip() else "No commit message"
            parents = tuple(value.decode() for name, value in lines if name == b"parent")
            timestamp = datetime.fromisoformat(fields["committed_date"]).timestamp()
            self[sha] = DiskCommit(sha, parents, message, "", timestamp, {}, 0, self._repository, fields)


class DiskRepository(Repository):
    """The Git repository at `path`. If it has a work tree, the attributes in the work tree are applied."""

    commits: _CommitCache

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.commits = path, _CommitCache(self)
        self.empty_tree_id = self.run_git("hash-object", "-t", "tree", "--stdin").decode().strip()
        # The objects of Git LFS by their SHA-256.
        self.lfs_objects: dict[str, bytes] = {}
        self._load_refs()

    def run_git(self, *arguments: str, stdin: Iterable[str] | bytes = b"") -> bytes:
        data = stdin if isinstance(stdin, bytes) else "".join(f"{line}\n" for line in stdin).encode()
        command = ["git", "-C", str(self.path), "-c", "mailmap.blob=HEAD:.mailmap", *arguments]
        return subprocess.run(command, input=data, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout

    def read_objects(self, object_ids: list[str]) -> Iterator[bytes]:
        output, position = self.run_git("cat-file", "--use-mailmap", "--batch", stdin=object_ids), 0
        for index, object_id in enumerate(object_ids):
            # With --use-mailmap, some versions print a commit's original size.
            start = output.index(b"\n", position) + 1
            following = f"\n{object_ids[index + 1]} ".encode() if index + 1 < len(object_ids) else None
            assert output.startswith(object_id.encode(), position)
            position = output.index(following, start) + 1 if following else len(output)
            yield output[start : position - 1]

    def _load_refs(self) -> None:
        output = self.run_git(
            "for-each-ref", "--format=%(refname) %(objecttype) %(objectname) %(*objecttype) %(*objectname)"
        )
        for name, *_, object_type, sha in map(str.split, output.decode().splitlines()):
            _, namespace, short_name = (*name.split("/", 2), "")[:3]
            if object_type == "commit" and namespace in ("heads", "tags"):
                (self.branches if namespace == "heads" else self.tags)[short_name] = sha
            elif object_type == "commit":
                self.internal_refs[name] = sha
        head = self.run_git("symbolic-ref", "--short", "HEAD").decode().strip()
        self.default_branch = head if head in self.branches else None

    def _list_shas(self, tips: Iterable[str], excluded_tips: Iterable[str] = ()) -> list[str]:
        return (
            self.run_git("rev-list", "--stdin", stdin=[*tips, *(f"^{tip}" for tip in excluded_tips)]).decode().split()
        )

    def find_reachable_shas(self, tips: Iterable[str], since: float = 0) -> set[str]:
        return set(self._list_shas(tips))

    def count_commits(self) -> int:
        return len(self._list_shas(self.resolve_ref(None)))

    def list_commits(self, tips: list[str], excluded_tips: Iterable[str] = (), since: float = 0) -> list[Commit]:
        self.commits.load_commits(shas := self._list_shas(tips, excluded_tips))
        return [self.commits[sha] for sha in shas if self.commits[sha].timestamp >= since]

    def list_tree(self, ref: str | None = None) -> list[dict[str, str]]:
        entries = []
        for sha in self.resolve_ref(ref):
            for line in self.run_git("ls-tree", "-r", "-t", "-z", "--full-tree", sha).split(b"\0")[:-1]:
                mode, object_type, object_id, path = re.split(r"[ \t]", guess_text(line), maxsplit=3)
                entries.append(
                    {"id": object_id, "name": path.rpartition("/")[2], "type": object_type, "path": path, "mode": mode}
                )
        return entries

    def get_files(self, ref: str | None = None) -> dict[str, bytes]:
        entries = [entry for entry in self.list_tree(ref) if entry["type"] != "tree"]
        output = self.run_git("cat-file", "--batch", stdin=[each["id"] for each in entries if each["type"] == "blob"])
        files, position = {}, 0
        for entry in entries:
            content = entry["id"].encode()
            if entry["type"] == "blob":
                start = output.index(b"\n", position) + 1
                position = start + int(output[position:start].split()[2]) + 1
                content = output[start : position - 1]
            files[entry["path"]] = CONTENT_TYPES.get(entry["mode"], bytes)(content)
        return files

    def find_blob(self, blob_id: str) -> bytes | None:
        header, _, content = self.run_git("cat-file", "--batch", stdin=[blob_id]).partition(b"\n")
        return content[:-1] if b" blob " in header else None

    def measure_size(self) -> int:
        counts = dict(line.split(": ") for line in self.run_git("count-objects", "-v").decode().splitlines())
        return 1024 * (int(counts["size"]) + int(counts["size-pack"]))


def adopt_repository(area: Row, path: Path, *, is_wiki: bool = False) -> DiskRepository:
    """Serve `path` as the repository of `area`, or as its wiki if `is_wiki`. Call this again after each change."""
    area.fields["wikiGit" if is_wiki else "git"] = repository = DiskRepository(path)
    if not is_wiki:
        counts = {"commitCount": repository.count_commits(), "repositorySize": repository.measure_size()}
        area.fields["statistics"] = {name: float(count) for name, count in counts.items()}
    return repository
