"""Converts a line of a mirror into a row of its view, as JSON that DuckDB reads."""

from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_intdigest

from copima.analysis.columns import (
    AREA_COLUMN,
    AREA_PATH_COLUMN,
    EXTRA_COLUMN,
    OTHER_FILE_FIELDS,
    UTC_OFFSET_COLUMNS,
    ColumnType,
    get_view_columns,
)
from copima.analysis.references import REFERENCES, convert_references
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES
from copima.records import Record

# A row's identity, and a hash of its values. The sum of millions of these hashes fits in 64 bits.
ROW_ID, ROW_HASH, ROW_HASH_BITS = "_row_id", "_row_hash", 40
# A hash of the line and of the row's other inputs.
LINE_HASH = "_line_hash"
_HIDDEN_FIELDS = b',"%s":%%d,"%s":%%d,"%s":%%d}\n' % (ROW_ID.encode(), ROW_HASH.encode(), LINE_HASH.encode())


class RowContext(NamedTuple):
    """The inputs of a row other than its line. The id and the path are "" for a file in the root."""

    area_id: str
    area_path: str
    alternative_ids: Mapping[str, Collection[str]]


def compute_row_id(area_id: str, key: object) -> int:
    return xxh3_64_intdigest(f"{area_id} {key}".encode()) - 2**63


class RowEncoder:
    def __init__(self, view: str) -> None:
        self._view, columns = view, get_view_columns(view)
        # `gaps` and `history` have no key, so each of their lines is a row.
        self.has_key = view not in OTHER_FILE_FIELDS
        self.required_field = RESOURCES[view].key if self.has_key else "resource"
        self._column_names = frozenset(columns) - {EXTRA_COLUMN}
        self._nested_checks = [
            (name, _compile_type_check(each)) for name, each in columns.items() if not isinstance(each, str)
        ]
        self._offset_columns = [(name, UTC_OFFSET_COLUMNS[name]) for name in columns if name in UTC_OFFSET_COLUMNS]
        self._has_references = view in REFERENCES

    def encode_row(self, record: Record, context: RowContext, row_id: int, line_hash: int) -> bytes:
        """Return the row of `record` as a JSON line. This modifies `record`."""
        names = self._column_names
        extra = {} if names.issuperset(record) else {name: each for name, each in record.items() if name not in names}
        for name, is_representable in self._nested_checks:
            if (value := record.get(name)) and not is_representable(value):
                extra[name] = value
        if self._has_references:
            convert_references(self._view, record, context.alternative_ids)
        for name, column in self._offset_columns:
            record[column] = _parse_utc_offset(value[-6:]) if isinstance(value := record.get(name), str) else None
        if context.area_id:
            record[AREA_COLUMN], record[AREA_PATH_COLUMN] = context.area_id, context.area_path
        else:
            own_id = record["id"] if self._view in AREA_RESOURCES else None
            is_about_area = own_id or not self.has_key
            record[AREA_COLUMN] = own_id or (record.get(AREA_COLUMN) if is_about_area else None)
            record[AREA_PATH_COLUMN] = record.get("fullPath")
        record[EXTRA_COLUMN] = extra or None
        text = orjson.dumps(record)
        return text[:-1] + _HIDDEN_FIELDS % (row_id, xxh3_64_intdigest(text) >> (64 - ROW_HASH_BITS), line_hash)


def encode_deletion(row_id: int) -> bytes:
    """Return the JSON line that deletes `row_id`. It has no hash."""
    return b'{"%s":%d}\n' % (ROW_ID.encode(), row_id)


@lru_cache(maxsize=1024)
def _parse_utc_offset(suffix: str) -> int | None:
    """Return the minutes east of UTC, from the last six characters of a timestamp."""
    try:
        offset = datetime.fromisoformat(f"2000-01-01T00:00{'Z' if suffix.endswith('Z') else suffix}").utcoffset()
    except ValueError:
        return None
    return None if offset is None else offset // timedelta(minutes=1)


def _compile_type_check(column_type: ColumnType) -> Callable[[Any], bool]:
    """Return a function that returns False for a value with a field or a structure that the type cannot represent."""
    if isinstance(column_type, str):
        return lambda value: True
    if isinstance(column_type, list):
        check_item = _compile_type_check(column_type[0])
        return lambda value: type(value) is list and all(item is None or check_item(item) for item in value)
    has_only_declared_fields = frozenset(column_type).issuperset
    checks = [(name, _compile_type_check(each)) for name, each in column_type.items() if not isinstance(each, str)]
    if not checks:
        return lambda value: type(value) is dict and has_only_declared_fields(value)
    return lambda value: (
        type(value) is dict
        and has_only_declared_fields(value)
        and all(value.get(name) is None or check(value[name]) for name, check in checks)
    )
