import shutil
from collections import Counter

import pytest
from e2e.scrapy_project.support import (
    enable_components,
    enable_pipelines,
    list_files_containing,
    read_stats,
    run_crawl,
    run_sync,
)
from fakes.oracle import assert_mirror_matches_server
from harness import read_gaps, read_keys, read_record_lines, read_records

from copima.storage.coverage import summarize_coverage
from copima.storage.reader import open_mirror

DROP_CONFIDENTIAL, DROP_MATCHING = enable_pipelines(DropConfidential=1000), enable_pipelines(DropMatching=300)


def count_history(directory):
    return Counter((entry["resource"], entry["change"]) for entry in read_records(directory / "history.jsonl"))


def test_pipeline_sees_each_record_and_its_drop_removes_children(shell, issues):
    public, confidential = issues
    extensions = enable_components("EXTENSIONS", StatsWriter=0, SignalWriter=0)
    result = run_crawl(shell, *enable_pipelines(AddFields=100, DropConfidential=900), *extensions)
    (issue,) = read_records(shell.output_directory / "acme/app/issues.jsonl")
    assert (issue["id"], issue["titleLength"]) == (public.id, len(public["title"]))
    assert issue["seenAt"] == "2025-01-02T00:00:00+00:00"
    assert "_resource" not in issue
    assert not list_files_containing(shell.output_directory, "top secret")
    assert "with all that they contain: 1 issues." in result.stderr
    signals, stats = read_records(shell.working_directory / "signals.jsonl"), read_stats(shell)
    record_count = open_mirror(shell.output_directory).state.count_records().total()
    assert (stats["item_scraped_count"], stats["item_dropped_count"]) == (record_count, 1)
    assert Counter(signal["event"] for signal in signals) == {"scraped": record_count, "confidential": 1}
    assert {"event": "confidential", "class": "IssueItem", "id": confidential.id} in signals
    assert Counter(signal["class"] for signal in signals)["NoteItem"] == 110


def test_stats_count_records_without_pipeline(shell, issues):
    run_crawl(shell, *enable_components("EXTENSIONS", StatsWriter=0))
    assert read_stats(shell)["item_scraped_count"] == open_mirror(shell.output_directory).state.count_records().total()


@pytest.mark.parametrize("arguments", [(), pytest.param(("-a", "since=2000-01-01"), marks=pytest.mark.slow)])
def test_sync_and_verify_add_up_when_index_is_lost(shell, gitlab, issues, arguments):
    gitlab.world.clock.advance_time(3600)
    run_crawl(shell, *DROP_CONFIDENTIAL, *arguments)
    shutil.rmtree(shell.output_directory / ".copima")
    run_sync(shell, *DROP_CONFIDENTIAL)
    assert "1 dropped by a hook" in shell.run_command("verify").stdout
    assert not list_files_containing(shell.output_directory, "top secret")
    assert not count_history(shell.output_directory / "acme/app")


def test_new_pipeline_erases_stored_record_and_its_children(shell, gitlab, issues):
    world, (public, confidential) = gitlab.world, issues
    shared_upload, own_upload = (world.add_row("attachments", public.area) for _ in range(2))
    world.update_row(public, description=shared_upload["link"])
    world.update_row(confidential, description=f"{shared_upload['link']} {own_upload['link']}")
    world.add_row("state_events", confidential)
    run_crawl(shell, "-a", "with=state_events,attachments")
    run_crawl(shell, *DROP_CONFIDENTIAL, "-a", "only=issues")
    assert not count_history(shell.output_directory / "acme/app")
    assert not list_files_containing(shell.output_directory, "top secret")
    assert len(list(shell.output_directory.glob("acme/app/@attachments/*/*"))) == 1
    assert "DropConfidential" in shell.run_command("sync", expected_exit_code=2).stderr
    assert not list_files_containing(shell.output_directory, "top secret")
    result = run_crawl(shell, "-a", "with=state_events,attachments")
    assert "The previous run used the pipeline e2e.scrapy_project.components.DropConfidential" in result.stderr
    counts = open_mirror(shell.output_directory).state.count_records()
    assert [counts[name] for name in ("issues", "notes", "state_events", "attachments")] == [2, 220, 1, 2]


@pytest.fixture
def areas(gitlab):
    for path in ("acme/app", "acme/skunkworks", "acme/hush/deep/lab"):
        project = gitlab.world.ensure_project(path)
        gitlab.world.add_row("issues", project)
        gitlab.world.push_commit(project)


def test_dropped_group_and_project_leave_no_trace(shell, gitlab, areas):
    run_crawl(shell, *DROP_MATCHING, DROP="acme/hush,acme/skunkworks")
    assert read_keys(shell.output_directory).keys() == {"", "acme", "acme/app"}
    assert [list_files_containing(shell.output_directory, name) for name in ("hush", "skunkworks")] == [[], []]
    coverage = summarize_coverage(open_mirror(shell.output_directory).state)
    assert not any(counts["never_fetched"] for counts in coverage.values())
    project_ids = {gitlab.world.find_area(path).id for path in ("acme/skunkworks", "acme/hush/deep/lab")}
    assert not [each for each in gitlab.request_log for area_id in project_ids if f'"{area_id}"' in each.query]


def test_stored_area_is_erased_when_dropped_and_returns_without_pipeline(shell, gitlab, areas):
    run_crawl(shell)
    run_sync(shell, *DROP_MATCHING, DROP="acme/hush")
    assert not (shell.output_directory / "acme/hush").exists()
    assert not count_history(shell.output_directory)
    assert not list(shell.output_directory.glob("@removed/*"))
    run_crawl(shell)
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert not open_mirror(shell.output_directory).state.header.scope.dropped_areas


@pytest.mark.slow
def test_group_that_is_dropped_in_another_shard_drops_its_content(shell, areas):
    for shard in ("1/3", "2/3", "3/3"):
        arguments = "-a", f"shard={shard}", "-a", f"output={shard[0]}"
        run_crawl(shell, *DROP_MATCHING, *arguments, DROP="acme/hush")
    shell.run_command("merge", "1", "2", "3")
    assert read_keys(shell.output_directory).keys() == {"", "acme", "acme/app", "acme/skunkworks"}


@pytest.mark.slow
def test_step_does_not_reuse_discovery_that_ran_without_its_pipeline(shell, areas):
    shell.run_command("areas")
    run_crawl(shell, *DROP_MATCHING, steps="resources", DROP="acme/hush")
    assert not list(shell.output_directory.glob("**/hush"))
    assert len(list(shell.output_directory.glob("**/issues.jsonl*"))) == 2


def test_pipeline_error_on_group_withholds_its_content_until_retry(shell, gitlab, areas):
    result = run_crawl(shell, *enable_pipelines(FailOnConfidential=1), FAIL_PATH="acme/hush", expected_exit_code=1)
    assert "nothing failed" not in result.stderr
    assert not (shell.output_directory / "acme/hush").exists()
    assert [(gap["key"], gap["code"]) for gap in read_gaps(shell.output_directory, "failed")] == [
        (gitlab.world.find_area("acme/hush").id, "component_error")
    ]
    run_crawl(shell, *enable_pipelines(FailOnConfidential=1), "-a", "retry_failed=true")
    assert not read_gaps(shell.output_directory, "failed")
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_dropped_file_and_commit_leave_no_content(shell, gitlab):
    project = gitlab.world.ensure_project("acme/app")
    gitlab.world.push_commit(project, "main", {"README.md": b"hello\n"})
    commit_id = gitlab.world.push_commit(project, "main", {"config/keys.txt": b"top secret\n"})
    run_crawl(shell, *DROP_MATCHING, "-a", "with=files,commit_diffs", DROP=f"config/keys.txt,{commit_id}")
    assert not list_files_containing(shell.output_directory, "top secret")
    assert [path.name for path in (shell.output_directory / "acme/app/files").iterdir()] == ["README.md"]
    assert len(read_records(shell.output_directory / "acme/app/commit_diffs.jsonl")) == 1
    shell.run_command("verify", "--offline")


def test_pipeline_sees_refetched_record_once(shell, gitlab):
    """Labels that span two pages are listed twice, because their order is unstable."""
    project = gitlab.world.ensure_project("acme/app")
    labels = [gitlab.world.add_row("labels", project) for _ in range(170)]
    run_crawl(shell, *enable_pipelines(DropDuplicates=1), "-a", "only=labels")
    assert sum("labels(" in request.query for request in gitlab.request_log) >= 4
    assert read_keys(shell.output_directory)["acme/app"]["labels"] == {label.id for label in labels}
    assert not count_history(shell.output_directory / "acme/app")


@pytest.mark.slow
def test_resume_is_exact_with_asynchronous_pipeline(shell, tiny_gitlab):
    pipelines = enable_pipelines(SlowDropConfidential=1)
    run_crawl(shell, *pipelines, "-a", "output=expected")
    exit_codes = [
        run_crawl(shell, *pipelines, "-s", "JOBDIR=state", KILL_AT=item_count, expected_exit_code=None).exit_code
        for item_count in (3, 40, 150, 300, 0)
    ]
    assert exit_codes == [-9, -9, -9, -9, 0]
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "expected")
    assert "dropped by a hook" in shell.run_command("verify").stdout


@pytest.mark.parametrize(
    ("priorities", "expected_message"),
    [
        ({"AddFields": 1250}, "AddFields has the priority 1250"),
        ({"Missing": 1}, "components.Missing cannot be loaded"),
    ],
)
def test_invalid_pipeline_setting_exits_2(shell, gitlab, priorities, expected_message):
    assert expected_message in run_crawl(shell, *enable_pipelines(**priorities), expected_exit_code=2).stderr
    assert not gitlab.request_log
