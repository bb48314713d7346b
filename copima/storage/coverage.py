"""The completeness of each stream in the mirror. Every command that reports completeness uses `get_coverage`."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from copima.gitlab.resources import (
    AREA_RESOURCES,
    PARENT_RESOURCES,
    RESOURCES,
    get_listing_resources,
    get_stored_resources,
)
from copima.records import INSTANCE, get_area_type
from copima.storage.state import MirrorState, StoredGap, StreamState, StreamView

# From worst to best. `unverified` is complete, but also holds records that the last account to list it cannot read.
CoverageStatus = Literal[
    "failed", "denied", "truncated", "disabled", "unsupported", "never_fetched", "filtered", "unverified", "complete"
]
STATUS_ORDER: tuple[CoverageStatus, ...] = get_args(CoverageStatus)
STATUS_RANKS = {status: rank for rank, status in enumerate(STATUS_ORDER)}


class Coverage(NamedTuple):
    status: CoverageStatus
    # When a crawl last finished an attempt, as a timestamp.
    last_attempt: str | None = None
    # When the last unfiltered listing without failure began, in seconds on the server's clock.
    last_full_refresh: float | None = None
    detail: str = ""
    # The gap affects single records, or one of several parent lists, and not the whole stream.
    is_partial: bool = False


NEVER_FETCHED = Coverage("never_fetched")


def get_coverage(state: MirrorState, area_id: str, resource: str) -> Coverage:
    stream = state.find_stream(area_id, resource)
    if resource in PARENT_RESOURCES:
        coverage = _get_nested_coverage(state, area_id, resource, stream)
    else:
        coverage = _get_listing_coverage(state, stream)
    if coverage.status == "complete" and (unverified_count := _count_unverified(state, area_id, resource)):
        detail = f"{unverified_count:,} records were stored by another account or role"
        coverage = coverage._replace(status="unverified", detail=detail)
    gaps = stream.list_gaps() if stream and stream.gaps else []
    if area_id == INSTANCE:  # a field that the server lacks is no missing record
        gaps = [gap for gap in gaps if gap.reason != "unsupported" or not gap.key]
    elif (everywhere := state.find_stream(INSTANCE, resource)) and everywhere.gaps:
        gaps += [gap for gap in everywhere.list_gaps() if gap.key in (None, get_area_type(area_id))]
    if gaps:
        gap = min(gaps, key=_rank_gap)
        is_partial = gap.key not in (None, get_area_type(area_id))
        if not is_partial or STATUS_RANKS[gap.reason] < STATUS_RANKS[coverage.status]:
            return coverage._replace(status=gap.reason, detail=gap.detail, is_partial=is_partial)
    return _limit_by_parents(state, area_id, resource, coverage)


def _rank_gap(gap: StoredGap) -> tuple[bool, bool, int]:
    return gap.reason != "failed", gap.key is not None, STATUS_RANKS[gap.reason]


def _find_unfiltered_view(state: MirrorState, stream: StreamState | None) -> StreamView | None:
    """Return the view with the latest listing that no date, depth or glob has limited."""
    latest_view, latest_time = None, ""
    for view in stream.views if stream else ():
        checkpoint = state.get_checkpoint(view)
        is_filtered = checkpoint.options.is_filtered or state.get_context(view).commits_depth
        if checkpoint.refreshed_at is not None and not is_filtered and (checkpoint.attempted_at or "") >= latest_time:
            latest_view, latest_time = view, checkpoint.attempted_at or ""
    return latest_view


def _count_unverified(state: MirrorState, area_id: str, resource: str) -> int:
    """Count the records that the view which determines the stream's coverage has never returned."""
    if not (stream := state.find_stream(area_id, resource)) or not any(view.unverified_count for view in stream.views):
        return 0
    listings = (state.find_stream(area_id, name) for name in get_listing_resources(resource))
    context_ids = {view.context_id for listing in listings if (view := _find_unfiltered_view(state, listing))}
    return max((view.unverified_count for view in stream.views if view.context_id in context_ids), default=0)


def _get_listing_coverage(state: MirrorState, stream: StreamState | None) -> Coverage:
    checkpoints = [state.get_checkpoint(view) for view in stream.views] if stream else []
    last_attempt = max((checkpoint.attempted_at or "" for checkpoint in checkpoints), default="") or None
    if view := _find_unfiltered_view(state, stream):
        return Coverage("complete", last_attempt, state.get_checkpoint(view).refreshed_at)
    if any(checkpoint.refreshed_at is not None for checkpoint in checkpoints):
        return Coverage("filtered", last_attempt, None, "a date, depth or glob limited the listing")
    return Coverage("never_fetched", last_attempt)


def _get_nested_coverage(state: MirrorState, area_id: str, resource: str, stream: StreamState | None) -> Coverage:
    """Return the coverage of a nested `resource`. It has no listing, so it is derived from its parents' lists."""
    parts = []
    for parent in PARENT_RESOURCES[resource] & get_stored_resources(area_id):
        coverage, parent_stream = get_coverage(state, area_id, parent), state.find_stream(area_id, parent)
        views = parent_stream.views if parent_stream else ()
        view = _find_unfiltered_view(state, parent_stream) or (views[-1] if views else None)
        is_fetched = view is not None and resource in state.get_checkpoint(view).options.children
        is_selected = bool(stream and stream.views)
        has_gap = STATUS_RANKS[coverage.status] < STATUS_RANKS["never_fetched"]
        parts.append(coverage if is_fetched or (has_gap and is_selected) else NEVER_FETCHED)
    worst = min(parts, key=lambda part: STATUS_RANKS[part.status], default=NEVER_FETCHED)
    refresh_times = [part.last_full_refresh for part in parts]
    worst = worst._replace(
        last_attempt=max((part.last_attempt or "" for part in parts), default="") or None,
        last_full_refresh=None if None in refresh_times else min(filter(None, refresh_times), default=None),
        is_partial=worst.is_partial or any(part.status != worst.status for part in parts),
    )
    if worst.status == "never_fetched" and (worst.is_partial or (stream and stream.file.size)):
        return worst._replace(status="filtered", detail="some of its parent records were fetched without it")
    return worst._replace(status="complete") if worst.status == "unverified" else worst


def _limit_by_parents(state: MirrorState, area_id: str, resource: str, coverage: Coverage) -> Coverage:
    """Limit `coverage` to that of the parents. A per-parent endpoint is requested only for stored parents."""
    declaration = RESOURCES.get(resource)
    if coverage.status == "complete" and declaration and declaration.is_per_parent:
        for name in declaration.parent_resources & get_stored_resources(area_id):
            parent = get_coverage(state, area_id, name)
            is_unselected = parent.status == "never_fetched" and RESOURCES[name].is_optional
            if parent.status not in ("complete", "unverified") and not is_unselected:
                return coverage._replace(status="filtered", detail=f"its {name} are {format_status(parent.status)}")
    return coverage


def list_applicable_areas(state: MirrorState, resource: str) -> list[str]:
    """Return the areas that have a stream of `resource`, whether or not it was fetched."""
    if resource in AREA_RESOURCES:
        return [INSTANCE]
    area_ids = [area_id for area_id in state.areas if resource in get_stored_resources(area_id)]
    # The instance has nested records only in optional lists.
    is_idle = resource in PARENT_RESOURCES and not state.find_stream(INSTANCE, resource)
    return [area_id for area_id in area_ids if area_id != INSTANCE or not is_idle]


def list_reported_resources(state: MirrorState) -> list[str]:
    """Return the default resources, and the optional ones that a crawl has requested."""
    requested = {resource for _, resource, stream in state.iterate_streams() if stream.views or stream.gaps}
    return [name for name, each in RESOURCES.items() if name in requested or not each.is_optional]


def summarize_coverage(
    state: MirrorState, resources: Iterable[str] | None = None
) -> dict[str, Counter[CoverageStatus]]:
    """Count the areas by status, for `resources` or else for those of `list_reported_resources`."""
    resources = list_reported_resources(state) if resources is None else resources
    summary = {
        resource: Counter(get_coverage(state, area, resource).status for area in list_applicable_areas(state, resource))
        for resource in resources
    }
    return {resource: counts for resource, counts in summary.items() if counts}


def format_status(status: CoverageStatus) -> str:
    return status.replace("_", " ")


def describe_coverage(counts: Counter[CoverageStatus]) -> str:
    """Return a phrase such as "complete", or "denied for 2 and never fetched for 7 of 12 areas"."""
    if len(counts) == 1 and (counts.total() == 1 or counts.keys() & {"complete", "never_fetched"}):
        return format_status(next(iter(counts)))
    parts = [f"{format_status(s)} for {counts[s]:,}" for s in STATUS_ORDER if counts[s] and s != "complete"]
    return f"{' and '.join(parts)} of {counts.total():,} areas"
