"""Checks the files against the portable state and the change log. It needs no index, and changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from pathlib import Path
from tempfile import mkdtemp

from copima.git.program import ScratchDirectory, find_program_problem
from copima.git.repository import TemporaryRepository
from copima.gitlab.resources import RESOURCES
from copima.storage.changes import read_changes
from copima.storage.contents import is_content_intact
from copima.storage.journal import is_committed
from copima.storage.layout import list_file_resources
from copima.storage.lines import create_line, decode_object, decode_record, measure_file, read_lines
from copima.storage.paths import HISTORY
from copima.storage.reader import MirrorReader
from copima.storage.repositories import RepositoryBackup
from copima.streams import StreamKey

# The number of differing files whose logged keys are held in memory at once.
FILES_PER_LOG_SCAN = 2000


def verify_files(mirror: MirrorReader) -> dict[str, list[str]]:
    """Return, by resource, a message for each invalid file."""
    pending, ends = mirror.pending_transaction, {}
    if pending and is_committed(mirror.root, pending):
        ends = dict.fromkeys((update.stream for update in pending.files), -1)  # these are about to be replaced
    elif pending:
        ends = {update.stream: mirror.state.get_file(*update.stream).size for update in pending.files}
    moving_ids = {move.area_id for move in pending.moves} if pending else set()
    faults: dict[StreamKey, Counter[str]] = {}
    differing, backup_faults = [], list[str]()
    for area in (area for area in mirror.state.areas.values() if area.id not in moving_ids):
        present = {path.stem for path in mirror.get_directory(area.id).glob("*.jsonl")}
        stored = {resource for resource, stream in area.streams.items() if stream.file.size}
        for resource in sorted((present | stored) & list_file_resources(area.id)):
            if (end := ends.get(key := StreamKey(area.id, resource))) == -1:
                continue
            expected, actual = mirror.state.get_file(*key), measure_file(mirror.get_file_path(key), 0, end)
            faults[key] = Counter({"contents missing or altered": _count_altered_contents(mirror, key)})
            if resource == "repositories":
                backup_faults += _iterate_backup_faults(mirror, key)
            if resource == HISTORY and not actual.has_same_content(expected):
                difference = actual.size - expected.size
                faults[key].update({"bytes lost": -difference, "bytes added": difference, "edited": not difference})
            elif not actual.has_same_content(expected):
                differing.append(key)
    for batch in batched(differing, FILES_PER_LOG_SCAN, strict=False):
        for key, versions in _read_logged_versions(mirror, batch).items():
            faults[key] += _classify_lines(mirror, key, versions)
    sentences: dict[str, list[str]] = defaultdict(list)
    for key, counts in faults.items():
        if counts := +counts:
            description = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
            sentences[key.resource].append(f"{mirror.get_file_path(key).relative_to(mirror.root)}: {description}")
    if backup_faults:
        sentences["repositories"] += backup_faults
    return sentences


def _iterate_backup_faults(mirror: MirrorReader, key: StreamKey) -> Iterator[str]:
    for record in mirror.iterate_records(key):
        backup = RepositoryBackup(mirror.get_directory(key.area_id), "wiki" if record["id"] == "wiki" else "repository")
        name = backup.directory.relative_to(mirror.root)
        if not backup.is_present:
            yield f"{name}: it is missing"
        elif problem := find_program_problem():
            yield f"{name}: it cannot be checked, because {problem}"
        else:
            with closing(ScratchDirectory(Path(mkdtemp(prefix="copima-")))) as scratch:
                repository = TemporaryRepository(scratch, "check", backup.read_object_format())
                yield from (f"{name}: {problem}" for problem in backup.iterate_problems(record, repository))


def _count_altered_contents(mirror: MirrorReader, key: StreamKey) -> int:
    if key.resource == HISTORY or not RESOURCES[key.resource].is_raw:
        return 0
    directory = mirror.get_directory(key.area_id)
    return sum("_file" in record and not is_content_intact(directory, record) for record in mirror.iterate_records(key))


def _read_logged_versions(mirror: MirrorReader, streams: tuple[StreamKey, ...]) -> dict[StreamKey, dict[str, int]]:
    versions: dict[StreamKey, dict[str, int]] = {stream: {} for stream in streams}
    for change_set in read_changes(mirror.root, mirror.state.header):
        if (hashes := versions.get(StreamKey(change_set.area_id, change_set.resource))) is not None:
            hashes.update(change_set.upserts)
            for key in change_set.deletes:
                hashes.pop(key, None)
    return versions


def _classify_lines(mirror: MirrorReader, key: StreamKey, logged: dict[str, int]) -> Counter[str]:
    counts, found, expected = Counter[str](), dict[str, int](), mirror.state.get_file(*key)
    for text in read_lines(mirror.get_file_path(key)):
        if (record := decode_record(text, *key)) is None:
            counts["added" if decode_object(text) else "damaged"] += 1
            continue
        line = create_line(key.resource, record)
        # A crawl that has not finished leaves earlier versions in the file.
        counts["repeated"] += line.key in found and not expected.needs_compaction
        found[line.key] = line.hash
    if len(logged) == expected.record_count:
        counts["lost"] = len(logged.keys() - found.keys())
        counts["added"] += len(found.keys() - logged.keys())
        counts["edited"] = sum(logged.get(name, line_hash) != line_hash for name, line_hash in found.items())
    else:  # a mirror of format 1 has no change log
        counts.update({"lost": expected.record_count - len(found), "added": len(found) - expected.record_count})
    return +counts or Counter({"file that differs from its checksum": 1})
