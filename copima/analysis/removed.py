"""The rows that the view `history` has for the groups and projects in @removed/."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from copima.analysis.outline import AreaLocation
from copima.gitlab.resources import AREA_RESOURCES
from copima.storage.layout import list_file_resources
from copima.storage.lines import decode_record, encode_record, get_record_key, read_lines
from copima.storage.paths import HISTORY, REMOVED_SUFFIX


def _get_file_path(root: Path, area: AreaLocation, resource: str) -> str:
    return f"{root}/{area.directory}/{resource}.jsonl{REMOVED_SUFFIX}"


def list_removed_files(root: Path, areas: Iterable[AreaLocation]) -> list[str]:
    return [_get_file_path(root, area, name) for area in areas for name in sorted(list_file_resources(area.id))]


def read_removed_history(root: Path, areas: Iterable[AreaLocation]) -> Iterator[bytes]:
    """Yield each area's history, and an entry per former record. The area's own record is in the root's history."""
    for area in areas:
        yield from read_lines(Path(_get_file_path(root, area, HISTORY)))
        for resource in sorted(list_file_resources(area.id) - {HISTORY, *AREA_RESOURCES}):
            lines = read_lines(Path(_get_file_path(root, area, resource)))
            records = filter(None, (decode_record(text, area.id, resource) for text in lines))
            for record in {get_record_key(resource, record): record for record in records}.values():
                yield encode_record(
                    {"resource": resource, "change": "gone", "seenAt": area.removed_at, "record": record}
                )
