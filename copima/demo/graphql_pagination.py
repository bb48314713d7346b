"""Filtering, sorting and pagination of a GraphQL connection."""

import base64
import re
from collections.abc import Callable
from typing import Any

import orjson

from copima.demo.clock import parse_timestamp
from copima.demo.rows import Fields, Row


class FieldError(Exception):
    """Sets the field to null, and adds the message to the response's errors."""


def parse_numeric_id(global_id: object) -> int:
    digits = str(global_id).rpartition("/")[2]
    if not digits.isdecimal():
        raise FieldError(f'"{global_id}" is not a valid Global ID')
    return int(digits)


FILTERS: dict[str, Callable[[Row, Any], bool]] = {
    "id": lambda row, filter_value: row.number == parse_numeric_id(filter_value),
    "iid": lambda row, filter_value: row["iid"] == str(filter_value),
    "iids": lambda row, filter_value: row["iid"] in filter_value,
    "tagName": lambda row, filter_value: row["tagName"] == filter_value,
    "username": lambda row, filter_value: row["username"] == filter_value,
    "usernames": lambda row, filter_value: row["username"] in filter_value,
    "topics": lambda row, filter_value: set(filter_value) <= set(row["topics"]),
    "state": lambda row, filter_value: filter_value in ("all", row["state"]),
    "source": lambda row, filter_value: row["source"] == filter_value,
    "retried": lambda row, filter_value: row["retried"] == filter_value,
    "createdAfter": lambda row, bound: parse_timestamp(row["createdAt"]) >= parse_timestamp(bound),
    "createdBefore": lambda row, bound: parse_timestamp(row["createdAt"]) <= parse_timestamp(bound),
    "updatedAfter": lambda row, bound: parse_timestamp(row["updatedAt"]) >= parse_timestamp(bound),
    "updatedBefore": lambda row, bound: parse_timestamp(row["updatedAt"]) <= parse_timestamp(bound),
}
SORT_COLUMNS = {"created": "created_at", "updated": "updated_at", "detected": "detected_at"}


def to_camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def filter_rows(rows: list[Row], args: Fields) -> list[Row]:
    if args.get("ids"):
        numeric_ids = set(map(parse_numeric_id, args["ids"]))
        rows = [row for row in rows if row.number in numeric_ids]
    for name, filter_value in args.items():
        if name in FILTERS and filter_value not in (None, []):
            rows = [row for row in rows if FILTERS[name](row, filter_value)]
    return rows


def encode_cursor(position: object) -> str:
    return base64.urlsafe_b64encode(orjson.dumps(position)).decode().rstrip("=")


def decode_cursor(cursor: str) -> Any:
    try:
        return orjson.loads(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise FieldError("Please provide a valid cursor") from None


def paginate_by_keyset(rows: list[Row], args: Fields, max_page_size: int) -> Fields:
    """Return one page of `rows`. A cursor encodes a sort key, so it stays valid after its row is deleted."""
    sort = args.get("sort") or (rows[0].kind.default_sort if rows else "id_asc")
    column, _, direction = sort.lower().rpartition("_")
    column = SORT_COLUMNS.get(column, column)
    name, is_descending = to_camel_case(column), direction == "desc"

    def get_sort_key(row: Row) -> tuple[str, int]:
        return ("" if column == "id" else row[name] or "~", row.number)

    def parse_cursor(cursor: str) -> tuple[str, int]:
        position = decode_cursor(cursor)
        if not isinstance(position, dict) or position.keys() != {"id", column}:
            raise FieldError("Please provide a valid cursor")
        return ("" if column == "id" else position[column], int(position["id"]))

    remaining_rows = sorted(rows, key=get_sort_key, reverse=is_descending)
    for argument, keeps_smaller_keys in (("after", is_descending), ("before", not is_descending)):
        if args.get(argument) and rows:
            bound = parse_cursor(args[argument])
            remaining_rows = [
                row
                for row in remaining_rows
                if get_sort_key(row) != bound and (get_sort_key(row) < bound) == keeps_smaller_keys
            ]
    return _build_connection(
        remaining_rows,
        len(rows),
        args,
        max_page_size,
        lambda row: {column: get_sort_key(row)[0], "id": str(row.number)},
    )


def paginate_by_offset(items: list[Any], args: Fields, max_page_size: int) -> Fields:
    """Return one page of `items`. A cursor encodes an offset, so a deletion between requests skips an item."""
    start, end = (decode_cursor(args[name]) if args.get(name) else None for name in ("after", "before"))
    remaining_rows = items[start if isinstance(start, int) else 0 : end - 1 if isinstance(end, int) else None]
    return _build_connection(remaining_rows, len(items), args, max_page_size, lambda item: items.index(item) + 1)


def _build_connection(
    remaining_rows: list[Any], total_count: int, args: Fields, max_page_size: int, get_position: Callable[[Any], object]
) -> Fields:
    is_backward = args.get("last") is not None and args.get("first") is None
    requested_size = args.get("last" if is_backward else "first")
    page_size = max_page_size if requested_size is None else max(0, min(requested_size, max_page_size))
    has_more_rows = len(remaining_rows) > page_size
    page_items = (
        remaining_rows[max(0, len(remaining_rows) - page_size) :] if is_backward else remaining_rows[:page_size]
    )
    # GitLab redacts unreadable rows after pagination, and computes the cursors from the remaining rows.
    nodes = [item for item in page_items if not (isinstance(item, Row) and item.hidden)]
    page_info = {
        "hasNextPage": bool(args.get("before")) or (has_more_rows and not is_backward),
        "hasPreviousPage": bool(args.get("after")) or (has_more_rows and is_backward),
        "startCursor": encode_cursor(get_position(nodes[0])) if nodes else None,
        "endCursor": encode_cursor(get_position(nodes[-1])) if nodes else None,
    }
    return {"nodes": nodes, "pageInfo": page_info, "count": total_count}
