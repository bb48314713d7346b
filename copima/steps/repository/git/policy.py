"""Decides which repositories may be fetched, and stops fetching when the server rejects a fetch."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from copima.config.options import Options
from copima.git.program import find_program_problem
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import ApiResponse
from copima.gitlab.server_info import ServerInfo
from copima.network.connection import ConnectionConfig
from copima.records import GapReason, is_group
from copima.steps.downloads import MEGABYTE
from copima.storage.repositories import RepositoryKind

# These apply to every repository: a disabled protocol, and a token without the scope (lib/gitlab/git_access.rb).
GENERAL_REFUSAL = re.compile(r"over HTTP is not allowed|You are not allowed to download code\.$")
BLOCKED_ACCOUNT = re.compile(r"\b(blocked|banned)\b")
# Each 401 is requested twice, and 30 failed logins in 3 minutes can ban the client's address.
MAX_CONSECUTIVE_FAILURES = 4


class Refusal(NamedTuple):
    reason: GapReason
    detail: str


def counts_toward_ban(server: ServerInfo, area: AreaInfo) -> bool:
    """Return True if downloading the project's repository, with Git or as an archive, may count toward a ban.

    GitLab Ultimate can limit how many non-public projects a user downloads, and no API shows a user whether it does.
    Administrators are exempt (doc/administration/reporting/git_abuse_rate_limit.md). The limit of a group, which would
    apply to them, is available by default only on gitlab.com.
    """
    is_exempt = not server.user or (server.is_admin and server.user.is_admin_in_rest is not False)
    return not (is_exempt or server.is_enterprise is False or area.is_public or is_group(area.id))


def describe_ban_risk(project_count: int) -> str:
    return (
        f"{project_count:,} non-public project{'s count' if project_count > 1 else ' counts'} toward GitLab's download "
        "ban, if this server has one. Exceeding its limit can lock the account: see docs/backup.md."
    )


class GitPolicy:
    def __init__(self, options: Options, server: ServerInfo) -> None:
        self._options, self._server, self.mode = options, server, options.git
        self.max_bytes = options.git_max_mb * MEGABYTE
        # The denial that stops all further fetches, and the one that stops those which count toward the ban.
        self._general_refusal: Refusal | None = None
        self.ban_sign = ""
        self.has_succeeded = False
        self._consecutive_failure_count = 0
        self.fetch_count = self.request_count = self.byte_count = 0
        # By cause: the repositories for which Git was chosen, and that the REST API has read instead.
        self.fallback_counts: Counter[str] = Counter()

    def counts_toward_ban(self, area: AreaInfo) -> bool:
        return counts_toward_ban(self._server, area)

    def allows_fetch(self, area: AreaInfo) -> bool:
        """Return True if --git allows a fetch that is not for a backup."""
        is_safe = not self.counts_toward_ban(area) and (area.repository_size or 0) <= self.max_bytes
        return self.mode == "always" or (self.mode == "auto" and is_safe)

    def risks_ban(self, area: AreaInfo, resources: Collection[str]) -> bool:
        """Return True if the options make a crawl of `resources` download a project that counts toward a ban."""
        is_read = self.allows_fetch(area) and ("commits" in resources or "tree" in resources)
        return (
            (is_read or "repositories" in resources) and self.counts_toward_ban(area) and not area.is_repository_empty
        )

    @cached_property
    def _local_refusal(self) -> Refusal | None:
        if self._server.user and ConnectionConfig.from_options(self._options).has_gateway_authorization:
            return Refusal("unsupported", "COPIMA_HEADERS sets Authorization, which Git needs for the token")
        return Refusal("failed", problem) if (problem := find_program_problem()) else None

    def find_refusal(self, area: AreaInfo) -> Refusal | None:
        """Return why the area's repositories must not be requested."""
        if self.ban_sign and self.counts_toward_ban(area):
            return Refusal("failed", f"not requested, because a download ban may be in force ({self.ban_sign})")
        return self._general_refusal or self._local_refusal

    def record_success(self) -> None:
        self.has_succeeded, self._consecutive_failure_count = True, 0

    def record_failure(self, area: AreaInfo, kind: RepositoryKind, response: ApiResponse) -> Refusal:
        status, message = response.status, str((response.data or {}).get("message")) if not response.error else ""
        is_denial = not response.error and status in (401, 403, 404)
        refusal = Refusal("denied" if is_denial else "failed", response.error or response.message)
        if status == 403 and GENERAL_REFUSAL.search(message):
            self._general_refusal = refusal
        elif status == 403 and self.counts_toward_ban(area) and (kind != "wiki" or BLOCKED_ACCOUNT.search(message)):
            # REST has just listed the branches, so this is neither a Guest nor a disabled repository.
            self.ban_sign = self.ban_sign or refusal.detail
        elif (status == 401 and self._server.user) or not (is_denial or self.has_succeeded):
            self._consecutive_failure_count += 1
            if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
                self._general_refusal = refusal
        return refusal

    def list_notices(self) -> Iterator[str]:
        if self.fetch_count:
            yield (
                f"Git made {self.fetch_count:,} fetch{'es' * (self.fetch_count > 1)} of "
                f"{self.byte_count / MEGABYTE:,.1f} MB in all, in {self.request_count:,} of the requests."
            )
        if total := self.fallback_counts.total():
            ((cause, _),), other_count = self.fallback_counts.most_common(1), len(self.fallback_counts) - 1
            others = f", and {other_count} other cause{'s' * (other_count > 1)}" if other_count else ""
            noun = "repository" if total == 1 else "repositories"
            yield f"The REST API read {total:,} {noun} in place of Git: {cause.removesuffix('.')}{others}."
        if self.ban_sign:
            yield (
                "GitLab refused a download in a way that may mean a download ban, so no further non-public project "
                "was downloaded. Ask an administrator before you run this again."
            )
