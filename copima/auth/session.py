"""Authenticated requests and token refresh for one account.

A refresh invalidates both the old access token and the old refresh token. It therefore runs under the store's lock,
after checking whether another process has already refreshed, and its result is saved before it is used.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from copima.auth import grants, store
from copima.auth.account import Account, AccountKind, Secrets
from copima.auth.client import DEFAULT_TIMEOUT_SECONDS, GitLabClient, get_fields
from copima.config.options import Options
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.http import ApiResponse
from copima.network.errors import NetworkError, NoResponseError, RequestNotSentError

CURRENT_USER_PATH = "/api/v4/user"
# With these statuses, the server has not processed the request.
UNPROCESSED_STATUSES = (408, 429, 503)


class TransientRefreshError(CopimaError):
    """The refresh token was not used, so the refresh is safe to retry."""


class AccountSession:
    """Send requests with an account's token, and refresh that token. All methods block."""

    def __init__(self, account: Account, options: Options, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.account = account
        self.client = GitLabClient(account.host, options, timeout_seconds)
        self.refresh_count = 0
        self._options = options
        self._created_at = time.time()

    @property
    def token(self) -> str:
        return self.account.secrets.token

    @property
    def can_refresh(self) -> bool:
        return bool(self.account.secrets.refresh_token)

    @property
    def needs_refresh(self) -> bool:
        return self.can_refresh and (not self.token or 0 < self.account.secrets.renew_at <= time.time())

    def create_rejection_error(self, detail: str = "HTTP 401") -> UsageError:
        return UsageError(
            f"{self.account.host} rejected the token ({detail}): it is invalid, expired or revoked. "
            f"{self.account.remedy}."
        )

    def check_token(self) -> bool | None:
        """Return whether GitLab accepts the token, or None if its response is inconclusive."""
        with suppress(NetworkError):
            response = self.client.fetch_path(CURRENT_USER_PATH, self.token)
            # A proxy's page or a truncated body can also have the status 200.
            if response.status == 200 and "id" in get_fields(response):
                return True
            if response.status == 401:
                return False
        return None

    def fetch_path(self, path: str) -> ApiResponse:
        return self._send_with_token(self.client.fetch_path, path)

    def send_query(self, query: str) -> ApiResponse:
        return self._send_with_token(self.client.send_query, query)

    def _send_with_token(self, send_request: Callable[[str, str], ApiResponse], path_or_query: str) -> ApiResponse:
        """Send the request; after a 401, refresh the token and send it once more. Call from the main thread."""
        response = send_request(path_or_query, self.token)
        if response.status == 401 and self.can_refresh:
            self.refresh_with_deferred_signals()
            response = send_request(path_or_query, self.token)
        return response

    def refresh_with_deferred_signals(self) -> None:
        with _defer_signals():
            self.refresh_tokens()

    def refresh_tokens(self) -> None:
        """Load the tokens that another process has saved or, if there are none, request new ones."""
        with store.acquire_lock():
            previous_token, self.account = self.token, self.load_stored_account()
            if self.token != previous_token and not self.needs_refresh:
                return
            if not self.can_refresh:
                raise self.create_rejection_error()
            # An unconfirmed refresh of an earlier run is not checked, so that running again tries the token once.
            if self.account.secrets.sent_at >= self._created_at:
                self._verify_refresh_token_unused()
            self._exchange_refresh_token()

    def load_stored_account(self) -> Account:
        account = self.account
        if account.origin:
            return store.find_account_by_origin(account.origin) or account
        stored_account = store.load_account(account.name)
        if (stored_account.host, stored_account.username) != (account.host, account.username):
            raise UsageError(f"The account {account.name} was replaced by another user's during the run. Run again.")
        return stored_account

    def _exchange_refresh_token(self) -> None:
        old_secrets, host = self.apply_client_options(), self.account.host
        # This write also proves that the store is writable before the refresh token is used.
        self._save_secrets(replace(old_secrets, sent_at=time.time()))
        try:
            response = grants.request_tokens(
                self.client,
                old_secrets,
                grant_type="refresh_token",
                refresh_token=old_secrets.refresh_token,
                redirect_uri=old_secrets.redirect_uri,
            )
        except RequestNotSentError as error:
            self._save_secrets(old_secrets)
            raise TransientRefreshError(str(error)) from None
        except NoResponseError:
            response = ApiResponse(error="no response")
        if new_secrets := grants.parse_token_response(response, old_secrets):
            self._save_secrets(new_secrets)
            self.refresh_count += 1
            return
        status = response.status or response.gateway_status
        if 300 <= status < 500 or status in UNPROCESSED_STATUSES:
            self._save_secrets(old_secrets)
            raise self._create_refresh_error(response, had_unconfirmed_refresh=bool(old_secrets.sent_at))
        # The new timestamp is later than the start of any run that began while this request was in flight.
        self._save_secrets(replace(old_secrets, sent_at=time.time()))
        self._verify_refresh_token_unused()
        raise TransientRefreshError(
            f"{host} failed to refresh the token ({response.error or response.message}). Try again later."
        )

    def apply_client_options(self) -> Secrets:
        """Return the secrets with the client id and secret from the options, which may correct the stored ones."""
        secrets, client_id = self.account.secrets, self._options.oauth_client_id
        if client_id and self.account.kind == AccountKind.ENVIRONMENT:
            secrets = replace(secrets, client_id=client_id)
        if client_id == secrets.client_id and self._options.oauth_client_secret:
            secrets = replace(secrets, client_secret=self._options.oauth_client_secret)
        return secrets

    def _verify_refresh_token_unused(self) -> None:
        """Raise unless the old access token is still valid, which proves that an unconfirmed refresh did not occur."""
        is_valid, host = self.check_token(), self.account.host
        if is_valid is None:
            raise TransientRefreshError(f"{host} stopped responding during a token refresh. Try again later.")
        if not is_valid:
            raise CopimaError(
                f"The response of {host} to a token refresh was lost. The refresh token may already be used, so the "
                "request was not repeated. Run again to try it once; a crawl resumes where it stopped."
            )
        self._save_secrets(replace(self.account.secrets, sent_at=0))

    def _create_refresh_error(self, response: ApiResponse, *, had_unconfirmed_refresh: bool) -> CopimaError:
        host = self.account.host
        grants.raise_for_invalid_client(host, response)
        if response.status in UNPROCESSED_STATUSES:
            return TransientRefreshError(
                f"{host} is too busy to refresh the token (HTTP {response.status}). Try again later."
            )
        if grants.get_error_code(response) != "invalid_grant":
            if self.check_token() is None:  # the API is blocked too, which is an outage
                return TransientRefreshError(
                    f"Cannot refresh the token: {host} is down ({response.error or response.message}). Try again later."
                )
            return UsageError(
                f"{host}/oauth/token did not refresh the token ({response.error or response.message}). "
                "If a gateway is in front of GitLab, ask its administrator to allow that path."
            )
        cause = "it is already used or revoked, or was issued to another application"
        if had_unconfirmed_refresh:
            cause = "it was used by an earlier refresh whose response was lost"
        return UsageError(f"{host} rejected the refresh token: {cause}. {self.account.remedy}.")

    def _save_secrets(self, secrets: Secrets) -> None:
        name = self.account.name or f"environment-{self.account.origin[:8]}"
        self.account = store.save_account(replace(self.account, name=name, secrets=secrets))


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer termination signals: one that arrived between the response and the save would lose the new tokens."""
    pending_signals: list[int] = []
    signal_numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous_handlers = {
        number: signal.signal(number, lambda received, _: pending_signals.append(received)) for number in signal_numbers
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if pending_signals:
            signal.raise_signal(pending_signals[0])
