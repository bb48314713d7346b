"""Revocation of OAuth2 tokens (RFC 7009)."""

import time
from dataclasses import dataclass

from copima.auth import grants
from copima.auth.account import Account, Secrets
from copima.auth.client import GitLabClient
from copima.auth.session import AccountSession
from copima.config.options import Options
from copima.gitlab.http import ApiResponse
from copima.network.errors import NetworkError

REQUEST_TIMEOUT_SECONDS = 10
MAX_ATTEMPTS, MAX_RETRY_DELAY_SECONDS = 3, 5


@dataclass(frozen=True)
class RevocationResult:
    host: str
    # Why the tokens may still be valid. It is empty if they were revoked.
    problem: str = ""


def revoke_tokens(account: Account, options: Options) -> RevocationResult:
    """Revoke the refresh token and the access token of `account`, and check that GitLab now rejects the latter."""
    session = AccountSession(account, options, REQUEST_TIMEOUT_SECONDS)
    secrets = session.apply_client_options()
    # Doorkeeper ignores an expired access token but responds with 200 (revocable_access_token.rb), which would leave
    # the refresh token valid.
    for token_type, token in (("refresh_token", secrets.refresh_token), ("access_token", secrets.token)):
        if token and (problem := _revoke_token(session.client, secrets, token_type, token)):
            return RevocationResult(account.host, problem)
    if session.check_token():
        return RevocationResult(account.host, "GitLab still accepts the access token")
    if secrets.sent_at:
        return RevocationResult(account.host, "a refresh whose response was lost may have issued new tokens")
    return RevocationResult(account.host)


def _revoke_token(client: GitLabClient, secrets: Secrets, token_type: str, token: str) -> str:
    """Return the cause of the failure, or an empty string on success."""
    form = {"token": token, "token_type_hint": token_type, **grants.get_client_credentials(secrets)}
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            response = client.post_form("/oauth/revoke", form)
        except NetworkError as error:
            response = ApiResponse(error=error.summary)
        if response.status not in (429, 503) or attempt == MAX_ATTEMPTS:  # RFC 7009, section 2.2.1
            break
        retry_after = response.headers.get("retry-after", "")
        time.sleep(min(MAX_RETRY_DELAY_SECONDS, int(retry_after) if retry_after.isdecimal() else 1))
    return response.error or ("" if response.status == 200 else response.message)
