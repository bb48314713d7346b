"""Compares `effective_access` for one project with `members/all`, which GitLab computes.

A change to a role or a share has no timestamp in REST. So on a mismatch, the direct members and the shares of the
source areas are fetched again. If those equal the mirror's, the view's rules are wrong.
"""

from collections import Counter
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from copima.gitlab.http import ApiRequest, ApiResponse
from copima.records import Record, get_area_type, get_numeric_id, is_group
from copima.verification.checks import CREATED_AT
from copima.verification.comparison import Finding
from copima.verification.mirror_reader import AccessSource, ProjectGrants
from copima.verification.rest_list import PAGE_SIZE, RestList, SendRequest
from copima.verification.results import Outcome

MAX_PAGE_COUNT, MAX_REQUEST_COUNT = 2, 9
MINIMAL_ACCESS = 5


class AccessComparison:
    def __init__(
        self, project_path: str, project_row: Record, grants: ProjectGrants, fetched_at: datetime, send: SendRequest
    ) -> None:
        self._grants, self._project_row, self._fetched_at, self._send = grants, project_row, fetched_at, send
        self._request_count = 0
        self.rest_list = RestList(f"{project_path}/members/all", {}, None)

    async def _send_request(self, request: ApiRequest) -> ApiResponse:
        self._request_count += 1
        return await self._send(request)

    async def fetch_members(self) -> None:
        while not (self.rest_list.error or self.rest_list.last_page) and self._request_count < MAX_PAGE_COUNT:
            await self.rest_list.fetch_page(self._send_request, self._request_count + 1)

    @property
    def _server_levels(self) -> dict[str, int]:
        """The server's access level by user id, without a suspended share's members, who are listed with no access."""
        levels = {str(row["id"]): row.get("access_level") or 0 for row in self.rest_list.rows}
        return {user_id: level for user_id, level in levels.items() if level > MINIMAL_ACCESS}

    def compare_counts(self) -> list[Finding]:
        """Compare the number of users with each role, for a mirror whose user ids are pseudonyms."""
        server = Counter(self._server_levels.values())
        stored = Counter(self._grants.levels[user_id] for user_id in self._grants.listed_user_ids)
        findings: list[Finding] = [(Outcome.EQUAL, "")] * (server & stored).total()
        for level in sorted(server | stored):
            if server[level] > stored[level] or (server[level] < stored[level] and self.rest_list.last_page):
                counts = f"{stored[level]} in the mirror and {server[level]} on the server"
                findings.append((Outcome.UNVERIFIED, f"the users with access level {level} number {counts}"))
        return findings

    async def compare_users(self) -> list[Finding]:
        server, stored = self._server_levels, self._grants.levels
        user_ids = server.keys() | (self._grants.listed_user_ids if self.rest_list.last_page else set())
        mismatched_ids = sorted((each for each in user_ids if server.get(each) != stored.get(each)), key=int)
        findings: list[Finding] = [(Outcome.EQUAL, "")] * (len(user_ids) - len(mismatched_ids))
        causes: dict[str, Finding] = {}
        async for user_id, cause in self._find_changed_inputs(mismatched_ids):
            causes.setdefault(user_id, cause)
        for user_id in mismatched_ids:
            outcome, reason = causes.get(user_id) or self._classify_rule(
                server.get(user_id, 0) > stored.get(user_id, 0)
            )
            levels = f"{stored.get(user_id, 'none')} in the mirror and {server.get(user_id, 'none')} on the server"
            description = f"the access level of user {user_id} is {levels}; {reason}"
            findings.append((outcome, "" if outcome is Outcome.CHANGED else description))
        return findings

    def _classify_rule(self, is_higher_on_server: bool) -> Finding:
        """Classify a mismatch for which the server has the same members and shares as the mirror."""
        if is_higher_on_server and self._grants.may_lack_shares:
            return Outcome.UNVERIFIED, "a share with a group that this account cannot read can be the cause"
        # Older servers list the members of a suspended share with their roles.
        if is_higher_on_server and any(source.locks_sharing for source in self._grants.sources):
            return Outcome.UNVERIFIED, "a group has suspended the shares of its projects"
        return Outcome.DIFFERENT, "the members and shares are equal, so effective_access and GitLab disagree"

    async def _find_changed_inputs(self, user_ids: list[str]) -> AsyncIterator[tuple[str, Finding]]:
        """Yield each user with a cause of the mismatch. Only the first cause per user is used."""
        sources, pending_ids = self._grants.sources, dict.fromkeys(user_ids)
        general_cause: Finding | None = None
        if source := next((source for source in sources if source.is_modified), None):
            general_cause = Outcome.DIFFERENT, f"the members or shares of {source.path} were modified after the crawl"
        elif source := next((source for source in sources if not source.is_complete), None):
            general_cause = Outcome.UNVERIFIED, f"the mirror lacks members or shares of {source.path}"
        for source in sources:
            if general_cause or not pending_ids:
                break
            rows = await self._fetch_direct_members(source, pending_ids)
            for user_id in list(pending_ids) if rows is not None else ():
                if cause := self._compare_membership(source, user_id, (rows or {}).get(user_id)):
                    del pending_ids[user_id]
                    yield user_id, cause
            share_levels = await self._fetch_share_levels(source) if pending_ids else source.share_levels
            if rows is None or share_levels is None:
                general_cause = Outcome.UNVERIFIED, f"the members and shares of {source.path} were not fetched again"
            elif share_levels != source.share_levels:
                general_cause = Outcome.UNVERIFIED, f"the shares of {source.path} can have changed after the crawl"
        for user_id in pending_ids:
            if general_cause:
                yield user_id, general_cause

    def _compare_membership(self, source: AccessSource, user_id: str, row: Record | None) -> Finding | None:
        level = row.get("access_level") or 0 if row else 0
        if max(level, MINIMAL_ACCESS) == source.member_levels.get(user_id, MINIMAL_ACCESS):
            return None
        created_at = CREATED_AT.get_rest_value(row) if row else None
        if created_at and created_at >= self._fetched_at:
            return Outcome.CHANGED, ""
        # An invitation or an access request keeps its creation time when it is accepted.
        return Outcome.UNVERIFIED, f"the membership in {source.path} can have changed after the crawl"

    async def _fetch_direct_members(self, source: AccessSource, user_ids: Collection[str]) -> dict[str, Record] | None:
        """Fetch the direct members of `source` among `user_ids`. Return None if the result is unknown."""
        query = urlencode({"user_ids[]": list(user_ids), "per_page": PAGE_SIZE}, doseq=True)
        rows = (
            await self._fetch_data(f"{_get_area_path(source)}/members?{query}") if len(user_ids) < PAGE_SIZE else None
        )
        if not isinstance(rows, list) or len(rows) >= PAGE_SIZE:
            return None
        return {str(row.get("id")): row for row in rows if isinstance(row, dict)}

    async def _fetch_share_levels(self, source: AccessSource) -> dict[str, int] | None:
        path = f"{_get_area_path(source)}?with_projects=false"
        row = await self._fetch_data(path) if is_group(source.id) else self._project_row
        try:
            return {str(each["group_id"]): each["group_access_level"] for each in row["shared_with_groups"]}
        except KeyError, TypeError:
            return None

    async def _fetch_data(self, path: str) -> Any:
        if self._request_count >= MAX_REQUEST_COUNT:
            return None
        response = await self._send_request(ApiRequest(path))
        return response.data if response.status == 200 and not response.error else None


def _get_area_path(source: AccessSource) -> str:
    return f"/api/v4/{get_area_type(source.id).lower()}s/{int(get_numeric_id(source.id))}"
