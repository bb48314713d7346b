"""Draws the sample: the first matching projects in a seeded random order of all ids.

There are two ways to find them. Looking ids up in that order is fast if many projects match. Listing the matches first
is fast if few do. Both give the same sample, so they are interleaved, and the first to finish provides the result.
"""

from dataclasses import dataclass, field
from itertools import islice

from copima.exceptions import CopimaError
from copima.gitlab.http import MAX_PAGE_SIZE, ApiRequest, ApiResponse
from copima.records import get_numeric_id
from copima.sampling.api import LookupFailedError, ProjectList, ProjectLookup, SendRequest, fetch_max_id
from copima.sampling.criteria import Criteria
from copima.sampling.order import IdOrder

# GitLab's limit for a list argument (app/graphql/types/base_argument.rb).
MAX_IDS_PER_LOOKUP = 1000


@dataclass
class Sample:
    criteria: Criteria
    max_request_count: int
    # The full paths, in the random order, so that any prefix is a random sample too. It can exceed the size.
    paths: list[str] = field(default_factory=list)
    # The number of ids that can be matching projects, and how many of them were looked up.
    candidate_count: int = 0
    checked_count: int = 0
    request_count: int = 0

    @property
    def is_exhaustive(self) -> bool:
        return self.checked_count >= self.candidate_count

    @property
    def is_finished(self) -> bool:
        return self.is_exhaustive or len(self.paths) >= self.criteria.size

    @property
    def estimated_population(self) -> int:
        return round(len(self.paths) * self.candidate_count / max(1, self.checked_count))


class SampleDrawer:
    def __init__(self, sample: Sample, send_request: SendRequest) -> None:
        self._sample, self._send_request = sample, send_request
        self._list = ProjectList(self._send_counted_request, sample.criteria)
        self._lookup = ProjectLookup(self._send_counted_request, sample.criteria)
        self._batch_size, self._max_batch_size = MAX_PAGE_SIZE, MAX_IDS_PER_LOOKUP
        # The ids that are next in the order, and the rank of the last one that was looked up.
        self._next_ids: list[int] = []
        self._last_rank = -1

    async def draw_sample(self) -> None:
        """Draw projects until the sample is complete or the request limit is reached."""
        sample, project_list = self._sample, self._list
        self._order = IdOrder(sample.criteria.seed, await fetch_max_id(self._send_counted_request))
        self._ids, sample.candidate_count = self._order.iterate_ids(), self._order.max_id
        while not sample.is_finished and sample.request_count < sample.max_request_count:
            if not (project_list.is_complete or project_list.error):
                await project_list.fetch_page()
                if project_list.is_complete:
                    self._restrict_to_listed_ids()
            if project_list.is_complete or self._lookup.applies_all_criteria:
                await self._look_up_next_ids()
            elif project_list.error:
                raise CopimaError(f"GitLab has failed to list projects by language ({project_list.error}). Try again.")

    async def _send_counted_request(self, request: ApiRequest) -> ApiResponse:
        self._sample.request_count += 1
        return await self._send_request(request)

    def _restrict_to_listed_ids(self) -> None:
        order, sample = self._order, self._sample
        ranks = {order.get_rank(each): each for each in self._list.project_ids if each <= order.max_id}
        remaining_ids = [ranks[rank] for rank in sorted(ranks) if rank > self._last_rank]
        self._ids, self._next_ids, self._batch_size = iter(remaining_ids), [], MAX_PAGE_SIZE
        sample.candidate_count, sample.checked_count = len(ranks), len(ranks) - len(remaining_ids)

    async def _look_up_next_ids(self) -> None:
        sample, order = self._sample, self._order
        self._next_ids += islice(self._ids, max(0, self._batch_size - len(self._next_ids)))
        if not (ids := self._next_ids[: self._batch_size]):
            return
        try:
            projects = await self._lookup.fetch_projects(ids)
        except LookupFailedError:
            if len(ids) <= MAX_PAGE_SIZE:
                raise
            self._batch_size = self._max_batch_size = max(MAX_PAGE_SIZE, len(ids) // 2)
            return
        if not (self._list.is_complete or self._lookup.applies_all_criteria):
            return
        matches = {int(get_numeric_id(p["id"])): p["fullPath"] for p in projects if sample.criteria.accepts_project(p)}
        sample.paths += [matches[each] for each in ids if each in matches]
        sample.checked_count += len(ids)
        self._next_ids, self._last_rank = self._next_ids[len(ids) :], order.get_rank(ids[-1])
        # A response should fill most of one page.
        expected_size = len(ids) * MAX_PAGE_SIZE * 3 // (4 * max(1, len(projects)))
        self._batch_size = max(MAX_PAGE_SIZE, min(self._max_batch_size, expected_size))


def format_sample_file(sample: Sample, host: str, has_token: bool, timestamp: str) -> str:
    """Return the text for --projects-from, which ignores the comments."""
    paths, population = sample.paths[: sample.criteria.size], f"{sample.estimated_population:,}"
    comments = [
        "A simple random sample of projects, in random order, for `copima crawl --projects-from`.",
        f"Command: copima sample --host {host} {sample.criteria.format_arguments()}",
        f"Drawn at: {timestamp}, {'from the projects that the token can see' if has_token else 'without a token'}",
        f"Matching projects: {population if sample.is_exhaustive else f'about {population}'}",
        f"Sampled projects: {len(paths):,}",
    ]
    return "".join(f"{line}\n" for line in (*(f"# {comment}" for comment in comments), *paths))
