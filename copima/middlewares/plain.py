"""Applies rate limiting and authentication to plain requests: those that a user's spider or pipeline makes."""

import logging
from base64 import b64decode
from dataclasses import replace
from typing import Self
from urllib.parse import quote, urlsplit

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.redirect import RedirectMiddleware
from scrapy.exceptions import CloseSpider
from scrapy.http import Response
from scrapy.responsetypes import responsetypes

from copima.exceptions import CopimaError
from copima.gitlab.http import ApiRequest
from copima.middlewares.base import ApiMiddleware
from copima.middlewares.state import META_KEY, RequestState, find_request_state
from copima.network.errors import NetworkError
from copima.spiders.api import ApiSpider
from copima.spiders.settings import HANDLER_NAME

logger = logging.getLogger(__name__)
HANDLER_KEY, UNAUTHORIZED_KEY = "download_handler", "copima_was_unauthorized"


class PlainRequestMiddleware(ApiMiddleware):
    """Attach a RequestState to a GitLab request until its download ends. Scrapy's middlewares retry and redirect it."""

    def __init__(self, spider: ApiSpider) -> None:
        super().__init__(spider)
        self._spider = spider
        self._logged_messages: set[str] = set()

    def process_request(self, request: Request) -> None:
        if find_request_state(request):
            return
        if self._spider.error:  # the host is unknown, so any request may be one that needs the token
            raise self._spider.error
        if not self.connection.is_gitlab_url(request.url):
            return
        server = self._spider.gitlab_server
        state = RequestState(ApiRequest(request.url.removeprefix(server.base_url).partition("?")[0]), server)
        request.meta[META_KEY] = replace(state, is_plain=True, was_unauthorized=UNAUTHORIZED_KEY in request.meta)
        has_own_handler = self.crawler.settings.getdict("DOWNLOAD_HANDLERS").get(urlsplit(request.url).scheme)
        if not has_own_handler and HANDLER_KEY not in request.meta:
            _select_handler(request)

    def process_response(self, request: Request, response: Response) -> Request | Response:
        if (state := find_request_state(request)) and not state.is_plain:
            return response
        _remove_state(request)
        if state and state.needs_resend:
            return request.replace(meta=request.meta | {UNAUTHORIZED_KEY: True, "skip_dupefilter_once": True})
        if state and state.rejection:
            self._log_once(str(state.rejection))
        if type(response) is not Response:
            return response
        return response.replace(cls=responsetypes.from_args(response.headers, response.url, body=response.body))

    def process_exception(self, request: Request, exception: Exception) -> None:
        if (state := find_request_state(request)) and not state.is_plain:
            return
        _remove_state(request)
        # Unlike a network error, an invalid option or account would fail every request.
        is_fatal = isinstance(exception, CopimaError) and not isinstance(exception, NetworkError)
        if is_fatal and self.crawler.engine.running and not isinstance(self.crawler.spider, ApiSpider):
            self._log_once(str(exception))
            raise CloseSpider("failed", error=True)

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.error("%s", message)


class PlainRedirectMiddleware(RedirectMiddleware):
    """The redirect middleware for copima's spiders, which send no Referer header."""

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        """Create the middleware without the base class's warning that RefererMiddleware is disabled."""
        middleware = cls(crawler.settings)
        middleware.crawler = crawler
        return middleware


def _select_handler(request: Request) -> None:
    """Send the request with copima's TLS and proxy options. Scrapy's handler verifies no certificate by default."""
    meta = request.meta
    meta[HANDLER_KEY] = HANDLER_NAME
    request.headers.pop("Accept-Encoding", None)
    # Undo HttpProxyMiddleware. This handler reads the environment itself, and would send the header to GitLab.
    authorization = request.headers.get("Proxy-Authorization")
    request.headers.pop("Proxy-Authorization", None)
    if meta.pop("_scheme_proxy", False):
        meta.pop("proxy", None)
    elif authorization and meta.get("proxy"):
        credentials = quote(b64decode(authorization.rpartition(b" ")[2]), safe=":")
        meta["proxy"] = meta["proxy"].replace("://", f"://{credentials}@", 1)


def _remove_state(request: Request) -> None:
    """Remove copima's keys from `request.meta`: a retry can be stored in JOBDIR, and a redirect can change host."""
    request.meta.pop(META_KEY, None)
    if request.meta.get(HANDLER_KEY) == HANDLER_NAME:
        del request.meta[HANDLER_KEY]
