"""Merges the configuration levels into one Options object."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from copima.config import values
from copima.config.catalog import (
    CONFIG_SETTING,
    OPTIONS,
    PREFIX,
    Option,
    get_option_by_setting,
    reject_misspelled_variable,
)
from copima.config.database import find_name, read_entries
from copima.config.directories import get_local_config_file, get_user_config_file, get_working_directory
from copima.config.entry import Entry, attribute_errors_to
from copima.config.files import ConfigFile, read_config_file, read_templates
from copima.config.options import Options
from copima.config.scrapy_settings import translate_scrapy_settings
from copima.config.secrets import read_secret
from copima.config.settings_source import get_active_checkout_settings
from copima.config.trust import read_local_files
from copima.exceptions import UsageError
from copima.utils.paths import path_exists


@dataclass(frozen=True)
class ConfigLevel:
    """The entries of one configuration level and their source files, in ascending order of precedence."""

    entries: list[Entry]
    files: list[Path] = field(default_factory=list)

    @classmethod
    def from_files(cls, files: list[ConfigFile]) -> ConfigLevel:
        return cls([entry for file in files for entry in file.entries], [file.path for file in files])


@dataclass(frozen=True)
class Config:
    options: Options
    files: tuple[Path, ...] = ()  # in ascending order of precedence
    sources: Mapping[str, str] = field(default_factory=dict)  # by option name; options at their default are absent
    precedences: Mapping[str, int] = field(default_factory=dict)  # by option name: the precedence of its source level

    @property
    def selected_account(self) -> str | None:
        """The account to authenticate with, or None if a higher-precedence level sets a token."""
        token_rank = max(self.precedences.get(name, 0) for name in ("token", "refresh_token"))
        return self.options.account if self.precedences.get("account", 0) >= token_rank else None


def load_config_levels(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> Config:
    """Load the configuration. `flags` (command line and -s) and `defaults` (settings.py) have COPIMA_ names as keys."""
    levels = read_levels(flags, defaults)
    entries = {entry.option.name: entry for level in levels for entry in level.entries}
    ranks = {entry.option.name: rank for rank, level in enumerate(levels) for entry in level.entries}
    if "token" in entries and "token_file" in entries:
        if ranks["token"] == ranks["token_file"]:
            raise UsageError(
                f"{entries['token'].subject} and {entries['token_file'].subject} are both set. Remove one."
            )
        overridden_name = min("token", "token_file", key=ranks.__getitem__)
        del entries[overridden_name], ranks[overridden_name]
    parsed_values = {name: entry.parse_value() for name, entry in entries.items()}
    sources = {name: entry.source for name, entry in entries.items()}
    if token_file := parsed_values.get("token_file"):
        with attribute_errors_to(entries["token_file"].subject):
            parsed_values["token"] = read_secret(token_file)
        sources["token"], ranks["token"] = str(token_file), ranks["token_file"]
    files = dict.fromkeys(path for level in levels for path in level.files)
    return _apply_account_host(Config(Options(**parsed_values), tuple(files), sources, ranks))


def _apply_account_host(config: Config) -> Config:
    if config.options.host or not config.selected_account:
        return config
    accounts = read_entries()
    if not (name := find_name(accounts, config.selected_account)):
        return config
    options = replace(config.options, host=accounts[name]["host"])
    return replace(config, options=options, sources={**config.sources, "host": f"account {name}"})


def read_levels(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[ConfigLevel]:
    """Return the levels in ascending order of precedence. Option names are validated here, and values when parsed."""
    settings_file, explicit_path = get_active_checkout_settings(), _get_explicit_file(flags, defaults)
    settings_level = ConfigLevel(list(_read_settings_entries(defaults)), [settings_file] if settings_file else [])
    try:
        user_file = _read_discovered_file(get_user_config_file(), explicit_path)
        local_file = _read_discovered_file(get_local_config_file(), explicit_path) if get_working_directory() else None
        explicit_file = read_config_file(explicit_path, allow_pipe=True) if explicit_path else None
        higher_levels = [
            *(ConfigLevel.from_files(read_templates(file)) for file in (user_file, explicit_file) if file),
            ConfigLevel(list(_read_environment_entries())),
            ConfigLevel(list(_read_flag_entries(flags))),
        ]
        local_files = read_local_files(local_file, _get_overridden_options(higher_levels)) if local_file else []
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its owner and permissions.") from None
    return [settings_level, ConfigLevel.from_files(local_files), *higher_levels]


def read_settings_defaults() -> dict[str, Any]:
    """Return the COPIMA_ settings of the Scrapy settings module, without importing Scrapy."""
    name = os.environ.get("SCRAPY_SETTINGS_MODULE") or "copima.settings"
    try:
        module = import_module(name)
    except Exception as error:
        remedy = "Fix the module, or check SCRAPY_SETTINGS_MODULE and PYTHONPATH"
        raise UsageError(
            f"The settings module {name} cannot be imported ({type(error).__name__}: {error}). {remedy}."
        ) from None
    settings = vars(module)
    return translate_scrapy_settings(settings) | {key: settings[key] for key in settings if key.startswith(PREFIX)}


def _get_explicit_file(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> Path | None:
    for level in (flags, os.environ, defaults):
        if text := str(level.get(CONFIG_SETTING) or "").strip():
            with attribute_errors_to(f"--config ({CONFIG_SETTING})"):
                return values.parse_path(text).absolute()
    return None


def _read_discovered_file(path: Path, explicit_path: Path | None) -> ConfigFile | None:
    """Read the file `path`, unless it does not exist or is also the value of --config."""
    is_explicit = explicit_path and os.path.realpath(path) == os.path.realpath(explicit_path)
    return read_config_file(path) if path_exists(path) and not is_explicit else None


def _get_overridden_options(levels: list[ConfigLevel]) -> set[Option]:
    """Return the options on which a level below `levels` has no effect."""
    names = {entry.option.name for level in levels for entry in level.entries}
    if names & {"token", "token_file"}:
        names |= {"token", "token_file", "account"}
    return {OPTIONS[name] for name in names}


def _select_option_settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if name.upper().startswith(PREFIX) and name != CONFIG_SETTING and value is not None:
            yield name, value


def _read_settings_entries(defaults: Mapping[str, Any]) -> Iterator[Entry]:
    for name, value in _select_option_settings(defaults):
        option = get_option_by_setting(name, "settings.py: ")
        if value != "":
            yield Entry(option, value, "settings.py", f"settings.py: {name}")


def _read_environment_entries() -> Iterator[Entry]:
    for variable in (variable for variable, value in os.environ.items() if value.strip()):
        reject_misspelled_variable(variable)
    for option in OPTIONS.values():
        if name := next((name for name in option.variables if os.environ.get(name, "").strip()), None):
            yield Entry(option, os.environ[name], f"${name}", f"The variable {name}")


def _read_flag_entries(flags: Mapping[str, Any]) -> Iterator[Entry]:
    for name, value in _select_option_settings(flags):
        option = get_option_by_setting(name)
        if option.secret:
            remedy = f"Set the environment variable {option.primary_variable}"
            raise UsageError(f"{name} is a secret, and other users can read a command's arguments. {remedy}.")
        yield Entry(option, value, "command line", f"{option.flag} ({name})")
