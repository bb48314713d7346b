import os
import pty
import signal
import stat

import pytest
import yaml
from fakes.oracle import get_expected_keys
from harness import find_record_files, hold_requests, read_keys, read_records, wait_until

from copima.demo import USER_TOKEN, FakeResponse


def read_progress(shell):
    path = shell.output_directory / "progress.yaml"
    return yaml.safe_load(path.read_text()) if path.exists() else {}


@pytest.mark.slow
def test_progress_file_is_updated_and_restored_after_kill(shell, tiny_gitlab):
    block_flag = hold_requests(tiny_gitlab, "/tree")
    command = ("crawl", "areas", "-a", "steps=areas,users,resources,repository", "-a", "concurrency=32")
    running = shell.start_command(*command, program="scrapy")
    wait_until(lambda: read_progress(shell).get("steps", {}).get("resources", {}).get("state") == "done")
    progress_before = read_progress(shell)
    wait_until(lambda: read_progress(shell)["updatedAt"] > progress_before["updatedAt"])
    progress_before = read_progress(shell)
    running.send_signal(signal.SIGKILL)
    running.wait()
    assert (progress_before["state"], progress_before["step"], progress_before["phase"]) == (
        "running",
        "repository",
        "list",
    )
    assert progress_before["steps"]["areas"]["state"] == "done"
    assert 0 < progress_before["percent"] < 100
    assert progress_before["tasks"]["open"] > 0
    assert stat.S_IMODE((shell.output_directory / "progress.yaml").stat().st_mode) == 0o600
    assert not any(
        path and path in yaml.safe_dump(progress_before) for path in get_expected_keys(tiny_gitlab, USER_TOKEN)
    )

    running = shell.start_command(*command, program="scrapy")
    wait_until(lambda: read_progress(shell)["resumed"])
    progress_after = read_progress(shell)
    assert (progress_after["percent"], progress_after["records"]) == (
        progress_before["percent"],
        progress_before["records"],
    )
    block_flag.clear()
    result = running.wait()
    final_progress = read_progress(shell)
    assert (final_progress["state"], final_progress["percent"], final_progress["tasks"]["open"]) == ("complete", 100, 0)
    issue_count = sum(
        len(read_records(path)) for path in find_record_files(shell.output_directory) if path.stem == "issues"
    )
    assert final_progress["resources"]["issues"] == issue_count
    assert ["issues", f"{issue_count:,}"] in [line.split()[-2:] for line in result.stderr.splitlines()]


def test_progress_has_estimate_before_long_list_ends(shell, gitlab):
    for index in range(1600):
        gitlab.world.add_row(
            "pipelines", gitlab.world.ensure_project("acme/app"), createdAt=f"{2012 + index // 125}-01-01T00:00:00Z"
        )
    hold_requests(gitlab, "jobs(")
    shell.start_command("crawl")
    wait_until(lambda: read_progress(shell).get("percent") is not None)
    assert read_progress(shell)["state"] == "running"


def test_crawl_is_complete_when_progress_file_is_unwritable(shell, tiny_gitlab):
    shell.run_command("areas")
    (shell.output_directory / "progress.yaml").unlink()
    (shell.output_directory / "progress.yaml").mkdir()
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == get_expected_keys(tiny_gitlab, USER_TOKEN)
    assert not list(shell.output_directory.glob("*@new"))


@pytest.mark.slow
def test_progress_file_is_unchanged_by_rejected_second_run(shell, tiny_gitlab):
    block_flag = hold_requests(tiny_gitlab, "/tree")
    running = shell.start_command("crawl")
    wait_until(lambda: read_progress(shell))
    shell.run_command("crawl", expected_exit_code=2)
    assert read_progress(shell)["state"] == "running"
    block_flag.clear()
    assert running.wait().exit_code == 0


@pytest.mark.slow
def test_progress_lines_report_rate_limit_wait(shell, tiny_gitlab):
    throttled_reply = FakeResponse(429, b"Retry later\n", {"Retry-After": "60"})
    tiny_gitlab.intercept = lambda call: throttled_reply if call.path.endswith("/branches") else None
    running = shell.start_command("crawl")
    wait_until(lambda: read_progress(shell).get("waits"))
    wait_until(lambda: "requests (" in (running.log_directory / "err").read_text())
    running.send_signal(signal.SIGINT)
    result = running.wait()
    assert "for the server's rate limit" in result.stderr
    assert "\x1b" not in result.stderr
    assert read_progress(shell)["state"] == "interrupted"


def redirect_stderr_to_terminal():
    os.dup2(os.open(os.environ["TERMINAL"], os.O_WRONLY | os.O_NOCTTY), 2)


def test_terminal_shows_bar_per_step_and_restores_cursor(shell, tiny_gitlab):
    from e2e.progress.test_progress import redirect_stderr_to_terminal as prepare

    primary_fd, secondary_fd = pty.openpty()
    os.set_blocking(primary_fd, False)
    output = bytearray()

    def has_printed(text):
        try:
            output.extend(os.read(primary_fd, 1 << 16))
        except BlockingIOError:
            return text.encode() in output

    block_flag = hold_requests(tiny_gitlab, "/tree")
    running = shell.start_command("crawl", setup_function=prepare, TERMINAL=os.ttyname(secondary_fd), TERM="xterm")
    wait_until(lambda: all(map(has_printed, ("areas", "users", "resources", "repository", "━━", "requests ("))))
    block_flag.clear()
    wait_until(lambda: has_printed("Done: nothing failed"))
    assert running.wait().exit_code == 0
    assert output.rindex(b"\x1b[?25h") > output.rindex(b"\x1b[?25l")
    os.close(primary_fd)
    os.close(secondary_fd)
