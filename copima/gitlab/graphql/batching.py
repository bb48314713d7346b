"""Combines tasks into one query, up to GitLab's limits on complexity and length and the current limit on rows."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, takewhile
from math import ceil, inf
from typing import Any, NamedTuple

from copima.core.tasks import ResponseBatch
from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.builder import ID, Nesting
from copima.gitlab.graphql.complexity import (
    EMPTY_FRAGMENT,
    Fragment,
    format_literal,
    join_fragments,
    select_field,
    select_nodes,
)
from copima.gitlab.graphql.response import TaskError, TaskResponse
from copima.gitlab.graphql.tasks import GraphQLTask
from copima.gitlab.http import MAX_PAGE_SIZE

MAX_QUERY_LENGTH = 9_500  # GitLab rejects 10,000 characters, not counting variables
VARIABLE_DECLARATION_LENGTH = 12
MIN_FULLY_NESTED_PAGE_SIZE = 15
# A bundle defers lists to a later query rather than cover fewer areas than this, if it has that many.
MIN_BUNDLED_AREA_COUNT = 25
type BlockKey = tuple[str, tuple[str, ...]]


class GraphQLHandler[T: GraphQLTask]:
    """Builds the selection for one type of task, and parses its part of a response."""

    def is_supported(self, task: T) -> bool:
        """Return False if the server has rejected a field or an argument that `task` requires."""
        return True

    def get_anchor(self, task: T) -> str:
        """Return the type on which the selection starts: Query, Group or Project."""
        return "Query"

    def get_page_sizes(self, tasks: Sequence[T], row_limit: float) -> range:
        """Return the acceptable page sizes. The largest one that fits in a query is used."""
        return range(1, 2)

    def get_nestings(self, task: T) -> Sequence[Nesting]:
        return (Nesting.FULL,)

    def get_min_complexity(self, task: T) -> int:
        """Return a lower bound on the complexity of `task`, which is cheaper to compute than its selection."""
        return 0

    def estimate_row_count(self, tasks: Sequence[T], page_size: int) -> float:
        return 2 * len(tasks)

    def is_last_resort(self, task: T) -> bool:
        """Return True if a failure of this request, sent alone, becomes a gap."""
        return task.create_next_attempt() is None

    def build_selection(self, task: T, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        raise NotImplementedError

    def parse_response(self, task: T, response: TaskResponse, batch: ResponseBatch) -> None:
        """Parse the `response` of `task` into `batch`. Raise TaskError if it is unusable."""
        raise NotImplementedError

    def handle_error(self, task: T, page_size: int, error: TaskError, batch: ResponseBatch) -> None:
        """Handle the `error` of a `task` that was sent alone: retry the task, or add a gap."""
        if not batch.retry_task(task):
            batch.add_gap(task, "failed", error.detail)

    def handle_unsupported(self, task: T, batch: ResponseBatch) -> None:
        """Handle a `task` for which `is_supported` has returned False."""


type GraphQLHandlers = Mapping[type[GraphQLTask], GraphQLHandler[Any]]


@dataclass(frozen=True, slots=True)
class BatchEntry:
    """One task in a query. Its response is under `alias` in its area's node of the block, or else at the root."""

    task: GraphQLTask
    block_alias: str
    alias: str
    page_size: int


@dataclass
class _Block:
    """The selections that are applied to the same areas."""

    alias: str
    children: Fragment = EMPTY_FRAGMENT
    selection: Fragment = EMPTY_FRAGMENT
    area_ids: tuple[str, ...] = ()


class _ListSelection(NamedTuple):
    """One selection, and the task of each area to which it is applied."""

    tasks: list[GraphQLTask]
    alias: str
    page_size: int
    selection: Fragment

    def take_areas(self, area_count: int) -> _ListSelection:
        return self._replace(tasks=self.tasks[:area_count])


class BatchQuery:
    def __init__(self, handlers: GraphQLHandlers, capabilities: ServerCapabilities, row_limit: float) -> None:
        self._handlers, self._capabilities, self._row_limit = handlers, capabilities, row_limit
        self.capabilities_revision = capabilities.revision
        self.entries: list[BatchEntry] = []
        self.source_names: set[str] = set()
        self.row_count: float = 0
        self.complexity = self._length = 0
        self._blocks: dict[BlockKey, _Block] = {}

    def add_tasks(self, tasks: Sequence[GraphQLTask]) -> int:
        """Add the longest prefix of `tasks` that fits; they have one batch key. An empty query accepts at least one."""
        anchor = self._handlers[type(tasks[0])].get_anchor(tasks[0])
        if not self._selects_by_ids(anchor):
            return next((n for n, task in enumerate(tasks) if not self._add_block(anchor, [task])), len(tasks))
        by_area: dict[str, GraphQLTask] = {}
        for task in tasks[:MAX_PAGE_SIZE]:
            if by_area.setdefault(task.target.area_id, task) is not task:
                break
        return self._add_block(anchor, list(by_area.values()))

    def has_room_for(self, task: GraphQLTask) -> bool:
        handler = self._handlers[type(task)]
        if not self.entries:
            return True
        if self.complexity + handler.get_min_complexity(task) > self._get_complexity_limit(task):
            return False
        anchor = handler.get_anchor(task)
        return self._count_fitting_tasks(anchor, [task], *self._choose_page_size(anchor, [task])) > 0

    def has_room_for_bundle(self, first_tasks: Sequence[GraphQLTask]) -> bool:
        """Return True if a bundle fits in the query. `first_tasks` need only include its first area's tasks."""
        if not self.entries:
            return True
        lists = self._select_bundled_lists(_list_similar_areas(first_tasks)[:1])
        complexity = sum(each.selection.complexity for each in lists) * (1 + MIN_BUNDLED_AREA_COUNT / MAX_PAGE_SIZE)
        limit = self._get_complexity_limit(*(each.tasks[0] for each in lists))
        return self.complexity + complexity <= limit and self.row_count < self._row_limit / 2

    def add_bundle(self, tasks: Sequence[GraphQLTask]) -> int:
        """Add the tasks of as many areas as fit, in one block. Return how many tasks were added."""
        areas, anchor = _list_similar_areas(tasks), self._handlers[type(tasks[0])].get_anchor(tasks[0])
        areas = areas if self._selects_by_ids(anchor) else areas[:1]
        lists = self._select_bundled_lists(areas)

        def exceeds_limits(area_count: int, row_limit: float | None = None) -> bool:
            return self._exceeds_limits(anchor, [each.take_areas(area_count) for each in lists], row_limit)

        # The row limit is ignored here, because fewer lists per query would select each area more often.
        while not self.entries and len(lists) > 1 and exceeds_limits(MIN_BUNDLED_AREA_COUNT, inf):
            lists.pop()
        area_count = bisect_right(range(1, len(areas) + 1), False, key=exceeds_limits)
        if not area_count and self.entries:
            return 0
        self._add_lists(anchor, [each.take_areas(area_count or 1) for each in lists])
        return (area_count or 1) * len(lists)

    def _select_bundled_lists(self, areas: list[list[GraphQLTask]]) -> list[_ListSelection]:
        lists = []
        for index, tasks in enumerate(map(list, zip(*areas, strict=True))):
            anchor = self._handlers[type(tasks[0])].get_anchor(tasks[0])
            lists.append(self._select_list(tasks, *self._choose_page_size(anchor, tasks), index))
        return lists

    def _select_list(
        self, tasks: list[GraphQLTask], page_size: int, nesting: Nesting, index: int = 0
    ) -> _ListSelection:
        alias, handler = f"f{len(self.entries) + index}", self._handlers[type(tasks[0])]
        return _ListSelection(tasks, alias, page_size, handler.build_selection(tasks[0], alias, page_size, nesting))

    def _estimate_row_count(self, lists: list[_ListSelection]) -> float:
        return sum(self._handlers[type(e.tasks[0])].estimate_row_count(e.tasks, e.page_size) for e in lists)

    def _exceeds_limits(self, anchor: str, lists: list[_ListSelection], row_limit: float | None = None) -> bool:
        complexity, length = self._compute_totals(*self._extend_block(anchor, lists))
        if complexity > self._get_complexity_limit(*(each.tasks[0] for each in lists)) or length > MAX_QUERY_LENGTH:
            return True
        return self.row_count + self._estimate_row_count(lists) > (row_limit or self._row_limit + 1)

    def _add_lists(self, anchor: str, lists: list[_ListSelection]) -> None:
        """Add `lists` to a block. All of them must have tasks of the same areas, in the same order."""
        key, block = self._extend_block(anchor, lists)
        self.complexity, self._length = self._compute_totals(key, block)
        self._blocks[key] = block
        self.source_names.update(each.tasks[0].target.source_name for each in lists)
        self.row_count += self._estimate_row_count(lists)
        for index in range(len(lists[0].tasks)):
            self.entries += [BatchEntry(each.tasks[index], block.alias, each.alias, each.page_size) for each in lists]

    def _get_complexity_limit(self, *tasks: GraphQLTask) -> int:
        source_names = [*(task.target.source_name for task in tasks), *self.source_names]
        return self._capabilities.get_effective_complexity_limit(source_names)

    def _add_block(self, anchor: str, tasks: list[GraphQLTask]) -> int:
        full_size, nesting = self._choose_page_size(anchor, tasks)
        sizes = [full_size]
        if len(tasks) > 1 and (tasks[0].remaining_row_count or 0) > full_size / 2 and not self.entries:
            sizes += [ceil(full_size * share) for share in (0.9, 0.8, 0.65, 0.5)]  # smaller pages of more lists
        candidates = [(size, self._count_fitting_tasks(anchor, tasks, size, nesting)) for size in sizes]
        page_size, task_count = max(candidates, key=lambda c: _count_saved_requests(tasks[: c[1]], c[0], full_size))
        if tasks := tasks[: task_count or int(not self.entries)]:
            self._add_lists(anchor, [self._select_list(tasks, page_size, nesting)])
        return len(tasks)

    def _choose_page_size(self, anchor: str, tasks: list[GraphQLTask]) -> tuple[int, Nesting]:
        """Return the largest page size that fits in a separate query. A smaller size would only add requests."""
        task, handler = tasks[0], self._handlers[type(tasks[0])]
        sizes, nestings = handler.get_page_sizes(tasks, self._row_limit), handler.get_nestings(task)
        if len(sizes) == len(nestings) == 1:
            return sizes[0], nestings[0]
        limit = self._capabilities.get_effective_complexity_limit([task.target.source_name])
        for nesting in nestings:

            def get_complexity(size: int, nesting: Nesting = nesting) -> int:
                return self._select_areas(
                    anchor, [task], handler.build_selection(task, "f", size, nesting), "a"
                ).complexity

            count = (
                len(sizes)
                if get_complexity(sizes[-1]) <= limit
                else bisect_right(sizes[:-1], limit, key=get_complexity)
            )
            if count and (
                nesting is not Nesting.FULL or sizes[count - 1] >= min(sizes[-1], MIN_FULLY_NESTED_PAGE_SIZE)
            ):
                return sizes[count - 1], nesting
        return sizes[0], nestings[-1]

    def _count_fitting_tasks(self, anchor: str, tasks: list[GraphQLTask], page_size: int, nesting: Nesting) -> int:
        selection = self._select_list(tasks, page_size, nesting)

        def exceeds_limits(task_count: int) -> bool:
            return self._exceeds_limits(anchor, [selection.take_areas(task_count)])

        if not exceeds_limits(len(tasks)):
            return len(tasks)
        return 0 if exceeds_limits(1) else bisect_right(range(1, len(tasks)), False, key=exceeds_limits)

    def _extend_block(self, anchor: str, lists: list[_ListSelection]) -> tuple[BlockKey, _Block]:
        tasks = lists[0].tasks
        area_ids = () if anchor == "Query" else tuple(task.target.area_id for task in tasks)
        block = self._blocks.get((anchor, area_ids)) or _Block("" if anchor == "Query" else f"a{len(self._blocks)}")
        children = join_fragments([block.children, *(each.selection for each in lists)])
        whole = self._select_areas(anchor, tasks, children, block.alias)
        return (anchor, area_ids), _Block(
            block.alias, children, whole, area_ids if self._selects_by_ids(anchor) else ()
        )

    def _compute_totals(self, key: BlockKey, block: _Block) -> tuple[int, int]:
        old, new = self._blocks[key].selection if key in self._blocks else EMPTY_FRAGMENT, block.selection
        length = self._length + len(new.text) - len(old.text) + VARIABLE_DECLARATION_LENGTH
        return self.complexity + new.complexity - old.complexity, length

    def _select_areas(self, anchor: str, tasks: list[GraphQLTask], children: Fragment, alias: str) -> Fragment:
        if anchor == "Query":
            return children
        node = join_fragments([ID, children])
        if not self._selects_by_ids(anchor):
            return select_field("Query", "group", node, {"fullPath": format_literal(tasks[0].target.group_path)}, alias)
        # Even with `ids`, GitLab omits archived projects by default (app/graphql/resolvers/projects_resolver.rb).
        name, args = ("groups", {"sort": '"id_asc"'}) if anchor == "Group" else ("projects", {"archived": "INCLUDE"})
        args = {"ids": f"${alias}", "first": str(len(tasks))} | self._capabilities.filter_arguments(name, args)
        return select_field("Query", name, select_nodes(node), args, alias)

    def _selects_by_ids(self, anchor: str) -> bool:
        if anchor == "Group":
            return self._capabilities.has_field("Query", "groups") and self._capabilities.has_argument("groups", "ids")
        return anchor != "Query"

    def build_body(self) -> dict[str, Any]:
        text = join_fragments(block.selection for block in self._blocks.values()).text
        variables = {block.alias: block.area_ids for block in self._blocks.values() if block.area_ids}
        declarations = "(" + ",".join(f"${alias}:[ID!]" for alias in variables) + ")" if variables else ""
        return {"query": f"query{declarations}{{{text}}}", "variables": variables}


def _list_similar_areas(tasks: Sequence[GraphQLTask]) -> list[list[GraphQLTask]]:
    """Return `tasks` grouped by area, for the leading areas that have the same batch keys."""
    areas = [list(each) for _, each in islice(groupby(tasks, lambda task: task.target.area_id), MAX_PAGE_SIZE)]
    keys = [task.batch_key for task in areas[0]]
    return list(takewhile(lambda area: [task.batch_key for task in area] == keys, areas))


def _count_saved_requests(tasks: list[GraphQLTask], page_size: int, full_size: int) -> int:
    lengths = [task.remaining_row_count or 1 for task in tasks]
    return sum(ceil(length / full_size) - ceil(max(0, length - page_size) / full_size) for length in lengths)
