"""The server load of a crawl and a sync, and that a low-cost sync still detects every change."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest
import yaml
from fakes.oracle import assert_mirror_matches_server
from harness import read_gaps

from copima.demo import ADMIN_TOKEN
from copima.demo.http import FakeResponse

PROJECT_COUNT, DAY = 12, 86_400
STEPS = ("--steps", "areas,users,resources")


@pytest.fixture
def projects(gitlab):
    """Projects in four subgroups, of which every other one has a row of each kind."""
    world = gitlab.world
    projects = [world.ensure_project(f"acme/team{n % 4}/app{n}") for n in range(PROJECT_COUNT)]
    for project in projects:
        for resource in ("issues", "merge_requests", "pipelines"):
            world.add_row(resource, project)
    for project in projects[::2]:
        for resource in ("labels", "milestones", "releases"):
            world.add_row(resource, project)
    world.clock.advance_time(DAY)
    return projects


def run_sync(shell, gitlab):
    gitlab.request_log.clear()
    shell.run_command("sync")
    return list(gitlab.request_log)


def list_audit_paths(requests):
    return [request.path for request in requests if request.path.endswith("audit_events")]


def test_idle_sync_names_each_project_once_and_lists_labels_by_group(shell, gitlab, projects):
    shell.run_command("crawl")
    bodies = [json.loads(request.body) for request in run_sync(shell, gitlab) if request.is_graphql]
    named_ids = Counter(each for body in bodies for ids in body.get("variables", {}).values() for each in ids)
    # A few projects are named again, to check that the server was not restored from a backup.
    assert min(named_ids[project["id"]] for project in projects) == 1
    assert sum(named_ids[project["id"]] for project in projects) <= PROJECT_COUNT + 5
    project_queries = [body["query"] for body in bodies if "projects(ids:" in body["query"]]
    assert not any(text in query for query in project_queries for text in ("labels(archived", "releases("))


@pytest.mark.slow
def test_sync_detects_changes_that_group_probes_and_counts_could_hide(shell, gitlab, projects):
    world = gitlab.world
    shell.run_command("crawl")
    label, release, milestone = (world.get_rows(resource)[0] for resource in ("labels", "releases", "milestones"))
    world.update_row(label, description="edited", updatedAt=label["updatedAt"])
    world.update_row(release, description="edited")
    world.delete_row(milestone)
    # In a count of the whole group, these two would cancel out.
    world.delete_row(world.get_rows("issues")[0])
    world.add_row("issues", projects[1], createdAt="2020-01-01T00:00:00Z", updatedAt="2020-01-01T00:00:00Z")
    run_sync(shell, gitlab)
    assert_mirror_matches_server(shell.output_directory, gitlab)
    for resource in ("releases", "milestones"):
        world.add_row(resource, projects[1])
    # A group's list omits the labels of an archived project.
    world.add_row("labels", projects[3])
    world.update_row(projects[3], archived=True)
    run_sync(shell, gitlab)
    assert_mirror_matches_server(shell.output_directory, gitlab)
    world.add_row("labels", projects[1])
    for resource in ("labels", "milestones"):
        world.add_row(resource, world.find_area("acme/team2"))
    run_sync(shell, gitlab)
    assert_mirror_matches_server(shell.output_directory, gitlab)
    world.update_row(world.get_rows("labels")[-1], description="edited in a subgroup")
    run_sync(shell, gitlab)
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_sync_lists_each_project_when_group_probe_fails(shell, gitlab, projects):
    shell.run_command("crawl")
    gitlab.world.add_row("labels", projects[1])
    gitlab.intercept = lambda request: (
        FakeResponse(200, {"data": {"a0": {"nodes": [None]}}, "errors": [{"message": "Oops", "path": ["a0"]}]})
        if "includeDescendantGroups:true" in request.query
        else None
    )
    run_sync(shell, gitlab)
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert not read_gaps(shell.output_directory, "failed")


def test_administrator_sync_requests_audit_events_of_changed_groups_only(shell, gitlab, projects):
    shell.set_server(gitlab, ADMIN_TOKEN)
    shell.run_command("crawl")
    assert list_audit_paths(run_sync(shell, gitlab)) == ["/api/v4/audit_events"]
    group = gitlab.world.find_area("acme/team1")
    event = gitlab.world.add_row("audit_events", group)
    assert list_audit_paths(run_sync(shell, gitlab))[1:] == [f"/api/v4/groups/{group.number}/audit_events"]
    assert f'"id":{event.number},' in (shell.output_directory / "acme/team1/audit_events.jsonl").read_text()


def test_crawl_skips_audit_events_of_subgroups_when_licence_lacks_them(shell, gitlab, projects):
    shell.set_server(gitlab, ADMIN_TOKEN)
    for group in gitlab.world.get_rows("groups"):
        gitlab.world.deny_field(group, "auditEvents", "admin")
    shell.run_command("crawl", *STEPS)
    assert len(set(list_audit_paths(gitlab.request_log))) == 1
    gaps = [gap for gap in read_gaps(shell.output_directory, "denied") if gap["resource"] == "audit_events"]
    assert len(gaps) == len(gitlab.world.get_rows("groups"))


@pytest.mark.slow
@pytest.mark.parametrize(("is_overloaded", "expected_limits"), [(False, range(3, 9)), (True, [1])])
def test_concurrency_follows_probe_and_is_shown_in_progress(shell, gitlab, projects, is_overloaded, expected_limits):
    active_counts = [0]

    async def respond_slowly(request):
        is_probe, response = request.query == "{currentUser{id}}", gitlab.build_response(request)
        active_counts.append(active_counts[-1] + 1)
        await asyncio.sleep(0 if is_probe or len(gitlab.request_log) < 4 else 0.3)
        active_counts.append(active_counts[-1] - 1)
        runtime = "0.5" if is_probe and is_overloaded else "0.05"
        return replace(response, headers=response.headers | {"X-Runtime": runtime})

    for project in projects[: 4 if is_overloaded else None]:
        gitlab.world.push_commit(project)
    gitlab.intercept = respond_slowly
    shell.run_command("crawl", "--concurrency", "8", "--git", "never")
    progress = yaml.safe_load((shell.output_directory / "progress.yaml").read_text())
    assert progress["concurrency"] in expected_limits
    assert progress["concurrencyLimitedBy"]
    assert max(active_counts) <= (3 if is_overloaded else 8)
