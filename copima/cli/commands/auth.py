"""The `copima auth` command, which signs in with OAuth2."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.cli.commands.account import (
    CONNECTION_OPTIONS,
    describe_revocation,
    print_registration,
    resolve_account_host,
)
from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import print_message
from copima.exceptions import CopimaError, UsageError

if TYPE_CHECKING:
    from copima.auth.account import Secrets
    from copima.config.options import Options


def register_commands(app: typer.Typer) -> None:
    app.command()(auth)


@add_option_flags("host", "oauth", *CONNECTION_OPTIONS)
def auth(
    flags: dict[str, Any],
    name: Annotated[
        str | None, typer.Option("--account", metavar="NAME", help="The account's name (default: USER@HOST).")
    ] = None,
    device: Annotated[bool, typer.Option("--device", help="Enter a code in a browser on any other machine.")] = False,
    browser: Annotated[bool, typer.Option(help="Open the URL in addition to printing it.")] = True,
    redirect_uri: Annotated[
        str, typer.Option(metavar="URL", help="The application's redirect URI, if not http://127.0.0.1/callback.")
    ] = "",
    wait: Annotated[float, typer.Option(min=0, max=86400, metavar="N", help="Seconds to wait for approval.")] = 300,
) -> None:
    """Sign in to GitLab in the browser, and store the account."""
    from dataclasses import replace

    from copima.auth import browser_flow, device_flow
    from copima.auth.account import Account, AccountKind
    from copima.auth.client import GitLabClient
    from copima.auth.registration import register_account
    from copima.auth.revocation import revoke_tokens
    from copima.auth.session import CURRENT_USER_PATH

    config = load_config(flags)
    options, host = config.options, resolve_account_host(config, name)
    application, client = _get_application(host, name, options), GitLabClient(host, options)
    application = replace(application, redirect_uri=redirect_uri or application.redirect_uri)
    if device:
        tokens = device_flow.obtain_tokens(client, application, _print_user_code, wait)
    else:
        # Report a wrong host, certificate or gateway header before the user approves.
        client.raise_unless_gitlab(client.fetch_path(CURRENT_USER_PATH, ""))
        tokens = browser_flow.obtain_tokens(client, application, _open_url if browser else _print_url, wait)
    account = Account(host, AccountKind.OAUTH, tokens)
    try:
        registration = register_account(account, name, options)
    except CopimaError:
        print_message(describe_revocation("The new tokens", revoke_tokens(account, options)), err=True)
        raise
    print_registration(registration)
    if not tokens.refresh_token:
        print_message(
            "The server issued no refresh token, so you must sign in again when this token expires.", err=True
        )
    if source := config.sources.get("token"):
        print_message(f"Note: without --account, the token from {source} is used instead.", err=True)


def _get_application(host: str, name: str | None, options: Options) -> Secrets:
    """Return the client id, client secret and redirect URI from the options, with the stored account's as defaults."""
    from copima.auth import store
    from copima.auth.account import Secrets
    from copima.auth.browser_flow import DEFAULT_REDIRECT_URI
    from copima.auth.grants import get_applications_url
    from copima.config.database import find_name, read_entries

    stored = Secrets()
    try:
        if name and find_name(read_entries(), name):
            stored = store.load_account(name).secrets
    except UsageError:  # an account whose key is lost can still be replaced
        if not options.oauth_client_id:
            raise
    if options.oauth_client_id not in (None, stored.client_id):
        stored = Secrets()
    if client_id := options.oauth_client_id or stored.client_id:
        client_secret = options.oauth_client_secret or stored.client_secret
        return Secrets(client_id=client_id, client_secret=client_secret, redirect_uri=stored.redirect_uri)
    raise UsageError(
        f"Signing in requires an OAuth2 application. Add one at {get_applications_url(host)} with the redirect URI "
        f"{DEFAULT_REDIRECT_URI}, the read_api scope and Confidential off, then pass its id with --oauth-client-id. "
        "Or store an access token with `copima account add`."
    )


def _print_user_code(verification_uri: str, user_code: str) -> None:
    print_message(f"Open {verification_uri} on any machine, and enter the code {user_code}", err=True)
    print_message("Waiting for your approval. Press Ctrl-C to cancel.", err=True)


def _print_url(url: str) -> None:
    print_message("Approve copima at this URL, in a browser on this machine (otherwise, use --device):", err=True)
    print_message(f"  {url}", err=True)


def _open_url(url: str) -> None:
    import threading
    import webbrowser

    _print_url(url)
    # webbrowser.open blocks until a browser from $BROWSER exits.
    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
