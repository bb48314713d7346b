"""The two ways to find projects: a filtered list through REST, and a lookup of given ids through GraphQL."""

from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import urlencode

from copima.exceptions import CopimaError, UsageError
from copima.gitlab.capabilities import ServerCapabilities, is_validation_error
from copima.gitlab.graphql.complexity import format_literal
from copima.gitlab.http import GRAPHQL_PATH, MAX_PAGE_SIZE, ApiRequest, ApiResponse, get_error_messages
from copima.records import Record
from copima.sampling.criteria import Criteria

type SendRequest = Callable[[ApiRequest], Awaitable[ApiResponse]]
LIST_PATH = "/api/v4/projects?"
PROJECT_FIELDS = "id fullPath starCount lastActivityAt archived visibility"
LANGUAGE_ARGUMENT = "programmingLanguageName"


class LookupFailedError(CopimaError):
    """A lookup has failed. A lookup of fewer ids may succeed."""


async def fetch_max_id(send_request: SendRequest) -> int:
    """Return the highest id among the projects that the account can read, or 0."""
    parameters = {"pagination": "keyset", "order_by": "id", "sort": "desc", "simple": "true", "per_page": 1}
    response = await send_request(ApiRequest(LIST_PATH + urlencode(parameters)))
    if response.error or not isinstance(response.data, list):
        raise CopimaError(
            f"GitLab does not list its projects ({response.error or response.message}). Run `copima test`."
        )
    return max((int(project["id"]) for project in response.data), default=0)


class ProjectList:
    """The ids of the projects that match the criteria for which REST has a filter, and the stars."""

    def __init__(self, send_request: SendRequest, criteria: Criteria) -> None:
        self._send_request, self._criteria = send_request, criteria
        # Few projects have stars, so a list that is sorted by them ends early.
        self._is_by_stars = criteria.min_stars > 0
        self._page_count = self._last_id = 0
        self.project_ids: set[int] = set()
        self.is_complete = False
        # The reason why the list cannot be continued.
        self.error = ""

    async def fetch_page(self) -> None:
        order: Record = (
            {"order_by": "star_count", "sort": "desc", "page": self._page_count + 1}
            if self._is_by_stars
            else {"pagination": "keyset", "order_by": "id", "sort": "asc", "id_after": self._last_id}
        )
        parameters = self._criteria.get_list_parameters() | order | {"simple": "true", "per_page": MAX_PAGE_SIZE}
        response = await self._send_request(ApiRequest(LIST_PATH + urlencode(parameters), use_extended_retries=False))
        is_list = not response.error and isinstance(response.data, list)
        star_counts = [project.get("star_count", 0) for project in response.data] if is_list else []
        is_sorted = is_list and star_counts == sorted(star_counts, reverse=True)
        if self._is_by_stars and not is_sorted and not response.error:
            self._is_by_stars = False  # an older release lacks this order, and offsets end at 50,000
        elif not is_list:
            self.error = response.error or response.message
        else:
            self._add_page(response)

    def _add_page(self, response: ApiResponse) -> None:
        projects, criteria = response.data, self._criteria
        self.project_ids.update(
            each["id"] for each in projects if criteria.accepts_star_count(each.get("star_count", criteria.min_stars))
        )
        self.is_complete = not projects or 'rel="next"' not in response.headers.get("link", "")
        if projects and self._is_by_stars:
            self._page_count += 1
            self.is_complete |= projects[-1].get("star_count", criteria.min_stars) < criteria.min_stars
        elif projects:
            self.error = "" if projects[-1]["id"] > self._last_id else "a page has repeated"
            self._last_id = projects[-1]["id"]


class ProjectLookup:
    def __init__(self, send_request: SendRequest, criteria: Criteria) -> None:
        self._send_request, self._criteria, self._capabilities = send_request, criteria, ServerCapabilities()

    @property
    def applies_all_criteria(self) -> bool:
        """True if the lookup applies all criteria. Otherwise a result is valid only for ids from `ProjectList`."""
        return not self._criteria.language or self._capabilities.has_argument("projects", LANGUAGE_ARGUMENT)

    async def fetch_projects(self, project_ids: Sequence[int]) -> list[Record]:
        """Return the projects with these ids that exist, are visible and have the topics and the language."""
        projects, cursors = list[Record](), list[str | None]([None])
        ids = [f"gid://gitlab/Project/{project_id}" for project_id in project_ids]
        while True:
            revision, query = self._capabilities.revision, self._build_query()
            body = {"query": query, "variables": {"ids": ids, "after": cursors[-1]}}
            response = await self._send_request(ApiRequest(GRAPHQL_PATH, body, len(ids) <= MAX_PAGE_SIZE))
            messages = get_error_messages(response.data)
            self._capabilities.update_from_errors(filter(is_validation_error, messages), query, 0, ())
            if self._capabilities.revision != revision:
                continue
            if response.error or response.status != 200 or messages:
                cause = response.error or response.message
                raise LookupFailedError(f"GitLab has failed to look up projects ({cause}). Try again later.")
            page = response.data["data"]["projects"]
            projects += filter(None, page["nodes"])
            if not page["pageInfo"]["hasNextPage"]:
                return projects
            if (cursor := page["pageInfo"]["endCursor"]) in cursors:
                raise LookupFailedError("The pagination of a project lookup has repeated a cursor. Try again later.")
            cursors.append(cursor)

    def _build_query(self) -> str:
        criteria, capabilities = self._criteria, self._capabilities
        if criteria.forks != "include" and not capabilities.has_field("Project", "isForked"):
            raise UsageError("This GitLab release does not say which projects are forks. Omit --forks.")
        # Without `archived`, recent releases omit archived projects even from a lookup by ids.
        arguments = {"ids": "$ids", "after": "$after", "first": str(MAX_PAGE_SIZE), "archived": "INCLUDE"}
        if criteria.topics:
            arguments["topics"] = f"[{','.join(map(format_literal, criteria.topics))}]"
        if criteria.language:
            arguments[LANGUAGE_ARGUMENT] = format_literal(criteria.language)
        arguments = capabilities.filter_arguments("projects", arguments)
        text = ",".join(f"{name}:{value}" for name, value in arguments.items())
        fields = PROJECT_FIELDS + " isForked" * (criteria.forks != "include")
        selection = f"nodes{{{fields}}}pageInfo{{hasNextPage endCursor}}"
        return f"query($ids:[ID!],$after:String){{projects({text}){{{selection}}}}}"
