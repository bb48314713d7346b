"""Runs a user's SQL, and writes the result as a table, CSV or JSON."""

import csv
import math
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import duckdb
import orjson

from copima.analysis.views import MirrorViews, open_views
from copima.exceptions import UsageError
from copima.utils.spreadsheet import escape_formulas
from copima.utils.text import escape_control_characters

Rows = Iterator[list[Any]]
NUMBER_TYPES = (int, float, Decimal)
MAX_TABLE_ROWS, MAX_CELL_LENGTH = 1000, 200
UNKNOWN_NAME_HINT = ' ("SHOW TABLES" lists the views, and "DESCRIBE issues" the columns of one.)'
EXTENSION_STATEMENTS = ("LOAD", "UPDATE_EXTENSIONS")  # the parser classifies INSTALL as LOAD
DESCRIBE_STATEMENT = re.compile(r"\s*(describe|desc)\s+\w+[\s;]*", re.IGNORECASE)
CATALOG_ACCESS = re.compile(
    r"(^|[;(])\s*desc\b|\b(show|describe|information_schema|query_table|query\s*\(|pragma|(duckdb|sqlite|pg)_)",
    re.IGNORECASE,
)


def run_query(
    mirror_directory: Path,
    sql: str,
    output_format: str,
    output: TextIO,
    use_cache: bool = True,
    as_of: datetime | None = None,
) -> list[str]:
    """Write the result of the last statement in `sql` to `output`, and return the coverage warnings."""
    with open_views(mirror_directory, use_cache=use_cache, as_of=as_of) as views:
        try:
            statements = views.db.extract_statements(sql)
            if not statements:
                raise UsageError('The query is empty. Try: copima query "SHOW TABLES"')
            if any(statement.type.name in EXTENSION_STATEMENTS for statement in statements):
                raise UsageError("copima installs and loads no DuckDB extensions. Export, and use DuckDB itself.")
            _prepare_views(views, sql)
            cursor = views.db.execute(sql)
            if cursor.description:
                WRITERS[output_format]([name for name, *_ in cursor.description], _fetch_rows(cursor), output)
        except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotSupportedError) as error:
            cause = " ".join(str(error).partition("\n\nLINE ")[0].split())
            is_unknown_name = isinstance(error, duckdb.BinderException | duckdb.CatalogException)
            raise UsageError(cause + UNKNOWN_NAME_HINT * is_unknown_name) from None
        except orjson.JSONEncodeError as error:
            raise UsageError(f"A value cannot be written ({error}). Cast its column to VARCHAR.") from None
        return views.get_warnings()


def _prepare_views(views: MirrorViews, sql: str) -> None:
    """Load the views that `sql` references. The others are declared on demand: that is slower than most queries."""
    if not DESCRIBE_STATEMENT.fullmatch(sql):
        identifiers = set(re.findall(r"\w+", sql.lower()))
        views.load_views(*(view for view in views.list_views() if view in identifiers))
    if CATALOG_ACCESS.search(sql):
        views.declare_views()


def _fetch_rows(cursor: duckdb.DuckDBPyConnection) -> Rows:
    is_json = [str(column_type) == "JSON" for _, column_type, *_ in cursor.description or ()]
    while batch := cursor.fetchmany(2048):
        for row in batch:
            yield [
                orjson.Fragment(value) if value and is_json_column else value
                for value, is_json_column in zip(row, is_json, strict=True)
            ]


def _format_other_type(value: Any) -> str:
    # Python would print minus one hour as "-1 day, 23:00:00".
    return f"-{-value}" if isinstance(value, timedelta) and value < timedelta() else str(value)


def _format_json(value: Any) -> str:
    if type(value) in NUMBER_TYPES and math.isfinite(value):
        return str(value)  # preserves the precision of a Decimal or a large integer
    return orjson.dumps(value, default=_format_other_type, option=orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS).decode()


def _format_text(value: Any) -> str:
    if value is None or isinstance(value, str) or type(value) in NUMBER_TYPES:
        return "" if value is None else str(value)
    text = _format_json(value)
    return str(orjson.loads(text)) if text.startswith('"') else text


def _truncate_cell(text: str) -> str:
    return escape_control_characters(text[:MAX_CELL_LENGTH]) + "…" * (len(text) > MAX_CELL_LENGTH)


def _write_table(column_names: list[str], rows: Rows, output: TextIO) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    visible_rows = list(islice(rows, MAX_TABLE_ROWS))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(column_names):
        is_number = any(type(row[index]) in NUMBER_TYPES for row in visible_rows)
        table.add_column(
            Text(escape_control_characters(name)), justify="right" if is_number else "left", overflow="fold"
        )
    for row in visible_rows:
        table.add_row(*(Text(_truncate_cell(_format_text(value))) for value in row))
    console = Console(file=output)
    if not output.isatty() or console.width < 10 * len(column_names):  # Rich would drop the columns that it cannot fit
        console.width = (10 * MAX_CELL_LENGTH + 4) * len(column_names)
    with console.capture() as captured:
        console.print(table)
    output.writelines(line.rstrip() + "\n" for line in captured.get().splitlines())
    if omitted_row_count := sum(1 for _ in rows):
        output.write(
            f"{len(visible_rows):,} of {len(visible_rows) + omitted_row_count:,} rows. "
            "--format csv or json prints all rows.\n"
        )


def _write_csv(column_names: list[str], rows: Rows, output: TextIO) -> None:
    is_terminal = output.isatty()

    def format_cell(value: Any) -> str:
        text = _format_text(value)
        if type(value) not in NUMBER_TYPES:
            text = escape_formulas(text)
        return escape_control_characters(text) if is_terminal else text

    writer = csv.writer(output)
    writer.writerow(map(format_cell, column_names))
    writer.writerows(map(format_cell, row) for row in rows)


def _write_json(column_names: list[str], rows: Rows, output: TextIO) -> None:
    if duplicate_names := [name for name in column_names if column_names.count(name) > 1]:
        raise UsageError(
            f"Two columns are named {duplicate_names[0]}, and JSON would keep only one. Rename one with AS."
        )
    keys, is_terminal = [_format_json(name) + ":" for name in column_names], output.isatty()
    output.write("[")
    for index, row in enumerate(rows):
        line = "{" + ",".join(key + _format_json(value) for key, value in zip(keys, row, strict=True)) + "}"
        output.write((",\n" if index else "\n") + (escape_control_characters(line) if is_terminal else line))
    output.write("\n]\n")


WRITERS: dict[str, Callable[[list[str], Rows, TextIO], None]] = {
    "table": _write_table,
    "csv": _write_csv,
    "json": _write_json,
}
