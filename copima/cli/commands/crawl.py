"""copima crawl and sync, and a command for each step."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import print_message

SECTIONS = ("gitlab", "oauth", "output", "scope", "resources", "repository", "crawl", "hooks", "plugins", "log")
STEP_HELP = {
    "areas": "Step 1: groups and projects.",
    "users": "Step 2: users.",
    "resources": "Step 3: members, issues, merge requests, notes, pipelines and the rest.",
    "repository": "Step 4: branches, tags, commits and trees.",
}
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count the records, and estimate the requests.")]


def _run_crawl(flags: dict[str, Any], name: str, dry_run: bool) -> None:
    from copima.runner import run_in_new_process
    from copima.spiders.mirroring import MirroringSpider

    config = load_config(flags | ({"COPIMA_STEPS": name} if name in STEP_HELP else {}))
    if not dry_run:
        raise typer.Exit(run_in_new_process(MirroringSpider, config, name=name))
    from copima.cli.surveying import fetch_counts_for_estimate
    from copima.reporting.estimate import format_estimate

    for line in format_estimate(fetch_counts_for_estimate(config), config.options):
        print_message(line)


@add_option_flags(*SECTIONS, without=("exact_after_days",))
def crawl(flags: dict[str, Any], dry_run: DryRun = False) -> None:
    """Mirror a GitLab, or bring a mirror exactly up to date. An interrupted crawl resumes where it stopped."""
    _run_crawl(flags, "crawl", dry_run)


@add_option_flags(*SECTIONS)
def sync(
    flags: dict[str, Any],
    every: Annotated[str | None, typer.Option(metavar="15m", help="Keep running, and sync this often.")] = None,
) -> None:
    """Fetch only what has changed. It uses the host and the scope that the mirror was crawled with."""
    from copima.cli.repeating import parse_duration, run_sync, run_sync_periodically
    from copima.steps.setup import resolve_host

    config = resolve_host(load_config(flags))
    if every is not None:
        raise typer.Exit(run_sync_periodically(parse_duration(every), config))
    run_sync(config)


def _list_resources(is_requested: bool) -> None:
    if is_requested:
        from copima.gitlab.resources import RESOURCES
        from copima.gitlab.resources.reference import HEADINGS, describe_resource
        from copima.plugins import load_plugins

        load_plugins(load_config({}).options.plugins)
        for name, *values in map(describe_resource, RESOURCES.values()):
            print_message(name)
            for heading, value in zip(HEADINGS[1:], values, strict=True):
                print_message(f"  {heading:<10}{value}")
        raise typer.Exit


def _create_step_command(step: str) -> Callable[..., None]:
    listing = typer.Option(
        "--list", callback=_list_resources, is_eager=True, hidden=step != "resources", help="Describe every resource."
    )

    @add_option_flags(*SECTIONS, without=("steps", "exact_after_days"))
    def run_step(flags: dict[str, Any], dry_run: DryRun = False, list_: Annotated[bool, listing] = False) -> None:
        _run_crawl(flags, step, dry_run)

    return run_step


def register_commands(app: typer.Typer) -> None:
    app.command()(crawl)
    app.command()(sync)
    for step, text in STEP_HELP.items():
        app.command(step, help=text)(_create_step_command(step))
