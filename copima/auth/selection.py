"""Selection of the credentials that a run uses."""

import os

from copima.auth import store
from copima.auth.account import Account, AccountKind, Secrets, get_token_settings_url, hash_refresh_token
from copima.config.database import read_entries
from copima.config.load import Config
from copima.config.options import Options
from copima.exceptions import UsageError

# The tokens that cannot list projects or use GraphQL, by prefix (doc/security/tokens/_index.md).
UNSUPPORTED_TOKEN_TYPES = {
    "glcbt-": "CI job token",
    "gldt-": "deploy token",
    "glptt-": "pipeline trigger token",
    "glrt-": "runner token",
}


def select_account(config: Config) -> Account | None:
    """Return the named account or the configured tokens, by precedence; otherwise the host's only stored account."""
    options = config.options
    if config.selected_account:
        return _load_named_account(config.selected_account, config)
    if not options.host:
        return None
    if options.token or options.refresh_token:
        return create_account_from_options(options.host, options)
    names = [
        name
        for name, entry in read_entries().items()
        if entry["host"] == options.host and entry["kind"] != AccountKind.ENVIRONMENT
    ]
    if len(names) > 1:
        raise UsageError(f"{options.host} has several stored accounts. Select one with --account: {', '.join(names)}.")
    return store.load_account(names[0]) if names else None


def create_account_from_options(host: str, options: Options) -> Account:
    """Return the tokens in `options` or, if an earlier run has refreshed them, the stored result."""
    _reject_unsupported_token(host, options.token or "")
    if not options.refresh_token:
        return Account(host, AccountKind.TOKEN, Secrets(options.token or ""))
    origin = hash_refresh_token(host, options.refresh_token)
    if stored_account := store.find_account_by_origin(origin):
        return stored_account
    if not options.oauth_client_id:
        raise UsageError(
            "A refresh token is set without the client id of its OAuth2 application. "
            "Set COPIMA_OAUTH_CLIENT_ID, or unset GITLAB_REFRESH_TOKEN."
        )
    secrets = Secrets(
        options.token or "", options.refresh_token, options.oauth_client_id, options.oauth_client_secret or ""
    )
    return Account(host, AccountKind.ENVIRONMENT, secrets, origin=origin)


def _reject_unsupported_token(host: str, token: str) -> None:
    token_type = next((name for prefix, name in UNSUPPORTED_TOKEN_TYPES.items() if token.startswith(prefix)), None)
    if token and token == os.environ.get("CI_JOB_TOKEN"):  # older releases add no prefix
        token_type = UNSUPPORTED_TOKEN_TYPES["glcbt-"]
    if token_type:
        raise UsageError(
            f"The token is a {token_type}, which cannot read GitLab's API as a user. Create a personal, group or "
            f"project access token with the read_api scope ({get_token_settings_url(host)}), and set GITLAB_TOKEN to "
            "it. In a pipeline, use a masked CI/CD variable."
        )


def _load_named_account(requested_name: str, config: Config) -> Account:
    entries = read_entries()
    name = store.resolve_account_name(entries, requested_name)
    if (host := entries[name]["host"]) != config.options.host:
        raise UsageError(
            f"The account {name} belongs to {host}, so its token is not sent to {config.options.host} "
            f"(from {config.sources.get('host')}). Pass --host {host}, or select another account."
        )
    return store.load_account(name)
