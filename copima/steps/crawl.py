"""Opens the mirror and the job state for a run, and closes them."""

from contextlib import ExitStack
from functools import partial

from copima.core.session import CrawlSession, JobDefinition
from copima.exceptions import UsageError
from copima.gitlab.server_info import ServerInfo
from copima.planning.saved import encode_part
from copima.steps.areas.reuse import adopt_discovery
from copima.steps.lifecycle import START_PHASE, CrawlRecorder
from copima.steps.setup import CrawlSetup
from copima.steps.workflow import WorkflowBuilder, create_crawl_workflow
from copima.storage.mirror import Mirror
from copima.storage.views import WATERMARK_MARGIN_SECONDS, CrawlInfo
from copima.utils.durations import SECONDS_PER_DAY


def open_session(setup: CrawlSetup, server: ServerInfo, name: str) -> CrawlSession:
    """Open the session of the job `name`. Jobs with different names resume independently."""
    options, pseudonymizer = setup.options, setup.pseudonymizer
    mirror = Mirror(options.output, str(options.host), setup.command, options.state_dir, pseudonymizer)
    session = CrawlSession(mirror, setup.job_directory, name)
    with ExitStack() as stack:
        stack.callback(session.close)
        if mirror.state.header.pseudonym_fingerprint != pseudonymizer.fingerprint:
            raise UsageError(f"Another process has just created the mirror {options.output}. Run the command again.")
        plans = [encode_part(part, pseudonymizer) for part in setup.plan.parts]
        access = setup.identify_account(server)[0]
        definition = JobDefinition(setup.command, access, plans, options.retry_failed, setup.plan.record_processors)
        session.start(definition, partial(_create_crawl_info, setup, server, mirror, definition), options.resume)
        stack.pop_all()
    return session


def _create_crawl_info(
    setup: CrawlSetup, server: ServerInfo, mirror: Mirror, definition: JobDefinition, number: int
) -> CrawlInfo:
    is_incremental = setup.command == "sync" and not setup.options.retry_failed
    return CrawlInfo(
        number,
        definition.access,
        watermark=server.server_time - WATERMARK_MARGIN_SECONDS,
        clock_offset=server.clock_offset,
        max_refresh_age=setup.options.exact_after_days * SECONDS_PER_DAY if is_incremental else None,
        reuses_discovery=adopt_discovery(mirror.index, definition, number),
    )


class Crawl:
    """A crawl or a sync in this process."""

    def __init__(self, setup: CrawlSetup, server: ServerInfo, name: str) -> None:
        self.setup, self.server = setup, server
        self.session = session = open_session(setup, server, name)
        with ExitStack() as stack:
            stack.callback(session.close)
            self.recorder = CrawlRecorder(session, setup, server)
            builder = WorkflowBuilder(session, setup, server, session.mirror.state.header.scope)
            self.targets = builder.targets
            session.set_workflow(create_crawl_workflow(builder, self.recorder))
            if session.has_reached_phase(START_PHASE):
                self.recorder.record_start()
            else:
                self.recorder.save_provisional_scope()
            stack.pop_all()

    def close(self, error: BaseException | None) -> None:
        """Close the crawl. `error` is the exception that stopped the run, if any."""
        try:
            self.session.workflow.close()
            self.session.mirror.roll_back()
            if self.recorder.has_started and not self.session.is_finished:
                self.recorder.record_interruption()
            elif not self.recorder.has_started and isinstance(error, UsageError):
                self.recorder.record_refusal()
        finally:
            self.session.close()
