"""The `copima account` commands: add, list, remove and refresh."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import is_interactive, print_message
from copima.exceptions import UsageError
from copima.utils.text import format_table

if TYPE_CHECKING:
    from copima.auth.registration import Registration
    from copima.auth.revocation import RevocationResult
    from copima.config.load import Config

CONNECTION_OPTIONS = ("ca_file", "client_cert", "client_key", "insecure", "timeout")


def _complete_account_name(prefix: str) -> list[str]:
    from copima.config.database import read_entries

    return [name for name in read_entries() if name.startswith(prefix)]


def _create_name_argument(help_text: str) -> Any:
    return typer.Argument(help=help_text, autocompletion=_complete_account_name, show_default=False)


def register_commands(app: typer.Typer) -> None:
    account_app = typer.Typer(help="Store tokens, encrypted, and manage them.", no_args_is_help=True)
    account_app.command("add")(add_account)
    account_app.command("list")(list_accounts)
    account_app.command("remove")(remove_account)
    account_app.command("refresh")(refresh_account)
    app.add_typer(account_app, name="account")


@add_option_flags("host", "token_file", "oauth", *CONNECTION_OPTIONS)
def add_account(
    flags: dict[str, Any],
    name: Annotated[str | None, _create_name_argument("The account's name (default: USER@HOST).")] = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Read the token from standard input, even if one is set.")
    ] = False,
    offline: Annotated[bool, typer.Option("--offline", help="Do not verify the token with the server.")] = False,
) -> None:
    """Store a token from --token-file or the environment, or else from standard input or a prompt."""
    from dataclasses import replace

    from copima.auth.registration import register_account
    from copima.auth.selection import create_account_from_options

    config = load_config(flags)
    options, host = config.options, resolve_account_host(config, name)
    source = config.sources.get("token") or config.sources.get("refresh_token")
    if stdin and "COPIMA_TOKEN_FILE" in flags:
        raise UsageError("--stdin and --token-file are mutually exclusive. Pass only one.")
    if stdin or not source:
        options, source = replace(options, token=_read_token(host), refresh_token=None), "standard input"
    registration = register_account(create_account_from_options(host, options), name, options, verify=not offline)
    print_message(f"Read the token from {source}.")
    print_registration(registration)


def resolve_account_host(config: Config, name: str | None) -> str:
    """Return the host for the account `name`, and validate that name before the user is prompted."""
    from copima.auth.registration import check_name_available
    from copima.config.database import find_name, read_entries

    entries = read_entries()
    stored_name = find_name(entries, name or "")
    # A host that has no rank was taken from a configured account, which may be another one than `name`.
    host = entries[stored_name]["host"] if stored_name and "host" not in config.precedences else config.options.host
    if not host:
        raise UsageError("No GitLab host is set. Pass --host URL, or set GITLAB_HOST.")
    if name is not None:
        check_name_available(name, host)
    return host


def print_registration(registration: Registration) -> None:
    from copima.auth.keys import describe_key_source
    from copima.config.database import get_database_path, read_entries

    account = registration.account
    key_description = describe_key_source(read_entries()[account.name]["key"])
    print_message(f"Stored the account {account.name}: {account.username or 'an unverified token'} on {account.host}.")
    print_message(f"It is in {get_database_path()}, encrypted with {key_description}.")
    if registration.revocation:
        print_message(describe_revocation("Its previous tokens", registration.revocation))
    print_message(f"Use it with `copima crawl --account {account.name}`.")


def describe_revocation(subject: str, result: RevocationResult) -> str:
    from copima.auth.grants import get_applications_url

    if not result.problem:
        return f"{subject} are revoked."
    return f"{subject} may still be valid ({result.problem}). Revoke them at {get_applications_url(result.host)}."


def _read_token(host: str) -> str:
    from copima.config.entry import attribute_errors_to
    from copima.config.secrets import MAX_SECRET_BYTES, clean_secret

    if sys.stdin and not sys.stdin.isatty():
        text = sys.stdin.buffer.read(2 * MAX_SECRET_BYTES).decode("utf-8-sig", errors="replace")
    elif is_interactive():
        text = typer.prompt(f"Access token for {host} (not shown)", hide_input=True)
    else:
        text = ""
    if not text.strip():
        raise UsageError("No token was given. Pipe it to standard input, set GITLAB_TOKEN, or pass --token-file.")
    with attribute_errors_to("The token"):
        return clean_secret(text)


def list_accounts(as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False) -> None:
    """List the stored accounts. This needs no key and shows no token."""
    from copima.config.database import read_entries

    columns = ("name", "host", "username", "kind", "key")
    rows = [[name, *(entry.get(column, "") for column in columns[1:])] for name, entry in read_entries().items()]
    if as_json:
        import json

        typer.echo(json.dumps([dict(zip(columns, row, strict=True)) for row in sorted(rows)], indent=2))
    elif not rows:
        print_message("No account is stored. Add one with `copima auth` or `copima account add`.")
    else:
        table = [[column.upper() for column in columns], *sorted(rows)]
        for line in format_table([[cell or "-" for cell in row] for row in table], "<" * len(columns)):
            print_message(line)


@add_option_flags(*CONNECTION_OPTIONS)
def remove_account(flags: dict[str, Any], name: Annotated[str, _create_name_argument("The account.")]) -> None:
    """Delete a stored account. Tokens from `copima auth` are also revoked."""
    from copima.auth import registration

    name, revocation = registration.remove_account(name, load_config(flags).options)
    token_status = "Its token is not revoked; you can do that in GitLab's settings."
    if revocation:
        token_status = describe_revocation("Its tokens", revocation)
    print_message(f"Removed the account {name}. {token_status}")


@add_option_flags("host", "oauth", *CONNECTION_OPTIONS)
def refresh_account(
    flags: dict[str, Any],
    name: Annotated[str | None, _create_name_argument("The account (default: the one that a crawl uses).")] = None,
) -> None:
    """Refresh the OAuth2 tokens now. A crawl does this automatically."""
    from copima.auth import store
    from copima.auth.selection import select_account
    from copima.auth.session import AccountSession

    config = load_config(flags)
    account = select_account(config) if name is None else store.load_account(name)
    if not account:
        raise UsageError("No account is selected. Pass a name from `copima account list`.")
    session = AccountSession(account, config.options)
    if not session.can_refresh:
        raise UsageError(f"The account has no refresh token. To replace its token: {account.remedy}.")
    session.refresh_with_deferred_signals()
    print_message(f"Refreshed the account {session.account.name}.")
