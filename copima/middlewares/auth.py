"""The middleware that authenticates requests to GitLab."""

from collections.abc import Callable
from functools import cached_property

from scrapy import Request
from scrapy.http import Response

from copima.auth.account import Account
from copima.auth.session import CURRENT_USER_PATH, AccountSession
from copima.exceptions import CopimaError
from copima.gitlab.http import GRAPHQL_PATH, ApiResponse
from copima.middlewares.base import ApiMiddleware
from copima.middlewares.state import RequestState, find_request_state
from copima.middlewares.token_refresher import TokenRefresher
from copima.network.origin import GITLAB
from copima.spiders.api import ApiSpider

# A plain request that has one of these is sent with the user's own credentials.
TOKEN_HEADERS = ("Authorization", "PRIVATE-TOKEN", "JOB-TOKEN")


class AuthMiddleware(ApiMiddleware):
    """Add the token and the gateway headers to a request, and remove them as soon as its download ends."""

    def __init__(self, spider: ApiSpider) -> None:
        super().__init__(spider)
        # Loading an account can fail. An exception from this constructor would be a traceback, so it is deferred.
        self._get_account: Callable[[], Account | None] = lambda: spider.selected_account
        # The token of each request in flight. It is not in request.meta, which other components can read.
        self._sent_tokens: dict[Request, str] = {}

    @cached_property
    def _refresher(self) -> TokenRefresher | None:
        account = self._get_account()
        return TokenRefresher(AccountSession(account, self.options), self.crawler, self.options) if account else None

    async def process_request(self, request: Request) -> None:
        state = find_request_state(request)
        # A GitHub can be installed under GitLab's URL root.
        if not state or state.server.server_type is not GITLAB or not self.connection.is_gitlab_url(request.url):
            return
        if state.is_plain and any(name in request.headers for name in TOKEN_HEADERS):
            return
        token = ""
        if self._refresher:
            token = await self._refresher.get_token()
            self._refresher.in_flight_count += 1
        self._sent_tokens[request] = token
        request.headers.update(self.connection.get_secret_headers(request.url, token))

    async def process_response(self, request: Request, response: Response) -> Response:
        token, state = self._remove_secrets(request), find_request_state(request)
        if token and self._refresher and state and state.response:
            if state.response.status == 401:
                try:
                    await self._handle_unauthorized(self._refresher, token, state, state.response)
                except CopimaError as error:
                    if not state.is_plain:
                        raise
                    state.rejection = error
            elif not state.response.error:
                self._refresher.record_accepted_token()
        return response

    def process_exception(self, request: Request, exception: Exception) -> None:
        self._remove_secrets(request)

    @staticmethod
    async def _handle_unauthorized(
        refresher: TokenRefresher, token: str, state: RequestState, response: ApiResponse
    ) -> None:
        """Replace the token and resend the request, unless the 401 repeats while the token is valid elsewhere."""
        may_be_route_specific = (
            (state.was_unauthorized or not refresher.session.can_refresh)
            and state.api_request.path not in (GRAPHQL_PATH, CURRENT_USER_PATH)
            and "invalid_token" not in str(response.data)
        )
        if not (may_be_route_specific and await refresher.is_token_valid(token)):
            await refresher.replace_token(token)
        elif state.was_unauthorized:
            return
        state.was_unauthorized = state.needs_resend = True

    def _remove_secrets(self, request: Request) -> str | None:
        """Remove the secret headers from `request`, and return the token that it was sent with."""
        if (token := self._sent_tokens.pop(request, None)) is None:
            return None
        for name in self.connection.get_secret_headers(request.url, token):
            request.headers.pop(name, None)
        if self._refresher:
            self._refresher.in_flight_count -= 1
        return token
