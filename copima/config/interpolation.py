"""Expands environment variables in YAML values: ${env.NAME}, ${NAME} and $NAME.

A secret is never expanded into a non-secret option, whose value can be logged.
"""

import os
import re
from pathlib import Path

from copima.config.catalog import Option
from copima.config.secrets import SECRET_VARIABLES, redact_text

# Each pattern matches an optional escaping "$", and then a reference.
BRACED_REFERENCE = r"\$\{(?P<expression>[^{}]*)(?P<closing_brace>\}?)"
ANY_REFERENCE = re.compile(rf"(?P<escape>\$?)(?:{BRACED_REFERENCE}|\$(?P<name>[A-Za-z_]\w*)|\$(?P<command>\())", re.A)
# "$" is an ordinary character in a glob (Outer$Inner.class, routes/$id.tsx).
GLOB_REFERENCE = re.compile(rf"(?P<escape>\$?){BRACED_REFERENCE}")
# A secret can contain "$" too, so $NAME is a reference only as the last word of a line.
SECRET_REFERENCE = re.compile(
    rf"(?:(?<![^\s:])|(?=\$?\$\{{))(?P<escape>\$?)(?:{BRACED_REFERENCE}|\$(?P<name>[A-Za-z_]\w*)(?= *$))", re.A | re.M
)
VARIABLE_EXPRESSION = re.compile(r"\s*(?:env\.)?(\w+)\s*(?::-(.*))?")
UNEXPANDED_PREFIX = re.compile(r"\$[{(]|\$[A-Za-z_]\w*(/|$)", re.ASCII)
WINDOWS_REFERENCE = re.compile(r"%[A-Za-z_]\w+%([/\\]|$)", re.ASCII)
SECRET_VARIABLE_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|(^|_)(PASS|PAT|(API)?KEY|JWT|AUTH)(_|$)|_PWD$"
)
PATH_VARIABLE_NAME = re.compile(r"_(FILE|PATH|DIR)$")
URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")


def expand_variables(text: str, option: Option | None = None) -> str:
    """Return `text` with each reference replaced by its value. A ValueError continues a message about `option`."""

    def expand_reference(reference: re.Match[str]) -> str:
        groups = reference.groupdict()
        if groups["escape"]:
            return reference[0][1:]
        if groups.get("command"):
            raise ValueError("has a $(…), but copima runs no shell commands. Use an environment variable: ${env.NAME}")
        variable = VARIABLE_EXPRESSION.fullmatch(groups.get("name") or groups["expression"])
        if not variable or groups["closing_brace"] == "":
            raise ValueError("has a ${…} that is not ${env.NAME} or ${env.NAME:-fallback}. Write $${ for a literal ${")
        name, fallback = variable.groups()
        value = os.environ.get(name, "").strip() or fallback
        if not _is_variable_allowed(name, value or "", option):
            raise ValueError(f"may not use the variable {name}, whose value is a secret that this option would expose")
        if value is None:
            is_possible_secret = option and option.secret and groups.get("name") and not name.isupper()
            subject = "a variable that" if is_possible_secret else f"the variable {name}, which"
            raise ValueError(f"uses {subject} is not set. Set it, use ${{NAME:-fallback}}, or write $$ for a literal $")
        return value

    if WINDOWS_REFERENCE.match(text):
        raise ValueError("starts with %NAME%, which is not expanded. Write ${env.NAME}")
    return _get_reference_pattern(option).sub(expand_reference, text)


def has_reference(text: str, option: Option | None = None) -> bool:
    """Return True if `text` contains a reference or an escaped reference."""
    return _get_reference_pattern(option).search(text) is not None


def escape_references(text: str) -> str:
    """Return the YAML value of a path option that expands to `text`."""
    return re.sub(r"\$(?=[A-Za-z_{(])", "$$", text)


def reject_unexpanded_variable(value: object, option: Option) -> None:
    """Raise ValueError if `value`, which is not from YAML, starts with a reference that no shell has expanded.

    A crontab, `docker --env-file` and a systemd unit all pass `NAME=$OTHER` literally.
    """
    is_affected = option.secret or option.value_type is Path
    if is_affected and (UNEXPANDED_PREFIX.match(text := str(value).strip()) or WINDOWS_REFERENCE.match(text)):
        raise ValueError("starts with an unexpanded variable. Only YAML values are expanded, so pass the value itself")


def _get_reference_pattern(option: Option | None) -> re.Pattern[str]:
    if option and option.secret:
        return SECRET_REFERENCE
    return GLOB_REFERENCE if option and option.metavar == "GLOB" else ANY_REFERENCE


def _is_variable_allowed(name: str, value: str, option: Option | None) -> bool:
    name = name.upper()
    if option and option.secret:
        return name in option.variables or name not in SECRET_VARIABLES
    has_secret_name = SECRET_VARIABLE_NAME.search(name) and not PATH_VARIABLE_NAME.search(name)
    return not (has_secret_name or redact_text(value) != value or URL_WITH_PASSWORD.search(value))
