"""Pseudonymization of a user who becomes known after text that contains their name is stored."""

import shutil
import signal
from functools import partial
from unittest.mock import ANY

import pytest
from e2e.privacy.canary import BRANCH, NAME, USERNAME, add_canary_user, find_leaks
from e2e.storage.support import HOUR, read_history
from e2e.storage.test_migration import old_python, run_old, start_old  # noqa: F401 (fixtures)
from fault_injection import kill_at_fsync
from harness import read_record_lines, read_records

from copima.privacy.identity_log import IDENTITY_LOG_FILE

NARROW_SCOPE, WIDE_SCOPE = ("--group", "acme"), ("--group", "acme", "--group", "other")


@pytest.fixture
def issue(gitlab):
    """An issue in acme/app that names the canary user, whom only the records of the group `other` refer to."""
    world = gitlab.world
    user, project = add_canary_user(world), world.ensure_project("acme/app")
    world.add_row("issues", world.ensure_project("other/lib"), author=user)
    for branch in ("main", BRANCH, BRANCH.capitalize()):
        world.push_commit(project, branch, message=f"Merge branch '{USERNAME}-fix'")
    new_issue = world.add_row("issues", project, description=f"{NAME} (zq@example.org) has {BRANCH}")
    world.clock.advance_time(3 * HOUR)
    return new_issue


def assert_equals_fresh_crawl(shell, *scope, output="output"):
    assert find_leaks(shell.working_directory / output) == []
    if not (shell.working_directory / "fresh").exists():
        shell.run_command("crawl", "--pseudonymize", *scope, "--output", "fresh")
    assert read_record_lines(shell.working_directory / output) == read_record_lines(shell.working_directory / "fresh")


def delete_index(shell):
    shutil.rmtree(shell.home_directory / ".local/share/copima/mirrors")


@pytest.mark.slow
def test_wider_scope_removes_name_from_records_history_and_change_log(shell, gitlab, issue):
    shell.run_command("crawl", "--pseudonymize", *NARROW_SCOPE)
    gitlab.world.update_row(issue, title="Edited")
    shell.run_command("sync", "--pseudonymize")
    assert {leak.partition(":")[0] for leak in find_leaks(shell.output_directory)} >= {"history.jsonl", "issues.jsonl"}
    shell.run_command("crawl", "--pseudonymize", *WIDE_SCOPE, "--group-rollups")
    assert [entry["change"] for entry in read_history(shell.output_directory)] == ["updated"]
    assert_equals_fresh_crawl(shell, *WIDE_SCOPE, "--group-rollups")
    shell.run_command("verify")

    # The user stays known without the index, and an idle run has nothing to rewrite.
    delete_index(shell)
    identity_log = (shell.output_directory / IDENTITY_LOG_FILE).read_bytes()
    shell.run_command("crawl", "--pseudonymize", *NARROW_SCOPE, "--group-rollups")
    assert_equals_fresh_crawl(shell)
    assert len(read_history(shell.output_directory)) == 1
    assert (shell.output_directory / IDENTITY_LOG_FILE).read_bytes() == identity_log


def test_merge_replaces_users_of_other_shards_and_needs_key(shell, gitlab, issue):
    world = gitlab.world
    for name in "abc":
        world.add_row("users", username=f"zq{name}")
        world.ensure_project(f"zq{name}/tool")
        project = world.ensure_project(f"team-{name}/lib", forkedFrom=world.find_area("acme/app"))
        world.add_row("issues", project, description=f"zqa/tool zqb/tool zqc/tool {NAME}; @team-a @team-b @team-c")
    for shard in (1, 2):
        shell.run_command("crawl", "--pseudonymize", "--shard", f"{shard}/2", "--output", f"shards/{shard}")
    assert find_leaks(shell.working_directory / "shards/2")
    (shell.working_directory / "other.key").write_text("another-key-of-enough-length")
    for key_file in ("other.key", "lost.key"):
        result = shell.run_command("merge", "shards", "--pseudonym-key-file", key_file, expected_exit_code=2)
        assert "--pseudonym-key-file" in result.stderr
    shell.run_command("merge", "shards")
    assert_equals_fresh_crawl(shell)
    assert read_records(shell.output_directory / "team-a/lib/projects.jsonl")[0]["forkedFrom"]["fullPath"] == "acme/app"
    world.transfer_area(world.find_area("zqa/tool"), world.ensure_group("acme"))
    shell.run_command("crawl", "--pseudonymize")
    assert find_leaks(shell.output_directory) == []


@pytest.mark.slow
@pytest.mark.parametrize("loses_index", [False, True])
def test_killed_crawl_ends_with_same_records_and_no_history(shell, gitlab, issue, loses_index):
    shell.run_command("crawl", "--pseudonymize", *NARROW_SCOPE)
    arguments, kill_count = ("crawl", "--pseudonymize", *WIDE_SCOPE), 0
    directories = {path: path.with_name("backup") for path in (shell.output_directory, shell.home_directory)}
    for directory, backup in directories.items():
        shutil.copytree(directory, backup)
    for fsync_count in range(5 * loses_index, 1000, 11):
        result = shell.start_command(*arguments, setup_function=partial(kill_at_fsync, fsync_count)).wait()
        if result.exit_code != -signal.SIGKILL:
            break
        kill_count += 1
        if loses_index:
            delete_index(shell)
        shell.run_command(*arguments)
        assert_equals_fresh_crawl(shell, *WIDE_SCOPE)
        assert read_history(shell.output_directory) == []
        shell.run_command("verify", "--offline")
        for directory, backup in directories.items():
            shutil.rmtree(directory)
            shutil.copytree(backup, directory)
    assert kill_count > 5


@pytest.mark.slow
def test_old_mirror_loses_leaks_in_next_sync_and_keeps_pseudonyms(shell, gitlab, issue, run_old):  # noqa: F811
    run_old("crawl", "--pseudonymize")
    gitlab.world.update_row(issue, title="Edited")
    run_old("crawl", "--pseudonymize")
    users = read_records(shell.output_directory / "users.jsonl")
    assert {leak.partition(":")[0] for leak in find_leaks(shell.output_directory)} >= {"history.jsonl", "commits.jsonl"}
    assert "fetched only changes" in shell.run_command("sync", "--pseudonymize").stderr
    assert find_leaks(shell.output_directory) == []
    assert read_records(shell.output_directory / "users.jsonl") == [user | {"human": ANY} for user in users]
    shell.run_command("verify")
