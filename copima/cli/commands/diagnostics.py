"""The `copima test` command."""

from typing import Annotated, Any

import typer

from copima.cli.flags import add_option_flags, load_config
from copima.config.secrets import redact_text
from copima.exceptions import USAGE
from copima.utils.text import escape_control_characters

STATUS_COLORS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


def register_commands(app: typer.Typer) -> None:
    app.command("test")(check_connection)


@add_option_flags("gitlab", "oauth", "rate_limit", "timeout")
def check_connection(
    flags: dict[str, Any], as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False
) -> None:
    """Check the host, certificate, token, scopes, expiry, version, edition and rate limit."""
    import json

    from copima.auth.diagnostics import run_checks

    results = run_checks(load_config(flags))
    if as_json:
        typer.echo(json.dumps([vars(result) | {"detail": redact_text(result.detail)} for result in results], indent=2))
    else:
        for result in results:
            status = typer.style(f"{result.status:8}", fg=STATUS_COLORS[result.status])
            typer.echo(f"{status} {result.check:12} {escape_control_characters(redact_text(result.detail))}")
    if any(result.status == "failed" for result in results):
        raise typer.Exit(USAGE)
