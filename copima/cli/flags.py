"""Generates the command-line flags of a command from the option declarations."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.config.catalog import CONFIG_SETTING, OPTIONS, SECTIONS, Option
from copima.exceptions import UsageError

if TYPE_CHECKING:
    from copima.config.load import Config

Command = Callable[..., Any]
METAVARS = {int: "N", float: "N", Path: "FILE", datetime: "DATE"}
PANEL_TITLES = {"gitlab": "GitLab", "oauth": "OAuth2", "log": "Logging"}


def add_option_flags(*names: str, without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Add --config and the flags of the sections and options in `names`, except those in `without`, to a command.

    The command receives the explicit flags in its `flags` parameter. "output" and "hooks" are the names of both a
    section and an option, and select the section. "output.directory" selects only the option.
    """
    excluded_options = _select_options(without)
    options = [option for option in _select_options(names) if option not in excluded_options and not option.secret]

    def decorate_command(command: Command) -> Command:
        option_parameters = [*map(_create_option_parameter, options), _create_config_parameter()]

        @functools.wraps(command)
        def run_command(**arguments: Any) -> Any:
            raw_values = {parameter.name: arguments.pop(parameter.name) for parameter in option_parameters}
            for option in options:
                _reject_flag_as_value(option, raw_values[option.setting])
            return command(
                flags={name: value for name, value in raw_values.items() if value not in (None, [])}, **arguments
            )

        command_parameters = inspect.signature(command, eval_str=True).parameters
        parameters = [
            *(parameter for name, parameter in command_parameters.items() if name != "flags"),
            *option_parameters,
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
        return run_command

    return decorate_command


def load_config(flags: Mapping[str, Any]) -> Config:
    """Load all configuration levels, with settings.py at the lowest precedence."""
    from copima.config.load import load_config_levels, read_settings_defaults

    return load_config_levels(flags, read_settings_defaults())


def expand_path_flag(flag: str, path: Path) -> Path:
    """Expand a leading ~ in the value of a flag that is not a declared option."""
    from copima.config.interpolation import UNEXPANDED_PREFIX

    if UNEXPANDED_PREFIX.match(str(path)):
        raise UsageError(f"{flag} starts with an unexpanded variable. Pass the path itself.")
    try:
        return path.expanduser()
    except RuntimeError:
        raise UsageError(f"{flag} starts with ~, but that home directory is unknown. Pass an absolute path.") from None


def _select_options(names: Iterable[str]) -> list[Option]:
    selected_options: dict[str, Option] = {}
    for name in names:
        if name in SECTIONS:
            matches = [option for option in OPTIONS.values() if option.section == name]
        else:
            matches = [option for option in OPTIONS.values() if name in (option.name, option.flag[2:], option.yaml_key)]
        if not matches:
            raise LookupError(f"no section or option is named {name}")
        selected_options |= {option.name: option for option in matches}
    return list(selected_options.values())


def _create_option_parameter(option: Option) -> inspect.Parameter:
    """Return the flag of `option`. Its value stays a string, so that one parser validates all configuration levels."""
    default = option.default_text
    flag = typer.Option(
        f"{option.flag}/--no-{option.flag[2:]}" if option.is_switch else option.flag,
        help=option.help + (f" (default: {default})" if default and option.default is not False else ""),
        metavar=None if option.is_switch else _get_metavar(option),
        show_default=False,
        rich_help_panel=PANEL_TITLES.get(option.section, option.section.title()),
        autocompletion=_create_completer(option.choices) if option.choices else None,
    )
    value_type = bool if option.is_switch else list[str] if option.is_list else str
    return _create_keyword_parameter(option.setting, Annotated[value_type | None, flag])


def _create_config_parameter() -> inspect.Parameter:
    text = "An additional YAML file, which overrides the user's file and ./copima.yaml."
    flag = typer.Option("--config", help=text, metavar="FILE", show_default=False, callback=_reject_empty_path)
    return _create_keyword_parameter(CONFIG_SETTING, Annotated[str | None, flag])


def _reject_empty_path(value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise UsageError("--config is empty. Specify a YAML file, or omit the flag.")
    return value


def _reject_flag_as_value(option: Option, value: object) -> None:
    """Raise UsageError if `value` starts with "--".

    Otherwise `--output $UNSET --pseudonymize` would store real identities in a directory named --pseudonymize.
    """
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and text.startswith("--"):
            raise UsageError(f"{option.flag} has no value: another flag follows it. Add a value, or omit the flag.")


def _create_keyword_parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _get_metavar(option: Option) -> str:
    if option.is_list:
        return option.metavar or "A,B"
    return option.metavar or "|".join(option.choices) or METAVARS.get(option.value_type, "TEXT")


def _create_completer(choices: tuple[str, ...]) -> Callable[[str], list[str]]:
    def complete_choice(incomplete: str) -> list[str]:
        completed_items, comma, prefix = incomplete.rpartition(",")
        return [completed_items + comma + choice for choice in choices if choice.startswith(prefix)]

    return complete_choice
