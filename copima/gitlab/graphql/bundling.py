"""Groups the first tasks of each area, so that one query selects the area once for all of them.

GitLab loads and authorizes a project again for each alias that selects it, which costs more than opening a list.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched, groupby

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from copima.core.tasks import Task
from copima.gitlab.graphql.tasks import GraphQLTask

# A bundle needs a separate query. For fewer areas, that costs the server more than selecting them again.
MIN_AREA_COUNT = 10
AREAS_PER_PASS = 2000


def bundle_tasks(tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield the same tasks, some with `scheduling.bundle`. An area's tasks must be consecutive in `tasks`."""
    by_area = (list(each) for _, each in groupby(tasks, lambda task: task.stream.area_id))
    for areas in batched(by_area, AREAS_PER_PASS, strict=False):
        yield from (task for area in areas for task in area if not _can_bundle(task))
        yield from _bundle_areas([list(filter(_can_bundle, area)) for area in areas])


def _can_bundle(task: Task) -> bool:
    return isinstance(task, GraphQLTask) and bool(task.target.area_id)


def _bundle_areas(areas: list[list[Task]]) -> Iterator[Task]:
    """Bundle the areas with equal task sets. Areas too few for a bundle remove their rarest task to match another."""
    key_counts = Counter(task.batch_key for tasks in areas for task in tasks)
    groups: dict[tuple[str, ...], list[list[Task]]] = defaultdict(list)
    for tasks in areas:
        tasks.sort(key=lambda task: (-key_counts[task.batch_key], task.batch_key))
        groups[tuple(task.batch_key for task in tasks)].append(tasks)
    for length in range(max(map(len, groups)), 0, -1):
        for keys in [keys for keys in groups if len(keys) == length]:
            members = groups.pop(keys)
            if length > 1 and len(members) >= MIN_AREA_COUNT:
                name = xxh3_64_hexdigest("\n".join(sorted(keys)).encode())
                priority = max(task.scheduling.priority for task in members[0])
                for task in (task for tasks in members for task in tasks):
                    yield replace(task, scheduling=replace(task.scheduling, bundle=name, priority=priority))
            else:
                yield from (tasks.pop() for tasks in members)
                groups[keys[:-1]] += members
