"""The checks of `copima test`. The result of a failed check includes its remedy."""

import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Literal
from urllib.parse import urlsplit

from copima.auth import grants
from copima.auth.account import Account, AccountKind, Secrets, get_token_settings_url
from copima.auth.client import GitLabClient, get_fields
from copima.auth.selection import select_account
from copima.auth.session import CURRENT_USER_PATH, AccountSession
from copima.config.hosts import is_loopback
from copima.config.load import Config
from copima.exceptions import CopimaError
from copima.gitlab.http import ApiResponse
from copima.network.connection import ConnectionConfig
from copima.network.errors import TlsError

CHECK_NAMES = ("host", "certificate", "token", "scopes", "expiry", "version", "edition", "rate limit")
REQUEST_TIMEOUT_SECONDS = 20
EXPIRY_WARNING_DAYS = 7
GRANULAR_SCOPE_ERROR = "insufficient_granular_scope"
# A cheap route that requires an administrator (lib/api/appearance.rb).
ADMIN_ONLY_PATH = "/api/v4/application/appearance"
TokenInfo = dict[str, object]


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str


def run_checks(config: Config) -> list[CheckResult]:
    """Return one result for each of CHECK_NAMES. An exception fails the first check that has no result."""
    results: dict[str, CheckResult] = {}
    try:
        for result in _generate_results(config):
            results[result.check] = result
    except CopimaError as error:
        name = next(name for name in CHECK_NAMES if name not in results)
        results[name] = CheckResult(name, "failed", str(error))
    return [results.get(name) or CheckResult(name, "skipped", "not checked") for name in CHECK_NAMES]


def _generate_results(config: Config) -> Iterator[CheckResult]:
    account, host = None, config.options.host
    token_problem = (
        f"No token is set, so a crawl fetches only public data. Create one at {get_token_settings_url(host or '')} "
        "with the read_api scope and set GITLAB_TOKEN to it, or sign in with `copima auth`."
    )
    try:
        account = select_account(config)
    except CopimaError as error:
        token_problem = str(error)
        yield CheckResult("token", "failed", token_problem)
    if not host:
        raise CopimaError(
            "No GitLab host is set. Pass --host URL, set GITLAB_HOST, or select an account with --account."
        )
    client = GitLabClient(host, config.options, REQUEST_TIMEOUT_SECONDS)
    user_response = yield from _check_connection(client, account.secrets.token if account else "", config)
    if not user_response:
        return
    if not account:
        yield CheckResult("token", "failed", token_problem)
        return
    session = AccountSession(account, config.options)
    if user_response.status == 401 and session.can_refresh:
        user_response = session.fetch_path(CURRENT_USER_PATH)
    yield _check_token(user_response, session, config)
    token_info = _fetch_token_info(session)
    graphql_response = session.send_query("{currentUser{id}}")
    yield _check_scopes(token_info, user_response, graphql_response, session)
    yield _check_expiry(token_info, session)
    yield from _check_version(session.fetch_path("/api/v4/version"))
    yield _check_rate_limit(graphql_response, config.options.rate_limit)


def _check_connection(
    client: GitLabClient, token: str, config: Config
) -> Generator[CheckResult, None, ApiResponse | None]:
    """Yield the host and certificate results. Return the response for the current user, or None to stop."""
    try:
        response = client.fetch_path(CURRENT_USER_PATH, token)
    except TlsError as error:
        yield CheckResult("host", "ok", client.host)
        yield CheckResult("certificate", "failed", str(error))
        return None
    if response.status != 429:
        client.raise_unless_gitlab(response)
    route = f", through the proxy {proxy}" if (proxy := client.connection.get_proxy(client.host)) else ""
    yield CheckResult("host", "ok", f"{client.host} (from {config.sources.get('host')}){route}")
    yield _check_certificate(client.host, client.connection)
    if response.status == 429:
        yield _check_rate_limit(response, config.options.rate_limit)
        return None
    return response


def _check_certificate(host: str, connection: ConnectionConfig) -> CheckResult:
    url = urlsplit(host)
    if url.scheme == "http" and is_loopback(url.hostname):
        return CheckResult("certificate", "ok", "not needed for a loopback address")
    if url.scheme == "http":
        return CheckResult("certificate", "warning", "The token is sent unencrypted. Use https:// if it is available.")
    if not connection.verify_certificates:
        return CheckResult("certificate", "warning", "Not verified. Replace --insecure with --ca-file FILE.")
    return CheckResult("certificate", "ok", "verified")


def _check_token(user_response: ApiResponse, session: AccountSession, config: Config) -> CheckResult:
    account, user = session.account, get_fields(user_response)
    if user_response.status == 401:
        raise session.create_rejection_error(user_response.message)
    session.client.raise_unless_gitlab(user_response)
    if user_response.status != 200 and user.get("error") not in ("insufficient_scope", GRANULAR_SCOPE_ERROR):
        raise CopimaError(
            f"{account.host} denies this user access to the API ({user_response.message}). "
            "Sign in with a browser to see the reason."
        )
    source = config.sources.get("token") or config.sources.get("refresh_token")
    if account.name and account.kind != AccountKind.ENVIRONMENT:
        source = f"the account {account.name}"
    role = ", an administrator" if user.get("is_admin") is True else ""
    return CheckResult("token", "ok", f"{user.get('username', 'accepted')}{role} (from {source})")


def _fetch_token_info(session: AccountSession) -> TokenInfo:
    # Each route rejects the other route's type of token, and GITLAB_TOKEN can contain either type.
    paths = ["/api/v4/personal_access_tokens/self", "/oauth/token/info"]
    for path in paths if session.account.kind == AccountKind.TOKEN else paths[1:]:
        response = session.fetch_path(path)
        if response.status == 200:
            return get_fields(response)
        if grants.get_error_code(response) == GRANULAR_SCOPE_ERROR:
            return {"scopes": ["granular"]}
    return {}


def _check_scopes(
    token_info: TokenInfo, user_response: ApiResponse, graphql_response: ApiResponse, session: AccountSession
) -> CheckResult:
    raw_scopes = token_info.get("scopes") or token_info.get("scope")
    scopes = list(map(str, raw_scopes)) if isinstance(raw_scopes, list) else []
    is_granular = "granular" in scopes or grants.get_error_code(user_response) == GRANULAR_SCOPE_ERROR
    if problem := _find_scope_problem(scopes, is_granular, graphql_response, session.account):
        return CheckResult("scopes", "failed", problem)
    warnings = []
    if is_granular:  # lib/gitlab/graphql/authorize/field_extension.rb
        warnings.append(
            "This is a fine-grained token. GitLab omits the records whose type it may not read, without an error. "
            "For a complete mirror, use a token with the read_api scope."
        )
    if "api" in scopes:
        warnings.append("This token can write; read_api is sufficient.")
    if get_fields(user_response).get("is_admin") is True and "admin_mode" not in scopes:
        # Under Admin Mode, /user and GraphQL still report an administrator (lib/api/api_guard.rb).
        status = session.fetch_path(ADMIN_ONLY_PATH).status
        if status != 200:
            warnings.append(
                f"{'Admin Mode is on, and' if status == 403 else 'If Admin Mode is on:'} this token lacks the "
                "admin_mode scope, so REST denies other users' private repositories. "
                "Create a token with the scopes read_api and admin_mode."
            )
    description = ", ".join(scopes) or "not reported, but the API accepts the token"
    if warnings:
        return CheckResult("scopes", "warning", f"{description}. {' '.join(warnings)}")
    return CheckResult("scopes", "ok", description)


def _find_scope_problem(scopes: list[str], is_granular: bool, graphql_response: ApiResponse, account: Account) -> str:
    if scopes and not is_granular and not {"api", "read_api"} & set(scopes):
        return f"The token has {', '.join(scopes)}, but a crawl needs read_api. {account.remedy}."
    data = get_fields(graphql_response).get("data")
    if graphql_response.status == 429 or (isinstance(data, dict) and data.get("currentUser")):
        return ""
    if graphql_response.error:
        return (
            f"The GraphQL request failed ({graphql_response.error}). "
            "Try again, or ask the gateway's administrator to allow /api/graphql."
        )
    token_type = "fine-grained token" if is_granular else "token"
    return f"GraphQL does not accept the {token_type} ({graphql_response.message}). {account.remedy}."


def _check_expiry(token_info: TokenInfo, session: AccountSession) -> CheckResult:
    if session.can_refresh:
        return CheckResult("expiry", "ok", "the token is refreshed when it expires")
    remedy = session.account.remedy
    if (seconds := _get_remaining_seconds(token_info, session.account.secrets)) is not None:
        return CheckResult("expiry", "warning", f"In {seconds / 60:.0f} minutes, with no refresh token. {remedy}.")
    with suppress(ValueError):
        expiry_date = date.fromisoformat(str(token_info.get("expires_at"))[:10])
        day_count = (expiry_date - datetime.now(UTC).date()).days
        description = f"{expiry_date}, in {day_count} day{'s' * (day_count != 1)}"
        if day_count > EXPIRY_WARNING_DAYS:
            return CheckResult("expiry", "ok", description)
        return CheckResult("expiry", "warning", f"{description}. {remedy}.")
    return CheckResult("expiry", "ok", "never" if "expires_at" in token_info else "not reported")


def _get_remaining_seconds(token_info: TokenInfo, secrets: Secrets) -> float | None:
    if isinstance(seconds := token_info.get("expires_in"), int | float):
        return seconds
    return secrets.expires_at - time.time() if secrets.expires_at else None


def _check_version(response: ApiResponse) -> Iterator[CheckResult]:
    fields = get_fields(response)
    if response.status != 200 or "version" not in fields:
        cause = response.error or response.message
        yield CheckResult("version", "warning", f"Not reported ({cause}). A crawl does not depend on it.")
        return
    version = str(fields["version"])
    yield CheckResult("version", "ok", version)
    if fields.get("enterprise", version.endswith("-ee")):
        yield CheckResult("edition", "ok", "Enterprise; epics and audit events also need a paid licence")
    else:
        yield CheckResult("edition", "ok", "Community, which has no epics or audit events")


def _check_rate_limit(response: ApiResponse, client_limit: float) -> CheckResult:
    if response.status == 429:
        retry_after = response.headers.get("retry-after", "")
        delay = f"{retry_after} s" if retry_after.isdecimal() else "a minute"
        return CheckResult("rate limit", "failed", f"Exhausted. Wait {delay}, and pause other users of this token.")
    limit, remaining = (response.headers.get(f"ratelimit-{name}") for name in ("limit", "remaining"))
    server_text = f"{limit} a minute, {remaining} left in this window" if limit and remaining else "none announced"
    client_text = f"copima sends up to {client_limit:g} a second" if client_limit else "--rate-limit is off"
    return CheckResult("rate limit", "ok", f"{server_text}; {client_text}")
