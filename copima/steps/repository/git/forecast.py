"""Predicts the fetches of a first crawl, for --dry-run."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field

from copima.config.options import Options
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.gitlab.server_info import ServerInfo
from copima.records import is_group
from copima.steps.downloads import MEGABYTE
from copima.steps.repository.git.history import CHILD_RESOURCES
from copima.steps.repository.git.planner import UNKNOWN_COMMIT_COUNT, is_fetch_worthwhile
from copima.steps.repository.git.policy import GitPolicy, describe_ban_risk

# The resources that need no separate request for a repository that is read with Git.
GIT_RESOURCES = frozenset(("commits", "tree", "files", "file_sizes", "detached_commits", *CHILD_RESOURCES))
BACKUP_RESOURCES = frozenset(("repositories", "lfs", "wiki_attachments"))
REQUESTS_PER_FETCH = 2


@dataclass
class FetchForecast:
    # The projects whose GIT_RESOURCES come from Git.
    read_area_ids: set[str] = field(default_factory=set)
    fetch_count: int = 0
    wiki_count: int = 0
    byte_count: int = 0
    # The repositories whose statistics the account may not read.
    unknown_size_count: int = 0
    ban_risk_count: int = 0
    # Why Git cannot be used, although the options would choose it.
    obstacle: str = ""

    @property
    def request_count(self) -> int:
        """The predicted number of requests. Most wikis have no page, and need one request."""
        return REQUESTS_PER_FETCH * self.fetch_count + self.wiki_count

    def format_lines(self) -> Iterator[str]:
        if self.fetch_count or self.wiki_count:
            unknown = f", without {self.unknown_size_count:,} of unknown size" if self.unknown_size_count else ""
            wikis = f", and up to {self.wiki_count:,} of wikis" if self.wiki_count else ""
            size = f"{self.byte_count / MEGABYTE:,.1f} MB{unknown}"
            yield f"Expected Git fetches: {self.fetch_count:,} of repositories ({size}){wikis}"
        if self.ban_risk_count:
            yield describe_ban_risk(self.ban_risk_count)
        if self.obstacle:
            yield f"Git cannot be used: {self.obstacle}."


def _count_replaced_requests(area: AreaInfo, resources: Set[str], depth: int | None) -> int:
    """Return the number of REST requests that a fetch replaces, as GitPlanner does for an unstored project."""
    request_count = len(resources & {"tree", "files", "file_sizes"})
    if "commits" in resources:
        commit_count = UNKNOWN_COMMIT_COUNT if area.commit_count is None else area.commit_count
        commit_count = min(commit_count, depth or commit_count)
        request_count += 2 + commit_count // MAX_PAGE_SIZE + commit_count * len(resources & set(CHILD_RESOURCES))
    return request_count


def forecast_fetches(
    options: Options, server: ServerInfo, areas: Iterable[AreaInfo], resources: Set[str]
) -> FetchForecast:
    policy, forecast, is_backup = GitPolicy(options, server), FetchForecast(), "repositories" in resources
    for area in areas:
        has_commits = not is_group(area.id) and not area.is_repository_empty
        replaced_count = _count_replaced_requests(area, resources, options.commits_depth)
        if not (is_backup or (has_commits and is_fetch_worthwhile(policy, area, replaced_count))):
            continue
        if refusal := policy.find_refusal(area):
            return FetchForecast(obstacle=refusal.detail)
        forecast.wiki_count += (
            is_backup and area.has_wiki and (server.is_enterprise is not False or not is_group(area.id))
        )
        if has_commits:
            forecast.read_area_ids.update([area.id] if policy.mode != "never" else [])
            forecast.fetch_count += 1
            forecast.byte_count += area.repository_size or 0
            forecast.unknown_size_count += area.repository_size is None
            forecast.ban_risk_count += policy.counts_toward_ban(area)
    return forecast
