"""Estimates a crawl's requests and duration from the server's counts."""

from collections import Counter
from datetime import timedelta
from math import ceil

from copima.config.options import Options
from copima.core.concurrency import INITIAL_LIMIT
from copima.gitlab.cost_model import COMMIT_MS, RECORD_MS, REQUEST_MS, SURVEY_MS, estimate_seconds
from copima.gitlab.graphql.batch_size import TARGET_SECONDS
from copima.gitlab.http import MAX_PAGE_SIZE
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES, get_area_resource
from copima.gitlab.resources.access import SHARES
from copima.gitlab.resources.types import RestEndpoint
from copima.planning.selection import select_resources
from copima.records import is_group
from copima.steps.repository.git.forecast import BACKUP_RESOURCES, GIT_RESOURCES, forecast_fetches
from copima.steps.survey import ServerCounts

# The average number of records in a batched query, with their notes and jobs. See docs/performance.md.
RECORDS_PER_QUERY = {"issues": 130, "merge_requests": 70, "pipelines": 350, "projects": 30, "groups": 40}
JOBS_PER_PIPELINE = 3
# The duration of an average query, as a share of the duration that a full one is sized for.
AVERAGE_QUERY_FILL = 0.65
# The share of the concurrent requests that are busy on average, with the ramp-up and the last pages.
UTILIZATION = 0.85
PRIOR_SECONDS = 0.3
STARTUP_REQUEST_COUNT = 3
MAX_LISTED_AREAS = 20


def format_estimate(survey: ServerCounts, options: Options) -> list[str]:
    selected = {name for name in select_resources(options) if RESOURCES[name].step in (*options.steps, "areas")}
    record_counts, counts_by_area = Counter(map(get_area_resource, survey.areas)), Counter[str]()
    for (area_id, resource), count in survey.counts.items():
        record_counts[resource] += count
        counts_by_area[area_id] += count
    commit_counts = _get_commit_counts(survey, options)
    fetches = forecast_fetches(options, survey.server, survey.areas.values(), selected)
    query_count = sum(ceil(count / RECORDS_PER_QUERY.get(name, MAX_PAGE_SIZE)) for name, count in record_counts.items())
    if "commits" in selected:
        record_counts["commits"] = sum(commit_counts.values())
    speed_factor = _calibrate_cost_model(survey)
    prices = {name: price for name, price in RECORD_MS.items() if name in selected}
    if "resources" not in options.steps:
        prices |= {name: SURVEY_MS[name] / 2 for name in AREA_RESOURCES}
    row_seconds = speed_factor * estimate_seconds(record_counts, prices)
    query_count = max(query_count, ceil(row_seconds / (AVERAGE_QUERY_FILL * TARGET_SECONDS)))
    request_count = STARTUP_REQUEST_COUNT + query_count + fetches.request_count
    request_count += _count_rest_requests(
        survey, selected - GIT_RESOURCES - BACKUP_RESOURCES, record_counts, list(commit_counts.values())
    )
    rest_counts = [count for area_id, count in commit_counts.items() if area_id not in fetches.read_area_ids]
    request_count += _count_rest_requests(
        survey, selected & GIT_RESOURCES, Counter(commits=sum(rest_counts)), rest_counts
    )
    row_seconds += speed_factor * sum(rest_counts) * COMMIT_MS / 1000 if "commits" in selected else 0
    areas = sorted(survey.areas.values(), key=lambda area: (-counts_by_area[area.id], area.path))
    lines = ["Areas, the largest first:", *(f"  {area.path}" for area in areas[:MAX_LISTED_AREAS])]
    lines += [f"  and {len(areas) - MAX_LISTED_AREAS:,} more"] if len(areas) > MAX_LISTED_AREAS else []
    lines += ["Records that GitLab can count (without notes, jobs and short lists):"]
    lines += [f"  {name:<24}{record_counts[name]:>12,}" for name in RESOURCES if name in record_counts]
    lines += fetches.format_lines()
    lines.append(f"Expected requests: about {request_count:,}")
    lines += _format_duration(survey, options, request_count, row_seconds)
    return [*lines, "Nothing was written."]


def _get_request_seconds(survey: ServerCounts) -> float:
    """Return the server's time for a request without rows."""
    return survey.server.runtime_seconds or min(survey.server.response_seconds, REQUEST_MS / 1000)


def _calibrate_cost_model(survey: ServerCounts) -> float:
    """Return how long this server has taken for the survey, relative to what the cost model predicts."""
    predicted_seconds = estimate_seconds(Counter(map(get_area_resource, survey.areas)), SURVEY_MS)
    measured_seconds = survey.service_seconds - survey.query_count * _get_request_seconds(survey)
    # A few areas take too little time to measure, so the first request's speed has the same weight as theirs.
    prior_factor = min(1, _get_request_seconds(survey) / (REQUEST_MS / 1000))
    return (max(0, measured_seconds) + PRIOR_SECONDS * prior_factor) / (predicted_seconds + PRIOR_SECONDS)


def _format_duration(survey: ServerCounts, options: Options, request_count: int, row_seconds: float) -> list[str]:
    server, per_minute = survey.server, survey.server.requests_per_minute or 0
    server_seconds = row_seconds + request_count * _get_request_seconds(survey)
    network_seconds = request_count * max(0, server.response_seconds - _get_request_seconds(survey))
    rate_limits = [
        (options.rate_limit, f"at our limit of {options.rate_limit:g} requests a second"),
        (per_minute / 60, f"at the server's limit of {per_minute} requests a minute"),
    ]

    def format_seconds(seconds: float) -> str:
        return str(timedelta(seconds=ceil(seconds)))

    def describe_duration(concurrency: int) -> tuple[str, str]:
        seconds = survey.service_seconds / 2 + (server_seconds + network_seconds) / (UTILIZATION * concurrency)
        bounds = [(request_count / rate, reason) for rate, reason in rate_limits if rate]
        seconds, reason = max([(seconds, f"if the server can take {concurrency} requests at a time"), *bounds])
        return format_seconds(seconds), reason

    fastest, slowest = (
        describe_duration(options.concurrency),
        describe_duration(min(INITIAL_LIMIT, options.concurrency)),
    )
    return [
        f"Expected server CPU time: {format_seconds(server_seconds)}",
        f"Expected duration: {', '.join(fastest)}" + (f"; {', '.join(slowest)}" if slowest != fastest else ""),
    ]


def _get_commit_counts(survey: ServerCounts, options: Options) -> dict[str, int]:
    """Return the number of commits on the default branch of each project that is not empty."""
    projects = (area for area in survey.areas.values() if not is_group(area.id) and not area.is_repository_empty)
    counts = {project.id: project.commit_count or 0 for project in projects}
    return {area_id: min(count, options.commits_depth or count) for area_id, count in counts.items()}


def _count_rest_requests(
    survey: ServerCounts, selected: set[str], record_counts: Counter[str], commit_counts: list[int]
) -> int:
    total = sum(count // MAX_PAGE_SIZE for count in commit_counts) if "commits" in selected else 0
    parent_counts = record_counts | Counter(jobs=JOBS_PER_PIPELINE * record_counts["pipelines"])
    for resource in (RESOURCES[name] for name in selected):
        if resource.is_enterprise and survey.server.is_enterprise is False:
            continue
        if resource is SHARES:  # GraphQL shows which few areas need a request
            continue
        for endpoint in (each for each in resource.sources if isinstance(each, RestEndpoint) and each.owner != "Query"):
            if not (parent := endpoint.parent):
                total += (
                    len(commit_counts) if resource.step == "repository" else record_counts[f"{endpoint.owner.lower()}s"]
                )
            elif not parent.excluded_resource and "notes" not in parent.resources:  # few records lead to one of those
                total += sum(parent_counts[name] for name in parent.resources)
    return total
