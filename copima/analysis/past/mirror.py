"""A reader of the records and areas that a mirror had at an earlier time."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from copima.analysis.past.timeline import PointInTime, find_point_in_time
from copima.analysis.past.versions import VersionFinder
from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE, Record
from copima.storage.closed_gaps import read_closed_gaps
from copima.storage.gaps import GapLine, read_gap_file
from copima.storage.lines import get_record_key
from copima.storage.manifest import Manifest
from copima.storage.reader import MirrorReader, open_committed_mirror
from copima.storage.state import AreaState, FileState, MirrorState, StoredGap, StreamState
from copima.streams import StreamKey


class PastRecords:
    def __init__(self, mirror: MirrorReader, point: PointInTime, versions: VersionFinder | None = None) -> None:
        self.mirror, self.point, self.versions = mirror, point, versions or VersionFinder(mirror)
        # By stream: the records whose version of that time is no longer stored.
        self.lost_counts = Counter[StreamKey]()

    def list_changed_areas(self, resource: str) -> list[str]:
        return self.versions.list_changed_areas(resource, self.point.sequence)

    def read_changed_records(self, stream: StreamKey) -> dict[str, Record | None]:
        """Return the earlier version of each record of `stream` that has changed since, or None if it did not exist."""
        changes = self.versions.find_changes(stream, self.point.sequence)
        keys_by_hash = {each.old_hash: key for key, each in changes.items() if each.old_hash is not None}
        records = self.versions.read_versions(stream, keys_by_hash)
        self.lost_counts[stream] = len(keys_by_hash) - len(records)
        return dict.fromkeys(changes) | {keys_by_hash[line_hash]: record for line_hash, record in records.items()}

    def read_records(self, stream: StreamKey) -> dict[str, Record | None]:
        """Return the result of `read_changed_records`, plus the unchanged records of `stream`."""
        records = self.mirror.iterate_records(stream) if stream.area_id in self.mirror.state.areas else ()
        return {get_record_key(stream.resource, each): each for each in records} | self.read_changed_records(stream)

    @cached_property
    def area_paths(self) -> dict[str, str]:
        """The path of each area that the mirror had, by id."""
        paths = {area.id: area.path for area in self.mirror.state.areas.values()}
        for resource in AREA_RESOURCES:
            for area_id, record in self.read_changed_records(StreamKey(INSTANCE, resource)).items():
                if record:
                    paths[area_id] = str(record.get("fullPath"))
                else:
                    paths.pop(area_id, None)
        return paths

    def list_gaps(self) -> list[GapLine]:
        timestamp, root = self.point.timestamp, self.mirror.root
        closed_gaps = [closed_gap.gap for closed_gap in read_closed_gaps(root) if closed_gap.closed_at > timestamp]
        gaps = [gap for gap in (*read_gap_file(root), *closed_gaps) if gap.seen_at <= timestamp]
        return [replace(gap, full_path=self.area_paths.get(_get_subject(gap)) or None) for gap in gaps]


def _get_subject(gap: GapLine) -> str:
    return gap.area_id or (gap.key if gap.resource in AREA_RESOURCES else None) or INSTANCE


def restore_manifest(manifest: Manifest, point: PointInTime) -> Manifest:
    """Return `manifest` as of `point`, except the account and options: the run log omits those as identifying."""
    return replace(manifest, **point.manifest_fields)


def describe_lost_versions(count: int) -> list[str]:
    cause = "They were purged, or another program has changed the mirror's files"
    return [f"The result lacks {count:,} records whose version of that time is not stored. {cause}."] if count else []


class PastMirror(MirrorReader):
    """The mirror at an earlier time. `state` has its areas, gaps and record counts. Do not read the files it lists."""

    def __init__(self, root: Path, time: datetime) -> None:
        mirror = open_committed_mirror(root)
        point = find_point_in_time(root, mirror.state.header, mirror.manifest, time)
        self._records = PastRecords(mirror, point)
        super().__init__(root, restore_manifest(mirror.manifest, point), self._restore_state())

    @property
    def warnings(self) -> list[str]:
        return [*self._records.point.warnings, *describe_lost_versions(self._records.lost_counts.total())]

    def iterate_records(self, stream: StreamKey) -> Iterator[Record]:
        return filter(None, self._records.read_records(stream).values())

    def _restore_state(self) -> MirrorState:
        records, current_state = self._records, self._records.mirror.state
        current_areas = {area.id: area for area in current_state.removed_areas} | current_state.areas
        areas = [
            replace(area, path=path, is_removed=False, streams=self._restore_streams(area))
            for area_id, path in records.area_paths.items()
            for area in [current_areas.get(area_id) or AreaState(area_id)]
        ]
        state = MirrorState(current_state.header, areas)
        for gap in records.list_gaps():
            if (area_id := gap.area_id or INSTANCE) in state.areas:
                stored_gap = StoredGap(gap.reason, gap.detail, gap.seen_at, gap.key, gap.code)
                state.get_stream(area_id, gap.resource).add_gap(stored_gap)
        return state

    def _restore_streams(self, area: AreaState) -> dict[str, StreamState]:
        point, streams = self._records.point, {}
        for resource, stream in area.streams.items():
            if point.coverage is None or resource in point.coverage or resource in AREA_RESOURCES:
                changes = self._records.versions.find_changes(StreamKey(area.id, resource), point.sequence).values()
                count = 0 if area.is_removed else stream.file.record_count
                count += sum((change.old_hash is not None) - (change.new_hash is not None) for change in changes)
                was_fetched = point.coverage is None or point.coverage.get(resource, {}).keys() != {"never_fetched"}
                views = stream.views if was_fetched else ()
                streams[resource] = StreamState(FileState(count, count, count), views)
        return streams
