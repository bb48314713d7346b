"""REST routing and pagination."""

import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote, urlencode

from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.permissions import Viewer
from copima.demo.rows import Row

Handler = Callable[..., Any]

ROUTES: list[tuple[str, str, re.Pattern[str], Handler]] = []
UNSUPPORTED_ROUTES: dict[str, set[str]] = {"ee": set(), "ce": set(), "old": set()}  # by edition
MAX_COUNTED_ROWS = 10_000


def register_route(
    *templates: str, method: str = "GET", root: str = "/api/v4", ee: bool = False, recent: bool = False
) -> Callable[[Handler], Handler]:
    """Return a decorator that registers a handler for the path `templates`.

    The handler receives the request and each {name} in order, and returns a response or a JSON value. It receives
    {project} and {group} as rows that are visible to the caller.
    """

    def register_handler(handler: Handler) -> Handler:
        for template in templates:
            pattern = re.compile(root + re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template))
            ROUTES.append((method, template, pattern, handler))
        UNSUPPORTED_ROUTES["ce"].update(templates if ee else ())
        UNSUPPORTED_ROUTES["old"].update(templates if ee or recent else ())
        return handler

    return register_handler


def create_not_found_error(object_name: str) -> HttpError:
    return HttpError(404, message=f"404 {object_name} Not Found")


def require_permission(request: FakeRequest, row: Row, field: str) -> None:
    if not request.viewer.can_read_field(row, field):
        raise HttpError(403, message="403 Forbidden")


def require_user(request: FakeRequest) -> Row:
    if request.viewer.user is None:
        raise HttpError(401, message="401 Unauthorized")
    return request.viewer.user


def get_boolean_param(request: FakeRequest, name: str) -> bool:
    return request.params.get(name, "").lower() in ("true", "1")


def get_integer_param(request: FakeRequest, name: str, default: int) -> int:
    if not request.params.get(name, "0").isdecimal():
        raise HttpError(400, error=f"{name} is invalid")
    return int(request.params.get(name, 0)) or default


def dispatch_request(request: FakeRequest) -> FakeResponse:
    if (
        request.viewer.role == "admin"
        and request.settings.admin_mode
        and "admin_mode" not in request.settings.token_scopes
    ):
        request.viewer = Viewer(request.viewer.user, role="guest")
    unsupported_routes = {*request.settings.without, *UNSUPPORTED_ROUTES[request.settings.edition]}
    for method, template, pattern, handler in ROUTES:
        if (
            method == request.method
            and template not in unsupported_routes
            and (match := pattern.fullmatch(request.path))
        ):
            result = handler(
                request,
                *(_resolve_path_argument(request, name, unquote(text)) for name, text in match.groupdict().items()),
            )
            return result if isinstance(result, FakeResponse) else FakeResponse(body=result)
    raise HttpError(404, error="404 Not Found")


def _resolve_path_argument(request: FakeRequest, name: str, text: str) -> Row | str:
    if name not in ("project", "group"):
        return text
    area = request.world.tables[f"{name}s"].get(int(text)) if text.isdecimal() else request.world.find_area(text)
    if area is None or area.type.lower() != name or not request.viewer.can_see_row(area):
        raise create_not_found_error(name.capitalize())
    return area


def _format_link(request: FakeRequest, relation: str, **params: object) -> str:
    return f'<{request.base_url}{request.path}?{urlencode(request.params | params)}>; rel="{relation}"'


def _get_page_size(request: FakeRequest) -> int:
    return min(get_integer_param(request, "per_page", 20), request.settings.max_page_size)


def create_list_response(
    request: FakeRequest, items: Sequence[Any], serialize: Callable[[Any], Any], headers: dict[str, str]
) -> FakeResponse:
    request.row_count += len(items)
    return FakeResponse(
        200, [serialize(item) for item in items if not (isinstance(item, Row) and item.hidden)], headers
    )


def paginate_by_offset(
    request: FakeRequest, items: Sequence[Any], serialize: Callable[[Any], Any], *, counted: bool = True
) -> FakeResponse:
    """Return one page of `items`. Unless `counted`, omit the totals, and link to a next page if this one is full."""
    page, page_size = get_integer_param(request, "page", 1), _get_page_size(request)
    page_items = items[(page - 1) * page_size : page * page_size]
    has_next_page = page * page_size < len(items) if counted else len(page_items) == page_size
    page_numbers = {"prev": page - 1, "next": page + 1 if has_next_page else 0, "first": 1}
    headers = {"X-Page": str(page), "X-Per-Page": str(page_size)}
    headers |= {"X-Next-Page": str(page_numbers["next"] or ""), "X-Prev-Page": str(page_numbers["prev"] or "")}
    if counted and len(items) <= MAX_COUNTED_ROWS:
        page_numbers["last"] = max(1, -(-len(items) // page_size))
        headers |= {"X-Total": str(len(items)), "X-Total-Pages": str(page_numbers["last"])}
    headers["Link"] = ", ".join(
        _format_link(request, name, page=page_number, per_page=page_size)
        for name, page_number in page_numbers.items()
        if page_number
    )
    return create_list_response(request, page_items, serialize, headers)


def paginate_by_keyset(
    request: FakeRequest,
    remaining_items: Sequence[Any],
    serialize: Callable[[Any], Any],
    parameter: str,
    get_cursor: Callable[[Any], object],
) -> FakeResponse:
    """Return the first page of `remaining_items`. A full page links to a next page, which may be empty."""
    page_size = _get_page_size(request)
    link = (
        {"Link": _format_link(request, "next", **{parameter: get_cursor(remaining_items[page_size - 1])})}
        if len(remaining_items) >= page_size
        else {}
    )
    return create_list_response(request, remaining_items[:page_size], serialize, link)
