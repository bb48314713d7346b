"""Loads the groups, projects and grants of an earlier time, for the checks of what has widened."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from copima.analysis.tables import quote_literal
from copima.analysis.views import MirrorViews
from copima.records import INSTANCE
from copima.storage.runs import read_runs
from copima.storage.state import MirrorState, StreamState


class Baseline(NamedTuple):
    # The time of the mirror's content that is compared.
    time: datetime
    # `--since`, if it is before the first crawl. Only creation times then show what changed in between.
    earlier_since: datetime | None


def find_baseline(root: Path, since: datetime | None) -> Baseline | None:
    """Return None if the run log has no finished crawl."""
    runs = [run for run in read_runs(root) if run.finished_at and run.result in ("complete", "incomplete")]
    # `copima areas` alone stores no member, so everything that a later step stores would seem to be new.
    finished_runs = (run for run in runs if (run.coverage or {}).get("members", {}).keys() - {"never_fetched"})
    if not (first_run := next(finished_runs, runs[0] if runs else None)):
        return None
    first_time = datetime.fromisoformat(first_run.finished_at or "")
    time = max(since or first_time, first_time)
    is_earlier = since and since < datetime.fromisoformat(first_run.started_at)
    return Baseline(time, since if is_earlier else None)


def is_fetched_after(state: MirrorState, stream: StreamState, baseline: Baseline) -> bool:
    """Return True if the stream can show a change. A run's time has whole seconds, and a checkpoint's does not."""
    times = filter(None, (state.get_checkpoint(view).attempted_at for view in stream.views))
    start = baseline.earlier_since or baseline.time
    return any(datetime.fromisoformat(time).replace(microsecond=0) > start for time in times)


def list_outdated_areas(state: MirrorState, baseline: Baseline) -> list[str]:
    """Return the areas whose own records no run has fetched since the baseline.

    A discovery with a scope can have covered only some areas, so it counts for those in which a list was fetched.
    """
    projects = state.find_stream(INSTANCE, "projects") or StreamState()
    unscoped_views = tuple(view for view in projects.views if not state.get_context(view).is_scoped)
    if is_fetched_after(state, StreamState(views=unscoped_views), baseline):
        return []
    areas = (area for area in state.areas.values() if area.id != INSTANCE)
    return [a.id for a in areas if not any(is_fetched_after(state, stream, baseline) for stream in a.streams.values())]


def _format_creation_filter(baseline: Baseline) -> str:
    """Return the condition for a record of the baseline that did not exist yet at `--since`."""
    since = baseline.earlier_since
    return f"createdAt > {quote_literal(since.isoformat())}::TIMESTAMPTZ" if since else "false"


def create_earlier_areas(views: MirrorViews, earlier_views: MirrorViews, baseline: Baseline) -> None:
    groups, projects = map(earlier_views.get_table_query, ("groups", "projects"))
    views.db.execute(
        f"CREATE TEMP TABLE earlier_areas AS FROM (FROM ({groups}) UNION ALL BY NAME FROM ({projects}))"
        f" WHERE ({_format_creation_filter(baseline)}) IS NOT true"
    )


def create_earlier_grants(views: MirrorViews, earlier_views: MirrorViews, baseline: Baseline) -> None:
    grants, members = map(earlier_views.get_table_query, ("effective_access", "members"))
    views.db.execute(
        f"CREATE TEMP VIEW earlier_effective_access AS FROM ({grants})"
        f" ANTI JOIN (SELECT id FROM ({members}) WHERE {_format_creation_filter(baseline)}) ON id = member_id"
    )
