"""The project data that GitLab provides only through REST, in all or in some releases."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlencode

from copima.gitlab.http import ApiRequest, ApiResponse
from copima.portal import logos
from copima.portal.context import SearchContext, describe_failure, get_nested
from copima.portal.repository import Repository, find_guidelines_file, format_time
from copima.records import Record

PAGE_SIZE, MAX_COMMIT_PAGES, MAX_TREE_PAGES = 100, 100, 20
DENIAL_STATUSES = (401, 403, 404)


class ProjectRestFetcher:
    def __init__(self, context: SearchContext, repository: Repository) -> None:
        self._context, self._repository = context, repository

    async def count_commits(self) -> None:
        """Count the default branch's commits without merges, as GitHub does. GraphQL does not identify merges."""
        window, dates_by_id = self._context.activity_window, {}

        def add_commits(commits: list[Record]) -> None:
            non_merges = (commit for commit in commits if len(commit["parent_ids"]) < 2)
            dates_by_id.update({commit["id"]: commit["committed_date"] for commit in non_merges})

        parameters = {"since": format_time(window.start), "until": format_time(window.end)}
        is_complete = await self._fetch_pages(
            "its commits", "repository/commits", parameters, MAX_COMMIT_PAGES, add_commits
        )
        if is_complete or dates_by_id:
            self._repository.weekly_commits = window.count_by_week(dates_by_id.values())
            self._repository.is_history_truncated = not is_complete

    async def find_guidelines(self) -> None:
        file_names: list[str] = []

        def add_entries(entries: list[Record]) -> None:
            file_names.extend(entry["name"] for entry in entries if entry["type"] == "blob")

        await self._fetch_pages("the files in its root", "repository/tree", {}, MAX_TREE_PAGES, add_entries)
        self._repository.guidelines_path = find_guidelines_file(file_names)

    async def find_language(self) -> None:
        response = await self._context.send_request(ApiRequest(self._build_path("languages", {})))
        if self._check_response(response, "its languages", dict):
            self._repository.language = max(response.data, key=response.data.get, default=None)

    async def fetch_logo(self) -> None:
        """Fetch the logo. If that fails, the entry keeps its GitLab URL, which works for signed-in viewers."""
        repository, context = self._repository, self._context
        if not (logo_path := logos.get_private_logo_path(repository)):
            return
        parameters = {"ref": repository.default_branch or "HEAD"}
        path = self._build_path(f"repository/files/{quote(logo_path, safe='')}", parameters)
        response = await context.send_request(
            ApiRequest(path, use_extended_retries=False, max_bytes=2 * logos.MAX_BYTES)
        )
        content = b64decode(get_nested(response.data, "content") or "")
        if response.status == 404:
            del repository.metadata["logo"]
            context.log_warning(repository.full_name, f"its logo {logo_path[:200]} is not on the default branch")
        elif not content or len(content) > logos.MAX_BYTES:
            is_too_large = content or response.is_overloaded
            cause = f"larger than {logos.MAX_BYTES // 2**20} MiB" if is_too_large else describe_failure(response)
            context.log_warning(repository.full_name, f"its logo was not copied ({cause}), so viewers must sign in")
        elif not content.startswith(b"version https://git-lfs"):  # only the web route resolves an LFS pointer
            repository.logo_content = content

    async def _fetch_pages(
        self,
        subject: str,
        route: str,
        parameters: dict[str, Any],
        max_pages: int,
        handle_page: Callable[[list[Record]], None],
    ) -> bool:
        """Return True if the last page was reached. `subject` names the list in warnings."""
        for page_number in range(1, max_pages + 1):
            path = self._build_path(route, parameters | {"per_page": PAGE_SIZE, "page": page_number})
            response = await self._context.send_request(ApiRequest(path))
            if not self._check_response(response, subject, list):
                return False
            handle_page(response.data)
            # Some proxies remove the pagination headers.
            if not response.data or not response.headers.get("x-next-page", len(response.data) == PAGE_SIZE):
                return True
        message = f"only the first {max_pages * PAGE_SIZE:,} of {subject} were read"
        self._context.log_warning(self._repository.full_name, message)
        return False

    def _build_path(self, route: str, parameters: dict[str, Any]) -> str:
        return f"/api/v4/projects/{self._repository.id}/{route}?{urlencode(parameters)}".removesuffix("?")

    def _check_response(self, response: ApiResponse, subject: str, expected_type: type) -> bool:
        """Return True if `response` has data of `expected_type`. Otherwise record a warning or a failure."""
        if response.status == 200 and isinstance(response.data, expected_type):
            return True
        if response.status in DENIAL_STATUSES and not response.error:
            self._context.log_warning(self._repository.full_name, f"access to {subject} is denied ({response.message})")
        else:
            self._context.record_failure(self._repository.full_name, subject, describe_failure(response))
        return False
