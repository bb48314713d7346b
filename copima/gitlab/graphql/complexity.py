"""Fragments of query text, each with an estimate of its complexity (app/graphql/types/base_field.rb)."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# Fields with a declared complexity, which does not depend on their page size.
FIXED_COMPLEXITIES = {
    "Group.descendantGroups": 5,
    "MergeRequest.assignees": 5,
    "MergeRequest.closedAt": 5,
    "MergeRequest.labels": 5,
    "MergeRequest.mergedAt": 5,
    "MergeRequest.reviewers": 5,
    "Project.timelogs": 5,
    "SnippetBlob.rawPlainData": 10,
    "WorkItemWidgetDevelopment.closingMergeRequests": 10,
    "WorkItemWidgetHierarchy.children": 5,
    "WorkItemWidgetHierarchy.parent": 5,
    "WorkItemWidgetLinkedItems.linkedItems": 5,
}
# Complexity in addition to the default of 1: for a call to Gitaly, a default sort order or an expensive finder.
EXTRA_COMPLEXITIES = {
    "Commit.title": 1,
    "Group.projects": 10,
    "MergeRequest.commits": 1,
    "MergeRequest.diffHeadSha": 1,
    "MergeRequest.diffStats": 1,
    "Project.containerRepositories": 1,
    "Project.forksCount": 1,
    "Project.languages": 1,
    "Project.pipelines": 1,
    "Repository.empty": 1,
    "Repository.exists": 1,
    "Repository.rootRef": 1,
    "Snippet.blobs": 1,
}
# Connections without a resolver, whose page size adds no complexity.
CONNECTIONS_WITHOUT_RESOLVER = {
    "Epic.awardEmoji",
    "Issue.assignees",
    "MergeRequest.approvedBy",
    "MergeRequest.awardEmoji",
    "MergeRequest.commits",
    "Note.awardEmoji",
    "WorkItemWidgetAssignees.assignees",
    "WorkItemWidgetAwardEmoji.awardEmoji",
}
ROW_MULTIPLIERS = {"Board.lists": 0.005, "Epic.children": 0.001, "Group.epics": 0.001, "Project.snippets": 0.05}


class Fragment(NamedTuple):
    text: str
    complexity: int


EMPTY_FRAGMENT = Fragment("", 0)


def join_fragments(fragments: Iterable[Fragment]) -> Fragment:
    non_empty = [fragment for fragment in fragments if fragment.text]
    return Fragment(" ".join(each.text for each in non_empty), sum(each.complexity for each in non_empty))


def estimate_complexity(field: str, child_complexity: int, args: Mapping[str, str]) -> int:
    """Estimate `field` (Type.name). A page of n rows multiplies the result by 1 + n/100, or 1 + n/20 with `iids`."""
    if field in FIXED_COMPLEXITIES:
        return FIXED_COMPLEXITIES[field] + child_complexity
    base = 1 + EXTRA_COMPLEXITIES.get(field, 0) + ("sort" in args) + child_complexity
    page_size = args.get("first") or args.get("last")
    if page_size is None or field in CONNECTIONS_WITHOUT_RESOLVER:
        return base
    return int(base + base * (int(page_size) * ROW_MULTIPLIERS.get(field, 0.05 if "iids" in args else 0.01)))


def select_field(
    owner: str, name: str, children: Fragment = EMPTY_FRAGMENT, args: Mapping[str, str] | None = None, alias: str = ""
) -> Fragment:
    text = f"{alias}:{name}" if alias else name
    if args:
        text += "(" + ",".join(f"{key}:{value}" for key, value in args.items()) + ")"
    if children.text:
        text += "{" + children.text + "}"
    return Fragment(text, estimate_complexity(f"{owner}.{name}", children.complexity, args or {}))


def select_nodes(row: Fragment) -> Fragment:
    return select_field("", "nodes", row) if row.text else EMPTY_FRAGMENT


def format_literal(value: object) -> str:
    """Return `value` as JSON, which is a valid GraphQL literal, so that untrusted text cannot alter the query."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
