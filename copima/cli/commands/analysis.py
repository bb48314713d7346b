"""copima query, diff, export and load."""

import atexit
import gc
import io
import re
import sys
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from copima.analysis import require_extra
from copima.cli.flags import add_option_flags, expand_path_flag, load_config
from copima.cli.terminal import print_message
from copima.exceptions import UsageError

# One letter before the colon is a Windows drive.
URL_PATTERN = re.compile(r"^\s*[a-z][\w+.:-]+:(/|$)|^[^/]+:[^/]*@|\bpassword=", re.IGNORECASE)
# PostgreSQL allows 63 characters, and dlt appends _staging.
MAX_DATASET_LENGTH = 55
# The current date in any time zone is valid.
MAX_FUTURE_OFFSET = timedelta(days=1)
UseCache = Annotated[
    bool, typer.Option("--cache/--no-cache", help="Keep the tables in your cache directory, for the next command.")
]
AsOf = Annotated[str | None, typer.Option(metavar="TIME", help="Read the mirror as it was at this date or time (UTC).")]


class OutputFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


@add_option_flags("output.directory")
def query(
    flags: dict[str, Any],
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help='DuckDB SQL, such as "SHOW TABLES"; - reads it from stdin.')
    ],
    output_format: Annotated[
        OutputFormat, typer.Option("--format", case_sensitive=False, help="The output format.")
    ] = OutputFormat.TABLE,
    as_of: AsOf = None,
    use_cache: UseCache = True,
) -> None:
    """Run a SQL query on the mirror, which has a view for each resource."""
    require_extra("duckdb", "pytz")
    _reduce_garbage_collection()
    from copima.analysis.query import run_query

    if sql == "-":
        sql = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if sys.stdin else ""
    root = load_config(flags).options.output
    _print_warnings(run_query(root, sql, output_format, _open_stdout(), use_cache, parse_time_flag("--as-of", as_of)))


@add_option_flags("output.directory")
def diff(
    flags: dict[str, Any],
    since: Annotated[str, typer.Option(metavar="TIME", help="The earlier date or time (UTC).")],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="The later one. (default: now)")] = None,
    resources: Annotated[list[str] | None, typer.Option("--only", metavar="A,B", help="Only these resources.")] = None,
    area_paths: Annotated[
        list[str] | None,
        typer.Option("--area", metavar="PATH", help="Only this project, or this group and all below it."),
    ] = None,
    output_format: Annotated[
        OutputFormat, typer.Option("--format", case_sensitive=False, help="The output format.")
    ] = OutputFormat.TABLE,
) -> None:
    """List the records that were added, changed and deleted between two dates, with old and new values."""
    require_extra("duckdb")
    _reduce_garbage_collection()
    from copima.analysis.past.diff import MirrorDiff, write_differences

    start, end = parse_time_flag("--since", since), parse_time_flag("--until", until)
    assert start
    mirror_diff = MirrorDiff(load_config(flags).options.output, start, end)
    names = mirror_diff.select_resources([name.lower() for name in _split_values(resources)])
    area_ids = mirror_diff.select_areas(_split_values(area_paths))
    write_differences(mirror_diff.iterate_differences(names, area_ids), output_format, _open_stdout())
    _print_warnings(mirror_diff.list_warnings(names))


@add_option_flags("output.directory")
def export(
    flags: dict[str, Any],
    to: Annotated[
        Path, typer.Option(metavar="FILE.duckdb|DIR", help="A DuckDB file, or a directory for Parquet files.")
    ],
    as_of: AsOf = None,
    use_cache: UseCache = True,
) -> None:
    """Write the mirror as a DuckDB database or as Parquet files."""
    # Path has reduced the // of a URL to one slash. The value is not printed, because it can contain a password.
    if URL_PATTERN.search(to.as_posix()):
        raise UsageError(
            "--to is a URL, but export writes only local files. Pass a path, or use `copima load` for a database or "
            "for object storage."
        )
    require_extra("duckdb")
    _reduce_garbage_collection()
    from copima.analysis.export import export_mirror

    root, time = load_config(flags).options.output, parse_time_flag("--as-of", as_of)
    row_counts, warnings = export_mirror(root, expand_path_flag("--to", to), use_cache, time)
    _print_warnings(warnings)
    print_message(f"Wrote {sum(row_counts.values()):,} rows in {len(row_counts)} tables to {to}.")


@add_option_flags("output.directory")
def load(
    flags: dict[str, Any],
    destination: Annotated[
        str,
        typer.Argument(metavar="DESTINATION", help="The name of a dlt destination, such as postgres or filesystem."),
    ],
    dataset: Annotated[str, typer.Option(metavar="NAME", help="The schema or directory for the tables.")] = "gitlab",
    replace: Annotated[
        bool, typer.Option("--replace", help="Write every table anew, even if it was loaded from another mirror.")
    ] = False,
    use_cache: UseCache = True,
) -> None:
    """Load the mirror into PostgreSQL or another warehouse. After the first time, it loads only the changes."""
    # Neither value is printed, because a URL can contain a password.
    if not re.fullmatch(r"[A-Za-z]\w*", destination, re.ASCII):
        raise UsageError(
            "DESTINATION must be a name such as postgres. Other users can read a command's arguments, so pass a URL "
            "in the environment variable DESTINATION__POSTGRES__CREDENTIALS, or in .dlt/secrets.toml."
        )
    if (
        not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", dataset := dataset.lower())
        or len(dataset) > MAX_DATASET_LENGTH
    ):
        raise UsageError(
            f"--dataset must be a name such as gitlab_2027: at most {MAX_DATASET_LENGTH} letters, digits and single "
            "underscores, beginning with a letter."
        )
    require_extra("duckdb", "dlt", extra="warehouse")
    _reduce_garbage_collection()
    from copima.warehouse.load import load_mirror

    result = load_mirror(load_config(flags).options.output, destination, dataset, replace=replace, use_cache=use_cache)
    _print_warnings(result.warnings)
    print_message(
        f"Wrote {result.upsert_count:,} rows and deleted {result.delete_count:,} in {result.changed_table_count} "
        f"tables of {dataset}."
        if result.changed_table_count
        else f"The dataset {dataset} is up to date."
    )


def parse_time_flag(flag: str, text: str | None) -> datetime | None:
    """Parse the value `text` of `flag`. A date means its midnight, and a time without an offset is in UTC."""
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text.strip().upper().removesuffix("UTC").strip())
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        raise UsageError(f"{flag}: {text!r} is not a date. Pass one such as 2027-01-05 or 2027-01-05T14:30Z.") from None
    if time > datetime.now(UTC) + MAX_FUTURE_OFFSET:
        raise UsageError(f"{flag}: {text.strip()} is in the future. Pass an earlier date.")
    return max(time, datetime.fromtimestamp(0, UTC))


def _reduce_garbage_collection() -> None:
    """Reduce garbage collection, which would take a fifth of a cached query's time during imports and at exit."""
    gc.set_threshold(200_000, 50)
    atexit.register(gc.freeze)


def _split_values(values: list[str] | None) -> list[str]:
    return [name for each in values or () for name in map(str.strip, each.split(",")) if name]


def _open_stdout() -> TextIO:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    return sys.stdout


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        print_message(f"Warning: {warning}", err=True)


def register_commands(app: typer.Typer) -> None:
    # SQL may begin with a -- comment.
    app.command(context_settings={"ignore_unknown_options": True})(query)
    app.command()(diff)
    app.command()(export)
    app.command()(load)
