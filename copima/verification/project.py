"""Verifies one project within a fixed number of requests."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC
from functools import cached_property
from random import Random

from copima.gitlab.http import GRAPHQL_PATH, ApiRequest, ApiResponse
from copima.gitlab.rest import classify_failure
from copima.records import Record, get_numeric_id
from copima.verification.access import AccessComparison
from copima.verification.checks import (
    ID,
    IID,
    NOTES,
    PROJECT_CHECKS,
    UPDATED_AT,
    ListCheck,
    adapt_check,
    index_by_access_level,
)
from copima.verification.comparison import ListComparison
from copima.verification.mirror_reader import Project, ProjectGrants, SampledMirror, StreamCoverage
from copima.verification.rest_list import RestList, SendRequest
from copima.verification.results import Outcome, VerificationResult
from copima.verification.sampling import sample_keys

MAX_REQUESTS_PER_PROJECT = 20
MIN_THREAD_COUNT, MAX_THREAD_COUNT = 4, 8
ACCESS_VIEW = "effective_access"
DENIAL_STATUSES = (401, 403, 404)
TIMESTAMP_QUERY = (
    "query($path: ID!) {{ project(fullPath: $path) {{ rows: {} {{ pageInfo {{ hasNextPage }} nodes {{ {} }} }} }} }}"
)


@dataclass
class VerificationRun:
    """The parameters and the result that all projects of a sample share."""

    reader: SampledMirror
    sample_size: int
    seed: int
    has_hooks: bool = False
    result: VerificationResult = field(default_factory=VerificationResult)
    # By the id of a sampled project.
    grants: dict[str, ProjectGrants] = field(default_factory=dict)

    @cached_property
    def max_label_id(self) -> int | None:
        labels = (label for p in self.reader.list_projects() for label in self.reader.read_records(p, "labels"))
        return max(filter(None, map(ID.get_mirror_value, labels)), default=None)


class ProjectVerifier:
    def __init__(self, run: VerificationRun, project: Project, send: SendRequest) -> None:
        self._run, self._reader, self._project, self._send = run, run.reader, project, send
        self._path = f"/api/v4/projects/{int(get_numeric_id(project.id))}"
        self._random = Random(f"{run.seed} {project.id}")
        self._remaining_request_count = MAX_REQUESTS_PER_PROJECT
        self._project_row: Record = {}

    async def verify_project(self) -> None:
        response = await self._send_request(ApiRequest(self._path))
        if response.error or response.status != 200 or not isinstance(response.data, dict):
            self._add_error("projects", response, "the project was deleted, or is no longer visible")
            return
        self._project_row = response.data
        comparisons = [
            await self._start_comparison(check, coverage, list(check.load_records(self._reader, self._project)))
            for check in PROJECT_CHECKS
            if (coverage := self._reader.get_coverage(self._project, check.resource))
        ]
        await self._verify_access()
        await self._fetch_more_pages(comparisons, MIN_THREAD_COUNT)
        for comparison in comparisons:
            await self._finish_comparison(comparison)
        if coverage := self._reader.get_coverage(self._project, NOTES.resource):
            await self._verify_notes([c for c in comparisons if c.check.has_notes], coverage)

    async def _send_request(self, request: ApiRequest) -> ApiResponse:
        self._remaining_request_count -= 1
        self._run.result.request_count += 1
        return await self._send(request)

    async def _verify_access(self) -> None:
        grants, coverage = self._run.grants.get(self._project.id), self._reader.get_coverage(self._project, "members")
        if not (grants and coverage):
            return
        comparison = AccessComparison(self._path, self._project_row, grants, coverage.fetched_at, self._send_request)
        await comparison.fetch_members()
        if error := comparison.rest_list.error:
            is_reported = error.status in DENIAL_STATUSES and any(gap.key is None for gap in coverage.gaps)
            if not is_reported and classify_failure(error)[0] != "unsupported":
                self._add_error(ACCESS_VIEW, error, "REST denies members/all to this account")
            return
        findings = comparison.compare_counts() if self._reader.is_pseudonymized else await comparison.compare_users()
        for outcome, description in findings:
            example = description and f"{self._project.path}, members/all: {description}"
            self._run.result.add_outcome(ACCESS_VIEW, outcome, example)

    async def _start_comparison(
        self, check: ListCheck, coverage: StreamCoverage, records: list[Record]
    ) -> ListComparison:
        """Fetch the first page of the list of `check`."""
        check, parameters = adapt_check(check, self._reader), dict(check.parameters)
        if coverage.updated_after:
            parameters["updated_after"] = coverage.updated_after.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        rest_list = RestList(f"{self._path}/{check.route}", parameters, check.sort_field)
        await rest_list.fetch_page(self._send_request, 1)
        return ListComparison(check, self._project, coverage, rest_list, records, self._run.has_hooks)

    async def _fetch_more_pages(self, comparisons: list[ListComparison], reserved_request_count: int) -> None:
        """Bisect the ranges whose counts differ, and then fetch random pages, until the budget is used."""
        expected_records = [list(filter(c.is_expected_in_list, c.records)) for c in comparisons]
        while self._remaining_request_count > reserved_request_count:
            candidates = [
                (comparison.rest_list, page_range)
                for comparison, records in zip(comparisons, expected_records, strict=True)
                for page_range in comparison.rest_list.find_unfetched_ranges(records)
            ]
            if not candidates:
                return
            mismatches = [candidate for candidate in candidates if candidate[1].has_count_mismatch]
            if mismatches:
                rest_list, page_range = min(mismatches, key=lambda c: c[1].last_page - c[1].first_page)
                page = (page_range.first_page + page_range.last_page + 1) // 2
            else:
                rest_list, page_range = self._random.choice(candidates)
                page = self._random.randint(page_range.first_page, page_range.last_page)
            await rest_list.fetch_page(self._send_request, page)

    async def _verify_notes(self, thread_comparisons: list[ListComparison], coverage: StreamCoverage) -> None:
        threads = self._select_threads(thread_comparisons)
        notes_by_thread: dict[str, list[Record]] = {thread_id: [] for thread_id in threads}
        for note in self._reader.read_records(self._project, NOTES.resource):
            notes_by_thread.get(note.get("_parent", ""), []).append(note)
        comparisons = []
        for thread_id, route in threads.items():
            comparison = await self._start_comparison(replace(NOTES, route=route), coverage, notes_by_thread[thread_id])
            comparisons.append(replace(comparison, parent_id=thread_id))
        await self._fetch_more_pages(comparisons, 0)
        for comparison in comparisons:
            await self._finish_comparison(comparison)

    def _select_threads(self, comparisons: list[ListComparison]) -> dict[str, str]:
        """Return the notes route of each selected thread by its global id. Threads whose counts differ come first."""
        note_counts: Counter[str] = Counter()
        user_note_counts: Counter[str] = Counter()
        for note in self._reader.read_records(self._project, NOTES.resource):
            note_counts[note.get("_parent", "")] += 1
            user_note_counts[note.get("_parent", "")] += not note.get("system")
        routes, suspected_ids = {}, set()
        for comparison in comparisons:
            records = dict(comparison.check.index_records(comparison.records))
            for key, row in comparison.check.index_rows(comparison.rest_list.rows):
                if (record := records.get(key)) and (iid := IID.get_rest_value(row)):
                    thread_id, stored_count = record["id"], user_note_counts[record["id"]]
                    routes[thread_id] = f"{comparison.check.route}/{iid}/notes"
                    is_unchanged = UPDATED_AT.get_rest_value(row) == UPDATED_AT.get_mirror_value(record)
                    if is_unchanged and row.get("user_notes_count", stored_count) != stored_count:
                        suspected_ids.add(thread_id)
        thread_ids = sample_keys({id_: note_counts[id_] for id_ in routes}, len(routes), self._run.seed)
        thread_ids.sort(key=lambda thread_id: thread_id not in suspected_ids)
        thread_count = max(1, min(MAX_THREAD_COUNT, self._remaining_request_count - 1))
        return {thread_id: routes[thread_id] for thread_id in thread_ids[:thread_count]}

    async def _finish_comparison(self, comparison: ListComparison) -> None:
        check = comparison.check
        if comparison.rest_list.error:
            self._add_list_error(comparison, comparison.rest_list.error)
        findings = list(comparison.list_findings())
        if check.timestamp_connection and any(outcome is Outcome.DIFFERENT for outcome, _ in findings):
            findings = list(replace(comparison, has_changed=await self._fetch_changes(comparison)).list_findings())
        for outcome, description in findings:
            example = description and f"{self._project.path}, {check.route}: {description}"
            self._run.result.add_outcome(check.resource, outcome, example)

    async def _fetch_changes(self, comparison: ListComparison) -> Callable[[str], bool | None]:
        """Fetch GraphQL's update times for a list without updated_at. They are used only to explain a mismatch."""
        check = comparison.check
        query = TIMESTAMP_QUERY.format(*check.timestamp_connection or ())
        variables = {"path": self._project_row.get("path_with_namespace")}
        response = await self._send_request(ApiRequest(GRAPHQL_PATH, {"query": query, "variables": variables}))
        try:
            connection = response.data["data"]["project"]["rows"]
            is_complete = not connection["pageInfo"]["hasNextPage"]
            changes = {
                key: UPDATED_AT.get_mirror_value(node) >= comparison.coverage.fetched_at
                for key, node in check.index_records(filter(None, connection["nodes"]))
            }
            any_changed = any(changes.values())
        except KeyError, TypeError:
            return lambda _: None

        def has_changed(key: str) -> bool | None:
            if check.index_records is index_by_access_level:  # its keys do not identify a member
                return any_changed or (False if is_complete else None)
            # An import preserves timestamps, but its labels get higher ids than all that existed during the crawl.
            if check.resource == "labels" and int(key) > (self._run.max_label_id or int(key)):
                return changes.get(key) or None
            return changes.get(key, False if is_complete else None)

        return has_changed

    def _add_list_error(self, comparison: ListComparison, response: ApiResponse) -> None:
        check, coverage = comparison.check, comparison.coverage
        is_denied = response.status in DENIAL_STATUSES and not response.error
        if is_denied and any(gap.key is None for gap in coverage.gaps):
            return  # the mirror reports the same status
        updated_at = UPDATED_AT.get_rest_value(self._project_row)  # changes when a feature is disabled
        is_claimed_empty = not comparison.records and not (updated_at and updated_at >= coverage.fetched_at)
        if is_denied and response.status == 403 and is_claimed_empty and not comparison.parent_id:
            description = f"REST denies the list ({response.message}), but the mirror has it as empty, with no gap"
            example = f"{self._project.path}, {check.route}: {description}"
            self._run.result.add_outcome(check.resource, Outcome.DIFFERENT, example)
        else:
            self._add_error(check.resource, response, f"REST denies {check.route} to this account")

    def _add_error(self, resource: str, response: ApiResponse, denial_description: str) -> None:
        if response.status in DENIAL_STATUSES and not response.error:
            outcome, description = Outcome.UNVERIFIED, f"{denial_description} ({response.message})"
        else:
            outcome, description = Outcome.FAILED, response.error or f"unexpected response ({response.message})"
        self._run.result.add_outcome(resource, outcome, f"{self._project.path}: {description}")
