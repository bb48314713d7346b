"""The history is append-only, regardless of the index's state and of the user's files in the directory."""

import shutil
import signal
from functools import partial

import pytest
from e2e.storage.support import HOUR, count_deletions, read_files, read_history, read_status
from fakes.oracle import assert_mirror_matches_server
from fault_injection import kill_at_fsync
from harness import read_record_lines, read_records


def delete_issues(gitlab, app, count):
    for issue in app.get_list("issues")[:count]:
        gitlab.world.delete_row(issue)


def test_sync_keeps_history_when_another_index_has_committed(shell, gitlab, app):
    shell.run_command("crawl")
    delete_issues(gitlab, app, 5)
    shell.run_command("sync", "--state-dir", "other-state")
    gitlab.world.update_row(app.get_list("issues")[0], title="Edited")
    shell.run_command("sync")
    assert count_deletions(shell.output_directory) == {"issues": 5, "notes": 5}
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_sync_keeps_history_that_a_colleague_has_added(shell, gitlab, app):
    shell.run_command("crawl")
    without_index = shutil.ignore_patterns(".copima")
    shutil.copytree(shell.output_directory, shell.working_directory / "colleague", ignore=without_index)
    delete_issues(gitlab, app, 2)
    shell.run_command("sync", "--output", "colleague")
    shutil.copytree(
        shell.working_directory / "colleague", shell.output_directory, ignore=without_index, dirs_exist_ok=True
    )
    gitlab.world.update_row(app.get_list("issues")[0], title="Edited")
    assert "fetched only changes" in shell.run_command("sync").stderr
    assert count_deletions(shell.output_directory) == {"issues": 2, "notes": 2}
    assert_mirror_matches_server(shell.output_directory, gitlab)


@pytest.mark.slow
@pytest.mark.parametrize("fsync_count", [12, 15, 18, 21])
def test_recovery_keeps_history_when_another_index_has_committed_since_the_kill(shell, gitlab, app, fsync_count):
    shell.run_command("crawl")
    gitlab.world.update_row(app.get_list("issues")[-1], title="Edited")
    shell.run_command("sync", setup_function=partial(kill_at_fsync, fsync_count), expected_exit_code=-signal.SIGKILL)
    delete_issues(gitlab, app, 3)
    shell.run_command("sync", "--state-dir", "other-state")
    history = read_history(shell.output_directory)
    shell.run_command("sync")
    assert read_history(shell.output_directory) == history
    assert count_deletions(shell.output_directory) == {"issues": 3, "notes": 3}
    assert_mirror_matches_server(shell.output_directory, gitlab)


@pytest.mark.slow
@pytest.mark.parametrize("lost_directories", [[".copima"], [".copima", "@state"]])
def test_commands_ignore_copies_and_symlinks_in_the_mirror(shell, gitlab, app, lost_directories):
    shell.run_command("crawl")
    shutil.copytree(shell.output_directory / "acme/app", shell.output_directory / "acme/app.bak")
    (shell.output_directory / "shortcut").symlink_to("acme")
    backup = read_files(shell.output_directory / "acme/app.bak")
    delete_issues(gitlab, app, 1)
    shell.run_command("sync")
    for name in lost_directories:
        shutil.rmtree(shell.output_directory / name)
    assert read_status(shell)["records"]["issues"] == 10
    shell.run_command("sync")
    assert read_files(shell.output_directory / "acme/app.bak") == backup
    assert len(read_records(shell.output_directory / "acme/app/issues.jsonl")) == 5
    assert len(read_records(shell.output_directory / "acme/app/history.jsonl")) == 2
    assert shell.run_command("query", "SELECT count(*) FROM issues", "--format", "csv").stdout.split()[-1] == "10"
    shell.run_command("verify")


def test_project_returns_with_its_history_after_being_invisible(shell, gitlab, app):
    shell.run_command("crawl")
    delete_issues(gitlab, app, 2)
    shell.run_command("sync")
    history = read_records(shell.output_directory / "acme/app/history.jsonl")
    gitlab.world.restrict_row(app)
    shell.run_command("sync")
    assert not (shell.output_directory / "acme/app").exists()
    app.restricted_roles = ()
    shell.run_command("sync")
    assert read_records(shell.output_directory / "acme/app/history.jsonl") == history
    assert not (shell.output_directory / "@removed").exists()
    assert_mirror_matches_server(shell.output_directory, gitlab)
    shell.run_command("verify")


def test_idle_sync_rewrites_no_file_of_an_area(shell, gitlab, app):
    def list_file_versions():
        paths = (
            path for name in ("acme", "other", "@state/changes") for path in (shell.output_directory / name).rglob("*")
        )
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    shell.run_command("crawl")
    gitlab.world.clock.advance_time(HOUR)
    shell.run_command("sync")
    versions, state_lines = (
        list_file_versions(),
        (shell.output_directory / "@state/state.ndjson").read_bytes().splitlines(),
    )
    gitlab.world.clock.advance_time(HOUR)
    shell.run_command("sync")
    assert list_file_versions() == versions
    assert (shell.output_directory / "@state/state.ndjson").read_bytes().splitlines()[1:] == state_lines[1:]


@pytest.mark.parametrize(
    "name", ["progress.yaml", "gaps.jsonl", "users.jsonl", "manifest.yaml", "acme/app/issues.jsonl"]
)
def test_first_crawl_refuses_to_overwrite_a_file_of_the_user(shell, app, name):
    (shell.output_directory / name).parent.mkdir(parents=True)
    (shell.output_directory / name).write_text('{"id": 1, "mine": true}\n')
    assert name in shell.run_command("crawl", expected_exit_code=2).stderr
    assert (shell.output_directory / name).read_text() == '{"id": 1, "mine": true}\n'


def test_crawl_keeps_unrelated_files_of_the_user(shell, gitlab, app):
    gitlab.world.push_commit(app, files={"data.csv": b"theirs"})
    user_files = {"notes.txt": b"a", "acme/app/files/data.csv": b"mine", "acme/app/files/extra.csv": b"b"}
    for name, content in user_files.items():
        (shell.output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (shell.output_directory / name).write_bytes(content)
    for _ in range(2):
        shell.run_command("crawl", "--files")
        assert user_files.items() <= read_files(shell.output_directory).items()
    stored = {
        record["path"]: record["_file"] for record in read_records(shell.output_directory / "acme/app/files.jsonl")
    }
    assert (shell.output_directory / "acme/app" / stored["data.csv"]).read_bytes() == b"theirs"


def test_verify_writes_nothing_and_reports_a_cut_line_each_time(shell, app):
    shell.run_command("crawl")
    shutil.rmtree(shell.output_directory / ".copima")
    (shell.output_directory / ".lock").unlink()
    path = shell.output_directory / "acme/app/issues.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    files = read_files(shell.output_directory, ignored_names=())
    for _ in range(2):
        assert "issues.jsonl: 1 damaged" in shell.run_command("verify", "--offline", expected_exit_code=1).stdout
    shell.run_command("status")
    shell.run_command("query", "FROM issues")
    assert read_files(shell.output_directory, ignored_names=()) == files


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b"\x00\xff", b"- a list", b"{format: 2, id: 7, host: [], steps: 3}"])
def test_commands_restore_a_damaged_manifest_without_storing_identities(shell, gitlab, app, content):
    shell.run_command("crawl", "--pseudonymize")
    pseudonymized = read_record_lines(shell.output_directory)
    (shell.output_directory / "manifest.yaml").write_bytes(content)
    assert read_status(shell)["pseudonymized"]
    assert "Add --pseudonymize" in shell.run_command("crawl", expected_exit_code=2).stderr
    (shell.output_directory / "manifest.yaml").unlink()
    assert "Add --pseudonymize" in shell.run_command("crawl", expected_exit_code=2).stderr
    shell.run_command("crawl", "--pseudonymize")
    assert read_record_lines(shell.output_directory) == pseudonymized


def test_crawl_refuses_a_mirror_without_valid_manifest_and_state(shell, app):
    shell.run_command("crawl", "--pseudonymize")
    (shell.output_directory / "manifest.yaml").write_bytes(b"")
    shutil.rmtree(shell.output_directory / "@state")
    assert "restore one of them" in shell.run_command("crawl", expected_exit_code=2).stderr
    (shell.output_directory / "manifest.yaml").unlink()
    assert "is not a mirror" in shell.run_command("crawl", expected_exit_code=2).stderr
