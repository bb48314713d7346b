"""Collection of the GitLab projects that have a topic."""

import re
from collections.abc import Sequence
from typing import Any, cast
from urllib.parse import urljoin

from copima.core.tasks import ResponseBatch
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.pagination import Paginator
from copima.gitlab.graphql.response import DENIAL_MESSAGE
from copima.gitlab.graphql.tasks import FetchPage, ListReference, PagePosition, PageTask
from copima.gitlab.http import ApiResponse, get_errors
from copima.gitlab.server_info import fetch_server_info
from copima.planning.scope import Scope
from copima.portal.context import (
    SearchContext,
    describe_failure,
    fetch_in_batches,
    get_nested,
    get_nodes,
    run_concurrently,
)
from copima.portal.gitlab_queries import ProjectQueries
from copima.portal.gitlab_rest import ProjectRestFetcher
from copima.portal.repository import Repository, find_guidelines_file, parse_commit_time, parse_time
from copima.records import Record, get_numeric_id
from copima.steps.areas.lookups import PROJECTS_SOURCE

DETAILS_BATCH_SIZE = 20  # each project costs GitLab several Gitaly calls
PAGE_SIZES = (100, 100, 25, 5)  # one per attempt
# GitLab appends this to the path of a project or group when it schedules its deletion (mark_for_deletion_service.rb).
DELETION_SUFFIX = re.compile(r"-deletion_scheduled-\d+(/|$)")


class GitLabCollector:
    def __init__(self, context: SearchContext, scope: Scope) -> None:
        self._context, self._scope = context, scope
        self._queries = ProjectQueries(context, ServerCapabilities())
        # Both by global id.
        self._listed_nodes: dict[str, Record] = {}
        self._detail_nodes: dict[str, Record] = {}

    async def collect_repositories(self, is_signed_in: bool) -> list[Repository]:
        context = self._context
        server_info = await fetch_server_info(context.send_request, context.host, is_signed_in)
        self._queries.capabilities.complexity_limit = server_info.complexity_limit
        self._queries.only_memberships = self._scope.is_memberships and is_signed_in
        await run_concurrently(self._list_projects, context.options.topic)
        await run_concurrently(
            self._verify_area_exists, sorted((self._scope.groups | self._scope.projects) - self._scope.sample)
        )
        project_ids = [
            project_id
            for project_id, node in self._listed_nodes.items()
            if self._scope.includes_path(node["fullPath"])
            and context.apply_filters(node["visibility"], node["archived"] or _is_scheduled_for_deletion(node))
        ]
        await fetch_in_batches(self._fetch_details, project_ids, DETAILS_BATCH_SIZE)
        nodes = {_parse_repository(node): node for node in self._detail_nodes.values()}
        await run_concurrently(lambda repository: self._add_git_data(repository, nodes[repository]), nodes)
        return list(nodes)

    async def _verify_area_exists(self, path: str) -> None:
        """Raise for a misspelled or renamed --group or --project, which would silently remove its entries."""
        if any(f"{node['fullPath'].lower()}/".startswith(f"{path}/") for node in self._listed_nodes.values()):
            return
        area_type, host = "group" if path in self._scope.groups else "project", self._context.host
        response = await self._queries.fetch_area(area_type, path)
        if response.error or get_errors(response.data):
            raise CopimaError(
                f"The lookup of the {area_type} {path} failed on {host} ({describe_failure(response)}). Run again."
            )
        if str(get_nested(response.data, "data", area_type, "fullPath")).lower() != path:
            raise UsageError(
                f"{host} has no {area_type} {path}, or the token has no access to it. "
                "Check the path, and whether it has been renamed."
            )

    async def _list_projects(self, topic: str) -> None:
        """List the projects with `topic`. The crawl's paginator also bypasses pages whose rows are all hidden."""
        paginator = Paginator(self._queries.capabilities, self._context.now.timestamp())
        batch = ResponseBatch(next_tasks=[FetchPage(ListReference(PROJECTS_SOURCE))])
        while batch.next_tasks:
            task = cast(PageTask, batch.next_tasks.pop())
            page, page_size = await self._fetch_page(topic, task.position)
            self._listed_nodes |= {node["id"]: node for node in get_nodes(page)}
            paginator.schedule_next_page(task, page_size, page, batch)
        if batch.gaps:
            raise CopimaError(
                f"Cannot list the projects with topic {topic!r} on {self._context.host}: {batch.gaps[0].detail}. "
                "Use a token that can read more of them."
            )

    async def _fetch_page(self, topic: str, position: PagePosition) -> tuple[Record, int]:
        """Return the connection, and the page size with which it was requested."""
        for page_size in PAGE_SIZES:
            response = await self._queries.fetch_project_page(topic, position, page_size)
            page: Record | None = get_nested(response.data, "data", "projects")
            if page and not get_errors(response.data):
                return page, page_size
            if response.error and not response.is_overloaded:  # the middleware has already retried it
                break
        error_type = UsageError if response.status in (401, 403) else CopimaError
        raise error_type(
            f"Cannot list the projects with topic {topic!r} on {self._context.host} ({describe_failure(response)}). "
            "Check the server and the token, and run again."
        )

    async def _fetch_details(self, project_ids: Sequence[str], is_last_attempt: bool) -> list[str]:
        """Fetch the details of `project_ids`, and return the ids to retry."""
        response = await self._queries.fetch_details(project_ids, use_extended_retries=is_last_attempt)
        nodes, failed_ids = _parse_details(response)
        if not failed_ids and get_nested(response.data, "data", "projects"):
            # A project that is absent without an error was deleted or made inaccessible after it was listed.
            self._detail_nodes |= nodes
            return []
        if not is_last_attempt:
            self._detail_nodes |= {
                project_id: nodes[project_id] for project_id in nodes if project_id not in failed_ids
            }
            return [project_id for project_id in project_ids if project_id not in self._detail_nodes]
        (project_id,) = project_ids
        path = self._listed_nodes[project_id]["fullPath"]
        if not _has_required_fields(nodes.get(project_id)):
            fallback = await self._queries.fetch_details(project_ids, use_extended_retries=True, with_git_data=False)
            nodes, _ = _parse_details(fallback)
        if not _has_required_fields(nodes.get(project_id)):
            raise CopimaError(
                f"Cannot fetch the project {path} from {self._context.host} ({describe_failure(response)}). "
                "Run again later, or remove the topic from that project."
            )
        self._context.record_failure(path, "some details", describe_failure(response))
        self._detail_nodes |= nodes
        return []

    async def _add_git_data(self, repository: Repository, node: Record) -> None:
        git_data, window = node.get("repository"), self._context.activity_window
        if not git_data:  # the token may not read it, or the feature is disabled
            return
        if git_data.get("empty"):
            repository.weekly_commits = window.count_by_week(())
            return
        fetcher = ProjectRestFetcher(self._context, repository)
        for blob in get_nodes(git_data, "blobs"):
            self._context.load_metadata(repository, blob.get("rawTextBlob"), int(blob.get("size") or 0))
        root_blobs = get_nested(git_data, "tree", "blobs")
        repository.guidelines_path = find_guidelines_file(blob["name"] for blob in get_nodes(root_blobs))
        if not repository.guidelines_path and (not root_blobs or root_blobs["pageInfo"]["hasNextPage"]):
            await fetcher.find_guidelines()
        if "languages" not in node and "language" not in repository.metadata:
            await fetcher.find_language()
        has_commit_date = get_nested(git_data, "tree", "lastCommit", "committedDate")
        if has_commit_date and repository.pushed_at and repository.pushed_at < window.start:
            repository.weekly_commits = window.count_by_week(())
        else:
            await fetcher.count_commits()
        await fetcher.fetch_logo()


def _parse_details(response: ApiResponse) -> tuple[dict[str, Record], set[str | None]]:
    """Return the nodes by id, and the ids that have an error. None represents an error without a node."""
    nodes = get_nested(response.data, "data", "projects", "nodes") or []
    failed_ids = set()
    for error in get_errors(response.data):
        if DENIAL_MESSAGE not in str(error.get("message")):
            index = next((segment for segment in error.get("path") or () if isinstance(segment, int)), len(nodes))
            failed_ids.add(get_nested(nodes[index], "id") if index < len(nodes) else None)
    return {node["id"]: node for node in nodes if node}, failed_ids


def _is_scheduled_for_deletion(node: Record) -> bool:
    """Return True if `node` is marked for deletion. Older releases lack both fields, and append "-deleted-ID"."""
    path = node["fullPath"]
    is_renamed = DELETION_SUFFIX.search(path) or path.endswith(f"-deleted-{get_numeric_id(node['id'])}")
    return bool(node.get("markedForDeletion") or node.get("markedForDeletionOn") or is_renamed)


def _has_required_fields(node: Record | None) -> bool:
    return all(get_nested(node, name) for name in ("webUrl", "createdAt"))


def _parse_repository(node: Record) -> Repository:
    avatar_url = node.get("avatarUrl") or get_nested(node, "group", "avatarUrl")
    main_language: Any = max(node.get("languages") or (), key=lambda language: language["share"] or 0, default=None)
    last_commit = get_nested(node, "repository", "tree", "lastCommit") or {}
    return Repository(
        "GitLab",
        int(get_numeric_id(node["id"])),
        node["fullPath"],
        node["webUrl"],
        is_public=node["visibility"] == "public",
        created_at=parse_time(node["createdAt"]),
        updated_at=parse_time(node.get("lastActivityAt") or node["createdAt"]),
        pushed_at=parse_commit_time(last_commit.get("committedDate") or last_commit.get("authoredDate")),
        title=node["name"] if node["name"] != node["path"] else None,
        description=node.get("description"),
        avatar_url=avatar_url and urljoin(node["webUrl"], avatar_url),
        language=get_nested(main_language, "name"),
        default_branch=get_nested(node, "repository", "rootRef"),
        star_count=node.get("starCount") or 0,
        fork_count=node.get("forksCount") or 0,
        open_issue_count=node.get("openIssuesCount") or 0,
        topics=node.get("topics") or [],
    )
