"""The records that Git supplies equal those from the REST API."""

import shutil

import pytest
from e2e.git.repositories import (
    GIT_OPTIONS,
    add_irregular_history,
    create_lines,
    list_request_paths,
    read_commit_ids,
    run_git,
    start_git_server,
)
from harness import CHECKOUT_DIRECTORY, read_gaps, read_record_lines, read_records

from copima.demo import USER_TOKEN, adopt_repository

COMPARED_RESOURCES = ("branches", "tags", "commits", "tree", "files", "commit_files", "commit_diffs")
ALL_OPTIONS = ("--files", "--with", "commit_files,commit_diffs,file_sizes,detached_commits")


def add_merge_request(server, repository):
    """Add a merge request whose commit is unreachable from any branch, and return the commit's id."""
    head = repository.add_commit({"draft": b"1\n"}, ref="refs/merge-requests/1/head", parents=["refs/heads/main"])
    repository.publish_commits()
    server.world.add_row("merge_requests", repository.area, state="closed", sourceBranch="gone", diffHeadSha=head)
    return head


@pytest.fixture(scope="module")
def mirrors(tmp_path_factory):
    """One mirror per transport. The user's Git configuration would alter the records if it were applied."""
    with start_git_server(directory := tmp_path_factory.mktemp("records")) as server:
        repository, shell = add_irregular_history(server.add_repository()), server.shell
        server.detached_id, server.marker = add_merge_request(server, repository), directory / "program was run"
        command = f"touch '{server.marker}'"
        (shell.home_directory / ".gitconfig").write_text(
            f'[diff]\nrenames = false\nalgorithm = patience\nnoprefix = true\nexternal = "{command}"\n'
            f'[diff "probe"]\ntextconv = "{command}"\ncommand = "{command}"\n[filter "probe"]\nclean = "{command}"\n'
            f'[log]\nmailmap = false\nshowSignature = true\n[core]\nfsmonitor = "{command}"\nattributesFile = ~/all\n'
        )
        (shell.home_directory / "all").write_text("* -diff\n")
        shell.environment |= {"GIT_DIFF_OPTS": "--unified=0", "GIT_DIR": "/nonexistent", "GIT_EXTERNAL_DIFF": command}
        server.requests = {}
        for mode in ("never", "always"):
            server.gitlab.request_log.clear()
            shell.run_command("crawl", *ALL_OPTIONS, "--git", mode, "--output", mode)
            server.requests[mode] = list(server.gitlab.request_log)
        server.rest, server.git = (shell.working_directory / mode for mode in ("never", "always"))
        yield server


@pytest.mark.parametrize("resource", [*COMPARED_RESOURCES, "detached_commits"])
def test_git_records_equal_rest_records_byte_for_byte(mirrors, resource):
    name = f"acme/app/{resource}.jsonl"
    assert read_record_lines(mirrors.git)[name] == read_record_lines(mirrors.rest)[name]


def test_git_reports_same_gaps_as_rest(mirrors):
    rest_gaps, git_gaps = ([(g["resource"], g["key"]) for g in read_gaps(each)] for each in (mirrors.rest, mirrors.git))
    assert git_gaps == rest_gaps == [("files", "vendor")]


def test_git_requests_from_rest_only_refs_and_commits_in_other_encodings(mirrors):
    paths = [request.path for request in mirrors.requests["always"] if "/repository/" in request.path]
    assert sorted(path.rpartition("/")[2] for path in paths) == ["branches", "commits", "diff", "tags"]
    assert not any(".git/" in request.path for request in mirrors.requests["never"])


def test_rest_requests_each_diff_once_for_diffs_and_files(mirrors):
    paths = [request.path for request in mirrors.requests["never"] if request.path.endswith("/diff")]
    assert len(paths) == len(set(paths)) == len(read_commit_ids(mirrors.rest / "acme/app"))


def test_commit_files_describe_renames_binaries_and_merges(mirrors):
    commits = {commit["title"]: commit for commit in read_records(mirrors.git / "acme/app/commits.jsonl")}
    rows = read_records(mirrors.git / "acme/app/commit_files.jsonl")

    def list_changes(title):
        names = ("path", "old_path", "change", "additions", "deletions")
        return {tuple(row[name] for name in names) for row in rows if row["_parent"] == commits[title]["id"]}

    assert list_changes("A subject on") == {("docs/b c.txt", "a.txt", "renamed", 1, 0)}
    assert list_changes("40 % similar") == {("weak.txt", None, "deleted", 0, 20), ("weaker.txt", None, "added", 20, 0)}
    assert list_changes("Merge branch") == list_changes("On the side")
    # The second is binary only by the attributes in its directory.
    assert list_changes("Begin") > {(path, None, "added", None, None) for path in ("logo.png", "data/table.csv")}
    assert commits["A subject on"]["author_email"] == "ada@example.org"  # by .mailmap


def test_git_runs_no_program_from_configuration_or_attributes(mirrors):
    assert not mirrors.marker.exists()


def test_git_records_omit_committed_token(mirrors):
    assert [path for path in mirrors.git.rglob("*.jsonl") if USER_TOKEN in path.read_text()] == []


def test_crawl_leaves_no_clone(mirrors):
    assert [path for path in mirrors.git.rglob("*") if path.suffix == ".pack" or path.name.startswith("git-")] == []


@pytest.mark.parametrize(
    ("source", "mode"), [("never", "always"), pytest.param("always", "never", marks=pytest.mark.slow)]
)
def test_switching_transport_adds_no_history(mirrors, source, mode):
    """Without the state, every record is fetched and compared again."""
    output = mirrors.shell.working_directory / f"from-{source}"
    shutil.copytree(output.with_name(source), output, ignore=shutil.ignore_patterns("@state", ".copima"))
    result = mirrors.shell.run_command("crawl", *ALL_OPTIONS, "--git", mode, "--output", output)
    assert "0 updated, 0 deleted" in result.stderr
    assert ("Git made 1 fetch" in result.stderr) == (mode == "always")
    assert not list(output.rglob("history.jsonl"))


def test_sync_with_git_follows_push_and_force_push(server):
    repository, shell = server.add_repository(), server.shell
    root, dropped = (repository.add_commit({name: create_lines(3)}) for name in ("kept", "dropped"))
    repository.publish_commits()
    shell.run_command("repository", *GIT_OPTIONS, "--git", "always")
    tip = repository.add_commit({"new": b"1\n"}, parents=[root])
    repository.publish_commits()
    server.gitlab.request_log.clear()
    shell.run_command("sync", "--git", "always")
    directory = shell.output_directory / "acme/app"
    assert read_commit_ids(directory) == {root, tip}
    for resource in ("commit_files", "commit_diffs"):
        assert {row["_parent"] for row in read_records(directory / f"{resource}.jsonl")} == {root, tip}
    assert {path.name for path in (directory / "files").iterdir()} == {"kept", "new"}
    history = read_records(directory / "history.jsonl")
    assert [entry["record"]["id"] for entry in history if entry["resource"] == "commits"] == [dropped]
    assert not list_request_paths(server.gitlab, "/repository/commits")


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--commits-depth", "3"), ("--pseudonymize", "--with", "commit_files")])
def test_git_records_equal_rest_records_with_option(server, options):
    add_irregular_history(server.add_repository())
    for mode in ("never", "always"):
        key_file = server.shell.home_directory / "key"
        result = server.shell.run_command(
            "repository", *options, "--git", mode, "--output", mode, COPIMA_PSEUDONYM_KEY_FILE=key_file
        )
    assert "Git made 1 fetch" in result.stderr
    rest_lines, git_lines = (read_record_lines(server.shell.working_directory / mode) for mode in ("never", "always"))
    assert git_lines == rest_lines


@pytest.mark.slow
def test_git_reads_sha256_repository(server):
    repository = server.add_repository(object_format="sha256")
    tip = repository.add_commit({"a": b"1\n"})
    repository.publish_commits()
    server.shell.run_command("repository", *GIT_OPTIONS, "--with", "repositories")
    server.shell.run_command("verify")
    assert read_commit_ids(directory := server.shell.output_directory / "acme/app") == {tip}
    assert run_git(directory / "@repository.git", "show", "main:a") == "1\n"


@pytest.mark.slow
@pytest.mark.skipif(not (CHECKOUT_DIRECTORY / ".git").exists(), reason="the checkout has no history")
def test_git_records_equal_rest_records_for_own_history(server, tmp_path):
    run_git(tmp_path, "init", "--quiet", "--initial-branch=main", "own")
    run_git(
        tmp_path / "own", "fetch", "--quiet", "--update-head-ok", "--update-shallow", CHECKOUT_DIRECTORY, "HEAD:main"
    )
    if (tmp_path / "own/.git/shallow").exists():
        pytest.skip("the checkout is shallow")
    run_git(tmp_path / "own", "reset", "--quiet", "--hard")
    adopt_repository(server.world.ensure_project("acme/own", visibility="public"), tmp_path / "own")
    server.gitlab.settings.diff_max_bytes = 10**8
    for mode in ("never", "always"):
        result = server.shell.run_command("repository", "--with", "commit_diffs", "--git", mode, "--output", mode)
    assert "Git made 1 fetch" in result.stderr
    assert "in place of Git" not in result.stderr
    rest_lines, git_lines = (read_record_lines(server.shell.working_directory / mode) for mode in ("never", "always"))
    assert git_lines == rest_lines
