"""The parser of innersource.json, which is untrusted input from a repository's owner."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any
from unicodedata import normalize

import orjson

from copima.portal.sanitize import is_safe_key, sanitize_language, sanitize_text, sanitize_url

FILE_NAME = "innersource.json"
MAX_BYTES, MAX_KEYS, MAX_DEPTH = 64 * 1024, 100, 8
COMPUTED_KEYS = ("score", "participation", "topics", "guidelines")
NON_PATH_PATTERN = re.compile(r"[\x00-\x1f]|^[^/]*:|^//|^www\.|^[\w-]+(\.[\w-]+)+/")


class InvalidMetadataError(Exception):
    """Invalid metadata. The message is a predicate whose subject is the file or one key."""


def parse_metadata(text: str | None, byte_count: int) -> tuple[dict[str, Any], list[str]]:
    """Return the valid keys, sanitized, and a warning for each invalid one. `text` is None for a binary file."""
    try:
        document = _parse_document(text, byte_count)
    except InvalidMetadataError as error:
        return {}, [f"{FILE_NAME} {error}, so it is ignored"]
    metadata: dict[str, Any] = {}
    warnings = []
    for key, value in document.items():
        name = key.strip().lower()
        if value is None or (name in VALUE_PARSERS and isinstance(value, str) and not value.strip()):
            continue
        try:
            if name in COMPUTED_KEYS:
                raise InvalidMetadataError("is computed from the repository")
            if name not in VALUE_PARSERS:
                metadata |= _sanitize_custom_value({key: value}, ())
            elif key == name or name not in document:
                metadata[name] = VALUE_PARSERS[name](value)
        except InvalidMetadataError as error:
            warnings.append(f'"{key[:50]}" in {FILE_NAME} {error}, so it is ignored')
    return metadata, warnings


def _parse_document(text: str | None, byte_count: int) -> dict[str, Any]:
    if max(byte_count, len(text or "")) > MAX_BYTES:
        raise InvalidMetadataError(f"is larger than {MAX_BYTES // 1024} KiB")
    if text is None or "\0" in text or "\ufffd" in text:  # the server replaces invalid bytes with U+FFFD
        raise InvalidMetadataError("is not UTF-8 text")
    try:
        document = orjson.loads(text.removeprefix("\ufeff"))
    except orjson.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise InvalidMetadataError(f"is not valid JSON ({location}: {error.msg})") from None
    if not isinstance(document, dict):
        raise InvalidMetadataError("is not a JSON object")
    if sum(len(value) if isinstance(value, dict) else 1 for value in document.values()) > MAX_KEYS:
        raise InvalidMetadataError(f"has more than {MAX_KEYS} keys")
    return document


def _parse_string(value: Any) -> str:
    if not isinstance(value, str) or not (line := sanitize_text(value)):
        raise InvalidMetadataError("is not a string")
    return line


def _parse_string_list(value: Any) -> list[str]:
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if not all(isinstance(item, str) for item in items):
        raise InvalidMetadataError("is not a list of strings")
    return list(filter(None, map(sanitize_text, items)))


def _parse_language(value: Any) -> str:
    if not (name := sanitize_language(normalize("NFKC", _parse_string(value)).rstrip("."))):
        raise InvalidMetadataError("is not the name of a language")
    return name


def _parse_link(value: Any) -> str:
    """Return an HTTP URL, or a path relative to the repository's root."""
    _parse_string(value)
    if url := sanitize_url(value.strip()):
        return url
    path = value.strip().replace("\\", "/")
    parts = PurePosixPath(path.lstrip("/")).parts
    if NON_PATH_PATTERN.search(path) or not parts or ".." in parts:
        raise InvalidMetadataError("is neither an http(s):// URL nor a path in the repository")
    return "/".join(parts)


def _sanitize_custom_value(value: Any, parent_types: tuple[type, ...]) -> Any:
    """Sanitize the value of a custom key, which the portal uses only in its CSV download."""
    if isinstance(value, str):
        return sanitize_text(value) or ""
    if not isinstance(value, dict | list):
        return value
    # The whole download fails if one project has a string where another has two levels of objects.
    if len(parent_types) > MAX_DEPTH or (isinstance(value, dict) and parent_types == (dict, dict)):
        raise InvalidMetadataError("is nested too deeply")
    if isinstance(value, list):
        return [_sanitize_custom_value(item, (*parent_types, list)) for item in value]
    if not all(map(is_safe_key, value)):
        raise InvalidMetadataError("is or contains a key that the portal cannot process")
    return {key: _sanitize_custom_value(item, (*parent_types, dict)) for key, item in value.items()}


def is_url(link: str) -> bool:
    return link.startswith(("http://", "https://"))


VALUE_PARSERS: dict[str, Callable[[Any], Any]] = {
    "title": _parse_string,
    "motivation": _parse_string,
    "contributions": _parse_string_list,
    "skills": _parse_string_list,
    "logo": _parse_link,
    "docs": _parse_link,
    "language": _parse_language,
}
