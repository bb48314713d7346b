"""The `copima cluster` command, which runs one crawl on several scrapyd nodes."""

import re
import shlex
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.cli.commands.crawl import SECTIONS
from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import print_message
from copima.exceptions import COMPLETE, INCOMPLETE, INTERRUPTED, USAGE, UsageError

if TYPE_CHECKING:
    from copima.cluster.cluster import Cluster


def _create_flag(name: str, help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help_text, metavar=metavar, rich_help_panel="Cluster", show_default=False)


@add_option_flags(*SECTIONS, without=("shard", "account", "log_format"))
def cluster(
    flags: dict[str, Any],
    nodes: Annotated[
        list[str], _create_flag("--node", "A scrapyd daemon. Each gets one shard; keep their order.", "URL")
    ],
    accounts: Annotated[
        list[str] | None,
        _create_flag("--account", "An account stored on the nodes: one for all, or one for each.", "NAME"),
    ] = None,
    again: Annotated[bool, _create_flag("--again", "Start a full refresh of every shard, finished or not.")] = False,
    sync: Annotated[bool, _create_flag("--sync", "Start a sync of every shard.")] = False,
    no_wait: Annotated[bool, _create_flag("--no-wait", "Schedule the shards, and exit.")] = False,
    cancel: Annotated[bool, _create_flag("--cancel", "Stop the shards. The next run resumes them.")] = False,
    scrapyd_project: Annotated[
        str, _create_flag("--scrapyd-project", "The project's name on the nodes (default: copima).", "NAME")
    ] = "copima",
) -> None:
    """Crawl on several scrapyd nodes, one shard each. A repeated run schedules only the unfinished shards."""
    from copima.cluster.cluster import Cluster, build_spider_arguments
    from copima.cluster.nodes import Node, create_node_connection

    if cancel and (again or sync):
        raise UsageError("--cancel stops the shards, and --again and --sync start them. Pass only one.")
    if not re.fullmatch(r"\w[\w.-]*", scrapyd_project, re.ASCII):
        raise UsageError("--scrapyd-project must be a name such as copima.")
    config = load_config(flags)
    arguments = build_spider_arguments(config) | ({"mode": "sync"} if sync else {})
    node_urls = [url for value in nodes for url in value.split(",") if url.strip()] or [""]
    connection = create_node_connection(config)
    crawl = Cluster([Node(url, scrapyd_project, connection) for url in node_urls], accounts or (), arguments)
    print_message(
        f"copima: {config.options.host}, configured by {', '.join(map(str, config.files)) or 'no file'}", err=True
    )
    if cancel:
        raise typer.Exit(_cancel_jobs(crawl))
    crawl.schedule_jobs(again or sync or config.options.retry_failed or not config.options.resume)
    try:
        if not no_wait:
            _monitor_jobs(crawl, config.options.progress)
    except KeyboardInterrupt:
        print_message(
            "The shards keep running. Run the same command to monitor them again, or add --cancel to stop them.",
            err=True,
        )
        raise typer.Exit(INTERRUPTED) from None
    raise typer.Exit(_print_summary(crawl, arguments["output"]))


def _monitor_jobs(crawl: Cluster, show_progress: bool) -> None:
    from rich.console import Group

    from copima.cluster import formatting
    from copima.extensions.display import LiveDisplay, LogInterval, has_terminal, render_note, render_progress_bars

    display, log_interval = LiveDisplay() if show_progress and has_terminal() else None, LogInterval()
    try:
        for _ in crawl.poll_jobs():
            if display:
                display.update_view(
                    Group(
                        render_progress_bars(formatting.build_progress_rows(crawl.jobs)),
                        render_note(formatting.format_totals(crawl.jobs)),
                    )
                )
            elif show_progress and log_interval.is_due([job.state for job in crawl.jobs]):
                print_message(formatting.format_progress_line(crawl.jobs), err=True)
    finally:
        if display:
            display.close()


def _cancel_jobs(crawl: Cluster) -> int:
    from copima.cluster.cluster import ACTIVE_STATES

    crawl.cancel_jobs()
    for job in crawl.jobs:
        state = "cancellation requested" if job.state in ACTIVE_STATES and job.is_listed else job.state
        if state == "running":
            state = f"still running, but scrapyd no longer lists it. Terminate process {job.report.get('pid')} there"
        print_message(f"Shard {job.name} on {job.node.url}: {'unknown there' if state == 'new' else state}", err=True)
    has_orphaned_job = any(not job.is_listed for job in crawl.get_jobs(*ACTIVE_STATES))
    return INCOMPLETE if has_orphaned_job or crawl.get_jobs("unreachable", "new") else COMPLETE


def _print_summary(crawl: Cluster, output: str) -> int:
    from copima.cluster.cluster import ACTIVE_STATES
    from copima.cluster.formatting import format_summary

    for line in format_summary(crawl.jobs):
        print_message(line, err=True)
    if len(crawl.get_jobs("complete")) == len(crawl.jobs):
        if not any(job.is_monitored for job in crawl.jobs):
            print_message("All shards were finished before. --sync or --again starts a new crawl.", err=True)
        command = f"copima merge {shlex.quote(output)} --output {shlex.quote(str(PurePath(output).parent / 'mirror'))}"
        print_message(f"Done. With the shards' directories on one machine, run: {command}", err=True)
        return COMPLETE
    if len(crawl.get_jobs("complete", *ACTIVE_STATES)) == len(crawl.jobs):
        print_message("Run the same command without --no-wait, --again and --sync to monitor the shards.", err=True)
        return COMPLETE
    print_message("Not finished. Run the same command again: it schedules only the unfinished shards.", err=True)
    return USAGE if any(job.report.get("exitCode") == USAGE for job in crawl.jobs) else INCOMPLETE


def register_commands(app: typer.Typer) -> None:
    app.command()(cluster)
