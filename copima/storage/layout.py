"""Maps areas to directories from the files alone, for a mirror that has no portable state."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, get_area_resource, get_stored_resources
from copima.records import INSTANCE, Record, is_group
from copima.storage.lines import decode_object, decode_record, read_lines
from copima.storage.paths import (
    FILES_DIRECTORY,
    HISTORY,
    MOVING_DIRECTORY,
    REMOVED_DIRECTORY,
    REMOVED_SUFFIX,
    get_area_directory,
)
from copima.storage.state import AreaState


def list_file_resources(area_id: str) -> frozenset[str]:
    """Return the names of the record files that copima writes in an area's directory, without their suffix."""
    return get_stored_resources(area_id) | {HISTORY}


def find_areas(root: Path) -> list[AreaState]:
    """Return the groups and projects in the mirror, without their streams.

    A directory belongs to an area if the flat list, or else the record in it, gives the area that path. A user's copy
    under another name therefore belongs to no area. Symbolic links are followed only on the paths in the flat list.
    """
    listed = {
        record["id"]: _create_area(record, get_area_directory(record["fullPath"]))
        for resource in AREA_RESOURCES
        for text in read_lines(root / f"{resource}.jsonl")
        if (record := decode_record(text, INSTANCE, resource)) and isinstance(record.get("fullPath"), str)
    }
    candidates: dict[str, list[AreaState]] = defaultdict(list)
    for area in _scan_directories(root):
        candidates[area.id].append(area)
    areas = []
    for area_id in listed | candidates:
        expected = listed.get(area_id)
        owner = expected and read_directory_owner(root, expected.directory)
        if expected and owner and owner.id == area_id:
            areas.append(expected)
        elif len(found := candidates[area_id]) > 1:
            raise UsageError(
                f"Both {root / found[0].directory} and {root / found[1].directory} contain the records of {area_id}. "
                "Move the copy out of the mirror."
            )
        elif found:
            areas.append(found[0])
        elif expected and not owner:
            areas.append(expected)
    return [*areas, *_find_removed_areas(root)]


def _create_area(record: Record, directory: str, is_removed: bool = False) -> AreaState:
    path, created_at = record.get("fullPath") or "", record.get("createdAt")
    return AreaState(str(record["id"]), str(path), directory, created_at and str(created_at), is_removed)


def _scan_directories(root: Path) -> Iterator[AreaState]:
    def raise_error(error: OSError) -> None:
        if not str(error.filename).endswith("lost+found"):
            raise error

    for top, subdirectories, _ in os.walk(root, onerror=raise_error):
        directory = "/".join(Path(top).relative_to(root).parts)
        owner = read_directory_owner(root, directory) if directory else None
        excluded = FILES_DIRECTORY if owner and not is_group(owner.id) else None
        subdirectories[:] = [
            name for name in subdirectories if name == MOVING_DIRECTORY or not (name[0] == "@" or name == excluded)
        ]
        is_moving = directory.startswith(MOVING_DIRECTORY)
        if owner and (not owner.path or is_moving or get_area_directory(owner.path) == directory):
            owner.path = owner.path or directory.replace("~", "")
            yield owner


def read_directory_owner(root: Path, directory: str, suffix: str = "") -> AreaState | None:
    """Return the area whose records are in `directory`. Its path is empty if its own record is not among them."""
    for resource in (*AREA_RESOURCES, *RESOURCES):
        for text in islice(read_lines(root / directory / f"{resource}.jsonl{suffix}"), 100):
            record = decode_object(text) or {}
            area_id = record.get("id" if resource in AREA_RESOURCES else "_area")
            if not (isinstance(area_id, str) and area_id.startswith("gid://")):
                continue
            if resource == get_area_resource(area_id):
                return _create_area(record, directory, bool(suffix))
            return AreaState(area_id, "", directory, None, bool(suffix))
    return None


def _find_removed_areas(root: Path) -> Iterator[AreaState]:
    for path in sorted((root / REMOVED_DIRECTORY).glob("*")):
        if area := read_directory_owner(root, f"{REMOVED_DIRECTORY}/{path.name}", REMOVED_SUFFIX):
            yield area
