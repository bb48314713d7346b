"""Sends groups and projects through the user's pipelines and hooks before they get a directory.

They are sent level by level, so that nothing below a rejected group is sent at all.
"""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby

import msgspec
import orjson

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue, Task
from copima.core.transports import LocalTask
from copima.gitlab.areas import AreaInfo
from copima.gitlab.resources import get_area_resource
from copima.gitlab.resources.selections import UNSTORED_FIELDS
from copima.planning.scope import list_ancestors
from copima.records import INSTANCE, Gap, Record
from copima.steps.areas.lookups import NAMESPACE
from copima.steps.base import Handlers
from copima.streams import StreamKey

AREAS_PER_BATCH = 1000
DROPPED, FAILED = "dropped", "failed"


class FilterAreas(LocalTask, frozen=True):
    chunk_index: int
    chunk_count: int

    @property
    def stream(self) -> StreamKey:
        return StreamKey(INSTANCE, "projects")


class AreaFilter:
    def __init__(self, staging: StagingStore) -> None:
        self._staging = staging
        self.handlers = Handlers(local={FilterAreas: self._send_chunk})

    def create_tasks(self, areas: Iterable[AreaInfo]) -> Iterator[Task]:
        levels = groupby(sorted(areas, key=lambda area: area.path.count("/")), lambda area: area.path.count("/"))
        chunks = [chunk for _, level in levels for chunk in batched(level, AREAS_PER_BATCH, strict=False)]
        self._staging.put_values(
            StagedValue(NAMESPACE, "chunk", str(index), body=orjson.dumps({area.id: area.path for area in chunk}))
            for index, chunk in enumerate(chunks)
        )
        if chunks:
            yield FilterAreas(0, len(chunks))

    def reject_areas(self, area_ids: Iterable[str]) -> None:
        self._staging.put_values(StagedValue(NAMESPACE, "rejected", area_id, DROPPED) for area_id in area_ids)

    def get_rejections(self) -> dict[str, str]:
        """Return DROPPED or FAILED by area id."""
        return self._staging.get_values(NAMESPACE, "rejected")

    def list_gaps(self) -> list[Gap]:
        return [msgspec.json.decode(body, type=Gap) for body in self._staging.iterate_bodies(NAMESPACE, "filter gap")]

    def add_records(self, area_ids: Iterable[str], batch: ResponseBatch) -> None:
        """Add the record of each of `area_ids` to `batch`, as modified by any pipelines and hooks that have run."""
        area_ids = list(area_ids)
        filtered = self._staging.get_bodies(NAMESPACE, "filtered", area_ids)
        fetched = self._staging.get_bodies(NAMESPACE, "area", (each for each in area_ids if each not in filtered))
        for area_id in area_ids:
            record = orjson.loads(filtered[area_id]) if area_id in filtered else _decode_record(fetched[area_id])
            batch.add_record(StreamKey(INSTANCE, get_area_resource(area_id)), record)

    def _send_chunk(self, task: FilterAreas, batch: ResponseBatch) -> None:
        (body,) = self._staging.get_bodies(NAMESPACE, "chunk", [str(task.chunk_index)]).values()
        paths: dict[str, str] = orjson.loads(body)
        rejected_paths = self._staging.get_values(NAMESPACE, "rejected path")
        rejections = {
            area_id: rejected_paths[ancestor]
            for area_id, path in paths.items()
            for ancestor in list_ancestors(path)[:-1]
            if ancestor in rejected_paths
        }
        self.add_records((area_id for area_id in paths if area_id not in rejections), batch)
        batch.after_filtering = lambda result: _stage_results(result, paths, rejections)
        if task.chunk_index + 1 < task.chunk_count:
            batch.next_tasks.append(task.create_follow_up(chunk_index=task.chunk_index + 1))


def _decode_record(body: bytes) -> Record:
    return {name: value for name, value in orjson.loads(body).items() if name not in UNSTORED_FIELDS}


def _stage_results(batch: ResponseBatch, paths: dict[str, str], rejections: dict[str, str]) -> None:
    rejections |= {record["id"]: DROPPED for dropped_batch in batch.dropped_batches for record in dropped_batch.records}
    rejections |= {str(gap.key): FAILED for gap in batch.gaps}
    records = (record for record_batch in batch.record_batches for record in record_batch.records)
    batch.staged_values += [
        *(StagedValue(NAMESPACE, "filtered", record["id"], body=orjson.dumps(record)) for record in records),
        *(StagedValue(NAMESPACE, "filter gap", str(gap.key), body=msgspec.json.encode(gap)) for gap in batch.gaps),
        *(StagedValue(NAMESPACE, "rejected", area_id, cause) for area_id, cause in rejections.items()),
        *(StagedValue(NAMESPACE, "rejected path", paths[key].lower(), cause) for key, cause in rejections.items()),
    ]
    batch.record_batches, batch.dropped_batches, batch.gaps = [], [], []
