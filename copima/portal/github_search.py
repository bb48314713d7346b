"""Complete results from GitHub's search, which returns at most 1,000 per query and can time out."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlencode, urlsplit

from copima.config.options import Options
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.http import ApiRequest, get_error_messages
from copima.portal.context import SearchContext, describe_failure, get_nested, run_concurrently
from copima.portal.entries import Entry
from copima.portal.github_api import GitHubApi
from copima.portal.repository import format_time
from copima.records import Record

MAX_RESULTS, PAGE_SIZE = 1000, 100
MAX_CONSECUTIVE_INCOMPLETE_PAGES = 12
MIN_CREATION_TIME, SECOND = datetime(2007, 1, 1, tzinfo=UTC), timedelta(seconds=1)
TOPIC_PATTERN, ORG_PATTERN = re.compile(r"[a-z0-9][a-z0-9-]*"), re.compile(r"[\w.-]+", re.ASCII)
TimeRange = tuple[datetime, datetime]


def build_search_queries(options: Options) -> list[str]:
    """Return one query per topic and organisation. A query for several silently ignores an unknown organisation."""
    topics, orgs = _get_topics(options), _get_orgs(options)
    if not topics:
        raise UsageError(
            "--topic: a GitHub topic consists of letters, digits and hyphens. Pass at least one such topic."
        )
    if not all(map(ORG_PATTERN.fullmatch, orgs)):
        raise UsageError("--org takes an organisation's name as it appears in its URL, such as my-org.")
    qualifiers = "fork:true" + " archived:false" * (not options.include_archived)
    qualifiers += " is:public" * (options.visibility == ("public",))
    org_qualifiers = [f" org:{org}" for org in dict.fromkeys(orgs)] or [""]
    return [f"topic:{topic}{org_qualifier} {qualifiers}" for topic in topics for org_qualifier in org_qualifiers]


def _get_topics(options: Options) -> list[str]:
    """Return the topics that are valid on GitHub. The others can match only on GitLab."""
    return [topic for topic in dict.fromkeys(map(str.lower, options.topic)) if TOPIC_PATTERN.fullmatch(topic)]


def _get_orgs(options: Options) -> list[str]:
    return [re.sub(r"^@|^(https?://)?[^/]+/(orgs/)?", "", org.rstrip("/")) for org in options.org]


class RepositorySearch:
    def __init__(self, context: SearchContext, api: GitHubApi) -> None:
        self.items: dict[int, Record] = {}  # by repository id
        # The number of results that total_count included but no page contained.
        self.omitted_count = 0
        # The previously listed repositories for which GitHub now responds with 404.
        self.missing_names: set[str] = set()
        self._context, self._api = context, api
        self._incomplete_page_count = 0

    async def collect_results(self, query: str) -> None:
        """Add the results of `query` to `items`, and count those that GitHub reported but did not return."""
        result_ids: set[int] = set()
        total_count = await self._collect_range(query, None, result_ids)
        self.omitted_count += max(0, total_count - len(result_ids))

    async def _collect_range(self, query: str, time_range: TimeRange | None, result_ids: set[int]) -> int:
        """Bisect the inclusive range of creation times until each part is complete. Return the reported count."""
        qualifier = f" created:{format_time(time_range[0])}..{format_time(time_range[1])}" if time_range else ""
        page_ids, total_count, is_complete = await self._fetch_all_pages(query + qualifier)
        result_ids |= page_ids
        if is_complete:
            return total_count
        start, end = time_range or (MIN_CREATION_TIME, self._context.activity_window.end + timedelta(days=2))
        if start == end or self._incomplete_page_count >= MAX_CONSECUTIVE_INCOMPLETE_PAGES:
            raise CopimaError(
                f"{self._context.host} returns incomplete results for `{query}`, even when it is split by creation "
                "time. Run again later, or restrict the search with --org."
            )
        midpoint = start + (end - start) // SECOND // 2 * SECOND
        first_count = await self._collect_range(query, (start, midpoint), result_ids)
        second_count = await self._collect_range(query, (midpoint + SECOND, end), result_ids)
        return max(total_count, first_count + second_count)

    async def check_previous_entries(self, entries: Sequence[Entry]) -> None:
        """Fetch each previously listed repository that the search did not return. The search can omit results."""
        urls = (self._context.host, *(item["html_url"] for item in self.items.values()))
        web_hosts = {urlsplit(url).netloc for url in urls}
        orgs = {org.lower() for org in _get_orgs(self._context.options)}
        full_names = [
            entry["full_name"]
            for entry in entries
            if entry["id"] not in self.items
            and urlsplit(entry["html_url"]).netloc in web_hosts
            and (not orgs or entry["full_name"].partition("/")[0].lower() in orgs)
        ]
        await run_concurrently(self._check_repository, full_names)

    async def _check_repository(self, full_name: str) -> None:
        context = self._context
        response = await context.send_request(ApiRequest(f"/repos/{quote(full_name)}"), self._api.rest_url)
        if response.status in (404, 410):
            self.missing_names.add(full_name)
        elif response.status != 200 or not get_nested(response.data, "node_id"):
            raise CopimaError(
                f"{full_name} is in the existing file, but {context.host} neither lists it nor returns it "
                f"({describe_failure(response)}). Check that GITHUB_TOKEN is authorised for its organisation, or "
                "delete the file to accept the loss."
            )
        elif set(response.data.get("topics") or ()) & set(_get_topics(context.options)):
            self.items[response.data["id"]] = response.data
            self.omitted_count = max(0, self.omitted_count - 1)

    async def _fetch_all_pages(self, query: str) -> tuple[set[int], int, bool]:
        """Return the ids of the results, the reported count, and False if the query must be split."""
        result_ids: set[int] = set()
        for page_number in range(1, MAX_RESULTS // PAGE_SIZE + 1):
            page = await self._fetch_page(query, page_number)
            if page.get("incomplete_results"):
                await self._context.sleep(0.5)
                page = await self._fetch_page(query, page_number)
            page_items = {item["id"]: item for item in page["items"]}
            self.items |= page_items
            result_ids |= page_items.keys()
            total_count = page["total_count"]
            if page.get("incomplete_results") or total_count > MAX_RESULTS:
                return result_ids, total_count, False
            if page_number * PAGE_SIZE >= total_count:
                break
        # A change of order between pages can skip a result. Splitting does not help if a single page is short.
        return result_ids, total_count, len(result_ids) >= total_count or page_number == 1

    async def _fetch_page(self, query: str, page_number: int) -> Record:
        path = "/repositories?" + urlencode({"q": query, "per_page": PAGE_SIZE, "page": page_number})
        response = await self._context.send_request(ApiRequest(path), self._api.search_url)
        if "partial-results" in (sso_header := response.headers.get("x-github-sso", "")):
            raise UsageError(
                f"{self._context.host} omits the organisations for which GITHUB_TOKEN lacks SAML authorisation "
                f"(X-GitHub-SSO: {sso_header[:200]}). Authorise the token for them, or restrict the search with --org."
            )
        if response.status == 200 and isinstance(get_nested(response.data, "items"), list):
            is_incomplete = response.data.get("incomplete_results")
            self._incomplete_page_count = self._incomplete_page_count + 1 if is_incomplete else 0
            return dict(response.data)
        host, cause = self._context.host, describe_failure(response)
        if response.status == 422:
            reason = "; ".join(get_error_messages(response.data))[:300] or cause
            raise UsageError(
                f"{host} rejected the search `{query}` ({reason}). "
                "Check --org, and that GITHUB_TOKEN has access to that organisation."
            )
        if response.status == 403:
            raise UsageError(f"{host} rejected the search ({cause}). Check the permissions of GITHUB_TOKEN.")
        if (response.status or response.gateway_status) in (200, 404):
            raise UsageError(f"{self._api.rest_url} does not respond like a GitHub ({cause}). Check --github.")
        raise CopimaError(f"The search `{query}` failed on {host} ({cause}). Run again later.")
