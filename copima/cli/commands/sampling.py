"""copima sample: a random sample of projects, as a file for --projects-from."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from copima.cli.flags import add_option_flags, expand_path_flag, load_config
from copima.cli.terminal import print_message
from copima.exceptions import CopimaError, UsageError

Inclusion = Literal["include", "exclude", "only"]


def _declare_filter(*names: str, **arguments: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Criteria", **arguments)


@add_option_flags("gitlab", "oauth", "rate_limit", "timeout", "log")
def sample(
    flags: dict[str, Any],
    size: Annotated[int, typer.Option(metavar="N", min=1, help="The number of projects to draw.")] = 100,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed draws the same projects.")] = 1,
    destination: Annotated[Path, typer.Option("--to", metavar="FILE", help="A new file.")] = Path("sample.txt"),
    max_requests: Annotated[int, typer.Option(metavar="N", min=3, help="Stop after about this many requests.")] = 2000,
    topics: Annotated[list[str] | None, _declare_filter("--topic", metavar="A,B", help="It has all of these.")] = None,
    language: Annotated[str | None, _declare_filter(metavar="NAME", help="It has code in this language.")] = None,
    min_stars: Annotated[int, _declare_filter(metavar="N", min=0, help="It has at least N stars.")] = 0,
    max_stars: Annotated[int | None, _declare_filter(metavar="N", min=0, help="It has at most N stars.")] = None,
    active_since: Annotated[str | None, _declare_filter(metavar="DATE", help="Its last activity is later.")] = None,
    active_before: Annotated[str | None, _declare_filter(metavar="DATE", help="Its last activity is earlier.")] = None,
    forks: Annotated[Inclusion, _declare_filter(case_sensitive=False, help="Whether to draw forks.")] = "include",
    archived: Annotated[
        Inclusion, _declare_filter(case_sensitive=False, help="Whether to draw archived projects.")
    ] = "include",
    visibility: Annotated[
        Literal["public", "internal", "private"] | None,
        _declare_filter(case_sensitive=False, help="It has this visibility."),
    ] = None,
) -> None:
    """Draw a random sample of projects, and write it to a file for --projects-from."""
    from copima.runner import run_in_new_process
    from copima.sampling.criteria import Criteria
    from copima.sampling.draw import Sample, format_sample_file
    from copima.spiders.sampling import SamplingSpider
    from copima.utils import filesystem
    from copima.utils.text import get_current_timestamp

    config, destination = load_config(flags), expand_path_flag("--to", destination)
    if not (host := config.options.host):
        raise UsageError("No GitLab is named. Pass --host URL, or set GITLAB_HOST.")
    if filesystem.get_stat(destination) or not destination.parent.is_dir():
        raise UsageError(f"--to: {destination} exists, or its directory does not. Pass a new file.")
    since, before = _parse_date("--active-since", active_since), _parse_date("--active-before", active_before)
    if (max_stars is not None and max_stars < min_stars) or (since and before and before <= since):
        raise UsageError("No project can match, because a lower limit is above its upper limit. Swap them.")
    names = tuple(filter(None, (" ".join(name.split()) for each in topics or () for name in each.split(","))))
    language = " ".join((language or "").split()) or None
    criteria = Criteria(size, seed, names, language, min_stars, max_stars, since, before, forks, archived, visibility)
    result = Sample(criteria, max_requests)

    def save_sample(has_token: bool) -> None:
        if result.paths:
            with destination.open("x", encoding="utf-8") as file:
                file.write(format_sample_file(result, host, has_token, get_current_timestamp()))

    arguments = {"project_sample": result, "save_sample": save_sample}
    if exit_code := run_in_new_process(SamplingSpider, config, name="sample", **arguments):
        raise typer.Exit(exit_code)
    if count := min(size, len(result.paths)):
        population = f"{'' if result.is_exhaustive else 'about '}{result.estimated_population:,}"
        print_message(f"Drew {count:,} of {population} matching projects with {result.request_count:,} requests.")
        print_message(f"Mirror them with: copima crawl --host {host} --projects-from {destination}")
    if not result.is_finished:
        raise CopimaError(
            f"{result.request_count:,} requests have found only {count:,} of {size:,} projects. Raise --max-requests, "
            "or narrow the criteria by topic, language or activity, which GitLab can list directly."
        )
    if not count:
        raise CopimaError("No project matches the criteria, so no file was written. Check their spelling.")


def _parse_date(flag: str, text: str | None) -> datetime | None:
    from copima.config.catalog import OPTIONS
    from copima.config.values import parse_option_value

    try:
        date: datetime | None = None if text is None else parse_option_value(OPTIONS["since"], text)
    except ValueError as error:
        raise UsageError(f"{flag} {error}.") from None
    return date


def register_commands(app: typer.Typer) -> None:
    app.command()(sample)
