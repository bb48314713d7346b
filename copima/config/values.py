"""Parsing of an option's raw value.

The message of a ValueError is a predicate whose subject is the option's name. It never contains the value, which may
be a token passed by mistake.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from copima.config.catalog import Option, find_closest_match, format_value
from copima.config.hosts import parse_base_url
from copima.config.secrets import clean_secret, looks_like_token, parse_headers

TRUE_VALUES, FALSE_VALUES = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")
UNAMBIGUOUS_DATE_FORMATS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %B %Y",
    "%d %b %Y",
    "%B %d %Y",
    "%b %d %Y",
    "%d-%b-%Y",
)
MODULE_OPTIONS = ("hooks", "plugins")  # their values are Python modules or .py files
LIST_ITEM = re.compile(r"(?:\{[^{}\n]*\}|[^,\n])+")  # a comma in a glob such as *.{md,txt} is not a separator


def parse_option_value(option: Option, value: Any, base_directory: Path | None = None) -> Any:
    """Return the typed value. A relative path is resolved against `base_directory`, if that is given."""
    is_sequence = isinstance(value, list | tuple | set)
    if not option.is_list:
        if is_sequence:
            raise ValueError("takes one value, not a list")
        return _parse_scalar(option, value, base_directory)
    raw_items = (item.strip() for text in (value if is_sequence else [value]) for item in LIST_ITEM.findall(str(text)))
    items = dict.fromkeys(_parse_scalar(option, item, base_directory) for item in raw_items if item)
    if not items and (value not in ((), []) or option.choices):
        raise ValueError("is empty. Pass at least one value, or omit the option")
    return tuple(choice for choice in option.choices if choice in items) if option.choices else tuple(items)


def _parse_scalar(option: Option, value: Any, base_directory: Path | None) -> Any:
    text = format_value(value).strip()
    if option.name == "headers":
        parse_headers(text)
        return text
    if option.secret:
        return clean_secret(text)
    if not text:
        raise ValueError("is empty. Pass a value, or omit the option")
    if looks_like_token(text) and "@" not in text and "?" not in text:
        raise ValueError("looks like a token. Put the token in GITLAB_TOKEN, or in a file named by --token-file")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("contains a line break or a control character. In YAML, put backslashes in 'single quotes'")
    if option.choices:
        return _parse_choice(text.lower(), option.choices)
    if option.value_type in (int, float):
        return _parse_number(text, option)
    if option.value_type is Path:
        return parse_path(text, base_directory)
    if option.name in MODULE_OPTIONS and text.endswith(".py"):
        return str(parse_path(text, base_directory))
    parser = PARSERS.get(option.name) or PARSERS.get(option.value_type)
    return parser(text) if parser else text


def parse_path(text: str, base_directory: Path | None = None) -> Path:
    try:
        expanded = Path(text).expanduser()
    except RuntimeError:
        raise ValueError("starts with ~ and an unknown user. Write ~/ for your home directory") from None
    return base_directory / expanded if base_directory else expanded


def _parse_choice(text: str, choices: tuple[str, ...]) -> str:
    if text in choices:
        return text
    suggestion = find_closest_match(text, {choice: choice for choice in choices})
    raise ValueError(f"takes only {', '.join(choices)}" + (f". Did you mean {suggestion}?" if suggestion else ""))


def _parse_number(text: str, option: Option) -> float:
    bounds = f"from {option.ge} to {option.le}" if option.le is not None else f"of {option.ge} or more"
    error_message = f"must be a {'whole ' if option.value_type is int else ''}number {bounds}"
    if "," in text or (option.value_type is int and re.fullmatch(r"\d+\.\d{3}", text)):
        raise ValueError(f"{error_message}, with no thousands separator or decimal comma")
    try:
        number = float(text)
    except ValueError:
        raise ValueError(error_message) from None
    is_too_small, is_too_large = (
        option.ge is not None and number < option.ge,
        option.le is not None and number > option.le,
    )
    if (
        not math.isfinite(number)
        or is_too_small
        or is_too_large
        or (option.value_type is int and not number.is_integer())
    ):
        raise ValueError(error_message)
    return int(number) if option.value_type is int else number


def _parse_boolean(text: str) -> bool:
    if text.lower() not in TRUE_VALUES + FALSE_VALUES:
        raise ValueError("must be true or false")
    return text.lower() in TRUE_VALUES


def _parse_datetime(text: str) -> datetime:
    with suppress(ValueError, OverflowError):
        timestamp = datetime.fromisoformat(re.sub(r" ?(UTC|GMT|Z)$", "Z", text.upper()))
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    for date_format in UNAMBIGUOUS_DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text.replace(",", ""), date_format).replace(tzinfo=UTC)
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", text):
        raise ValueError("has the year last, which is ambiguous between countries. Put it first, as in 2025-01-31")
    raise ValueError("must be a date such as 2025-01-31 or a time such as 2025-01-31T08:00:00Z")


def _parse_shard(text: str) -> str:
    match = re.fullmatch(r"(\d{1,6}) */ *(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError("must be i/n with i from 1 to n, such as 2/4")
    return f"{int(match[1])}/{int(match[2])}"


PARSERS: dict[Any, Any] = {
    "host": parse_base_url,
    "github": parse_base_url,
    "shard": _parse_shard,
    bool: _parse_boolean,
    datetime: _parse_datetime,
}
