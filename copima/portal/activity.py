"""Weekly commit counts, and the InnerSource Commons' Repository Activity Score as corrected in August 2026."""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta

from copima.portal.repository import Repository, parse_commit_time

WEEKS_PER_YEAR, WEEKS_PER_QUARTER = 52, 13
DAY, WEEK = timedelta(days=1), timedelta(weeks=1)


class ActivityWindow:
    """The 52 weeks that end today at 00:00 UTC, as in GitHub's participation statistics."""

    def __init__(self, now: datetime) -> None:
        self.end = now.replace(hour=0, minute=0, second=0, microsecond=0)
        self.start = self.end - WEEKS_PER_YEAR * WEEK

    def count_by_week(self, commit_dates: Iterable[str]) -> list[int]:
        counts = [0] * WEEKS_PER_YEAR
        for time in map(parse_commit_time, commit_dates):
            if time and self.start <= time < self.end:
                counts[(time - self.start) // WEEK] += 1
        return counts


def compute_score(repository: Repository, now: datetime) -> int:
    idle_days = max(0, (now - repository.updated_at) / DAY)
    age_days = max(0, (now - repository.created_at) / DAY)
    score: float = 50 + 5 * repository.fork_count + repository.subscriber_count
    score = score + repository.star_count / 3 + repository.open_issue_count / 5
    score *= 2 - min(idle_days, 100) / 100
    if repository.weekly_commits:
        weekly_average = sum(repository.weekly_commits[-WEEKS_PER_QUARTER:]) / WEEKS_PER_QUARTER
        score *= 1 + min(max(weekly_average - 3, 0), 7) / 7
    score += (1000 - 2.74 * min(idle_days, 365)) * (1 - min(age_days, 365) / 365)
    if any(_count_utf16_units(text) > 30 for text in (repository.description, repository.metadata.get("motivation"))):
        score += 50
    if repository.guidelines_path:
        score += 100
    if score > 3000:
        score = 3000 + 100 * math.log(score)
    return math.floor(score - 50 + 0.5)  # rounds half up, as JavaScript does


def _count_utf16_units(text: str | None) -> int:
    """Return the length of `text` in JavaScript."""
    return len((text or "").encode("utf-16-le")) // 2
