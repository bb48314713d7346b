"""The `copima control` commands, which control a running crawl."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from copima.cli.terminal import print_message

OutputOption = Annotated[
    Path | None, typer.Option("--output", metavar="DIR", help="The crawl's output directory, if several are running.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
METHOD_HELP = {
    "status": "Show the crawl's progress.",
    "stats": "Show Scrapy's statistics.",
    "pause": "Start no more requests until resumed.",
    "resume": "Resume after a pause.",
    "stop": "Stop the crawl as Ctrl-C does. The next run resumes it.",
}


def _call_and_print(method: str, output: Path | None, as_json: bool, **params: Any) -> None:
    from copima.cluster.control import find_endpoint

    result = find_endpoint(output and output.expanduser()).call_method(method, **params)
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    elif method == "stats":
        for name, value in sorted(result.items()):
            print_message(f"{name}: {value}")
    else:
        from copima.reporting.summary import format_progress_line

        limit = f"{result['rateLimit']:g} requests a second" if result["rateLimit"] else "none"
        if "state" in result and "waits" in result:
            print_message(f"{result['state'].capitalize()}: {format_progress_line(result | {'state': 'running'})}")
        print_message(f"Rate limit: {limit}")


def _create_command(method: str) -> Callable[..., None]:
    def run_command(output: OutputOption = None, as_json: JsonOption = False) -> None:
        _call_and_print(method, output, as_json)

    return run_command


def set_rate_limit(
    rate: Annotated[str, typer.Argument(metavar="N", help="Requests a second; 0 disables the client-side limit.")],
    output: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set a new rate limit for the rest of the run."""
    _call_and_print("set_rate_limit", output, as_json, rate=rate)


def register_commands(app: typer.Typer) -> None:
    control_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    for method, help_text in METHOD_HELP.items():
        control_app.command(method, help=help_text)(_create_command(method))
    control_app.command("rate-limit")(set_rate_limit)
    help_text = "Control a crawl that was started with JSONRPC_ENABLED=1."
    app.add_typer(control_app, name="control", help=help_text)
