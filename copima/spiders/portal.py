"""The spider of `copima portal`. It has no name, so Scrapy does not list it among the steps of a crawl."""

import asyncio
import logging
from collections.abc import Awaitable
from datetime import UTC, datetime
from functools import partial

from copima.gitlab.http import ApiRequest, ApiResponse
from copima.middlewares.state import ApiServer
from copima.middlewares.waiting import raise_if_stopping, sleep_unless_stopping
from copima.network.origin import GITHUB
from copima.portal.context import SearchContext
from copima.portal.github import GitHubCollector
from copima.portal.github_api import GitHubApi
from copima.portal.gitlab import GitLabCollector
from copima.portal.plan import PortalPlan
from copima.portal.repository import Repository
from copima.portal.sanitize import sanitize_url
from copima.spiders.api import ApiSpider

logger = logging.getLogger(__name__)
MAX_EXAMPLE_COUNT = 5


class PortalSpider(ApiSpider):
    plan: PortalPlan
    _github_servers: dict[str, ApiServer]  # by base URL
    # Both have one item per platform.
    _contexts: list[SearchContext]
    _repository_counts: tuple[int, ...] = ()

    async def run(self) -> None:
        self._github_servers, self._contexts, self._now = {}, [], datetime.now(UTC)
        self._previous_entries = self.plan.output.read_entries()
        searches = [self._search_gitlab(self.options.host)] if self.options.host else []
        searches += [self._search_github(self.options.github)] if self.options.github else []
        results = await asyncio.gather(*searches)
        raise_if_stopping(self.crawler)
        repositories = [repository for result in results for repository in result]
        self.plan.output.write_files(repositories, self._now, is_merged=len(results) > 1)
        urls = {sanitize_url(repository.url) for repository in repositories}
        self._removed_names = [entry["full_name"] for entry in self._previous_entries if entry["html_url"] not in urls]
        self._repository_counts, self.is_done = tuple(map(len, results)), True

    def _create_context(self, host: str) -> SearchContext:
        sleep = partial(sleep_unless_stopping, self.crawler)
        self._contexts.append(SearchContext(host, self.options, self._now, self._send_to_url, sleep))
        return self._contexts[-1]

    def _search_gitlab(self, host: str) -> Awaitable[list[Repository]]:
        is_signed_in = self.selected_account is not None
        if not is_signed_in:
            logger.warning("No token is set (GITLAB_TOKEN), so only public GitLab projects are listed")
        assert self.plan.gitlab_scope
        return GitLabCollector(self._create_context(host), self.plan.gitlab_scope).collect_repositories(is_signed_in)

    def _search_github(self, host: str) -> Awaitable[list[Repository]]:
        api = GitHubApi.from_url(host)
        if host == "https://github.com" and not self.options.org:
            logger.warning("--org is not set, so all repositories on github.com with the topic are listed")
        self._github_servers = {url: ApiServer(url, GITHUB, request) for url, request in api.health_checks.items()}
        return GitHubCollector(self._create_context(host), api).collect_repositories(
            self.plan.github_queries, self._previous_entries
        )

    async def _send_to_url(self, request: ApiRequest, base_url: str) -> ApiResponse:
        return await self.send_request(request, self._github_servers.get(base_url))

    def get_summary_lines(self) -> list[str]:
        path = self.plan.output.path
        if not self.is_done:
            return [f"{path} is unchanged." if path.exists() else f"{path} was not written."]
        lines = []
        for context, listed_count in zip(self._contexts, self._repository_counts, strict=True):
            excluded = ", ".join(f"{count} {reason}" for reason, count in sorted(context.excluded_counts.items()))
            lines.append(f"{context.host}: {listed_count} listed" + (f"; excluded: {excluded}" if excluded else ""))
        if names := self._removed_names:
            examples = ", ".join(names[:MAX_EXAMPLE_COUNT]) + (", …" if len(names) > MAX_EXAMPLE_COUNT else "")
            lines.append(f"Removed {len(names)} of the previous {len(self._previous_entries)} entries: {examples}")
        request_count = self.crawler.stats.get_value("downloader/request_count", 0)
        warning_count = sum(context.warning_count for context in self._contexts)
        totals = f"repositories: {sum(self._repository_counts)}, requests: {request_count}, warnings: {warning_count}"
        return [*lines, f"Wrote {path} ({totals})"]
