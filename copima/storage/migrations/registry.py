"""Reads `registry.sqlite` of format 1 into the portable state."""

import ast
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import orjson
from msgspec.structs import replace as replace_fields

from copima.gitlab.areas import AreaInfo
from copima.gitlab.resources import AREA_RESOURCES, PARENT_RESOURCES, RESOURCES
from copima.gitlab.server_info import get_server_release
from copima.planning.access import AccessContext, FetchOptions
from copima.planning.saved import (
    Sealer,
    seal_namespace,
)
from copima.planning.selection import StreamSelection
from copima.records import INSTANCE
from copima.storage.evidence import StreamEvidence, ViewEvidence
from copima.storage.lines import decode_record, read_lines
from copima.storage.manifest import Manifest
from copima.storage.migrations.common import Migration, parse_time, select_saved_streams
from copima.storage.parents import iterate_parents
from copima.storage.paths import (
    HISTORY,
)
from copima.storage.state import EMPTY_FILE, Checkpoint, StreamState, StreamView
from copima.streams import StreamKey, StreamMetadata


class RegistryImporter:
    def __init__(
        self, root: Path, manifest: Manifest, registry: sqlite3.Connection, migration: Migration, sealer: Sealer | None
    ) -> None:
        """Without `sealer`, the names that may identify users are omitted."""
        self._sealer = sealer
        self._root, self._manifest, self._registry, self._migration = root, manifest, registry, migration
        self._state, self._selections = migration.state, select_saved_streams(manifest)
        self._meta = {name: orjson.loads(value) for name, value in registry.execute("SELECT name, value FROM meta")}
        rows = registry.execute("SELECT id, path, facts FROM areas WHERE id != ''")
        self._areas = {
            id_: AreaInfo.from_record(orjson.loads(facts) | {"id": id_, "fullPath": path}) for id_, path, facts in rows
        }

    def import_streams(self) -> None:
        header = self._state.header
        header.has_rollups |= bool(self._meta.get("rollups"))
        if sealer := self._sealer:
            header.scope.named_areas = {
                sealer.seal(n): {area_id: None} for n, area_id in self._meta.get("named", {}).items()
            }
            namespaces = self._meta.get("namespaces", {}).items()
            header.sealed_namespaces = [seal_namespace(sealer, name, is_group, None) for name, is_group in namespaces]
        files = self._registry.execute("SELECT n, area, resource, length, doing IS NOT NULL OR unsettled FROM files")
        unfinished = set()
        for file_id, area_id, resource, size, is_unfinished in files.fetchall():
            if area_id in self._state.areas and resource != HISTORY and size:
                self._import_file(file_id, StreamKey(area_id, resource), None if is_unfinished else size)
                unfinished.add((area_id, resource) if is_unfinished else None)
        query = "SELECT area, resource, open, extent, signature, watermark, hidden, known FROM listings"
        for area_id, resource, is_open, extent, signature, watermark, hidden_count, known in self._registry.execute(
            query
        ):
            if area_id in self._state.areas and watermark is not None:
                is_current = not is_open and (area_id, resource) not in unfinished
                view = StreamView(is_current=is_current and bool(signature), hidden_count=hidden_count)
                self._import_listing(
                    StreamKey(area_id, resource), view, signature or "", watermark, orjson.loads(known), extent
                )
        self._import_flat_lists()

    def _create_context(self, key: StreamKey, account: str, list_filter: str) -> AccessContext:
        area, depth = self._areas.get(key.area_id), re.fullmatch(r"depth (\d+)", list_filter)
        is_scoped = key == (INSTANCE, "users") and not self._meta.get("all users")
        return AccessContext(
            account=account.removesuffix("/admin"),
            is_admin=account.endswith("/admin"),
            role=area.role if area else None,
            includes_inherited=list_filter == "inherited",
            commits_depth=int(depth[1]) if depth else None,
            is_scoped=is_scoped or (key.resource in AREA_RESOURCES and not self._manifest.whole_instance),
        )

    def _import_file(self, file_id: int, key: StreamKey, size: int | None) -> None:
        """Import one file. Format 1 stored, for each record, the one account and filter that may delete it."""
        stream, keys, checksum = self._state.get_stream(*key), defaultdict(list), 0
        query = "SELECT key, hash, account, view FROM records WHERE file = ? AND hash IS NOT NULL"
        for record_key, line_hash, account, list_filter in self._registry.execute(query, (file_id,)):
            keys[account, list_filter].append(record_key)
            checksum += line_hash
        if size is not None:
            record_count = sum(map(len, keys.values()))
            stream.file = EMPTY_FILE.add_lines(size, record_count, record_count, checksum)
        if key.area_id != INSTANCE and key.resource in AREA_RESOURCES:
            return
        evidence = StreamEvidence()
        for position, owner in enumerate([owner for owner in keys if owner[0]][:7]):
            if others := [name for other in keys if other != owner for name in keys[other]]:
                evidence.views[1 << position] = ViewEvidence(others)
            context_id = self._state.get_context_id(self._create_context(key, *owner))
            stream.set_view(StreamView(context_id, 0, 1 << position, False, "file" if others else "all"))
        if evidence.views:
            self._migration.evidence[key] = evidence

    def _import_listing(
        self,
        key: StreamKey,
        listing: StreamView,
        signature: str,
        watermark: float,
        known: dict[str, object],
        extent: str,
    ) -> None:
        """Import one listing. `signature` is the account, the options and the list of children, separated by spaces."""
        match = re.fullmatch(r"(\S+) (.*) (\[[^\[]*\])", signature)
        account, filters, children = match.groups() if match else ((self._manifest.accounts or [""])[-1], "", "")
        selection = self._selections.get(key.resource) or StreamSelection(FetchOptions())
        options, is_current = selection.options, listing.is_current
        if match:
            names = ast.literal_eval(filters if key.resource == "tree" else children)
            since = parse_time(filters) if RESOURCES[key.resource].accepts_since else None
            options = replace_fields(options, children=tuple(names), since=since)
            globs = (*options.files_include, *options.files_exclude)
            is_same_filter = filters.endswith(f" {options.max_file_mb}") and filters.count("'") == 2 * len(globs)
            is_current &= not RESOURCES[key.resource].is_raw or (is_same_filter and all(g in filters for g in globs))
        release = get_server_release(self._manifest.gitlab_version, self._is_enterprise())
        refreshed_at = (
            min(watermark, parse_time(self._manifest.last_full_refresh) or watermark)
            if extent == "changes"
            else watermark
        )
        step = self._manifest.steps.get(RESOURCES[key.resource].step)
        options = replace_fields(options, server_release=release)
        checkpoint = Checkpoint(step.finished_at if step else None, refreshed_at, watermark, options=options)
        context = self._create_context(key, account, filters)
        for child in PARENT_RESOURCES.keys() & options.children:
            self._activate_view(StreamKey(key.area_id, child), context)
        stream, view = self._activate_view(key, context)
        view = replace_fields(
            view,
            is_current=is_current,
            hidden_count=listing.hidden_count,
            returned_count=stream.file.record_count,
            metadata=self._convert_metadata(key, known),
        )
        self._migration.checkpoints.append((stream, view, checkpoint))
        if RESOURCES[key.resource].is_per_parent and is_current:
            self._import_fetched_parents(key, options)

    def _is_enterprise(self) -> bool:
        query = "SELECT 1 FROM gaps WHERE detail = 'the Community Edition has none'"
        return not self._registry.execute(query).fetchone()

    def _activate_view(self, key: StreamKey, context: AccessContext) -> tuple[StreamState, StreamView]:
        stream = self._state.get_stream(*key)
        bit, evidence = 1 << len(stream.views), "unknown" if stream.views or stream.file.size else "all"
        new_view = StreamView(self._state.get_context_id(context), 0, bit, False, evidence)  # type: ignore[arg-type]
        stream.set_view(view := self._state.find_view(stream, context) or new_view)
        return stream, view

    def _convert_metadata(self, key: StreamKey, known: dict[str, object]) -> StreamMetadata:
        area, tips = self._areas.get(key.area_id), known.get("tips")
        sealer = self._sealer
        ref_tips = {sealer.seal(name): tip for name, tip in tips.items()} if sealer and isinstance(tips, dict) else None
        default_tip = known.get("default") or known.get("tip")
        return StreamMetadata(
            ref_tips=ref_tips,
            default_tip=str(default_tip) if default_tip else None,
            repository_hash=area.repository_hash if area and "looks" in known else None,
        )

    def _import_fetched_parents(self, key: StreamKey, options: FetchOptions) -> None:
        query = "SELECT subject FROM asked WHERE area = ? AND resource = ?"
        fetched = {parent_id for (parent_id,) in self._registry.execute(query, key)}

        def read_records(stream: StreamKey) -> Iterator[dict[str, object]]:
            lines = read_lines(self._root / self._state.areas[stream.area_id].get_file_name(stream.resource))
            return filter(None, (decode_record(text, *stream) for text in lines))

        parents = {parent.id: parent.hash for parent in iterate_parents(key, read_records) if parent.id in fetched}
        self._migration.evidence.setdefault(key, StreamEvidence()).fetched_parents = parents

    def _import_flat_lists(self) -> None:
        if (step := self._manifest.steps.get("areas")) and step.finished_at:
            checkpoint = Checkpoint(step.finished_at, parse_time(step.started_at))
            for key in (StreamKey(INSTANCE, resource) for resource in AREA_RESOURCES):
                context = self._create_context(key, (self._manifest.accounts or [""])[-1], "")
                self._migration.checkpoints.append((*self._activate_view(key, context), checkpoint))
