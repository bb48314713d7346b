import random
from collections import Counter, defaultdict

import pytest

from copima.gitlab.graphql.bundling import MIN_AREA_COUNT, bundle_tasks
from copima.gitlab.graphql.tasks import FetchPage, ListReference

SOURCE_PROBABILITIES = {
    "members:Project.projectMembers": 1,
    "boards:Project.boards": 0.95,
    "labels:Project.labels": 0.5,
    "releases:Project.releases": 0.3,
    "snippets:Project.snippets": 0.02,
}


@pytest.mark.parametrize("seed", range(20))
def test_bundles_keep_every_task_and_contain_only_areas_with_equal_lists(seed):
    rng = random.Random(seed)
    tasks = [
        FetchPage(ListReference(source_name, f"gid://gitlab/Project/{number}"))
        for number in range(rng.choice([1, 9, 40, 300]))
        for source_name, probability in SOURCE_PROBABILITIES.items()
        if rng.random() < probability
    ]
    bundled_tasks = list(bundle_tasks(tasks))
    assert Counter(task.stream for task in bundled_tasks) == Counter(task.stream for task in tasks)
    sources_by_bundle = defaultdict(lambda: defaultdict(list))
    for task in (bundled_task for bundled_task in bundled_tasks if bundled_task.scheduling.bundle):
        sources_by_bundle[task.scheduling.bundle][task.target.area_id].append(task.target.source_name)
    for sources_by_area in sources_by_bundle.values():
        assert len(sources_by_area) >= MIN_AREA_COUNT
        assert len(set(map(tuple, sources_by_area.values()))) == 1
    if len(tasks) > 500:
        assert sum(bool(task.scheduling.bundle) for task in bundled_tasks) > 0.9 * len(tasks)
