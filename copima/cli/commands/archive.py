"""copima show, search, site and report."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from copima.cli.commands.analysis import AsOf, parse_time_flag
from copima.cli.flags import add_option_flags, expand_path_flag, load_config
from copima.cli.terminal import print_message


def _declare_filter(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} It can be repeated.", show_default=False)


@add_option_flags("output.directory")
def show(
    flags: dict[str, Any],
    target: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE", help="'acme/app#12', 'acme/app!34', 'acme&5', 'acme/app@1a2b3c4d' or a GitLab URL."
        ),
    ],
) -> None:
    """Print an issue, merge request, epic, commit or wiki page with its discussions."""
    from copima.archive.lookup import find_record
    from copima.archive.terminal import format_match, print_lines

    match = find_record(load_config(flags).options.output, target)
    _escape_unencodable_output()
    print_lines(format_match(match))


@add_option_flags("output.directory")
def search(
    flags: dict[str, Any],
    words: Annotated[
        list[str],
        typer.Argument(metavar="WORDS", help='All must occur. "Double quotes" make a phrase, and word* a prefix.'),
    ],
    areas: Annotated[
        list[str] | None, _declare_filter("--area", "PATH", "A project, or a group and all in it.")
    ] = None,
    types: Annotated[
        list[str] | None, _declare_filter("--type", "TYPE", "issue, merge_request, epic, note, wiki or commit.")
    ] = None,
    states: Annotated[
        list[str] | None, _declare_filter("--state", "STATE", "open, closed or merged. A note has its thread's.")
    ] = None,
    authors: Annotated[
        list[str] | None, _declare_filter("--author", "USER", "A username or, for commits, a name or email address.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The maximum number of results.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as a JSON array.")] = False,
) -> None:
    """Search issues, merge requests, epics, notes, wiki pages and commit messages."""
    import json

    from copima.archive.search import MAX_RANKED_MATCHES, SearchQuery, open_index
    from copima.archive.terminal import format_hits, print_lines

    query = SearchQuery(
        " ".join(words), _split_list(areas), _split_list(types), _split_list(states), authors or (), limit
    )
    with open_index(load_config(flags).options.output, report_progress=_print_note) as index:
        hits, match_count, warnings = index.find_documents(query)
    _escape_unencodable_output()
    if as_json:
        print(json.dumps([hit.to_json() for hit in hits], indent=2))
    elif hits:
        print_lines(format_hits(hits))
    if match_count == MAX_RANKED_MATCHES:
        _print_note(f"Over {match_count:,} matches, so not all were ranked. Add a word or a filter.")
    elif match_count > len(hits):
        _print_note(f"These are the best {len(hits):,} of {match_count:,} matches. --limit shows more.")
    elif not hits:
        _print_note("No matches.")
    _print_warnings([f"The mirror may lack matches. {'; '.join(warnings)}."] if warnings else [])


@add_option_flags("output.directory")
def site(
    flags: dict[str, Any],
    to: Annotated[Path, typer.Option(metavar="DIR", help="The directory of the site.")] = Path("site"),
    is_public: Annotated[
        bool | None,
        typer.Option("--public/--no-public", help="Omit all that is not known to be public.", show_default=False),
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Then serve it on 127.0.0.1, with a search of the whole mirror.")
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port; 0 picks a free one.")] = 0,
) -> None:
    """Write a static website with the mirror's groups, threads, milestones, releases and wikis, or update it."""
    from copima.archive.site import require_site_extra

    require_site_extra()
    from copima.archive.site.build import build_site

    root, directory = load_config(flags).options.output, expand_path_flag("--to", to)
    result = build_site(root, directory, is_public, _print_note)
    _print_warnings(result.warnings)
    for line in result.describe_changes():
        print_message(line)
    if not serve:
        print_message(f"Open the site: {(directory / 'index.html').absolute().as_uri()}")
        return
    from copima.archive.site.server import serve_site

    serve_site(root, directory, bool(is_public), port, print_message)


@add_option_flags("output.directory")
def report(
    flags: dict[str, Any],
    to: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
    as_of: AsOf = None,
) -> None:
    """Write one HTML page with the mirror's coverage, gaps, groups and charts. It works offline."""
    from copima.archive.report.page import write_report

    target = expand_path_flag("--to", to)
    _print_warnings(write_report(load_config(flags).options.output, target, parse_time_flag("--as-of", as_of)))
    print_message(f"Wrote {to}. Open it in a browser: {target.absolute().as_uri()}")


def _split_list(values: list[str] | None) -> list[str]:
    return [item for value in values or () for item in value.split(",")]


def _escape_unencodable_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _print_note(text: str) -> None:
    print_message(text, err=True)


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        _print_note(f"Warning: {warning}")


def register_commands(app: typer.Typer) -> None:
    for command in (show, search, site):
        app.command()(command)
    app.command()(report)
