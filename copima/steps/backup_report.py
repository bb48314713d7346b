"""Reports the data that the server has and a backup lacks, since a crawl without failures can still omit data."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import msgspec
import yaml

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue, Task
from copima.core.transports import RequestTask
from copima.gitlab.capabilities import is_validation_error
from copima.gitlab.http import GRAPHQL_PATH, ApiRequest, ApiResponse, get_errors
from copima.gitlab.resources import RESOURCES
from copima.records import is_group
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets
from copima.storage.mirror import Mirror
from copima.storage.paths import OMISSIONS_FILE
from copima.streams import StreamKey
from copima.utils import filesystem

NAMESPACE, PRESENT, UNKNOWN = "omissions", "present", "unknown"
MAX_LISTED_AREAS = 10
# The server-side data whose existence a stored record of each resource proves.
DESCRIBED_DATA = {
    "container_repositories": "container images",
    "ci_variables": "CI/CD variable values",
    "snippets": "binary files and history of snippets",
}
# By description: a resource without whose records a project cannot have the data, and the selection of a list whose
# `nodes` contain an `id` only if it does.
PROBES = {
    "design files": (
        "issues",
        "issues(first:100,after:$after){pageInfo{hasNextPage endCursor}"
        "nodes{designCollection{designs(first:1){nodes{id}}}}}",
    ),
    "Terraform states": ("projects", "terraformStates(first:1,after:$after){nodes{id}}"),
}
NEVER_CHECKED = (
    "most settings, the secrets of tokens, webhooks, integrations, runners, pipeline schedules, feature flags, secure "
    "files, Pages sites, avatars, and uploads that no stored text links to"
)


class ProbeProject(RequestTask, frozen=True):
    area_id: str
    probe_name: str
    cursor: str | None = None

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, PROBES[self.probe_name][0])


def _has_id(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.get("id")) or any(map(_has_id, value.values()))
    return isinstance(value, list) and any(map(_has_id, value))


def _format_areas(paths: list[str]) -> str:
    omitted_count = len(paths) - MAX_LISTED_AREAS
    return ", ".join(paths[:MAX_LISTED_AREAS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


class OmissionReporter:
    """Reports omissions, only in a backup crawl: one with `--with all` or `--with repositories`."""

    def __init__(self, mirror: Mirror, staging: StagingStore, targets: CrawlTargets) -> None:
        self._mirror, self._staging, self._targets, self._plan = mirror, staging, targets, targets.plan
        has_all = any(text.lower() == "all" for part in self._plan.parts for text in part.options.with_)
        self._has_all = has_all and "resources" in self._plan.steps
        self._is_backup = self._has_all or "repositories" in self._plan.resources
        self._unsupported_probes: set[str] = set()
        self._notices: list[str] = []
        self.handlers = Handlers(request={ProbeProject: self})

    def find_unstored_data(self) -> Iterator[Task]:
        for area_id in self._targets.areas if self._has_all else ():
            for name, (resource, _) in PROBES.items():
                if not is_group(area_id) and self._has_records(area_id, resource):
                    yield ProbeProject(area_id, name)

    def _has_records(self, area_id: str, resource: str) -> bool:
        return bool(self._mirror.state.get_file(area_id, resource).record_count)

    def build_request(self, task: ProbeProject) -> ApiRequest | None:
        if task.probe_name in self._unsupported_probes:
            return None
        query = f"query($path:ID!,$after:String){{project(fullPath:$path){{list:{PROBES[task.probe_name][1]}}}}}"
        variables = {"path": self._targets.get_area(task.area_id).path, "after": task.cursor}
        return ApiRequest(GRAPHQL_PATH, {"query": query, "variables": variables}, use_extended_retries=False)

    def parse_response(self, task: ProbeProject, response: ApiResponse, batch: ResponseBatch) -> None:
        errors = get_errors(response.data)
        if any(is_validation_error(str(error.get("message"))) for error in errors):
            self._unsupported_probes.add(task.probe_name)
        try:
            connection = response.data["data"]["project"]["list"]
            nodes, page_info = connection["nodes"], connection.get("pageInfo") or {}
        except KeyError, TypeError:
            nodes, page_info = None, {}
        if _has_id(nodes):
            batch.staged_values.append(StagedValue(NAMESPACE, task.probe_name, task.area_id, PRESENT))
        elif nodes is None or errors:
            batch.staged_values.append(StagedValue(NAMESPACE, task.probe_name, task.area_id, UNKNOWN))
        elif page_info.get("hasNextPage") and page_info.get("endCursor") not in (None, task.cursor):
            batch.next_tasks.append(task.create_follow_up(cursor=page_info["endCursor"]))

    def _collect_omissions(self) -> dict[str, list[str]]:
        """Return the paths of the areas concerned, by description."""
        state, area_ids = self._mirror.state, defaultdict[str, set[str]](set)
        for area, resource, stream in state.iterate_streams():
            if not area.id or area.is_removed or resource not in RESOURCES:
                continue
            if resource in DESCRIBED_DATA and stream.file.record_count:
                area_ids[DESCRIBED_DATA[resource]].add(area.id)
            if RESOURCES[resource].is_raw or resource in DESCRIBED_DATA:
                for gap in stream.list_gaps():
                    area_ids[f"{resource} ({gap.reason}: see gaps.jsonl)"].add(area.id)
        probed_ids = self._targets.areas if self._has_all else {}
        unprobed_ids = {a.path: a.id for a in state.areas.values() if a.id not in probed_ids and not a.is_removed}
        earlier_paths = self._read_earlier_omissions()
        for name, result in product(PROBES, (PRESENT, UNKNOWN)):
            description = name if result == PRESENT else f"{name}, if there are any (they could not be listed)"
            results = self._staging.get_values(NAMESPACE, name)
            area_ids[description] = {area_id for area_id, each in results.items() if each == result}
            area_ids[description] |= {unprobed_ids[p] for p in earlier_paths.get(description, ()) if p in unprobed_ids}
        return {name: sorted(state.areas[each].path for each in ids) for name, ids in sorted(area_ids.items()) if ids}

    def _read_earlier_omissions(self) -> dict[str, list[str]]:
        """Return the omissions in the existing report, which a run with a narrower scope must keep."""
        try:
            report = yaml.safe_load((self._mirror.root / OMISSIONS_FILE).read_bytes())
            return msgspec.convert(report["notStored"], dict[str, list[str]])
        except FileNotFoundError, yaml.YAMLError, msgspec.ValidationError, KeyError, TypeError:
            return {}

    def write_report(self) -> None:
        """Write the omissions report. Call this at the end of the crawl, before its job state is reset."""
        if not self._is_backup:
            return
        omissions = self._collect_omissions()
        selected = self._plan.resources
        unselected = [name for name, each in RESOURCES.items() if name not in selected and each.step != "areas"]
        unprobed = [] if self._has_all else [*DESCRIBED_DATA.values(), *PROBES]
        never_stored = ", ".join([*unprobed, NEVER_CHECKED])
        report = {"notStored": omissions, "notSelected": unselected, "neverStored": never_stored}
        content = yaml.safe_dump(report, sort_keys=False, allow_unicode=True).encode()
        filesystem.replace_if_changed(self._mirror.root / OMISSIONS_FILE, content)
        self._notices = [
            f"This mirror is not a complete backup. It lacks the following, which {OMISSIONS_FILE} lists in full:",
            *(f"  {name}: {_format_areas(paths)}" for name, paths in omissions.items()),
            *([f"  resources that this run did not select: {', '.join(unselected)}"] if unselected else []),
            f"  in every group and project: {never_stored}",
        ]

    def list_notices(self) -> list[str]:
        return self._notices
