"""The resources that a crawl fetches, and the filters on each."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

from copima.config.options import Options
from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES, PARENT_RESOURCES, RESOURCES
from copima.planning.access import FetchOptions

ALIASES = {"mrs": "merge_requests", "comments": "notes", "diffs": "commit_diffs", "sizes": "file_sizes"}


class StreamSelection(NamedTuple):
    """The filters and options for one resource."""

    options: FetchOptions
    includes_inherited: bool = False
    commits_depth: int | None = None

    def merge_with(self, other: StreamSelection) -> StreamSelection:
        """Return the narrowest selection that includes both."""
        ours, theirs = self.options, other.options
        has_globs = ours.files_include and theirs.files_include
        options = FetchOptions(
            children=tuple(sorted({*ours.children, *theirs.children})),
            since=None if ours.since is None or theirs.since is None else min(ours.since, theirs.since),
            files_include=tuple(sorted({*ours.files_include, *theirs.files_include})) if has_globs else (),
            files_exclude=tuple(glob for glob in ours.files_exclude if glob in theirs.files_exclude),
            max_file_mb=max(ours.max_file_mb or 0, theirs.max_file_mb or 0) or None,
        )
        depth = max(self.commits_depth, other.commits_depth) if self.commits_depth and other.commits_depth else None
        return StreamSelection(options, self.includes_inherited or other.includes_inherited, depth)


def select_streams(options: Options, resources: frozenset[str]) -> dict[str, StreamSelection]:
    """Return the selection of each of `resources` that belongs to the steps in `options`."""
    selections = {}
    for name, resource in RESOURCES.items():
        if name in resources and resource.step in options.steps:
            children = (r for r in resources if name in PARENT_RESOURCES.get(r, ()) or name in RESOURCES[r].adds_to)
            fetch_options = FetchOptions(
                children=tuple(sorted(children)),
                since=options.since.timestamp() if options.since and resource.accepts_since else None,
                files_include=tuple(sorted(options.files_include)) if name == "files" else (),
                files_exclude=tuple(sorted(options.files_exclude)) if name == "files" else (),
                max_file_mb=options.max_file_mb if resource.is_raw else None,
            )
            includes_inherited = options.inherited_members and name == "members"
            depth = options.commits_depth if name == "commits" else None
            selections[name] = StreamSelection(fetch_options, includes_inherited, depth)
    return selections


def select_resources(options: Options) -> frozenset[str]:
    """Return the selected resources of all steps. Groups and projects are always selected, since they own the rest."""
    only, without = parse_resource_names(options.only, "--only"), parse_resource_names(options.without, "--without")
    if required := without.intersection(AREA_RESOURCES):
        raise UsageError(f"--without {min(required)}: every crawl needs the areas. Use --exclude to omit some.")
    disabled = without | {name for name in ("branches", "tags", "commits", "tree") if not getattr(options, name)}
    has_all = any(text.lower() == "all" for text in options.with_)
    requested = only | parse_resource_names([text for text in options.with_ if text.lower() != "all"], "--with")
    requested |= {"files"} if options.files else set()
    implied = {name for name, each in RESOURCES.items() if (has_all if each.is_optional else not only)}
    implied -= {name for name, each in RESOURCES.items() if each.is_backup and options.pseudonymize}
    selected = {*AREA_RESOURCES, "users", *requested, *implied} - disabled
    for name in sorted(requested - disabled):
        _add_dependencies(name, selected, disabled)
    while unmet := {name for name in selected if not all(choices & selected for choices in _list_dependencies(name))}:
        if conflicts := unmet & requested:
            missing = next(choices for choices in _list_dependencies(min(conflicts)) if not choices & selected)
            raise UsageError(
                f"{min(conflicts)} cannot be fetched without {' or '.join(sorted(missing))}. Enable that too."
            )
        selected -= unmet
    return frozenset(selected)


def _list_dependencies(name: str) -> list[frozenset[str]]:
    """Return sets of resources. The resource `name` requires at least one resource from each set."""
    resource = RESOURCES[name]
    parents = PARENT_RESOURCES.get(name) or resource.parent_resources
    return [choices for choices in (parents, *(frozenset([other]) for other in resource.dependencies)) if choices]


def _add_dependencies(name: str, selected: set[str], disabled: set[str]) -> None:
    for choices in _list_dependencies(name):
        if not choices & selected:
            defaults = {other for other in choices if not RESOURCES[other].is_optional}
            for other in (defaults or choices) - disabled:
                selected.add(other)
                _add_dependencies(other, selected, disabled)


def parse_resource_names(texts: Iterable[str], flag: str) -> set[str]:
    spellings = {name.replace("_", ""): name for name in RESOURCES} | ALIASES
    names = set()
    for text in texts:
        key = re.sub(r"[\s_-]|\.jsonl$", "", text.lower())
        if not (name := spellings.get(key) or spellings.get(key + "s")):
            matches = get_close_matches(text.lower(), RESOURCES, 1)
            remedy = f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(RESOURCES)}."
            raise UsageError(f"{flag}: there is no resource named {text!r}. {remedy}")
        names.add(name)
    return names
