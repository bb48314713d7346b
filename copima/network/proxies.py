"""Selection of the proxy for a URL from the environment variables that curl and requests read."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from copima.network.errors import RequestNotSentError

DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@dataclass(frozen=True)
class Proxy:
    # The scheme, host and port. It excludes the credentials, so it is safe to print.
    url: str
    # The environment variable or setting that names the proxy.
    source: str
    credentials: tuple[str, str] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.url} (from {self.source})"


def find_proxy(url: str) -> Proxy | None:
    """Return the proxy for `url`, or None for a direct connection."""
    target, proxies = urlsplit(url), getproxies()
    key = target.scheme if target.scheme in proxies else "all"
    hostname, port = target.hostname or "", target.port or DEFAULT_PORTS[target.scheme]
    if not proxies.get(key, "").strip():
        return None
    # proxy_bypass adds the exceptions in the system settings of macOS and Windows.
    if matches_no_proxy(proxies.get("no", ""), hostname, port) or proxy_bypass(hostname):
        return None
    variables = (name for name in (f"{key}_proxy", f"{key.upper()}_PROXY") if os.environ.get(name))
    return parse_proxy(proxies[key], next(variables, "the system settings"))


def parse_proxy(value: str, source: str) -> Proxy:
    """Parse `[scheme://][user[:password]@]host[:port]`. The error omits `value`, which may contain a password."""
    scheme, separator, remainder = value.strip().partition("://")
    scheme, remainder = (scheme.lower(), remainder) if separator else ("http", scheme)
    # Splitting at the last "@" accepts a password whose special characters are not percent-encoded.
    user_info, _, address = remainder.rpartition("@")
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if scheme in DEFAULT_PORTS and re.fullmatch(r"[\w.:-]+", parts.hostname or ""):
            host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
            username, _, password = user_info.partition(":")
            credentials = (unquote(username), unquote(password)) if user_info else None
            return Proxy(f"{scheme}://{host}:{parts.port or DEFAULT_PORTS[scheme]}", source, credentials)
    raise RequestNotSentError(
        f"{source} is not a supported proxy URL. Use [SCHEME://][USER:PASSWORD@]HOST[:PORT] with one of the schemes "
        f"{', '.join(DEFAULT_PORTS)}, or add the server to no_proxy.",
        f"{source} is not a supported proxy URL",
        is_permanent=True,
    )


def matches_no_proxy(no_proxy: str, hostname: str, port: int) -> bool:
    """Return True if an entry of `no_proxy` is "*", a domain suffix of `hostname`, or a network that contains it."""
    for entry in re.findall(r"[^,;\s]+", no_proxy.lower()):
        if match := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", entry):
            if int(match[2]) != port:
                continue
            entry = match[1]
        entry = entry.strip("[]")
        try:
            if ip_address(hostname) in ip_network(entry, strict=False):
                return True
        except ValueError:
            if entry == "*" or f".{hostname.rstrip('.')}".endswith(f".{entry.lstrip('*').strip('.')}"):
                return True
    return False
