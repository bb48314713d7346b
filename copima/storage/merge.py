"""Copies mirrors that hold different areas into a new one. None of them is changed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson
from msgspec.structs import replace

from copima.exceptions import UsageError
from copima.records import INSTANCE
from copima.storage.evidence import read_evidence, write_evidence
from copima.storage.layout import list_file_resources
from copima.storage.lines import decode_object, decode_record, get_record_key, measure_file, read_lines
from copima.storage.paths import DAMAGED_SUFFIX, FILES_DIRECTORY, HISTORY
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState, Checkpoint, MirrorState, StateHeader, StreamState, StreamView
from copima.streams import StreamKey
from copima.utils import filesystem

REMEDY = "Copy the whole shard again, or crawl it again."


class MirrorMerger:
    """Merges shards. Only the files that a shard's state lists are copied, which excludes stale files."""

    def __init__(self, shards: Sequence[MirrorReader], root: Path, header: StateHeader) -> None:
        self._shards, self._root, self.state = shards, root, MirrorState(header)
        self._checkpoints: list[tuple[StreamState, StreamView, Checkpoint]] = []

    def merge_shards(self) -> None:
        owners: dict[str, MirrorReader] = {}
        for shard in self._shards:
            for area in (area for area in shard.state.areas.values() if area.id != INSTANCE):
                for claim in (area.id, area.directory.lower()):
                    if (owner := owners.setdefault(claim, shard)) is not shard:
                        raise UsageError(
                            f"Both {owner.root} and {shard.root} hold {area.path}. If a group or project has taken "
                            "another's path, crawl the shards again. If one of these directories held another crawl "
                            "before, crawl that shard into an empty directory."
                        )
                self._copy_area(shard, area)
            for area in shard.state.removed_areas:
                if not os.path.lexists(self._root / area.directory):
                    _copy_tree(shard.root / area.directory, self._root / area.directory)
                    self.state.removed_areas.append(
                        AreaState(area.id, area.path, area.directory, area.created_at, True)
                    )
        for resource in dict.fromkeys(name for shard in self._shards for name in shard.state.areas[INSTANCE].streams):
            self._merge_flat_stream(StreamKey(INSTANCE, resource))
        self.state.set_checkpoints(self._checkpoints)

    def _copy_area(self, shard: MirrorReader, area: AreaState) -> None:
        self.state.areas[area.id] = AreaState(area.id, area.path, area.directory, area.created_at)
        source, target = shard.get_directory(area.id), self._root / area.directory
        for resource, stream in area.streams.items():
            key = StreamKey(area.id, resource)
            _require_intact_file(shard, key)
            self._copy_views(shard, stream, merged := self.state.get_stream(*key))
            merged.file, merged.gaps = stream.file, stream.gaps
            write_evidence(self._root, key, read_evidence(shard.root, key))
        names = {
            f"{resource}.jsonl"
            for resource in list_file_resources(area.id)
            if shard.state.get_file(area.id, resource).size
        }
        for path in source.glob("*"):
            is_content = path.name.startswith("@") or (path.name == FILES_DIRECTORY and "files" in area.streams)
            if path.name in names or path.name.endswith(DAMAGED_SUFFIX) or is_content:
                _copy_tree(path, target / path.name)

    def _copy_views(self, shard: MirrorReader, stream: StreamState, merged: StreamState) -> None:
        for view in stream.views:
            context_id = self.state.get_context_id(shard.state.get_context(view))
            merged.set_view(new_view := replace(view, context_id=context_id, checkpoint_id=0))
            self._checkpoints.append((merged, new_view, shard.state.get_checkpoint(view)))

    def _merge_flat_stream(self, key: StreamKey) -> None:
        merged = self.state.get_stream(*key)
        streams = [(shard, stream) for shard in self._shards if (stream := shard.state.find_stream(*key))]
        for shard, stream in streams:
            _require_intact_file(shard, key)
            for gap in stream.list_gaps():
                merged.add_gap(gap)
        paths = [shard.get_file_path(key) for shard, stream in streams if stream.file.size]
        if paths:
            with filesystem.open_private(target := self._root / paths[0].name) as file:
                file.writelines(_merge_histories(paths) if key.resource == HISTORY else _merge_records(paths, key))
            merged.file = measure_file(target)
        # The first shard lists the users. Its evidence holds for the merged list only if one account made all shards.
        first_shard, first = streams[0]
        self._copy_views(first_shard, first, merged)
        accounts = {shard.state.get_context(view).account for shard, stream in streams for view in stream.views}
        if len(accounts) > 1 or any(view.evidence != "all" for _, stream in streams for view in stream.views):
            self._checkpoints = [
                (stream, replace(view, evidence="unknown") if stream is merged else view, checkpoint)
                for stream, view, checkpoint in self._checkpoints
            ]


def _require_intact_file(shard: MirrorReader, key: StreamKey) -> None:
    """Raise UsageError if the file of `key` differs from the state, as after a truncated copy between machines."""
    expected, path = shard.state.get_file(*key), shard.get_file_path(key)
    if expected.size and not (actual := measure_file(path)).has_same_content(expected):
        fault = "is missing" if not actual.size else f"has {actual.size:,} bytes, not {expected.size:,}"
        raise UsageError(f"{path} {'differs from its checksum' if actual.size == expected.size else fault}. {REMEDY}")


def _copy_tree(source: Path, target: Path) -> None:
    if source.is_symlink() or not (source.is_dir() or source.is_file()):
        raise UsageError(f"{source} is a link or a device, which no crawl writes. Remove it.")
    if source.is_dir():
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in source.iterdir():
            _copy_tree(path, target / path.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        filesystem.open_private(target, "xb").close()
        shutil.copyfile(source, target)


def _merge_histories(paths: list[Path]) -> Iterator[bytes]:
    """Yield the history lines without duplicates. Several shards log the same user change, at different times."""
    earlier_changes: set[bytes] = set()
    for path in paths:
        changes = set()
        for text in read_lines(path):
            entry = decode_object(text)
            changes.add(change := orjson.dumps(entry | {"seenAt": None}) if entry else text)
            if change not in earlier_changes:
                yield text
        earlier_changes |= changes


def _merge_records(paths: list[Path], key: StreamKey) -> Iterator[bytes]:
    """Yield the merged records. Of duplicates, keep the one with the most values: shards' accounts may differ."""
    best: dict[str, tuple[int, int, int]] = {}
    for file_index, path in enumerate(paths):
        for line_index, text in enumerate(read_lines(path)):
            if (record := decode_record(text, *key)) is None:
                raise UsageError(f"{path} is damaged at line {line_index + 1}. {REMEDY}")
            rank = (sum(value is not None for value in record.values()), -file_index, line_index)
            record_key = get_record_key(key.resource, record)
            best[record_key] = max(rank, best.get(record_key, rank))
    selected = {(-negative_index, line_index) for _, negative_index, line_index in best.values()}
    for file_index, path in enumerate(paths):
        yield from (text for line_index, text in enumerate(read_lines(path)) if (file_index, line_index) in selected)
