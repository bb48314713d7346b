"""Finds the record for the argument of `copima show`, reading as little of the mirror as possible."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import orjson

from copima.archive.content import STATUS_DESCRIPTIONS
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.references import REFERENCE_PATTERN, SHA_PATTERN, Reference, parse_reference, parse_web_path
from copima.gitlab.resources import RESOURCES, get_area_resource, get_stored_resources
from copima.records import INSTANCE, Record
from copima.storage.coverage import get_coverage
from copima.storage.lines import decode_record, get_record_key, read_lines
from copima.storage.manifest import read_manifest
from copima.storage.paths import JOURNAL_FILE, SNAPSHOT_FILE
from copima.storage.reader import MirrorReader, open_mirror, reconcile_manifest
from copima.storage.state import AreaState, MirrorState, read_header
from copima.streams import StreamKey
from copima.utils import filesystem

KEY_FIELDS = dict.fromkeys(("issues", "merge_requests", "epics", "milestones"), "iid")
KEY_FIELDS |= {"wikis": "slug", "releases": "tagName", "commits": "id", "detached_commits": "id"}
KEY_FIELDS |= {"merge_request_commits": "sha"}
MAX_LISTED_CANDIDATES = 5
URL_ORIGIN = re.compile(r"^https?://(?:[^/]*@)?(?P<host>[^/]*?)(?::\d+)?(?=/|$)", re.IGNORECASE)


class Match(NamedTuple):
    mirror: MirrorReader
    area: AreaState
    resource: str
    record: Record

    @property
    def reference(self) -> Reference:
        resource = "commits" if self.resource.endswith("commits") else self.resource
        return Reference(self.area.path, resource, str(self.record[KEY_FIELDS[self.resource]]))

    def read_area_record(self) -> Record:
        return next(iter(scan_records(self.mirror, self.area.id, get_area_resource(self.area.id), "")), {})

    def read_children(self, resource: str) -> list[Record]:
        parent_id = self.record.get("id") or self.record.get("sha")
        records = scan_records(self.mirror, self.area.id, resource, f'{parent_id}"')
        return [record for record in records if record.get("_parent") == parent_id]


def scan_records(mirror: MirrorReader, area_id: str, resource: str, ascii_text: str) -> list[Record]:
    """Return the last version of each record whose line contains `ascii_text`. No other line is parsed."""
    if not mirror.state.get_file(area_id, resource).size or resource not in get_stored_resources(area_id):
        return []
    pattern, lines = ascii_text.encode(), read_lines(mirror.find_file_path(StreamKey(area_id, resource)))
    records = filter(None, (decode_record(line, area_id, resource) for line in lines if pattern in line))
    return list({get_record_key(resource, record): record for record in records}.values())


def find_record(root: Path, text: str) -> Match:
    """Find the record that `text` identifies: a reference, a commit id, or the URL or path of a page."""
    text = text.strip().strip("<>")
    reference = _parse_target(root, text)
    mirror = _open_areas(root, reference.path)
    areas = _select_areas(mirror, reference)
    matches = [match for area in areas for match in _find_matches(mirror, area, reference)]
    if len(matches) > 1:
        candidates = ", ".join(match.reference.format_text() for match in matches[:MAX_LISTED_CANDIDATES])
        raise UsageError(f"{text} matches {len(matches):,} records. Pass one in full, such as {candidates}.")
    if not matches:
        raise CopimaError(f"{text} is not in the mirror. {_explain_absence(mirror, areas, reference)}".rstrip())
    if origin := URL_ORIGIN.match(text):
        hosts = (mirror.manifest.host, matches[0].read_area_record().get("webUrl") or "")
        if (host := origin["host"].lower().strip("[]")) not in {urlsplit(host).hostname for host in hosts}:
            remedy = f"If that is the same instance, pass {matches[0].reference.format_text()}"
            raise UsageError(f"The URL is on {host}, but this is a mirror of {mirror.manifest.host}. {remedy}.")
    return matches[0]


def _parse_target(root: Path, text: str) -> Reference:
    reference: Reference | None
    if SHA_PATTERN.fullmatch(sha := text.lower().removeprefix("@")):
        reference = Reference("", "commits", sha)
    elif "/-/" not in text and (match := REFERENCE_PATTERN.fullmatch(text)):
        reference = parse_reference(match)
    else:
        manifest = read_manifest(root)
        prefix = urlsplit(manifest.host).path.rstrip("/") if manifest else ""  # a relative URL root
        path = re.split("[?#]", URL_ORIGIN.sub("", text))[0]
        reference = parse_web_path(path.removeprefix(f"{prefix}/"))
    if not reference or reference.resource not in KEY_FIELDS or not reference.key or reference.is_title:
        raise UsageError(
            f"{text!r} names no issue, merge request, epic, commit, milestone, release or wiki page. Pass a GitLab URL "
            "or a reference in single quotes: 'acme/app#12', 'acme/app!34', 'acme&5' or 'acme/app@1a2b3c4d'."
        )
    return reference


def _open_areas(root: Path, path: str) -> MirrorReader:
    """Load only the areas whose path can match, because the state of 10,000 projects takes half a second to load."""
    if not path or filesystem.get_file_size(root / JOURNAL_FILE) or not (header := read_header(root)):
        return open_mirror(root)
    pattern = orjson.dumps(path.lower())[1:]
    lines = read_lines(root / SNAPSHOT_FILE)
    next(lines)
    try:
        areas = [
            msgspec.json.decode(line, type=AreaState)
            for line in lines
            if pattern in (start := line.partition(b'"streams"')[0].lower()) or b'"path"' not in start
        ]
    except msgspec.DecodeError, UnicodeDecodeError:
        return open_mirror(root)
    return MirrorReader(root, reconcile_manifest(read_manifest(root), header), MirrorState(header, areas))


def _select_areas(mirror: MirrorReader, reference: Reference) -> list[AreaState]:
    """Return the areas that match `reference.path`, which may omit its leading groups or be empty."""
    path, areas = reference.path.lower(), [area for area in mirror.state.areas.values() if area.id != INSTANCE]
    exact_matches = [area for area in areas if area.path.lower() == path]
    return exact_matches or [area for area in areas if not path or area.path.lower().endswith(f"/{path}")]


def _find_matches(mirror: MirrorReader, area: AreaState, reference: Reference) -> list[Match]:
    resource, key = reference.resource, reference.key
    is_commit = resource == "commits"
    pattern = f'"{key}' if is_commit else f'"{key}"' if key.isdecimal() else ""
    for name in (resource, "detached_commits", "merge_request_commits") if is_commit else (resource,):
        records = {str(each.get(KEY_FIELDS[name])): each for each in scan_records(mirror, area.id, name, pattern)}
        if keys := [record for record in records if record == key or (is_commit and record.startswith(key))]:
            return [Match(mirror, area, name, records[key]) for key in keys]
    return []


def _explain_absence(mirror: MirrorReader, areas: list[AreaState], reference: Reference) -> str:
    resource, label = reference.resource, reference.resource.replace("_", " ")
    if not areas:
        return f"It has no group or project {reference.path}."
    if len(areas) > 1:
        return "Run `copima status` to see what it lacks."
    if resource not in get_stored_resources(areas[0].id):
        return f"{areas[0].path} is a {get_area_resource(areas[0].id)[:-1]}, which has no {label}."
    coverage = get_coverage(mirror.state, areas[0].id, resource)
    if description := STATUS_DESCRIPTIONS.get(coverage.status):
        is_unselected = coverage.status == "never_fetched" and RESOURCES[resource].is_optional
        return f"The {label} of {areas[0].path} {description}." + f" Crawl with --with {resource}." * is_unselected
    return f"It was not among the {label} of {areas[0].path} that the account could read at {coverage.last_attempt}."
