"""Fetches the shares of groups and projects with as few requests as the scope allows.

Only REST's row of an area has the role cap and the expiry of its shares. If the crawl has discovered all groups, the
probes determine which areas have shares. Otherwise an invited group can be outside the scope, so every area's row is
needed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import ceil

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue, Task
from copima.gitlab.areas import AreaInfo
from copima.gitlab.http import MAX_PAGE_SIZE, ApiResponse
from copima.gitlab.resources import RESOURCES
from copima.gitlab.rest import RestListHandler, RestPageTask, classify_failure
from copima.gitlab.server_info import ServerInfo
from copima.planning.scope import list_ancestors
from copima.records import INSTANCE, Gap, Record, get_area_type, get_numeric_id, is_group
from copima.steps.access_review.probes import NAMESPACE, ProbeResults, create_probes
from copima.steps.targets import CrawlTargets
from copima.storage.mirror import Mirror
from copima.streams import StreamKey

RESOURCE = "shares"
# The kind of the staged values that identify the projects whose shares a list has returned.
LISTED = "listed"
# A page of a list costs the server more than one project's row, so it must replace more requests than this.
MIN_PROJECTS_PER_PAGE = 3


class FetchAreaShares(RestPageTask, frozen=True):
    # The global ids of the invited groups that the probes have found.
    expected_group_ids: tuple[str, ...] = ()


class ListProjectShares(RestPageTask, frozen=True):
    @property
    def stream(self) -> StreamKey:
        return StreamKey(INSTANCE, RESOURCE)


def create_area_task(area_id: str, expected_group_ids: Iterable[str] = ()) -> FetchAreaShares:
    source_name = f"{RESOURCE}:{get_area_type(area_id)}/"
    return FetchAreaShares(source_name, area_id, expected_group_ids=tuple(expected_group_ids))


class SharePlanner:
    """Plans the requests for shares. Each method takes the areas that are due, and runs in the next phase, in order."""

    def __init__(self, mirror: Mirror, staging: StagingStore, targets: CrawlTargets, server: ServerInfo) -> None:
        self._mirror, self._staging, self._server = mirror, staging, server
        self._unnamed_scopes = [part.scope for part in targets.plan.parts if not part.scope.is_named]
        self._is_whole_instance = any(not scope.is_memberships for scope in self._unnamed_scopes)

    @cached_property
    def _areas(self) -> dict[str, AreaInfo]:
        """All discovered areas, including those that are excluded or belong to another shard."""
        index = self._mirror.index
        return {area.id: area for area in index.list_discovered_areas(index.crawl_number)}

    def _list_groups(self) -> list[AreaInfo]:
        return [area for area in self._areas.values() if is_group(area.id)]

    def _can_probe(self) -> bool:
        """Return True if probing is reliable. A fine-grained token's lists omit rows; a dropped group has no path."""
        stream = self._mirror.state.find_stream(INSTANCE, "groups")
        has_all_groups = not (stream and any(gap.reason == "failed" for gap in stream.list_gaps()))
        has_paths = all(group.path for group in self._list_groups())
        return self._is_whole_instance and has_all_groups and has_paths and not self._server.is_fine_grained

    def create_probes(self, area_ids: list[str]) -> Iterator[Task]:
        if not self._can_probe():
            return
        if any(map(is_group, area_ids)):
            yield from create_probes("Group", self._list_groups())
        # If the stored shares already require the list of all projects, the probes would add nothing to it.
        project_ids = [area_id for area_id in area_ids if not is_group(area_id)]
        shared_ids = [each for each in project_ids if self._mirror.state.get_file(each, RESOURCE).size]
        if project_ids and not any(self._plan_lists(shared_ids)):
            yield from create_probes("Project", self._list_groups())

    def _find_candidates(self, area_ids: list[str]) -> dict[str, list[str]]:
        """Return the areas that may have shares, each with the invited groups that are known."""
        probes = ProbeResults(self._staging, self._list_groups())
        complete_types = probes.complete_types if self._can_probe() else set()
        return {
            area_id: probes.invited_group_ids.get(area_id, [])
            for area_id in area_ids
            if area_id in probes.invited_group_ids or get_area_type(area_id) not in complete_types
        }

    def list_projects(self, area_ids: list[str]) -> Iterator[Task]:
        return self._plan_lists([candidate for candidate in self._find_candidates(area_ids) if not is_group(candidate)])

    def _plan_lists(self, project_ids: list[str]) -> Iterator[Task]:
        areas, roots = self._areas, {group.path.lower(): group.id for group in self._list_groups()}

        def find_list_owner(project_id: str) -> str | None:
            if self._unnamed_scopes:
                return INSTANCE
            return next((roots[path] for path in list_ancestors(areas[project_id].path) if path in roots), None)

        row_counts = Counter(find_list_owner(area_id) for area_id in areas if project_ids and not is_group(area_id))
        for owner_id, project_count in Counter(map(find_list_owner, project_ids)).items():
            page_count = ceil(row_counts[owner_id] / MAX_PAGE_SIZE)
            if owner_id is not None and project_count > page_count * MIN_PROJECTS_PER_PAGE:
                params = {} if owner_id or self._is_whole_instance else {"membership": "true"}
                yield ListProjectShares(f"projects:{get_area_type(owner_id)}/projects", owner_id, params=params)

    def fetch_remaining_areas(self, area_ids: list[str]) -> Iterator[Task]:
        """Yield a task for each candidate that no list returned, or that has fewer shares than the probes found."""
        listed = self._staging.get_values(NAMESPACE, LISTED)
        for area_id, group_ids in self._find_candidates(area_ids).items():
            if area_id not in listed or not set(listed[area_id].split()).issuperset(map(get_numeric_id, group_ids)):
                yield create_area_task(area_id, group_ids)


def _add_shares(mirror: Mirror, area_id: str, row: Record, batch: ResponseBatch) -> list[str]:
    """Add the shares in `row` to `batch`, and return the numeric ids of the invited groups."""
    stream, links = StreamKey(area_id, RESOURCE), row.get("shared_with_groups")
    if not isinstance(links, list):
        detail = "this GitLab's REST API omits shared_with_groups"
        batch.gaps.append(Gap(INSTANCE, RESOURCE, "unsupported", detail, get_area_type(area_id)))
        if mirror.index.has_rows(stream):  # only a gap without a key prevents their deletion
            batch.gaps.append(Gap(*stream, "failed", detail))
        return []
    shares = [RESOURCES[RESOURCE].normalize(link) for link in links if isinstance(link, dict) and "group_id" in link]
    if len(shares) < len(links):
        batch.gaps.append(Gap(*stream, "failed", "shared_with_groups contains an element that is not a share"))
    for share in shares:
        batch.add_record(stream, share | {"_area": area_id})
    return [str(share["group_id"]) for share in shares]


class AreaSharesHandler(RestListHandler[FetchAreaShares]):
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def parse_response(self, task: FetchAreaShares, response: ApiResponse, batch: ResponseBatch) -> None:
        row = response.data
        if response.status != 200 or response.error or not isinstance(row, dict) or "id" not in row:
            reason, detail = classify_failure(response)
            if reason != "failed" or response.error or not batch.retry_task(task):
                batch.add_gap(task, reason, detail)
            return
        found_ids = _add_shares(self._mirror, task.area_id, row, batch)
        # REST omits a share with a group that the account may not read (app/models/group.rb).
        for group_id in map(get_numeric_id, task.expected_group_ids):
            if group_id not in found_ids:
                batch.add_gap(task, "denied", "GraphQL shows a share with this group, and REST does not", group_id)


class ProjectListHandler(RestListHandler[ListProjectShares]):
    """Handles a project list. A failure adds no gap, because unreturned projects are requested individually."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def parse_response(self, task: ListProjectShares, response: ApiResponse, batch: ResponseBatch) -> None:
        super().parse_response(task, response, batch)
        batch.gaps = [gap for gap in batch.gaps if gap.area or gap.key]

    def handle_rows(self, task: ListProjectShares, rows: list[Record], batch: ResponseBatch) -> None:
        for row in rows:
            area_id = f"gid://gitlab/Project/{row['id']}"
            attempt = self._mirror.index.find_attempt(StreamKey(area_id, RESOURCE))
            if attempt and attempt[1]:
                group_ids = _add_shares(self._mirror, area_id, row, batch)
                batch.staged_values.append(StagedValue(NAMESPACE, LISTED, area_id, " ".join(group_ids)))
