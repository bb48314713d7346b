"""Parsing of secrets, and their redaction from messages, logs and response bodies."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from copima.config.catalog import OPTIONS, PASSPHRASE_VARIABLE

MASK = "********"
BODY_MASK = b"[redacted]"
MAX_SECRET_BYTES = 16 * 1024
# Shorter values occur in ordinary text by chance. Response bodies are stored, so their threshold is higher.
MIN_SECRET_LENGTH, MIN_BODY_SECRET_LENGTH = 8, 12
TOKEN_PATTERN = re.compile(r"\b(?:gl(?:pat|oas|dt|ptt|cbt|rt)-[\w.-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,})")
# The environment variables that contain copima's secrets.
SECRET_VARIABLES = (
    PASSPHRASE_VARIABLE,
    *(variable for option in OPTIONS.values() if option.secret for variable in option.variables),
)
HEADER_LINE = re.compile(r"([\w!#$%&*+.^|~-]+)[ \t]*:[ \t]*([!-~][ -~]*)", re.ASCII)
# Shells and Docker's --env-file keep "\n" as two characters.
HEADER_SEPARATOR = re.compile(r"[\r\n]+|(?:\\r)?\\n(?=\s*[\w-]+:|$)")
SECOND_HEADER = re.compile(r"[,; ]\s*\w+(-\w+)+:(?!//)")
RESERVED_HEADERS = re.compile(
    r"host|connection|content-.*|transfer-encoding|accept(-encoding)?|(private|job)-token|sudo", re.IGNORECASE
)

# All secrets that this process has used, longest first. The list is replaced, never modified, so threads can read it.
_registered_secrets: list[str] = []


def clean_secret(text: str) -> str:
    """Return `text` without surrounding whitespace, or raise a ValueError that does not contain it."""
    secret = text.strip()
    if not secret:
        raise ValueError("is empty")
    if len(secret) > MAX_SECRET_BYTES:
        raise ValueError("is too long to be a token")
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("contains a space, a line break or a non-ASCII character. Copy only the token")
    return secret


def read_secret(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return clean_secret(file.read(2 * MAX_SECRET_BYTES))
    except OSError as error:
        # The message omits `path`, which may be a token passed by mistake.
        raise ValueError(
            f"cannot be read ({error.strerror}). Pass the path of a file that contains the token"
        ) from None
    except UnicodeError:
        raise ValueError("names a file that is not UTF-8 text. Save only the token, as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"names a file that {error}") from None


def parse_headers(text: str) -> dict[str, str]:
    """Parse one `Name: value` header per line, or raise a ValueError that contains no value."""
    if len(text) > MAX_SECRET_BYTES:
        raise ValueError(f"is longer than {MAX_SECRET_BYTES} characters")
    headers: dict[str, str] = {}
    lines = filter(None, map(str.strip, HEADER_SEPARATOR.split(text.removeprefix("\ufeff"))))
    for line_number, line in enumerate(lines, 1):
        if not (match := HEADER_LINE.fullmatch(line)):
            raise ValueError(f"has an invalid header in line {line_number}. Write `Name: value`, in ASCII")
        name, value = match.groups()
        if RESERVED_HEADERS.fullmatch(name):
            raise ValueError(f"sets the header {name}, which is reserved for copima and GitLab. Remove it")
        if name.lower() in map(str.lower, headers):
            raise ValueError(f"sets the header of line {line_number} twice. Remove one")
        if SECOND_HEADER.search(value):
            raise ValueError(f"has several headers in line {line_number}. Separate them with a line break or \\n")
        headers[name] = value
    return headers


def get_header_secrets(headers: Mapping[str, str]) -> Iterator[str]:
    """Yield each header value, and the credential in `Bearer CREDENTIAL` or in a cookie."""
    for name, value in headers.items():
        yield value
        if name.lower() == "cookie":
            yield from (cookie.partition("=")[2] for cookie in value.split(";"))
        elif name.lower().endswith("authorization"):
            yield value.rpartition(" ")[2]


def looks_like_token(text: str) -> bool:
    return TOKEN_PATTERN.search(text) is not None


def register_secrets(*secrets: str | None) -> None:
    """Make `redact` and `redact_body` mask these values for the rest of the process."""
    global _registered_secrets
    new_secrets = {secret for secret in secrets if secret and len(secret) >= MIN_SECRET_LENGTH}
    json_forms = {json.dumps(secret)[1:-1] for secret in new_secrets}
    # Rails also escapes these three characters in JSON.
    rails_forms = {re.sub("[&<>]", lambda match: f"\\u{ord(match[0]):04x}", form) for form in json_forms}
    _registered_secrets = sorted({*_registered_secrets, *new_secrets, *json_forms, *rails_forms}, key=len, reverse=True)


def redact_text(text: str) -> str:
    """Mask the secrets in copima's environment variables, the registered secrets, and anything shaped like a token."""
    for secret in (*(os.environ.get(name, "").strip() for name in SECRET_VARIABLES), *_registered_secrets):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return TOKEN_PATTERN.sub(MASK, text)


def redact_body(body: bytes) -> bytes:
    """Mask the registered secrets in a response body. A user may have pasted one into an issue."""
    for secret in _registered_secrets:
        if len(secret) >= MIN_BODY_SECRET_LENGTH:
            body = body.replace(secret.encode(), BODY_MASK)
    return body
