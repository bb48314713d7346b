"""Runs a purge from the request to the report."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import yaml

from copima.core.frontier import JOBS_DIRECTORY
from copima.exceptions import UsageError
from copima.privacy.identity_log import IDENTITY_LOG_FILE, has_identity_log
from copima.privacy.keys import load_key
from copima.privacy.pseudonymizer import Pseudonymizer
from copima.privacy.pseudonyms import PseudonymGenerator
from copima.privacy.purge.apply import apply_purge
from copima.privacy.purge.log import append_purges, read_purges
from copima.privacy.purge.scanning import list_areas
from copima.privacy.purge.targets import PurgePlan, PurgeRequest, contains_text, create_plan
from copima.storage.cache import delete_cache
from copima.storage.compaction import compact_mirror
from copima.storage.database import remove_database
from copima.storage.gaps import write_gap_file
from copima.storage.index import INDEX_FILE
from copima.storage.mirror import Mirror
from copima.storage.paths import DAMAGED_SUFFIX, OMISSIONS_FILE
from copima.storage.reader import MirrorReader, open_committed_mirror
from copima.storage.reindex import synchronize_index
from copima.storage.rollups import update_rollups
from copima.utils import filesystem

# Their content is compressed, so it can be neither searched nor edited.
COMPRESSED_RESOURCES = ("repositories", "artifacts")
MIN_SEARCHED_LENGTH = 5


def plan_purge(root: Path, state_directory: Path | None, key_file: Path, request: PurgeRequest) -> PurgePlan:
    mirror = open_committed_mirror(root, state_directory)
    key = _load_matching_key(mirror, key_file)
    return create_plan(mirror, request, PseudonymGenerator(key) if key else None)


def purge_mirror(
    root: Path,
    state_directory: Path | None,
    key_file: Path,
    request: PurgeRequest | None,
    confirm_plan: Callable[[PurgePlan], None],
) -> PurgePlan | None:
    """Finish any interrupted purge, and then apply `request`. `confirm_plan` raises an exception to cancel that."""
    os.umask(0o077)
    reader = open_committed_mirror(root, state_directory)
    key, host, plan = _load_matching_key(reader, key_file), reader.manifest.host, None
    if reader.manifest.pseudonyms and reader.manifest.format == 1 and not key:
        raise UsageError(f"Converting {root} from format 1 needs its key. Pass it as --pseudonym-key-file.")
    with Mirror(root, host, "purge", state_directory, Pseudonymizer(key, host) if key else None) as mirror:
        synchronize_index(mirror)
        compact_mirror(mirror, {})
        if pending := read_purges(root)[1]:
            for purge in pending:
                apply_purge(mirror, purge)
        if request:
            confirm_plan(plan := create_plan(mirror, request, PseudonymGenerator(key) if key else None))
            append_purges(root, [plan.purge])
            apply_purge(mirror, plan.purge, plan.prefilter)
        if plan or pending:
            _update_derived_data(mirror)
            append_purges(root, [None])
    return plan


def _load_matching_key(mirror: MirrorReader, key_file: Path) -> bytes | None:
    with suppress(UsageError):
        if mirror.manifest.pseudonyms:
            key = load_key(key_file, may_create=False)
            return key if PseudonymGenerator(key).fingerprint == mirror.manifest.pseudonyms else None
    return None


def _update_derived_data(mirror: Mirror) -> None:
    """Update the derived files. Delete the index and the job state, since SQLite keeps deleted rows in free pages."""
    update_rollups(mirror, mirror.state.header.has_rollups)
    write_gap_file(mirror.root, mirror.state)
    _update_backup_report(mirror)
    delete_cache(mirror.root)
    mirror.index.close()
    remove_database(mirror.state_directory / INDEX_FILE)
    with suppress(FileNotFoundError):
        shutil.rmtree(mirror.state_directory / JOBS_DIRECTORY)


def _update_backup_report(mirror: Mirror) -> None:
    """Remove the paths of the areas that the mirror no longer has."""
    paths = {area.path for area in mirror.state.areas.values()}
    with suppress(FileNotFoundError, yaml.YAMLError, msgspec.ValidationError, KeyError, TypeError):
        report = yaml.safe_load((mirror.root / OMISSIONS_FILE).read_bytes())
        omissions = msgspec.convert(report["notStored"], dict[str, list[str]])
        report["notStored"] = {
            name: kept for name in omissions if (kept := sorted(paths.intersection(omissions[name])))
        }
        content = yaml.safe_dump(report, sort_keys=False, allow_unicode=True).encode()
        filesystem.replace_if_changed(mirror.root / OMISSIONS_FILE, content)


def find_remaining_copies(root: Path, state_directory: Path | None, plan: PurgePlan) -> Iterator[tuple[str, str]]:
    """Yield each file in the mirror that still has purged text, or can have it, with the reason."""
    mirror = open_committed_mirror(root, state_directory)
    spellings = [each for each in (*plan.spellings, *plan.project_paths) if len(each) >= MIN_SEARCHED_LENGTH]
    for directory, _, names in sorted(root.walk()):
        for path in (directory / name for name in sorted(names)):
            if path.name.endswith(DAMAGED_SUFFIX):
                yield str(path.relative_to(root)), "has damaged lines, which a purge cannot parse"
            elif spellings and not path.is_symlink() and contains_text(path, spellings):
                yield str(path.relative_to(root)), "still contains the text"
    for area in list_areas(mirror):
        for resource in (name for name in COMPRESSED_RESOURCES if name in area.streams):
            if area.streams[resource].file.size and (plan.spellings or area.id in plan.purge.record_area_ids):
                yield area.get_file_name(resource), "describes compressed files, which a purge cannot edit"
    if plan.user_ids and has_identity_log(root):
        yield IDENTITY_LOG_FILE, "has the user's real name, encrypted with the pseudonym key"
