"""Requests to GitLab's OAuth2 token endpoint, which all grant types share."""

import re
import time
from dataclasses import replace

from copima.auth.account import Secrets
from copima.auth.client import GitLabClient, get_fields
from copima.exceptions import UsageError
from copima.gitlab.http import ApiResponse

SCOPE = "read_api"
REFRESH_MARGIN_SECONDS = 300


def get_client_credentials(secrets: Secrets) -> dict[str, str]:
    return {"client_id": secrets.client_id, "client_secret": secrets.client_secret}


def request_tokens(client: GitLabClient, secrets: Secrets, **grant_parameters: str) -> ApiResponse:
    return client.post_form("/oauth/token", {**grant_parameters, **get_client_credentials(secrets)})


def parse_token_response(response: ApiResponse, old_secrets: Secrets) -> Secrets | None:
    """Return `old_secrets` updated with the tokens in `response`, or None if it contains no access token."""
    token, refresh_token, lifetime = map(get_fields(response).get, ("access_token", "refresh_token", "expires_in"))
    if response.status != 200 or not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
        return None
    refresh_token = str(refresh_token or old_secrets.refresh_token)
    secrets = replace(old_secrets, token=token, refresh_token=refresh_token, sent_at=0)
    if not isinstance(lifetime, int | float) or lifetime <= 0:  # old releases omit expires_in
        return replace(secrets, expires_at=0, renew_at=0)
    expires_at = time.time() + lifetime  # uses the local clock, because the server's may differ
    return replace(secrets, expires_at=expires_at, renew_at=expires_at - min(REFRESH_MARGIN_SECONDS, lifetime / 4))


def get_error_code(response: ApiResponse) -> str:
    return str(get_fields(response).get("error", ""))


def raise_for_invalid_client(host: str, response: ApiResponse) -> None:
    if (error_code := get_error_code(response)) in ("invalid_client", "unauthorized_client"):
        raise UsageError(
            f"{host} does not accept the OAuth2 application ({error_code}). Check COPIMA_OAUTH_CLIENT_ID against "
            f"{get_applications_url(host)}; a confidential application also needs COPIMA_OAUTH_CLIENT_SECRET."
        )


def get_applications_url(host: str) -> str:
    return f"{host}/-/user_settings/applications"
