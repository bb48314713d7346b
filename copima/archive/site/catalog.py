"""Resolves a page's queries about data other than its own records, such as whether a link's target exists.

A page records its queries. A later build renders it again only if its records or a query result have changed.
"""

import base64
import re
from collections import defaultdict
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from copima.archive.content import MirrorContent
from copima.archive.lookup import KEY_FIELDS
from copima.archive.site import paths
from copima.gitlab.references import Reference, list_ancestor_paths
from copima.records import INSTANCE, Record, get_numeric_id, is_group
from copima.storage.contents import is_content_intact
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState
from copima.streams import StreamKey

# The name of a method of Catalog, and its arguments.
type Query = tuple[str, ...]

SECTION_TITLES = {
    "issues": "Issues",
    "merge_requests": "Merge requests",
    "epics": "Epics",
    "milestones": "Milestones",
    "releases": "Releases",
    "wikis": "Wiki",
}
MAX_INLINE_SVG_SIZE = 2**20
COLOR_PATTERN = re.compile(r"#[0-9a-fA-F]{3,8}")


class Target(NamedTuple):
    page: str
    title: str


class Catalog:
    def __init__(self, content: MirrorContent) -> None:
        self._content = content
        # By an area's path in lower case: a hash of all inputs of its pages.
        self.area_versions: dict[str, bytes] = {}
        # By the id of a group's milestone: the list rows of the projects' threads that have it.
        self.milestone_rows: dict[str, list[Any]] = defaultdict(list)
        self.queries: set[Query] = set()
        self._answers: dict[Query, Any] = {}
        self.get_targets = lru_cache(2048)(self._index_targets)
        self._get_labels = lru_cache(2048)(self._index_labels)

    def run_query(self, *query: str) -> Any:
        self.queries.add(query)
        if query not in self._answers:
            self._answers[query] = getattr(self, query[0])(*query[1:])
        return self._answers[query]

    def start_unit(self) -> None:
        """Clear the caches, so that `content.consulted_paths` records every area that the next unit depends on."""
        self._answers.clear()
        self._content.consulted_paths.clear()
        self._content.get_records.cache_clear()

    def get_area_version(self, path: str) -> bytes | None:
        return self.area_versions.get(path.lower())

    def list_milestone_rows(self, milestone_id: str) -> list[Any]:
        return self.milestone_rows.get(milestone_id, [])

    def find_user(self, username: str) -> tuple[str, str] | None:
        """Return `username` in GitLab's letter case, and the user's full name."""
        user = self.users.get(username.lower())
        return (user["username"], str(user.get("name") or "")) if user else None

    @cached_property
    def users(self) -> dict[str, Record]:
        """The users by lower-case username. A public site has only the usernames that public records reference."""
        mirror, view = self._content.mirror, self._content.public_view
        users = mirror.iterate_records(StreamKey(INSTANCE, "users"))
        users_by_name = {user["username"].lower(): user for user in users if isinstance(user.get("username"), str)}
        if not view:
            return users_by_name
        return {
            name: {"username": user["username"]}
            for name, user in users_by_name.items()
            if name not in view.banned_usernames
        }

    def find_page(self, path: str, resource: str, key: str) -> Target | None:
        """Return the page for `key`: a number, slug, tag name, global id or, for a milestone, "title:TITLE"."""
        if resource == "milestones" and not key.isdecimal():  # a group's milestone is usable in all areas below it
            areas = filter(None, map(self._find_area, (path, *list_ancestor_paths(path))))
            return next(filter(None, (self.get_targets(area.id, resource).get(key) for area in areas)), None)
        if not (area := self._find_area(path)):
            return None
        if not resource:
            return Target(paths.get_area_page(area.path), area.path)
        if resource not in SECTION_TITLES or not (targets := self.get_targets(area.id, resource)):
            return None
        if not key or (resource == "wikis" and key == "pages" and key not in targets):
            return Target(paths.get_list_page(area.path, is_group(area.id), resource), SECTION_TITLES[resource])
        return targets.get(key) or targets.get(key.replace(" ", "-").removesuffix(".md"))

    def find_epic(self, path: str, epic_id: str) -> Target | None:
        targets = (self.find_page(each, "epics", epic_id) for each in (path, *list_ancestor_paths(path)))
        return next(filter(None, targets), None)

    def find_label(self, path: str, key: str) -> tuple[str, str] | None:
        """Return the title and color of the label that `key` identifies: its number, or "title:TITLE"."""
        areas = filter(None, map(self._find_area, (path, *list_ancestor_paths(path))))
        return next(filter(None, (self._get_labels(area.id).get(key) for area in areas)), None)

    def find_attachment(self, path: str, attachment_id: str) -> str | None:
        """Return the site path of the attachment `attachment_id` in the area `path`."""
        area = self._find_area(path)
        is_stored = area and attachment_id in self.list_attachments(area)
        return paths.get_attachment_path(area.path, attachment_id) if area and is_stored else None

    def get_svg_data_url(self, path: str, attachment_id: str) -> str | None:
        """Return an SVG attachment as a data URL, which gets its own origin. An SVG image runs no script."""
        area = self._find_area(path)
        record = area and self.list_attachments(area).get(attachment_id)
        if not area or not record or record["size"] > MAX_INLINE_SVG_SIZE:
            return None
        content = read_attachment(self._content.mirror, area, record)
        return f"data:image/svg+xml;base64,{base64.b64encode(content).decode()}" if content else None

    def list_attachments(self, area: AreaState) -> dict[str, Record]:
        if (key := ("list_attachments", area.id)) not in self._answers:
            records = self._content.read_records(area.id, "attachments")
            self._answers[key] = {each["id"]: each for each in records if each.get("_file") and "sha256" in each}
        attachments: dict[str, Record] = self._answers[key]
        return attachments

    def _find_area(self, path: str) -> AreaState | None:
        self._content.consulted_paths.add(path)
        return self._content.areas.get(path.lower())

    def _index_targets(self, area_id: str, resource: str) -> dict[str, Target]:
        list_page = paths.get_list_page(self._content.mirror.state.areas[area_id].path, is_group(area_id), resource)
        targets, folded_keys = {}, set()
        for record in sorted(self._content.get_records(area_id, resource), key=lambda each: get_key(resource, each)):
            key, title = get_key(resource, record), str(record.get("title") or record.get("name") or "")
            targets[key] = Target(f"{list_page}/{paths.escape_key(key, key.casefold() in folded_keys)}", title)
            folded_keys.add(key.casefold())
            if resource in ("milestones", "epics"):
                targets[record["id"]] = targets[f"title:{title}"] = targets[key]
        return targets

    def _index_labels(self, area_id: str) -> dict[str, tuple[str, str]]:
        labels = {}
        for label in self._content.get_records(area_id, "labels"):
            title, color = str(label.get("title")), COLOR_PATTERN.fullmatch(str(label.get("color")))
            labels[get_numeric_id(label["id"])] = labels[f"title:{title}"] = title, color[0] if color else ""
        return labels


def get_key(resource: str, record: Record) -> str:
    """Return the key that identifies `record` in its URL."""
    return str(record.get(KEY_FIELDS[resource]) or get_numeric_id(str(record.get("id"))))


def get_query_key(reference: Reference) -> str:
    return f"title:{reference.key}" if reference.is_title else reference.key


def read_attachment(mirror: MirrorReader, area: AreaState, record: Record) -> bytes | None:
    """Return the file's content if it matches the hash in `record`. A symlink could point to any local file."""
    directory = mirror.get_directory(area.id)
    return (directory / record["_file"]).read_bytes() if is_content_intact(directory, record) else None
