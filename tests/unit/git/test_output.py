import os
import random
from contextlib import closing

import pytest
from e2e.git.repositories import ServedRepository

from copima.git import output, program
from copima.git.program import GitError, ScratchDirectory
from copima.git.repository import TemporaryRepository

# Parts that resemble the separators and headers in Git's output.
PATH_PARTS = (b"a", b":", b"\n", b"\t", b" ", b'"', b"\\", b"\xff", "ü".encode(), b"\r", b"1", b"-")
LINES = (b"commit 1\n", b"diff --git a/a b/a\n", b"@@ -1 +1 @@\n", b":100644 0\ta\n", b"\n", b"\r\n", b"-- a\n")


@pytest.fixture
def repositories(tmp_path):
    source = ServedRepository(None, None, tmp_path / "source")
    with closing(ScratchDirectory(tmp_path / "scratch")) as scratch:
        reader = TemporaryRepository(scratch, "reader", "sha1")
        reader.borrow_objects(source.directory / ".git")
        yield source, reader


@pytest.mark.parametrize("seed", range(3))
def test_parsers_return_random_paths_messages_and_contents(repositories, monkeypatch, seed):
    (source, reader), rng, commits = repositories, random.Random(seed), {}
    monkeypatch.setattr(output, "READ_SIZE", 7)
    for number in range(5):
        paths = (b"".join(rng.choices(PATH_PARTS, k=4)) + b"%d.%d" % (number, index) for index in range(number))
        files = {path: b"".join(rng.choices(LINES, k=5)) for path in paths}
        message = b"".join(rng.choices(LINES, k=number))
        commits[source.add_commit({os.fsdecode(path): each for path, each in files.items()}, message)] = message, files
    with reader.run_command(*output.LOG_COMMAND, stdin=commits) as log:
        entries = list(output.parse_log(log))
    assert [(entry.commit.message, {each.path: each.additions for each in entry.changes}) for entry in entries] == [
        (message, dict.fromkeys(files, 5)) for message, files in commits.values()
    ]
    with reader.run_command(*output.PATCH_COMMAND, stdin=commits) as log:
        contents = {
            commit_id: {patch.new_path: b"".join(line[1:] for line in patch.lines[1:]) for patch in patches}
            for commit_id, patches in output.parse_patches(log, 10**6)
        }
    assert contents == {commit_id: files for commit_id, (_, files) in commits.items()}


def test_parse_patches_omits_commit_above_max_bytes(repositories):
    source, reader = repositories
    commit_ids = [source.add_commit({str(size): b"x\n" * size}) for size in (100, 1)]
    with reader.run_command(*output.PATCH_COMMAND, stdin=commit_ids) as log:
        assert [patches is None for _, patches in output.parse_patches(log, 50)] == [True, False]


def test_run_command_fails_above_output_limit(repositories, monkeypatch):
    source, reader = repositories
    commit_id = source.add_commit({"large": b"x\n" * 200_000})
    monkeypatch.setattr(program, "MAX_OUTPUT_BYTES", 1000)
    with pytest.raises(GitError, match="exceeds 1,000 bytes"):
        reader.run_command(*output.PATCH_COMMAND, stdin=[commit_id])
