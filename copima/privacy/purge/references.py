"""Finds the group, project or record that an argument of `copima purge` names."""

import re
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

from copima.exceptions import UsageError
from copima.gitlab.references import REFERENCE_PATTERN, parse_reference, parse_web_path
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, get_stored_resources
from copima.privacy.purge.rules import COMMIT_KEY_FIELDS, get_record_digest
from copima.privacy.purge.scanning import Version, list_areas, scan_area
from copima.records import Record, get_numeric_id
from copima.storage.lines import get_record_key
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState

SYNTAX_HELP = (
    "Pass a reference such as acme/app#12 or acme/app@SHA, a page's URL, a global id, a group's or project's path, "
    "or PATH:RESOURCE:KEY."
)
# The field by which a page's URL or a reference names a record, if that is not its key.
URL_KEY_FIELDS = dict.fromkeys(("issues", "merge_requests", "epics", "milestones"), "iid") | {"releases": "tagName"}
NUMBERED_PAGE = re.compile(r"(.+)/-/(jobs|pipelines)/(\d+)/?")


def find_areas(mirror: MirrorReader, text: str) -> list[AreaState]:
    """Return the area that `text` identifies and its descendants, or [] if it identifies no group or project."""
    path = "" if "#" in text else _get_url_path(mirror, text).removeprefix("groups/").removesuffix(".git").lower()
    areas = [area for area in list_areas(mirror) if area.id]
    paths = {area.path.lower() for area in areas if area.id == text} or {path} - {""}
    return [area for area in areas if any(f"{area.path.lower()}/".startswith(f"{path}/") for path in paths)]


def find_versions(mirror: MirrorReader, text: str) -> list[Version]:
    """Return the stored versions of the one record that `text` names. Raise UsageError if there is no such record."""
    if text.startswith("gid://"):
        pattern = f'"{text}"'.encode()
        scans = (scan_area(mirror, area, prefilter=lambda lines: pattern in lines) for area in list_areas(mirror))
        versions = [version for scan in scans for version in scan if version.record.get("id") == text]
    else:
        path, resources, is_match = _parse_reference(mirror, text)
        if not (areas := [area for area in list_areas(mirror) if path and area.path.lower() == path.lower()]):
            raise UsageError(f"{text} is not in the mirror, which has no group or project {path!r}. {SYNTAX_HELP}")
        scans = (scan_area(mirror, area, resources & get_stored_resources(area.id)) for area in areas)
        versions = [version for scan in scans for version in scan if is_match(version.resource, version.record)]
    if any(version.resource in ("users", *AREA_RESOURCES) for version in versions):
        raise UsageError(f"{text} is a user, group or project. Pass a user as --user, and an area by its path.")
    if any("_directory" in version.record for version in versions):
        raise UsageError(f"{text} is a Git repository, which every sync would clone again. Purge its project instead.")
    if (record_count := len({get_record_digest(version.resource, version.record) for version in versions})) > 1:
        raise UsageError(f"{text} matches {record_count:,} records. Pass a full SHA, or PATH:RESOURCE:KEY.")
    if not versions:
        raise UsageError(f"{text} is not in the mirror or its history. It may have been purged already.")
    return versions


def _get_url_path(mirror: MirrorReader, text: str) -> str:
    if "://" not in text or text.startswith("gid://"):
        return text.strip("/")
    try:
        url, instance = urlsplit(text), urlsplit(mirror.manifest.host)
    except ValueError:
        raise UsageError(f"{text} is not a valid URL. {SYNTAX_HELP}") from None
    if url.hostname != instance.hostname:
        raise UsageError(f"{text} is not on {mirror.manifest.host}. If it is the same instance, omit the URL's host.")
    return url.path.removeprefix(instance.path).strip("/")


def _parse_reference(mirror: MirrorReader, text: str) -> tuple[str, set[str], Callable[[str, Record], bool]]:
    """Return the area's path, the resources to search, and a predicate that matches the record."""
    is_page = "://" in text.partition("#")[0][:9] or "/-/" in text
    if not is_page and len(parts := text.split(":", 2)) == 3:
        path, resource, key = parts
        if (resource := resource.lower()) not in RESOURCES:
            raise UsageError(f"{resource!r} is not a resource. `copima resources --list` describes them.")
        if resource in URL_KEY_FIELDS and key.isdecimal():  # users identify a thread by its iid
            return path, {resource}, lambda _, record: key == record.get(URL_KEY_FIELDS[resource])
        return path, {resource}, lambda name, record: key in (get_record_key(name, record), _get_number(record))
    page, _, fragment = text.partition("#")
    page = _get_url_path(mirror, page).partition("?")[0]
    if is_page and (match := NUMBERED_PAGE.fullmatch(page)):
        return unquote(match[1]), {match[2]}, lambda _, record: _get_number(record) == match[3]
    reference = parse_web_path(page) if is_page else (m := REFERENCE_PATTERN.fullmatch(text)) and parse_reference(m)
    if not reference or not reference.key:
        raise UsageError(f"{text} names no group, project or record in the mirror. {SYNTAX_HELP}")
    path, resource, key, is_title = reference
    if is_page and fragment:
        if not re.fullmatch(r"note_\d+", fragment):
            raise UsageError(f"{text} ends in an unknown anchor. To purge the whole record, omit #{fragment}.")
        return path, {"notes", "snippet_notes"}, lambda _, record: f"note_{_get_number(record)}" == fragment
    if resource == "commits":
        return path, {*COMMIT_KEY_FIELDS}, lambda name, each: each[COMMIT_KEY_FIELDS[name]].startswith(key.lower())
    field = "title" if is_title else URL_KEY_FIELDS.get(resource, RESOURCES[resource].key)
    return path, {resource}, lambda _, record: key == (_get_number(record) if field == "id" else record.get(field))


def _get_number(record: Record) -> str:
    return get_numeric_id(str(record.get("id")))
