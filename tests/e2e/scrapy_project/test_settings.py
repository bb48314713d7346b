"""Scrapy's common settings, and exceptions in users' components."""

from itertools import pairwise

import pytest
from e2e.scrapy_project.support import (
    COMPONENTS_MODULE,
    add_working_directory_to_path,
    create_project,
    enable_components,
    run_crawl,
    run_sync,
    set_setting,
)
from harness import read_gaps, read_keys

from copima.demo import DROPPED_CONNECTION, FAULT_RESPONSES

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("setting", "expected_request_count"), [("RETRY_ENABLED=False", 1), pytest.param("RETRY_TIMES=2", 3, marks=slow)]
)
def test_retry_setting_limits_attempts_at_first_contact(shell, gitlab, setting, expected_request_count):
    gitlab.intercept = lambda request: DROPPED_CONNECTION
    run_crawl(shell, "-s", setting, expected_exit_code=2)
    assert len(gitlab.request_log) == expected_request_count


@slow
@pytest.mark.parametrize(("settings", "expected_request_count"), [("RETRY_ENABLED = False", 1), ("RETRY_TIMES = 3", 4)])
def test_retry_setting_of_settings_module_applies_to_copima_command(shell, gitlab, settings, expected_request_count):
    gitlab.world.push_commit(gitlab.world.ensure_project("acme/app"))
    gitlab.intercept = lambda request: request.path.endswith("/tags") and FAULT_RESPONSES["502"]
    create_project(shell, settings)
    arguments = ("crawl", "--git", "never", "--only", "tags")
    variables = {"SCRAPY_SETTINGS_MODULE": "mine.settings", "setup_function": add_working_directory_to_path}
    shell.run_command(*arguments, expected_exit_code=1, **variables)
    assert sum(request.path.endswith("/tags") for request in gitlab.request_log) == expected_request_count


@slow
def test_download_delay_and_user_agent_take_effect(shell, gitlab):
    times = []
    gitlab.intercept = lambda request: times.append(gitlab.world.clock.get_time())
    settings = ("-s", "DOWNLOAD_DELAY=0.3", "-s", "DOWNLOAD_DELAY_JITTER=0", "-s", "USER_AGENT=mine")
    run_crawl(shell, *settings, steps="areas")
    assert len(times) > 3 and sorted(later - earlier for earlier, later in pairwise(times))[1] > 0.15
    assert {request.headers["user-agent"] for request in gitlab.request_log} == {"mine"}


def test_ignored_setting_gets_warning_with_equivalent(shell, gitlab):
    result = run_crawl(shell, "-s", "AUTOTHROTTLE_ENABLED=1", "-s", "HTTPCACHE_ENABLED=True", steps="areas")
    first, second = (line for line in result.stderr.splitlines() if "WARNING" in line)
    assert "AUTOTHROTTLE_ENABLED has no effect" in first and "COPIMA_RATE_LIMIT" in first
    assert "HTTPCACHE_ENABLED has no effect" in second and "mode=sync" in second


@pytest.mark.parametrize(
    ("setting", "name", "priority", "kind"),
    [
        ("DOWNLOADER_MIDDLEWARES", "FailOnRequest", 543, "downloader middleware"),
        pytest.param("DOWNLOADER_MIDDLEWARES", "FailOnResponse", 543, "downloader middleware", marks=slow),
        pytest.param("DOWNLOADER_MIDDLEWARES", "FailOnResponse", 800, "downloader middleware", marks=slow),
        pytest.param("SPIDER_MIDDLEWARES", "FailOnSpiderInput", 543, "spider middleware", marks=slow),
        pytest.param("EXTENSIONS", "FailOnConstruction", 0, "extension", marks=slow),
        pytest.param("EXTENSIONS", "FailOnSignal", 0, "signal handler", marks=slow),
        pytest.param("ITEM_PIPELINES", "FailOnOpen", 300, "pipeline", marks=slow),
        pytest.param("ITEM_PIPELINES", "FailOnClose", 300, "pipeline", marks=slow),
        pytest.param("ITEM_PIPELINES", "ForgetReturn", 300, "pipeline", marks=slow),
        ("ITEM_PIPELINES", "FailOnConfidential", 300, "pipeline"),
    ],
)
def test_exception_is_attributed_to_component(shell, issues, setting, name, priority, kind):
    output = run_crawl(shell, *enable_components(setting, **{name: priority}), expected_exit_code=1).stderr
    assert f"the {kind} {COMPONENTS_MODULE}.{name}" in output
    assert "components.py:" in output or name == "ForgetReturn"
    assert not any(text in output for text in ("nothing failed", "internal error", "Cannot write"))


@slow
def test_request_that_middleware_ignores_is_failed_gap_until_retry(shell, issues):
    run_crawl(shell, *enable_components("DOWNLOADER_MIDDLEWARES", IgnoreIssueRequests=543), expected_exit_code=1)
    assert any(
        "IgnoreIssueRequests has ignored" in gap["detail"] for gap in read_gaps(shell.output_directory, "failed")
    )
    assert (
        "nothing failed" not in run_sync(shell, *set_setting("COPIMA_ONLY", "labels"), expected_exit_code=None).stderr
    )
    run_crawl(shell, *set_setting("COPIMA_RETRY_FAILED", "true"))
    assert read_keys(shell.output_directory)["acme/app"]["issues"] == {issue.id for issue in issues}
