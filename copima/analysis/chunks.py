"""Converts encoded rows into the Parquet files of a cached table."""

from concurrent.futures import Future, ThreadPoolExecutor
from glob import escape
from pathlib import Path

from copima.analysis.columns import format_sql_type, get_view_columns
from copima.analysis.rows import LINE_HASH, ROW_HASH, ROW_ID
from copima.analysis.tables import Part, TableStore, quote_literal
from copima.utils import filesystem

HIDDEN_COLUMNS = {ROW_ID: "BIGINT", ROW_HASH: "BIGINT", LINE_HASH: "UBIGINT"}
MAX_CHUNK_SIZE = 64 * 2**20
DEFAULT_MAX_LINE_SIZE = 2**22


class ChunkWriter:
    """Buffers rows in a temporary file. Another thread converts each full file to Parquet, and adds it to `parts`."""

    def __init__(self, store: TableStore, view: str, table_name: str) -> None:
        self._store, self._view, self._name, self._executor = store, view, table_name, ThreadPoolExecutor(1)
        self._conversion: Future[Part] | None = None
        self.parts: list[Part] = []
        self._start_chunk()

    def _start_chunk(self) -> None:
        self._path = self._store.create_path(self._name, ".ndjson")
        self._file, self._size, self._max_line_size = filesystem.open_private(self._path), 0, DEFAULT_MAX_LINE_SIZE

    def write_row(self, row: bytes) -> None:
        if self._size > MAX_CHUNK_SIZE:
            self._submit_chunk()
            self._start_chunk()
        self._size += self._file.write(row)
        if len(row) > self._max_line_size:
            self._max_line_size = len(row)

    def _submit_chunk(self) -> None:
        self._file.close()
        self._wait_for_conversion()
        self._conversion = self._executor.submit(self._convert_chunk, self._path, self._max_line_size)

    def _wait_for_conversion(self) -> None:
        if self._conversion:
            self.parts.append(self._conversion.result())

    def _convert_chunk(self, path: Path, max_line_size: int) -> Part:
        types = {name: format_sql_type(each) for name, each in get_view_columns(self._view).items()} | HIDDEN_COLUMNS
        columns = ", ".join(f"{quote_literal(name)}: {quote_literal(each)}" for name, each in types.items())
        # Every line is valid JSON, so ignore_errors affects only values that do not match their column type.
        query = (
            f"FROM read_json({quote_literal(escape(str(path)))}, format = 'newline_delimited', columns = {{{columns}}},"
            f" ignore_errors = true, hive_partitioning = false, maximum_object_size = {max_line_size})"
        )
        try:
            with self._store.db.cursor() as cursor:
                return self._store.write_part(self._name, query, cursor)
        finally:
            path.unlink()

    def __enter__(self) -> ChunkWriter:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        with self._executor, self._file:
            if error_type:
                self._path.unlink(missing_ok=True)
            else:
                self._submit_chunk()
                self._wait_for_conversion()
