"""The data for searching without a server. Each file is a script, because a page from file:// cannot fetch JSON."""

from collections.abc import Mapping

import orjson

from copima.archive.content import MirrorContent
from copima.archive.documents import iterate_documents
from copima.archive.site import paths
from copima.archive.site.catalog import Catalog
from copima.archive.site.pages import Namespace
from copima.storage.paths import get_area_slug
from copima.storage.state import AreaState

DIRECTORY = f"{paths.ASSET_DIRECTORY}/search"
AREAS_PATH, TITLES_PATH, SERVER_PATH = (f"{DIRECTORY}/{name}.js" for name in ("areas", "titles", "server"))


def get_documents_path(area: AreaState) -> str:
    return f"{DIRECTORY}/{get_area_slug(area.id)}.js"


def encode_area_documents(content: MirrorContent, catalog: Catalog, area: AreaState) -> tuple[bytes, bytes]:
    """Return the script with the area's full text, and the one with its titles. search.js documents the rows."""
    rows, title_rows = [], []
    for each in iterate_documents(content, area, includes_commits=False):
        if target := catalog.get_targets(area.id, each.resource).get(each.key):
            restriction = each.restriction if each.restriction in ("confidential", "internal note") else ""
            page, title = target.page.partition("/-/")[2], "" if each.note_id else each.title
            row = (each.type, page, title, each.state, each.author, each.date, restriction)
            rows.append((*row, each.body, each.note_id))
            title_rows += [] if each.note_id else [row]
    documents, titles = (
        b"%s(%s,%s);\n" % (name, orjson.dumps(area.path), orjson.dumps(each)) if rows else b""
        for name, each in ((b"addDocuments", rows), (b"addTitles", title_rows))
    )
    return documents, titles


def encode_areas(content: MirrorContent, namespaces: Mapping[str, Namespace], sizes: Mapping[str, int]) -> bytes:
    """Return the script that lists the areas. `sizes` has the size of each area's full-text script."""
    rows = [
        (
            *(area.path, each.name, each.kind, each.visibility, each.description[:300]),
            paths.get_area_page(area.path),
            get_documents_path(area),
            sizes[area.id],
        )
        for area in content.areas.values()
        for each in [namespaces[area.path]]
    ]
    return b"addAreas(%s);\n" % orjson.dumps(sorted(rows))
