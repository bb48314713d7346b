"""The state of a mirror at the end of a run."""

from dataclasses import dataclass, replace
from pathlib import Path

from copima.gitlab.resources import RESOURCES
from copima.steps.crawl import Crawl
from copima.storage.gaps import GapLine, list_gap_lines
from copima.storage.reader import MirrorReader
from copima.storage.runs import ChangeCounts


@dataclass(frozen=True)
class CrawlResult:
    output: Path
    is_finished: bool
    has_failures: bool
    record_counts: dict[str, int]
    gaps: list[GapLine]
    # The steps that have never run for some of the mirror's areas.
    partial_steps: list[str]
    last_full_refresh: str | None
    is_incremental: bool = False
    is_first_crawl: bool = False
    # When the crawl began, if an earlier run began it.
    resumed_from: str | None = None
    # This run's change counts, by resource. None for a merge.
    changes: dict[str, ChangeCounts] | None = None
    # The lines that the steps add to the summary.
    notices: tuple[str, ...] = ()

    @classmethod
    def from_mirror(cls, mirror: MirrorReader, output: Path, *, is_finished: bool, has_failures: bool) -> CrawlResult:
        """Return the result for `mirror`. `output` is its directory as the user has specified it."""
        counts, manifest = mirror.state.count_records(), mirror.manifest
        return cls(
            output,
            is_finished,
            has_failures,
            {name: counts[name] for name in RESOURCES if name in counts},
            list_gap_lines(mirror.state),
            [name for name, step in manifest.steps.items() if step.state == "partial"],
            manifest.last_full_refresh,
        )

    @classmethod
    def from_crawl(cls, crawl: Crawl) -> CrawlResult:
        session, recorder, output = crawl.session, crawl.recorder, crawl.setup.options.output
        return replace(
            cls.from_mirror(
                session.mirror, output, is_finished=session.is_finished, has_failures=recorder.has_failures
            ),
            is_incremental=recorder.is_incremental,
            is_first_crawl="resources" in recorder.steps and session.state.info.number == 1,
            resumed_from=session.state.started_at if session.is_resumed else None,
            changes=dict(session.mirror.run.changes),
            notices=tuple(session.workflow.list_notices()),
        )
