"""The table of a view in a warehouse: its columns, and the file of changes that updates it."""

from pathlib import Path
from typing import Literal, NamedTuple

import duckdb
from dlt.common.data_types import TDataType
from dlt.common.normalizers.naming import NamingConvention
from dlt.common.schema.typing import TTableSchemaColumns

from copima.analysis.rows import LINE_HASH, ROW_HASH, ROW_ID
from copima.analysis.tables import ROW_GROUP_SIZE, quote_literal

type FileFormat = Literal["csv", "parquet"]

# dlt's merge deletes the row with the same key, and inserts none. The column is therefore NULL in every stored row.
IS_DELETED = "_is_deleted"
# Any other type is a struct, a list or JSON.
DLT_TYPES: dict[str, TDataType] = {
    "VARCHAR": "text",
    "INTEGER": "bigint",
    "BIGINT": "bigint",
    "DOUBLE": "double",
    "BOOLEAN": "bool",
    "DATE": "date",
    "TIMESTAMP WITH TIME ZONE": "timestamp",
}


class Column(NamedTuple):
    view_name: str
    name: str
    data_type: TDataType


class WarehouseTable:
    def __init__(self, db: duckdb.DuckDBPyConnection, name: str, query: str, naming: NamingConvention) -> None:
        """`query` returns the view's rows with their ids and hashes."""
        self._db, self.name, self._query = db, name, query
        self._columns = [
            Column(column, naming.normalize_identifier(column), DLT_TYPES.get(str(column_type), "json"))
            for column, column_type, *_ in db.sql(query).description
            if column != LINE_HASH
        ]

    def get_column_hints(self) -> TTableSchemaColumns:
        hints: TTableSchemaColumns = {
            each.name: {"name": each.name, "data_type": each.data_type, "nullable": True} for each in self._columns
        }
        # For a primary key, which is NOT NULL, dlt would rewrite each Parquet file, and drop an empty one.
        hints[ROW_ID]["merge_key"] = True
        hints[IS_DELETED] = {"name": IS_DELETED, "data_type": "bool", "nullable": True, "hard_delete": True}
        return hints

    def write_row_hashes(self, path: Path) -> None:
        options = "FORMAT parquet, COMPRESSION uncompressed"
        self._db.execute(
            f"COPY (SELECT {ROW_ID}, {ROW_HASH} FROM ({self._query})) TO {quote_literal(path)} ({options})"
        )

    def write_rows(self, path: Path, file_format: FileFormat) -> int:
        return self._write_file(f"SELECT *, NULL::BOOLEAN AS {IS_DELETED} FROM ({self._query})", path, file_format)

    def write_changes(self, loaded_rows: str, path: Path, file_format: FileFormat) -> tuple[int, int]:
        """Write the difference from the ids and hashes in `loaded_rows`. Return the upsert and the delete count."""
        # One pass over two columns finds the ids. An id that was loaded twice has a sum that is not zero either.
        self._db.execute(f"""
            CREATE OR REPLACE TEMP TABLE changed_rows AS
            SELECT {ROW_ID}, nullif(max(sign) < 0, false) AS {IS_DELETED}
            FROM (
                SELECT {ROW_ID}, {ROW_HASH}, 1 AS sign FROM ({self._query})
                UNION ALL SELECT {ROW_ID}, {ROW_HASH}, -1 FROM ({loaded_rows})
            )
            GROUP BY {ROW_ID}
            HAVING sum(sign) != 0 OR sum(sign * {ROW_HASH}) IS DISTINCT FROM 0
        """)
        query = (
            f"FROM ({self._query}) SEMI JOIN changed_rows USING ({ROW_ID})"
            f" UNION ALL BY NAME FROM changed_rows WHERE {IS_DELETED}"
        )
        (delete_count,) = self._db.sql(f"SELECT count({IS_DELETED}) FROM changed_rows").fetchall()[0]
        return self._write_file(query, path, file_format) - delete_count, delete_count

    def _write_file(self, query: str, path: Path, file_format: FileFormat) -> int:
        values = ", ".join(f'{_build_expression(column, file_format)} AS "{column.name}"' for column in self._columns)
        options = "FORMAT csv" if file_format == "csv" else f"FORMAT parquet, ROW_GROUP_SIZE {ROW_GROUP_SIZE}"
        statement = f"COPY (SELECT {values}, {IS_DELETED} FROM ({query})) TO {quote_literal(path)} ({options})"
        return int(self._db.execute(statement).fetchall()[0][0])


def _build_expression(column: Column, file_format: FileFormat) -> str:
    """Return the SQL for `column`. In CSV, NUL becomes U+FFFD, because PostgreSQL cannot store it."""
    value = f'"{column.view_name}"'
    if column.data_type == "json":
        value = f"to_json({value})::VARCHAR"
        # Escaped backslashes are re-encoded first, so that the text \\u0000 is not parsed as a NUL.
        cleaned = rf"replace(replace({value}, '\\', '\u005c'), '\u0000', '\ufffd')"
        return rf"if(contains({value}, '\u0000'), {cleaned}, {value})" if file_format == "csv" else value
    if column.data_type == "text" and file_format == "csv":
        return f"if(contains({value}, chr(0)), replace({value}, chr(0), chr(65533)), {value})"
    return value
