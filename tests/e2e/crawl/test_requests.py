"""Request counts and rate limits, which do not depend on the machine. Timings are in the benchmarks."""

import pytest
from fakes.oracle import assert_mirror_matches_server

from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world
from copima.gitlab.graphql.batch_size import MAX_ROW_LIMIT, AdaptiveBatchSize
from copima.gitlab.server_info import PING
from copima.middlewares.rate_limiter import RateLimiter


def list_work_requests(gitlab):
    """Return the requests other than the probes of the server's load, whose number depends on the machine's speed."""
    return [request for request in gitlab.request_log if request.query != PING.body["query"]]


def test_crawl_and_sync_stay_within_request_budget(shell):
    with FakeGitLab(create_seeded_world("small")) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.run_command("crawl")
        world = gitlab.world
        thread_count = len(world.get_rows("issues") + world.get_rows("merge_requests"))
        assert sum(request.is_graphql for request in list_work_requests(gitlab)) <= 10 + thread_count / 40
        assert not any(request.errors for request in gitlab.request_log)
        world.clock.advance_time(86_400)
        shell.run_command("sync")
        gitlab.request_log.clear()
        shell.run_command("sync")
    assert len(list_work_requests(gitlab)) <= 14 + len(world.get_rows("groups"))


@pytest.mark.slow
def test_crawl_splits_long_list_into_time_windows(shell, gitlab):
    world, project = gitlab.world, gitlab.world.ensure_project("acme/app")
    for index in range(2400):
        created_at = f"{2016 + index // 300}-01-01T00:{index % 300 // 60:02}:{index % 60:02}Z"
        world.add_row("issues", project, createdAt=created_at)
        world.add_row("pipelines", project, createdAt=created_at)
    updated_pipeline = world.get_rows("pipelines")[0]
    gitlab.intercept = lambda request: (
        world.update_row(updated_pipeline) if "jobs(" in request.query and "after:" not in request.query else None
    )
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, gitlab)
    for field in ("issues(", "pipelines("):
        assert (
            sum(
                field in request.query and "nodes{id iid" in request.query and "after:" not in request.query
                for request in gitlab.request_log
            )
            > 2
        )


def test_crawl_respects_server_rate_limit_headers(shell, tiny_gitlab):
    tiny_gitlab.settings.rate_limit, tiny_gitlab.settings.rate_window = 12, 1
    shell.run_command("crawl")
    assert len(tiny_gitlab.request_log) > 2 * tiny_gitlab.settings.rate_limit
    assert sum(request.status == 429 for request in tiny_gitlab.request_log) <= 1


@pytest.mark.parametrize(
    ("seconds_per_row", "min_rows", "max_rows"),
    [(0.0002, MAX_ROW_LIMIT, MAX_ROW_LIMIT), (0.005, 1000, 1300), (0.05, 100, 130)],
)
def test_batch_size_adapts_to_response_time(seconds_per_row, min_rows, max_rows):
    batch_size = AdaptiveBatchSize()
    for _ in range(10):
        batch_size.record_response(batch_size.row_limit, batch_size.row_limit * seconds_per_row)
    assert min_rows <= batch_size.row_limit <= max_rows
    previous_rows = batch_size.row_limit
    batch_size.record_response(batch_size.row_limit, 25)
    assert batch_size.row_limit < previous_rows / 2


class FakeClock:
    now = 0.0

    def send_requests(self, rate_limiter, count, headers=None, throttled=False):
        for _ in range(count):
            while delay_seconds := rate_limiter.acquire_slot():
                self.now += max(delay_seconds, 1e-6)
            rate_limiter.record_response(headers or {}, throttled)


def test_rate_limiter_spaces_requests_evenly():
    clock = FakeClock()
    clock.send_requests(RateLimiter(10, lambda: clock.now), 101)
    assert clock.now == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize(
    "headers",
    [
        {"retry-after": "30"},
        {"retry-after": "Thu, 01 Jan 2026 00:00:30 GMT"},
        {"ratelimit-remaining": "0", "ratelimit-reset": "1767225630"},
    ],
)
def test_rate_limiter_computes_requested_delay_from_server_clock(headers):
    clock = FakeClock()
    rate_limiter = RateLimiter(0, lambda: clock.now)
    clock.send_requests(rate_limiter, 1, headers | {"date": "Thu, 01 Jan 2026 00:00:00 GMT"}, throttled=True)
    assert rate_limiter.acquire_slot() == pytest.approx(30)


def test_rate_limiter_slows_down_after_429_without_retry_after():
    clock = FakeClock()
    rate_limiter = RateLimiter(10, lambda: clock.now)
    clock.send_requests(rate_limiter, 50)
    clock.send_requests(rate_limiter, 1, throttled=True)
    start_time = clock.now
    clock.send_requests(rate_limiter, 10)
    assert clock.now - start_time > 2
