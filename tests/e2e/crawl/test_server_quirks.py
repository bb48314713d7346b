"""Behaviour of a real GitLab that differs from its schema or its documentation."""

import pytest
from fakes.oracle import assert_mirror_matches_server, get_expected_keys
from harness import read_gaps, read_keys, read_record_lines, read_records

from copima.demo import FakeResponse
from copima.demo.clock import DAY, HOUR, format_timestamp


@pytest.fixture
def project(gitlab):
    return gitlab.world.ensure_project("acme/app")


def read_history(shell):
    return [entry for path in shell.output_directory.rglob("history.jsonl") for entry in read_records(path)]


def get_gap_summaries(shell):
    return [(gap["fullPath"], gap["resource"], gap["key"], gap["reason"]) for gap in read_gaps(shell.output_directory)]


def test_sync_exits_0_when_snippets_are_disabled(shell, gitlab, project):
    gitlab.world.disable_feature(project, "snippets")
    for _ in range(2):
        shell.run_command("sync")
        assert get_gap_summaries(shell) == [("acme/app", "snippets", None, "disabled")]
    assert any(request.errors for request in gitlab.request_log)


def test_crawl_omits_location_and_exits_0_when_container_registry_is_disabled(shell, gitlab):
    gitlab.settings.has_registry_key = False
    for index in range(30):
        gitlab.world.add_row("container_repositories", gitlab.world.ensure_project(f"acme/app{index % 10}"))
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == get_expected_keys(gitlab)
    assert get_gap_summaries(shell) == [(None, "container_repositories", "ContainerRepository.location", "disabled")]
    assert set(read_records(shell.output_directory / "acme/app0/container_repositories.jsonl")[0]) >= {
        "name",
        "path",
        "createdAt",
    }
    gitlab.settings.has_registry_key = True
    shell.run_command("crawl")
    assert read_gaps(shell.output_directory) == []
    assert_mirror_matches_server(shell.output_directory, gitlab)


@pytest.mark.parametrize("filters_archived_labels", [True, False])
def test_crawl_fetches_each_label_once_including_archived_ones(shell, gitlab, project, filters_archived_labels):
    gitlab.settings.filters_archived_labels = filters_archived_labels
    labels = [gitlab.world.add_row("labels", project, archived=archived) for archived in (False, True)]
    shell.run_command("crawl", "--project", "acme/app", "--only", "labels")
    assert read_keys(shell.output_directory)["acme/app"]["labels"] == {label.id for label in labels}
    assert sum(request.query.count("labels(") for request in gitlab.request_log) == 1


def test_refetch_of_branches_bypasses_page_cache(shell, gitlab, project):
    gitlab.settings.has_git_keyset_pagination, gitlab.settings.branch_cache_seconds = False, 30
    branches = project["git"].branches
    branches |= dict.fromkeys((f"topic-{index:03}" for index in range(150)), gitlab.world.push_commit(project))

    def delete_branch_before_second_page(request):
        if request.path.endswith("/branches") and request.params.get("page") == "2":
            branches.pop("topic-000", None)

    gitlab.intercept = delete_branch_before_second_page
    shell.run_command("repository")
    assert read_keys(shell.output_directory)["acme/app"]["branches"] >= set(branches)


def test_crawl_writes_no_history_while_job_durations_grow(shell, gitlab, project):
    world, now = gitlab.world, format_timestamp(gitlab.world.clock.get_time())
    pipeline = world.add_row("pipelines", project)
    world.add_row("jobs", pipeline, status="PENDING", queuedAt=now)
    world.add_row("jobs", pipeline, status="RUNNING", queuedAt=now, startedAt=now, queuedDuration=3)
    world.add_row("jobs", pipeline, queuedAt=now, startedAt=now, finishedAt=now, queuedDuration=4, duration=5)
    for _ in range(2):
        shell.run_command("crawl")
        world.clock.advance_time(HOUR)
    jobs = read_records(shell.output_directory / "acme/app/jobs.jsonl")
    durations = {job["status"]: (job["queuedDuration"], job["duration"]) for job in jobs}
    assert durations == {"PENDING": (None, None), "RUNNING": (3, None), "SUCCESS": (4, 5)}
    assert read_history(shell) == []


def test_crawl_writes_no_history_while_deployment_job_is_queued(shell, gitlab, project):
    def list_deployments(request):
        job = {
            "started_at": None,
            "queued_duration": len(gitlab.request_log),
            "user": {"local_time": str(len(gitlab.request_log))},
        }
        return FakeResponse(200, [{"id": 1, "deployable": job}]) if request.path.endswith("/deployments") else None

    gitlab.intercept = list_deployments
    for _ in range(2):
        shell.run_command("crawl", "--only", "deployments")
    assert read_keys(shell.output_directory)["acme/app"]["deployments"] == {1}
    assert read_history(shell) == []


@pytest.mark.slow
@pytest.mark.parametrize("max_page_size", [100, 1])
def test_commit_comment_under_two_merge_requests_is_stored_once(shell, gitlab, project, max_page_size):
    gitlab.settings.max_page_size, world = max_page_size, gitlab.world
    note = world.add_row("notes", world.add_row("merge_requests", project))
    second_merge_request = world.add_row("merge_requests", project, commitNotes=[note])
    shell.run_command("crawl")
    first_contents = read_record_lines(shell.output_directory)
    shell.run_command("crawl")
    assert read_record_lines(shell.output_directory) == first_contents
    assert read_history(shell) == []
    world.delete_row(note.owner)
    note.deleted = False  # the comment belongs to the commit, and outlives the merge request
    for _ in range(2):
        shell.run_command("crawl")
        assert read_keys(shell.output_directory)["acme/app"]["notes"] == {note.id}
    assert read_records(shell.output_directory / "acme/app/notes.jsonl")[0]["_parent"] == second_merge_request.id


def test_full_refresh_detects_resolved_thread_that_does_not_move_updated_at(shell, gitlab, project):
    note = gitlab.world.add_row("notes", gitlab.world.add_row("issues", project), resolvable=True)
    gitlab.world.clock.advance_time(DAY)
    shell.run_command("sync")
    note.fields["resolved"] = True
    gitlab.world.clock.advance_time(8 * DAY)
    shell.run_command("sync")
    assert read_records(shell.output_directory / "acme/app/notes.jsonl")[0]["resolved"] is True


def test_areas_store_scheduled_deletion(shell, gitlab, project):
    project.owner.fields["markedForDeletionOn"] = "2030-01-02T00:00:00Z"
    gitlab.world.ensure_project("other/app")
    shell.run_command("areas")
    areas = read_records(shell.output_directory / "groups.jsonl") + read_records(
        shell.output_directory / "projects.jsonl"
    )
    assert {area["fullPath"]: (area["markedForDeletion"], area["markedForDeletionOn"]) for area in areas} == {
        "acme": (True, "2030-01-02T00:00:00Z"),
        "acme/app": (True, None),
        "other": (False, None),
        "other/app": (False, None),
    }


@pytest.mark.parametrize(("not_found_count", "command"), [(1, "sync"), (2, "crawl")])
def test_artifact_is_fetched_again_after_transient_404(shell, gitlab, project, not_found_count, command):
    job = gitlab.world.add_row("jobs", gitlab.world.add_row("pipelines", project), artifacts=b"zip")
    not_found = FakeResponse(404, {"message": "404 Not Found"})
    gitlab.intercept = lambda request: not_found if request.path.endswith("/artifacts") else None
    for _ in range(not_found_count):
        shell.run_command("sync", "--only", "artifacts")
    gitlab.intercept = None
    shell.run_command(command, "--only", "artifacts")
    assert (shell.output_directory / f"acme/app/@artifacts/{job.number}.zip").read_bytes() == b"zip"


def test_sync_stops_requesting_artifact_after_two_404s(shell, gitlab, project):
    gitlab.world.add_row("jobs", gitlab.world.add_row("pipelines", project))
    for is_request_expected in (True, True, False):
        gitlab.request_log.clear()
        shell.run_command("sync", "--only", "artifacts")
        assert any(request.path.endswith("/artifacts") for request in gitlab.request_log) == is_request_expected
