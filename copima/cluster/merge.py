"""Merges a crawl's shards into one mirror. It is built in a subdirectory, so that a killed merge leaves no mirror."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from msgspec.structs import replace

from copima import __version__
from copima.cluster.shards import Shard, find_shard_roots, read_shards
from copima.exceptions import UsageError
from copima.planning.saved import SavedScope
from copima.privacy.merge import IdentityMerger
from copima.privacy.purge.apply import copy_purges
from copima.reporting.result import CrawlResult
from copima.storage.gaps import write_gap_file
from copima.storage.locking import acquire_lock
from copima.storage.manifest import Manifest, StepStatus, write_manifest
from copima.storage.merge import MirrorMerger
from copima.storage.mirror import Mirror
from copima.storage.paths import CACHE_DIRECTORY, LOCK_FILE, MANIFEST_FILE, STATE_DIRECTORY
from copima.storage.reader import open_mirror
from copima.storage.reindex import synchronize_index
from copima.storage.rollups import update_rollups
from copima.storage.state import FORMAT_VERSION, StateHeader, write_snapshot
from copima.storage.summary import update_manifest
from copima.utils import filesystem

BUILD_DIRECTORY, BUILT_DIRECTORY = "@merging", "@merged"
IGNORED_NAMES = {LOCK_FILE, CACHE_DIRECTORY, BUILD_DIRECTORY, "lost+found"}


@dataclass(frozen=True)
class MergeResult:
    mirror: CrawlResult
    warnings: list[str]


def merge_shards(directories: list[Path], output: Path, state_directory: Path | None, key_file: Path) -> MergeResult:
    os.umask(0o077)
    roots = list(find_shard_roots(directories))
    _require_separate_output(roots, output)
    is_built = (output / BUILT_DIRECTORY).is_dir()
    with ExitStack() as stack:
        for root in dict.fromkeys(root.resolve() for root in roots):
            with suppress(OSError):  # no crawl can be writing to a read-only directory
                stack.callback(acquire_lock(root / LOCK_FILE, str(root)).release)
        shards = read_shards(roots, state_directory)
        if not is_built:
            _require_empty_output(output)
        stack.callback(acquire_lock(output / LOCK_FILE, str(output)).release)
        if is_built:
            warnings = ["This only finished an earlier merge, which was interrupted while it moved its files."]
        else:
            _require_empty_output(output)
            _build_mirror(shards, output, IdentityMerger([shard.mirror for shard in shards], key_file))
            warnings = list(_list_warnings(shards))
        _move_into_output(output)
    mirror = open_mirror(output)
    has_failures = any(step.state == "incomplete" for step in mirror.manifest.steps.values())
    return MergeResult(CrawlResult.from_mirror(mirror, output, is_finished=True, has_failures=has_failures), warnings)


def _require_separate_output(roots: list[Path], output: Path) -> None:
    for root in roots:
        if output.resolve().is_relative_to(root.resolve()) or root.resolve().is_relative_to(output.resolve()):
            raise UsageError(f"The output {output} and the shard {root} overlap. Pass a new directory as --output.")
    if output.exists() and not output.is_dir():
        raise UsageError(f"{output} is a file. Pass a new directory as --output.")


def _require_empty_output(output: Path) -> None:
    if (output / MANIFEST_FILE).exists():
        raise UsageError(
            f"{output} already holds a mirror, whose history a merge would lose. "
            "Update it with `copima sync`, or pass a new directory as --output."
        )
    if output.exists() and {entry.name for entry in output.iterdir()} - IGNORED_NAMES:
        raise UsageError(f"{output} is not empty. Pass a new directory as --output.")


def _build_mirror(shards: list[Shard], output: Path, identities: IdentityMerger) -> None:
    root, manifest = output / BUILD_DIRECTORY, _merge_manifests(shards)
    shutil.rmtree(root, ignore_errors=True)
    filesystem.create_directory(root)
    try:
        merger = MirrorMerger([shard.mirror for shard in shards], root, _merge_headers(shards, manifest))
        merger.merge_shards()
        write_snapshot(root, merger.state)
        write_manifest(root, manifest)
        # This index has no data beyond the files, so it can be in a pseudonymized mirror until it is deleted.
        with Mirror(root, manifest.host, "merge", root / CACHE_DIRECTORY) as mirror:
            synchronize_index(mirror)
            identities.update_mirror(mirror)
            copy_purges([shard.mirror.root for shard in shards], mirror)
            update_rollups(mirror, any(shard.mirror.state.header.has_rollups for shard in shards))
            write_gap_file(root, mirror.state)
            update_manifest(mirror.manifest, mirror.state)
            mirror.save_manifest()
            mirror.run.result = "complete"
        if manifest.pseudonyms:
            shutil.rmtree(root / CACHE_DIRECTORY)
        (root / LOCK_FILE).unlink(missing_ok=True)
        if hasattr(os, "sync"):
            os.sync()  # once, instead of once for each copied file
        shutil.rmtree(output / CACHE_DIRECTORY, ignore_errors=True)
        root.rename(output / BUILT_DIRECTORY)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _move_into_output(output: Path) -> None:
    """Move the built mirror into `output`, idempotently. The state and the manifest, which mark a mirror, are last."""
    entries = (output / BUILT_DIRECTORY).iterdir()
    for entry in sorted(entries, key=lambda entry: (entry.name == MANIFEST_FILE, entry.name == STATE_DIRECTORY)):
        entry.rename(output / entry.name)
    (output / BUILT_DIRECTORY).rmdir()
    with suppress(PermissionError):  # a mounted volume may belong to another user
        output.chmod(0o700)
    filesystem.fsync_directory(output)


def _list_warnings(shards: list[Shard]) -> Iterator[str]:
    for shard in (shard for shard in shards if shard.mirror.state.header.is_rebuilt):
        yield f"{shard.root} has no checksums, so its files were not checked. The first sync refetches them."
    if len({shard.mirror.manifest.account for shard in shards}) > 1:
        yield "The shards were crawled by different accounts. An area is here only if its own shard's account sees it."


def _merge_manifests(shards: list[Shard]) -> Manifest:
    manifests, steps = [shard.mirror.manifest for shard in shards], {}
    for name in manifests[0].steps:
        parts = [manifest.steps[name] for manifest in manifests]
        steps[name] = StepStatus(
            "complete",
            max(part.crawl_number or 0 for part in parts),
            min(part.started_at or "" for part in parts) or None,
            max(part.finished_at or "" for part in parts) or None,
        )
    return replace(
        manifests[0],
        format=FORMAT_VERSION,
        id=str(uuid4()),
        copima=__version__,
        accounts=sorted({account for manifest in manifests for account in manifest.accounts}),
        steps=steps,
        merged_from=[manifest.id for manifest in manifests],
    )


def _merge_headers(shards: list[Shard], manifest: Manifest) -> StateHeader:
    headers, scope = [shard.mirror.state.header for shard in shards], SavedScope(shards[0].plans)
    header = StateHeader(
        id=manifest.id,
        host=manifest.host,
        pseudonym_fingerprint=manifest.pseudonyms,
        crawl_count=max(header.crawl_count for header in headers),
        scope=scope,
        has_record_hooks=any(header.has_record_hooks for header in headers),
        sealed_namespaces=sorted({entry for header in headers for entry in header.sealed_namespaces}),
        needs_log_baseline=True,
    )
    for each in headers:
        header.account_identities |= each.account_identities
        scope.add_shard(each.scope)
    return header
