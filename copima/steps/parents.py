"""Endpoints that are requested for each stored record of another resource: a commit's diff, an issue's events."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import batched
from string import Formatter

import orjson
from msgspec.structs import replace

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue, Task
from copima.core.transports import LocalTask
from copima.gitlab import links
from copima.gitlab.resources import RESOURCES
from copima.gitlab.resources.types import ParentResource, Resource, RestEndpoint
from copima.gitlab.rest import RestPosition, RestTask
from copima.records import Record
from copima.steps.base import Handlers
from copima.steps.child_requests import (
    ChildPageHandler,
    DownloadFile,
    DownloadHandler,
    EndpointSupport,
    FetchChildPage,
    ParentVersion,
)
from copima.steps.listed_files import FetchListedFiles, ListedFileHandler
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.contents import is_content_intact
from copima.storage.mirror import Mirror
from copima.storage.parents import Parent, iterate_parents
from copima.storage.streams import StreamTracker
from copima.streams import MarkParentFetched, StreamKey, SyncMode

EMIT_BATCH_SIZE = 1000
# In place of a parent's hash: the children were read with Git, and do not depend on the parent's stored record.
ANY_VERSION = 0


class EmitStagedRecords(LocalTask, frozen=True):
    """Store records that an earlier phase has read with Git. Each is its own parent."""

    area_id: str
    resource: str
    parents: tuple[ParentVersion, ...]

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, self.resource)


def _get_staging_namespace(stream: StreamKey) -> str:
    return f"{stream.area_id} {stream.resource}"


def stage_parent_record(stream: StreamKey, record: Record) -> StagedValue:
    """Stage `record`, which replaces the request for the parent with the same id, if there is such a parent."""
    return StagedValue(_get_staging_namespace(stream), "record", record["id"], body=orjson.dumps(record))


def _get_confirmed_hash(parent_hash: int) -> int:
    """Return the hash under which a second response that the file is absent is stored."""
    return parent_hash ^ 1


class _StoredChildren:
    """The stored data for a stream's parents. Each part is loaded lazily."""

    def __init__(self, mirror: Mirror, key: StreamKey, verified_at: float) -> None:
        self._mirror, self._key = mirror, key
        self.gap_keys = {gap.key for gap in mirror.state.get_stream(*key).list_gaps()}
        self.damaged_parent_ids: set[str] = set()
        # By parent and stored path: the size and SHA-256 of each intact file that a list has described.
        self.listed_files: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
        directory = mirror.get_directory(key.area_id)
        for record in mirror.iterate_records(key) if RESOURCES[key.resource].is_raw else ():
            if "_file" in record and not is_content_intact(directory, record, verified_at):
                self.damaged_parent_ids.add(record.get("_parent") or record["id"])
            elif "_file" in record and "_parent" in record:
                self.listed_files[record["_parent"]][record["_file"]] = record["size"], record["sha256"]

    @cached_property
    def parent_ids(self) -> set[str]:
        return {row.parent or row.key for row in self._mirror.index.iterate_rows(self._key)}


class ParentStreams:
    def __init__(
        self, mirror: Mirror, staging: StagingStore, tracker: StreamTracker, targets: CrawlTargets, is_retry: bool
    ) -> None:
        self._mirror, self._staging, self._tracker, self._is_retry = mirror, staging, tracker, is_retry
        self._targets, support = targets, EndpointSupport()
        self.handlers = Handlers(
            local={EmitStagedRecords: self._emit_staged_records},
            request={
                FetchChildPage: ChildPageHandler(support),
                DownloadFile: DownloadHandler(support, mirror),
                FetchListedFiles: ListedFileHandler(mirror, targets),
            },
        )

    def open_stream(self, target: StreamTarget) -> Iterator[Task]:
        """Yield the tasks of `target`. If two resources share responses, the one that declares this opens both."""
        area_id, shared_resource = target.area.id, RESOURCES[target.resource].shares_responses_with
        sharing_resources = (name for name, each in RESOURCES.items() if each.shares_responses_with == target.resource)
        if any(self._targets.find_stream(area_id, name) for name in sharing_resources):
            return
        shared_target = self._targets.find_stream(area_id, shared_resource)
        shared_tasks = {task.parent_id: task for task in self._plan_stream(shared_target)} if shared_target else {}
        for task in self._plan_stream(target):
            shared_task = shared_tasks.pop(task.parent_id, None)
            yield replace(task, shared_task=shared_task) if shared_task else task
        yield from shared_tasks.values()

    def _plan_stream(self, target: StreamTarget) -> Iterator[Task]:
        key, tracker, resource = target.key, self._tracker, RESOURCES[target.resource]
        view = tracker.find_current_view(key, target.context, target.options)
        is_incremental = tracker.get_watermark(view) is not None
        tracker.open_stream(key, SyncMode.FULL, target.context, target.options)
        # Contents do not depend on who fetched them, or on the project's path.
        is_content = resource.is_raw or all(declaration.is_content for declaration in _list_declarations(resource))
        fetched = self._mirror.index.get_fetched_parents(key) if view or is_content else {}
        stored = _StoredChildren(self._mirror, key, tracker.get_verification_time(view))
        for parent_id in (*(() if view else stored.gap_keys), *stored.damaged_parent_ids):
            fetched.pop(parent_id or "", None)
        staged_ids = self._staging.get_values(_get_staging_namespace(key), "record")
        unchanged, staged_parents = {}, []
        for parent in self._iterate_parents(target):
            fetched_hash = fetched.pop(parent.id, None)
            is_reusable, parent_hash = self._compare_parent(parent, fetched_hash, stored, is_incremental)
            if is_reusable and fetched_hash is not None:
                unchanged[parent.id] = fetched_hash
                continue
            version = ParentVersion(parent.id, None if target.area.is_importing else parent_hash)
            if parent.id in staged_ids:
                staged_parents.append(version)
            else:
                yield _create_task(target, parent, version, stored)
        del fetched  # it can have a million entries, and so can the next statement's arguments
        tracker.carry_over_parents(key, unchanged)
        for versions in batched(staged_parents, EMIT_BATCH_SIZE, strict=False):
            yield EmitStagedRecords(*key, versions)

    def _iterate_parents(self, target: StreamTarget) -> Iterator[Parent]:
        mirror, area = self._mirror, target.area
        resolve_upload = partial(
            links.resolve_upload, area=area, base_urls=links.list_base_urls(mirror.manifest.host, area)
        )
        for parent in iterate_parents(target.key, mirror.iterate_records, resolve_upload):
            assert parent.source.endpoint.parent
            excluded = parent.source.endpoint.parent.excluded_resource
            if not (excluded and mirror.index.find_rows(StreamKey(area.id, excluded), [parent.id])):
                yield parent

    def _compare_parent(
        self, parent: Parent, fetched_hash: int | None, stored: _StoredChildren, is_incremental: bool
    ) -> tuple[bool, int]:
        """Return whether the earlier response is still valid, and the hash to store if it is requested again."""
        if fetched_hash == ANY_VERSION:
            return True, ANY_VERSION
        endpoint, parent_hash = parent.source.endpoint, parent.hash
        assert endpoint.parent
        if fetched_hash not in (parent_hash, _get_confirmed_hash(parent_hash)):
            return False, parent_hash
        if endpoint.absent_response and parent.id not in stored.parent_ids and parent.id not in stored.gap_keys:
            # A 404 can be transient, so an absent file is requested by the next run, and by every full refresh.
            confirmed_hash = _get_confirmed_hash(parent_hash)
            return self._is_retry or (is_incremental and fetched_hash == confirmed_hash), confirmed_hash
        is_immutable = endpoint.parent.is_immutable and not parent.values.get("is_growing")
        return is_incremental or is_immutable or self._is_retry, parent_hash

    def _emit_staged_records(self, task: EmitStagedRecords, batch: ResponseBatch) -> None:
        keys = (parent.id for parent in task.parents)
        bodies = self._staging.get_bodies(_get_staging_namespace(task.stream), "record", keys)
        for parent in task.parents:
            batch.add_record(task.stream, orjson.loads(bodies[parent.id]))
            if parent.hash is not None:
                batch.effects.append(MarkParentFetched(task.stream, parent.id, parent.hash))


def _list_declarations(resource: Resource) -> list[ParentResource]:
    return [source.parent for source in resource.sources if isinstance(source, RestEndpoint) and source.parent]


def _create_task(target: StreamTarget, parent: Parent, version: ParentVersion, stored: _StoredChildren) -> RestTask:
    endpoint, max_megabytes = parent.source.endpoint, target.options.max_file_mb or 0
    names = {name for _, name, _, _ in Formatter().parse(endpoint.path + endpoint.download_path) if name}
    location = (parent.source.name, target.area.id, {name: str(parent.values[name]) for name in sorted(names)})
    if endpoint.download_path:
        return DownloadFile(
            *location, parent=version, max_megabytes=max_megabytes, owner=parent.values.get("owner", "")
        )
    if endpoint.locate_file:
        return FetchListedFiles(
            *location,
            parent_values=parent.values,
            parent_hash=version.hash,
            max_megabytes=max_megabytes,
            stored_files=stored.listed_files.get(parent.id, {}),
        )
    assert endpoint.parent
    return FetchChildPage(
        *location,
        {name: value.format_map(parent.values) for name, value in endpoint.params.items() if "{" in value},
        RestPosition(is_refetch=endpoint.parent.is_immutable),  # immutable pages cannot shift
        parent=version,
        has_stored_children=not endpoint.parent.is_content and parent.id in stored.parent_ids,
        parent_values=parent.values if endpoint.check_truncation else {},
    )
