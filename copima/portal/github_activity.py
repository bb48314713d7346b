"""Weekly commit counts from GitHub, which responds with 202 until it has computed them."""

from collections.abc import Mapping, Sequence
from itertools import batched
from urllib.parse import quote

from copima.gitlab.http import ApiRequest
from copima.portal.activity import WEEKS_PER_YEAR
from copima.portal.context import SearchContext, describe_failure, get_nested, get_nodes, run_concurrently
from copima.portal.github_api import GitHubApi
from copima.portal.repository import Repository, format_time

RETRY_DELAYS_SECONDS = (1, 3, 8, 18)
NO_DATA_STATUSES = (204, 404, 409)
HISTORY_BATCH_SIZE = 25
# With more pending repositories than this, their commits are counted through GraphQL.
MAX_POLLED_REPOSITORIES = 10
HISTORY_QUERY = (
    "query($ids:[ID!]!,$since:GitTimestamp!,$until:GitTimestamp!){nodes(ids:$ids){...on Repository{"
    "defaultBranchRef{target{...on Commit{history(first:100,since:$since,until:$until){"
    "pageInfo{hasNextPage} nodes{committedDate parents{totalCount}}}}}}}}}"
)


class ParticipationFetcher:
    def __init__(self, context: SearchContext, api: GitHubApi, repositories: Mapping[str, Repository]) -> None:
        self._context, self._api, self._repositories = context, api, repositories
        self._pending_ids = {
            node_id for node_id, repository in repositories.items() if repository.weekly_commits is None
        }

    async def fetch_all(self) -> None:
        await run_concurrently(self._fetch_statistics, sorted(self._pending_ids))
        # With a cold cache most responses are 202, and polling would double the number of requests.
        if len(self._pending_ids) > MAX_POLLED_REPOSITORIES:
            batches = batched(sorted(self._pending_ids), HISTORY_BATCH_SIZE, strict=False)
            await run_concurrently(self._count_commits, batches)
        for seconds in RETRY_DELAYS_SECONDS:
            if self._pending_ids:
                await self._context.sleep(seconds)
                await run_concurrently(self._fetch_statistics, sorted(self._pending_ids))
        for node_id in sorted(self._pending_ids):
            full_name = self._repositories[node_id].full_name
            self._context.log_warning(full_name, "GitHub is still computing its statistics, so it has no chart")

    async def _fetch_statistics(self, node_id: str) -> None:
        repository = self._repositories[node_id]
        request = ApiRequest(f"/repos/{quote(repository.full_name)}/stats/participation")
        response = await self._context.send_request(request, self._api.rest_url)
        if response.status == 202:
            return
        self._pending_ids.remove(node_id)
        counts = get_nested(response.data, "all")
        is_valid = counts and isinstance(counts, list) and all(type(count) is int for count in counts)
        if response.status == 200 and is_valid:
            repository.weekly_commits = ([0] * WEEKS_PER_YEAR + counts)[-WEEKS_PER_YEAR:]
        elif response.error or counts or response.status not in (200, *NO_DATA_STATUSES):
            self._context.record_failure(repository.full_name, "its weekly commits", describe_failure(response))

    async def _count_commits(self, node_ids: Sequence[str]) -> None:
        """Count the commits of the repositories whose activity window fits on one page. The others remain pending."""
        window = self._context.activity_window
        variables = {"ids": node_ids, "since": format_time(window.start), "until": format_time(window.end)}
        request = ApiRequest("", {"query": HISTORY_QUERY, "variables": variables}, use_extended_retries=False)
        response = await self._context.send_request(request, self._api.graphql_url)
        if get_nested(response.data, "errors"):
            return
        for node_id, node in zip(node_ids, get_nested(response.data, "data", "nodes") or (), strict=False):
            history = get_nested(node, "defaultBranchRef", "target", "history")
            if history and not history["pageInfo"]["hasNextPage"]:
                dates = (
                    commit["committedDate"] for commit in get_nodes(history) if commit["parents"]["totalCount"] < 2
                )
                self._repositories[node_id].weekly_commits = window.count_by_week(dates)
                self._pending_ids.remove(node_id)
