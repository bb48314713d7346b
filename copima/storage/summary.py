"""Derives the manifest's summary from the portable state, so that it agrees with each stream's coverage."""

from collections import defaultdict

from msgspec.structs import replace

from copima.config.catalog import OPTIONS
from copima.gitlab.resources import RESOURCES, get_stored_resources
from copima.planning.saved import SEALED_OPTIONS
from copima.records import INSTANCE
from copima.storage.coverage import get_coverage
from copima.storage.manifest import Manifest, StepState
from copima.storage.state import MirrorState
from copima.utils.text import format_timestamp

FINISHED_STATES = ("complete", "partial", "incomplete")
ROLLUPS_KEY = OPTIONS["group_rollups"].yaml_key


def list_failed_steps(state: MirrorState) -> set[str]:
    gaps = ((resource, gap) for _, resource, stream in state.iterate_streams() for gap in stream.list_gaps())
    return {RESOURCES[resource].step for resource, gap in gaps if gap.reason == "failed" and resource in RESOURCES}


def list_partial_steps(state: MirrorState) -> set[str]:
    """Return the steps that have run for some areas, and never for others that have the same resources."""
    fetched: dict[str, set[str]] = defaultdict(set)
    for area, resource, stream in state.iterate_streams():
        if area.id != INSTANCE and stream.views and resource in RESOURCES:
            fetched[RESOURCES[resource].step].add(resource)
    partial_steps = set()
    for step, resources in fetched.items():
        for area_id in state.areas.keys() - {INSTANCE}:
            statuses = (get_coverage(state, area_id, name).status for name in resources & get_stored_resources(area_id))
            if (first := next(statuses, None)) == "never_fetched" and all(status == first for status in statuses):
                partial_steps.add(step)
                break
    return partial_steps


def get_last_full_refresh(state: MirrorState) -> float | None:
    """Return the oldest of the times at which each up-to-date stream was last listed without a watermark."""
    times = (
        state.get_checkpoint(stream.views[-1]).refreshed_at
        for _, _, stream in state.iterate_streams()
        if stream.views and stream.views[-1].is_current
    )
    return min(filter(None, times), default=None)


def describe_saved_scope(manifest: Manifest, state: MirrorState) -> None:
    scope = state.header.scope
    if scope.plans:
        manifest.options = scope.plans[-1].options | ({ROLLUPS_KEY: True} if state.header.has_rollups else {})
        manifest.options_varied = len(scope.plans) > 1
        narrowing_keys = {OPTIONS[name].yaml_key for name in SEALED_OPTIONS}
        manifest.whole_instance = any(narrowing_keys.isdisjoint(plan.options) for plan in scope.plans)


def update_manifest(manifest: Manifest, state: MirrorState) -> None:
    """Set the state of every finished step, the saved options and the time of the last full refresh."""
    failed_steps, partial_steps = list_failed_steps(state), list_partial_steps(state)
    for name, step in manifest.steps.items():
        if step.state in FINISHED_STATES:
            result: StepState = (
                "incomplete" if name in failed_steps else "partial" if name in partial_steps else "complete"
            )
            manifest.steps[name] = replace(step, state=result)
    if last_full_refresh := get_last_full_refresh(state):
        manifest.last_full_refresh = format_timestamp(last_full_refresh)
    describe_saved_scope(manifest, state)
