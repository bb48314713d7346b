"""Builds a data set from a mirror. The same mirror and key give the same bytes, so nothing here reads the clock."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from copima.exceptions import CopimaError, UsageError
from copima.gitlab.resources import AREA_RESOURCES
from copima.privacy.identity_log import is_rewrite_pending
from copima.privacy.keys import load_key
from copima.privacy.pseudonymizer import NullPseudonymizer, Pseudonymizer, get_namespace
from copima.privacy.purge.log import load_finished_purges
from copima.publishing import metadata, writer
from copima.publishing.codebook import format_codebook
from copima.publishing.selection import Selection
from copima.publishing.state import create_manifest, create_state
from copima.storage.data_sets import ID_PREFIX, is_data_set
from copima.storage.gaps import write_gap_file
from copima.storage.locking import is_locked
from copima.storage.manifest import write_manifest
from copima.storage.paths import GAPS_FILE, MANIFEST_FILE, SNAPSHOT_FILE, STATE_DIRECTORY
from copima.storage.reader import MirrorReader, open_committed_mirror
from copima.storage.state import MirrorState, write_snapshot
from copima.streams import StreamKey
from copima.utils import filesystem


@dataclass(frozen=True)
class Publication:
    source: MirrorReader
    selection: Selection
    tables: dict[str, writer.Table]
    # The key that this run has used, if any.
    key_file: Path | None


def publish_mirror(root: Path, state_directory: Path | None, destination: Path, key_file: Path | None) -> Publication:
    """Write the data set to `destination`. Without `key_file`, names are kept. Existing pseudonyms are always kept."""
    source = open_committed_mirror(root, state_directory)
    _require_publishable_mirror(source, keeps_names=not key_file)
    key_file = None if source.manifest.pseudonyms else key_file
    _require_separate_paths(root, destination, key_file)
    with _create_destination(destination), TemporaryFile(dir=destination) as spool:
        selection = Selection(source, spool, is_pseudonymized=bool(key_file or source.manifest.pseudonyms))
        if not selection.areas:
            raise UsageError(f"{root} has no group or project that is known to be public, so nothing can be published.")
        selection.select_records()
        pseudonymizer = _create_pseudonymizer(key_file, source, selection) if key_file else NullPseudonymizer()
        paths = {area_id: pseudonymizer.get_output_path(record) for area_id, record in selection.areas.items()}
        state = create_state(source, paths, selection.streams, pseudonymizer.fingerprint or source.manifest.pseudonyms)
        files = writer.DataSetWriter(destination)
        _write_records(files, state, source, selection, pseudonymizer)
        _require_unchanged_mirror(source, state_directory)
        _write_metadata(files, state, source)
    return Publication(source, selection, dict(files.tables), key_file)


def _require_publishable_mirror(source: MirrorReader, keeps_names: bool) -> None:
    if is_locked(source.root):
        raise UsageError(f"Another copima process is changing {source.root}. Publish when it has finished.")
    load_finished_purges(source.root)
    if source.manifest.pseudonyms and keeps_names:
        raise UsageError(f"{source.root} is pseudonymized, so it has no real names. Omit --no-pseudonymize.")
    if source.manifest.pseudonyms and not is_data_set(source.manifest) and is_rewrite_pending(source.root):
        raise UsageError(
            f"{source.root} can still contain real names, because an older copima wrote it or its last crawl was "
            "interrupted. Run `copima sync --pseudonymize`, which replaces them."
        )


def _require_separate_paths(root: Path, destination: Path, key_file: Path | None) -> None:
    if destination.resolve().is_relative_to(root.resolve()):
        raise UsageError(f"--to: {destination} is inside the mirror {root}. Pass a directory outside it.")
    if key_file and key_file.resolve().is_relative_to(destination.resolve()):
        raise UsageError(
            f"The pseudonym key ({key_file}) must be outside the data set ({destination}), because it can be used to "
            "identify users."
        )


def _require_unchanged_mirror(source: MirrorReader, state_directory: Path | None) -> None:
    revision = open_committed_mirror(source.root, state_directory).state.header.revision
    if is_locked(source.root) or revision != source.state.header.revision:
        raise CopimaError(f"{source.root} has changed during the run. Publish again when no crawl is running.")


@contextmanager
def _create_destination(directory: Path) -> Iterator[None]:
    """Create `directory`, and delete the files written to it if the block raises an exception."""
    exists = bool(filesystem.get_stat(directory))
    if exists and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"--to: {directory} exists and is not an empty directory. Delete it, or pass a new directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for path in directory.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not exists:
            directory.rmdir()
        raise


def _create_pseudonymizer(key_file: Path, source: MirrorReader, selection: Selection) -> Pseudonymizer:
    pseudonymizer = Pseudonymizer(load_key(key_file, may_create=True), source.manifest.host)
    namespaces = map(get_namespace, selection.areas.values())
    pseudonymizer.set_namespaces({path: is_group for path, is_group, _ in namespaces}, selection.base_urls)
    pseudonymizer.add_identities(selection.identities)
    return pseudonymizer


def _write_records(
    files: writer.DataSetWriter,
    state: MirrorState,
    source: MirrorReader,
    selection: Selection,
    pseudonymizer: NullPseudonymizer,
) -> None:
    for area in state.areas.values():
        for resource in sorted(source.state.areas[area.id].streams):
            if (stream := StreamKey(area.id, resource)) not in selection.streams:
                continue
            records = [pseudonymizer.pseudonymize_record(resource, each) for each in selection.read_records(stream)]
            files.write_records(area, resource, records)
            for record in records:
                if resource in AREA_RESOURCES:
                    files.write_records(state.areas[record["id"]], resource, [record])
                elif name := record.get("_file"):
                    files.copy_file(f"{area.directory}/{name}", source.get_directory(area.id) / name)
    files.finish_tables()


def _write_metadata(files: writer.DataSetWriter, state: MirrorState, source: MirrorReader) -> None:
    """Write the metadata. The manifest and the checksums are last, so that a killed run's output is never valid."""
    digest = hashlib.sha256(repr((state.header.host, sorted(files.checksums.items()))).encode())
    state.header.id = state.header.revision = ID_PREFIX + digest.hexdigest()[:16]
    provenance, root = metadata.create_provenance(source, state, files.tables), files.root
    files.write_file(writer.PROVENANCE_FILE, metadata.encode_document(provenance))
    files.write_file(writer.PACKAGE_FILE, metadata.encode_document(metadata.create_package(provenance, files.tables)))
    files.write_file(writer.CODEBOOK_FILE, format_codebook(provenance, files.tables).encode())
    # The publisher edits the citation, so it has no checksum.
    (root / writer.CITATION_FILE).write_bytes(metadata.format_citation(provenance).encode())
    (root / STATE_DIRECTORY).mkdir()
    write_gap_file(root, state)
    write_snapshot(root, state)
    write_manifest(root, create_manifest(source, state))
    for name in (GAPS_FILE, SNAPSHOT_FILE, MANIFEST_FILE):
        shutil.copymode(root / writer.CITATION_FILE, root / name)
        files.write_file(name, (root / name).read_bytes())
    files.write_checksums()
