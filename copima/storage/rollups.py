"""A group's issues.jsonl and merge_requests.jsonl: copies of the files of all projects below it."""

import shutil
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

from copima.exceptions import UsageError
from copima.records import is_group
from copima.storage.lines import decode_object, measure_file, read_lines
from copima.storage.mirror import Mirror
from copima.storage.reader import MirrorReader
from copima.storage.state import EMPTY_FILE, AreaState
from copima.streams import StreamKey
from copima.utils import filesystem

ROLLUP_RESOURCES = ("issues", "merge_requests")


def _is_rollup(path: Path) -> bool:
    first_record = decode_object(next(read_lines(path), b"")) or {}
    return "/Project/" in str(first_record.get("_area"))


def list_rollup_names(mirror: MirrorReader, area: AreaState) -> list[str]:
    """Return the names of the rollups that copima has written in the area's directory."""
    names = [
        f"{resource}.jsonl" for resource in ROLLUP_RESOURCES if mirror.state.header.has_rollups and is_group(area.id)
    ]
    return [name for name in names if _is_rollup(mirror.root / area.directory / name)]


def update_rollups(mirror: Mirror, is_enabled: bool) -> None:
    """Rewrite the rollups whose projects have changed. Unless `is_enabled`, delete them before they become stale."""
    state, header = mirror.state, mirror.state.header
    if not (is_enabled or header.has_rollups):
        return
    sources: dict[tuple[str, str], list[StreamKey]] = defaultdict(list)
    for area in sorted(state.areas.values(), key=lambda area: area.directory) if is_enabled else ():
        for resource in (name for name in ROLLUP_RESOURCES if state.get_file(area.id, name).size):
            for ancestor in accumulate(area.directory.split("/"), "{}/{}".format):
                sources[ancestor, resource].append(StreamKey(area.id, resource))
    groups = [area for area in state.areas.values() if is_group(area.id)]
    owned = {mirror.root / area.directory / name for area in groups for name in list_rollup_names(mirror, area)}
    paths = {
        mirror.root / g.directory / f"{r}.jsonl": sources[g.directory, r] for g in groups for r in ROLLUP_RESOURCES
    }
    if conflict := next((path for path in paths.keys() - owned if paths[path] and filesystem.get_stat(path)), None):
        raise UsageError(f"--group-rollups would overwrite {conflict}, which copima did not write. Move it away.")
    if not header.has_rollups:
        header.has_rollups = True
        mirror.save_state()
    for path, streams in paths.items():
        if streams:
            _write_rollup(mirror, path, streams)
        elif path in owned:
            path.unlink()
    if not is_enabled:
        header.has_rollups = False
        mirror.save_state()


def _write_rollup(mirror: Mirror, path: Path, streams: list[StreamKey]) -> None:
    expected = EMPTY_FILE
    for file in (mirror.state.get_file(*stream) for stream in streams):
        expected = expected.add_lines(file.size, 0, 0, file.checksum)
    if filesystem.get_file_size(path) != expected.size or not measure_file(path).has_same_content(expected):
        with filesystem.open_replacement(path) as rollup:
            for stream in streams:
                with mirror.get_file_path(stream).open("rb") as lines:
                    shutil.copyfileobj(lines, rollup)
