"""The connection settings that every transport reads: the crawl, the portal, sign-in and `copima test`."""

import os
import re
import ssl
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self
from urllib.parse import urlsplit

from copima.config.options import Options
from copima.config.secrets import get_header_secrets, parse_headers, register_secrets
from copima.network.errors import TlsError
from copima.network.proxies import Proxy, find_proxy

CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
GIT_PATH = re.compile(r"/(?!api/)[^?]+\.git/")


@dataclass(frozen=True)
class ConnectionConfig:
    # GitLab's base URL. The client certificate, the headers and the token go to no other server.
    host: str | None = None
    # A PEM file, or a directory of hashed certificates, that is trusted in addition to the system's CAs.
    ca_path: Path | None = None
    # The option or environment variable that set `ca_path`.
    ca_source: str = "--ca-file"
    verify_certificates: bool = True
    client_cert: Path | None = None
    client_key: Path | None = None
    gateway_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    use_proxy: bool = True

    @classmethod
    def from_options(cls, options: Options, host: str | None = None) -> Self:
        """Return the settings for `host`, by default `options.host`, and register the header values as secrets."""
        host = host or options.host
        headers = parse_headers(options.headers) if options.headers else {}
        # A value that is part of the URL, as in X-Forwarded-Host, is public, and redacting it would corrupt records.
        register_secrets(*(secret for secret in get_header_secrets(headers) if secret not in (host or "")))
        ca_path, ca_source = options.ca_file, "--ca-file"
        for variable in CA_VARIABLES:
            if not ca_path and (value := os.environ.get(variable, "").strip()):
                ca_path, ca_source = Path(value), variable
        return cls(
            host=host,
            ca_path=ca_path,
            ca_source=ca_source,
            verify_certificates=not options.insecure,
            client_cert=options.client_cert,
            client_key=options.client_key,
            # A stored account can belong to another host than the configured one.
            gateway_headers=headers if options.host in (None, host) else {},
        )

    @property
    def has_gateway_authorization(self) -> bool:
        """True if the gateway uses the Authorization header, so that it cannot carry the token."""
        return "authorization" in map(str.lower, self.gateway_headers)

    def is_gitlab_url(self, url: str) -> bool:
        """Return True if `url` is under GitLab's base URL, including any URL root."""
        return self.host is not None and url.startswith(f"{self.host}/")

    def is_gitlab_origin(self, url: str) -> bool:
        return self.host is not None and get_origin(url) == get_origin(self.host)

    def get_proxy(self, url: str) -> Proxy | None:
        return find_proxy(url) if self.use_proxy else None

    def get_secret_headers(self, url: str, token: str = "") -> dict[str, str]:
        """Return the gateway headers and the header for `token`, or nothing if `url` is not GitLab's."""
        if not self.is_gitlab_url(url):
            return {}
        headers = dict(self.gateway_headers)
        if token and self.has_gateway_authorization:
            headers["PRIVATE-TOKEN"] = token
        elif token and GIT_PATH.match(url.removeprefix(str(self.host))):
            # Git accepts a token only as a password. Older releases require this name for an OAuth2 token.
            headers["Authorization"] = f"Basic {b64encode(f'oauth2:{token}'.encode()).decode()}"
        elif token:
            headers["Authorization"] = f"Bearer {token}"
        return headers

    def create_ssl_context(self, *, with_client_cert: bool) -> ssl.SSLContext:
        context = ssl.create_default_context()
        # Strict mode rejects many private CAs that curl and Git accept, such as those without a key usage extension.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not self.verify_certificates:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self.ca_path:
            self._load_ca(context, self.ca_path)
        if with_client_cert and (self.client_cert or self.client_key):
            self._load_client_cert(context)
        return context

    def _load_ca(self, context: ssl.SSLContext, path: Path) -> None:
        try:
            if path.is_dir():
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            cause = "it contains no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            _raise_file_error(self.ca_source, path, cause, "Set it to the PEM file of the certificate authority.")

    def _load_client_cert(self, context: ssl.SSLContext) -> None:
        if not self.client_cert:
            raise TlsError("--client-key is set without --client-cert. Pass both.", "no client certificate")
        key_option, key_path = ("--client-key", self.client_key) if self.client_key else ("--client-cert", None)
        for option, path in (("--client-cert", self.client_cert), (key_option, key_path or self.client_cert)):
            try:
                path.open("rb").close()
            except OSError as error:  # OpenSSL's error would not name the file
                _raise_file_error(option, path, error.strerror, "Check the path and the file's permissions.")

        def reject_encrypted_key() -> NoReturn:
            remedy = "Decrypt it into a file of mode 0600 with `openssl pkey`, and pass that with --client-key."
            _raise_file_error(key_option, key_path or self.client_cert, "the private key is encrypted", remedy)

        try:
            context.load_cert_chain(self.client_cert, key_path, password=reject_encrypted_key)
        except ssl.SSLError:
            _raise_file_error(
                "--client-cert",
                self.client_cert,
                "expected a PEM certificate with its matching private key",
                "If the key is in another file, pass that with --client-key. "
                "Convert a .p12 or .pfx file with `openssl pkcs12 -noenc`.",
            )


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _raise_file_error(option: str, path: Path | None, cause: str | None, remedy: str) -> NoReturn:
    raise TlsError(f"Cannot load {option} ({path}): {cause}. {remedy}", f"cannot load {option}") from None
