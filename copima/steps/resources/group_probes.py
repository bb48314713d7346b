"""In a sync, one list of a top-level group shows which areas have unchanged labels, milestones or releases.

Opening such a list under each project costs the server up to 17 ms, even if it is empty. A label does not name its
project, so the group's rows are not stored. They are compared with the mirror, and a project that differs is listed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import orjson
from msgspec.structs import replace

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, SchedulingInfo, StagedValue, Task
from copima.gitlab.graphql.builder import FORWARD_PAGE_INFO, Nesting, create_page_arguments
from copima.gitlab.graphql.complexity import Fragment, join_fragments, select_field, select_nodes
from copima.gitlab.graphql.handlers import ListServices, PageHandler
from copima.gitlab.graphql.parser import RowParser
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import ListReference, PagePosition, PageTask
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.planning.scope import list_ancestors
from copima.records import is_group
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.index import RecordIndex
from copima.storage.lines import create_line
from copima.storage.streams import StreamTracker
from copima.streams import StreamKey


class GroupList(NamedTuple):
    # The lists that it covers, a project's first. The group has a field of the same name and type.
    source_names: tuple[str, ...]
    args: Mapping[str, str]
    includes_archived_projects: bool = True
    # The list omits the projects whose issues and merge requests are both disabled or restricted for the account.
    requires_threads: bool = True


GROUP_LISTS = {
    # app/finders/labels_finder.rb
    "labels": GroupList(
        ("labels:Project.labels", "labels:Group.labels"),
        {"includeDescendantGroups": "true", "archived": "null"},
        includes_archived_projects=False,
    ),
    # app/graphql/resolvers/group_milestones_resolver.rb. A subgroup's rows are parsed as those of a project are.
    "milestones": GroupList(("milestones:Project.milestones",), {"includeDescendants": "true", "sort": "CREATED_ASC"}),
    # app/finders/releases/group_releases_finder.rb
    "releases": GroupList(("releases:Project.releases",), {"sort": "RELEASED_AT_ASC"}, requires_threads=False),
}
MIN_AREA_COUNT = 3
ROW, COMPLETE = "row", "complete"


class ProbeGroupList(PageTask, frozen=True):
    """Stage one page of a list that covers all projects below a group."""

    # A list that exceeds this row count contains new rows, so its remaining pages are not fetched.
    max_row_count: int = 0


def _get_namespace(group_id: str, resource: str) -> str:
    return f"group probe {group_id} {resource}"


class GroupProbes:
    def __init__(
        self,
        services: ListServices,
        index: RecordIndex,
        staging: StagingStore,
        tracker: StreamTracker,
        targets: CrawlTargets,
    ) -> None:
        self._index, self._staging, self._tracker, self._targets = index, staging, tracker, targets
        self._is_fine_grained = services.builder.is_fine_grained
        self.handlers = Handlers(graphql={ProbeGroupList: _ProbeHandler(services)})

    def _list_subtrees(self) -> dict[tuple[str, str], list[StreamTarget]]:
        """Return the streams below each topmost group that is wholly in scope, by that group's id and resource."""
        scopes, subtrees = [part.scope for part in self._targets.plan.parts], defaultdict(list)
        if self._tracker.crawl.max_refresh_age is None or self._is_fine_grained:
            return {}
        group_ids = {
            area.path.lower(): area.id
            for area in self._targets.areas.values()
            if is_group(area.id) and any(s.names_path(area.path) and not (s.shard or s.excluded) for s in scopes)
        }
        for target in self._targets.iterate_streams(GROUP_LISTS):
            if group_id := next(filter(None, map(group_ids.get, list_ancestors(target.area.path))), None):
                subtrees[group_id, target.resource].append(target)
        return subtrees

    def _can_skip(self, target: StreamTarget) -> bool:
        area, tracker, group_list = target.area, self._tracker, GROUP_LISTS[target.resource]
        is_covered = group_list.includes_archived_projects or not area.is_archived
        is_covered &= area.has_threads or not group_list.requires_threads
        if area.is_importing or not is_covered:
            return False
        return tracker.get_watermark(tracker.find_current_view(target.key, target.context, target.options)) is not None

    def create_tasks(self) -> Iterator[Task]:
        for (group_id, resource), targets in self._list_subtrees().items():
            row_count = sum(1 for target in targets for _ in self._index.iterate_rows(target.key))
            if row_count and sum(map(self._can_skip, targets)) >= MIN_AREA_COUNT:
                path = self._targets.get_area(group_id).path
                yield ProbeGroupList(
                    ListReference(GROUP_LISTS[resource].source_names[0], group_id, path),
                    PagePosition(remaining_row_count=row_count),
                    max_row_count=row_count + MAX_PAGE_SIZE,
                    scheduling=SchedulingInfo(row_count),
                )

    @cached_property
    def _unchanged_streams(self) -> set[StreamKey]:
        subtrees = self._list_subtrees().items()
        return {key for subtree, targets in subtrees for key in self._list_unchanged(_get_namespace(*subtree), targets)}

    def _list_unchanged(self, namespace: str, targets: list[StreamTarget]) -> list[StreamKey]:
        if not self._staging.get_values(namespace, COMPLETE):
            return []
        rows, unchanged = self._staging.get_values(namespace, ROW), []
        for target in targets:
            matches = [
                (text := rows.pop(stored.key, ""))
                and create_line(target.resource, orjson.loads(text) | {"_area": target.area.id}).hash == stored.hash
                for stored in self._index.iterate_rows(target.key)
            ]
            if all(matches) and self._can_skip(target):
                unchanged.append(target.key)
        return [] if rows else unchanged  # a new row may belong to any project

    def is_unchanged(self, target: StreamTarget) -> bool:
        """Return True if `target` is unchanged. Call this only after the tasks of `create_tasks` have finished."""
        return target.resource in GROUP_LISTS and target.key in self._unchanged_streams and self._can_skip(target)


class _ProbeHandler(PageHandler[ProbeGroupList]):
    """Handles the probe. An incomplete probe adds no gap, because each project's own list is then fetched."""

    def is_supported(self, task: ProbeGroupList) -> bool:
        field, capabilities = task.target.source.connection.field, self._builder.capabilities
        required = GROUP_LISTS[task.stream.resource].args.keys() - task.target.source.connection.args.keys()
        return capabilities.has_field("Group", field) and all(capabilities.has_argument(field, n) for n in required)

    def get_anchor(self, task: ProbeGroupList) -> str:
        return "Group"

    def build_selection(self, task: ProbeGroupList, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        connection = task.target.source.connection
        args = self._builder.capabilities.filter_arguments(connection.field, GROUP_LISTS[task.stream.resource].args)
        row = self._builder.get_row_builder(task.target).select_row(connection.selection, nesting)
        page = join_fragments([FORWARD_PAGE_INFO, select_nodes(row)])
        return select_field(
            "Group", connection.field, page, args | create_page_arguments(task.position, page_size), alias
        )

    def parse_response(self, task: ProbeGroupList, response: TaskResponse, batch: ResponseBatch) -> None:
        connection, namespace = response.node.value, _get_namespace(*task.stream)
        # The releases are empty for an account that may read those of a project, but not those of its group.
        if response.node.errors or not connection or not connection["nodes"] or None in connection["nodes"]:
            return
        parsed = ResponseBatch()
        for source_name in GROUP_LISTS[task.stream.resource].source_names:
            parser = RowParser(self._builder, replace(task.target, source_name=source_name), parsed)
            for row in connection["nodes"]:
                parser.parse_row(dict(row))
        records = [record for record_batch in parsed.record_batches for record in record_batch.records]
        batch.staged_values += [StagedValue(namespace, ROW, r["id"], orjson.dumps(r).decode()) for r in records]
        # A row whose inline list has overflowed matches no stored one.
        batch.staged_values += [StagedValue(namespace, ROW, each.parent_id or "?") for each in parsed.next_tasks]
        page_info = connection["pageInfo"]
        if not page_info["hasNextPage"]:
            batch.staged_values.append(StagedValue(namespace, COMPLETE, ""))
        elif task.position.can_advance_to(page_info["endCursor"]):
            position = task.position.advance_to(page_info["endCursor"], len(connection["nodes"]), response.page_size)
            if position.fetched_row_count <= task.max_row_count:
                batch.next_tasks.append(task.create_follow_up(position=position))

    def handle_error(self, task: ProbeGroupList, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        pass

    def handle_unsupported(self, task: ProbeGroupList, batch: ResponseBatch) -> None:
        pass

    def is_last_resort(self, task: ProbeGroupList) -> bool:
        return False
