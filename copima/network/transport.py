"""The configuration of httpx transports from a ConnectionConfig, and the translation of their exceptions."""

import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from copima.network.connection import ConnectionConfig, get_origin
from copima.network.errors import NetworkError, NoResponseError, RequestNotSentError, TlsError
from copima.network.proxies import Proxy

# At the debug level, httpcore logs response headers and SOCKS passwords.
logging.getLogger("httpcore").setLevel(logging.WARNING)
KEEPALIVE_SECONDS = 30
# The TLS alerts that a server sends for a missing or unacceptable client certificate (RFC 8446, section 6.2).
CLIENT_CERT_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "ACCESS_DENIED", "DECRYPT_ERROR", "HANDSHAKE_FAILURE")


def get_transport_arguments(connection: ConnectionConfig, url: str, proxy: Proxy | None) -> dict[str, Any]:
    """Return the arguments of an httpx transport to the origin of `url`.

    Unlike an httpx client, a transport does not follow redirects, keep cookies or log URLs.
    """
    arguments: dict[str, Any] = {"verify": False}  # a plain HTTP origin needs no CA certificates
    if url.startswith("https:"):
        arguments["verify"] = connection.create_ssl_context(with_client_cert=connection.is_gitlab_origin(url))
    if proxy:
        proxy_context = connection.create_ssl_context(with_client_cert=False) if proxy.url[:6] == "https:" else None
        arguments["proxy"] = httpx.Proxy(proxy.url, auth=proxy.credentials, ssl_context=proxy_context)
    return arguments | {"trust_env": False, "limits": httpx.Limits(keepalive_expiry=KEEPALIVE_SECONDS)}


@contextmanager
def translate_exceptions(connection: ConnectionConfig, url: str, proxy: Proxy | None) -> Iterator[None]:
    """Raise a NetworkError that names the cause and the remedy in place of an exception of a transport."""
    try:
        yield
    except Exception as error:
        # httpcore does not wrap every exception of the ssl module, and none of its SOCKS library.
        is_socks_error = type(error).__module__.startswith("socksio")
        if not is_socks_error and not isinstance(error, httpx.RequestError | httpx.InvalidURL | OSError):
            raise
        # The rest of a URL may contain a signature.
        server = connection.host if connection.host and connection.is_gitlab_url(url) else get_origin(url)
        if proxy and (is_socks_error or isinstance(error, httpx.ProxyError)):
            raise create_proxy_error(proxy, server, str(error)) from None
        raise _create_tls_error(error, connection, server) or _create_socket_error(error, server, proxy) from None


def create_proxy_error(proxy: Proxy, server: str, detail: str) -> RequestNotSentError:
    """Return the error for a proxy that did not connect to `server`. `detail` starts with its HTTP status, if any."""
    is_permanent = detail.startswith("4")
    remedy = "Check that the proxy can reach the server, or add the server to no_proxy."
    if detail.startswith("407"):
        remedy = f"Check the proxy's user name and password: set {proxy.source} to http://USER:PASSWORD@HOST:PORT."
    elif is_permanent:
        remedy = "Ask the proxy's administrator to allow the server, or add the server to no_proxy."
    detail = detail.strip()[:200]
    return RequestNotSentError(
        f"The proxy {proxy} rejected the connection to {server} ({detail}). {remedy}",
        f"the proxy {proxy.url} rejected the connection: {detail}",
        is_permanent=is_permanent,
    )


def _create_tls_error(error: Exception, connection: ConnectionConfig, server: str) -> TlsError | None:
    if not (ssl_error := _find_cause(error, ssl.SSLError)):
        return None
    if isinstance(ssl_error, ssl.SSLCertVerificationError):
        return TlsError(
            f"The TLS certificate of {server} cannot be verified ({ssl_error.verify_message.rstrip('.')}). If a "
            "private certificate authority or a proxy signed it, pass that authority's PEM file with --ca-file; "
            "also check that the certificate is for this host name and has not expired.",
            "the TLS certificate cannot be verified",
        )
    reason = getattr(ssl_error, "reason", None) or ""
    if "ALERT" not in reason or not any(alert in reason for alert in CLIENT_CERT_ALERTS):
        return None
    if connection.client_cert and connection.is_gitlab_origin(server):
        return TlsError(
            f"{server} rejected the client certificate {connection.client_cert} ({reason}). Check that --client-cert "
            "has not expired, and that it was issued by an authority that the server trusts.",
            "the client certificate was rejected",
        )
    # TLS 1.2 has no specific alert for a missing certificate.
    verb = "probably requires" if "HANDSHAKE_FAILURE" in reason else "requires"
    return TlsError(
        f"{server} {verb} a client certificate ({reason}). Pass it with --client-cert, and its key with --client-key.",
        "a client certificate is required",
    )


def _create_socket_error(error: Exception, server: str, proxy: Proxy | None) -> NetworkError:
    peer = f"The proxy {proxy}" if proxy else server
    remedy = "Check its address." if proxy else "Check the host, the port, the scheme, and any required proxy or VPN."
    if _find_cause(error, socket.gaierror):
        message = f"{peer} has a host name that cannot be resolved. {remedy}"
        return RequestNotSentError(message, "no response (DNS lookup failed)", is_permanent=True)
    if _find_cause(error, ConnectionRefusedError):
        message = f"{peer} refuses the connection. {remedy}"
        return RequestNotSentError(message, "no response (connection refused)", is_permanent=True)
    is_timeout = isinstance(error, httpx.TimeoutException | TimeoutError)
    cause = "timeout" if is_timeout else str(error)[:200].rstrip(".") or type(error).__name__
    route = f" through the proxy {proxy}" if proxy else ""
    remedy = "Check the host, the port, the scheme, and any required proxy or VPN."
    if server.startswith("https:") and not is_timeout:  # some servers close the connection without a TLS alert
        remedy += " If the server requires a client certificate, check --client-cert."
    is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.InvalidURL)
    return (RequestNotSentError if is_unsent else NoResponseError)(
        f"{server} does not respond{route} ({cause}). {remedy}", f"no response ({cause})", is_timeout=is_timeout
    )


def _find_cause[T: BaseException](error: BaseException | None, error_type: type[T]) -> T | None:
    """Return the first exception of `error_type` in the chain of causes of `error`."""
    if error is None or isinstance(error, error_type):
        return error
    if isinstance(error, BaseExceptionGroup):  # one exception per IP address
        return _find_cause(error.exceptions[0], error_type)
    return _find_cause(error.__cause__ or error.__context__, error_type)
