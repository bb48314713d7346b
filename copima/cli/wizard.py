"""The prompts of `copima setup`. The file is written only after the last prompt is confirmed."""

from pathlib import Path

import typer

from copima.cli.terminal import is_interactive, print_message
from copima.config.catalog import OPTIONS, Option, format_value
from copima.config.editor import RawValue, convert_arguments, read_or_create_file, update_options
from copima.config.secrets import redact_text
from copima.exceptions import INTERRUPTED, UsageError
from copima.utils.text import escape_control_characters

CLEAR_INPUT = "-"
PROMPTS = {
    "host": "GitLab host, such as gitlab.example.org",
    "token_file": "Path of a file that contains your token (empty: use GITLAB_TOKEN or a stored account)",
    "group": "Groups to crawl, comma-separated (empty: no limit)",
    "output": "Output directory",
    "rate_limit": "Requests per second",
}


def run_wizard(path: Path) -> None:
    if not is_interactive():
        raise UsageError("setup requires an interactive terminal. Use `copima config set gitlab.host HOST`.")
    current_values = {entry.option: entry.raw_value for entry in read_or_create_file(path).entries}
    print_message(f"This sets up {path}. Enter keeps the value in brackets, {CLEAR_INPUT} clears it, and Ctrl-C stops.")
    try:
        new_values = {
            OPTIONS[name]: _prompt_for_value(OPTIONS[name], current_values.get(OPTIONS[name]), path) for name in PROMPTS
        }
        changes = {
            option: raw_value for option, raw_value in new_values.items() if raw_value != current_values.get(option)
        }
        if changes.get(OPTIONS["token_file"]) and OPTIONS["token"] in current_values:
            changes[OPTIONS["token"]] = None
        if changes and not _confirm_changes(changes):
            print_message("Nothing was written.")
            return
    except typer.Abort:
        print_message(" Stopped. Nothing was written.", err=True)
        raise typer.Exit(INTERRUPTED) from None
    result = update_options(path, changes)
    print_message(f"Wrote {path}." if result.is_modified else "Nothing to change.")
    if result.trust_warning:
        print_message(f"Warning: {result.trust_warning}", err=True)
    if not new_values[OPTIONS["token_file"]]:
        print_message("Set GITLAB_TOKEN to an access token with the read_api scope, or sign in with `copima auth`.")
    print_message("`copima test` checks the connection, and `copima crawl` starts the mirror.")


def _prompt_for_value(option: Option, current_value: RawValue | None, path: Path) -> RawValue | None:
    default_text = escape_control_characters(redact_text(format_value(current_value) or option.default_text))
    while True:
        prompt = PROMPTS[option.name] + (f" [{default_text}]" if default_text else "")
        user_input = typer.prompt(prompt, default="", show_default=False).strip()
        raw_value = current_value if not user_input else None
        try:
            if user_input and user_input != CLEAR_INPUT:
                raw_value = convert_arguments(option, [user_input], path)
            if raw_value is None and option.name == "host":
                raise UsageError("There is no default host. Type yours, such as gitlab.example.org.")
        except UsageError as error:
            print_message(f"  {error}", err=True)
        else:
            return raw_value


def _confirm_changes(changes: dict[Option, RawValue | None]) -> bool:
    for option, raw_value in changes.items():
        print_message(f"  {option.yaml_key}: {'(removed)' if raw_value is None else format_value(raw_value)}")
    return typer.confirm("Write this?", default=True)
