"""The portable state: the output directory's metadata about its areas, streams and files.

A stream is one resource of one area. The state is saved as a snapshot, and `journal` holds the later changes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from copima.exceptions import UsageError
from copima.gitlab.resources.registry import register_stored_extensions
from copima.planning.access import AccessContext, FetchOptions
from copima.planning.saved import SavedScope
from copima.records import INSTANCE, GapCode, GapReason
from copima.storage.paths import REMOVED_SUFFIX, SNAPSHOT_FILE, require_relative_path
from copima.streams import NO_METADATA, StreamMetadata
from copima.utils import filesystem

FORMAT_VERSION = 2
CHECKSUM_MODULUS = 2**64
UNREADABLE_SNAPSHOT_ERRORS = (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError)


class FileState(Struct, frozen=True, array_like=True, gc=False):
    """The committed content of a file. `checksum` is the sum of the lines' hashes, so an append updates it."""

    size: int = 0
    line_count: int = 0
    record_count: int = 0
    checksum: int = 0

    @property
    def needs_compaction(self) -> bool:
        return self.line_count != self.record_count

    def has_same_content(self, other: FileState) -> bool:
        return (self.size, self.checksum) == (other.size, other.checksum)

    def add_lines(self, size: int, line_count: int, record_count: int, checksum: int) -> FileState:
        return FileState(
            self.size + size,
            self.line_count + line_count,
            self.record_count + record_count,
            (self.checksum + checksum) % CHECKSUM_MODULUS,
        )


EMPTY_FILE = FileState()


class Checkpoint(Struct, frozen=True, omit_defaults=True, gc=False):
    """When, and with which options, a stream was fetched. The streams of one crawl share a few of these."""

    attempted_at: str | None = None
    # On the server's clock: the start of the last full listing, and the time from which to request changes.
    refreshed_at: float | None = None
    watermark: float | None = None
    # The server's clock minus the local clock, in seconds, when `watermark` was taken.
    clock_offset: int = 0
    options: FetchOptions = FetchOptions()


class StreamView(Struct, frozen=True, omit_defaults=True, gc=False):
    """A stream as one access context has fetched it."""

    # Indexes into the header's `contexts` and `checkpoints`.
    context_id: int = 0
    checkpoint_id: int = 0
    # The view's bit in the index's `returned_by` and `owned_by` masks.
    bit: int = 1
    # False if the next crawl must list the stream in full.
    is_current: bool = True
    # Which stored records the context has returned: all of them, all but those in the evidence file, or unknown.
    evidence: Literal["all", "file", "unknown"] = "all"
    # The rows that the view returned, those of them that a hook dropped, and rows that the server counts but omits.
    returned_count: int = 0
    dropped_count: int = 0
    hidden_count: int = 0
    # The stored records that the view had never returned when it last listed the stream without a filter.
    unverified_count: int = 0
    metadata: StreamMetadata = NO_METADATA


class StoredGap(Struct, frozen=True, omit_defaults=True, gc=False):
    reason: GapReason
    detail: str
    seen_at: str
    key: str | None = None
    code: GapCode | None = None
    # The account that encountered the gap, or "" if none did, and the --since of that crawl.
    account: str = ""
    since: float | None = None


class StreamState(Struct, omit_defaults=True, gc=False):
    file: FileState = EMPTY_FILE
    views: tuple[StreamView, ...] = ()
    # By key and detail. None if there are no gaps, which saves a dictionary for most streams.
    gaps: dict[str, StoredGap] | None = None

    def list_gaps(self) -> list[StoredGap]:
        return list(self.gaps.values()) if self.gaps else []

    def add_gap(self, gap: StoredGap) -> None:
        """Add `gap`. An equal stored gap keeps its first timestamp."""
        self.gaps = gaps = self.gaps or {}
        previous = gaps.get(gap_id := f"{gap.key or ''} {gap.detail}")
        gaps[gap_id] = replace(gap, seen_at=previous.seen_at) if previous else gap

    def set_gaps(self, gaps: Iterable[StoredGap]) -> None:
        gaps, self.gaps = list(gaps), None
        for gap in gaps:
            self.add_gap(gap)

    def set_view(self, view: StreamView) -> None:
        others = [other for other in self.views if other.bit != view.bit]
        self.views = (*others, view) if others or view.metadata is not NO_METADATA else _share_view(view)


@lru_cache(4096)
def _share_view(view: StreamView) -> tuple[StreamView]:
    """Return an interned tuple of `view`, since most streams of a large mirror have equal views."""
    return (view,)


class AreaState(Struct, omit_defaults=True):
    """A group, a project or, with the id INSTANCE, the root of the mirror. Its identity is `id` with `created_at`."""

    id: str
    # The full path in the output, and the directory of the area's files, relative to the root.
    path: str = ""
    directory: str = ""
    created_at: str | None = None
    is_removed: bool = False
    streams: dict[str, StreamState] = field(default_factory=dict)

    def get_file_name(self, resource: str) -> str:
        """Return the path of the resource's file, relative to the root."""
        name = f"{resource}.jsonl{REMOVED_SUFFIX if self.is_removed else ''}"
        return f"{self.directory}/{name}" if self.directory else name

    def is_same_area(self, area_id: str, created_at: str | None) -> bool:
        return self.id == area_id and (not (created_at and self.created_at) or created_at == self.created_at)


class LogSegment(Struct, frozen=True, array_like=True):
    """One file of the change log, which holds the sequence numbers from `first_sequence` up to `next_sequence`."""

    first_sequence: int
    next_sequence: int
    file: FileState = EMPTY_FILE


class StateHeader(Struct, kw_only=True):
    format: int = FORMAT_VERSION
    id: str
    host: str
    pseudonym_fingerprint: str | None = None
    # Random, and replaced by every change. An index is valid for exactly one revision.
    revision: str = ""
    previous_revision: str = ""
    crawl_count: int = 0
    area_count: int = 0
    scope: SavedScope = field(default_factory=SavedScope)
    # The sealed creation time of each account that has crawled, which helps to recognize the instance.
    account_identities: dict[str, str] = field(default_factory=dict)
    # Each top-level namespace that a pseudonymized crawl has discovered: see `seal_namespace`.
    sealed_namespaces: list[str] = field(default_factory=list)
    has_rollups: bool = False
    # A crawl has run with hooks or item pipelines that can drop or modify records.
    has_record_hooks: bool = False
    # True until the change log lists every stored record: after a migration, a merge or the loss of the log.
    needs_log_baseline: bool = False
    # The checksums were computed from the files as they were found, and no crawl has checked them since.
    is_rebuilt: bool = False
    # A consumer with an earlier cursor may hold a key that was rewritten in the log, so it must read the feed again.
    min_feed_cursor: int = 0
    log_segments: list[LogSegment] = field(default_factory=list)
    # From this sequence number on, the log is contiguous, and it begins with every record that was stored before.
    log_start: int = 1
    contexts: list[AccessContext] = field(default_factory=list)
    checkpoints: dict[int, Checkpoint] = field(default_factory=lambda: {0: Checkpoint()})

    @property
    def last_sequence(self) -> int:
        return self.log_segments[-1].next_sequence - 1 if self.log_segments else 0


class MirrorState:
    def __init__(self, header: StateHeader, areas: Iterable[AreaState] = ()) -> None:
        self.header = header
        self.areas = {INSTANCE: AreaState(INSTANCE)}
        self.removed_areas: list[AreaState] = []
        for area in areas:
            require_relative_path(area.directory)
            if area.is_removed:
                self.removed_areas.append(area)
            else:
                self.areas[area.id] = area

    def find_stream(self, area_id: str, resource: str) -> StreamState | None:
        area = self.areas.get(area_id)
        return area.streams.get(resource) if area else None

    def get_stream(self, area_id: str, resource: str) -> StreamState:
        """Return the stream's state, which is created if the area has none for `resource`."""
        streams = self.areas[area_id].streams
        return streams.get(resource) or streams.setdefault(resource, StreamState())

    def get_file(self, area_id: str, resource: str) -> FileState:
        stream = self.find_stream(area_id, resource)
        return stream.file if stream else EMPTY_FILE

    def iterate_streams(self) -> Iterator[tuple[AreaState, str, StreamState]]:
        return ((area, name, stream) for area in self.areas.values() for name, stream in area.streams.items())

    def get_context_id(self, context: AccessContext) -> int:
        if context not in (contexts := self.header.contexts):
            contexts.append(context)
        return contexts.index(context)

    def get_context(self, view: StreamView) -> AccessContext:
        return self.header.contexts[view.context_id]

    def get_checkpoint(self, view: StreamView) -> Checkpoint:
        return self.header.checkpoints[view.checkpoint_id]

    def find_view(self, stream: StreamState | None, context: AccessContext) -> StreamView | None:
        return next((view for view in stream.views if self.get_context(view) == context), None) if stream else None

    def set_checkpoints(self, updates: Iterable[tuple[StreamState, StreamView, Checkpoint]]) -> None:
        """Store each view with its new checkpoint.

        A checkpoint reuses the id that most of its views had, if no other view still uses that id. An idle sync
        therefore changes the snapshot's header line and no area's line.
        """
        groups: dict[Checkpoint, list[tuple[StreamState, StreamView]]] = defaultdict(list)
        streams = (stream for area in (*self.areas.values(), *self.removed_areas) for stream in area.streams.values())
        use_counts = Counter(view.checkpoint_id for stream in streams for view in stream.views)
        for stream, view, checkpoint in updates:
            groups[checkpoint].append((stream, view))
            use_counts[view.checkpoint_id] -= 1
        old_table = self.header.checkpoints
        table = {number: each for number, each in old_table.items() if not number or use_counts[number] > 0}
        ids = {checkpoint: number for number, checkpoint in table.items()}
        next_id = max(old_table) + 1
        for checkpoint, members in sorted(groups.items(), key=lambda group: -len(group[1])):
            if (number := ids.get(checkpoint)) is None:
                number = Counter(view.checkpoint_id for _, view in members).most_common(1)[0][0]
                if number in table:
                    number, next_id = next_id, next_id + 1
                table[number] = checkpoint
            for stream, view in members:
                stream.set_view(replace(view, checkpoint_id=number))
        self.header.checkpoints = table

    def count_records(self) -> Counter[str]:
        """Return the number of records by resource. A group or project counts once, in the root's flat list."""
        counts: Counter[str] = Counter()
        for area, resource, stream in self.iterate_streams():
            if area.id == INSTANCE or resource not in ("groups", "projects"):
                counts[resource] += stream.file.record_count
        del counts["history"]
        return +counts


class _FormatVersion(Struct):
    format: int


def read_snapshot(root: Path) -> MirrorState | None:
    """Return the state from the snapshot in `root`, or None if that file is missing or corrupt."""
    try:
        with (root / SNAPSHOT_FILE).open("rb") as lines:
            header = _decode_header(root, lines.readline())
            areas = list(map(msgspec.json.Decoder(AreaState).decode, lines))
    except UNREADABLE_SNAPSHOT_ERRORS:
        return None
    views = {(v.context_id, v.checkpoint_id) for area in areas for s in area.streams.values() for v in s.views}
    is_consistent = all(context < len(header.contexts) and number in header.checkpoints for context, number in views)
    return MirrorState(header, areas) if is_consistent and len(areas) == header.area_count else None


def read_header(root: Path) -> StateHeader | None:
    """Read only the snapshot's first line. The journal changes neither the identity nor the scope in it."""
    try:
        with (root / SNAPSHOT_FILE).open("rb") as lines:
            return _decode_header(root, lines.readline())
    except UNREADABLE_SNAPSHOT_ERRORS:
        return None


def _decode_header(root: Path, text: bytes) -> StateHeader:
    require_known_format(root, msgspec.json.decode(text, type=_FormatVersion).format)
    header = msgspec.json.decode(text, type=StateHeader)
    register_stored_extensions(header.scope.extensions)
    return header


def write_snapshot(root: Path, state: MirrorState) -> None:
    areas = [*state.areas.values(), *state.removed_areas]
    state.header.area_count = len(areas)
    with filesystem.open_replacement(root / SNAPSHOT_FILE) as file:
        file.writelines(msgspec.json.encode(each) + b"\n" for each in (state.header, *areas))


def require_known_format(root: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{root} was written by a newer copima (format {version}). Upgrade copima.")
