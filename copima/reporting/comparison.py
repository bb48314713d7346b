"""Compares a mirror with the server's counts, and separates the differences that have a known cause."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from copima.gitlab.resources import get_area_resource
from copima.planning.access import AccessContext
from copima.records import INSTANCE
from copima.steps.survey import ServerCounts
from copima.storage.reader import MirrorReader
from copima.storage.state import MirrorState, StreamState
from copima.streams import StreamKey


@dataclass
class Comparison:
    server_counts: Counter[str] = field(default_factory=Counter)
    # By resource: the number of records that each cause accounts for.
    explained: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    # By resource: a sentence for each area that differs without a known cause.
    faults: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def compare_counts(mirror: MirrorReader, survey: ServerCounts, is_memberships: bool) -> Comparison:
    result, state = Comparison(), mirror.state
    dropped_ids = set(state.header.scope.dropped_areas)
    for area_id in survey.areas:
        result.server_counts[resource := get_area_resource(area_id)] += 1
        if area_id in dropped_ids:
            result.explained[resource]["dropped by a hook or purged"] += 1
        elif area_id not in state.areas:
            result.faults[resource].append(f"{survey.output_paths[area_id]} is not in the mirror")
    for area in (area for area in state.areas.values() if area.id != INSTANCE and area.id not in survey.areas):
        resource = get_area_resource(area.id)
        if is_memberships:
            result.explained[resource]["kept from an earlier membership"] += 1
        elif area.id in survey.expected_area_ids and _is_only_account(
            state, state.get_stream(INSTANCE, resource), survey.access
        ):
            result.faults[resource].append(f"{area.path} is no longer visible")
        else:
            result.explained[resource]["not visible to this account, or outside this scope"] += 1
    counted_resources = {key.resource for key in survey.counts}
    for area, resource, stream in state.iterate_streams():
        if (key := StreamKey(area.id, resource)) in survey.counts:
            _compare_stream(state, key, survey, result)
        elif area.id in survey.areas and resource in counted_resources:
            result.explained[resource]["kept from a list that cannot be read now"] += stream.file.record_count
    return result


def _is_only_account(state: MirrorState, stream: StreamState, access: AccessContext) -> bool:
    """Return True if only the account of `access` fetched `stream`. An unknown one, as after state loss, matches."""
    contexts = map(state.get_context, stream.views)
    return all(not context.account or context.has_same_account(access) for context in contexts)


def _compare_stream(state: MirrorState, key: StreamKey, survey: ServerCounts, result: Comparison) -> None:
    stream, server_count, (context, options) = state.get_stream(*key), survey.counts[key], survey.contexts[key]
    own_view = state.find_view(stream, context)
    view = own_view or stream.views[-1]
    row_count, hidden_count = stream.file.record_count + view.dropped_count, view.hidden_count
    result.server_counts[key.resource] += server_count
    causes, difference = result.explained[key.resource], abs(row_count - server_count)
    causes["dropped by a hook or purged"] += view.dropped_count
    has_other_views = any(view is not own_view and state.get_context(view).account for view in stream.views)
    own_count = own_view.returned_count if own_view else 0
    if server_count in (row_count, row_count + hidden_count):
        causes["counted by GitLab but hidden from this account"] += difference
    elif key.area_id == INSTANCE and row_count > server_count:
        causes["referred to but not listed"] += difference
    elif has_other_views and own_count < row_count and own_count <= server_count <= row_count + hidden_count:
        is_same_account = all(state.get_context(v).role == context.role for v in stream.views) and _is_only_account(
            state, stream, context
        )
        causes["stored with other options" if is_same_account else "stored by another account"] += difference
    elif options.since is not None and row_count > server_count:
        causes["older than --since, or deleted"] += difference
    else:
        path = state.areas[key.area_id].path or "the instance"
        result.faults[key.resource].append(f"{path} has {server_count:,} on the server and {row_count:,} here")
