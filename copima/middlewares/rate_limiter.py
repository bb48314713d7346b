"""The rate limiter for one server. It applies the client-side limit and the limits in the server's headers."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from copima.gitlab.server_info import parse_server_time

MAX_WAIT_SECONDS = 3700  # GitLab's windows last at most an hour, so a longer wait in a header is wrong
MAX_BACKOFF_SECONDS = 60
# The fraction by which the adaptive rate grows after each response that is not throttled.
RATE_INCREASE_FACTOR = 0.02


def _parse_numeric_header(headers: Mapping[str, str], name: str) -> float | None:
    with suppress(KeyError, ValueError):
        value = float(headers.get(name) or headers["x-" + name])
        return value if math.isfinite(value) else None
    return None


def _parse_retry_after(headers: Mapping[str, str], server_now: float) -> float | None:
    if "retry-after" not in headers:
        return None
    with suppress(ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - server_now
    return _parse_numeric_header(headers, "retry-after")


class RateLimiter:
    def __init__(self, requests_per_second: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.requests_per_second = requests_per_second
        self._clock = clock
        self._in_flight_count = 0
        self._last_sent_at = self._blocked_until = -math.inf
        self._average_interval = 0.1
        # The server's clock minus `clock`. The Date header is truncated to seconds, so the maximum is most accurate.
        self._clock_offset: float | None = None
        # The server's current window: its end on the server's clock, and its remaining and total request counts.
        self._window_end = self._remaining_count = self._window_capacity = math.inf
        # The estimated limit after a 429 without rate limit headers, and the number of consecutive such responses.
        self._adaptive_rate = math.inf
        self._backoff_count = 0

    def acquire_slot(self) -> float:
        """Return 0 and count a request as in flight, or return the delay in seconds before the next attempt."""
        now = self._clock()
        if now + (self._clock_offset or 0) >= self._window_end:
            self._window_end, self._remaining_count = math.inf, self._window_capacity
        interval = 1 / min(self.requests_per_second or math.inf, self._adaptive_rate)
        next_slot_at = max(self._blocked_until, self._last_sent_at + interval)
        if self._remaining_count <= self._in_flight_count:
            if self._in_flight_count:  # the server may have counted them already, which their responses will report
                next_slot_at = max(next_slot_at, now + 0.01)
            elif self._window_end < math.inf:
                next_slot_at = max(next_slot_at, self._window_end - (self._clock_offset or 0))
        if next_slot_at > now:
            return next_slot_at - now
        self._average_interval = 0.9 * self._average_interval + 0.1 * min(1, now - self._last_sent_at)
        # Compensate for timer latency, so that the actual rate reaches the limit.
        self._last_sent_at = max(self._last_sent_at + interval, now - min(interval / 2, 0.005))
        self._in_flight_count += 1
        return 0

    def record_missing_response(self) -> None:
        self._in_flight_count -= 1
        self._remaining_count -= 1

    def record_response(self, headers: Mapping[str, str], is_throttled: bool) -> None:
        now = self._clock()
        self._in_flight_count -= 1
        offset = (parse_server_time(headers) or time.time()) - now
        if self._clock_offset is None or not self._clock_offset - 30 < offset < self._clock_offset:
            self._clock_offset = offset
        server_now = now + self._clock_offset
        remaining_count = _parse_numeric_header(headers, "ratelimit-remaining")
        reset = _parse_numeric_header(headers, "ratelimit-reset")
        if remaining_count is not None and reset is not None:
            self._update_window(
                remaining_count, reset, _parse_numeric_header(headers, "ratelimit-observed"), server_now
            )
        else:
            self._remaining_count -= 1
        if (retry_after := _parse_retry_after(headers, server_now)) is not None:
            self._blocked_until = max(self._blocked_until, now + min(retry_after, MAX_WAIT_SECONDS))
        elif is_throttled and not (self._remaining_count <= 0 and self._window_end < math.inf):
            self._reduce_rate(now)
        elif not is_throttled:
            self._backoff_count = 0
            self._adaptive_rate += max(0.1, self._adaptive_rate * RATE_INCREASE_FACTOR)

    def _update_window(self, remaining_count: float, reset: float, used_count: float | None, server_now: float) -> None:
        # RateLimit-Limit is unusable, because it is scaled to one minute. Some proxies send `reset` as a duration.
        window_end = min(reset if reset > 10**9 else server_now + reset, server_now + MAX_WAIT_SECONDS)
        if window_end <= server_now:
            return
        if remaining_count > 0:
            self._window_capacity = remaining_count + (used_count or 1)
        if self._window_end == math.inf or window_end > self._window_end + 0.5:
            self._window_end, self._remaining_count = window_end, remaining_count
        elif window_end > self._window_end - 0.5:
            self._remaining_count = min(self._remaining_count, remaining_count)

    def _reduce_rate(self, now: float) -> None:
        if now >= self._blocked_until:  # further 429s of requests that were already in flight count as one
            self._blocked_until = now + min(MAX_BACKOFF_SECONDS, 0.5 * 2**self._backoff_count)
            self._backoff_count += 1
            self._adaptive_rate = max(0.5, min(self._adaptive_rate, 1 / max(self._average_interval, 0.001)) / 2)
