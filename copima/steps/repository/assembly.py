"""Creates the objects of step 4."""

from typing import NamedTuple

from copima.core.session import CrawlSession
from copima.gitlab.server_info import ServerInfo
from copima.privacy.purge.refs import select_ref_sealer
from copima.steps.base import Handlers
from copima.steps.repository.commits import CommitUpdater
from copima.steps.repository.git.backup import BackupUpdater
from copima.steps.repository.git.clones import ClonePool
from copima.steps.repository.git.lfs import LfsDownloader
from copima.steps.repository.git.planner import GitPlanner
from copima.steps.repository.git.policy import GitPolicy
from copima.steps.repository.git.reader import CloneReader
from copima.steps.repository.git.transport import BAN_KIND, BAN_NAMESPACE, GitTransport
from copima.steps.repository.rest.commits import RestCommitReader
from copima.steps.repository.rest.reader import RestReader
from copima.steps.repository.rest.tree import RestTreeReader
from copima.steps.repository.step import RepositoryStep
from copima.steps.repository.tree import TreeUpdater
from copima.steps.setup import CrawlSetup
from copima.steps.targets import CrawlTargets
from copima.storage.paths import DOWNLOADS_DIRECTORY
from copima.storage.streams import StreamTracker


class RepositoryParts(NamedTuple):
    step: RepositoryStep
    handlers: Handlers
    transport: GitTransport
    policy: GitPolicy
    pool: ClonePool


def assemble_repository_step(
    session: CrawlSession, setup: CrawlSetup, server: ServerInfo, tracker: StreamTracker, targets: CrawlTargets
) -> RepositoryParts:
    mirror, staging, policy = session.mirror, session.frontier.staging, GitPolicy(setup.options, server)
    policy.ban_sign = staging.get_values(BAN_NAMESPACE, BAN_KIND).get("", "")
    # A clone has real identities, so it must never be inside a pseudonymized mirror.
    scratch_root = mirror.state_directory if setup.pseudonymizer.fingerprint else mirror.root
    pool = ClonePool(scratch_root / DOWNLOADS_DIRECTORY, 2 * policy.max_bytes)
    commit_updater = CommitUpdater(tracker, select_ref_sealer(mirror.root, setup.pseudonymizer))
    tree_updater = TreeUpdater(mirror, staging, tracker)
    rest_reader = RestReader(
        [
            RestCommitReader(mirror.index, staging, commit_updater),
            RestTreeReader(tree_updater, staging, targets, policy.counts_toward_ban),
        ]
    )
    backups = BackupUpdater(mirror, tracker, targets, pool)
    reader = CloneReader(
        mirror, staging, tracker, targets, server, policy, pool, backups, commit_updater, tree_updater, rest_reader
    )
    planner = GitPlanner(mirror, tracker, targets, policy, backups, commit_updater, tree_updater)
    step = RepositoryStep(mirror.state, staging, tracker, targets, tree_updater, rest_reader, planner)
    handlers = step.handlers | LfsDownloader(mirror, targets, policy).handlers
    return RepositoryParts(step, handlers, GitTransport(targets, policy, pool, backups, reader), policy, pool)
