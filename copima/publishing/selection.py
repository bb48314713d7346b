"""The first pass of `publish`: selects the public records, and collects the users whose names they can contain."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import orjson

from copima.gitlab.resources import AREA_RESOURCES, RESOURCES
from copima.privacy.identities import Identity, find_identities
from copima.privacy.records import get_namespace
from copima.publishing.redaction import AreaRedactor
from copima.publishing.visibility import OmissionReason, PublicView
from copima.records import INSTANCE, Record
from copima.storage.contents import is_content_intact
from copima.storage.lines import decode_object, find_user_references, read_lines
from copima.storage.paths import HISTORY
from copima.storage.reader import MirrorReader
from copima.streams import StreamKey

USERS = StreamKey(INSTANCE, "users")


@dataclass
class SelectedStream:
    # The reason why no record is published, if there is one.
    reason: OmissionReason | None
    # The source's file has fewer records than its state records, or a downloaded file is missing.
    is_damaged: bool = False
    # The position of its records in the spool file.
    offset: int = 0
    size: int = 0


class Selection:
    def __init__(self, mirror: MirrorReader, spool: IO[bytes], is_pseudonymized: bool) -> None:
        """`spool` is an empty temporary file. `is_pseudonymized` describes the data set."""
        self._mirror, self._spool, self._is_pseudonymized = mirror, spool, is_pseudonymized
        self._view, state = PublicView(mirror), mirror.state
        all_areas = (record for name in AREA_RESOURCES for record in mirror.iterate_records(StreamKey(INSTANCE, name)))
        self.areas = {record["id"]: record for record in all_areas if not self._view.check_area(record["id"])}
        self.base_urls = {mirror.manifest.host, *filter(None, (get_namespace(area)[2] for area in self.areas.values()))}
        paths = {area.path.lower() for area in (*state.areas.values(), *state.removed_areas) if area.id}
        public_paths = {state.areas[area_id].path.lower() for area_id in self.areas}
        self.redactor = AreaRedactor(paths - public_paths, self.base_urls)
        self.streams: dict[StreamKey, SelectedStream] = {}
        self.identities: set[Identity] = set()
        # By stream and reason: the number of omitted records.
        self.omissions: Counter[tuple[StreamKey, OmissionReason]] = Counter()
        self._user_ids: set[str] = set()

    def select_records(self) -> None:
        for area, resource, stream in self._mirror.state.iterate_streams():
            key, is_copy = StreamKey(area.id, resource), area.id and resource in AREA_RESOURCES
            if resource == HISTORY:
                self.omissions[key, OmissionReason.HISTORY] += stream.file.line_count
            elif key != USERS and not is_copy and resource in RESOURCES:
                self._select_stream(key)
        if self._mirror.state.find_stream(*USERS):
            self._view.set_public_user_ids(self._user_ids)
            self._select_stream(USERS)
        if self._is_pseudonymized:  # public text can name a user whom no public record refers to
            self.identities |= find_identities([*self._mirror.iterate_records(USERS), *self._iterate_former_users()])

    def read_records(self, stream: StreamKey) -> list[Record]:
        selected = self.streams[stream]
        self._spool.seek(selected.offset)
        return orjson.loads(self._spool.read(selected.size)) if selected.size else []

    def _iterate_former_users(self) -> Iterator[Record]:
        for entry in filter(None, map(decode_object, read_lines(self._mirror.root / f"{HISTORY}.jsonl"))):
            if entry.get("resource") == "users" and isinstance(entry.get("record"), dict):
                yield entry["record"]

    def _select_stream(self, stream: StreamKey) -> None:
        reason, stored_count = self._view.check_stream(stream), self._mirror.state.get_file(*stream).record_count
        if not reason and self._is_pseudonymized and RESOURCES[stream.resource].is_raw:
            reason = OmissionReason.RAW
        selected = self.streams[stream] = SelectedStream(reason)
        if reason:
            self.omissions[stream, reason] += stored_count
            return
        records, read_count, path = [], 0, self._mirror.state.areas[stream.area_id].path
        for record, reason in self._view.classify_records(stream):
            read_count += 1
            if reason:
                self.omissions[stream, reason] += 1
            elif "_file" in record and not is_content_intact(self._mirror.get_directory(stream.area_id), record):
                selected.is_damaged = True
            else:
                records.append(self.redactor.redact_record(stream.resource, record, record.get("fullPath") or path))
        selected.is_damaged |= read_count < stored_count
        if records:
            text = orjson.dumps(records)
            selected.offset, selected.size = self._spool.tell(), self._spool.write(text)
            self._user_ids.update(user_id.decode() for user_id, _ in find_user_references(stream.resource, text))
            if self._is_pseudonymized and not self._mirror.manifest.pseudonyms:
                self.identities |= find_identities(records)
