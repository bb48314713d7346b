"""Records which credentials this user has sent to which host.

A mirror is untrusted input, so its manifest alone never selects the host that receives a secret.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from copima.config.directories import get_data_directory
from copima.config.hosts import parse_base_url
from copima.config.load import Config
from copima.config.options import Options
from copima.exceptions import UsageError
from copima.utils import filesystem


def _list_marker_files(host: str, options: Options) -> list[Path]:
    """Return an empty file's path for each credential in `options`. A stored account is already bound to its host."""
    credentials = (
        options.refresh_token or options.token,
        options.headers,
        options.client_cert and options.client_cert.resolve(),
    )
    digests = (hashlib.sha256(f"{host}\0{credential}".encode()).hexdigest() for credential in credentials if credential)
    return [get_data_directory() / "known-hosts" / digest for digest in digests]


def remember_credentials(options: Options) -> None:
    """Record that the host accepted the credentials. Without a writable data directory, --host stays required."""
    with suppress(OSError):
        for path in _list_marker_files(str(options.host), options):
            filesystem.create_directory(path.parent)
            path.touch(0o600)


def adopt_mirror_host(config: Config, mirror_host: str) -> Config:
    """Return `config` with `mirror_host` as its host, unless it already has a host."""
    if config.options.host:
        return config
    try:
        host = parse_base_url(mirror_host)
    except ValueError as error:
        raise UsageError(f"The host in the manifest of {config.options.output} {error}. Pass --host.") from None
    if not all(path.exists() for path in _list_marker_files(host, config.options)):
        raise UsageError(
            f"{config.options.output} is a mirror of {host}, to which you have not sent these credentials before. "
            f"If you trust that host with them, pass --host {host}."
        )
    return replace(config, options=replace(config.options, host=host))
