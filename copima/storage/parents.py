"""The parents that a per-parent endpoint is requested for, such as the jobs whose logs are stored."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import orjson

from copima.gitlab.resources import REST_SOURCES, RestSource
from copima.records import Record, get_area_type
from copima.storage.lines import compute_hash
from copima.streams import StreamKey


class Parent(NamedTuple):
    id: str
    source: RestSource
    # The values that the request depends on. It is repeated when their hash changes.
    values: Record

    @property
    def hash(self) -> int:
        return compute_hash(orjson.dumps(self.values))


def iterate_parents(
    stream: StreamKey,
    read_records: Callable[[StreamKey], Iterable[Record]],
    resolve_values: Callable[[Record], Record | None] = lambda values: values,
) -> Iterator[Parent]:
    """Yield each parent of the stream once. `resolve_values` completes a parent's values, or omits the parent."""
    seen_ids = set[str]()
    for source in REST_SOURCES.values():
        declaration = source.endpoint.parent
        if (
            declaration
            and source.resource.name == stream.resource
            and source.endpoint.owner == get_area_type(stream.area_id)
        ):
            for resource in declaration.resources:
                for record in read_records(StreamKey(stream.area_id, resource)):
                    for values in filter(None, map(resolve_values, declaration.extract_parents(record))):
                        if values["id"] not in seen_ids:
                            seen_ids.update(() if declaration.is_unique else [values["id"]])
                            yield Parent(values["id"], source, values)
