"""copima status, changes and verify."""

import sys
from typing import Annotated, Any

import typer

from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import print_message
from copima.exceptions import CopimaError, UsageError


@add_option_flags("output.directory", "state_dir")
def status(
    flags: dict[str, Any],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    max_age: Annotated[
        str | None, typer.Option(metavar="26h", help="Exit with 1 if the mirror is older than this, or is incomplete.")
    ] = None,
) -> None:
    """Show a mirror's steps, records, coverage, gaps and age. It works while a crawl runs."""
    import json

    from copima.cli.repeating import parse_duration
    from copima.reporting.status import format_status_lines, get_status, list_health_problems
    from copima.storage.reader import open_mirror

    max_age_seconds = None if max_age is None else parse_duration(max_age, "--max-age")
    options = load_config(flags).options
    mirror = open_mirror(options.output, options.state_dir)
    mirror_status = get_status(mirror)
    if as_json:
        typer.echo(json.dumps(mirror_status, indent=2))
    for line in () if as_json else format_status_lines(mirror_status):
        print_message(line)
    if max_age_seconds and (problems := list_health_problems(mirror, max_age_seconds)):
        raise CopimaError(" ".join(problems))


@add_option_flags("output.directory", "state_dir")
def changes(
    flags: dict[str, Any],
    after: Annotated[
        int, typer.Option(metavar="N", min=0, help="The sequence number of the last change that you have read.")
    ] = 0,
    run_id: Annotated[
        str, typer.Option("--run", metavar="ID", help="The run of that change, to detect a mirror that was replaced.")
    ] = "",
    resources: Annotated[
        list[str] | None, typer.Option("--only", metavar="A,B", help="Print only the changes to these resources.")
    ] = None,
) -> None:
    """Print the records that were added, updated or deleted, in order, as JSON lines."""
    from copima.gitlab.resources import RESOURCES
    from copima.storage.feed import ChangeFeed, FeedCursor, encode_change

    options = load_config(flags).options
    names = {name.strip().lower() for each in resources or () for name in each.split(",")}
    if unknown_names := sorted(names - RESOURCES.keys()):
        raise UsageError(f"--only: {unknown_names[0]!r} is not a resource. `copima resources --list` describes them.")
    feed = ChangeFeed(options.output, options.state_dir)
    lines = map(encode_change, feed.iterate_changes(FeedCursor(after, run_id), names or None))
    if sys.stdout.isatty():
        for line in lines:
            print_message(line.decode().rstrip())
    else:
        sys.stdout.buffer.writelines(lines)


@add_option_flags(
    "gitlab",
    "oauth",
    "output.directory",
    "state_dir",
    "pseudonym_key_file",
    "scope",
    "rate_limit",
    "concurrency",
    "hooks",
    "log",
)
def verify(
    flags: dict[str, Any],
    offline: Annotated[bool, typer.Option("--offline", help="Send no requests.")] = False,
    sample_size: Annotated[
        int | None,
        typer.Option("--sample", metavar="N", min=1, help="Instead, compare N random projects with the REST API."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed of --sample. (default: 1)")] = None,
) -> None:
    """Check the mirror's files, and compare the mirror with the server. Exits with 1 on a difference."""
    if sample_size and offline:
        raise UsageError("--sample sends requests, and --offline forbids them. Pass only one of them.")
    if sample_size:
        from copima.cli.sample_verification import run_sample_verification

        raise typer.Exit(run_sample_verification(load_config(flags), sample_size, 1 if seed is None else seed))
    if seed is not None:
        raise UsageError("--seed has no effect without --sample. Add --sample N.")
    from copima.cli.verifying import verify_mirror

    raise typer.Exit(verify_mirror(load_config(flags), offline))


def register_commands(app: typer.Typer) -> None:
    app.command()(status)
    app.command()(changes)
    app.command()(verify)
