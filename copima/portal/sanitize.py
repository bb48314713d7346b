"""Sanitization of untrusted values. Each rule corresponds to one way in which the portal uses a value."""

import re
from unicodedata import normalize
from urllib.parse import quote, urlsplit

# The portal inserts a language into a tooltip as HTML.
LANGUAGE_PATTERN = re.compile(r"[\w.][\w .+#*'()/-]{0,49}")
# The CSV download quotes nothing, so a cell also starts after each separator in a string.
FORMULA_START = re.compile(r'(^|[;,])(?="*[=+\-@])')
WORD_JOINER = "\u2060"
WHITESPACE_OR_CONTROL = re.compile(r"(?:\x1b\[[\d;]*m|[ \x00-\x1f\x7f-\xa0\u2028\u2029])+")
# The download also resolves every key as a dotted path in a JavaScript object, which inherits some properties.
KEY_PATTERN = re.compile(r"[\w$][\w$ :/-]{0,99}")
INHERITED_PROPERTY = re.compile(
    r"__\w+__|constructor|prototype|valueOf|to(Locale)?String|hasOwnProperty|isPrototypeOf|propertyIsEnumerable"
)


def sanitize_text(value: str | None) -> str | None:
    """Return `value` as one line that starts no spreadsheet formula. The portal escapes HTML itself."""
    # NFC, because the portal's search compares code points.
    line = WHITESPACE_OR_CONTROL.sub(" ", normalize("NFC", value or "")).strip()
    return FORMULA_START.sub(rf"\1{WORD_JOINER}", line) or None


def sanitize_language(value: str | None) -> str | None:
    return value if value and LANGUAGE_PATTERN.fullmatch(value) else None


def is_safe_key(name: str) -> bool:
    return bool(KEY_PATTERN.fullmatch(name)) and not INHERITED_PROPERTY.fullmatch(name)


def sanitize_url(value: str | None) -> str | None:
    """Return an HTTP URL or None. The portal links to any scheme, and detects a URL by the prefix "http"."""
    try:
        url = urlsplit(value or "")
    except ValueError:
        return None
    if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc:
        return None
    return FORMULA_START.sub(lambda match: quote(match[1]), quote(url.geturl(), safe="%/:?#[]@!$&()*+,;="))
