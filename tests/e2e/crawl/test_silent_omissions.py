"""GitLab returns some lists empty or short, with no error. An empty list means "none" only with evidence."""

import pytest
from fakes.oracle import assert_mirror_matches_server
from harness import read_gaps, read_keys, read_records

from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, FakeResponse
from copima.demo.clock import DAY


def get_gap_reasons(shell, *resources):
    matching_gaps = (gap for gap in read_gaps(shell.output_directory) if gap["resource"] in resources)
    return {(gap["fullPath"], gap["resource"]): gap["reason"] for gap in matching_gaps}


def get_deleted_records(shell):
    entries = (entry for path in shell.output_directory.rglob("history.jsonl") for entry in read_records(path))
    return [entry["record"] for entry in entries if entry["change"] == "gone"]


@pytest.mark.parametrize("command", ["crawl", "sync"])
def test_crawl_reports_merge_requests_as_denied_for_guest_of_private_project(shell, gitlab, command):
    world = gitlab.world
    private_project = world.ensure_project("acme/private", visibility="private")
    world.ensure_project("acme/empty", visibility="internal")
    world.add_row("members", private_project, user=world.guest, level=10)
    world.add_row("merge_requests", private_project)
    for _ in range(2):
        shell.run_command(command, "--only", "merge_requests", GITLAB_TOKEN=GUEST_TOKEN)
        assert get_gap_reasons(shell, "merge_requests") == {("acme/private", "merge_requests"): "denied"}
    assert not any("/merge_requests" in request.path for request in gitlab.request_log)


def test_crawl_reports_project_members_and_user_list_as_denied_without_token(shell, gitlab):
    project = gitlab.world.ensure_project("acme/app", visibility="public")
    gitlab.world.add_row("members", project)
    group_member = gitlab.world.add_row("members", project.owner)
    shell.run_command("crawl", GITLAB_TOKEN=None)
    assert get_gap_reasons(shell, "members", "users") == {("acme/app", "members"): "denied", (None, "users"): "denied"}
    assert read_keys(shell.output_directory)["acme"]["members"] == {group_member.id}
    shell.run_command("crawl")
    assert get_gap_reasons(shell, "members", "users") == {}


def test_sync_reports_members_only_releases_as_denied_for_non_member(shell, gitlab):
    world = gitlab.world
    restricted_project, open_project = (world.ensure_project(f"acme/{name}") for name in ("restricted", "open"))
    world.push_commit(restricted_project)
    world.push_commit(open_project)
    world.add_row("releases", restricted_project)
    world.deny_field(restricted_project, "releases", "guest")
    for expected_project_count in (2, 1):
        gitlab.request_log.clear()
        shell.run_command("sync", "--only", "releases", GITLAB_TOKEN=GUEST_TOKEN)
        assert get_gap_reasons(shell, "releases") == {("acme/restricted", "releases"): "denied"}
        assert (
            len({request.path for request in gitlab.request_log if request.path.endswith("/releases")})
            == expected_project_count
        )


def test_crawl_keeps_boards_when_issues_feature_is_disabled(shell, gitlab):
    project = gitlab.world.ensure_project("acme/app")
    board = gitlab.world.add_row("boards", project)
    shell.run_command("crawl", "--only", "boards")
    gitlab.world.disable_feature(project, "issues")
    shell.run_command("crawl", "--only", "boards")
    assert get_gap_reasons(shell, "boards") == {("acme/app", "boards"): "disabled"}
    assert read_keys(shell.output_directory)["acme/app"]["boards"] == {board.id}


@pytest.fixture
def annotated_issue(gitlab):
    world = gitlab.world
    project = world.ensure_project("acme/app")
    issue = world.add_row("issues", project)
    world.add_row("issues", project)
    for _ in range(120):
        world.add_row("notes", issue)
        world.add_row("labels", project)
    world.add_row("milestones", project)
    return issue


@pytest.mark.parametrize("may_read_own_scopes", [True, False])
def test_crawl_reports_redacted_lists_for_fine_grained_token(shell, gitlab, annotated_issue, may_read_own_scopes):
    gitlab.settings.token_scopes, gitlab.settings.redacted_types = ["granular"], ["Note", "Label", "Milestone"]
    if not may_read_own_scopes:
        denial = FakeResponse(403, {"error": "insufficient_granular_scope", "error_description": "Access denied"})
        gitlab.intercept = lambda request: denial if request.path.endswith("/self") else None
    shell.run_command("crawl", "--project", "acme/app", "--only", "notes,labels,milestones,releases")
    project_gaps = [gap for gap in read_gaps(shell.output_directory, "denied") if gap["fullPath"] == "acme/app"]
    assert sorted((gap["resource"], gap["key"]) for gap in project_gaps) == [
        ("labels", None),
        ("milestones", None),
        ("notes", annotated_issue.id),
    ]
    assert all("fine-grained" in gap["detail"] for gap in project_gaps)


@pytest.mark.slow
def test_sync_deletes_nothing_with_fine_grained_token_and_recovers_without(shell, gitlab, annotated_issue):
    shell.run_command("sync")
    gitlab.settings.token_scopes, gitlab.settings.redacted_types = ["granular"], ["Note", "Label", "Milestone"]
    gitlab.world.add_row("notes", annotated_issue)
    shell.run_command("crawl")
    assert get_deleted_records(shell) == []
    gitlab.world.clock.advance_time(DAY)
    shell.run_command("sync")
    gitlab.settings.token_scopes, gitlab.settings.redacted_types = ["read_api"], []
    shell.run_command("sync")
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert [gap for gap in read_gaps(shell.output_directory) if gap["_area"]] == []
    shell.run_command("crawl")
    assert read_gaps(shell.output_directory) == []


def test_crawl_stores_every_record_for_fine_grained_token_with_all_permissions(shell, tiny_gitlab):
    tiny_gitlab.settings.token_scopes = ["granular"]
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)
    assert not [
        gap for gap in read_gaps(shell.output_directory) if gap["resource"] in ("notes", "labels") and gap["fullPath"]
    ]


@pytest.mark.parametrize("scopes", [["read_api"], ["read_api", "admin_mode"]])
def test_gaps_name_admin_mode_scope_only_when_token_lacks_it(shell, gitlab, scopes):
    gitlab.settings.admin_mode, gitlab.settings.token_scopes = True, scopes
    gitlab.world.push_commit(gitlab.world.ensure_project("user1/private", visibility="private"))
    gitlab.world.ensure_group("acme")
    shell.run_command("crawl", "--private-user-fields", GITLAB_TOKEN=ADMIN_TOKEN)
    expected_resources = {"branches", "tags", "commits", "tree", "audit_events", "users"}
    assert {gap["resource"] for gap in read_gaps(shell.output_directory)} == (
        set() if "admin_mode" in scopes else expected_resources
    )
    assert all(gap["reason"] == "denied" and "admin_mode" in gap["detail"] for gap in read_gaps(shell.output_directory))


def test_sync_fetches_rows_that_arrive_after_crawl_during_import(shell, gitlab):
    world = gitlab.world
    project = world.ensure_project("acme/app", importStatus="started")
    issue = world.add_row("issues", project, createdAt="2020-01-01T00:00:00Z")
    options = ("--with", "state_events")
    shell.run_command("sync", *options)
    assert get_gap_reasons(shell, "notes") == {("acme/app", "notes"): "truncated"}
    notes = [world.add_row("notes", issue) for _ in range(60)]
    event = world.add_row("state_events", issue)
    issue.fields["updatedAt"], project.fields["importStatus"] = issue["createdAt"], "finished"
    shell.run_command("sync", *options)
    assert read_keys(shell.output_directory)["acme/app"]["notes"] == {note.id for note in notes}
    assert read_keys(shell.output_directory)["acme/app"]["state_events"] == {event.number}
    assert read_gaps(shell.output_directory) == []
