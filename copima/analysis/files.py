"""Keeps the cached table of each resource equal to the mirror's files.

A file is read if its size or times have changed. Only its new lines are parsed, so an update costs about as much as the
change. The files are the source, not the change log, which lacks manual edits and is absent in a mirror of format 1.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_intdigest

from copima.analysis.chunks import ChunkWriter
from copima.analysis.columns import AREA_COLUMN, GAPS_VIEW, get_view_columns
from copima.analysis.outline import AreaLocation, MirrorOutline, compute_file_version, hash_values
from copima.analysis.references import REFERENCES, collect_alternative_ids
from copima.analysis.removed import list_removed_files, read_removed_history
from copima.analysis.rows import LINE_HASH, ROW_ID, RowContext, RowEncoder, compute_row_id, encode_deletion
from copima.analysis.tables import TableIndex, TableStore, format_value_list, list_changed_areas
from copima.exceptions import CopimaError
from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE, get_area_type
from copima.storage.layout import list_file_resources
from copima.storage.lines import decode_object, get_record_key, read_lines
from copima.storage.paths import HISTORY

# Increase this when a line is converted into a different row.
ROW_FORMAT_VERSION = 1
ROOT_ONLY_VIEWS = (*AREA_RESOURCES, GAPS_VIEW)
# The cached rows of this many areas are held in memory at once.
AREAS_PER_LOOKUP = 1000


class FileTables:
    def __init__(self, outline: MirrorOutline, store: TableStore) -> None:
        self._outline, self._store, self._root = outline, store, outline.root
        self._removed_areas: dict[str, list[AreaLocation]] = defaultdict(list)
        for area in outline.removed_areas:
            self._removed_areas[area.id].append(area)
        self._directory_times: dict[str, int] = {}
        # By view: the files that the mirror's state lists, but that do not exist.
        self.missing_files: dict[str, list[str]] = {}

    def update_table(self, view: str) -> TableIndex:
        signature = hash_values(ROW_FORMAT_VERSION, get_view_columns(view), repr(REFERENCES.get(view)))
        index = self._store.read_index(view, signature)
        areas = {area.id: area for area in self._list_areas(view)}
        area_hashes, empty_directories = self._scan_files(view, areas, index)
        missing_ids = empty_directories.keys() & self._outline.list_stored_area_ids(view)
        self.missing_files[view] = sorted(_get_file_name(areas[area_id], view) for area_id in missing_ids)
        if not index.base or (area_hashes, empty_directories) != (index.area_hashes, index.empty_directories):
            changed_ids = list_changed_areas(index.area_hashes, area_hashes)
            index.area_hashes, index.empty_directories = area_hashes, empty_directories
            if changed_ids or not index.base:
                with ChunkWriter(self._store, view, view) as writer:
                    self._write_changes(view, index, changed_ids, areas, writer)
                self._store.apply_changes(view, index, writer.parts)
            self._store.write_index(view, index)
        return index

    def _list_areas(self, view: str) -> list[AreaLocation]:
        """Return the areas of `view`. A group's rollups and an area's own record are copies, and are excluded."""
        areas = self._outline.areas
        if view in ROOT_ONLY_VIEWS:
            return [area for area in areas if area.id == INSTANCE]
        if view == HISTORY:
            return list(({area.id: area for area in self._outline.removed_areas} | {a.id: a for a in areas}).values())
        sample_ids = (INSTANCE, "gid://gitlab/Group/1", "gid://gitlab/Project/1")
        area_types = {get_area_type(area_id) for area_id in sample_ids if view in list_file_resources(area_id)}
        return [area for area in areas if get_area_type(area.id) in area_types]

    def _scan_files(
        self, view: str, areas: dict[str, AreaLocation], index: TableIndex
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Return the input hash of each area that has a file for `view`, and the directory time of the others."""
        area_hashes, empty_directories, now_ns = {}, {}, time.time_ns()
        lookup_resources = [each.alternative[0] for each in REFERENCES.get(view, ()) if each.alternative]
        for area in areas.values():
            # Creating a file changes its directory, so one call to stat serves all the views that an area lacks.
            known_time = index.empty_directories.get(area.id)
            if view == HISTORY and area.id in self._removed_areas:
                paths = [self._find_path(area, view), *list_removed_files(self._root, self._removed_areas[area.id])]
                versions = [(stat := _stat_path(path)) and compute_file_version(stat, now_ns) for path in paths]
                area_hashes[area.id] = hash_values(area.path, self._removed_areas[area.id], versions)
            elif known_time and known_time == self._get_directory_time(area, now_ns):
                empty_directories[area.id] = known_time
            elif stat := self._stat_file(area, view):
                lookup_stats = [self._stat_file(area, resource) for resource in lookup_resources]
                versions = [each and compute_file_version(each, now_ns) for each in (stat, *lookup_stats)]
                area_hashes[area.id] = hash_values(area.path, versions)
            else:
                empty_directories[area.id] = self._get_directory_time(area, now_ns)
        return area_hashes, empty_directories

    def _get_directory_time(self, area: AreaLocation, now_ns: int) -> int:
        """Return the change time of the directory of `area`, or 0 if it cannot prove that there was no change."""
        if (changed_at := self._directory_times.get(area.id)) is None:
            stat = _stat_path(f"{self._root}/{area.directory}")
            is_reliable = stat and not compute_file_version(stat, now_ns)[-1] and not self._outline.unfinished_renames
            changed_at = self._directory_times[area.id] = stat.st_ctime_ns if stat and is_reliable else 0
        return changed_at if os.name == "posix" else 0

    def _stat_file(self, area: AreaLocation, view: str) -> os.stat_result | None:
        return _stat_path(self._find_path(area, view))

    def _find_path(self, area: AreaLocation, view: str) -> str:
        name = _get_file_name(area, view)
        earlier_name = self._outline.unfinished_renames.get(name)
        return f"{self._root}/{earlier_name if earlier_name and not _stat_path(f'{self._root}/{name}') else name}"

    def _write_changes(
        self, view: str, index: TableIndex, changed_ids: list[str], areas: dict[str, AreaLocation], writer: ChunkWriter
    ) -> None:
        encoder = RowEncoder(view)
        current_names = {_get_file_name(areas[each], view) for each in index.area_hashes.keys() - set(changed_ids)}
        index.invalid_line_counts = {n: count for n, count in index.invalid_line_counts.items() if n in current_names}
        for area_id, cached_rows in self._iterate_cached_rows(view, index, changed_ids):
            row_ids: set[int] = set()
            if area_id in index.area_hashes:
                row_ids, invalid_count = self._write_new_rows(encoder, view, areas[area_id], cached_rows, writer)
                if invalid_count:
                    index.invalid_line_counts[_get_file_name(areas[area_id], view)] = invalid_count
            for row_id in set(cached_rows.values()) - row_ids:
                writer.write_row(encode_deletion(row_id))

    def _iterate_cached_rows(
        self, view: str, index: TableIndex, area_ids: list[str]
    ) -> Iterator[tuple[str, dict[int, int]]]:
        """Yield each area with the ids of its cached rows, by the hash of their lines."""
        owner = "''" if view in ROOT_ONLY_VIEWS else f"coalesce({AREA_COLUMN}, '')"
        for start in range(0, len(area_ids), AREAS_PER_LOOKUP):
            batch, rows = area_ids[start : start + AREAS_PER_LOOKUP], {}
            if index.base:
                query = (
                    f"SELECT {owner}, list({LINE_HASH}), list({ROW_ID}) FROM ({self._store.build_query(index)})"
                    f" WHERE {owner} IN {format_value_list(batch)} GROUP BY 1"
                )
                rows = {area_id: columns for area_id, *columns in self._store.db.execute(query).fetchall()}
            yield from ((area_id, dict(zip(*rows.pop(area_id, ()), strict=True))) for area_id in batch)

    def _write_new_rows(
        self, encoder: RowEncoder, view: str, area: AreaLocation, cached_rows: dict[int, int], writer: ChunkWriter
    ) -> tuple[set[int], int]:
        """Return the ids of the file's rows, and the number of its invalid lines."""
        alternative_ids = collect_alternative_ids(view, lambda name: read_lines(Path(self._find_path(area, name))))
        context = RowContext(area.id, area.path, alternative_ids)
        seed = hash_values(area.id, area.path, {model: sorted(ids) for model, ids in context.alternative_ids.items()})
        row_ids, invalid_count, repeat_counts = set[int](), 0, Counter[int]()
        # A key can repeat until the file is compacted, and then its last line is the current version.
        for text in self._read_lines_backward(area, view):
            line_hash = xxh3_64_intdigest(text, seed)
            if not encoder.has_key:
                repeat_counts[line_hash] += 1
                line_hash = hash_values(line_hash, repeat_counts[line_hash])
            if (row_id := cached_rows.get(line_hash)) is None:
                record = decode_object(text)
                if record is None or encoder.required_field not in record:
                    invalid_count += bool(text.strip())
                    continue
                row_id = compute_row_id(area.id, get_record_key(view, record) if encoder.has_key else line_hash)
                if row_id not in row_ids:
                    writer.write_row(encoder.encode_row(record, context, row_id, line_hash))
            row_ids.add(row_id)
        return row_ids, invalid_count

    def _read_lines_backward(self, area: AreaLocation, view: str) -> Iterator[bytes]:
        path = self._find_path(area, view)
        if view == HISTORY and area.id in self._removed_areas:
            yield from read_lines(Path(path))
            yield from read_removed_history(self._root, self._removed_areas[area.id])
            return
        try:
            with Path(path).open("rb") as file:
                yield from _iterate_lines_backward(file)
        except FileNotFoundError:
            raise CopimaError(f"{path} was moved while the mirror was being read. Run the command again.") from None


def _get_file_name(area: AreaLocation, view: str) -> str:
    return f"{area.directory}/{view}.jsonl" if area.directory else f"{view}.jsonl"


def _stat_path(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (a Path for each of 10,000 areas would take longer than the query)
    except FileNotFoundError, NotADirectoryError:
        return None


def _iterate_lines_backward(file: BinaryIO, block_size: int = 2**22) -> Iterator[bytes]:
    position, partial_line = file.seek(0, os.SEEK_END), b""
    while position:
        end, position = position, max(0, position - max(block_size, len(partial_line)))
        file.seek(position)
        partial_line, *lines = (file.read(end - position) + partial_line).split(b"\n")
        yield from filter(None, reversed(lines))
    yield partial_line
