"""Updates the stored files when a user's hook or pipeline drops a record."""

from collections.abc import Iterator
from contextlib import suppress

from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES, get_parent_resources, get_stored_resources
from copima.records import Record
from copima.storage.lines import get_record_key
from copima.storage.mirror import Mirror
from copima.storage.parents import iterate_parents
from copima.storage.paths import require_relative_path
from copima.streams import StreamKey


def delete_content(mirror: Mirror, stream: StreamKey, record: Record) -> None:
    """Delete the file that was downloaded for a record which is not stored, and the directories that become empty."""
    if RESOURCES[stream.resource].is_raw and (name := record.get("_file")):
        require_relative_path(name)
        path = mirror.get_directory(stream.area_id) / name
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            path.unlink()
        with suppress(OSError):
            for directory in path.parents[: name.count("/")]:
                directory.rmdir()


def drop_stored_children(mirror: Mirror) -> None:
    """Mark the stored children of dropped records as dropped, whether or not this crawl fetches their resource."""
    streams = mirror.index.list_streams_with_dropped_lines()
    while streams:
        area_id, resource = streams.pop()
        for name in (name for name in get_stored_resources(area_id) if resource in get_parent_resources(name)):
            child = StreamKey(area_id, name)
            if mirror.state.get_file(*child).size and mirror.index.mark_children_dropped(
                child, _list_dropped_parents(mirror, child)
            ):
                streams.append(child)


def _list_dropped_parents(mirror: Mirror, child: StreamKey) -> set[str]:
    streams = [StreamKey(child.area_id, resource) for resource in get_parent_resources(child.resource)]
    dropped_keys = {key: {row.key for row in mirror.index.iterate_rows(key) if row.hash is None} for key in streams}
    if child.resource in PARENT_RESOURCES:
        return set[str]().union(*dropped_keys.values())

    def list_parent_ids(*, is_dropped: bool) -> set[str]:
        def read_records(key: StreamKey) -> Iterator[Record]:
            records = mirror.iterate_records(key)
            return (each for each in records if (get_record_key(key.resource, each) in dropped_keys[key]) == is_dropped)

        return {parent.id for parent in iterate_parents(child, read_records)}

    # Several records can link to one attachment.
    return list_parent_ids(is_dropped=True) - list_parent_ids(is_dropped=False)
