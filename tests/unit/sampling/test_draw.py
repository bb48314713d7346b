import asyncio
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlsplit

import pytest
from graphql import build_schema, parse, validate
from harness import SHARED_DIRECTORY

from copima.exceptions import UsageError
from copima.gitlab.http import ApiResponse
from copima.sampling.criteria import Criteria
from copima.sampling.draw import Sample, SampleDrawer
from copima.sampling.order import IdOrder


@dataclass
class VirtualInstance:
    """A simulated instance. Its projects are computed from their ids, so it can be as large as gitlab.com."""

    max_id: int
    # Every id that is a multiple of this is a project. Those that are multiples of the others have that property.
    step: int = 1
    topic_step: int = 7
    star_step: int = 5
    can_list: bool = True
    max_ids: int = 1000
    unknown_names: tuple[str, ...] = ()
    queries: list[str] = field(default_factory=list)

    def get_project(self, number):
        stars = 10 * (number % (self.step * self.star_step) == 0)
        activity = f"{2020 + number % 7}-06-01T00:00:00Z"
        project = {"id": f"gid://gitlab/Project/{number}", "fullPath": f"group/{number}", "starCount": stars}
        return project | {"lastActivityAt": activity, "isForked": number % 11 == 0, "archived": number % 13 == 0}

    def list_ids(self, is_filtered):
        step = self.step * (self.topic_step if is_filtered else 1)
        return range(step, self.max_id + 1, step)

    async def send_request(self, request):
        return self.look_up_projects(request.body) if request.body else self.list_projects(request.path)

    def list_projects(self, path):
        parameters = dict(parse_qsl(urlsplit(path).query))
        ids = self.list_ids(parameters.keys() & {"topic", "with_programming_language"})
        if parameters["per_page"] == "1":
            page = ids[-1:]
        elif not self.can_list:
            return ApiResponse(500, error="HTTP 500")
        elif parameters["order_by"] == "star_count":
            start = (int(parameters["page"]) - 1) * 100
            page = [*ids[self.star_step - 1 :: self.star_step][: start + 100], ids[0]][start : start + 100]
        else:
            page = ids[int(parameters["id_after"]) // ids.step :][:100]
        rows = [{"id": number, "star_count": self.get_project(number)["starCount"]} for number in page]
        return ApiResponse(200, rows, {"link": '<next>; rel="next"'} if len(rows) == 100 else {})

    def look_up_projects(self, body):
        self.queries.append(query := body["query"])
        for name in (name for name in self.unknown_names if name in query):
            text = f"'{name}' doesn't exist on type 'Project'"
            text = f"'projects' doesn't accept argument '{name}'" if f"{name}:" in query else text
            return ApiResponse(200, {"errors": [{"message": f"Field {text}"}]})
        if len(body["variables"]["ids"]) > self.max_ids:
            return ApiResponse(504, error="HTTP 504")
        ids = self.list_ids(re.search("topics|programmingLanguageName", query))
        numbers = sorted(n for each in body["variables"]["ids"] if (n := int(each.rpartition("/")[2])) in ids)
        start = int(body["variables"]["after"] or 0)
        page_info = {"hasNextPage": start + 100 < len(numbers), "endCursor": str(start + 100)}
        nodes = list(map(self.get_project, numbers[start : start + 100]))
        return ApiResponse(200, {"data": {"projects": {"nodes": nodes, "pageInfo": page_info}}})


def draw_sample(instance, size=100, seed=1, max_request_count=2000, **criteria):
    sample = Sample(Criteria(size, seed, **criteria), max_request_count)
    asyncio.run(SampleDrawer(sample, instance.send_request).draw_sample())
    return sample


def list_numbers(sample):
    return [int(path.partition("/")[2]) for path in sample.paths[: sample.criteria.size]]


def test_order_is_a_permutation_that_ranks_invert_and_new_projects_do_not_change():
    order = IdOrder(1, 3000)
    ids = list(order.iterate_ids())
    assert sorted(ids) == list(range(1, 3001))
    assert sorted(ids, key=order.get_rank) == ids == [each for each in IdOrder(1, 4000).iterate_ids() if each <= 3000]


def test_order_gives_each_id_the_same_chance():
    first_ids = Counter(min(range(1, 11), key=IdOrder(seed, 10).get_rank) for seed in range(1000))
    assert sum((first_ids[each] - 100) ** 2 / 100 for each in range(1, 11)) < 27.9  # chi-squared, p = 0.001


@pytest.mark.parametrize(
    ("instance", "criteria", "population"),
    [
        (VirtualInstance(80_000_000, 20), {}, 4_000_000),
        (VirtualInstance(80_000_000, 20, topic_step=10_000), {"topics": ("rare",)}, 400),
        (VirtualInstance(80_000_000, 20, star_step=8000), {"min_stars": 10}, 500),
    ],
)
def test_sample_of_huge_instance_needs_few_requests(instance, criteria, population):
    sample = draw_sample(instance, **criteria)
    assert len(set(list_numbers(sample))) == 100
    assert sample.request_count <= 16
    assert sample.estimated_population == pytest.approx(population, rel=0.3)


@pytest.mark.parametrize(
    "options", [{}, {"can_list": False}, {"max_ids": 150}, {"unknown_names": ("programmingLanguageName",)}]
)
def test_sample_is_the_same_however_it_is_found(options):
    since = datetime(2022, 1, 1, tzinfo=UTC)
    criteria = {"language": "Go", "forks": "exclude", "archived": "exclude", "active_since": since, "max_stars": 5}
    sample = draw_sample(VirtualInstance(6000, topic_step=3, **options), size=400, **criteria)
    expected = [n for n in IdOrder(1, 6000).iterate_ids() if n % 3 == 0 and n % 11 and n % 13 and n % 5 and n % 7 > 1]
    assert list_numbers(sample) == expected[:400]


def test_sample_has_every_match_if_there_are_too_few_and_a_prefix_if_requests_run_out():
    sample = draw_sample(VirtualInstance(50), forks="only")
    assert (sorted(list_numbers(sample)), sample.is_exhaustive) == ([11, 22, 33, 44], True)
    partial, whole = (draw_sample(VirtualInstance(10**6), 500, max_request_count=count) for count in (3, 100))
    assert (partial.is_finished, whole.is_finished) == (False, True)
    assert partial.paths == whole.paths[:100]


def test_sample_refuses_fork_criterion_that_server_cannot_apply():
    with pytest.raises(UsageError, match="Omit --forks"):
        draw_sample(VirtualInstance(50, unknown_names=("isForked",)), forks="exclude")


@pytest.mark.shared
def test_lookup_is_valid_in_real_schema():
    draw_sample(instance := VirtualInstance(50), topics=('a"b', "c"), language="C++", forks="exclude")
    schema = build_schema((SHARED_DIRECTORY / "gitlab/schemas/18.9-ce.graphql").read_text(), assume_valid=True)
    assert validate(schema, parse(instance.queries[0])) == []
