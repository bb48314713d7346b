"""Issues and epics on a server that offers them only as work items, and resources that a server does not offer."""

import pytest
from fakes.oracle import assert_mirror_matches_server, get_expected_keys
from harness import read_gaps, read_keys, read_records

from copima.demo.clock import DAY


def read_history(shell):
    return [entry for path in shell.output_directory.rglob("history.jsonl") for entry in read_records(path)]


ISSUE_ONLY_FIELDS = ("epic", "movedTo", "severity")


def read_issues(shell):
    return {issue["id"]: issue for path in shell.output_directory.rglob("issues.jsonl") for issue in read_records(path)}


def test_epic_that_returns_as_work_item_is_updated_and_not_deleted(shell, gitlab):
    world, group = gitlab.world, gitlab.world.ensure_group("acme")
    kept_epic, deleted_epic = world.add_row("epics", group), world.add_row("epics", group)
    note = world.add_row("notes", kept_epic)
    shell.run_command("crawl")
    gitlab.settings.without = ["Group.epics"]
    world.delete_row(deleted_epic)
    shell.run_command("sync")
    (epic,) = read_records(shell.output_directory / "acme/epics.jsonl")
    assert (epic["iid"], epic["state"]) == (kept_epic["iid"], "opened")
    assert [record["_parent"] for record in read_records(shell.output_directory / "acme/notes.jsonl")] == [epic["id"]]
    changes = {entry["record"]["id"]: entry["change"] for entry in read_history(shell)}
    assert changes == {kept_epic.id: "updated", note.id: "updated", deleted_epic.id: "gone"}


def test_issues_fetched_as_work_items_equal_issues(shell, tiny_gitlab):
    shell.run_command("crawl")
    expected_issues = read_issues(shell)
    tiny_gitlab.settings.without, tiny_gitlab.settings.max_page_size = ["Project.issues"], 7
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == get_expected_keys(tiny_gitlab)
    assert {(entry["resource"], entry["change"]) for entry in read_history(shell)} == {("issues", "updated")}
    for issue_id, issue in read_issues(shell).items():
        expected = {name: value for name, value in expected_issues[issue_id].items() if name not in ISSUE_ONLY_FIELDS}
        assert issue == expected | {"parent": None, "dueDate": expected["dueDate"] and expected["dueDate"][:10]}


def test_sync_of_work_items_is_incremental_and_detects_deletion(shell, gitlab):
    gitlab.settings.without, world = ["Project.issues"], gitlab.world
    issues = [world.add_row("issues", world.ensure_project("acme/app")) for _ in range(50)]
    world.clock.advance_time(DAY)
    shell.run_command("sync", "--only", "issues")
    world.update_row(issues[0], title="Changed")
    gitlab.request_log.clear()
    shell.run_command("sync", "--only", "issues")
    assert read_issues(shell)[issues[0].id]["title"] == "Changed"
    assert sum(request.row_count for request in gitlab.request_log) < len(issues)
    world.delete_row(issues[1])
    shell.run_command("sync", "--only", "issues")
    assert issues[1].id not in read_issues(shell)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("removed_apis", "resource"),
    [
        (["Project.issues", "Project.workItems"], "issues"),
        (["Group.epics", "Group.workItems"], "epics"),
        (["MergeRequest.notes"], "notes"),
        (["/projects/{project}/repository/tags"], "tags"),
    ],
)
def test_crawl_exits_1_when_server_lacks_default_resource_of_its_edition(shell, gitlab, removed_apis, resource):
    world, project = gitlab.world, gitlab.world.ensure_project("acme/app")
    world.add_row("epics", project.owner)
    world.add_row("issues", project)
    world.add_row("notes", world.add_row("merge_requests", project))
    world.push_commit(project)
    world.create_tag(project, "v1")
    gitlab.settings.without = removed_apis
    shell.run_command("crawl", expected_exit_code=1)
    assert resource in {gap["resource"] for gap in read_gaps(shell.output_directory, "failed")}
    gitlab.settings.without = []
    shell.run_command("crawl", "--retry-failed")
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert read_gaps(shell.output_directory, "failed") == []
