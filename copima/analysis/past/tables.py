"""The cached table of a resource at an earlier time: the current table's base, and a delta that undoes the changes."""

from collections.abc import Iterator

import msgspec

from copima.analysis.chunks import ChunkWriter
from copima.analysis.columns import AREA_COLUMN, AREA_PATH_COLUMN, GAPS_VIEW
from copima.analysis.outline import MirrorOutline, compute_state_hash, hash_values
from copima.analysis.past.mirror import PastRecords
from copima.analysis.past.timeline import PointInTime
from copima.analysis.references import REFERENCES, collect_alternative_ids
from copima.analysis.rows import ROW_HASH, ROW_HASH_BITS, RowContext, RowEncoder, compute_row_id, encode_deletion
from copima.analysis.tables import Part, TableIndex, TableStore, quote_literal
from copima.gitlab.resources import AREA_RESOURCES
from copima.records import Record
from copima.storage.lines import encode_record
from copima.storage.paths import HISTORY
from copima.storage.reader import open_committed_mirror
from copima.streams import StreamKey

# The prefix of each table's name. No view's name contains a hyphen.
PAST_PREFIX = "past-"


class PastTables:
    def __init__(self, outline: MirrorOutline, store: TableStore, point: PointInTime) -> None:
        self._outline, self._store, self._point = outline, store, point
        self._records: PastRecords | None = None
        self._state_hash = 0

    def update_table(self, view: str, current: TableIndex) -> TableIndex:
        name, state_hash = PAST_PREFIX + view, compute_state_hash(self._outline.root)
        input_hash = hash_values(self._point.timestamp, current.list_parts(), state_hash)
        index = self._store.read_index(name, current.signature)
        if index.base and index.input_hash == input_hash:
            return index
        # The log must be at least as new as `current`, which a running crawl can have changed.
        if not self._records or state_hash != self._state_hash:
            self._records = PastRecords(open_committed_mirror(self._outline.root), self._point)
            self._state_hash = state_hash
        index = TableIndex(current.signature, input_hash=input_hash)
        if view not in (HISTORY, GAPS_VIEW):
            index.base, index.delta, index.version = current.base, current.delta, current.version
        self._store.apply_changes(name, index, self._write_changes(view, current, self._records))
        index.lost_row_count = sum(n for stream, n in self._records.lost_counts.items() if stream.resource == view)
        self._store.write_index(name, index)
        return index

    def _write_changes(self, view: str, current: TableIndex, records: PastRecords) -> list[Part]:
        if view == HISTORY:
            return [self._store.write_part(PAST_PREFIX + view, self._select_history(current, records))]
        with ChunkWriter(self._store, view, PAST_PREFIX + view) as writer:
            for row in _encode_gaps(records) if view == GAPS_VIEW else _encode_changed_rows(view, records):
                writer.write_row(row)
        return writer.parts

    def _select_history(self, current: TableIndex, records: PastRecords) -> str:
        paths = (
            f"{quote_literal(msgspec.json.encode(_find_moved_areas(records)).decode())}::JSON::MAP(VARCHAR, VARCHAR)"
        )
        path_hash = f"if(moved.key NOTNULL, hash(moved.value) >> {64 - ROW_HASH_BITS}, 0)::BIGINT"
        return f"""
            SELECT history.* REPLACE (
                coalesce(moved.value, {AREA_PATH_COLUMN}) AS {AREA_PATH_COLUMN},
                xor({ROW_HASH}, {path_hash}) AS {ROW_HASH}
            )
            FROM ({self._store.build_query(current)}) AS history
            LEFT JOIN (SELECT unnest(map_entries({paths}), recursive := true)) AS moved ON moved.key = {AREA_COLUMN}
            WHERE seenAt <= {quote_literal(self._point.timestamp)}
        """


def _find_moved_areas(records: PastRecords) -> dict[str, str]:
    """Return the earlier path of each area that has since been moved or removed."""
    areas = records.mirror.state.areas
    return {key: path for key, path in records.area_paths.items() if key not in areas or areas[key].path != path}


def _encode_gaps(records: PastRecords) -> Iterator[bytes]:
    encoder, context = RowEncoder(GAPS_VIEW), RowContext("", "", {})
    for number, gap in enumerate(msgspec.to_builtins(records.list_gaps())):
        yield encoder.encode_row(gap, context, number, 0)


def _encode_changed_rows(view: str, records: PastRecords) -> Iterator[bytes]:
    encoder = RowEncoder(view)
    # A row also depends on its area's path, and on the records that decide the model of a reference.
    affected_ids = set() if view in AREA_RESOURCES else set(_find_moved_areas(records))
    for resource, _ in filter(None, (each.alternative for each in REFERENCES.get(view, ()))):
        affected_ids.update(records.list_changed_areas(resource))
    for area_id in sorted({*affected_ids, *records.list_changed_areas(view)}):
        read_records = records.read_records if area_id in affected_ids else records.read_changed_records
        if versions := read_records(StreamKey(area_id, view)):
            yield from _encode_area_rows(encoder, view, area_id, versions, records)


def _encode_area_rows(
    encoder: RowEncoder, view: str, area_id: str, versions: dict[str, Record | None], records: PastRecords
) -> Iterator[bytes]:
    def read_lines(resource: str) -> Iterator[bytes]:
        return map(encode_record, filter(None, records.read_records(StreamKey(area_id, resource)).values()))

    context = RowContext(area_id, records.area_paths.get(area_id, ""), collect_alternative_ids(view, read_lines))
    for key, record in versions.items():
        row_id = compute_row_id(area_id, key)
        yield encoder.encode_row(record, context, row_id, 0) if record else encode_deletion(row_id)
