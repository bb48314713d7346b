"""Migration of the mirrors, jobs and account stores of format 1, which the tests create by running that release."""

import shutil
import signal
import subprocess
import tarfile
from io import BytesIO

import pytest
import yaml
from e2e.service.installation import install_package
from e2e.storage.support import HOUR, count_deletions, read_files, read_history, read_status
from fakes.oracle import assert_mirror_matches_server
from harness import CHECKOUT_DIRECTORY, read_record_lines, read_records

from copima.demo import GUEST_TOKEN, USER_TOKEN

pytestmark = pytest.mark.slow
FORMAT_1_COMMIT = "a7bd04a"


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", FORMAT_1_COMMIT], cwd=CHECKOUT_DIRECTORY, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"the Git history does not contain {FORMAT_1_COMMIT}")
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as tar:
        tar.extractall(directory / "source", filter="data")
    return install_package(directory / "source", directory / "venv")


@pytest.fixture
def start_old(shell, old_python):
    def start_command(*arguments, **variables):
        environment = {name: value for name, value in (shell.environment | variables).items() if value is not None}
        command = [old_python, "-m", "copima", *arguments]
        return subprocess.Popen(
            command, cwd=shell.working_directory, env=environment, stderr=subprocess.PIPE, text=True
        )

    return start_command


@pytest.fixture
def run_old(start_old):
    def run_command(*arguments, **variables):
        with start_old(*arguments, **variables) as process:
            stderr = process.communicate(timeout=120)[1]
        assert process.returncode == 0, stderr

    return run_command


@pytest.fixture
def server(tiny_gitlab):
    tiny_gitlab.world.clock.advance_time(3 * HOUR)
    return tiny_gitlab


def list_fetched_resources(shell):
    return yaml.safe_load((shell.output_directory / "progress.yaml").read_text())["resources"].keys()


def test_old_mirror_opens_read_only_and_first_sync_is_incremental(shell, server, run_old):
    world = server.world
    run_old("crawl", "--with", "all", "--files", "--group-rollups")
    world.delete_row(world.get_rows("issues")[0])
    run_old("crawl", "--with", "all", "--files", "--group-rollups")
    files, history = read_files(shell.output_directory, ignored_names=()), read_history(shell.output_directory)
    assert read_status(shell)["records"]["issues"] == len(world.get_rows("issues"))
    assert shell.run_command("query", "SELECT count(*) FROM issues", "--format", "csv").stdout.split()[-1] == str(
        len(world.get_rows("issues"))
    )
    shell.run_command("verify")
    assert read_files(shell.output_directory, ignored_names=()) == files

    server.request_log.clear()
    assert "fetched only changes" in shell.run_command("sync").stderr
    assert list_fetched_resources(shell).isdisjoint(["issues", "jobs", "commits", "commit_diffs", "job_logs", "files"])
    assert not any(call.path.endswith(("/diff", "/trace", "/tree")) for call in server.request_log)
    assert count_deletions(shell.output_directory)["issues"] == 1
    assert all(entry in read_history(shell.output_directory) for entry in history)
    assert not (shell.output_directory / ".copima/registry.sqlite").exists()

    world.delete_row(world.get_rows("issues")[0])
    shell.run_command("sync")
    assert count_deletions(shell.output_directory)["issues"] == 2
    shell.run_command("verify")
    shell.run_command("crawl", "--with", "all", "--files", "--group-rollups")
    shell.run_command("crawl", "--with", "all", "--files", "--group-rollups", "--output", "fresh")
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "fresh")


def test_old_mirror_without_registry_keeps_its_scope_and_records(shell, server, run_old):
    group_path = server.world.get_rows("groups")[0]["fullPath"]
    run_old("crawl", "--group", group_path)
    shutil.rmtree(shell.output_directory / ".copima")
    status = read_status(shell)
    assert status["coverage"]["issues"].keys() == {"complete"}
    shell.run_command("sync")
    assert read_status(shell)["records"] == status["records"]
    assert not count_deletions(shell.output_directory)
    shell.run_command("verify")


def test_old_mirror_of_two_accounts_keeps_what_each_may_delete(shell, server, run_old):
    run_old("crawl")
    run_old("crawl", GITLAB_TOKEN=GUEST_TOKEN)
    for token in (GUEST_TOKEN, USER_TOKEN):
        shell.run_command("crawl", GITLAB_TOKEN=token)
    assert not count_deletions(shell.output_directory)
    server.world.delete_row(server.world.get_rows("issues")[0])
    shell.run_command("crawl")
    assert count_deletions(shell.output_directory)["issues"] == 1


@pytest.mark.parametrize("request_count", [4, 15, 30])
def test_old_killed_job_is_completed(shell, server, start_old, request_count):
    with start_old("crawl", "--concurrency", "2") as process:
        server.intercept = lambda call: process.kill() if len(server.request_log) == request_count else None
        assert process.wait(120) == -signal.SIGKILL
    server.intercept = None
    shell.run_command("status")
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, server)
    assert not count_deletions(shell.output_directory)
    shell.run_command("verify")


def test_old_pseudonymized_mirror_keeps_its_pseudonyms_and_scope(shell, server, run_old):
    scope = (
        "--group",
        server.world.get_rows("groups")[0]["fullPath"],
        "--exclude",
        server.world.get_rows("projects")[0]["fullPath"],
    )
    run_old("crawl", "--pseudonymize", *scope)
    users, record_counts = read_records(shell.output_directory / "users.jsonl"), read_status(shell)["records"]
    assert "--group and --exclude again" in shell.run_command("sync", "--pseudonymize", expected_exit_code=2).stderr
    assert "--exclude again" in shell.run_command("sync", "--pseudonymize", *scope[:2], expected_exit_code=2).stderr
    assert "fetched only changes" in shell.run_command("sync", "--pseudonymize", *scope).stderr
    assert list_fetched_resources(shell).isdisjoint(["issues", "jobs", "commits"])
    shell.run_command("sync", "--pseudonymize")
    # Format 1 did not request the field `human`.
    synced_users = read_records(shell.output_directory / "users.jsonl")
    assert [{name: user[name] for name in user if name != "human"} for user in synced_users] == users
    assert read_status(shell)["records"] == record_counts


def test_old_shards_merge_and_sync_incrementally(shell, server, run_old):
    for index in (1, 2):
        run_old("crawl", "--shard", f"{index}/2", "--output", f"shards/{index}")
    assert "has no checksums" not in shell.run_command("merge", "shards").stderr
    assert "fetched only changes" in shell.run_command("sync").stderr
    assert list_fetched_resources(shell).isdisjoint(["issues", "jobs", "commits"])
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, server)


def test_old_account_store_signs_in(shell, server, run_old):
    run_old("account", "add", "work", "--host", server.url)
    shell.run_command("areas", "--account", "work", GITLAB_TOKEN=None, GITLAB_HOST=None)
    assert {call.token for call in server.request_log} == {USER_TOKEN}
