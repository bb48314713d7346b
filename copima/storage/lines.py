"""A record as a line of a file, and the values that the index stores about it."""

import codecs
import re
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import orjson
from xxhash import xxh3_64_intdigest

from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, VOLATILE_FIELDS
from copima.records import INSTANCE, Record
from copima.storage.state import EMPTY_FILE, FileState

# Inside a JSON string the quotes are escaped, so prose cannot match.
GRAPHQL_USER_REFERENCE = re.compile(rb'"id":"gid://gitlab/User/(\d{1,18})"(?:,"username":"([^"\\]*)")?')
REST_USER_REFERENCE = re.compile(rb'"(?:author_id":|(?:user|author)":\{"id":)(\d{1,18})\b()')
# These are legal inside a JSON string, but many readers end a line at them.
LINE_BREAKS = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2\x85")

type UserReferences = set[tuple[bytes, bytes]]


class Line(NamedTuple):
    key: str
    # The key of the record that contains it or, for a commit, its parents' ids.
    parent: str | None
    hash: int
    volatile_hash: int | None
    text: bytes


def encode_record(record: Record) -> bytes:
    text = orjson.dumps(record) + b"\n"  # this copy also frees the 4 KB that orjson allocates for even a short text
    if 0xE2 in text or 0xC2 in text:
        return LINE_BREAKS.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), text)
    return text


def decode_object(text: bytes) -> Record | None:
    try:
        value = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None


def decode_record(text: bytes, area_id: str, resource: str) -> Record | None:
    """Return None for a line that is damaged, or that is not a record of this stream."""
    record = decode_object(text)
    if record is None or RESOURCES[resource].key not in record:
        return None
    owner = record["id"] if resource in AREA_RESOURCES else record.get("_area")
    return record if area_id in (INSTANCE, owner) else None


def compute_hash(text: bytes) -> int:
    return xxh3_64_intdigest(text) - 2**63  # SQLite stores signed integers


def get_record_key(resource: str, record: Record) -> str:
    declaration = RESOURCES[resource]
    key = record[declaration.key]
    return f"{record.get('_parent')} {key}" if declaration.is_key_per_parent else str(key)


def get_record_parent(resource: str, record: Record) -> str | None:
    return " ".join(record.get("parent_ids") or ()) if resource == "commits" else record.get("_parent")


def hash_volatile_fields(resource: str, record: Record) -> int:
    return compute_hash(orjson.dumps([record.get(name) for name in VOLATILE_FIELDS[resource]]))


def create_line(resource: str, record: Record) -> Line:
    text = encode_record(record)
    volatile_hash = hash_volatile_fields(resource, record) if resource in VOLATILE_FIELDS else None
    key, parent = get_record_key(resource, record), get_record_parent(resource, record)
    return Line(key, parent, compute_hash(text), volatile_hash, text)


def find_user_references(resource: str, text: bytes) -> UserReferences:
    """Return the numeric id and, where the reference has it, the username of each user that these lines refer to."""
    declaration = RESOURCES[resource]
    if declaration.is_raw or not (declaration.step == "resources" or declaration.is_optional):
        return set()
    return set((REST_USER_REFERENCE if declaration.fields else GRAPHQL_USER_REFERENCE).findall(text))


def read_lines(path: Path, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Yield the lines between two byte offsets. A missing file has none."""
    try:
        file = path.open("rb")
    except FileNotFoundError, NotADirectoryError:
        return
    with file:
        position = file.seek(start)
        if end is None:
            yield from file
        while end is not None and position < end and (text := file.readline(end - position)):
            position += len(text)
            yield text


def measure_file(path: Path, start: int = 0, end: int | None = None) -> FileState:
    """Return the size and checksum without parsing a line. Every line is counted as a record."""
    state = EMPTY_FILE
    for lines in batched(read_lines(path, start, end), 1000, strict=False):
        state = state.add_lines(sum(map(len, lines)), len(lines), len(lines), sum(map(compute_hash, lines)))
    return state
