"""Behaviour that is specific to one optional resource."""

import pytest
from e2e.resources.scenario import get_expected_by_resource, read_stored_records
from harness import read_gaps, read_records

from copima.demo import GUEST_TOKEN, USER_TOKEN
from copima.gitlab.resources import RESOURCES


@pytest.mark.parametrize(
    "token", [USER_TOKEN, *(pytest.param(token, marks=pytest.mark.slow) for token in (GUEST_TOKEN, None))]
)
def test_crawl_with_all_stores_every_readable_record(shell, tiny_gitlab, token):
    shell.run_command("crawl", "--with", "all", GITLAB_TOKEN=token)
    expected = get_expected_by_resource(tiny_gitlab, token)
    for resource in RESOURCES:
        assert read_stored_records(shell.output_directory, resource) == expected[resource], resource


def test_epics_are_fetched_as_work_items_when_group_epics_is_absent(shell, gitlab):
    gitlab.settings.without, gitlab.settings.max_page_size = ["Group.epics"], 3
    world, group = gitlab.world, gitlab.world.ensure_group("acme")
    labels = [world.add_row("labels", group) for _ in range(4)]
    parent = world.add_row("epics", group, labels=labels, dueDate="2030-01-02T00:00:00Z")
    for _ in range(4):
        world.add_row("epics", group, parent=parent)
        world.add_row("notes", parent)
        world.add_row("reactions", parent)
    shell.run_command("crawl")
    expected = get_expected_by_resource(gitlab, USER_TOKEN)
    assert [read_stored_records(shell.output_directory, name) for name in ("epics", "notes")] == [
        expected["epics"],
        expected["notes"],
    ]
    parent_epic, *children = sorted(
        read_records(shell.output_directory / "acme/epics.jsonl"), key=lambda epic: epic["iid"]
    )
    assert [len(parent_epic[name]) for name in ("labels", "children", "awardEmoji")] == [4, 4, 4]
    assert parent_epic["dueDate"] == "2030-01-02"
    assert {child["parent"]["id"] for child in children} == {parent_epic["id"]}
    assert {note["_parent"] for note in read_records(shell.output_directory / "acme/notes.jsonl")} == {
        parent_epic["id"]
    }


@pytest.mark.parametrize(
    "settings", [{"diff_max_files": 1}, {"diff_max_bytes": 100}, {"diff_max_bytes": 100, "edition": "old"}]
)
def test_commit_diff_reports_truncated_gap_when_gitlab_omits_content(shell, gitlab, settings):
    vars(gitlab.settings).update(settings)
    project = gitlab.world.ensure_project("acme/app")
    truncated_sha = gitlab.world.push_commit(project, files={"a.txt": b"short\n", "b.txt": b"long\n" * 50})
    gitlab.world.push_commit(project, files={"a.txt": b"shorter\n"})
    shell.run_command("crawl", "--with", "commit_diffs", expected_exit_code=None)
    diff_gaps = [
        (gap["reason"], gap["key"]) for gap in read_gaps(shell.output_directory) if gap["resource"] == "commit_diffs"
    ]
    assert diff_gaps == [("truncated", truncated_sha)]


def test_attachments_skips_links_with_invalid_file_names(shell, gitlab):
    project = gitlab.world.ensure_project("acme/app")
    upload = gitlab.world.add_row("attachments", project, name="größe.png", content=b"picture")
    names = ("gr%C3%B6%C3%9Fe.png", "..", "%2E%2E", "..%2F..%2Fissues.jsonl", "a%5Cb", "a%00b")
    links = " ".join(f"[link](/uploads/{upload['secret']}/{file_name})" for file_name in names)
    gitlab.world.add_row("issues", project, description=links)
    shell.run_command("crawl", "--with", "attachments")
    (record,) = read_records(shell.output_directory / "acme/app/attachments.jsonl")
    assert (shell.output_directory / "acme/app" / record["_file"]).read_bytes() == b"picture"
    assert sum("/uploads/" in request.path for request in gitlab.request_log) == 1
