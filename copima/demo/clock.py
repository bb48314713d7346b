"""The server's clock, and conversion to and from GitLab's timestamp format."""

import time
from datetime import UTC, datetime

MINUTE, HOUR, DAY = 60, 3600, 86400


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


def parse_timestamp(text: str) -> float:
    timestamp = datetime.fromisoformat(text)
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)).timestamp()


class Clock:
    """The system clock plus `offset` seconds. While `frozen_time` is set, that timestamp replaces the system clock."""

    def __init__(self) -> None:
        self.offset = 0.0
        self.frozen_time: float | None = None

    def get_time(self) -> float:
        return (time.time() if self.frozen_time is None else self.frozen_time) + self.offset

    def advance_time(self, duration_seconds: float) -> None:
        self.offset += duration_seconds
