"""The Python API."""

import ast
import gc
import logging
import os
import signal
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from e2e.scrapy_project.components import DropConfidential
from harness import CHECKOUT_DIRECTORY, Shell, hold_requests, read_keys, wait_until

import copima
from copima.demo import FAULT_RESPONSES, USER_TOKEN, FakeGitLab
from copima.storage.locking import is_locked

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def isolated_process(shell, monkeypatch):
    monkeypatch.chdir(shell.working_directory)
    with patch.dict(os.environ, shell.environment, clear=True):
        yield


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    with FakeGitLab() as gitlab, closing(Shell(tmp_path_factory.mktemp("api"))) as shell:
        shell.set_server(gitlab, USER_TOKEN)
        for path in ("acme/app", "acme/sub/lib", "acme2/tool"):
            gitlab.world.add_row("issues", project := gitlab.world.ensure_project(path), title=path)
        gitlab.world.deny_field(project, "labels")
        shell.run_command("crawl", "--steps", "areas,resources")
        return copima.open_mirror(shell.output_directory)


def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    os.umask(umask := os.umask(0))
    return handlers, umask, logging.root.level, logging.root.handlers[:], gc.get_threshold(), gc.get_freeze_count()


def test_crawl_then_sync_return_results_and_keep_process_state(gitlab, issues, capsys):
    state, environment = get_process_state(), dict(os.environ)
    settings = {"ITEM_PIPELINES": {DropConfidential: 300}}
    first = copima.run_crawl(host=gitlab.url, token=USER_TOKEN, only=["issues"], settings=settings)
    assert first.is_complete and first.record_counts["issues"] == 1
    assert first.request_count == len(gitlab.request_log) and first.summary in capsys.readouterr().err
    gitlab.world.add_row("issues", issues[0].owner)
    time_before_sync = datetime.now(UTC)
    second = copima.run_sync(token=USER_TOKEN, settings=settings)
    assert second.changes["issues"] == copima.Changes(added=1)
    assert copima.open_mirror(second.output).count_records() == second.record_counts
    database = copima.open_mirror().connect_duckdb("issues", as_of=time_before_sync)
    assert database.sql("SELECT count(*) FROM issues").fetchall() == [(1,)]
    assert (get_process_state(), dict(os.environ)) == (state, environment)


@slow
def test_run_crawl_raises_with_result_when_request_fails(gitlab):
    gitlab.world.push_commit(gitlab.world.ensure_project("acme/app"))
    gitlab.intercept = lambda request: request.path.endswith("/tags") and FAULT_RESPONSES["502"]
    options = {"host": gitlab.url, "token": USER_TOKEN, "only": "tags", "retries": 0, "git": "never"}
    with pytest.raises(copima.IncompleteCrawlError, match="some requests failed") as error:
        copima.run_crawl(**options)
    assert [(gap.area_path, gap.resource) for gap in error.value.result.gaps] == [("acme/app", "tags")]
    assert copima.run_crawl(check=False, **options).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"groups": "acme"}, "Did you mean group?"),
        ({"token": ""}, "token is empty"),
        ({"settings": {"FEED_URI_PARAMS": lambda: None}}, "Define it at the top level of a module"),
        pytest.param({}, "No GitLab is named", marks=slow),
        pytest.param({"concurrency": 0}, "COPIMA_CONCURRENCY", marks=slow),
    ],
)
def test_run_crawl_raises_usage_error_when_argument_is_invalid(arguments, expected_message):
    with pytest.raises(copima.UsageError, match=expected_message):
        copima.run_crawl(**arguments)


@slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_crawl_stops_with_its_caller_and_resumes(shell, gitlab, issues, signal_number):
    hold_flag = hold_requests(gitlab, "issues(")
    code = "import copima, signal; signal.signal(2, signal.default_int_handler); copima.run_crawl()"
    caller = subprocess.Popen([sys.executable, "-c", code], env=shell.environment, stderr=subprocess.DEVNULL)
    wait_until(lambda: any("issues(" in request.query for request in gitlab.request_log))
    gitlab.settings.request_ms = 1000
    caller.send_signal(signal_number)
    hold_flag.clear()
    assert caller.wait(60) == -signal_number
    wait_until(lambda: not is_locked(shell.output_directory))
    gitlab.settings.request_ms = 0
    assert "resumed" in copima.run_crawl(host=gitlab.url, token=USER_TOKEN).summary
    assert len(read_keys(shell.output_directory)["acme/app"]["notes"]) == 220


def test_iterate_records_selects_area_with_its_descendants(mirror):
    def list_paths(resource, area=None):
        return [record["_area_path"] for record in mirror.iterate_records(resource, area)]

    assert list_paths("issues") == list_paths("projects") == ["acme/app", "acme/sub/lib", "acme2/tool"]
    assert list_paths("issues", "ACME/") == ["acme/app", "acme/sub/lib"]
    assert [area.path for area in mirror.list_areas() if area.type == "group"] == ["acme", "acme/sub", "acme2"]


def test_mirror_reports_incomplete_coverage(mirror):
    with pytest.warns(copima.CoverageWarning, match="labels: denied for 1"):
        mirror.iterate_records("labels")
    with pytest.warns(copima.CoverageWarning, match="commits: never fetched"):
        assert not list(mirror.iterate_records("commits"))
    assert [each.area_path for each in mirror.list_coverage("labels") if each.status == "denied"] == ["acme2/tool"]
    assert ("acme2/tool", "labels") in [(gap.area_path, gap.resource) for gap in mirror.list_gaps()]


def test_connect_duckdb_returns_views_and_modifies_no_file(mirror):
    modification_times = {path: path.stat().st_mtime_ns for path in mirror.path.rglob("*")}
    frame = mirror.connect_duckdb("issues").execute("SELECT title FROM issues ORDER BY title").df()
    assert list(frame["title"]) == ["acme/app", "acme/sub/lib", "acme2/tool"]
    assert {path: path.stat().st_mtime_ns for path in mirror.path.rglob("*")} == modification_times


def test_mirror_rejects_unknown_names(mirror):
    for call, expected_message in (
        (lambda: mirror.iterate_records("isues"), "Did you mean issues"),
        (lambda: mirror.iterate_records("issues", "acm"), "has no group or project"),
        (lambda: mirror.connect_duckdb("isues"), "no view named isues"),
        (lambda: copima.open_mirror("absent"), "holds no mirror"),
    ):
        with pytest.raises(copima.UsageError, match=expected_message):
            call()


def test_type_stub_declares_every_public_name():
    stub = ast.parse((CHECKOUT_DIRECTORY / "copima/__init__.pyi").read_text())
    imports = {(node.module, node.names[0].name) for node in stub.body if isinstance(node, ast.ImportFrom)}
    assert imports == {(getattr(copima, name).__module__, name) for name in copima.__all__}
