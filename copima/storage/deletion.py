"""Decides which stored records are deleted.

A deletion needs evidence: a full listing without gaps, by an access context that has returned the record before. A
listing that may result from one faulty response must be repeated first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from copima.gitlab.resources import (
    AREA_RESOURCES,
    PARENT_RESOURCES,
    RESOURCES,
    get_area_resource,
    get_invalidated_resources,
)
from copima.planning.access import AccessContext
from copima.records import INSTANCE, Gap
from copima.storage.index import Attempt, IndexRow
from copima.storage.mirror import Mirror
from copima.storage.views import get_view_masks
from copima.streams import StreamKey, SyncMode


class CrawlGaps:
    """The gaps that the current crawl has encountered, by stream."""

    def __init__(self, gaps: Iterable[Gap]) -> None:
        self._by_stream: dict[StreamKey, list[Gap]] = defaultdict(list)
        self._unlisted: set[StreamKey] = set()
        self._invalidated: set[StreamKey] = set()
        for gap in gaps:
            self._by_stream[key := StreamKey(gap.area, gap.resource)].append(gap)
            self._invalidated.update(StreamKey(gap.area, name) for name in get_invalidated_resources(gap))
            if gap.key is None:
                self._unlisted.add(key)

    def list_gaps(self, key: StreamKey) -> list[Gap]:
        return self._by_stream.get(key, [])

    def is_listed(self, key: StreamKey) -> bool:
        """Return False if a gap affects the whole list `key`, in this area or in all areas."""
        return key not in self._unlisted and (INSTANCE, key.resource) not in self._unlisted

    def allows_checkpoint(self, key: StreamKey) -> bool:
        return self.is_listed(key) and key not in self._invalidated

    def list_affected_keys(self, key: StreamKey) -> set[str | None]:
        return {gap.key for gap in self.list_gaps(key) if gap.reason != "truncated"}


@dataclass
class Deletions:
    keys: dict[StreamKey, list[str]] = field(default_factory=dict)
    # Records are missing from these listings, but the listings must be repeated before they are deleted.
    unconfirmed_streams: set[StreamKey] = field(default_factory=set)


def select_removable_areas(mirror: Mirror, access: AccessContext, area_ids: Collection[str]) -> list[str]:
    """Return those of `area_ids` that a discovery with `access` has found before, so that their absence is evidence."""
    state, removable_ids = mirror.state, []
    for resource in AREA_RESOURCES:
        key, ids = StreamKey(INSTANCE, resource), [each for each in area_ids if get_area_resource(each) == resource]
        views = stream.views if (stream := state.find_stream(*key)) else ()
        mask = sum(view.bit for view in views if access.includes(replace(state.get_context(view), is_scoped=False)))
        rows = mirror.index.find_rows(key, ids)
        removable_ids += [each for each in ids if each not in rows or rows[each].returned_by & mask]
    return removable_ids


class DeletionDetector:
    def __init__(self, mirror: Mirror, gaps: CrawlGaps) -> None:
        self._mirror, self._index, self._gaps = mirror, mirror.index, gaps
        self._crawl_number = mirror.index.crawl_number

    def find_deletions(self, resources: Collection[str]) -> Deletions:
        """Return the deletions that the open attempts of `resources` prove."""
        result = Deletions()
        for _, pairs in groupby(self._index.iterate_attempts(resources), lambda pair: pair[0].area_id):
            self._check_area({key: attempt for key, attempt in pairs if self._has_rows(key)}, result)
        return result

    def _has_rows(self, key: StreamKey) -> bool:
        stream = self._mirror.state.get_stream(*key)
        return bool(stream.file.size or any(view.dropped_count for view in stream.views))

    def _check_area(self, attempts: dict[StreamKey, Attempt], result: Deletions) -> None:
        missing = {key: self._find_missing_keys(key, attempt) for key, attempt in attempts.items()}
        unconfirmed = {key for key in missing if missing[key] and self._needs_confirmation(key, attempts[key])}
        # Commits, the tree and files are derived from the refs, so they are no more certain than those.
        if any(RESOURCES[key.resource].is_ref_list for key in unconfirmed):
            unconfirmed |= {key for key in missing if missing[key] and RESOURCES[key.resource].step == "repository"}
        missing_children: dict[StreamKey, list[tuple[StreamKey, list[str]]]] = defaultdict(list)
        for key, attempt in attempts.items():
            children = [StreamKey(key.area_id, name) for name in attempt.options.children if name in PARENT_RESOURCES]
            for child in (each for each in children if self._has_rows(each) and self._gaps.is_listed(each)):
                rows = self._find_missing_children(key, attempt, child, missing[key])
                missing_children[key].append((child, [row.key for row in rows]))
                if not attempt.is_confirmation and self._has_emptied_parent(key, child, rows, missing[key]):
                    unconfirmed.add(key)
        result.unconfirmed_streams |= unconfirmed
        for key in attempts.keys() - unconfirmed:
            for stream, keys in ((key, missing[key]), *missing_children[key]):
                if keys:
                    result.keys.setdefault(stream, []).extend(keys)

    def _select_deletable(self, key: StreamKey, rows: list[IndexRow]) -> list[IndexRow]:
        if not rows:
            return []
        mask, affected_keys = get_view_masks(self._mirror, key).included, self._gaps.list_affected_keys(key)
        return [row for row in rows if row.returned_by & mask and affected_keys.isdisjoint((row.key, row.parent or ""))]

    def _find_missing_keys(self, key: StreamKey, attempt: Attempt) -> list[str]:
        # Discovery removes an area's record together with its directory.
        is_exempt = key.resource in AREA_RESOURCES or RESOURCES[key.resource].is_append_only
        if attempt.mode != SyncMode.FULL or is_exempt or not self._gaps.is_listed(key):
            return []
        # A row limit trims a stream only if no wider listing has contributed to it.
        state, limit = self._mirror.state, attempt.context.row_limit
        if limit and any(state.get_context(view).row_limit != limit for view in state.get_stream(*key).views):
            return []
        return [row.key for row in self._select_deletable(key, self._index.list_missing_rows(key, self._crawl_number))]

    def _needs_confirmation(self, key: StreamKey, attempt: Attempt) -> bool:
        declaration = RESOURCES[key.resource]
        if attempt.is_confirmation or declaration.is_per_parent or attempt.context.row_limit:
            return False
        if not (returned_count := len(self._index.list_returned_keys(key, self._crawl_number))):
            return True
        if attempt.server_counts:
            hidden_count = self._mirror.state.get_stream(*key).views[-1].hidden_count
            return attempt.server_count is None or attempt.server_count > returned_count + hidden_count
        # Without a count, only a second listing proves that no page was truncated. A batched one is inexpensive.
        return declaration.is_batched

    def _find_missing_children(
        self, parent: StreamKey, attempt: Attempt, child: StreamKey, deleted_parents: list[str]
    ) -> list[IndexRow]:
        """Return the children whose parent was returned without them, is deleted, or is not stored."""
        parents = self._index.list_returned_keys(parent, self._crawl_number).union(deleted_parents)
        if attempt.mode != SyncMode.FULL:
            rows = self._index.list_missing_rows(child, self._crawl_number, parents) if parents else []
            return self._select_deletable(child, rows)
        rows = self._index.list_missing_rows(child, self._crawl_number)
        others = {row.parent or "" for row in rows} - parents
        for resource in PARENT_RESOURCES[child.resource] if others else ():
            others -= self._index.find_rows(StreamKey(child.area_id, resource), others).keys()
        return self._select_deletable(child, [row for row in rows if row.parent in parents or row.parent in others])

    def _has_emptied_parent(
        self, parent: StreamKey, child: StreamKey, missing_rows: list[IndexRow], deleted_parents: list[str]
    ) -> bool:
        """Return True if a record that is still stored was returned with none of its children."""
        if not (parents := {row.parent or "" for row in missing_rows}.difference(deleted_parents)):
            return False
        parents -= self._index.list_returned_keys(child, self._crawl_number, "parent")
        return any(row.hash is not None for row in self._index.find_rows(parent, parents).values())
