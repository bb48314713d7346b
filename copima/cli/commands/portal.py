"""The `copima portal` command."""

import dataclasses
from enum import StrEnum
from typing import Annotated, Any

import typer

from copima.cli.flags import add_option_flags, load_config
from copima.exceptions import UsageError

TRAFFIC_OPTIONS = ("rate_limit", "concurrency", "timeout", "outage_minutes")


class Platform(StrEnum):
    gitlab = "gitlab"
    github = "github"


@add_option_flags("portal", "gitlab", "oauth", "scope", *TRAFFIC_OPTIONS, "log", without=("shard",))
def portal(
    flags: dict[str, Any],
    to: Annotated[
        str, typer.Option(metavar="FILE", help="The file to write, or the portal's directory.")
    ] = "repos.json",
    source: Annotated[
        Platform | None,
        typer.Option(case_sensitive=False, help="Query only this platform, even if both are configured."),
    ] = None,
) -> None:
    """Write the repos.json of an InnerSource portal, from a GitLab, a GitHub or both."""
    from copima.portal.plan import PortalPlan
    from copima.runner import run_in_new_process
    from copima.spiders.portal import PortalSpider

    config = load_config(flags)
    options = config.options
    if "COPIMA_ORG" in flags and not options.github:
        raise UsageError("--org selects a GitHub organisation. Add --github, or use --group for a GitLab group.")
    if source:
        options = dataclasses.replace(
            options,
            host=options.host if source is Platform.gitlab else None,
            github=options.github if source is Platform.github else None,
        )
    plan = PortalPlan.from_options(options, to)
    raise typer.Exit(
        run_in_new_process(PortalSpider, dataclasses.replace(config, options=options), name="portal", plan=plan)
    )


def register_commands(app: typer.Typer) -> None:
    app.command()(portal)
