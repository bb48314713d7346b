"""Formats a thread, a commit or search results for the terminal."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from copima.archive import threads
from copima.archive.content import format_time, get_area_kind, get_username
from copima.archive.lookup import Match
from copima.records import Record

if TYPE_CHECKING:
    from copima.archive.search import SearchHit

# Control characters, and those that reorder text or break a line. Joiners and other spaces are part of normal text.
UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
BODY_PREFIX = "│ "  # on every line of a body, so that its text cannot imitate another comment's heading


class Line(NamedTuple):
    # Pairs of text and Rich style.
    spans: list[tuple[str, str]]
    prefix: str = ""


def create_line(text: str = "", style: str = "", prefix: str = "") -> Line:
    return Line([(text, style)], prefix)


def print_lines(lines: Iterable[Line]) -> None:
    """Escape control characters. On a terminal, also apply the styles and wrap long lines."""

    def escape_text(text: str) -> str:
        return UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)

    if not sys.stdout.isatty():
        print(
            *((line.prefix + escape_text("".join(text for text, _ in line.spans))).rstrip() for line in lines), sep="\n"
        )
        return
    from rich.console import Console
    from rich.text import Text

    console, rows = Console(), []
    for spans, prefix in lines:
        text = Text.assemble(*((escape_text(text), style) for text, style in spans))
        rows += [
            Text.assemble((prefix, "dim"), row) for row in text.wrap(console, max(console.width - len(prefix), 20))
        ]
    console.print(Text("\n").join(rows), soft_wrap=True)


def format_match(match: Match) -> Iterator[Line]:
    record, reference = match.record, match.reference
    visibility = match.read_area_record().get("visibility")
    flags = [threads.get_state(record), *(name for name in ("draft", "confidential") if record.get(name))]
    flags += [f"{visibility} {get_area_kind(match.area)}"] * (visibility != "public")
    yield create_line(str(record.get("title") or record.get("name") or reference.key), "bold")
    yield create_line(" · ".join(filter(None, (reference.format_text(), *flags))), "cyan")
    attributes = _list_commit_attributes(record) if reference.resource == "commits" else _list_attributes(record)
    yield from (Line([(f"{label + ':':<15}", "dim"), (text, "")]) for label, text in attributes if text)
    yield create_line()
    yield from _format_body(record.get("description") or record.get("message") or record.get("content"), "")
    yield from _format_reactions(threads.group_reactions(record), "")
    is_thread = reference.resource in threads.THREAD_RESOURCES
    child_resources = threads.CHILD_RESOURCES if is_thread else ("commit_comments", "commit_diffs")
    if is_thread or reference.resource == "commits":
        children = {resource: match.read_children(resource) for resource in child_resources}
        yield from _format_related_records(children)
        for discussion in threads.build_timeline(record, children):
            yield from _format_discussion(discussion)
        if warning := threads.describe_missing_comments(match.mirror.state, match.area.id, reference.resource):
            yield from (create_line(), create_line(warning, "yellow"))


def _list_attributes(record: Record) -> list[tuple[str, str]]:
    return [
        ("Author", _format_users([get_username(record.get("author"))])),
        ("Created", format_time(record.get("createdAt"))),
        *((label, _format_users(usernames)) for label, usernames in threads.list_people(record)),
        ("Labels", ", ".join(str(label.get("title")) for label in record.get("labels") or ())),
        ("Milestone", (record.get("milestone") or {}).get("title") or ""),
        *threads.list_attributes(record),
    ]


def _list_commit_attributes(commit: Record) -> list[tuple[str, str]]:
    name, email = (commit.get(f"author_{part}") or commit.get(f"author{part.title()}") for part in ("name", "email"))
    stats = commit.get("stats")
    return [
        ("Author", f"{name or ''} <{email or ''}>"),
        ("Date", format_time(commit.get("authored_date") or commit.get("authoredDate"))),
        ("Parents", " ".join(sha[:8] for sha in commit.get("parent_ids") or ())),
        ("Lines", f"+{stats.get('additions')} -{stats.get('deletions')}" if stats else ""),
    ]


def _format_users(usernames: Iterable[str]) -> str:
    return ", ".join(f"@{name}" for name in usernames if name)


def _format_body(text: object, indent: str) -> Iterator[Line]:
    for line in re.split(r"\r?\n", str(text).strip("\r\n")) if text else ():
        yield create_line(line, prefix=indent + BODY_PREFIX)


def _format_reactions(reactions: threads.Reactions, indent: str) -> Iterator[Line]:
    if reactions:
        yield create_line(
            "  ".join(f":{name}: {_format_users(each)}" for name, each in reactions.items()), "dim", indent
        )


def _format_related_records(children: threads.Children) -> Iterator[Line]:
    formatters: dict[str, Callable[[Record], str]] = {
        "issue_links": lambda link: f"{link.get('linkType')} {(link.get('workItem') or {}).get('webUrl')}",
        "merge_request_commits": lambda commit: f"{commit['sha'][:8]} {commit.get('title')}",
        "merge_request_files": lambda file: f"{file['path']} +{file.get('additions')} -{file.get('deletions')}",
    }
    for resource, format_record in formatters.items():
        if records := children.get(resource):
            yield create_line()
            yield create_line(resource.rpartition("_")[2].title(), "bold")
            yield from (create_line(format_record(record), prefix="  ") for record in records)
    for file in children.get("commit_diffs", ()):
        yield create_line()
        yield create_line(str(file["new_path"]) + " (truncated)" * bool(file.get("_truncated")), "bold")
        for line in str(file.get("diff") or "").removesuffix("\n").split("\n"):
            yield create_line(line.removesuffix("\r"), {"+": "green", "-": "red"}.get(line[:1], ""), BODY_PREFIX)


def _format_discussion(discussion: threads.Discussion) -> Iterator[Line]:
    yield create_line()
    resolution = {True: "resolved", False: "unresolved", None: ""}[discussion.is_resolved]
    resolution += f" by @{discussion.resolved_by}" if discussion.resolved_by else ""
    if heading := " · ".join(filter(None, (discussion.position, resolution))):
        yield create_line(heading, "green" if discussion.is_resolved else "yellow")
    for index, entry in enumerate(discussion.entries):
        indent, author = "    " if index else "", _format_users([entry.username])
        details = f" · {format_time(entry.created_at)}" + " · internal note" * entry.is_internal
        if entry.is_system:
            # Some system notes, such as those for a new title or new commits, are HTML.
            text = " ".join(re.sub(r"</?(?:p|ul|li|code|span)\b[^<>]*>", "", entry.body.replace("<li>", " ")).split())
            yield create_line(f"• {author} {text}".replace("  ", " ", 1) + details, "dim", indent)
        else:
            yield Line([(author or "(unknown author)", "bold"), (details, "dim")], indent)
            yield from _format_body(entry.body, indent)
            yield from _format_reactions(entry.reactions, indent)


def format_hits(hits: Iterable[SearchHit]) -> Iterator[Line]:
    for hit in hits:
        details = (hit.type.replace("_", " "), hit.state, hit.author, hit.date, hit.restriction)
        yield Line([(hit.reference.format_text(), "cyan"), ("  ", ""), (hit.title, "bold")])
        yield create_line(" · ".join(filter(None, details)), "dim", "  ")
        if hit.snippet:
            yield Line([(text, "bold yellow" * (index % 2)) for index, text in enumerate(hit.snippet)], "  ")
        yield create_line()
