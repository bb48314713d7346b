"""Scheduling and monitoring of a crawl's shards on scrapyd nodes. All state is read from the nodes."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any
from uuid import uuid4

from copima.cluster.nodes import Node, NodeUnreachableError
from copima.cluster.shards import get_shard_directory_name
from copima.config.catalog import OPTIONS, format_value
from copima.config.load import Config
from copima.exceptions import UsageError
from copima.planning.selection import select_resources
from copima.storage.paths import MANIFEST_FILE

SPIDER_NAME = "areas"  # each of the four spiders runs the steps in its `steps` argument
DEFAULT_OUTPUT_DIRECTORY = Path("shards")
MAX_NODES, MAX_RESTARTS = 64, 3
# A running job rewrites its report every second. An older report means that the job has terminated.
HEARTBEAT_TIMEOUT_SECONDS = 6
# How long to wait for an unreachable node once no other job is active.
RECONNECT_TIMEOUT_SECONDS = 60
CONNECTION_FILE_OPTIONS = {"token_file", "ca_file", "client_cert", "client_key"}
# These options are machine-specific, so they are sent to the nodes only if they are on the command line.
MACHINE_SPECIFIC_OPTIONS = {*CONNECTION_FILE_OPTIONS, "oauth_client_id", "pseudonym_key_file", "state_dir"}
UNFORWARDED_OPTIONS = {"account", "shard", "progress"}
# These arguments do not affect the crawled data, so they are not part of a job id.
NON_IDENTIFYING_ARGUMENTS = {
    *CONNECTION_FILE_OPTIONS,
    *("mode", "retry_failed", "resume", "confirm_removals", "exact_after_days", "rate_limit", "concurrency"),
    *("timeout", "outage_minutes", "log_level", "log_format", "insecure", "oauth_client_id"),
}
ACTIVE_STATES = ("queued", "running")


def build_spider_arguments(config: Config) -> dict[str, str]:
    """Return the options that are set, except secrets: scrapyd shows a job's arguments to all its clients."""
    options = config.options
    if not options.host:
        raise UsageError("No GitLab host is set. Pass --host URL, or set GITLAB_HOST.")
    select_resources(options)  # validates the resource names before any node does
    names = [
        name
        for name, source in config.sources.items()
        if not OPTIONS[name].secret
        and OPTIONS[name].section != "portal"
        and name not in UNFORWARDED_OPTIONS
        and (name not in MACHINE_SPECIFIC_OPTIONS or source == "command line")
    ]
    values = {name: getattr(options, name) for name in (*names, "steps")}
    values["output"] = options.output if "output" in config.sources else DEFAULT_OUTPUT_DIRECTORY
    if (values["output"] / MANIFEST_FILE).exists():
        raise UsageError(
            f"--output: {values['output']} is a mirror, so it cannot contain shards. Pass another directory."
        )
    # A relative path would be resolved against each daemon's working directory.
    texts = {
        name: format_value(value.absolute() if isinstance(value, Path) else value) for name, value in values.items()
    }
    return {name.rstrip("_"): text for name, text in sorted(texts.items()) if text}


@dataclass
class ShardJob:
    name: str
    node: Node
    id: str
    arguments: dict[str, str]
    # new, queued, running, killed or unreachable; or a final state: complete, incomplete, interrupted or failed
    state: str = "new"
    report: dict[str, Any] = field(default_factory=dict)
    error_message: str = ""
    # This invocation of the command has scheduled the job or seen it active.
    is_monitored: bool = False
    # scrapyd lists the job as pending or running.
    is_listed: bool = False
    attempt_id: str | None = None
    restart_count: int = 0

    def update_state(self) -> None:
        try:
            scrapyd_state = self.node.list_jobs().get(self.id)
            report = self.node.fetch_report(self.id)
        except NodeUnreachableError as error:
            if self.state != "complete":  # the node of a complete shard may be shut down
                self.state, self.error_message = "unreachable", str(error)
            return
        fields = report.fields if report else {}
        is_current_attempt = self.attempt_id in (None, fields.get("attempt"))
        # A job keeps running when its daemon is killed, and the next daemon does not list it.
        is_alive = report is not None and "exitCode" not in fields and report.age_seconds < HEARTBEAT_TIMEOUT_SECONDS
        self.report, self.error_message = fields if is_current_attempt else {}, ""
        self.is_listed = scrapyd_state in ("pending", "running")
        if self.is_listed or is_alive:
            self.state, self.is_monitored = "queued" if scrapyd_state == "pending" else "running", True
            self.report = {} if "exitCode" in self.report else self.report
        elif "exitCode" in self.report:
            self.state, self.error_message = str(fields["state"]), str(fields.get("error") or "")
        elif self.report or (self.attempt_id and not scrapyd_state):
            self.state = "killed"
        elif scrapyd_state:
            self.state = "failed"
            self.error_message = "The job wrote no report. See scrapyd's log, and check that logs_dir is set."
        else:
            self.state = "new"

    def schedule_attempt(self, is_new_crawl: bool = False) -> None:
        arguments = self.arguments | {"_attempt": uuid4().hex}
        if not is_new_crawl and (self.state == "incomplete" or self.report.get("retryFailed")):
            arguments["retry_failed"] = "true"
        if not is_new_crawl and self.report.get("mode") == "sync":  # a crawl can resume only in its original mode
            arguments["mode"] = "sync"
        try:
            self.node.schedule_job(SPIDER_NAME, self.id, arguments)
        except NodeUnreachableError as error:
            self.state, self.error_message = "unreachable", str(error)
            return
        self.arguments.pop("resume", None)  # resume=false must not discard progress again after each kill
        self.state, self.attempt_id, self.is_monitored = "queued", arguments["_attempt"], True
        self.report, self.error_message = {}, ""

    @property
    def log_url(self) -> str:
        return self.node.get_log_url(SPIDER_NAME, self.id)


def _create_jobs(nodes: Sequence[Node], accounts: Sequence[str], arguments: dict[str, str]) -> Iterator[ShardJob]:
    identity = sorted((name, value) for name, value in arguments.items() if name not in NON_IDENTIFYING_ARGUMENTS)
    crawl_id = blake2b(repr(identity).encode(), digest_size=6).hexdigest()
    for shard_number, node in enumerate(nodes, 1):
        name, directory = f"{shard_number}/{len(nodes)}", get_shard_directory_name(shard_number, len(nodes))
        shard_arguments: dict[str, str] = {
            key: f"{arguments[key].rstrip('/')}/{directory}" for key in ("output", "state_dir") if key in arguments
        }
        if accounts:
            shard_arguments["account"] = accounts[(shard_number - 1) % len(accounts)]
        yield ShardJob(name, node, f"{crawl_id}-{directory}", arguments | shard_arguments | {"shard": name})


class Cluster:
    def __init__(self, nodes: Sequence[Node], accounts: Sequence[str], arguments: dict[str, str]) -> None:
        if len(nodes) > MAX_NODES:
            raise UsageError(f"--node: {len(nodes)} nodes exceed the limit of {MAX_NODES}.")
        if len(accounts) not in (0, 1, len(nodes)):
            raise UsageError(f"Pass --account once for all nodes, or {len(nodes)} times, in the order of the nodes.")
        self.jobs = list(_create_jobs(nodes, accounts, arguments))
        self._executor = ThreadPoolExecutor(len(nodes))

    def _run_in_parallel(self, function: Callable[[ShardJob], None], jobs: Sequence[ShardJob]) -> None:
        list(self._executor.map(function, jobs))

    def get_jobs(self, *states: str) -> list[ShardJob]:
        return [job for job in self.jobs if job.state in states]

    def update_states(self) -> None:
        self._run_in_parallel(ShardJob.update_state, self.jobs)

    def schedule_jobs(self, is_new_crawl: bool) -> None:
        """Schedule every shard if `is_new_crawl`, and otherwise only the unfinished shards."""
        self.update_states()
        unreachable_jobs = self.get_jobs("unreachable")
        if unreachable_jobs and (is_new_crawl or len(unreachable_jobs) == len(self.jobs)):
            raise UsageError(f"{unreachable_jobs[0].error_message}. Check the URL, and that scrapyd is running there.")
        if is_new_crawl and (active_jobs := self.get_jobs(*ACTIVE_STATES)):
            raise UsageError(
                f"Shard {active_jobs[0].name} is still running. "
                "Omit --again and --sync to monitor it, or pass --cancel to stop it."
            )
        self._run_in_parallel(self._validate_node_order, self.get_jobs("new"))
        jobs = self.jobs if is_new_crawl else self._get_unscheduled_jobs()
        self._run_in_parallel(lambda job: job.schedule_attempt(is_new_crawl), jobs)

    def _get_unscheduled_jobs(self) -> list[ShardJob]:
        return [job for job in self.jobs if not job.is_monitored and job.state not in ("complete", "unreachable")]

    def _validate_node_order(self, job: ShardJob) -> None:
        """Raise if another node has the shard of `job` but not its own. A spare node may replace a failed one."""
        for other_job in self.get_jobs("new"):
            if other_job.node.url != job.node.url and other_job.node.fetch_report(job.id):
                raise UsageError(
                    f"Shard {job.name} was started on {other_job.node.url}. Pass the nodes in the same order."
                )

    def poll_jobs(self, interval_seconds: float = 1) -> Iterator[None]:
        """Yield after each update until no shard can make progress. A killed job is scheduled again."""
        last_active_at = time.monotonic()
        while True:
            yield
            may_reconnect = any(job.is_monitored for job in self.get_jobs("unreachable"))
            if self.get_jobs(*ACTIVE_STATES):
                last_active_at = time.monotonic()
            elif not may_reconnect or time.monotonic() - last_active_at > RECONNECT_TIMEOUT_SECONDS:
                return
            time.sleep(interval_seconds)
            self.update_states()
            killed_jobs = [
                job for job in self.get_jobs("killed") if job.is_monitored and job.restart_count < MAX_RESTARTS
            ]
            for job in killed_jobs:
                job.restart_count += 1
            self._run_in_parallel(ShardJob.schedule_attempt, [*killed_jobs, *self._get_unscheduled_jobs()])

    def cancel_jobs(self) -> None:
        self.update_states()
        self._run_in_parallel(lambda job: job.node.cancel_job(job.id), self.get_jobs(*ACTIVE_STATES))
