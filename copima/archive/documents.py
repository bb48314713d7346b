"""The searchable documents of an area, shared by the search index and the site's search files."""

from collections.abc import Iterator
from typing import NamedTuple

from copima.archive.content import MirrorContent, format_time, get_area_kind, get_username
from copima.archive.threads import THREAD_RESOURCES, convert_rest_note, get_state
from copima.records import Record, get_numeric_id
from copima.storage.state import AreaState

INDEXED_RESOURCES = frozenset({*THREAD_RESOURCES, "notes", "wikis", "commits", "commit_comments", "groups", "projects"})


class Document(NamedTuple):
    type: str
    # The record that `copima show` displays: for a note, its thread or commit.
    resource: str
    key: str
    note_id: str
    title: str
    body: str
    state: str
    # A username or, for a commit, "name <email>".
    author: str
    date: str
    # The reason why the document is not public, such as "confidential".
    restriction: str


def iterate_documents(content: MirrorContent, area: AreaState, includes_commits: bool = True) -> Iterator[Document]:
    visibility = content.area_records.get(area.id, {}).get("visibility")
    restriction = "" if visibility == "public" else f"{visibility or 'non-public'} {get_area_kind(area)}"
    parents: dict[str, Document] = {}

    def create_note_document(parent: Document, note: Record) -> Document:
        return parent._replace(
            type="note",
            note_id=get_numeric_id(str(note.get("id"))),
            body=str(note.get("body") or ""),
            author=get_username(note.get("author")),
            date=format_time(note.get("createdAt"))[:10],
            restriction="internal note" if note.get("internal") else parent.restriction,
        )

    for resource in THREAD_RESOURCES:
        for thread in content.get_records(area.id, resource):
            parents[thread["id"]] = Document(
                *(resource[:-1], resource, str(thread.get("iid")), ""),
                *(str(thread.get("title") or ""), str(thread.get("description") or ""), get_state(thread)),
                *(get_username(thread.get("author")), format_time(thread.get("createdAt"))[:10]),
                "confidential" if thread.get("confidential") else restriction,
            )
    for commit in content.read_records(area.id, "commits") if includes_commits else ():
        parents[commit["id"]] = Document(
            *("commit", "commits", str(commit["id"])[:12], ""),
            *(str(commit.get("title") or ""), str(commit.get("message") or ""), ""),
            f"{commit.get('author_name') or ''} <{commit.get('author_email') or ''}>",
            *(format_time(commit.get("authored_date"))[:10], restriction),
        )
    yield from parents.values()
    for note in content.get_records(area.id, "notes"):
        if not note.get("system") and (parent := parents.get(note.get("_parent", ""))):
            yield create_note_document(parent, note)
    for discussion in content.read_records(area.id, "commit_comments") if includes_commits else ():
        for note in discussion.get("notes") or ():
            if not note.get("system") and (parent := parents.get(discussion.get("_parent", ""))):
                yield create_note_document(parent, convert_rest_note(note))
    for page in content.get_records(area.id, "wikis"):
        slug, title, text = (str(page.get(name) or "") for name in ("slug", "title", "content"))
        yield Document("wiki", "wikis", slug, "", title, text, "", "", "", restriction)
