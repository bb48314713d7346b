"""Collection of the GitHub repositories that have a topic."""

from collections.abc import Sequence

from copima.exceptions import CopimaError
from copima.gitlab.http import ApiRequest, get_errors
from copima.portal import innersource_metadata
from copima.portal.context import (
    SearchContext,
    describe_failure,
    exceeds_failure_limit,
    fetch_in_batches,
    get_nested,
    get_nodes,
)
from copima.portal.entries import Entry
from copima.portal.github_activity import ParticipationFetcher
from copima.portal.github_api import GitHubApi
from copima.portal.github_search import RepositorySearch
from copima.portal.repository import Repository, find_guidelines_file, parse_time
from copima.records import Record

DETAILS_BATCH_SIZE = 50
# By GraphQL alias, in the order in which GitHub searches them for contribution guidelines.
GUIDELINES_DIRECTORIES = {"github": ".github", "root": "", "docs": "docs"}
DETAILS_QUERY = (
    "query($ids:[ID!]!){nodes(ids:$ids){...on Repository{isEmpty watchers{totalCount} "
    "repositoryTopics(first:20){nodes{topic{name}}} "
    f'declared:object(expression:"HEAD:{innersource_metadata.FILE_NAME}"){{...on Blob{{text byteSize}}}} '
    + " ".join(
        f'{alias}:object(expression:"HEAD:{path}"){{...on Tree{{entries{{name type}}}}}}'
        for alias, path in GUIDELINES_DIRECTORIES.items()
    )
    + "}}}"
)


class GitHubCollector:
    def __init__(self, context: SearchContext, api: GitHubApi) -> None:
        self._context, self._api = context, api
        self._repositories: dict[str, Repository] = {}  # by node id
        self._search = RepositorySearch(context, api)

    async def collect_repositories(self, queries: Sequence[str], previous_entries: Sequence[Entry]) -> list[Repository]:
        search = self._search
        for query in queries:
            await search.collect_results(query)
        await search.check_previous_entries(previous_entries)
        for item in search.items.values():
            visibility = item.get("visibility") or ("private" if item["private"] else "public")
            if self._context.apply_filters(visibility, item.get("archived", False)):
                self._repositories[item["node_id"]] = _parse_repository(item)
        await fetch_in_batches(self._fetch_details, list(self._repositories), DETAILS_BATCH_SIZE)
        self._check_missing_repositories()
        await ParticipationFetcher(self._context, self._api, self._repositories).fetch_all()
        return list(self._repositories.values())

    def _check_missing_repositories(self) -> None:
        """Warn about a few missing repositories, which a deletion explains. Raise if there are many."""
        context, search = self._context, self._search
        for full_name in sorted(search.missing_names):
            context.log_warning(full_name, "it is deleted or inaccessible, so it is excluded")
        if search.omitted_count:
            context.log_warning("The search", f"it counted {search.omitted_count} more results than it returned")
        missing_count = max(search.omitted_count, len(search.missing_names))
        total_count = missing_count + len(self._repositories)
        if exceeds_failure_limit(missing_count, total_count):
            raise CopimaError(
                f"{context.host} did not return {missing_count} of {total_count} repositories. Check the permissions "
                "of GITHUB_TOKEN, and run again. If the repositories were deleted, delete the existing file first."
            )

    async def _fetch_details(self, node_ids: Sequence[str], is_last_attempt: bool) -> list[str]:
        """Fetch the details of `node_ids`, and return the ids to retry."""
        request = ApiRequest(
            "", {"query": DETAILS_QUERY, "variables": {"ids": node_ids}}, use_extended_retries=is_last_attempt
        )
        response = await self._context.send_request(request, self._api.graphql_url)
        errors = {index: error for error in get_errors(response.data) for index in (error.get("path") or ())[1:2]}
        nodes = get_nested(response.data, "data", "nodes") or [None] * len(node_ids)
        failed_ids = []
        for index, (node_id, node) in enumerate(zip(node_ids, nodes, strict=True)):
            error, repository = errors.get(index, {}), self._repositories[node_id]
            if not node and error.get("type") == "NOT_FOUND":  # the search index lags behind deletions
                del self._repositories[node_id]
                self._search.missing_names.add(repository.full_name)
            elif node and not error:
                self._apply_details(repository, node)
            elif is_last_attempt:
                self._context.record_failure(repository.full_name, "some details", describe_failure(response))
                self._apply_details(repository, node or {})
            else:
                failed_ids.append(node_id)
        return failed_ids

    def _apply_details(self, repository: Repository, node: Record) -> None:
        repository.subscriber_count = get_nested(node, "watchers", "totalCount") or 0
        repository.topics = repository.topics or [link["topic"]["name"] for link in get_nodes(node, "repositoryTopics")]
        if node.get("isEmpty"):
            repository.weekly_commits = self._context.activity_window.count_by_week(())
        if blob := node.get("declared"):
            self._context.load_metadata(repository, blob["text"], blob["byteSize"])
        for alias, directory in GUIDELINES_DIRECTORIES.items():
            entries = get_nested(node, alias, "entries") or ()
            if name := find_guidelines_file(entry["name"] for entry in entries if entry["type"] == "blob"):
                repository.guidelines_path = f"{directory}/{name}".lstrip("/")
                break


def _parse_repository(item: Record) -> Repository:
    return Repository(
        "GitHub",
        int(item["id"]),
        item["full_name"],
        item["html_url"],
        is_public=not item["private"],
        created_at=parse_time(item["created_at"]),
        updated_at=parse_time(item["updated_at"]),
        pushed_at=parse_time(item["pushed_at"]) if item.get("pushed_at") else None,
        description=item.get("description"),
        avatar_url=get_nested(item, "owner", "avatar_url"),
        language=item.get("language"),
        license=item.get("license"),
        default_branch=item.get("default_branch"),
        star_count=item.get("stargazers_count") or 0,
        fork_count=item.get("forks_count") or 0,
        open_issue_count=item.get("open_issues_count") or 0,
        topics=item.get("topics") or [],
    )
