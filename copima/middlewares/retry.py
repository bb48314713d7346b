"""The middleware that retries failures, waits during outages, and confirms that a client error is the server's own.

Every download ends with an ApiResponse in its RequestState. Its `problem` is set if the retries were exhausted.
"""

import random
import re
import socket
import ssl
import time
from urllib.parse import urljoin, urlsplit

from scrapy import Request
from scrapy.exceptions import DownloadCancelledError, DownloadTimeoutError, IgnoreRequest
from scrapy.http import Response
from scrapy.settings import default_settings
from scrapy.utils.misc import load_object

from copima.auth.session import CURRENT_USER_PATH
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.http import ApiResponse
from copima.middlewares.availability import AvailabilityMonitor
from copima.middlewares.base import ApiMiddleware
from copima.middlewares.state import MissingResponse, RequestState, find_request_state
from copima.middlewares.waiting import ShutdownError, raise_if_stopping, sleep_unless_stopping, suspend_request
from copima.network.errors import NetworkError, NoResponseError
from copima.network.origin import RETRY_STATUSES, Origin, raise_for_gateway
from copima.spiders.api import ApiSpider
from copima.spiders.components import find_user_component
from copima.user_code import create_component_error

INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.15, 3
EXTENDED_MAX_ATTEMPTS, SHORT_MAX_ATTEMPTS, RETRY_DEADLINE_SECONDS = 8, 3, 9
MAX_THROTTLED_ATTEMPTS, MAX_GATEWAY_ATTEMPTS = 12, 5
# A failure that took longer than this counts as overload.
SLOW_FAILURE_SECONDS = 10
# For a split retry, a success of this age still proves that the server is available.
RECENT_SUCCESS_SECONDS = 2
MAX_REDIRECTS = 5
NETWORK_OS_ERRORS = (ConnectionError, TimeoutError, socket.gaierror, ssl.SSLError)
# A 403 for the whole token or account (lib/api/api_guard.rb, app/controllers/graphql_controller.rb).
ACCOUNT_ERROR = re.compile("insufficient_scope|API not accessible")


class RetryMiddleware(ApiMiddleware):
    def __init__(self, spider: ApiSpider) -> None:
        super().__init__(spider)
        self._monitors: dict[str, AvailabilityMonitor] = {}  # by base URL
        # The names of the server types that have responded successfully. Earlier failures are configuration errors.
        self._reached_servers: set[str] = set()
        # The exceptions that a user's handler or middleware raises for a network failure, as opposed to its own errors.
        exceptions = map(load_object, default_settings.RETRY_EXCEPTIONS)
        self._network_exceptions = tuple(each for each in exceptions if each is not OSError) + NETWORK_OS_ERRORS

    async def process_request(self, request: Request) -> None:
        if not (state := find_request_state(request)):
            return
        if state.api_request.delay and not state.sent_at:
            await self._sleep_suspended(state.api_request.delay)
        self._get_monitor(state).active_requests.add(request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        if isinstance(response, MissingResponse) or not (state := find_request_state(request)):
            return response
        monitor, api_response = self._get_monitor(state), state.response
        assert api_response
        monitor.active_requests.discard(request)
        if state.needs_resend:
            state.needs_resend = False
            return _copy_for_retry(request, state)
        if state.api_request.output_file and (redirect := _follow_redirect(request, state, api_response)):
            return redirect
        if api_response.error:
            should_retry = await self._handle_failed_response(state, api_response)
        elif state.origin:
            should_retry = not await self._confirm_client_error(state, api_response)
        else:
            monitor.record_success(state.sent_at or time.monotonic())
            self._reached_servers.add(state.server.server_type.name)
            return response
        return _copy_for_retry(request, state) if should_retry else response

    async def process_exception(self, request: Request, exception: Exception) -> Request | Response | None:
        if not (state := find_request_state(request)):
            return None
        self._get_monitor(state).active_requests.discard(request)
        if isinstance(exception, CopimaError | ShutdownError) and not isinstance(exception, NetworkError):
            return None
        raise_if_stopping(self.crawler)
        state.origin = None
        if isinstance(exception, DownloadCancelledError):  # the response exceeded its size limit
            state.response = ApiResponse(error="the response is too large", is_overloaded=True, is_too_large=True)
            return MissingResponse(request.url)
        if component := find_user_component(self.crawler.settings, exception):
            if isinstance(exception, IgnoreRequest):
                state.response = ApiResponse(error=f"{component} has ignored the request")
                return MissingResponse(request.url)
            if not isinstance(exception, self._network_exceptions):
                raise create_component_error(component, exception)
        error = exception if isinstance(exception, NetworkError) else _wrap_exception(exception, state)
        if self._is_first_contact(state) and self._is_last_attempt(state, _get_first_contact_attempts(error)):
            raise error
        state.response = ApiResponse(error=error.summary, is_overloaded=error.is_timeout)
        if error.is_timeout:
            state.failing_since = state.failing_since or state.sent_at
        if await self._wait_for_retry(state, state.response):
            return _copy_for_retry(request, state)
        return MissingResponse(request.url)

    def _get_monitor(self, state: RequestState) -> AvailabilityMonitor:
        if state.server.base_url not in self._monitors:
            self._monitors[state.server.base_url] = AvailabilityMonitor(state.server, self.crawler, self.options)
        return self._monitors[state.server.base_url]

    def _is_first_contact(self, state: RequestState) -> bool:
        return state.server.server_type.name not in self._reached_servers and not state.api_request.is_health_check

    def _is_last_attempt(self, state: RequestState, default_attempt_count: int) -> bool:
        retry_count = default_attempt_count - 1 if self.options.retries is None else self.options.retries
        return state.failure_count >= retry_count

    async def _confirm_client_error(self, state: RequestState, response: ApiResponse) -> bool:
        """Return True if the client error in `response` applies to this request only, or False to send it again.

        A gateway or a blocked account can make every request fail, so a later request must have succeeded.
        """
        _raise_for_account_error(state, response)
        if state.api_request.is_health_check or self._is_first_contact(state):
            return True
        if state.origin is Origin.CERTAIN and response.status != 403:
            return True
        monitor, received_at = self._get_monitor(state), time.monotonic()
        if state.api_request.body is not None:  # GraphQL reports denials with the status 200
            monitor.last_gateway_response_at = received_at
        with suspend_request(self.crawler):
            await monitor.wait_for_traffic(received_at)
            await monitor.wait_until_available(received_at)
        if monitor.last_failed_check_at > state.sent_at:
            state.was_repeated = False
            return False
        # The gateway may have recovered just before the later request.
        is_doubtful = state.origin is Origin.UNVERIFIED or monitor.last_gateway_response_at > state.sent_at
        if is_doubtful and not state.was_repeated:
            state.was_repeated = True
            return False
        return True

    async def _handle_failed_response(self, state: RequestState, response: ApiResponse) -> bool:
        """Return True to retry. Raise UsageError if the first response shows that the configuration is wrong."""
        if state.origin is Origin.GATEWAY:
            self.increment_stat("gateway responses")
            self._get_monitor(state).last_gateway_response_at = time.monotonic()
        is_transient = response.status >= 500 or response.status in RETRY_STATUSES
        is_final = "location" in response.headers or self._is_last_attempt(state, SHORT_MAX_ATTEMPTS)
        if self._is_first_contact(state) and not is_transient and is_final:
            raise_for_gateway(state.server.server_type, self.connection, state.server.base_url, response)
            return False
        response.is_overloaded |= response.seconds > SLOW_FAILURE_SECONDS
        return await self._wait_for_retry(state, response)

    async def _wait_for_retry(self, state: RequestState, response: ApiResponse) -> bool:
        """Wait until the request can be sent again and return True, or return False if its failure is final."""
        api_request, now = state.api_request, time.monotonic()
        if response.status == 429:  # RateLimitMiddleware waits
            self.increment_stat("throttled")
            state.throttle_count += 1
            if state.throttle_count < MAX_THROTTLED_ATTEMPTS or api_request.is_health_check:
                return True
        elif api_request.is_health_check:
            return False
        else:
            state.failure_count += 1
            state.failing_since = state.failing_since or now
            if _has_attempts_left(state, response, now, self.options.retries) or (
                self._is_first_contact(state) and state.origin
            ):
                self.increment_stat("retries")
                backoff = min(MAX_BACKOFF_SECONDS, INITIAL_BACKOFF_SECONDS * 2 ** min(state.failure_count - 1, 10))
                await self._sleep_suspended(backoff * random.uniform(0.5, 1.5))
                return True
        # A failure is final only if the server served other requests both while this one failed and afterwards.
        monitor = self._get_monitor(state)
        was_available = not api_request.use_extended_retries or monitor.last_success_sent_at > state.failing_since
        await monitor.wait_until_available(now - RECENT_SUCCESS_SECONDS * api_request.is_split_retry)
        if monitor.last_outage_ended_at > (state.failing_since or now):
            state.failure_count = state.throttle_count = 0
            state.failing_since = 0
        elif was_available or self.options.retries is not None:
            self.increment_stat("retries exhausted")
            return False
        return True

    async def _sleep_suspended(self, seconds: float) -> None:
        with suspend_request(self.crawler):
            await sleep_unless_stopping(self.crawler, seconds)


def _has_attempts_left(state: RequestState, response: ApiResponse, now: float, retries: int | None) -> bool:
    if retries is not None and state.failure_count > retries:
        return False
    if not state.api_request.use_extended_retries:
        return state.failure_count < SHORT_MAX_ATTEMPTS and not (
            response.is_overloaded or state.api_request.is_split_retry
        )
    if retries is not None:
        return True
    is_before_deadline = now - state.failing_since < RETRY_DEADLINE_SECONDS
    max_attempts = MAX_GATEWAY_ATTEMPTS if state.origin is Origin.GATEWAY else EXTENDED_MAX_ATTEMPTS
    return state.failure_count < 2 or (state.failure_count < max_attempts and is_before_deadline)


def _get_first_contact_attempts(error: NetworkError) -> int:
    return 1 if error.is_timeout else 2 if error.is_permanent else 5


def _wrap_exception(exception: Exception, state: RequestState) -> NetworkError:
    """Convert the exception of a user's download handler or middleware."""
    cause = type(exception).__name__
    return NoResponseError(
        f"The request to {state.server.base_url} failed with {cause}. Check any custom download handler or middleware.",
        f"no response ({cause})",
        is_timeout=isinstance(exception, DownloadTimeoutError),
    )


def _copy_for_retry(request: Request, state: RequestState) -> Request:
    """Return a copy with the original URL, because the signed URL of a redirect may have expired."""
    state.redirect_count = 0
    return request.replace(url=state.api_request.get_url(state.server.base_url))


def _follow_redirect(request: Request, state: RequestState, response: ApiResponse) -> Request | None:
    """Return the request for a file in object storage. AuthMiddleware sends no secrets to that host."""
    location = None if state.api_request.is_git else response.headers.get("location")
    if response.status not in (301, 302, 303, 307, 308) or not location or state.redirect_count >= MAX_REDIRECTS:
        return None
    url = urljoin(request.url, location)
    if urlsplit(url).scheme not in ("https", urlsplit(request.url).scheme):
        return None
    state.redirect_count += 1
    return request.replace(url=url)


def _raise_for_account_error(state: RequestState, response: ApiResponse) -> None:
    """Stop the run on a 403 that applies to the whole account, so that it is not stored as a denial of each list."""
    if response.status != 403 or state.api_request.path == CURRENT_USER_PATH:
        return
    # "403 Forbidden - REASON" is also used for single resources, but not for a health check.
    is_blocked = state.api_request.is_health_check and "403 Forbidden - " in response.message
    if is_blocked or ACCOUNT_ERROR.search(str(response.data)):
        raise UsageError(
            f"{state.server.base_url} denies this token access to the API ({response.message}). "
            "Check that it has the read_api scope and that its account is active. If GitLab's download ban has "
            "blocked the account, an administrator must unban it."
        )
