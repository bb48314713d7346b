"""Converts a request into a `Purge`. This module writes no files."""

import mmap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, get_stored_resources
from copima.privacy.pseudonyms import PseudonymGenerator
from copima.privacy.purge import references
from copima.privacy.purge.log import PhraseKind, Purge
from copima.privacy.purge.phrases import create_phrase, list_words
from copima.privacy.purge.rules import (
    PurgeRules,
    compute_namespace_digest,
    compute_user_digest,
    get_area_id,
    get_record_digest,
)
from copima.privacy.purge.scanning import Prefilter, Version, list_areas, scan_area
from copima.privacy.purge.users import create_prefilter, find_person
from copima.records import INSTANCE, Record, is_group
from copima.storage.parents import iterate_parents
from copima.storage.paths import require_relative_path
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState
from copima.streams import StreamKey
from copima.utils import filesystem

MIN_SECRET_LENGTH = 8


@dataclass(frozen=True)
class PurgeRequest:
    references: Sequence[str] = ()
    users: Sequence[str] = ()
    secrets: Sequence[str] = ()
    includes_contributions: bool = False
    # Usernames and one-word names are erased even where they could be common words.
    erases_words: bool = False
    is_history_only: bool = False


@dataclass
class PurgePlan:
    purge: Purge
    # The text to erase. Unlike `purge`, it is never saved.
    spellings: set[str] = field(default_factory=set)
    # The part of `spellings` that may be printed.
    identities: set[str] = field(default_factory=set)
    user_ids: set[str] = field(default_factory=set)
    area_paths: list[str] = field(default_factory=list)
    # By resource. An earlier version counts under "history".
    deleted_counts: Counter[str] = field(default_factory=Counter)
    edited_counts: Counter[str] = field(default_factory=Counter)

    @property
    def project_paths(self) -> list[str]:
        """The area paths without those of top-level groups, which can be common words."""
        return [path for path in self.area_paths if "/" in path]

    @cached_property
    def prefilter(self) -> Prefilter:
        """A predicate for the lines that can change in an area without a purged record."""
        return create_prefilter(self.spellings, self.user_ids)


def create_plan(mirror: MirrorReader, request: PurgeRequest, generator: PseudonymGenerator | None) -> PurgePlan:
    """Return the plan for `request`. `generator` has a pseudonymized mirror's key, if that is available."""
    plan = PurgePlan(purge := Purge(is_history_only=request.is_history_only))
    for text in (reference.strip().strip("<>") for reference in request.references):
        if areas := references.find_areas(mirror, text):
            purge.area_ids.update(area.id for area in areas)
        else:
            _add_records(purge, references.find_versions(mirror, text))
    for text in request.users:
        _add_user(mirror, plan, text, generator, request)
    for number, secret in enumerate(request.secrets, 1):
        if sum(map(len, list_words(secret))) < MIN_SECRET_LENGTH:
            raise UsageError(
                f"--text-from: text {number} has fewer than {MIN_SECRET_LENGTH} letters and digits, so erasing it "
                "would damage other text. Purge the records that contain it instead."
            )
        _add_phrases(plan, "secret", [secret])
    for area in list_areas(mirror) if request.secrets else ():
        _add_records(purge, _find_files_with_secrets(mirror, area, request.secrets))
    rules = PurgeRules([purge], mirror.manifest.host)
    for area in list_areas(mirror):
        _add_dependent_records(mirror, area, plan, rules)
    return plan


def _add_records(purge: Purge, versions: Iterable[Version]) -> None:
    for version in versions:
        purge.records.add(get_record_digest(version.resource, version.record))
        purge.record_area_ids.add(version.area.id)


def _add_phrases(plan: PurgePlan, kind: PhraseKind, spellings: Iterable[str]) -> None:
    for spelling in spellings:
        if phrase := create_phrase(kind, spelling):
            plan.purge.phrases.add(phrase)
            plan.spellings.add(spelling)


def _add_user(
    mirror: MirrorReader, plan: PurgePlan, text: str, generator: PseudonymGenerator | None, request: PurgeRequest
) -> None:
    person, purge = find_person(mirror, text, generator), plan.purge
    plan.user_ids |= person.user_ids
    plan.identities |= person.spellings
    purge.user_ids.update(map(compute_user_digest, person.user_ids))
    purge.author_ids.update(map(compute_user_digest, person.user_ids) if request.includes_contributions else ())
    _add_phrases(plan, "word" if request.erases_words else "username", person.usernames)
    _add_phrases(plan, "word" if request.erases_words else "name", person.names | person.addresses)
    # A former username may belong to a group now.
    group_paths = {area.path.lower() for area in list_areas(mirror) if is_group(area.id)}
    namespaces = {username.lower() for username in person.usernames} - group_paths
    purge.namespaces.update(map(compute_namespace_digest, namespaces))
    purge.area_ids.update(area.id for area in list_areas(mirror) if area.path.lower().partition("/")[0] in namespaces)


def contains_text(path: Path, texts: Iterable[str]) -> bool:
    if not filesystem.get_file_size(path) or not path.is_file():
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(text.encode()) >= 0 for text in texts)


def _find_files_with_secrets(mirror: MirrorReader, area: AreaState, secrets: Sequence[str]) -> Iterable[Version]:
    """Yield the records whose file contains `secrets`. A file must match its checksum, so it is purged, not edited."""
    resources = [name for name in get_stored_resources(area.id) if RESOURCES[name].is_raw]
    for version in scan_area(mirror, area, resources, lambda lines: b'"_file"' in lines):
        require_relative_path(name := str(version.record.get("_file")))
        if contains_text(mirror.root / area.directory / name, secrets):
            yield version


def _add_dependent_records(mirror: MirrorReader, area: AreaState, plan: PurgePlan, rules: PurgeRules) -> None:
    """Add the area's records that are purged with their parent or their author, and count all changes."""
    purge = plan.purge
    if area.id in purge.area_ids and not purge.is_history_only:
        plan.area_paths.append(area.path)
        plan.deleted_counts.update(
            {name: each.file.line_count for name, each in area.streams.items() if each.file.size}
        )
        return
    is_affected = area.id in purge.record_area_ids | purge.area_ids or (area.id == INSTANCE and bool(purge.area_ids))
    if not is_affected and purge.author_ids:
        versions = scan_area(mirror, area, prefilter=plan.prefilter)
        is_affected = any(rules.is_purged(version.resource, version.record) for version in versions)
    if not (is_affected or rules.applies_to_all_areas):
        return
    purged_versions = []
    for version in scan_area(mirror, area, prefilter=None if is_affected else plan.prefilter):
        _, resource, record, change = version
        is_counted = change or not purge.is_history_only
        if resource in AREA_RESOURCES and area.id == INSTANCE and not change:
            continue  # the record is counted in the area's own directory
        if rules.is_purged(resource, record):
            plan.deleted_counts["history" if change else resource] += bool(is_counted)
            if is_affected and resource not in AREA_RESOURCES and get_area_id(resource, record) not in purge.area_ids:
                rules.add_record(resource, record)
                purged_versions.append(version)
        elif not purge.is_history_only and rules.erase_fields(resource, record) != record:
            plan.edited_counts["history" if change else resource] += 1
    _add_records(purge, purged_versions)
    if purged_versions and "attachments" in area.streams and not purge.is_history_only:
        _add_records(purge, attachments := _find_orphaned_attachments(mirror, area, purged_versions, rules))
        plan.deleted_counts["attachments"] += sum(not attachment.change for attachment in attachments)


def _find_orphaned_attachments(
    mirror: MirrorReader, area: AreaState, purged_versions: list[Version], rules: PurgeRules
) -> list[Version]:
    """Return the attachments that only purged records link to."""

    def read_purged_records(stream: StreamKey) -> Iterable[Record]:
        return (each.record for each in purged_versions if each.resource == stream.resource)

    def read_kept_records(stream: StreamKey) -> Iterable[Record]:
        versions = scan_area(mirror, area, [stream.resource])
        return (each.record for each in versions if not each.change and not rules.is_purged(each.resource, each.record))

    purged_ids, kept_ids = (
        {parent.id for parent in iterate_parents(StreamKey(area.id, "attachments"), read_records)}
        for read_records in (read_purged_records, read_kept_records)
    )
    return [each for each in scan_area(mirror, area, ["attachments"]) if each.record["id"] in purged_ids - kept_ids]
