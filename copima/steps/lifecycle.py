"""Records the start and the end of a crawl in the mirror: its saved scope, manifest, gap file and run log."""

import logging

from msgspec.structs import replace

from copima import __version__
from copima.config.options import STEPS
from copima.core.session import CrawlSession
from copima.exceptions import UsageError
from copima.gitlab.resources import RESOURCES
from copima.gitlab.resources.plugin_types import Extensions
from copima.gitlab.server_info import ServerInfo
from copima.planning.extensions import save_extensions
from copima.planning.saved import add_saved_plans
from copima.steps.setup import CrawlSetup
from copima.storage.gaps import write_gap_file
from copima.storage.manifest import StepState, StepStatus
from copima.storage.rollups import update_rollups
from copima.storage.streams import StreamTracker
from copima.storage.summary import describe_saved_scope, get_last_full_refresh, list_failed_steps, update_manifest
from copima.utils.text import get_current_timestamp

logger = logging.getLogger(__name__)
START_PHASE = "start"


class CrawlRecorder:
    def __init__(self, session: CrawlSession, setup: CrawlSetup, server: ServerInfo) -> None:
        self._session, self._mirror, self._setup, self._server = session, session.mirror, setup, server
        discovers = not session.state.info.reuses_discovery
        self.steps = [step for step in STEPS if step in setup.plan.steps or (step == "areas" and discovers)]
        # The run has passed validation, and may have changed the mirror.
        self.has_started = False
        self.has_failures = False
        # A stream was listed from its watermark, or was skipped because it cannot have changed.
        self.is_incremental = False
        if setup.command == "sync" or setup.options.retry_failed:
            self._require_previous_processors()

    def _list_missing_processors(self) -> list[str]:
        previous = self._mirror.state.header.scope.record_processors
        return [previou for previou in previous if previou not in self._setup.plan.record_processors]

    def _require_previous_processors(self) -> None:
        """A pipeline or hook may drop confidential records, so a run with the saved options must not omit it."""
        if missing := self._list_missing_processors():
            raise UsageError(
                f"The previous run used {' and '.join(missing)}, and this one does not, so it would store unfiltered "
                "records. Enable that again, or run `copima crawl` once to store the records without it."
            )

    def save_provisional_scope(self) -> None:
        """Save the scope before discovery, so that `sync` does not treat a killed first crawl as unscoped."""
        scope = self._mirror.state.header.scope
        if scope.is_provisional or not (scope.plans or scope.is_unknown):
            scope.plans = []
            add_saved_plans(scope, self._setup.plan.parts, self._setup.pseudonymizer)
            save_extensions(scope.extensions, self._setup.plan)
            scope.is_provisional = True
            self._mirror.save_state()

    def record_refusal(self) -> None:
        self._session.frontier.reset()
        if (scope := self._mirror.state.header.scope).is_provisional:
            scope.plans, scope.extensions, scope.is_provisional = [], Extensions(), False
            self._mirror.save_state()

    def record_start(self) -> None:
        """Record the start in the state, the run log and the manifest. Each run that resumes the crawl calls this."""
        mirror, manifest, header = self._mirror, self._mirror.manifest, self._mirror.state.header
        crawl = self._session.state
        access, username = self._setup.identify_account(self._server)
        header.crawl_count, header.scope.is_provisional = max(header.crawl_count, crawl.info.number), False
        self._save_record_processors()
        save_extensions(header.scope.extensions, self._setup.plan)
        mirror.save_state()
        mirror.log_run_start()
        manifest.copima, manifest.gitlab_version, manifest.account = __version__, self._server.version, username
        manifest.accounts = sorted({*manifest.accounts, access.account + "/admin" * access.is_admin})
        describe_saved_scope(manifest, mirror.state)
        for name in self.steps:
            finished_at = previous.finished_at if (previous := manifest.steps.get(name)) else None
            manifest.steps[name] = StepStatus("running", crawl.info.number, crawl.started_at, finished_at)
        manifest.steps = {name: manifest.steps[name] for name in STEPS if name in manifest.steps}
        mirror.save_manifest()
        self.has_started, mirror.run.result = True, "interrupted"

    def _save_record_processors(self) -> None:
        header, processors = self._mirror.state.header, self._setup.plan.record_processors
        for missing in self._list_missing_processors():
            logger.warning("The previous run used %s and this one does not, so records are stored without it", missing)
        header.scope.record_processors = processors
        header.has_record_hooks |= bool(processors)

    def update_rollups(self) -> None:
        """Update the rollups. A crawl of step 3 without --group-rollups deletes them instead."""
        setup, explicit_options = self._setup, self._setup.explicit_options
        has_rollups = self._mirror.state.header.has_rollups
        if "resources" in setup.plan.steps and (explicit_options is None or "group_rollups" in explicit_options):
            has_rollups = setup.options.group_rollups
        update_rollups(self._mirror, has_rollups)

    def record_finish(self, tracker: StreamTracker) -> None:
        mirror, plan, is_retry = self._mirror, self._setup.plan, self._setup.options.retry_failed
        if plan.covers_saved_scope:
            tracker.resolve_instance_gaps(plan.resources, only_failures=is_retry)
        mirror.state.header.is_rebuilt &= not plan.covers_saved_scope
        add_saved_plans(mirror.state.header.scope, plan.parts, self._setup.pseudonymizer)
        mirror.save_state()
        self._end_steps("complete", finished_at=get_current_timestamp())
        update_manifest(mirror.manifest, mirror.state)
        mirror.save_manifest()
        failed_steps = {
            RESOURCES[gap.resource].step for gap in mirror.index.list_crawl_gaps() if gap.reason == "failed"
        }
        # A retry also reports the earlier failures in its steps that its options have omitted.
        self.has_failures = bool(failed_steps or (is_retry and list_failed_steps(mirror.state) & set(plan.steps)))
        info = tracker.crawl
        has_older_refresh = (get_last_full_refresh(mirror.state) or info.watermark) < info.watermark
        self.is_incremental = info.max_refresh_age is not None and (
            has_older_refresh or bool(mirror.index.list_incremental_resources())
        )
        mirror.run.result = "incomplete" if self.has_failures else "complete"

    def record_interruption(self) -> None:
        self._end_steps("interrupted")
        self._mirror.save_manifest()

    def _end_steps(self, state: StepState, **changes: str) -> None:
        write_gap_file(self._mirror.root, self._mirror.state)
        steps = self._mirror.manifest.steps
        steps |= {name: replace(steps[name], state=state, **changes) for name in self.steps}
