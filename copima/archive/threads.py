"""Assembles the notes and events of a thread into the timeline that `show` and `site` display."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from copima.archive.content import STATUS_DESCRIPTIONS, get_username, parse_time
from copima.records import Record, get_numeric_id
from copima.storage.coverage import get_coverage
from copima.storage.state import MirrorState

THREAD_RESOURCES = ("issues", "merge_requests", "epics")
EVENT_RESOURCES = ("label_events", "state_events", "milestone_events")
# The resources whose records belong to a thread through `_parent`.
CHILD_RESOURCES = ("notes", *EVENT_RESOURCES, "issue_links", "merge_request_commits", "merge_request_files")

# A thread's records of CHILD_RESOURCES, or a commit's commit_comments, by resource.
type Children = Mapping[str, Sequence[Record]]
# The usernames by emoji name.
type Reactions = dict[str, list[str]]


@dataclass(slots=True)
class Entry:
    """A comment, a system note or an event."""

    created_at: str | None
    username: str
    body: str
    # An event has no note id, and its body is plain text instead of Markdown.
    note_id: str = ""
    is_system: bool = True
    is_internal: bool = False
    reactions: Reactions = field(default_factory=dict)


@dataclass(slots=True)
class Discussion:
    entries: list[Entry]
    # The file and line that the entry comments on.
    position: str = ""
    # None if the entry is not resolvable.
    is_resolved: bool | None = None
    resolved_by: str = ""


def build_timeline(thread: Record, children: Children) -> list[Discussion]:
    notes_by_discussion: dict[object, list[Record]] = defaultdict(list)
    for note in sorted(children.get("notes", ()), key=_get_note_order):
        notes_by_discussion[(note.get("discussion") or note).get("id")].append(note)
    for discussion in children.get("commit_comments", ()):
        notes_by_discussion[discussion["id"]] = list(map(convert_rest_note, discussion.get("notes") or ()))
    timeline = [_create_discussion(notes) for notes in notes_by_discussion.values() if notes]
    timeline += (Discussion([event]) for event in _iterate_events(thread, children))
    return sorted(timeline, key=lambda discussion: _get_seconds(discussion.entries[0].created_at))


def describe_missing_comments(state: MirrorState, area_id: str, parent_resource: str) -> str:
    """Return a warning if the stored threads or commits of the area can lack comments, and otherwise ""."""
    resource = "commit_comments" if parent_resource == "commits" else "notes"
    status = get_coverage(state, area_id, resource).status
    if resource == "notes":
        # Their coverage also reflects missing threads, which does not affect a thread that is stored.
        parent, notes = state.find_stream(area_id, parent_resource), state.find_stream(area_id, resource)
        if notes and notes.gaps:
            status = notes.list_gaps()[0].reason
        elif parent and parent.views and resource in state.get_checkpoint(parent.views[-1]).options.children:
            return ""
    description = STATUS_DESCRIPTIONS.get(status)
    return f"Comments may be missing: this area's {resource.replace('_', ' ')} {description}." if description else ""


def convert_rest_note(note: Record) -> Record:
    """Return a note of a commit with the field names that GraphQL uses."""
    position = {name.replace("_p", "P").replace("_l", "L"): v for name, v in (note.get("position") or {}).items()}
    return note | {"createdAt": note.get("created_at"), "position": position}


def group_reactions(record: Record) -> Reactions:
    reactions: Reactions = {}
    for reaction in record.get("awardEmoji") or ():
        reactions.setdefault(str(reaction.get("name")), []).append(get_username(reaction.get("user")))
    return reactions


def get_state(record: Record) -> str:
    state = str(record.get("state") or "").lower()
    return "open" if state == "opened" else state


def list_attributes(thread: Record) -> list[tuple[str, str]]:
    """Return the label and the text of each plain attribute that the thread, milestone or release has."""
    attributes = {
        "Type": str(thread.get("type") or "").capitalize().replace("_", " ").removesuffix("Issue"),
        "Branches": thread.get("sourceBranch") and f"{thread['sourceBranch']} → {thread.get('targetBranch')}",
        "Merge commit": str(thread.get("mergeCommitSha") or "")[:8],
        "Pipeline": str((thread.get("headPipeline") or {}).get("status") or "").lower(),
        "Tag": thread.get("tagName"),
        "Start date": str(thread.get("startDate") or "")[:10],
        "Due date": str(thread.get("dueDate") or "")[:10],
        "Weight": thread.get("weight"),
        "Time estimate": _format_duration(thread.get("timeEstimate")),
        "Time spent": _format_duration(thread.get("totalTimeSpent")),
    }
    return [(label, str(value)) for label, value in attributes.items() if value]


def list_people(thread: Record) -> list[tuple[str, list[str]]]:
    """Return the label and the usernames of each assigned role in `thread`."""
    roles = {"Assignees": "assignees", "Reviewers": "reviewers", "Approved by": "approvedBy"}
    return [(label, list(map(get_username, thread[name]))) for label, name in roles.items() if thread.get(name)]


def _format_duration(seconds: object) -> str:
    hours, minutes = divmod(seconds // 60, 60) if isinstance(seconds, int) else (0, 0)
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)


def _get_seconds(timestamp: object) -> int:
    return int(moment.timestamp()) if (moment := parse_time(timestamp)) else 0


def _get_note_order(note: Record) -> tuple[str, int, str]:
    number = get_numeric_id(str(note.get("id")))
    return str(note.get("createdAt")), len(number), number


def _create_discussion(notes: list[Record]) -> Discussion:
    entries = [
        Entry(
            note.get("createdAt"),
            get_username(note.get("author")),
            str(note.get("body") or ""),
            get_numeric_id(str(note.get("id"))),
            bool(note.get("system")),
            bool(note.get("internal")),
            group_reactions(note),
        )
        for note in notes
    ]
    discussion = Discussion(entries, _format_position(notes[0].get("position") or {}))
    if resolvable_notes := [note for note in notes if note.get("resolvable")]:
        discussion.is_resolved = all(note.get("resolved") for note in resolvable_notes)
        discussion.resolved_by = get_username(resolvable_notes[-1].get("resolvedBy")) * discussion.is_resolved
    return discussion


def _format_position(position: Record) -> str:
    """Format `position` as a path, line and commit. A deleted line has only its number in the old file."""
    path, head_sha = (
        position.get("newPath") or position.get("filePath"),
        (position.get("diffRefs") or {}).get("headSha"),
    )
    if position.get("newLine"):
        path = f"{path}:{position['newLine']}"
    elif position.get("oldLine"):
        path = f"{position.get('oldPath') or path}:{position['oldLine']} (deleted line)"
    return f"{path} at {head_sha[:8]}" if path and head_sha else str(path or "")


def _iterate_events(thread: Record, children: Children) -> Iterator[Entry]:
    for resource in EVENT_RESOURCES:
        for event in children.get(resource, ()):
            if resource == "state_events":
                text = "reopened" if event.get("state") == "opened" else str(event.get("state"))
            else:
                kind = resource.removesuffix("_events")
                target = event.get(kind) or {}
                action = "added" if event.get("action") == "add" else "removed"
                text = f"{action} the {kind} {target.get('name') or target.get('title') or '(deleted)'}"
            yield Entry(event.get("created_at"), get_username(event.get("user")), text)
    # GitLab records these as state events and not as notes, and a default crawl fetches no events.
    state, recorded_states = thread.get("state"), {event.get("state") for event in children.get("state_events", ())}
    if state in ("closed", "merged") and state not in recorded_states and thread.get(f"{state}At"):
        yield Entry(thread[f"{state}At"], get_username(thread.get("mergeUser")) * (state == "merged"), state)
