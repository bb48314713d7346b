"""Builds a site, or updates it. The unit of work is an area, and an unchanged one is not read.

The build cache has a key for each unit and each page: a hash of its inputs, and of the results of its catalog queries.
The cache is valid only for the site's last finished build.
"""

import secrets
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from copima import archive
from copima.archive.cache import open_cache
from copima.archive.content import MirrorContent, defer_garbage_collection, get_file_versions
from copima.archive.report.data import collect_report_data
from copima.archive.report.page import list_warnings, read_asset, render_report
from copima.archive.report.statistics import CHARTED_RESOURCES, ProjectStatistics, compute_statistics
from copima.archive.site import pages, paths, search_files
from copima.archive.site.catalog import SECTION_TITLES, Catalog, Query, read_attachment
from copima.archive.site.files import SiteFiles, open_site_files
from copima.archive.site.links import AreaContext
from copima.archive.site.renderer import Renderer
from copima.archive.threads import CHILD_RESOURCES
from copima.exceptions import UsageError
from copima.gitlab.resources import RESOURCES
from copima.publishing.visibility import OmissionReason
from copima.records import INSTANCE, is_group
from copima.storage.reader import open_mirror
from copima.storage.state import AreaState
from copima.streams import StreamKey

SCHEMA = """
    CREATE TABLE units (unit TEXT PRIMARY KEY, summary BLOB, file_keys BLOB);
    CREATE TABLE builds (id TEXT);
    CREATE TABLE users (name TEXT PRIMARY KEY, answer BLOB) WITHOUT ROWID
"""
ROOT_UNIT = ""
DISPLAYED_RESOURCES = {*SECTION_TITLES, *CHILD_RESOURCES, "labels", "attachments"}
SOURCE_RESOURCES = {*DISPLAYED_RESOURCES, *CHARTED_RESOURCES, "project_features"}
PROGRESS_INTERVAL = 1000  # areas


class CacheKey(Struct, array_like=True, gc=False):
    digest: bytes
    queries: list[Query]


class UnitSummary(Struct, array_like=True, gc=False):
    """The data of an area that other units of the site depend on."""

    key: CacheKey
    # The usernames that the unit's pages have looked up, in lower case, one per line.
    usernames: str
    statistics: ProjectStatistics | None
    titles: bytes
    search_file_size: int
    milestone_rows: dict[str, list[pages.Row]]
    omission_counts: dict[str, int]
    damaged_attachment_count: int


class Output(NamedTuple):
    path: str
    # The content depends only on this value and on the results of catalog queries.
    inputs: object
    # Returns None if the file cannot be created.
    render: Callable[[], bytes | None]


@dataclass
class BuildResult:
    directory: Path
    written_count: int
    deleted_count: int
    warnings: list[str]
    omitted_areas: Counter[OmissionReason]
    # In the areas that are not omitted.
    omitted_records: Counter[str]

    def describe_changes(self) -> Iterator[str]:
        yield f"Wrote {self.written_count:,} files in {self.directory}, and deleted {self.deleted_count:,}."
        for noun, counts in (("groups and projects", self.omitted_areas), ("records", self.omitted_records)):
            yield from (f"Omitted {noun}: {count:,}, because {reason}." for reason, count in counts.most_common())
        if self.omitted_records[OmissionReason.UNKNOWN_FEATURE]:
            yield "To record what is public, run `copima sync --with wikis,project_features`, and build again."


@defer_garbage_collection()
def build_site(
    root: Path, directory: Path, is_public: bool | None, report_progress: Callable[[str], object]
) -> BuildResult:
    """Build or update the site in `directory`. `is_public` is None without --public and --no-public."""
    content = MirrorContent(open_mirror(root), bool(is_public))
    cache_name = f"site-{xxh3_64_hexdigest(bytes(directory.resolve()))}"
    with open_site_files(directory, root) as files, open_cache(root, cache_name, SCHEMA) as cache:
        if is_public is None and files.get_property("is_public"):
            raise UsageError(
                f"{directory} is a public site. Pass --public, or --no-public to add private records to it."
            )
        if cache.execute("SELECT id FROM builds").fetchone() != (files.get_property("build_id"),):
            cache.execute("DELETE FROM units")
        files.set_property("build_id", "")
        files.set_visibility(bool(is_public))
        builder = SiteBuilder(content, files, cache)
        warnings = builder.build_units(report_progress)
        files.flush_files()
        files.require_no_foreign_files()
        cache.execute("DELETE FROM builds")
        cache.execute("INSERT INTO builds VALUES (?)", [build_id := secrets.token_hex()])
        cache.commit()
        files.finish_build(build_id)
    omitted_records = sum(
        (Counter(each.omission_counts) for each in builder.summaries.values() if each.omission_counts), Counter[str]()
    )
    return BuildResult(
        directory, files.written_count, files.deleted_count, warnings, content.omitted_areas, omitted_records
    )


class SiteBuilder:
    def __init__(self, content: MirrorContent, files: SiteFiles, cache: sqlite3.Connection) -> None:
        self._content, self._files, self._cache, self._mirror = content, files, cache, content.mirror
        self._catalog = Catalog(content)
        self._renderer = Renderer(self._catalog, self._mirror.manifest.host)
        self._namespaces = pages.index_namespaces(content)
        self._children = pages.index_children(self._namespaces)
        self._file_versions = {
            area.id: get_file_versions(self._mirror.root, area.directory, RESOURCES)
            for area in (self._mirror.state.areas[INSTANCE], *content.areas.values())
        }
        self._statuses = {area.id: pages.list_section_statuses(content, area) for area in content.areas.values()}
        self._incomplete_units = files.find_incomplete_units()
        view = content.public_view
        self._salt = _hash_value(
            [_hash_program(), self._mirror.manifest.host, view and view.get_visibility_cache_key()]
        )
        self.summaries: dict[str, UnitSummary] = {}

    def build_units(self, report_progress: Callable[[str], object]) -> list[str]:
        """Build every unit of the site, and return the warnings."""
        # Projects come first, because a group's milestone lists their threads.
        areas = sorted(self._content.areas.values(), key=lambda area: (is_group(area.id), area.path))
        self._catalog.area_versions = {area.path.lower(): self._compute_area_version(area) for area in areas}
        units = {ROOT_UNIT, *(area.path for area in areas)}
        self._files.delete_units(units)
        summaries = dict(self._cache.execute("SELECT unit, summary FROM units"))
        self._cache.executemany("DELETE FROM units WHERE unit = ?", zip(summaries.keys() - units))
        changed_usernames = self._update_cached_users()
        decoder, built_count = msgspec.msgpack.Decoder(UnitSummary), 0
        for area in areas:
            inputs = self._catalog.area_versions[area.path.lower()], self._children.get(area.path, [])
            summary = decoder.decode(summaries[area.path]) if area.path in summaries else None
            if (
                not summary
                or summary.damaged_attachment_count
                or area.path in self._incomplete_units
                or not changed_usernames.isdisjoint(summary.usernames.split("\n"))
                or not self._is_current(summary.key, inputs)
            ):
                summary, built_count = self._build_area(area, inputs), built_count + 1
                if built_count % PROGRESS_INTERVAL == 0:
                    report_progress(f"Built {len(self.summaries) + 1:,} of {len(areas):,} groups and projects.")
            self.summaries[area.id] = summary
            for milestone_id, rows in summary.milestone_rows.items():
                self._catalog.milestone_rows[milestone_id] += rows
        return self._build_root()

    def _update_cached_users(self) -> set[str]:
        """Update the cached users, and return the names whose `find_user` result differs from the last build's."""
        answers = {(name, _hash_value(self._catalog.find_user(name))) for name in self._catalog.users}
        cached_answers = set(self._cache.execute("SELECT * FROM users"))
        self._cache.executemany("DELETE FROM users WHERE name = ? AND answer = ?", cached_answers - answers)
        self._cache.executemany("INSERT INTO users VALUES (?, ?)", answers - cached_answers)
        return {name for name, _ in answers ^ cached_answers}

    def _compute_area_version(self, area: AreaState) -> bytes:
        view = self._content.public_view
        sources = {
            name: (
                file_version,
                self._mirror.state.get_file(area.id, name),
                view and view.check_stream(StreamKey(area.id, name)),
            )
            for name, file_version in self._file_versions[area.id].items()
            if name in SOURCE_RESOURCES
        }
        return _hash_value(
            [area.id, area.path, sources, self._statuses[area.id], self._content.area_records.get(area.id)]
        )

    def _create_key(self, inputs: object, queries: Iterable[Query]) -> CacheKey:
        queries = sorted(queries)
        return CacheKey(
            _hash_value([self._salt, inputs, [self._catalog.run_query(*query) for query in queries]]), queries
        )

    def _is_current(self, key: CacheKey, inputs: object) -> bool:
        return self._create_key(inputs, key.queries).digest == key.digest

    def _write_unit(self, unit: str, outputs: list[Output]) -> dict[str, CacheKey]:
        """Write the files whose keys have changed, delete the unit's other files, and return the keys by path."""
        row = self._cache.execute("SELECT file_keys FROM units WHERE unit = ?", [unit]).fetchone()
        is_reusable = row and unit not in self._incomplete_units
        old_keys = msgspec.msgpack.decode(row[0], type=dict[str, CacheKey]) if is_reusable else {}
        self._files.delete_files(unit, {output.path for output in outputs})
        keys = {}
        for path, inputs, render in outputs:
            if path in old_keys and self._is_current(old_keys[path], inputs):
                keys[path] = old_keys[path]
                continue
            self._catalog.queries.clear()
            if (content := render()) is not None:
                self._files.write_file(unit, path, content)
                keys[path] = self._create_key(inputs, self._catalog.queries)
        return keys

    def _save_unit(self, unit: str, summary: UnitSummary | None, file_keys: dict[str, CacheKey]) -> None:
        self._cache.execute(
            "REPLACE INTO units VALUES (?, ?, ?)", [unit, *map(msgspec.msgpack.encode, (summary, file_keys))]
        )

    def _create_page_output(self, page: pages.Page, area: AreaContext) -> Output:
        return Output(f"{page.path}/{paths.PAGE_FILE}", (page, area), partial(self._renderer.render_page, page, area))

    def _build_area(self, area: AreaState, inputs: object) -> UnitSummary:
        content, catalog = self._content, self._catalog
        catalog.start_unit()
        area_pages = pages.AreaPages(content, catalog, area, self._namespaces[area.path], self._statuses[area.id])
        context = pages.create_area_context(content, area)
        outputs = [
            self._create_page_output(page, context) for page in area_pages.list_pages(self._children.get(area.path, []))
        ]
        outputs += [
            Output(
                paths.get_attachment_path(area.path, key), record, partial(read_attachment, self._mirror, area, record)
            )
            for key, record in catalog.list_attachments(area).items()
        ]
        documents, titles = search_files.encode_area_documents(content, catalog, area)
        if documents:
            outputs.append(_create_file_output(search_files.get_documents_path(area), documents))
        file_keys = self._write_unit(area.path, outputs)
        statistics = None if is_group(area.id) else compute_statistics(content, area.id)
        page_queries = {query for key in file_keys.values() for query in key.queries}
        usernames = "\n".join(query[1].lower() for query in page_queries if query[0] == "find_user")
        # The other queries would read records, so the unit compares the version of each area that they consulted.
        queries = {query for query in page_queries if query[0] == "list_milestone_rows"}
        queries |= {("get_area_version", path) for path in content.consulted_paths}
        omissions = (content.omitted_records.get(StreamKey(area.id, name), Counter()) for name in DISPLAYED_RESOURCES)
        summary = UnitSummary(
            *(self._create_key(inputs, queries), usernames, statistics, titles, len(documents)),
            area_pages.milestone_rows,
            {str(reason): count for reason, count in sum(omissions, Counter[OmissionReason]()).items()},
            len({output.path for output in outputs} - file_keys.keys()),
        )
        self._save_unit(area.path, summary, file_keys)
        return summary

    def _build_root(self) -> list[str]:
        content, summaries = self._content, self.summaries
        statistics = {area_id: summary.statistics for area_id, summary in summaries.items() if summary.statistics}
        data = collect_report_data(content, statistics, self._file_versions)
        data["pagePaths"] = [(path, page) for path in self._namespaces if (page := paths.get_area_page(path)) != path]
        sizes = {area_id: summary.search_file_size for area_id, summary in summaries.items()}
        files = {
            paths.PAGE_FILE: render_report(data, self._renderer.render_navigation()),
            f"{paths.ASSET_DIRECTORY}/site.css": (
                read_asset("theme.css") + read_asset("site/assets/site.css")
            ).encode(),
            **{
                f"{paths.ASSET_DIRECTORY}/{name}": read_asset(f"site/assets/{name}").encode()
                for name in ("search.js", "redirect.js")
            },
            paths.NOT_FOUND_FILE: read_asset(f"site/assets/{paths.NOT_FOUND_FILE}").encode(),
            search_files.AREAS_PATH: search_files.encode_areas(content, self._namespaces, sizes),
            search_files.TITLES_PATH: b"".join(summary.titles for summary in summaries.values()),
            search_files.SERVER_PATH: b"// `copima site --serve` replaces this file.\n",
        }
        root_pages = [
            pages.Page(paths.EXPLORE_PAGE, "explore", {"children_by_path": self._children}),
            pages.Page(paths.SEARCH_PAGE, "search", {"section": "search"}),
            *self._list_namespace_pages(),
        ]
        self._catalog.start_unit()
        outputs = [_create_file_output(path, content) for path, content in files.items()]
        outputs += (self._create_page_output(page, AreaContext()) for page in root_pages)
        self._save_unit(ROOT_UNIT, None, self._write_unit(ROOT_UNIT, outputs))
        damaged_count = sum(summary.damaged_attachment_count for summary in summaries.values())
        warning = (
            f"Attachments that are missing or damaged in the mirror: {damaged_count:,}. A crawl fetches them again."
        )
        return list_warnings(data) + [warning] * bool(damaged_count)

    def _list_namespace_pages(self) -> Iterator[pages.Page]:
        """Yield a page for each user to whom a page links, and for each namespace that has no record."""
        usernames = {name for summary in self.summaries.values() for name in summary.usernames.split("\n")}
        users = self._catalog.users
        page_paths = {name: users[name]["username"] for name in usernames & users.keys()}
        page_paths |= {path.lower(): path for path, each in self._namespaces.items() if each.kind == "namespace"}
        for name in sorted(page_paths.keys() - self._content.areas.keys()):
            path, user = page_paths[name], users.get(name)
            header = pages.Header(
                pages.Namespace(path, str((user or {}).get("name") or path), "user" if user else "group")
            )
            variables = {"header": header, "user": user, "children": self._children.get(path, [])}
            yield pages.Page(paths.get_area_page(path), "namespace", variables)


def _create_file_output(path: str, content: bytes) -> Output:
    return Output(path, xxh3_128_digest(content), lambda: content)


def _hash_value(value: object) -> bytes:
    return xxh3_128_digest(msgspec.msgpack.encode(value))


def _hash_program() -> bytes:
    """Return a hash of the code and the templates, since an upgrade can change any page."""
    package = Path(archive.__file__).parent
    sources = (path for directory in (package, package.with_name("publishing")) for path in directory.rglob("*.*"))
    return _hash_value(
        [version("comrak"), version("nh3"), *(path.read_bytes() for path in sorted(sources) if path.suffix != ".pyc")]
    )
