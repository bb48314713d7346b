"""The scope of `sync`, and how `status`, `verify`, `query` and the report describe data outside it."""

import pytest
import yaml
from e2e.storage.support import HOUR, kill_at_request, read_files, read_status
from harness import read_gaps, read_keys, read_records

from copima.demo import ADMIN_TOKEN


def list_area_paths(shell):
    return set(read_keys(shell.output_directory)) - {""}


def test_all_commands_report_areas_that_a_step_has_never_fetched(shell, app):
    shell.run_command("crawl", "--group", "acme")
    assert "never had the step resources and repository" in shell.run_command("users").stderr
    status = read_status(shell)
    assert status["steps"]["resources"]["state"] == "partial"
    assert status["coverage"]["issues"] == {"never_fetched": 5, "complete": 1}
    description = "never fetched for 5 of 6 areas"
    assert description in shell.run_command("status").stdout
    assert description in shell.run_command("verify", expected_exit_code=1).stdout
    assert description in shell.run_command("query", "FROM issues").stderr
    assert "in 5 projects and 1 group" in shell.run_command("report").stderr
    shell.run_command("crawl")
    assert read_status(shell)["steps"]["resources"]["state"] == "complete"


def test_query_warns_about_a_resource_that_was_never_fetched_or_was_denied(shell, gitlab, app):
    gitlab.world.deny_field(app, "labels")
    shell.run_command("crawl")
    assert "wikis: never fetched" in shell.run_command("query", "SELECT count(*) FROM wikis").stderr
    assert "labels: denied for 1 of 8 areas" in shell.run_command("query", "FROM labels").stderr
    assert not shell.run_command("query", "FROM issues").stderr


def test_sync_updates_everything_that_earlier_crawls_have_stored(shell, gitlab, app):
    shell.run_command("crawl")
    shell.run_command("crawl", "--files", "--group-rollups", "--project", "acme/app")
    gitlab.world.push_commit(app, files={"new.txt": b"new"})
    new_issue = gitlab.world.add_row("issues", gitlab.world.ensure_project("other/project0"))
    gitlab.world.push_commit(new_issue.area)
    shell.run_command("sync")
    assert (shell.output_directory / "acme/app/files/new.txt").read_bytes() == b"new"
    assert new_issue.id in read_keys(shell.output_directory)["other"]["issues"]
    assert not (shell.output_directory / "other/project0/files").exists()


def test_refused_crawl_changes_nothing(shell, app):
    shell.run_command("crawl", "--files", "--group-rollups")
    files = read_files(shell.output_directory)
    assert (
        "has no project acme/typo" in shell.run_command("crawl", "--project", "acme/typo", expected_exit_code=2).stderr
    )
    assert read_files(shell.output_directory) == files


def test_refused_first_crawl_saves_no_scope(shell, app):
    shell.run_command("crawl", "--group", "typo", expected_exit_code=2)
    shell.run_command("crawl", "--group", "acme")
    shell.run_command("sync")
    assert not read_gaps(shell.output_directory)


@pytest.mark.slow
@pytest.mark.parametrize("substring", ["projects(", "issues("])
def test_killed_unscoped_crawl_leaves_the_saved_scope(shell, gitlab, app, substring):
    shell.run_command("crawl", "--group", "acme")
    kill_at_request(shell, gitlab, lambda call: substring in call.query, "crawl")
    shell.run_command("sync")
    assert {path for path, keys in read_keys(shell.output_directory).items() if "issues" in keys} == {"acme/app"}


def test_sync_uses_the_scope_of_a_first_crawl_that_was_killed_during_discovery(shell, gitlab, app):
    kill_at_request(shell, gitlab, lambda call: "descendantGroups" in call.query, "crawl", "--group", "acme")
    shell.run_command("sync")
    assert list_area_paths(shell) == {"acme", "acme/app"}


@pytest.mark.parametrize("options", [(), ("--group", "other")])
def test_pseudonymized_sync_keeps_the_exclusions(shell, app, options):
    shell.run_command("crawl", "--pseudonymize", "--group", "other", "--exclude", "other/project0")
    shell.run_command("sync", "--pseudonymize", *options)
    assert list_area_paths(shell) == {"other", *(f"other/project{index}" for index in range(1, 5))}
    assert not any(b"project0" in content for content in read_files(shell.output_directory).values())
    shell.run_command("verify")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--group", "other")])
def test_exclusion_follows_a_renamed_project_or_group(shell, gitlab, app, options):
    world = gitlab.world
    shell.run_command("crawl", *options, "--exclude", "other/project0")
    world.rename_area(world.ensure_project("other/project0"), "project0-deletion_scheduled-7")
    shell.run_command("sync")
    world.rename_area(world.ensure_group("other"), "renamed")
    shell.run_command("sync")
    assert "renamed/project1" in list_area_paths(shell)
    assert not any("project0" in path for path in list_area_paths(shell))


def test_exclusion_that_matches_nothing_is_reported(shell, app):
    assert (
        "--exclude other/typo matches no group or project"
        in shell.run_command("areas", "--exclude", "other/typo").stderr
    )


def test_personal_namespace_can_be_named_and_excluded(shell, gitlab, app):
    username = gitlab.world.user["username"]
    gitlab.world.ensure_project(f"{username}/dotfiles")
    gitlab.world.ensure_project(f"acme/{username}/similar")
    shell.run_command("areas", "--group", f"{gitlab.url}/{username.upper()}")
    assert list_area_paths(shell) == {f"{username}/dotfiles"}
    shell.run_command("areas", "--exclude", username, "--output", "rest")
    assert not (shell.working_directory / "rest" / username).exists()


def test_scope_applies_to_the_audit_events_of_the_instance(shell, gitlab, app):
    world = gitlab.world
    events = [world.add_row("audit_events", world.ensure_group(path)) for path in ("acme", "other")]
    world.add_row("instance_audit_events")
    shell.run_command("crawl", "--group", "acme", "--with", "all", GITLAB_TOKEN=ADMIN_TOKEN)
    stored_ids = [event["id"] for event in read_records(shell.output_directory / "instance_audit_events.jsonl")]
    assert stored_ids == [event["id"] for event in read_records(shell.output_directory / "acme/audit_events.jsonl")]
    assert len(stored_ids) == len(events) - 1


def test_projects_from_accepts_the_csv_that_query_writes(shell, app):
    shell.run_command("areas")
    sql = "SELECT name, fullPath, description FROM projects WHERE fullPath LIKE 'acme/%'"
    (shell.working_directory / "sample.csv").write_text(shell.run_command("query", sql, "--format", "csv").stdout)
    shell.run_command("areas", "--projects-from", "sample.csv", "--output", "sample")
    assert set(read_keys(shell.working_directory / "sample")) == {"", "acme/app"}


def test_sync_without_token_is_refused_on_a_mirror_made_with_one(shell, gitlab, app):
    shell.run_command("crawl")
    for command in ("sync", "verify"):
        assert "--anonymous" in shell.run_command(command, GITLAB_TOKEN="", expected_exit_code=2).stderr
    shell.run_command("sync", "--anonymous", GITLAB_TOKEN="")
    assert len(read_keys(shell.output_directory)["acme/app"]["issues"]) == 6


@pytest.mark.slow
@pytest.mark.parametrize("command", [("sync",), ("verify",), ("verify", "--sample", "1")])
def test_token_goes_to_the_host_in_the_manifest_only_if_it_was_used_there(shell, gitlab, app, command):
    shell.run_command("crawl")
    gitlab.world.clock.advance_time(HOUR)
    shell.run_command(*command, GITLAB_HOST=None)
    gitlab.request_log.clear()
    assert (
        f"--host {gitlab.url}"
        in shell.run_command(*command, GITLAB_HOST=None, GITLAB_TOKEN=ADMIN_TOKEN, expected_exit_code=2).stderr
    )
    manifest = yaml.safe_load((shell.output_directory / "manifest.yaml").read_text())
    (shell.output_directory / "manifest.yaml").write_text(yaml.safe_dump(manifest | {"host": f"{gitlab.url}/other"}))
    shell.run_command(*command, GITLAB_HOST=None, expected_exit_code=2)
    assert not gitlab.request_log
