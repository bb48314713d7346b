"""The OAuth2 device authorization flow (RFC 8628), for a machine without a browser."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from copima.auth import grants
from copima.auth.account import Secrets
from copima.auth.client import GitLabClient, get_fields
from copima.exceptions import UsageError
from copima.gitlab.http import ApiResponse
from copima.network.errors import NetworkError

GRANT_TYPE = "urn:ietf:params:oauth:grant-type:device_code"
# RFC 8628, sections 3.2 and 3.5
DEFAULT_INTERVAL_SECONDS = SLOW_DOWN_INCREMENT_SECONDS = 5


@dataclass(frozen=True)
class DeviceAuthorization:
    device_code: str
    user_code: str
    verification_uri: str
    interval_seconds: float
    lifetime_seconds: float


def obtain_tokens(
    client: GitLabClient, application: Secrets, show_code: Callable[[str, str], None], timeout_seconds: float
) -> Secrets:
    """Run the flow and return the new tokens. `show_code` receives the verification URI and the user code."""
    authorization = _request_authorization(client, application)
    show_code(authorization.verification_uri, authorization.user_code)
    interval, last_problem = authorization.interval_seconds, ""
    deadline = time.monotonic() + min(timeout_seconds, authorization.lifetime_seconds)
    while time.monotonic() < deadline:
        time.sleep(interval)
        try:
            response = grants.request_tokens(
                client, application, grant_type=GRANT_TYPE, device_code=authorization.device_code
            )
        except NetworkError as error:
            response = ApiResponse(error=error.summary)
        if tokens := grants.parse_token_response(response, application):
            return tokens
        grants.raise_for_invalid_client(client.host, response)
        error_code, last_problem = grants.get_error_code(response), response.error
        if error_code == "expired_token":
            break
        if error_code == "slow_down":
            interval += SLOW_DOWN_INCREMENT_SECONDS
        elif response.error:
            interval *= 2  # RFC 8628, section 3.5, requires a backoff
        elif error_code != "authorization_pending":
            raise UsageError(f"Access was not granted ({response.message}). Run `copima auth --device` again.")
    cause = (
        f"{client.host} issued no token in time ({last_problem})"
        if last_problem
        else "The code was not entered in time"
    )
    raise UsageError(f"{cause}. Run `copima auth --device` again.")


def _request_authorization(client: GitLabClient, application: Secrets) -> DeviceAuthorization:
    form = {**grants.get_client_credentials(application), "scope": grants.SCOPE}
    response, applications_url = (
        client.post_form("/oauth/authorize_device", form),
        grants.get_applications_url(client.host),
    )
    if 404 in (response.status, response.gateway_status):
        raise UsageError(
            f"{client.host} has no device flow (HTTP 404), which requires GitLab 17.3 or later. "
            "Use `copima auth` on a machine with a browser, or store an access token with `copima account add`."
        )
    # This grant is off by default from 18.11 (config/initializers/doorkeeper_device_authorization_patch.rb).
    if (error_code := grants.get_error_code(response)) in ("access_denied", "unauthorized_client"):
        raise UsageError(
            f"The OAuth2 application may not use the device flow ({error_code}). Edit it at {applications_url} and "
            "enable the device authorization grant, which is off for new applications from GitLab 18.11."
        )
    grants.raise_for_invalid_client(client.host, response)
    client.raise_unless_gitlab(response)
    fields = get_fields(response)
    if not fields.get("device_code") or not fields.get("user_code"):
        raise UsageError(
            f"{client.host} rejected the device authorization request ({response.message}). "
            f"Check that the application has the read_api scope, at {applications_url}."
        )
    return DeviceAuthorization(
        str(fields["device_code"]),
        str(fields["user_code"]),
        str(fields.get("verification_uri") or f"{client.host}/oauth/device"),
        _parse_seconds(fields.get("interval"), DEFAULT_INTERVAL_SECONDS),
        _parse_seconds(fields.get("expires_in"), float("inf")),
    )


def _parse_seconds(value: object, default: float) -> float:
    return value if isinstance(value, int | float) and value > 0 else default
