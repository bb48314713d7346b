"""The platform-independent data of one repository."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import quote

from copima.utils.text import format_timestamp

GUIDELINES_PATTERN = re.compile(r"contributing(?:[._-].*)?", re.IGNORECASE)


@dataclass(eq=False)
class Repository:
    platform: Literal["GitLab", "GitHub"]
    id: int
    full_name: str
    url: str
    is_public: bool
    created_at: datetime
    updated_at: datetime
    pushed_at: datetime | None = None
    title: str | None = None
    description: str | None = None
    avatar_url: str | None = None
    language: str | None = None
    license: dict[str, Any] | None = None
    default_branch: str | None = None
    star_count: int = 0
    fork_count: int = 0
    open_issue_count: int = 0
    subscriber_count: int = 0
    topics: list[str] = field(default_factory=list)
    guidelines_path: str | None = None
    # The commit count of each of the last 52 weeks, oldest first. If truncated, it is used only for the score.
    weekly_commits: list[int] | None = None
    is_history_truncated: bool = False
    # The sanitized content of innersource.json, and the content of the logo that it references.
    metadata: dict[str, Any] = field(default_factory=dict)
    logo_content: bytes | None = None

    def get_file_url(self, view: Literal["blob", "raw"], path: str) -> str:
        separator = "/-" if self.platform == "GitLab" else ""
        return f"{self.url}{separator}/{view}/{quote(self.default_branch or 'HEAD')}/{quote(path)}"


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def parse_commit_time(text: str | None) -> datetime | None:
    """Parse `text`, or return None if it is invalid. Git accepts dates that are outside the range of datetime."""
    try:
        return parse_time(text or "")
    except ValueError, OverflowError:
        return None


def format_time(time: datetime) -> str:
    return format_timestamp(time.timestamp())


def find_guidelines_file(file_names: Iterable[str]) -> str | None:
    """Return the contribution guidelines, preferring CONTRIBUTING.md to translations and other formats."""
    candidates = filter(GUIDELINES_PATTERN.fullmatch, file_names)
    return min(candidates, key=lambda name: (name.lower() != "contributing.md", len(name), name), default=None)
