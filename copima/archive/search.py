"""The full-text index of a mirror, in SQLite's FTS5. It is updated before each search."""

import sqlite3
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest

from copima.archive import tokens
from copima.archive.cache import open_cache
from copima.archive.content import STATUS_DESCRIPTIONS, MirrorContent, defer_garbage_collection, get_file_versions
from copima.archive.documents import INDEXED_RESOURCES, Document, iterate_documents
from copima.archive.lookup import URL_ORIGIN
from copima.exceptions import UsageError
from copima.gitlab.references import Reference, list_ancestor_paths
from copima.storage.coverage import describe_coverage, summarize_coverage
from copima.storage.paths import JOURNAL_FILE, MANIFEST_FILE, SNAPSHOT_FILE
from copima.storage.reader import open_mirror
from copima.utils import filesystem

RESOURCES_BY_TYPE = {name: f"{name}s" for name in ("issue", "merge_request", "epic", "note", "wiki", "commit")}
STATES = ("open", "closed", "merged", "locked")
SPELLINGS = {"mr": "merge_request", "comment": "note", "opened": "open"}
MAX_TERM_COUNT, MAX_QUERY_LENGTH = 64, 2000
# BM25 takes about 2 µs for each match, so a word in a million commits cannot be ranked in full.
MAX_RANKED_MATCHES = 30_000
TRANSACTION_SIZE = 100_000  # documents
COLUMNS = ", ".join(Document._fields)
# The FTS table stores no text. A row is deleted by passing its tokens again, which depend on the Unicode version.
SCHEMA = f"""
    -- Unicode {unicodedata.unidata_version}
    CREATE TABLE properties (name TEXT PRIMARY KEY, value);
    CREATE TABLE areas (id INTEGER PRIMARY KEY, path TEXT UNIQUE, directory TEXT, file_versions BLOB);
    CREATE TABLE documents (id INTEGER PRIMARY KEY, area INTEGER, {COLUMNS});
    CREATE INDEX documents_by_area ON documents (area);
    CREATE VIRTUAL TABLE terms USING fts5 (title, body, facets, content = '', tokenize = "{tokens.TOKENIZER}")
"""


@dataclass(frozen=True)
class SearchQuery:
    """A search. A document matches if it has every word, and one value of each non-empty filter."""

    text: str
    areas: Sequence[str] = ()
    types: Sequence[str] = ()
    states: Sequence[str] = ()
    authors: Sequence[str] = ()
    limit: int = 20


class SearchHit(NamedTuple):
    reference: Reference
    note_id: str
    type: str
    title: str
    state: str
    author: str
    date: str
    restriction: str
    # The parts with odd indexes match the query.
    snippet: list[str]

    def to_json(self) -> dict[str, str]:
        fields = {name: getattr(self, name) for name in ("type", "title", "state", "author", "date", "restriction")}
        location = {"reference": self.reference.format_text(), "area": self.reference.path, "noteId": self.note_id}
        return location | fields | {"snippet": "".join(self.snippet)}


class SearchResult(NamedTuple):
    hits: list[SearchHit]
    # At most MAX_RANKED_MATCHES.
    match_count: int
    # The coverage warnings for the document types that were searched.
    warnings: list[str]


@contextmanager
def open_index(
    root: Path, is_public: bool = False, report_progress: Callable[[str], object] = lambda message: None
) -> Iterator[SearchIndex]:
    with open_cache(root, "search-public" if is_public else "search", SCHEMA) as database:
        yield SearchIndex(root, database, is_public, report_progress)


class SearchIndex:
    def __init__(
        self, root: Path, database: sqlite3.Connection, is_public: bool, report_progress: Callable[[str], object]
    ) -> None:
        self._root, self._database, self._is_public, self._report_progress = root, database, is_public, report_progress

    def find_documents(self, query: SearchQuery) -> SearchResult:
        terms = tokens.parse_terms(query.text)
        if not 0 < len(terms) <= MAX_TERM_COUNT or len(query.text) > MAX_QUERY_LENGTH:
            limits = f"at most {MAX_TERM_COUNT} words and {MAX_QUERY_LENGTH:,} characters"
            raise UsageError(f"The query must have a word with a letter or a digit, and {limits}.")
        types = _parse_choices("--type", query.types, RESOURCES_BY_TYPE)
        states = _parse_choices("--state", query.states, STATES)
        self.update_index()
        areas = [self._require_area(path) for path in query.areas]
        filters = {
            "area": areas,
            "type": types,
            "state": states,
            "author": [a.removeprefix("@") for a in query.authors],
        }
        facets = "".join(
            f" AND ({' OR '.join(_create_facet(name, value) for value in values)})"
            for name, values in filters.items()
            if values
        )
        rows, match_count = self._rank_matches(tokens.build_match_expression(terms), facets, query.limit)
        if any(versions != self._encode_versions(directory) for _, directory, versions, _ in rows):
            self.update_index(is_forced=True)  # a file was edited, possibly to remove this text
            rows, match_count = self._rank_matches(tokens.build_match_expression(terms), facets, query.limit)
        hits = [
            SearchHit(
                *(Reference(path, each.resource, each.key), each.note_id, each.type, each.title, each.state),
                *(each.author, each.date, each.restriction, tokens.create_snippet(each.body, terms)),
            )
            for path, _, _, each in rows
        ]
        warnings: dict[str, str] = orjson.loads(self._get_property("warnings"))
        return SearchResult(hits, match_count, [warnings[name] for name in types or warnings if name in warnings])

    def _rank_matches(self, words: str, facets: str, limit: int) -> tuple[list[tuple[str, str, bytes, Document]], int]:
        """Return the `limit` best matches and the count. Beyond MAX_RANKED_MATCHES, title matches are added."""
        sql = f"SELECT rowid, bm25(terms, 8, 1, 0) FROM terms(?) ORDER BY rowid DESC LIMIT {MAX_RANKED_MATCHES}"
        scores = dict(self._database.execute(sql, [f"{{title body}}: ({words}){facets}"]))
        if (match_count := len(scores)) == MAX_RANKED_MATCHES:
            scores = dict(self._database.execute(sql, [f"title: ({words}){facets}"])) | scores
        sql = f"SELECT path, directory, file_versions, {COLUMNS} FROM documents d JOIN areas a ON a.id = area"
        best_ids = sorted(scores, key=scores.__getitem__)[:limit]
        rows = (self._database.execute(f"{sql} WHERE d.id = ?", [document_id]).fetchone() for document_id in best_ids)
        return [(path, directory, versions, Document(*rest)) for path, directory, versions, *rest in rows], match_count

    def _require_area(self, path: str) -> str:
        path = URL_ORIGIN.sub("", path.strip()).removeprefix("/groups/").strip("/")
        sql = "SELECT 1 FROM areas WHERE substr(lower(path) || '/', 1, length(?1)) = ?1"
        if not self._database.execute(sql, [f"{path.lower()}/"]).fetchone():
            raise UsageError(f"--area: the mirror has no group or project {path}. Pass a full path, such as acme/app.")
        return path

    def _get_property(self, name: str) -> bytes:
        row = self._database.execute("SELECT value FROM properties WHERE name = ?", [name]).fetchone()
        return bytes(row[0]) if row else b""

    def _encode_versions(self, directory: str) -> bytes:
        return orjson.dumps(get_file_versions(self._root, directory, INDEXED_RESOURCES))

    @defer_garbage_collection()
    def update_index(self, is_forced: bool = False) -> None:
        """Index the areas whose files have changed. Unless `is_forced`, do nothing if no crawl has run since."""
        statuses = (filesystem.get_stat(self._root / name) for name in (MANIFEST_FILE, SNAPSHOT_FILE, JOURNAL_FILE))
        version = orjson.dumps([each and (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses])
        if version == self._get_property("version") and not is_forced:
            return
        content, database = MirrorContent(open_mirror(self._root), self._is_public), self._database
        rows = {path: (number, rest) for number, path, *rest in database.execute("SELECT * FROM areas")}
        if not rows and content.mirror.state.count_records().total() > TRANSACTION_SIZE:
            self._report_progress("Building the search index. Later searches reuse it.")
        database.execute("DELETE FROM properties")
        change_count = 0
        for area in content.areas.values():
            values = [area.directory, self._encode_versions(area.directory)]
            number, stored_values = rows.pop(area.path, (None, None))
            # The visibility of one area's records also depends on the other areas.
            if stored_values != values or self._is_public:
                sql = "REPLACE INTO areas VALUES (?, ?, ?, ?) RETURNING id"
                (number,) = database.execute(sql, [number, area.path, *values]).fetchone()
                change_count += self._replace_documents(number, area.path, list(iterate_documents(content, area)))
            if change_count >= TRANSACTION_SIZE:  # an interrupted build continues from here
                database.commit()
                change_count = 0
        for path, (number, _) in rows.items():
            self._replace_documents(number, path, [])
            database.execute("DELETE FROM areas WHERE id = ?", [number])
        properties = {"version": version, "warnings": orjson.dumps({} if self._is_public else _describe_gaps(content))}
        database.executemany("INSERT INTO properties VALUES (?, ?)", properties.items())
        database.commit()

    def _replace_documents(self, area_number: int, path: str, documents: list[Document]) -> int:
        """Return the number of inserted and deleted documents."""
        database, area_facets = (
            self._database,
            " ".join(_create_facet("area", p) for p in (path, *list_ancestor_paths(path))),
        )
        rows = database.execute(f"SELECT id, {COLUMNS} FROM documents WHERE area = ?", [area_number])
        stale_ids = {Document(*values): document_id for document_id, *values in rows}
        added = [each for each in dict.fromkeys(documents) if not stale_ids.pop(each, None)]
        database.executemany(
            "INSERT INTO terms (terms, rowid, title, body, facets) VALUES ('delete', ?, ?, ?, ?)",
            ((document_id, *_tokenize_document(each, area_facets)) for each, document_id in stale_ids.items()),
        )
        (last_id,) = database.execute("SELECT coalesce(max(id), 0) FROM documents").fetchone()
        database.executemany("DELETE FROM documents WHERE id = ?", zip(stale_ids.values()))
        database.executemany(
            f"INSERT INTO documents VALUES (?, ?{', ?' * len(Document._fields)})",
            ((document_id, area_number, *each) for document_id, each in enumerate(added, last_id + 1)),
        )
        database.executemany(
            "INSERT INTO terms (rowid, title, body, facets) VALUES (?, ?, ?, ?)",
            (
                (document_id, *_tokenize_document(each, area_facets))
                for document_id, each in enumerate(added, last_id + 1)
            ),
        )
        return len(added) + len(stale_ids)


def _tokenize_document(document: Document, area_facets: str) -> tuple[str, str, str]:
    """Return the title, body and facet tokens. Titles of notes and commits are omitted: they repeat other text."""
    title = "" if document.type in ("note", "commit") else document.title
    facets = f"{area_facets} {_create_document_facets(document.type, document.state, document.author)}"
    return tokens.tokenize_text(title), tokens.tokenize_text(document.body), facets


@lru_cache(100_000)
def _create_document_facets(document_type: str, state: str, author: str) -> str:
    authors = (_create_facet("author", each) for each in author.removesuffix(">").rsplit(" <", 1))
    return " ".join((_create_facet("type", document_type), _create_facet("state", state), *authors))


def _create_facet(name: str, value: str) -> str:
    """Return one token for a filter's value, so that FTS5 applies the filter without reading the documents."""
    return "f" + xxh3_64_hexdigest(f"{name} {tokens.fold_text(value.strip())}".encode(errors="replace"))


def _parse_choices(flag: str, texts: Sequence[str], choices: Sequence[str] | dict[str, str]) -> list[str]:
    values = []
    for text in texts:
        name = text.strip().lower().replace("-", "_").replace(" ", "_").removesuffix("s")
        if (value := SPELLINGS.get(name, name)) not in choices:
            raise UsageError(f"{flag}: {text!r} is not valid. Choose from: {', '.join(choices)}.")
        values.append(value)
    return values


def _describe_gaps(content: MirrorContent) -> dict[str, str]:
    """Return a warning for each document type that may be incomplete in the mirror."""
    coverage = summarize_coverage(content.mirror.state, RESOURCES_BY_TYPE.values())
    incomplete_statuses = STATUS_DESCRIPTIONS.keys() - {"unsupported", "disabled"}
    return {
        name: f"{resource}: {describe_coverage(coverage[resource])}"
        for name, resource in RESOURCES_BY_TYPE.items()
        if incomplete_statuses & coverage.get(resource, {}).keys()
    }
