"""copima config show, set, unset, validate and setup."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.cli.flags import add_option_flags, expand_path_flag, load_config
from copima.cli.terminal import print_message
from copima.config.catalog import OPTIONS, SECTIONS, Option, format_value, get_option_by_any_name
from copima.config.directories import get_local_config_file, get_user_config_file
from copima.config.secrets import MASK, redact_text
from copima.exceptions import USAGE, UsageError
from copima.utils.paths import path_exists

if TYPE_CHECKING:
    from copima.config.load import Config

MAX_VALUE_COLUMN_WIDTH = 40


def _complete_key(incomplete: str) -> list[str]:
    return [o.yaml_key for o in OPTIONS.values() if o.yaml_key.startswith(incomplete) and not o.secret]


KeyArgument = Annotated[
    str, typer.Argument(help="An option's YAML key, such as gitlab.host.", autocompletion=_complete_key)
]
LocalFlag = Annotated[bool, typer.Option("--local", help="Change ./copima.yaml instead of your user file.")]
FileFlag = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Change this file instead of your user file.")
]


def register_commands(app: typer.Typer) -> None:
    config = typer.Typer(help="Show, change and check the configuration.", no_args_is_help=True)
    config.command("show")(show_config)
    config.command("set")(set_option)
    config.command("unset")(unset_option)
    config.command("trust")(trust_directory)
    config.command("validate")(run_validation)
    config.command("setup")(run_setup)
    app.add_typer(config, name="config")
    app.command("setup")(run_setup)


@add_option_flags(*SECTIONS)
def show_config(
    flags: dict[str, Any], as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show each option's value and where it comes from. Secrets are masked."""
    config = load_config(flags)
    rows = {
        o.yaml_key: (_get_display_value(o, config), config.sources.get(o.name, "default")) for o in OPTIONS.values()
    }
    if as_json:
        import json

        options = {key: {"value": value, "source": source} for key, (value, source) in rows.items()}
        typer.echo(json.dumps({"files": config.files, "options": options}, indent=2, default=str))
        return
    key_width = max(map(len, rows))
    value_width = min(MAX_VALUE_COLUMN_WIDTH, max(len(format_value(value)) for value, _ in rows.values()))
    for key, (value, source) in {"KEY": ("VALUE", "SOURCE"), **rows}.items():
        print_message(f"{key:{key_width}}  {format_value(value) or '-':{value_width}}  {source}")


def _get_display_value(option: Option, config: Config) -> Any:
    value = getattr(config.options, option.name)
    if option.secret and value:
        return MASK
    return value.isoformat() if isinstance(value, datetime) else value


def set_option(
    key: KeyArgument,
    value: Annotated[list[str], typer.Argument(help="Its value; several for a list.")],
    local: LocalFlag = False,
    file: FileFlag = None,
) -> None:
    """Set an option in a YAML file, keeping the file's comments."""
    from copima.config.editor import convert_arguments

    option, path = get_option_by_any_name(key), _get_target_file(local, file)
    raw_value = convert_arguments(option, value, path)
    _update_option(path, option, raw_value)
    print_message(f"Set {option.yaml_key} to {format_value(raw_value)} in {path}.")
    _warn_if_overridden(option, path)


def _update_option(path: Path, option: Option, raw_value: str | list[str] | None) -> bool:
    """Set or remove `option` in the file `path`, and return True if the file has changed."""
    from copima.config.editor import update_options

    result = update_options(path, {option: raw_value})
    if result.trust_warning:
        print_message(f"Warning: {result.trust_warning}", err=True)
    return result.is_modified


def _warn_if_overridden(option: Option, path: Path) -> None:
    from copima.config.load import load_config_levels

    with suppress(UsageError):  # an error in another option must not fail the command that corrects errors
        config = load_config_levels({}, {})
        source = config.sources.get(option.name)
        if source and source != str(path) and path in config.files:
            print_message(f"Note: {source} overrides it.", err=True)


def unset_option(key: KeyArgument, local: LocalFlag = False, file: FileFlag = None) -> None:
    """Remove an option from a YAML file, keeping the file's comments."""
    option, path = get_option_by_any_name(key), _get_target_file(local, file)
    was_set = path_exists(path) and _update_option(path, option, None)
    print_message(f"Removed {option.yaml_key} from {path}." if was_set else f"{option.yaml_key} is not set in {path}.")


def trust_directory(revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the trust.")] = False) -> None:
    """Trust the current content of ./copima.yaml, with its templates and hooks, and of a checkout's settings.py."""
    from copima.config.files import read_config_file
    from copima.config.settings_source import find_checkout_settings, trust_checkout_settings
    from copima.config.trust import get_trust_reason, trust_file
    from copima.config.trust_store import revoke_trust

    config_path, settings_path = get_local_config_file(), find_checkout_settings()
    if revoke:
        revoked_paths = [str(path) for path in (config_path, settings_path) if path and revoke_trust(path)]
        print_message(
            f"Revoked the trust in {' and '.join(revoked_paths)}." if revoked_paths else "Nothing is trusted here."
        )
        return
    if not path_exists(config_path) and not settings_path:
        raise UsageError(f"{config_path} does not exist. Run this command in the directory that contains the file.")
    if path_exists(config_path):
        config_file = read_config_file(config_path)
        _, *dependencies = trust_file(config_file)
        reason = get_trust_reason(config_file)
        print_message(f"Trusted {config_path}" + (f", which {reason}." if reason else "."))
        for dependency in dependencies:
            print_message(f"Trusted {dependency}.")
    if settings_path:
        trust_checkout_settings(settings_path)
        print_message(f"Trusted {settings_path}.")


@add_option_flags()
def run_validation(flags: dict[str, Any]) -> None:
    """Check the files, the variables and settings.py, without contacting GitLab."""
    from copima.config.load import read_settings_defaults
    from copima.config.validation import validate_config

    config, errors = validate_config(flags, read_settings_defaults())
    for message in errors:
        print_message(f"Error: {redact_text(message)}", err=True)
    if errors or config is None:
        raise typer.Exit(USAGE)
    print_message(f"The configuration is valid. Files: {', '.join(map(str, config.files)) or 'none'}.")
    if not config.options.host:
        print_message("No host is set yet: pass --host, set GITLAB_HOST, or run `copima setup`.")


def run_setup(local: LocalFlag = False, file: FileFlag = None) -> None:
    """Answer a few questions to write a configuration file."""
    from copima.cli.wizard import run_wizard

    run_wizard(_get_target_file(local, file))


def _get_target_file(local: bool, file: Path | None) -> Path:
    if local and file:
        raise UsageError("--local and --config name different files. Pass only one of them.")
    return (
        get_local_config_file()
        if local
        else expand_path_flag("--config", file).absolute()
        if file
        else get_user_config_file()
    )
