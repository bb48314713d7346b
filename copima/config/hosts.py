"""Normalizes a host name or a URL to a base URL, and detects loopback addresses."""

import re
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
NON_ROOT_PATH_SUFFIX = re.compile(r"/(api/(v[34]|graphql)(/.*)?|api|users/sign_in)$", re.IGNORECASE)
PUBLIC_HOST_ALIASES = {"www.gitlab.com": "gitlab.com", "www.github.com": "github.com", "api.github.com": "github.com"}
INVALID_HOST_MESSAGE = (
    "is not a host. Specify a host name or a URL, such as gitlab.example.org or https://example.org/gitlab"
)


def parse_base_url(text: str) -> str:
    """Return the scheme, host, port and relative URL root of `text`, without a trailing slash.

    No error message includes `text`, because it can contain a secret.
    """
    if "@" in text:
        raise ValueError("contains a username or a password. Specify only the host, and set the token in GITLAB_TOKEN")
    if "?" in text:
        raise ValueError("contains a query string. Remove the ? and the text after it")
    if re.search(r"[\s\\]", text) or not text.isprintable():
        raise ValueError(INVALID_HOST_MESSAGE)
    try:
        url = urlsplit(text if "://" in text else "https://" + text.removeprefix("//"))
        name, port = (url.hostname or "").rstrip(".").encode("idna").decode(), url.port
    except ValueError:
        raise ValueError(INVALID_HOST_MESSAGE) from None
    is_valid_name = re.fullmatch(r"[\w.-]+|[0-9a-f:.]+", name) and name not in DEFAULT_PORTS
    if url.scheme not in DEFAULT_PORTS or not is_valid_name or port == 0:
        raise ValueError(INVALID_HOST_MESSAGE)
    name = PUBLIC_HOST_ALIASES.get(name, name)
    url_root = NON_ROOT_PATH_SUFFIX.sub("", re.sub("/+", "/", url.path).rstrip("/"))
    if url_root and name in PUBLIC_HOST_ALIASES.values():
        raise ValueError(
            f"has a path after {name}. Specify only {name}, and pass the path to --group, --project or --org"
        )
    authority = f"[{name}]" if ":" in name else name
    if port not in (None, DEFAULT_PORTS[url.scheme]):
        authority += f":{port}"
    return f"{url.scheme}://{authority}{url_root}"


def is_loopback(name: str | None) -> bool:
    with suppress(ValueError):
        return ip_address(name or "").is_loopback
    return name == "localhost"
