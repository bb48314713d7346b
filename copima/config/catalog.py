"""Maps each option to its Scrapy setting, environment variables, flag and YAML key.

`copima --help` imports this module, so it must not import slow packages.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from copima.config.options import UNRESTRICTED_OPTIONS, Options
from copima.exceptions import UsageError

PREFIX = "COPIMA_"
CONFIG_SETTING = "COPIMA_CONFIG"
PASSPHRASE_VARIABLE = "COPIMA_PASSPHRASE"
NON_OPTION_VARIABLES = (CONFIG_SETTING, PASSPHRASE_VARIABLE)


def get_setting_name(name: str) -> str:
    return PREFIX + name.rstrip("_").upper()


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    value_type: Any  # the type of the value or, for a list option, of one item
    section: str
    help: str
    key: str = ""
    variable_aliases: tuple[str, ...] = ()
    secret: bool = False
    ge: float | None = None
    le: float | None = None
    metavar: str | None = None
    needs_trust: bool = True  # whether a discovered file may set it only after `copima config trust`

    @property
    def setting(self) -> str:
        return get_setting_name(self.name)

    @property
    def variables(self) -> tuple[str, ...]:
        """The environment variable names, in order of precedence."""
        return (self.setting, *self.variable_aliases)

    @property
    def primary_variable(self) -> str:
        return self.variable_aliases[0] if self.variable_aliases else self.setting

    @property
    def flag(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    @property
    def yaml_key(self) -> str:
        first_word, *other_words = self.name.split("_")
        return f"{self.section}.{self.key or first_word + ''.join(word.title() for word in other_words)}"

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)

    @property
    def is_switch(self) -> bool:
        """True if the flag has the form --name/--no-name and takes no value."""
        return self.value_type is bool and self.metavar is None

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    @property
    def default_text(self) -> str:
        return format_value(self.default)


def format_value(value: Any) -> str:
    """Format `value` as a command-line argument."""
    if isinstance(value, tuple | list):
        return ",".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _get_item_type(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) in (tuple, UnionType) else annotation


OPTIONS = {
    f.name: Option(
        f.name, f.default, _get_item_type(f.type), needs_trust=f.name not in UNRESTRICTED_OPTIONS, **f.metadata
    )
    for f in fields(Options)
}
SECTIONS = tuple(dict.fromkeys(option.section for option in OPTIONS.values()))


def normalize_name(name: str) -> str:
    """Remove case and separators from `name`, so that commitsDepth, commits_depth and Commits-Depth are equal."""
    return re.sub(r"[-_\s]", "", name).lower()


_OPTIONS_BY_KEY = {normalize_name(option.yaml_key): option for option in OPTIONS.values()}
_OPTIONS_BY_SETTING = {option.setting: option for option in OPTIONS.values()}
_OPTIONS_BY_NAME = {normalize_name(option.name): option for option in OPTIONS.values()}
_OPTIONS_BY_UNQUALIFIED_KEY = {key.partition(".")[2]: option for key, option in _OPTIONS_BY_KEY.items()}


def find_closest_match(word: str, candidates: Mapping[str, str]) -> str | None:
    """Return the value of the key in `candidates` that is most similar to `word`, or None if no key is similar."""
    from difflib import get_close_matches

    matches = get_close_matches(word[:100], candidates, n=1, cutoff=0.7)
    return candidates[matches[0]] if matches else None


def _create_unknown_option_error(subject: str, suggestion: str | None) -> UsageError:
    remedy = f"Did you mean {suggestion}?" if suggestion else "Remove it; `copima config show` lists the options."
    return UsageError(f"{subject} is not an option. {remedy}")


def get_option_by_key(key: str, location: str = "") -> Option:
    """Return the option whose YAML key is `key`, such as gitlab.host. `location` prefixes the error message."""
    if option := _OPTIONS_BY_KEY.get(normalize_name(key)):
        return option
    unqualified_key = normalize_name(key).rpartition(".")[2]
    unqualified_keys = {
        name: option.yaml_key for name, option in (_OPTIONS_BY_UNQUALIFIED_KEY | _OPTIONS_BY_NAME).items()
    }
    qualified_keys = {name: option.yaml_key for name, option in _OPTIONS_BY_KEY.items()}
    top_level_keys = {} if "." in key else {name: name for name in (*SECTIONS, "extends")}
    suggestion = (
        unqualified_keys.get(unqualified_key)
        or find_closest_match(unqualified_key, unqualified_keys | top_level_keys)
        or find_closest_match(normalize_name(key), qualified_keys)
    )
    # YAML parses "token:abc" without a space as one key. Truncate the key, because the remainder can be a secret.
    truncated_key = re.split(r"[:= ]", key)[0][:60]
    raise _create_unknown_option_error(location + truncated_key, suggestion)


def get_option_by_setting(name: str, location: str = "") -> Option:
    if option := _OPTIONS_BY_SETTING.get(name.upper()):
        return option
    raise _create_unknown_option_error(location + name, _suggest_setting(name))


def _suggest_setting(name: str) -> str | None:
    candidates = {key: option.setting for key, option in _OPTIONS_BY_UNQUALIFIED_KEY.items()}
    candidates |= {
        normalize_name(setting.removeprefix(PREFIX)): setting
        for setting in (*_OPTIONS_BY_SETTING, *NON_OPTION_VARIABLES)
    }
    return find_closest_match(normalize_name(name[len(PREFIX) :]), candidates)


def reject_misspelled_variable(name: str) -> None:
    """Raise UsageError if the environment variable `name` is a misspelling of a COPIMA_ variable.

    A name that resembles no option is ignored: ${env.NAME} can refer to it, and container platforms inject such names.
    """
    has_unknown_name = name.upper().startswith(PREFIX) and name not in (*_OPTIONS_BY_SETTING, *NON_OPTION_VARIABLES)
    if has_unknown_name and (suggestion := _suggest_setting(name)):
        raise _create_unknown_option_error(f"The variable {name}", suggestion)


def get_option_by_any_name(name: str) -> Option:
    """Return the option for a YAML key (crawl.rateLimit), a flag name (rate-limit) or an environment variable."""
    for option in OPTIONS.values():
        if name.upper() in option.variables:
            return option
    return _OPTIONS_BY_NAME.get(normalize_name(name)) or get_option_by_key(name)
