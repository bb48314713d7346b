"""From GitLab 18.8, every page of `commits?all=true` but the first repeats the newest commits."""

import random

import pytest
from harness import read_gaps, read_keys

from copima.demo.clock import HOUR

START_TIME = 1_600_000_000


def create_history(gitlab, commit_times, side_branch_count=0):
    """Push one commit to main for each time, and return the project and those commits' SHAs."""
    world = gitlab.world
    project = world.ensure_project("acme/app")
    shas = [world.push_commit(project, commit_time=commit_time) for commit_time in commit_times]
    for index in range(side_branch_count):
        base_index = index * len(shas) // side_branch_count
        world.push_commit(
            project, f"topic-{index}", parents=[shas[base_index]], commit_time=commit_times[base_index] + 1
        )
    return project, shas


def get_hourly_times(commit_count):
    return [START_TIME + index * HOUR for index in range(commit_count)]


def count_commit_requests(gitlab):
    return sum(request.path.endswith("/commits") for request in gitlab.request_log)


@pytest.mark.parametrize(("commit_count", "max_request_count"), [(99, 1), (1348, 15), (3000, 35)])
def test_crawl_takes_one_request_per_commit_page_when_pages_repeat(shell, gitlab, commit_count, max_request_count):
    project, _ = create_history(gitlab, get_hourly_times(commit_count), side_branch_count=67 * (commit_count > 99))
    shell.run_command("repository")
    assert read_keys(shell.output_directory)["acme/app"]["commits"] == set(project["git"].commits)
    assert count_commit_requests(gitlab) <= max_request_count


@pytest.mark.parametrize(
    "commit_times",
    [
        pytest.param([START_TIME] * 450, id="one second"),
        pytest.param(random.Random(1).sample(get_hourly_times(450), 450), id="shuffled"),
        pytest.param([0] * 250 + get_hourly_times(200), id="epoch"),
    ],
)
def test_crawl_stores_every_commit_when_dates_do_not_follow_ancestry(shell, gitlab, commit_times):
    project, _ = create_history(gitlab, commit_times, side_branch_count=5)
    shell.run_command("repository")
    assert read_keys(shell.output_directory)["acme/app"]["commits"] == set(project["git"].commits)
    assert count_commit_requests(gitlab) <= 20


@pytest.mark.parametrize("commit_times", [get_hourly_times(400), [START_TIME] * 400], ids=["hourly", "one second"])
def test_commits_depth_stores_newest_commits_when_depth_exceeds_page_size(shell, gitlab, commit_times):
    _, shas = create_history(gitlab, commit_times)
    shell.run_command("repository", "--commits-depth", "150")
    assert read_keys(shell.output_directory)["acme/app"]["commits"] == set(shas[-150:])
    assert count_commit_requests(gitlab) == 2
    assert read_gaps(shell.output_directory) == []
