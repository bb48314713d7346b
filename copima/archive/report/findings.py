"""Reports the data missing from a mirror, with the command that fetches it."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from copima.archive.content import MirrorContent
from copima.config.catalog import OPTIONS
from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES, get_listing_resources, get_stored_resources
from copima.planning.saved import HIDDEN, SEALED_OPTIONS, mask_sealed_options, select_scope_options
from copima.records import INSTANCE, is_group
from copima.storage.coverage import (
    STATUS_ORDER,
    STATUS_RANKS,
    CoverageStatus,
    get_coverage,
    list_applicable_areas,
    list_reported_resources,
)
from copima.storage.reader import MirrorReader
from copima.storage.state import MirrorState
from copima.utils.text import format_timestamp

MAX_NAMED_AREAS = 3
HEADINGS: dict[CoverageStatus, str] = {
    "failed": "Requests failed.",
    "denied": "GitLab denied the account access.",
    "truncated": "GitLab or a size limit cut records short.",
    "disabled": "Features are disabled, or restricted to members. If they are disabled, nothing is missing.",
    "unsupported": "This GitLab's version or edition does not offer these, so they cannot be fetched.",
    "never_fetched": "These were not fetched.",
    "filtered": "These were fetched only in part.",
    "unverified": "These include records that the last account cannot see, which may have been deleted.",
}


class Finding(Struct):
    heading: str
    items: list[str] = []
    remedy: str = ""
    commands: list[str] = []
    # False if the mirror is complete despite this finding.
    is_gap: bool = True
    status: CoverageStatus | None = None


class Shortfall(NamedTuple):
    status: CoverageStatus
    # The affected part of each area, such as "the entire list".
    extent: str


# The ids of the areas, by resource and shortfall. The key None has the complete ones.
type CoverageTable = dict[str, dict[Shortfall | None, list[str]]]


def build_coverage_table(content: MirrorContent) -> CoverageTable:
    table: CoverageTable = {}
    state = content.mirror.state
    for resource in list_reported_resources(state):
        for area_id in list_applicable_areas(state, resource):
            coverage, shortfall = content.get_coverage(area_id, resource), None
            if coverage.status == "filtered" and RESOURCES[resource].is_per_parent and coverage.last_full_refresh:
                # The resource is complete for the stored parents, so its missing records have the same cause as theirs.
                names = RESOURCES[resource].parent_resources & get_stored_resources(area_id)
                statuses = (get_coverage(state, area_id, name).status for name in names)
                shortfall = Shortfall(min(statuses, key=STATUS_RANKS.__getitem__), "those of the missing records")
            elif coverage.status == "filtered":
                since = get_since_date(state, area_id, resource)
                shortfall = Shortfall("filtered", f"all that was last updated before {since}" if since else "some")
            elif coverage.status != "complete":
                is_stored = bool(state.get_file(area_id, resource).size)
                is_whole = not coverage.is_partial and coverage.status not in ("truncated", "unverified")
                extent = "some" if not is_whole else "any new or further records" if is_stored else "the entire list"
                shortfall = Shortfall(coverage.status, extent)
            table.setdefault(resource, {}).setdefault(shortfall, []).append(area_id)
    return table


def get_since_date(state: MirrorState, area_id: str, resource: str) -> str:
    """Return the earliest --since with which the filtered stream was listed, or "" if another filter applied."""
    streams = filter(None, (state.find_stream(area_id, name) for name in get_listing_resources(resource)))
    times = [since for each in streams for view in each.views if (since := state.get_checkpoint(view).options.since)]
    return format_timestamp(min(times))[:10] if times else ""


def list_findings(mirror: MirrorReader, table: CoverageTable, damaged_files: Collection[str]) -> list[Finding]:
    output_flag = f"--output {shlex.quote(str(mirror.root))}"
    has_failed_stream = any(key and key.status == "failed" for shortfalls in table.values() for key in shortfalls)
    findings = list(_list_step_findings(mirror, output_flag, has_failed_stream))
    crawl_commands = _list_crawl_commands(mirror, table)
    if damaged_files:
        items = [f"{_format_count(len(damaged_files), 'file')}, such as {min(damaged_files)}"]
        remedy = "To fetch them again, run"
        findings.append(Finding("Files are missing or damaged.", items, remedy, crawl_commands))
    for status in STATUS_ORDER:
        # Resources with the same shortfall in the same areas share one item.
        groups: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
        for resource, area_ids_by_shortfall in table.items():
            for shortfall, area_ids in area_ids_by_shortfall.items():
                if shortfall and shortfall.status == status:
                    groups[shortfall.extent, tuple(area_ids)].append(resource)
        if groups:
            resources = list(dict.fromkeys(name for names in groups.values() for name in names))
            items = [_describe_item(mirror.state, names, *key) for key, names in groups.items()]
            finding = Finding(HEADINGS[status], items, *_get_remedy(status, resources, output_flag, crawl_commands))
            finding.status = status
            # The Community Edition has no epics to fetch, whereas an old release only lacks the API for attachments.
            finding.is_gap = status != "unsupported" or not all(
                RESOURCES[name].is_enterprise or name in PARENT_RESOURCES for name in resources
            )
            findings.append(finding)
    return findings


def _list_step_findings(mirror: MirrorReader, output_flag: str, has_failed_stream: bool) -> Iterator[Finding]:
    """Yield the findings that stream coverage omits: a running or interrupted step, or a failure without a gap."""
    steps = mirror.get_steps()
    for state, heading, remedy in (
        ("running", "A crawl is running, so the records are not final.", ""),
        ("interrupted", "The last crawl was interrupted.", "To finish it, repeat its command, or run"),
        ("incomplete", "The last crawl ended with failures.", "To try again, run"),
    ):
        names = [name for name, step in steps.items() if step.state == state]
        if names and not (state == "incomplete" and has_failed_stream):
            yield Finding(
                heading, [f"Steps: {', '.join(names)}"], remedy, [f"copima sync {output_flag}"] * bool(remedy)
            )


def _get_remedy(
    status: CoverageStatus, resources: list[str], output_flag: str, crawl_commands: list[str]
) -> tuple[str, list[str]]:
    match status:
        case "failed":
            return "To try again, run", [f"copima sync {output_flag} --retry-failed"]
        case "denied" | "disabled":
            roles = sorted({RESOURCES[name].role for name in resources} - {"Guest", "Any user"})
            needs = f" (roles: {', '.join(roles)})" if roles else ""
            return f"With the token of an account that may read them{needs}, run", [f"copima sync {output_flag}"]
        case "never_fetched" | "filtered":
            return "To fetch them, run", crawl_commands
        case "truncated":
            return "The gaps name each limit. For a file that is too large, raise --max-file-mb.", []
        case "unverified":
            return "With the token that stored them, run", [f"copima sync {output_flag} --exact-after-days 0"]
    return "", []


def _list_crawl_commands(mirror: MirrorReader, resources: Collection[str]) -> list[str]:
    """Return a `crawl` command for each saved scope. `sync` would keep the saved --since and the other filters.

    The commands omit --only: a nested resource is complete only if one crawl fetches it with all of its parents.
    """
    start = ["copima", "crawl", "--host", mirror.manifest.host, "--output", str(mirror.root)]
    start += ["--pseudonymize"] * bool(mirror.manifest.pseudonyms)
    optional_resources = [name for name in resources if RESOURCES[name].is_optional]
    end = ["--with", ",".join(optional_resources)] if optional_resources else []
    return [shlex.join([*start, *flags, *end]) for flags in list_scope_flags(mirror)]


def list_scope_flags(mirror: MirrorReader) -> list[tuple[str, ...]]:
    """Return the flags of each distinct scope that the mirror has saved."""
    scopes = [select_scope_options(plan).options for plan in mirror.state.header.scope.plans]
    scopes = list(map(mask_sealed_options, scopes)) if mirror.manifest.pseudonyms else scopes
    return list(dict.fromkeys(tuple(_iterate_flags(scope)) for scope in scopes)) or [()]


def _iterate_flags(scope: Mapping[str, object]) -> Iterator[str]:
    for option in (OPTIONS[name] for name in (*SEALED_OPTIONS, "shard")):
        if value := scope.get(option.yaml_key):
            yield option.flag
            yield ",".join(value) if isinstance(value, list) else "PATH" if value == HIDDEN else str(value)


def _describe_item(state: MirrorState, resources: Iterable[str], extent: str, area_ids: tuple[str, ...]) -> str:
    subject = f"{', '.join(resources).replace('_', ' ').capitalize().replace('Ci ', 'CI ')}: {extent}"
    if area_ids == (INSTANCE,):
        return subject
    paths = sorted(state.areas[area_id].path or "the instance" for area_id in area_ids)
    more = f" and {len(paths) - MAX_NAMED_AREAS:,} more" if len(paths) > MAX_NAMED_AREAS else ""
    return f"{subject}, in {describe_areas(area_ids)} ({', '.join(paths[:MAX_NAMED_AREAS])}{more})"


def describe_areas(area_ids: Collection[str]) -> str:
    group_count = sum(map(is_group, area_ids))
    counts = {"project": len(area_ids) - group_count - (INSTANCE in area_ids), "group": group_count}
    return " and ".join(_format_count(count, noun) for noun, count in counts.items() if count)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
