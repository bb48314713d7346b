"""Lists the pages of a site, each with its template and all the records that it displays."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

from copima.archive import threads
from copima.archive.content import STATUS_DESCRIPTIONS, MirrorContent, format_time, get_area_kind, get_username
from copima.archive.site import paths
from copima.archive.site.catalog import SECTION_TITLES, Catalog, get_key
from copima.archive.site.links import AreaContext
from copima.gitlab.references import SIGILS, list_ancestor_paths
from copima.gitlab.resources import get_stored_resources
from copima.publishing.rules import ACCESS_LEVEL_FIELDS
from copima.records import Record, is_group
from copima.storage.state import AreaState

LIST_PAGE_SIZE = 200
FEATURES = {"issues": "issues", "merge_requests": "merge_requests", "releases": "releases", "wikis": "wiki"}


class Page(NamedTuple):
    # The directory of its index.html.
    path: str
    template: str
    variables: dict[str, Any]


class Row(Struct, array_like=True):
    """A record in a list."""

    page: str
    area_path: str
    reference: str
    title: str
    state: str
    author: str
    date: str
    labels: list[str]
    is_confidential: bool


class Namespace(Struct, array_like=True):
    """A group, project or user in a tree."""

    path: str
    name: str
    kind: str
    description: str = ""
    # Empty for a namespace that has no record.
    visibility: str = ""
    is_archived: bool = False


class Header(Struct):
    """The header of all pages of an area. It has no counts, so that a new thread changes no other thread's page."""

    namespace: Namespace
    # The title and the page of each section that has records.
    tabs: dict[str, tuple[str, str]] = {}
    members_only_sections: list[str] = []


def index_namespaces(content: MirrorContent) -> dict[str, Namespace]:
    """Return each area, and each namespace above one, by path. A personal namespace has no record."""
    namespaces = {}
    for area in content.areas.values():
        record = content.area_records.get(area.id, {})
        name, description = (
            str(record.get("name") or area.path.rpartition("/")[2]),
            str(record.get("description") or ""),
        )
        visibility, is_archived = str(record.get("visibility") or "unknown"), bool(record.get("archived"))
        namespaces[area.path] = Namespace(area.path, name, get_area_kind(area), description, visibility, is_archived)
    for path in {ancestor for each in namespaces for ancestor in list_ancestor_paths(each)} - namespaces.keys():
        namespaces[path] = Namespace(path, path.rpartition("/")[2], "namespace")
    return namespaces


def index_children(namespaces: Mapping[str, Namespace]) -> dict[str, list[Namespace]]:
    children = defaultdict(list)
    for each in sorted(namespaces.values(), key=lambda each: (each.kind == "project", each.path.lower())):
        children[each.path.rpartition("/")[0]].append(each)
    return dict(children)


def create_area_context(content: MirrorContent, area: AreaState) -> AreaContext:
    record = content.area_records.get(area.id, {})
    web_url, suffix = str(record.get("webUrl") or ""), f"/{area.path}"
    base_urls = [web_url.removesuffix(suffix).removesuffix("/groups")] if web_url.endswith(suffix) else []
    base_urls.append(content.mirror.manifest.host.rstrip("/"))
    return AreaContext(
        area.path, is_group(area.id), base_urls, (record.get("repository") or {}).get("rootRef") or "HEAD"
    )


def list_section_statuses(content: MirrorContent, area: AreaState) -> dict[str, str]:
    """Return a description of the missing data by section, or "". The key "notes RESOURCE" is for comments."""
    resources = [name for name in SECTION_TITLES if name in get_stored_resources(area.id)]
    statuses = {name: STATUS_DESCRIPTIONS.get(content.get_status(area.id, name), "") for name in resources}
    return statuses | {
        f"notes {name}": threads.describe_missing_comments(content.mirror.state, area.id, name)
        for name in threads.THREAD_RESOURCES
        if content.mirror.state.get_file(area.id, name).size and not statuses.get(name, "").startswith("are omitted")
    }


class AreaPages:
    def __init__(
        self, content: MirrorContent, catalog: Catalog, area: AreaState, namespace: Namespace, statuses: dict[str, str]
    ) -> None:
        self._content, self._catalog, self._area, self._statuses = content, catalog, area, statuses
        self._records = {name: records for name in SECTION_TITLES if (records := content.get_records(area.id, name))}
        tabs = {name: (SECTION_TITLES[name], self._get_list_page(name)) for name in self._records}
        self._header = Header(namespace, tabs, list(self._find_members_only_sections()))
        # By milestone id, for this area's milestones and for those of its groups.
        self.milestone_rows: dict[str, list[Row]] = defaultdict(list)

    def list_pages(self, children: list[Namespace]) -> list[Page]:
        pages: list[Page] = []
        rows_by_section = {}
        for resource, records in self._records.items():  # threads come first, and fill `milestone_rows`
            rows = [self._create_row(resource, record) for record in records]
            rows_by_section[resource] = _sort_rows(resource, rows)
            pages += self._list_record_pages(resource, zip(rows, records, strict=True))
            pages += self._list_index_pages(resource, rows_by_section[resource])
        sections = [
            (name, SECTION_TITLES[name], len(rows), sum(row.state == "open" for row in rows), status, rows[:5])
            for name, status in self._statuses.items()
            if name in SECTION_TITLES
            for rows in [rows_by_section.get(name, [])]
        ]
        area_page, record = paths.get_area_page(self._area.path), self._content.area_records.get(self._area.id, {})
        pages.append(self._create_page(area_page, "area", record=record, sections=sections, children=children))
        if is_group(self._area.id):
            pages.append(Page(f"{paths.GROUP_PREFIX}/{area_page}", "redirect", {"target": area_page}))
        return pages

    def _create_page(self, path: str, template: str, **variables: Any) -> Page:
        return Page(path, template, {"header": self._header, **variables})

    def _get_list_page(self, resource: str) -> str:
        return paths.get_list_page(self._area.path, is_group(self._area.id), resource)

    def _find_members_only_sections(self) -> Iterator[str]:
        project = self._content.area_records.get(self._area.id, {})
        levels = next(iter(self._content.read_records(self._area.id, "project_features")), {})
        for resource, feature in FEATURES.items():
            level = (project.get(ACCESS_LEVEL_FIELDS.get(feature, "")) or {}).get("stringValue")
            if str(level or levels.get(f"{feature}_access_level")).lower() == "private":
                yield resource

    def _create_row(self, resource: str, record: Record) -> Row:
        key = get_key(resource, record)
        page, title = self._catalog.get_targets(self._area.id, resource)[key]
        row = Row(
            *(page, self._area.path, SIGILS.get(resource, "") + key, title or key, threads.get_state(record)),
            get_username(record.get("author")),
            format_time(record.get("releasedAt") or record.get("createdAt")),
            [str(label.get("title")) for label in record.get("labels") or ()],
            bool(record.get("confidential")),
        )
        if milestone_id := (record.get("milestone") or {}).get("id"):
            self.milestone_rows[milestone_id].append(row)
        return row

    def _list_record_pages(self, resource: str, entries: Iterable[tuple[Row, Record]]) -> Iterator[Page]:
        children: dict[object, dict[str, list[Record]]] = defaultdict(dict)
        for name in threads.CHILD_RESOURCES if resource in threads.THREAD_RESOURCES else ():
            for child in self._content.get_records(self._area.id, name):
                children[child.get("_parent")].setdefault(name, []).append(child)
        for row, record in entries:
            yield self._create_page(
                *(row.page, "record"),
                section=resource,
                row=row,
                record=record,
                children=children.get(record.get("id"), {}),
                rows=self.milestone_rows.pop(record["id"], []) if resource == "milestones" else [],
                warning=self._statuses.get(f"notes {resource}", ""),
            )
            if "/-/work_items/" in urlsplit(str(record.get("webUrl") or "")).path:
                alias = f"{self._get_list_page('work_items')}/{row.page.rpartition('/')[2]}"
                yield Page(alias, "redirect", {"target": row.page})

    def _list_index_pages(self, resource: str, rows: list[Row]) -> Iterator[Page]:
        batches, first_page = list(batched(rows, LIST_PAGE_SIZE, strict=False)), self._get_list_page(resource)
        list_pages = [first_page, *(f"{first_page}/~{number}" for number in range(2, len(batches) + 1))]
        states = [row.state for row in rows if row.state]
        variables: dict[str, Any] = {
            "section": resource,
            "list_pages": list_pages,
            "status": self._statuses.get(resource, ""),
        }
        variables |= {"state_counts": {state: states.count(state) for state in dict.fromkeys(states)}}
        for index, batch in enumerate(batches):
            yield self._create_page(list_pages[index], "list", rows=batch, page_index=index, **variables)


def _sort_rows(resource: str, rows: list[Row]) -> list[Row]:
    """Sort `rows`: wiki pages alphabetically, and other records with the open ones first, and then the newest."""
    if resource == "wikis":
        return sorted(rows, key=lambda row: (row.reference.lower() != "home", row.reference.lower()))
    return sorted(
        rows,
        key=lambda row: (row.state in ("open", "active"), row.date, len(row.reference), row.reference),
        reverse=True,
    )
