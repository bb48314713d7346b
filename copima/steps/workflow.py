"""Assembles the steps into the phases and transports of a crawl."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from copima.core.phases import Phase, Workflow
from copima.core.session import CrawlSession
from copima.core.tasks import Task
from copima.core.transports import LocalTransport, RequestTransport, Transport
from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.batch_size import AdaptiveBatchSize, BatchSizeState
from copima.gitlab.graphql.builder import QueryBuilder
from copima.gitlab.graphql.bundling import bundle_tasks
from copima.gitlab.graphql.handlers import ListServices
from copima.gitlab.graphql.pagination import Paginator
from copima.gitlab.graphql.transport import GraphQLTransport
from copima.gitlab.resources import PER_PARENT_RESOURCES
from copima.gitlab.server_info import ServerInfo
from copima.planning.saved import SavedScope
from copima.privacy.purge.apply import erase_dropped_records
from copima.steps import omissions
from copima.steps.access import create_access_handlers
from copima.steps.access_review.step import ACCESS_REVIEW_RESOURCES, AccessReviewStep
from copima.steps.areas.reuse import LatestDiscovery, save_discovery
from copima.steps.areas.step import AreasStep
from copima.steps.backup_report import OmissionReporter
from copima.steps.base import Handlers
from copima.steps.lifecycle import START_PHASE, CrawlRecorder
from copima.steps.listing import StreamOpener, create_retry_filter
from copima.steps.parents import ParentStreams
from copima.steps.repository.assembly import assemble_repository_step
from copima.steps.repository.refs import REQUIRED_REFS
from copima.steps.resources.access_checks import AccessChecker
from copima.steps.resources.audit_events import AuditEventProbes
from copima.steps.resources.changes import create_change_handlers, create_restore_checks
from copima.steps.resources.group_probes import GroupProbes
from copima.steps.resources.step import LIST_RESOURCES, ChangeProbes, ResourcesStep
from copima.steps.setup import CrawlSetup
from copima.steps.targets import CrawlTargets
from copima.steps.users.identities import add_identity_tracking
from copima.steps.users.step import UsersStep
from copima.storage.streams import StreamTracker

# The phases in which each step's last tasks are created.
LIST_PHASE, PER_PARENT_PHASE, UNLISTED_USERS_PHASE = "list", "per record", "unlisted users"


class WorkflowBuilder:
    """Creates the parts that every workflow needs: discovery, the GraphQL services and the transports."""

    def __init__(self, session: CrawlSession, setup: CrawlSetup, server: ServerInfo, saved_scope: SavedScope) -> None:
        self.session, self.setup, self.server = session, setup, server
        mirror, crawl = session.mirror, session.state.info
        self.tracker = tracker = StreamTracker(mirror, crawl)
        self.targets = targets = CrawlTargets(setup.plan, crawl.access, server.release)
        targets.set_areas(mirror.index.list_discovered_areas(crawl.number))
        account_created_at = server.user.created_at if server.user else None
        staging = session.frontier.staging
        self.areas = AreasStep(mirror, staging, tracker, targets, saved_scope, setup.pseudonymizer, account_created_at)
        access_checker, capabilities = (
            AccessChecker(mirror.index, tracker, targets),
            ServerCapabilities(server.complexity_limit),
        )
        self.services = ListServices(
            QueryBuilder(capabilities, server.is_fine_grained),
            Paginator(capabilities, crawl.watermark),
            AdaptiveBatchSize(mirror.index.load_value(BatchSizeState)),
            access_checker.schedule_access_check,
        )
        self._handlers = Handlers(batch_processors=[partial(omissions.adjust_gaps, server)]) | self.areas.handlers
        self._handlers |= access_checker.handlers | create_access_handlers(self.services.builder)

    def list_discovery_phases(self, start: Callable[[], None]) -> list[Phase]:
        """Return the discovery phases. `start` is called after validation, before the first change to the mirror."""
        areas, index = self.areas, self.session.mirror.index
        if self.session.state.info.reuses_discovery:
            return [Phase(START_PHASE, "areas", start)]

        def assign_directories() -> Iterator[Task]:
            index.save_value(LatestDiscovery())
            return areas.assign_directories()

        def finish_discovery() -> None:
            save_discovery(index, self.session.state.definition)
            areas.finish_discovery()

        return [
            Phase("find", "areas", areas.list_areas),
            Phase("trace", "areas", areas.trace_moved_areas),
            Phase("descend", "areas", areas.list_descendants),
            Phase("recheck", "areas", areas.recheck_missing_areas),
            Phase("validate", "areas", areas.validate_run),
            Phase(START_PHASE, "areas", start),
            Phase("assign directories", "areas", assign_directories),
            Phase("close areas", "areas", finish_discovery),
        ]

    def build_workflow(
        self, phases: Iterable[Phase], step_handlers: Iterable[Handlers] = (), step_transports: Iterable[Transport] = ()
    ) -> Workflow:
        handlers, options = self._handlers, self.setup.options
        for step_handler in step_handlers:
            handlers |= step_handler
        graphql = GraphQLTransport(self.services, handlers.graphql, options.concurrency, options.timeout)
        transports: list[Transport] = [
            LocalTransport(handlers.local),
            *step_transports,
            graphql,
            RequestTransport(handlers.request),
        ]
        phases = [phase._replace(begin=partial(self._begin_and_save, phase)) for phase in phases]
        return Workflow(phases, transports, handlers.batch_processors)

    def _begin_and_save(self, phase: Phase) -> Iterator[Task]:
        """Yield the tasks of `phase`, and save their streams before the frontier commits the tasks."""
        yield from phase.begin() or ()
        self.tracker.save()


def create_crawl_workflow(builder: WorkflowBuilder, recorder: CrawlRecorder) -> Workflow:
    setup, server, tracker, targets = builder.setup, builder.server, builder.tracker, builder.targets
    mirror, staging, is_retry = builder.session.mirror, builder.session.frontier.staging, setup.options.retry_failed
    users = UsersStep(
        mirror.index, staging, tracker, targets, server, setup.pseudonymizer, "users" in mirror.manifest.steps
    )
    probes: list[ChangeProbes] = [
        GroupProbes(builder.services, mirror.index, staging, tracker, targets),
        AuditEventProbes(staging, tracker, targets, server),
    ]
    resources = ResourcesStep(tracker, targets, server, mirror.index, probes)
    parents = ParentStreams(mirror, staging, tracker, targets, is_retry)
    repository = assemble_repository_step(builder.session, setup, server, tracker, targets)
    omission_report = OmissionReporter(mirror, staging, targets)
    opener, lists = (
        StreamOpener(tracker, targets, server, resources, repository.step, parents),
        {*LIST_RESOURCES, *REQUIRED_REFS, *ACCESS_REVIEW_RESOURCES},
    )
    review = AccessReviewStep(builder.session, tracker, targets, server, builder.services.builder)

    def open_lists() -> Iterator[Task]:
        is_due = create_retry_filter(mirror.state) if is_retry else lambda target: True
        tasks = bundle_tasks(review.add_first_tasks(opener.open_lists(is_due), is_due))
        return chain(users.list_users(), tasks, create_restore_checks(mirror.state, mirror.index))

    def open_stale_lists() -> Iterator[Task]:
        return chain(opener.open_stale_lists(is_retry), review.open_stale_lists(is_retry))

    def finish_crawl() -> None:
        mirror.index.save_value(builder.services.batch_size.state)
        recorder.record_finish(tracker)
        omission_report.write_report()

    phases = [
        *builder.list_discovery_phases(recorder.record_start),
        Phase("private fields", "users", users.fetch_private_fields),
        Phase("probe", "resources", resources.probe_for_changes),
        Phase(LIST_PHASE, "resources", open_lists),
        *review.list_phases(),
        Phase("check access", "resources", partial(opener.check_access, lists)),
        Phase("close lists", "resources", partial(tracker.close_streams, lists)),
        Phase("relist", "resources", open_stale_lists, loops_to="check access"),
        Phase(PER_PARENT_PHASE, "resources", opener.open_per_parent_streams),
        Phase("check access per record", "resources", partial(opener.check_access, PER_PARENT_RESOURCES)),
        Phase("close per record", "resources", partial(tracker.close_streams, PER_PARENT_RESOURCES)),
        Phase("referenced users", "users", users.fetch_referenced_users),
        Phase(UNLISTED_USERS_PHASE, "users", users.fetch_unlisted_users),
        Phase("check access to users", "users", partial(opener.check_access, ["users"])),
        Phase("close users", "users", partial(tracker.close_streams, ["users"])),
        Phase("relist users", "users", users.relist_users, loops_to="referenced users"),
        Phase("find omissions", "resources", omission_report.find_unstored_data),
        Phase("erase dropped", "resources", partial(erase_dropped_records, mirror)),
        Phase("roll up", "resources", recorder.update_rollups),
        Phase("finish", "resources", finish_crawl),
    ]
    changes = create_change_handlers(builder.services, mirror.index)
    handlers = [users.handlers, resources.handlers, changes, repository.handlers, parents.handlers, review.handlers]
    workflow = replace(
        builder.build_workflow(phases, [*handlers, omission_report.handlers], [repository.transport]),
        notice_sources=[repository.policy.list_notices, omission_report.list_notices],
        close_callbacks=[repository.pool.close],
    )
    return add_identity_tracking(workflow, mirror, setup.pseudonymizer)
