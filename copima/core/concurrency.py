"""Adapts the number of concurrent requests to the server's capacity, as congestion control does.

The classes here read no clock and send nothing. The caller reports the timing of responses, and sends a cheap request,
the probe, when one is due. A probe that is slower than on the idle server measures the slowdown for the server's other
users.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

INITIAL_LIMIT = 2
# A probe's duration relative to the idle server's. Between the two values, the limit is unchanged.
FAST_SLOWDOWN, SLOW_SLOWDOWN = 1.15, 1.5
# A slow probe may be due to a garbage collection, so it is repeated up to this count, and the fastest is used.
MAX_PROBE_ATTEMPTS = 3
# No user notices a delay of this size, and a server's own jitter is larger.
DELAY_TOLERANCE_SECONDS, MIN_SERVICE_SECONDS = 0.01, 0.03
NETWORK_JITTER_RATIO = 0.1
# Outside X-Runtime, a delay is a wait for a server thread only if it exceeds the jitter of networks and proxies.
QUEUE_TOLERANCE_SECONDS = 0.25
# Pages are sized for the idle server only up to this slowdown, because GitLab's timeout applies to the elapsed time.
MAX_DISCOUNTED_SLOWDOWN = 3
PROBE_INTERVAL_SECONDS, SETTLING_SECONDS = 5, 0.3
TRIAL_INTERVAL_SECONDS, MIN_WINDOW_SECONDS = 180, 10
# A doubled concurrency is kept only if it raises the throughput by this factor.
MIN_THROUGHPUT_GAIN = 1.3


class Constraint(StrEnum):
    """The factor that currently limits the concurrency."""

    RAMP_UP = "ramp-up"
    SERVER_LOAD = "server load"
    THROUGHPUT = "server throughput"
    MAXIMUM = "--concurrency"
    CLIENT = "pending work, the rate limit or this machine"


class Timing(NamedTuple):
    """`latency` includes the network and the wait for a server thread. `runtime`, from X-Runtime, includes neither."""

    latency: float
    runtime: float | None = None
    # The CPU time that this process used meanwhile, during which it could not read the response.
    client_seconds: float = 0


@dataclass
class _Window:
    """The responses to the requests that were sent under one limit."""

    limit: int
    started_at: float
    response_count: int = 0
    work: float = 0
    seconds: float = 0

    @property
    def throughput(self) -> float:
        """The throughput by Little's law, which unlike a count per interval is not distorted by requests in flight."""
        return self.limit * self.work / max(self.seconds, 1e-6)


class ThroughputSearch:
    """Periodically tries half or twice the limit, and keeps the lower limit unless the higher one is faster.

    This detects a bottleneck that the probe does not exercise, such as the database. The lower limit also lets the
    probe measure a less loaded server, if the crawl has started on a busy one.
    """

    def __init__(self, maximum: int, now: float) -> None:
        self.ceiling = self._ceiling_before_trial = self._maximum = maximum
        self._window: _Window | None = None
        # During a trial: the window that preceded the trial.
        self._reference: _Window | None = None
        self._next_trial_at = now + TRIAL_INTERVAL_SECONDS
        self._tries_higher = False

    def record_response(self, work: float, sent_at: float, now: float, limit: int) -> None:
        if now < self._next_trial_at:
            return
        if not (window := self._window) or window.limit != limit:
            self._window = _Window(limit, now)
        elif sent_at >= window.started_at:
            window.response_count += 1
            window.work += work
            window.seconds += now - sent_at
            if window.response_count >= 2 * limit and now - window.started_at >= MIN_WINDOW_SECONDS:
                self._window = None
                if self._reference:
                    self._finish_trial(self._reference, window, now)
                else:
                    self._start_trial(window, now)

    def _start_trial(self, window: _Window, now: float) -> None:
        self._ceiling_before_trial = self.ceiling
        if self._tries_higher and self.ceiling < self._maximum:
            self._reference, self.ceiling = window, min(self._maximum, 2 * self.ceiling)
        elif window.limit >= 2 * INITIAL_LIMIT:
            self._reference, self.ceiling, self._tries_higher = window, window.limit // 2, False
        else:
            self._next_trial_at, self._tries_higher = now + TRIAL_INTERVAL_SECONDS, True

    def _finish_trial(self, reference: _Window, trial: _Window, now: float) -> None:
        lower, higher = sorted((reference, trial), key=lambda window: window.limit)
        is_higher_better = lower.limit == higher.limit or higher.throughput >= MIN_THROUGHPUT_GAIN * lower.throughput
        self._reference = None
        if not is_higher_better:
            self.ceiling = lower.limit
        elif not self._tries_higher:
            self.ceiling = self._ceiling_before_trial
        if is_higher_better != self._tries_higher:  # a trial that succeeds is followed by one in the same direction
            self._next_trial_at, self._tries_higher = now + TRIAL_INTERVAL_SECONDS, not self._tries_higher


class ConcurrencyController:
    def __init__(self, maximum: int, idle_timing: Timing, now: float) -> None:
        """`idle_timing` is the timing of a cheap request before the crawl. Any faster probe replaces it."""
        self._maximum, self._search = maximum, ThroughputSearch(maximum, now)
        self._load_limit = min(INITIAL_LIMIT, maximum)
        self._idle_latency = idle_timing.latency
        self._idle_runtime = idle_timing.runtime or idle_timing.latency
        # The ratio of a request's duration to that on the idle server, from the latest probe.
        self.slowdown = 1.0
        # The limit doubles for as long as the probes are fast.
        self._is_ramping_up = True
        self._unconfirmed_slowdowns: list[float] = []
        self._was_fast = False
        self._last_probe_at, self._next_probe_at = now, now + SETTLING_SECONDS

    @property
    def limit(self) -> int:
        return min(self._load_limit, self._search.ceiling)

    def get_constraint(self, active_count: float) -> Constraint:
        """Return the limiting factor. `active_count` is the recent average of requests in progress on the server."""
        if active_count < 0.7 * self.limit:
            return Constraint.CLIENT
        if self.limit == self._maximum:
            return Constraint.MAXIMUM
        if self.limit == self._search.ceiling:
            return Constraint.THROUGHPUT
        return Constraint.RAMP_UP if self._is_ramping_up else Constraint.SERVER_LOAD

    def is_probe_due(self, active_count: int, now: float) -> bool:
        """Return True if a probe is due. A single request needs no probe, unless the limit is 1 and could rise."""
        may_double = self._is_ramping_up and active_count >= self.limit
        due_at = min(self._next_probe_at, self._last_probe_at + SETTLING_SECONDS) if may_double else self._next_probe_at
        return self._maximum > 1 and now >= due_at and active_count >= min(INITIAL_LIMIT, self.limit)

    def record_probe(self, timing: Timing, active_count: int, now: float) -> None:
        """Adjust the limit to a probe's `timing`. `active_count` other requests were in flight during the probe."""
        slowdowns, self._last_probe_at = [*self._unconfirmed_slowdowns, self._measure_slowdown(timing)], now
        is_good_enough = slowdowns[-1] <= FAST_SLOWDOWN if self._is_ramping_up else slowdowns[-1] < SLOW_SLOWDOWN
        if not is_good_enough and len(slowdowns) < MAX_PROBE_ATTEMPTS:
            self._unconfirmed_slowdowns, self._next_probe_at = slowdowns, now + SETTLING_SECONDS
            return
        self.slowdown, self._unconfirmed_slowdowns = min(slowdowns), []
        is_fast = self.slowdown <= FAST_SLOWDOWN
        if self.slowdown >= SLOW_SLOWDOWN:
            # Requests share the cores, so this many would have a core each. With other clients it is a smaller share.
            # Requests that were sent under an earlier limit are counted, so they do not reduce the limit twice.
            share = round((active_count + 1) / self.slowdown)
            self._load_limit = max(1, min(self.limit, max(share, active_count // 2)))
        elif is_fast and active_count >= self.limit and (self._is_ramping_up or self._was_fast):
            step = self.limit if self._is_ramping_up else max(1, self.limit // 4)
            self._load_limit = min(self._maximum, max(self._load_limit, self.limit + step))
        self._was_fast, self._is_ramping_up = is_fast, self._is_ramping_up and is_fast and self.limit < self._maximum
        self._next_probe_at = now + PROBE_INTERVAL_SECONDS

    def record_failed_probe(self, is_timeout: bool, now: float) -> None:
        """Halve the limit if `is_timeout`. Other failures do not indicate load; retries and rate limits handle them."""
        if is_timeout:
            self._load_limit = max(1, self.limit // 2)
        self._is_ramping_up, self._next_probe_at = False, now + PROBE_INTERVAL_SECONDS

    def estimate_service_seconds(self, timing: Timing) -> float:
        """Return how long the request would have taken on the idle server, without the network."""
        runtime = timing.runtime or max(0, timing.latency - self._idle_latency)
        return runtime / min(self.slowdown, MAX_DISCOUNTED_SLOWDOWN)

    def _measure_slowdown(self, timing: Timing) -> float:
        self._idle_latency = min(self._idle_latency, timing.latency)
        self._idle_runtime = min(self._idle_runtime, timing.runtime or timing.latency)
        delay = timing.latency - timing.client_seconds - self._idle_latency
        if timing.runtime:
            delay = max(timing.runtime - self._idle_runtime, delay - QUEUE_TOLERANCE_SECONDS)
        else:
            delay -= NETWORK_JITTER_RATIO * self._idle_latency
        return 1 + max(0, delay - DELAY_TOLERANCE_SECONDS) / max(self._idle_runtime, MIN_SERVICE_SECONDS)

    def record_response(self, work: float, sent_at: float, now: float) -> None:
        """Record a response for the throughput search. `work` is the amount that it completed, in any unit."""
        self._search.record_response(work, sent_at, now, self.limit)
