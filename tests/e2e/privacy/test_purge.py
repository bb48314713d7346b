"""Tests `copima purge`. All purged test data contains "zq"."""

import json
import shutil
import signal
from functools import partial

import duckdb
import pytest
from e2e.git.repositories import start_git_server
from e2e.privacy.canary import BRANCH, EMAIL, NAME, USERNAME, add_canary_user
from e2e.privacy.test_pseudonyms import add_canary_to_every_resource
from e2e.resources.factories import FACTORIES
from e2e.scrapy_project.support import enable_pipelines, run_crawl, run_sync
from e2e.storage.support import HOUR, read_history
from fault_injection import kill_at_fsync
from harness import read_record_lines, read_records

from copima.demo import ADMIN_TOKEN
from copima.gitlab.resources import RESOURCES

SECRET = "zq-4f9c2a7d81b3"


def find_copies(shell, text=b"zq"):
    """Return the paths that contain `text`, in the mirror and in the home directory's caches and state."""
    paths = [path for root in (shell.output_directory, shell.home_directory) for path in root.rglob("*")]
    matches = (p for p in paths if text in (p.name.encode() + (p.read_bytes() if p.is_file() else b"")).lower())
    # The hashes in a database can contain any two bytes.
    return sorted(str(path) for path in matches if ".sqlite" not in path.name or len(text) > 2)


def read_feed(shell, after=0):
    return list(map(json.loads, shell.run_command("changes", "--after", after).stdout.splitlines()))


def read_activity_lines(shell):
    """Return the record lines without those of projects, which any activity changes."""
    return {name: lines for name, lines in read_record_lines(shell.output_directory).items() if "projects" not in name}


def assert_purge_lasts(shell, *options):
    lines = read_activity_lines(shell)
    for command in (None, "sync", "crawl"):
        if command:
            shell.run_command(command, *options)
        assert find_copies(shell) + find_copies(shell, USERNAME.encode()) + find_copies(shell, SECRET.encode()) == []
        assert read_activity_lines(shell) == lines
    shell.run_command("verify")


@pytest.fixture
def project(gitlab):
    project = gitlab.world.ensure_project("acme/app")
    gitlab.world.push_commit(project)
    gitlab.world.add_row("notes", gitlab.world.add_row("issues", project))
    return project


@pytest.mark.slow
def test_purged_issue_leaves_files_history_feed_and_cache_and_does_not_return(shell, gitlab, project):
    world, options = gitlab.world, ("--with", "attachments,state_events", "--group-rollups")
    upload = world.add_row("attachments", project)
    issue = world.add_row("issues", project, title="zq", description=upload["link"])
    note, deleted_note = (world.add_row("notes", issue, body=SECRET) for _ in range(2))
    world.add_row("state_events", issue)
    shell.run_command("crawl", *options)
    world.update_row(issue, title="zq again")
    world.delete_row(deleted_note)
    world.clock.advance_time(3 * HOUR)
    shell.run_command("crawl", *options)
    shell.run_command("query", "SELECT count(*) FROM notes")
    cursor, lines = read_feed(shell)[-1]["sequence"], read_record_lines(shell.output_directory)

    expected_counts = "2 history, 1 issues, 1 notes, 1 state_events, 1 attachments"
    assert expected_counts in shell.run_command("purge", "acme/app#2", "--dry-run").stdout
    assert read_record_lines(shell.output_directory) == lines
    assert "copima load" in shell.run_command("purge", f"{gitlab.url}/acme/app/-/issues/2").stdout
    shell.run_command("verify")
    assert not (shell.output_directory / "acme/app/@attachments").exists()
    assert not list(shell.home_directory.rglob("*.parquet"))
    assert len(read_records(shell.output_directory / "acme/app/notes.jsonl")) == 1
    assert {("delete", issue.id), ("delete", note.id)} <= {
        (each["operation"], each["key"]) for each in read_feed(shell)
    }
    assert read_feed(shell)[-1]["sequence"] > cursor
    world.add_row("notes", issue, body="zq later")
    assert_purge_lasts(shell, *options)


@pytest.mark.parametrize("is_pseudonymized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_purged_user_leaves_every_record_and_does_not_return(shell, gitlab, project, is_pseudonymized):
    world, options = gitlab.world, ["--pseudonymize"] * is_pseudonymized
    world.user, account = add_canary_user(world), world.user
    issue = world.add_row("issues", project, title="Kept", description=f"@{USERNAME}, {NAME} <{EMAIL}>, {BRANCH}")
    for resource, owner in (("reactions", issue), ("members", project), ("issues", world.ensure_project("zqann/own"))):
        world.add_row(resource, owner)
    for branch in ("main", BRANCH, BRANCH.capitalize()):
        world.push_commit(project, branch, message=f"Merge branch '{BRANCH}'\n\nSigned-off-by: {NAME} <{EMAIL}>")
    world.user = account
    world.clock.advance_time(3 * HOUR)
    shell.run_command("crawl", *options)
    author = read_records(shell.output_directory / "acme/app/issues.jsonl")[-1]["author"]

    shell.run_command("purge", "--user", f"@{USERNAME.upper()}")
    stored = read_records(shell.output_directory / "acme/app/issues.jsonl")[-1]
    assert (stored["title"], stored["author"], stored["awardEmoji"]) == ("Kept", None, [])
    assert stored["description"] == "@[purged], [purged] <[purged]>, [purged]/fix"
    assert len(read_records(shell.output_directory / "acme/app/branches.jsonl")) == 3
    assert "start again" in shell.run_command("changes", "--after", 1, expected_exit_code=2).stderr
    assert stored in [each["record"] for each in read_feed(shell)]
    world.ensure_project("zqann/later")
    assert_purge_lasts(shell, *options)
    assert find_copies(shell, author["username"].encode()) == []


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--contributions",)])
def test_purged_user_leaves_every_resource(shell, gitlab, options):
    areas = add_canary_to_every_resource(gitlab.world, f"@{USERNAME} ({NAME}) <{EMAIL}>: {gitlab.url}/{USERNAME}")
    shell.set_server(gitlab, ADMIN_TOKEN)
    resources = ",".join(name for name in FACTORIES if RESOURCES[name].is_optional and not RESOURCES[name].is_raw)
    shell.run_command("crawl", "--with", resources)
    shell.run_command("purge", "--user", EMAIL, "--user", "zq_blocked", *options)
    issue_ids = [each["id"] for each in read_records(shell.output_directory / "acme/app/issues.jsonl")]
    assert (areas.issue.id in issue_ids) == (not options)
    assert_purge_lasts(shell, "--with", resources)


@pytest.mark.slow
def test_purged_text_commit_branch_and_group_do_not_return(shell, gitlab, project):
    world, options = gitlab.world, ("--with", "files,commit_diffs")
    world.add_row("issues", project, title="Kept", description=f"TOKEN={SECRET}")
    world.push_commit(project, files={"config/key.txt": SECRET.encode()})
    world.push_commit(project, files={"private.txt": b"zq content"})
    shas = [world.push_commit(project, message="zq message") for _ in range(2)]
    world.push_commit(project, "zq-branch")
    world.push_commit(world.ensure_project("acme/zq/lib"), "zq-topic")
    world.clock.advance_time(3 * HOUR)
    shell.run_command("crawl", *options)
    (secret_file := shell.working_directory / "secret.txt").write_bytes(f"\ufeff {SECRET}\r\n\r\n".encode())
    references = [*(f"acme/app@{sha[:10]}" for sha in shas), "acme/app:branches:zq-branch", "ACME/zq/"]
    references.append("acme/app:files:private.txt")
    assert SECRET not in shell.run_command("purge", "--text-from", secret_file, *references).stdout
    assert read_records(shell.output_directory / "acme/app/issues.jsonl")[-1]["description"] == "TOKEN=[purged]"
    world.ensure_project("acme/zq/later")
    assert_purge_lasts(shell, *options)
    world.push_commit(project, files={"copy.env": f"TOKEN={SECRET}\n".encode()})
    shell.run_command("sync")
    assert find_copies(shell) == []


@pytest.mark.slow
def test_history_only_purge_keeps_current_version_and_later_updates(shell, gitlab, project):
    issue = gitlab.world.add_row("issues", project, description=SECRET)
    for description in ("Edited", "Edited again"):
        shell.run_command("crawl")
        gitlab.world.update_row(issue, description=description)
    shell.run_command("purge", issue.id, "--history-only")
    assert find_copies(shell) == []
    shell.run_command("crawl")
    assert [entry["record"]["description"] for entry in read_history(shell.output_directory)] == ["Edited"]
    assert read_feed(shell)[-1]["record"]["description"] == "Edited again"


@pytest.mark.slow
def test_killed_purge_blocks_crawl_until_it_is_finished(shell, gitlab, project):
    user = add_canary_user(gitlab.world)
    gitlab.world.add_row("issues", gitlab.world.ensure_project("zqann/own"), author=user)
    gitlab.world.add_row("issues", project, author=user)
    gitlab.world.push_commit(project, BRANCH)
    shell.run_command("crawl")
    shutil.copytree(shell.output_directory, backup := shell.working_directory / "backup")
    arguments, pending_count = ("purge", "--user", USERNAME), 0
    for fsync_count in range(2, 1000, 5):
        result = shell.start_command(*arguments, setup_function=partial(kill_at_fsync, fsync_count)).wait()
        if result.exit_code != -signal.SIGKILL:
            break
        if "Nothing is named" not in shell.run_command("purge", "--dry-run", expected_exit_code=None).stderr:
            pending_count += 1
            if pending_count == 1:
                assert "was interrupted" in shell.run_command("sync", expected_exit_code=2).stderr
            shell.run_command("purge")
        elif find_copies(shell):
            shell.run_command(*arguments)
        assert find_copies(shell) == []
        shell.run_command("verify", "--offline")
        shutil.rmtree(shell.output_directory)
        shutil.copytree(backup, shell.output_directory)
    assert pending_count > 3


def test_record_and_project_that_new_pipeline_drops_leave_no_history(shell, gitlab, project):
    world = gitlab.world
    issue = world.add_row("issues", project, title="zq", confidential=True)
    note = world.add_row("notes", issue, body="zq")
    world.add_row("issues", world.ensure_project("acme/zq"))
    run_crawl(shell)
    world.update_row(issue, title="zq again")
    world.delete_row(note)
    run_sync(shell)
    run_crawl(shell, *enable_pipelines(DropConfidential=100, DropMatching=300), DROP="acme/zq")
    assert find_copies(shell) == []
    assert ("delete", issue.id) in {(each["operation"], each["key"]) for each in read_feed(shell)}


@pytest.mark.slow
def test_next_load_deletes_purged_record_and_its_history(shell, gitlab, project):
    issue = gitlab.world.add_row("issues", project, title="zq")
    shell.run_command("crawl")
    gitlab.world.update_row(issue, title="zq again")
    shell.run_command("crawl")

    def count_loaded_copies():
        shell.run_command("load", "duckdb", DESTINATION__DUCKDB__CREDENTIALS=shell.working_directory / "copy.duckdb")
        with duckdb.connect(shell.working_directory / "copy.duckdb") as database:
            tables = database.sql("SELECT schema_name, table_name FROM duckdb_tables()").fetchall()
            return sum(repr(database.table(".".join(table)).fetchall()).count("zq") for table in tables)

    assert count_loaded_copies()
    shell.run_command("purge", issue.id)
    assert (count_loaded_copies(), find_copies(shell, b"zq again")) == (0, [])


@pytest.mark.slow
def test_merge_applies_purge_of_one_shard_to_all(shell, gitlab, project):
    for name in "abcd":
        gitlab.world.add_row("issues", gitlab.world.ensure_project(f"team-{name}/lib"), description=SECRET)
    for shard in (1, 2):
        shell.run_command("crawl", "--shard", f"{shard}/2", "--output", f"shards/{shard}")
    (secret_file := shell.working_directory / "secret.txt").write_text(SECRET)
    shell.run_command("purge", "--text-from", secret_file, "--output", "shards/1")
    shell.run_command("merge", "shards")
    assert_purge_lasts(shell)


@pytest.mark.slow
def test_purge_names_kept_repository_and_deletes_it_with_its_project(tmp_path):
    with start_git_server(tmp_path) as server:
        shell, repository = server.shell, server.add_repository()
        shas = [repository.add_commit({name: b"1\n"}) for name in ("first", "zq", "last")]
        repository.publish_commits()
        shell.run_command("crawl", "--with", "repositories,commit_files")
        assert (
            "repositories.jsonl describes compressed files" in shell.run_command("purge", f"acme/app@{shas[1]}").stdout
        )
        shas.append(repository.add_commit({"later": b"1\n"}))
        repository.publish_commits()
        shell.run_command("sync")
        directory = shell.output_directory / "acme/app"
        assert {each["id"] for each in read_records(directory / "commits.jsonl")} == set(shas) - {shas[1]}
        assert {each["path"] for each in read_records(directory / "commit_files.jsonl")} == {"first", "last", "later"}
        (report := shell.output_directory / "@omissions.yaml").write_text("notStored: {designs: [acme, acme/app]}")
        shell.run_command("purge", "acme/app")
        assert report.read_text() == "notStored:\n  designs:\n  - acme\n"
        shell.run_command("sync")
        assert not directory.exists() and not list(shell.output_directory.rglob("HEAD"))
        shell.run_command("verify")
