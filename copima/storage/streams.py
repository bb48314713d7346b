"""Opens an attempt for each stream of a crawl, and closes it into deletions, a checkpoint and resolved gaps."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from functools import cache, partial

from msgspec.structs import replace

from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES, get_listing_resources
from copima.planning.access import AccessContext, FetchOptions
from copima.records import ANONYMOUS, INSTANCE, Gap
from copima.storage.compaction import compact_mirror
from copima.storage.deletion import CrawlGaps, DeletionDetector, Deletions
from copima.storage.dropping import drop_stored_children
from copima.storage.evidence import save_evidence
from copima.storage.index import Attempt, IndexRow
from copima.storage.mirror import Mirror
from copima.storage.state import Checkpoint, StoredGap, StreamState, StreamView
from copima.storage.views import CrawlInfo, activate_view, get_view_masks
from copima.storage.writer import commit_records
from copima.streams import (
    NO_METADATA,
    InvalidateStream,
    StreamEffect,
    StreamKey,
    StreamMetadata,
    SyncMode,
    UpdateAttempt,
)

# An incremental listing, a full one, one that confirms its deletions, and one more after a restore is detected.
MAX_FETCH_COUNT = 4
CLOCK_TOLERANCE_SECONDS = 60


class StreamTracker:
    def __init__(self, mirror: Mirror, crawl: CrawlInfo) -> None:
        self._mirror, self._index, self.crawl = mirror, mirror.index, crawl
        self._unsaved_gaps: list[Gap] = []
        self._has_unsaved_views = False

    def find_current_view(self, key: StreamKey, context: AccessContext, options: FetchOptions) -> StreamView | None:
        """Return the view of `context`, if its last listing had no failure and its options cover `options`."""
        state = self._mirror.state
        view = state.find_view(state.find_stream(*key), context)
        if not (view and view.is_current and state.get_checkpoint(view).options.includes(options)):
            return None
        # The keys of dropped records are lost with the index, and only a full listing finds them again.
        has_lost_keys = view.dropped_count and self._index.count_rows(key, view.bit)[1] < view.dropped_count
        return None if has_lost_keys else view

    def get_watermark(self, view: StreamView | None) -> float | None:
        """Return the server time from which to request changes, or None if the stream must be listed in full."""
        checkpoint, crawl = self._mirror.state.get_checkpoint(view) if view else Checkpoint(), self.crawl
        if crawl.max_refresh_age is None or checkpoint.watermark is None or checkpoint.refreshed_at is None:
            return None
        # If the server's clock was set back, changes since the checkpoint can have timestamps before its watermark.
        was_set_back = checkpoint.clock_offset - crawl.clock_offset > CLOCK_TOLERANCE_SECONDS
        is_fresh = -CLOCK_TOLERANCE_SECONDS < crawl.watermark - checkpoint.refreshed_at < crawl.max_refresh_age
        return checkpoint.watermark if is_fresh and not was_set_back else None

    def get_verification_time(self, view: StreamView | None) -> float:
        """Return the local time at which the view's downloads were last known to be intact. A crawl checks them all."""
        attempted_at = view and self._mirror.state.get_checkpoint(view).attempted_at
        is_sync = self.crawl.max_refresh_age is not None
        return datetime.fromisoformat(attempted_at).timestamp() if attempted_at and is_sync else 0

    def is_confirmation(self, key: StreamKey) -> bool:
        found = self._index.find_attempt(key)
        return bool(found and found[0].is_confirmation)

    def create_plan_effects(self, key: StreamKey, metadata: StreamMetadata, is_unchanged: bool) -> list[StreamEffect]:
        """Return the effects for the open stream `key`, once `metadata` has determined whether to fetch its records."""
        if is_unchanged:
            return [UpdateAttempt(key, metadata, SyncMode.UNCHANGED)]
        # If the crawl never finishes, the stored metadata must not mark a mix of old and new records as current.
        has_current_view = any(view.is_current for view in self._mirror.state.get_stream(*key).views)
        return [UpdateAttempt(key, metadata), *([InvalidateStream(key)] if has_current_view else [])]

    def open_stream(
        self,
        key: StreamKey,
        mode: SyncMode,
        context: AccessContext,
        options: FetchOptions,
        metadata: StreamMetadata = NO_METADATA,
    ) -> None:
        """Open an attempt for the stream `key`. Call `save` before any of its tasks is dispatched."""
        for resource in (key.resource, *(child for child in options.children if child in PARENT_RESOURCES)):
            activate_view(self._mirror, StreamKey(key.area_id, resource), context)
        attempt = Attempt(mode, context, options, metadata=metadata)
        if found := self._index.find_attempt(key):
            previous, is_open = found  # it is still open if a kill made the phase start again
            attempt.fetch_count = previous.fetch_count + (not is_open)
            attempt.is_confirmation = previous.is_confirmation or (not is_open and previous.mode == SyncMode.FULL)
        self._index.save_attempt(key, attempt)
        self._has_unsaved_views = True

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        """Add `gaps` that belong to no response. `save` commits them."""
        self._unsaved_gaps += gaps

    def save(self) -> None:
        if self._has_unsaved_views:
            self._mirror.save_state()
        if self._unsaved_gaps:
            commit_records(self._mirror, self.crawl, gaps=self._unsaved_gaps)
        self._has_unsaved_views, self._unsaved_gaps = False, []

    def carry_over_parents(self, key: StreamKey, parents: dict[str, int]) -> None:
        """Keep the records and gaps of `parents`, which are not requested again. Mark other parents as unfetched."""
        self._index.add_fetched_parents(key, parents, replace=True)
        self._index.mark_parents_unchanged(key, parents, self.crawl.number, get_view_masks(self._mirror, key).own)
        gaps = [gap for gap in self._mirror.state.get_stream(*key).list_gaps() if gap.key in parents]
        self._index.add_crawl_gaps(Gap(*key, gap.reason, gap.detail, gap.key, gap.code) for gap in gaps)

    def find_deletions(self, resources: Collection[str]) -> Deletions:
        return DeletionDetector(self._mirror, CrawlGaps(self._index.list_crawl_gaps())).find_deletions(resources)

    def close_streams(self, resources: Collection[str]) -> None:
        """Close the open attempts of `resources`. This can be repeated after a kill."""
        mirror, gaps = self._mirror, CrawlGaps(self._index.list_crawl_gaps())
        drop_stored_children(mirror)
        deletions = DeletionDetector(mirror, gaps).find_deletions(resources)
        compact_mirror(mirror, deletions.keys)
        # With milliseconds, streams that are closed at different points of a crawl never share a checkpoint.
        updates, timestamp = [], datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        add_timestamp = cache(partial(replace, attempted_at=timestamp))
        for key, attempt in self._index.iterate_attempts(resources):
            stream = mirror.state.get_stream(*key)
            is_valid = gaps.allows_checkpoint(key) and key not in deletions.unconfirmed_streams
            for resource in (*(child for child in attempt.options.children if child in PARENT_RESOURCES), key.resource):
                self._resolve_gaps(StreamKey(key.area_id, resource), attempt, gaps, gaps.is_listed(key))
                self._update_evidence(StreamKey(key.area_id, resource), attempt, gaps.is_listed(key))
            view, checkpoint = self._create_checkpoint(key, stream, attempt, is_valid)
            stream.set_view(view)
            updates.append((stream, stream.views[-1], add_timestamp(checkpoint)))
        if updates:
            mirror.state.set_checkpoints(updates)
            self._index.close_attempts(resources)
            mirror.save_state()

    def _update_evidence(self, key: StreamKey, attempt: Attempt, is_listed: bool) -> None:
        stream, never_returned = self._mirror.state.get_stream(*key), list[str]()
        if RESOURCES[key.resource].is_per_parent or any(view.evidence != "all" for view in stream.views):
            keys = save_evidence(self._mirror.root, self._index, key, stream).views.get(stream.views[-1].bit)
            never_returned = keys.never_returned if keys else []
        is_filtered = attempt.mode == SyncMode.FILTERED or attempt.options.is_filtered or attempt.context.row_limit
        if is_listed and not is_filtered:
            unverified_count = 0 if RESOURCES[key.resource].is_append_only else len(never_returned)
            if unverified_count != stream.views[-1].unverified_count:
                stream.set_view(replace(stream.views[-1], unverified_count=unverified_count))

    def _create_checkpoint(
        self, key: StreamKey, stream: StreamState, attempt: Attempt, is_valid: bool
    ) -> tuple[StreamView, Checkpoint]:
        view, options, crawl = stream.views[-1], attempt.options, self.crawl
        previous = self._mirror.state.get_checkpoint(view)
        needs_count = attempt.server_counts or RESOURCES[key.resource].is_batched
        returned_count, dropped_count = self._index.count_rows(key, view.bit) if needs_count else (0, 0)
        view = replace(view, returned_count=returned_count, dropped_count=dropped_count)
        if attempt.mode in (SyncMode.INCREMENTAL, SyncMode.UNCHANGED):
            # Only the count reveals a deletion, even together with an addition, because the addition is already stored.
            is_count_equal = not attempt.server_counts or attempt.server_count == returned_count + view.hidden_count
            is_valid &= view.is_current and is_count_equal
        if not is_valid:
            return replace(view, is_current=False), previous
        refreshed = Checkpoint(None, crawl.watermark, crawl.watermark, crawl.clock_offset, options)
        if attempt.mode == SyncMode.INCREMENTAL:
            view = replace(view, metadata=view.metadata.merge_with(attempt.metadata))
            if options.since != previous.options.since and (options.since or 0) > (previous.watermark or 0):
                return view, previous  # the changes between the watermark and --since were not requested
            options = replace(options, since=previous.options.since)
            return view, replace(refreshed, refreshed_at=previous.refreshed_at, options=options)
        if attempt.mode == SyncMode.FILTERED and view.is_current and previous.options != options:
            is_fresh = crawl.max_refresh_age is None or self.get_watermark(view) is not None
            if is_fresh and previous.options.includes(options):
                return view, previous  # a narrower listing does not reduce a complete stream's coverage
        hidden_count = max(0, (attempt.server_count or 0) - returned_count) if attempt.mode == SyncMode.FULL else 0
        return replace(view, is_current=True, hidden_count=hidden_count, metadata=attempt.metadata), refreshed

    def _resolve_gaps(self, key: StreamKey, attempt: Attempt, gaps: CrawlGaps, is_listed: bool) -> None:
        """Delete the earlier gaps of the stream `key` that `attempt` has resolved."""
        stream = self._mirror.state.get_stream(*key)
        if not stream.gaps:
            return
        current = {(gap.key, gap.detail) for gap in gaps.list_gaps(key)}
        # A nested list's gap has the key of the record that contains the list.
        keys, rows = {gap.key for gap in stream.list_gaps() if gap.key}, dict[str, IndexRow]()
        for resource in get_listing_resources(key.resource):
            rows |= self._index.find_rows(StreamKey(key.area_id, resource), keys)

        def is_resolved(gap: StoredGap) -> bool:
            if gap.key is None:
                return not is_listed or gap.reason != "failed" or self._is_covered(gap, attempt)
            if (row := rows.get(gap.key)) and row.crawl >= self.crawl.number:
                return True
            if key.resource in PARENT_RESOURCES:
                return row is None
            is_same_account = gap.account in ("", ANONYMOUS, attempt.context.account) or gap.reason != "failed"
            return is_listed and is_same_account and self._is_covered(gap, attempt)

        stream.set_gaps([g for g in stream.list_gaps() if (g.key, g.detail) in current or not is_resolved(g)])

    @staticmethod
    def _is_covered(gap: StoredGap, attempt: Attempt) -> bool:
        """Return True if `attempt` requested at least the rows that the crawl of `gap` did."""
        if attempt.mode == SyncMode.FILTERED:
            since = attempt.options.since
            return not gap.account or (since is not None and gap.since is not None and since <= gap.since)
        return attempt.mode == SyncMode.FULL

    def list_stale_streams(self, *, only_attempted: bool = False) -> set[StreamKey]:
        """Return the streams that must be listed in full, and that this crawl can still list."""
        gaps, stale = CrawlGaps(self._index.list_crawl_gaps()), set()
        for area, resource, stream in self._mirror.state.iterate_streams():
            is_stale = stream.views and not stream.views[-1].is_current and resource not in PARENT_RESOURCES
            if is_stale and gaps.allows_checkpoint(key := StreamKey(area.id, resource)):
                found = self._index.find_attempt(key)
                if (not found[1] and found[0].fetch_count < MAX_FETCH_COUNT) if found else not only_attempted:
                    stale.add(key)
        return stale

    def resolve_instance_gaps(self, resources: Collection[str], *, only_failures: bool) -> None:
        """Delete the gaps that applied to every area, if this crawl would have encountered them again and did not."""
        gaps, incremental = CrawlGaps(self._index.list_crawl_gaps()), self._index.list_incremental_resources()
        for resource in resources:
            key = StreamKey(INSTANCE, resource)
            if (stream := self._mirror.state.find_stream(*key)) and not self._index.find_attempt(key):
                current = {(gap.key, gap.detail) for gap in gaps.list_gaps(key)}
                # An incremental listing without changes selects no field, so it cannot detect the missing fields.
                is_full = incremental.isdisjoint(get_listing_resources(resource))
                stream.set_gaps(
                    gap
                    for gap in stream.list_gaps()
                    if (gap.key, gap.detail) in current
                    or (gap.key and not is_full)
                    or (only_failures and gap.reason != "failed")
                )
