"""The criteria that define a sample's population, and their GitLab request parameters."""

import shlex
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from copima.records import Record

type Inclusion = Literal["include", "exclude", "only"]


@dataclass(frozen=True)
class Criteria:
    size: int
    seed: int
    # A project must have all of them.
    topics: tuple[str, ...] = ()
    language: str | None = None
    min_stars: int = 0
    max_stars: int | None = None
    active_since: datetime | None = None
    active_before: datetime | None = None
    forks: Inclusion = "include"
    archived: Inclusion = "include"
    visibility: str | None = None

    def get_list_parameters(self) -> dict[str, str]:
        """Return the filters of `GET /projects` (lib/api/projects.rb). It has none for stars and forks."""
        parameters = {
            "topic": ",".join(self.topics),
            "with_programming_language": self.language,
            "last_activity_after": self.active_since and self.active_since.isoformat(),
            "last_activity_before": self.active_before and self.active_before.isoformat(),
            "archived": {"exclude": "false", "only": "true"}.get(self.archived),
            "visibility": self.visibility,
        }
        return {name: value for name, value in parameters.items() if value}

    def accepts_star_count(self, star_count: int) -> bool:
        return self.min_stars <= star_count and (self.max_stars is None or star_count <= self.max_stars)

    def accepts_project(self, project: Record) -> bool:
        """Return True if `project` matches the criteria. GraphQL has already applied the topics and the language."""
        activity = datetime.fromisoformat(text) if (text := project.get("lastActivityAt")) else None
        return (
            self.accepts_star_count(project["starCount"])
            and (not self.active_since or bool(activity and activity > self.active_since))
            and (not self.active_before or bool(activity and activity < self.active_before))
            and _is_included(self.forks, project.get("isForked"))
            and _is_included(self.archived, project.get("archived"))
            and self.visibility in (None, project.get("visibility"))
        )

    def format_arguments(self) -> str:
        """Return the arguments of `copima sample` that give these criteria."""
        values = [
            ("--size", self.size),
            ("--seed", self.seed),
            *(("--topic", topic) for topic in self.topics),
            ("--language", self.language),
            ("--min-stars", self.min_stars or None),
            ("--max-stars", self.max_stars),
            ("--active-since", self.active_since and self.active_since.isoformat()),
            ("--active-before", self.active_before and self.active_before.isoformat()),
            ("--forks", self.forks),
            ("--archived", self.archived),
            ("--visibility", self.visibility),
        ]
        return shlex.join(str(each) for pair in values if pair[1] is not None for each in pair)


def _is_included(inclusion: Inclusion, has_property: object) -> bool:
    return inclusion == "include" or bool(has_property) == (inclusion == "only")
