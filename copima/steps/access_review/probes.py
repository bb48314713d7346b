"""Finds the areas that have shares, by querying each group for the areas that have invited it."""

from collections.abc import Iterable, Iterator
from typing import Final

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue
from copima.gitlab.areas import AreaInfo
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.builder import Nesting, QueryBuilder
from copima.gitlab.graphql.complexity import Fragment
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import GraphQLTask, ListReference, PagePosition
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.records import AreaType
from copima.streams import StreamKey

NAMESPACE: Final = "shares"
# The kinds of staged values. The first has the keys "SOURCE GROUP_ID", and the second "AREA_ID GROUP_ID".
PROBED, INVITED = "probed", "invited"
PROBE_SOURCES: dict[AreaType, str] = {"Group": "groups:Group.sharedGroups", "Project": "projects:Group.sharedProjects"}


class ProbeShares(GraphQLTask, frozen=True):
    position: PagePosition = PagePosition()

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.target.area_id, "shares")

    @property
    def batch_key(self) -> str:
        cursor = self.position.cursor
        return f"{super().batch_key} {self.target.area_id} {cursor}" if cursor else super().batch_key


def create_probes(area_type: AreaType, groups: Iterable[AreaInfo]) -> Iterator[ProbeShares]:
    return (ProbeShares(ListReference(PROBE_SOURCES[area_type], group.id, group.path)) for group in groups)


class ProbeHandler(GraphQLHandler[ProbeShares]):
    """Handles a probe. A failed probe adds no gap and stays unfinished, so every area is fetched through REST."""

    def __init__(self, builder: QueryBuilder) -> None:
        self._builder = builder

    def is_supported(self, task: ProbeShares) -> bool:
        return self._builder.has_list(task.target)

    def get_anchor(self, task: ProbeShares) -> str:
        return "Group"

    def build_selection(self, task: ProbeShares, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        return self._builder.select_page(task.target, task.position, alias, MAX_PAGE_SIZE, nesting, ["id"])

    def parse_response(self, task: ProbeShares, response: TaskResponse, batch: ResponseBatch) -> None:
        node, target = response.node, task.target
        if error := node.first_error:
            raise error
        if node.value is None or node.errors or None in node.value["nodes"]:
            return
        rows, page_info = node.value["nodes"], node.value["pageInfo"]
        batch.staged_values += [StagedValue(NAMESPACE, INVITED, f"{row['id']} {target.area_id}") for row in rows]
        if not page_info["hasNextPage"]:
            batch.staged_values.append(StagedValue(NAMESPACE, PROBED, f"{target.source_name} {target.area_id}"))
        elif task.position.can_advance_to(cursor := page_info["endCursor"]):
            position = task.position.advance_to(cursor, len(rows), MAX_PAGE_SIZE)
            batch.next_tasks.append(task.create_follow_up(position=position))

    def handle_error(self, task: ProbeShares, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        batch.retry_task(task)


class ProbeResults:
    def __init__(self, staging: StagingStore, groups: list[AreaInfo]) -> None:
        finished = staging.get_values(NAMESPACE, PROBED)
        # The types of area for which the probes have found every share.
        self.complete_types = {
            area_type
            for area_type, source in PROBE_SOURCES.items()
            if all(f"{source} {group.id}" in finished for group in groups)
        }
        self.invited_group_ids: dict[str, list[str]] = {}
        for area_id, group_id in map(str.split, staging.get_values(NAMESPACE, INVITED)):
            self.invited_group_ids.setdefault(area_id, []).append(group_id)
