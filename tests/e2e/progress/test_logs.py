import json
import stat

import pytest

from copima.demo import FAULT_RESPONSES, USER_TOKEN, FakeResponse

TOKEN = "a-token-of-no-known-shape"
PIPELINE_MODULE = """
import logging

class LoggingPipeline:
    def process_item(self, item):
        logging.debug("Saw %s", item.get("description"))
        logging.debug("Using %s", open("token").read())
        return item
"""


def add_cwd_to_path():
    import sys

    sys.path.insert(0, "")


def test_log_omits_errors_when_retry_succeeds(shell, tiny_gitlab):
    faults = [FAULT_RESPONSES["502"], FAULT_RESPONSES["drop"], FakeResponse(200, ["x" * 1000], is_truncated=True)]
    tiny_gitlab.intercept = lambda call: faults.pop() if faults and call.path.endswith("/tags") else None
    error_output = shell.run_command("crawl", "--no-progress").stderr
    assert not faults
    assert "WARNING" not in error_output
    assert "ERROR" not in error_output


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_debug_log_contains_no_token_or_control_character(shell, gitlab, log_format):
    from e2e.progress.test_logs import add_cwd_to_path as prepare

    gitlab.world.tokens[TOKEN] = gitlab.world.tokens[USER_TOKEN]
    gitlab.world.ensure_project("acme/app", description=f"\x1b]0;title\x07 \x9b2J {TOKEN}\nforged line")
    (shell.working_directory / "token").write_text(TOKEN)
    (shell.working_directory / "logging_pipeline.py").write_text(PIPELINE_MODULE)
    settings = ("-s", 'ITEM_PIPELINES={"logging_pipeline.LoggingPipeline": 100}', "-s", "COPIMA_TOKEN_FILE=token")
    variables = {"COPIMA_LOG_LEVEL": "debug", "COPIMA_LOG_FORMAT": log_format, "GITLAB_TOKEN": None}
    error_output = shell.run_command(
        "crawl", "areas", *settings, program="scrapy", setup_function=prepare, **variables
    ).stderr
    if log_format == "json":
        lines = [json.loads(line) for line in error_output.splitlines()]
        assert (lines[-1]["exitCode"], lines[-1]["progress"]["state"]) == (0, "complete")
        error_output = "\n".join(line["message"] for line in lines)
    else:
        assert "\nforged" not in error_output
    assert "]0;title" in error_output
    assert "Using" in error_output
    assert TOKEN not in error_output
    assert all(line.isprintable() for line in error_output.split("\n"))


def test_scrapy_log_options_override_log_level_variable(shell, gitlab):
    shell.run_command("crawl", "areas", "-L", "info", "--logfile", "log", program="scrapy", COPIMA_LOG_LEVEL="debug")
    log = (shell.working_directory / "log").read_text()
    assert "Spider opened" in log
    assert "] DEBUG" not in log
    assert "Done: nothing failed" in log
    assert stat.S_IMODE((shell.working_directory / "log").stat().st_mode) == 0o600


def test_error_is_json_when_log_format_is_json(shell, gitlab):
    error_output = shell.run_command(
        "crawl", "--log-format", "json", GITLAB_TOKEN="glpat-mistyped", expected_exit_code=2
    ).stderr
    last_record = [json.loads(line) for line in error_output.splitlines()][-1]
    assert (last_record["level"], last_record["exitCode"]) == ("error", 2)


@pytest.mark.parametrize("level", ["warning", pytest.param("debug", marks=pytest.mark.slow)])
def test_crawl_succeeds_when_log_file_is_on_full_disk(shell, gitlab, level):
    result = shell.run_command("crawl", "areas", "-L", level, "--logfile", "/dev/full", program="scrapy")
    assert "Logging error" not in result.stderr
