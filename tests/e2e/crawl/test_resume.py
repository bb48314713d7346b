import asyncio
import random
import shutil
import signal
import threading
from functools import partial

import pytest
from fakes.oracle import assert_mirror_matches_server
from fault_injection import kill_at_fsync, limit_file_size
from harness import read_keys, read_record_lines


def interrupt_command(shell, gitlab, signal_number, request_index, *arguments, **options):
    """Run a command, send it `signal_number` at its request number `request_index`, and assert that it stops."""
    gitlab.request_log.clear()
    process = shell.start_command(*(arguments or ["crawl"]), **options)

    async def send_signal(request):
        if len(gitlab.request_log) == request_index:
            process.send_signal(signal_number)
            await asyncio.sleep(0.05)

    gitlab.intercept = send_signal
    result = process.wait()
    gitlab.intercept = None
    assert result.exit_code == (-signal.SIGKILL if signal_number == signal.SIGKILL else 130), result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resumed_crawl_repeats_only_in_flight_requests(shell, tiny_gitlab, signal_number):
    shell.run_command("crawl", "--output", "uninterrupted")
    full_request_count = len(tiny_gitlab.request_log)
    interrupt_command(shell, tiny_gitlab, signal_number, full_request_count // 2, "crawl", "--concurrency", "2")
    shell.run_command("crawl")
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "uninterrupted")
    startup_request_count, max_in_flight_count = 3, 5
    assert len(tiny_gitlab.request_log) <= full_request_count + startup_request_count + max_in_flight_count


def test_crawl_produces_same_mirror_when_killed_between_any_two_writes(shell, tiny_gitlab):
    shell.run_command("crawl", "--output", "uninterrupted")
    rng, exit_codes = random.Random(1), []
    while 0 not in exit_codes:
        # The bound grows, so that the crawl is killed early at first and still finishes.
        fsync_count = rng.randrange(2, 12) + 4 * len(exit_codes)
        exit_codes.append(
            shell.run_command(
                "crawl", expected_exit_code=None, setup_function=partial(kill_at_fsync, fsync_count)
            ).exit_code
        )
        assert exit_codes[-1] in (0, -signal.SIGKILL)
    assert exit_codes.count(-signal.SIGKILL) >= 5
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "uninterrupted")
    assert not list(shell.output_directory.rglob("history.jsonl"))
    shell.run_command("verify", "--offline")


@pytest.mark.slow
@pytest.mark.parametrize("max_file_size", [20_000, 150_000, 600_000])
def test_crawl_exits_1_on_full_disk_and_resumes_without_loss(shell, tiny_gitlab, max_file_size):
    tiny_gitlab.world.update_row(tiny_gitlab.world.get_rows("issues")[0], description="x" * 700_000)
    assert (
        "Cannot write"
        in shell.run_command(
            "crawl", expected_exit_code=1, setup_function=partial(limit_file_size, max_file_size)
        ).stderr
    )
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)


@pytest.mark.slow
@pytest.mark.parametrize("lost_data", ["output", "project directory", "older copy"])
def test_job_restarts_when_output_was_deleted_or_replaced(shell, tiny_gitlab, lost_data):
    command, backup_directory = (
        ("crawl", "repository", "-s", "JOBDIR=state", "-s", "COPIMA_CONCURRENCY=1"),
        shell.working_directory / "copy",
    )
    interrupt_command(shell, tiny_gitlab, signal.SIGKILL, 7, *command, program="scrapy")
    shutil.copytree(shell.output_directory, backup_directory)
    interrupt_command(shell, tiny_gitlab, signal.SIGKILL, 12, *command, program="scrapy")
    shutil.rmtree(
        next(shell.output_directory.rglob("commits.jsonl")).parent
        if lost_data == "project directory"
        else shell.output_directory
    )
    if lost_data == "older copy":
        backup_directory.rename(shell.output_directory)
    shell.run_command(*command, program="scrapy")
    shell.run_command("repository", "--output", "uninterrupted")
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "uninterrupted")


def test_resume_false_starts_new_crawl(shell, tiny_gitlab):
    interrupt_command(shell, tiny_gitlab, signal.SIGKILL, 20)
    new_project = tiny_gitlab.world.ensure_project("new/project")
    shell.run_command("crawl", "--resume", "false")
    assert new_project.id in read_keys(shell.output_directory)[""]["projects"]


def test_second_process_exits_2_when_output_directory_is_locked(shell, tiny_gitlab):
    is_holding, may_continue = threading.Event(), threading.Event()

    async def hold_request(request):
        if len(tiny_gitlab.request_log) == 5:
            is_holding.set()
            await asyncio.to_thread(may_continue.wait, 60)

    tiny_gitlab.intercept = hold_request
    first_process = shell.start_command("crawl")
    assert is_holding.wait(60)
    try:
        assert (
            "Another copima process"
            in shell.run_command("crawl", "users", "-s", "JOBDIR=x", program="scrapy", expected_exit_code=2).stderr
        )
        assert '"running"' in shell.run_command("status", "--json").stdout
    finally:
        may_continue.set()
    assert first_process.wait().exit_code == 0
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)
