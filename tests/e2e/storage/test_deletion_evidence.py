"""A record is moved to the history as `gone` only with evidence that it is deleted."""

import shutil

import pytest
from e2e.storage.support import DAY, HOUR, back_up_world, count_deletions, read_files, read_history, read_status
from fakes.oracle import assert_mirror_matches_server
from harness import read_gaps, read_keys, read_record_lines, read_records

from copima.demo import ADMIN_TOKEN, USER_TOKEN, World


def test_sync_refuses_another_instance_at_the_same_url(shell, gitlab, app):
    shell.run_command("crawl", "--files")
    files, gitlab.world = read_files(shell.output_directory), World()
    gitlab.world.clock.advance_time(30 * DAY)
    for path in ("acme/app", "new/tool", "new/site"):
        gitlab.world.add_row("issues", gitlab.world.ensure_project(path))
    for command in ("sync", "crawl"):
        assert "is not the instance" in shell.run_command(command, "--confirm-removals", expected_exit_code=2).stderr
    assert read_files(shell.output_directory) == files


def test_sync_detects_a_restored_server_whose_new_project_reuses_an_id(shell, gitlab, app):
    backup = back_up_world(gitlab.world)
    lost_project = gitlab.world.ensure_project("acme/lost", visibility="private")
    lost_issue = gitlab.world.add_row("issues", lost_project, title="Lost")
    gitlab.world.update_row(app.get_list("issues")[0], title="Reverted later")
    shell.run_command("crawl")
    gitlab.world = backup
    backup.clock.advance_time(HOUR)
    assert backup.ensure_project("acme/new").id == lost_project.id
    assert "restored from a backup" in shell.run_command("sync").stderr
    assert_mirror_matches_server(shell.output_directory, gitlab)
    removed_issues = read_records(shell.output_directory / f"@removed/{lost_project.number}/issues.jsonl.old")
    assert [issue["id"] for issue in removed_issues] == [lost_issue.id]
    assert not (shell.output_directory / "acme/new/history.jsonl").exists()


def test_sync_detects_a_restored_server_by_reverted_edits_alone(shell, gitlab, app):
    backup = back_up_world(gitlab.world)
    for issue in (app.get_list("issues")[0], gitlab.world.get_rows("issues")[-1]):
        gitlab.world.update_row(issue, title="Reverted later")
    shell.run_command("crawl")
    gitlab.world = backup
    backup.clock.advance_time(HOUR)
    assert "restored from a backup" in shell.run_command("sync").stderr
    assert_mirror_matches_server(shell.output_directory, gitlab)


@pytest.mark.slow
@pytest.mark.parametrize("loses_index", [False, True])
def test_new_account_detects_deletion_of_records_that_it_has_returned(shell, gitlab, app, loses_index):
    world = gitlab.world
    world.tokens["bot-token"] = world.add_row("users", role="user")
    shell.run_command("crawl")
    shell.run_command("crawl", GITLAB_TOKEN="bot-token")
    if loses_index:
        shutil.rmtree(shell.output_directory / ".copima")
    for issue in app.get_list("issues")[:3]:
        world.delete_row(issue)
    shell.run_command("crawl", GITLAB_TOKEN="bot-token")
    assert count_deletions(shell.output_directory) == {"issues": 3, "notes": 3}


def test_new_account_reports_records_that_it_has_never_returned_as_unverified(shell, gitlab, app):
    world = gitlab.world
    world.tokens["bot-token"] = world.add_row("users", role="user")
    shell.run_command("crawl")
    world.delete_row(app.get_list("issues")[0])
    shell.run_command("crawl", GITLAB_TOKEN="bot-token")
    assert not count_deletions(shell.output_directory)
    assert read_status(shell)["coverage"]["issues"] == {"unverified": 1, "complete": 5}
    shell.run_command("crawl")
    assert count_deletions(shell.output_directory) == {"issues": 1, "notes": 1}
    assert read_status(shell)["coverage"]["issues"] == {"complete": 6}


def empty_issue_lists(value):
    if isinstance(value, dict):
        if any("/Issue/" in str(node.get("id")) for node in value.get("nodes") or () if node):
            value["nodes"] = []
        if value.get("count") == 6:
            value["count"] = 0
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        empty_issue_lists(child)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "response_count"), [("crawl", 1), ("sync", 1), ("crawl", 1000)])
@pytest.mark.parametrize("substring", ["count", "title"])
def test_empty_graphql_response_deletes_nothing(shell, gitlab, app, command, response_count, substring):
    shell.run_command("crawl")
    stored, remaining_responses = read_record_lines(shell.output_directory), iter(range(response_count))

    def return_empty_lists(call):
        if "issues(" in call.query and substring in call.query and next(remaining_responses, None) is not None:
            empty_issue_lists((response := gitlab.build_response(call)).body)
            return response
        return None

    gitlab.intercept = return_empty_lists
    shell.run_command(command, expected_exit_code=int(response_count > 1))
    assert read_record_lines(shell.output_directory) == stored


def test_crawl_deletes_nothing_after_demotion_to_guest(shell, gitlab, app):
    world = gitlab.world
    world.add_row("notes", world.add_row("issues", app, confidential=True, author=world.admin))
    shell.run_command("crawl")
    stored_keys = read_keys(shell.output_directory)
    world.user.fields["role"] = "guest"
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == stored_keys
    assert not count_deletions(shell.output_directory)


@pytest.mark.parametrize(("token", "account"), [(ADMIN_TOKEN, "admin"), (USER_TOKEN, "user")])
def test_crawl_deletes_nothing_when_account_is_demoted_during_the_run(shell, gitlab, app, token, account):
    world = gitlab.world
    world.add_row("notes", world.add_row("issues", app, confidential=True, author=world.guest))
    shell.run_command("crawl", GITLAB_TOKEN=token)
    stored_keys = read_keys(shell.output_directory)
    gitlab.intercept = lambda call: (
        getattr(world, account).fields.update(role="guest") if "issues(" in call.query else None
    )
    shell.run_command("crawl", GITLAB_TOKEN=token, expected_exit_code=1)
    assert read_keys(shell.output_directory) == stored_keys
    assert {gap["code"] for gap in read_gaps(shell.output_directory, "failed")} == {"access_changed"}


def test_crawl_keeps_inherited_members_after_the_index_is_lost(shell, gitlab, app):
    member = gitlab.world.add_row("members", app.owner)
    shell.run_command("crawl", "--inherited-members")
    shutil.rmtree(shell.output_directory / ".copima")
    shell.run_command("crawl")
    assert read_keys(shell.output_directory)["acme/app"]["members"] == {member.id}
    assert not count_deletions(shell.output_directory)


def test_scoped_sync_keeps_an_unreferenced_user_until_the_user_is_deleted(shell, gitlab, app):
    world = gitlab.world
    issue = world.add_row("issues", app, author=(author := world.add_row("users")))
    shell.run_command("crawl", "--group", "acme")
    world.delete_row(issue)
    world.update_row(author, name="Renamed")
    shell.run_command("sync")
    assert "Renamed" in {user["name"] for user in read_records(shell.output_directory / "users.jsonl")}
    world.delete_row(author)
    shell.run_command("sync")
    assert count_deletions(shell.output_directory) == {"issues": 1, "users": 1}
    assert not read_gaps(shell.output_directory)


def test_commits_beyond_the_depth_are_trimmed_and_not_gone(shell, gitlab, app):
    shell.run_command("crawl", "--commits-depth", "1")
    gitlab.world.push_commit(app)
    shell.run_command("sync")
    assert [entry["change"] for entry in read_history(shell.output_directory) if entry["resource"] == "commits"] == [
        "trimmed"
    ]


def test_sync_misses_no_change_after_the_server_clock_is_corrected(shell, gitlab, app):
    gitlab.world.clock.advance_time(3 * DAY)
    shell.run_command("crawl")
    gitlab.world.clock.advance_time(-3 * DAY)
    gitlab.world.update_row(app.get_list("issues")[0], title="Edited")
    gitlab.world.clock.advance_time(HOUR)
    shell.run_command("sync")
    assert_mirror_matches_server(shell.output_directory, gitlab)
