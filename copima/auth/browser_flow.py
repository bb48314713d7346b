"""The OAuth2 authorization code flow with PKCE and a loopback redirect (RFC 8252)."""

import hashlib
import os
import queue
import secrets
import socket
import threading
from base64 import urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from copima.auth import grants
from copima.auth.account import Secrets
from copima.auth.client import GitLabClient
from copima.exceptions import UsageError

# GitLab accepts any port for a loopback IP address, but only the registered port for "localhost".
DEFAULT_REDIRECT_URI = "http://127.0.0.1/callback"
PAGE_TEMPLATE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>copima</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<body style="font: 1.1rem system-ui; max-width: 32rem; margin: 20vh auto; padding: 0 1rem"><h1>{}</h1><p>{}</p>"""
GRANTED_PAGE = PAGE_TEMPLATE.format("Access granted", "Close this tab and return to the terminal.")
DENIED_PAGE = PAGE_TEMPLATE.format("Access not granted", "Nothing was stored. See the terminal for details.")
INVALID_CALLBACK_PAGE = PAGE_TEMPLATE.format("Invalid callback", "Open the URL that copima printed last.")


def obtain_tokens(
    client: GitLabClient, application: Secrets, open_url: Callable[[str], None], timeout_seconds: float
) -> Secrets:
    """Run the flow and return the new tokens. `open_url` receives the authorization URL and must not block."""
    redirect_uri = _parse_redirect_uri(application.redirect_uri or DEFAULT_REDIRECT_URI)
    verifier = secrets.token_urlsafe(64)
    with _start_listener(redirect_uri) as listener:
        host = "[::1]" if redirect_uri.hostname == "::1" else redirect_uri.hostname
        netloc = f"{host}:{listener.server_address[1]}"
        application = replace(application, redirect_uri=redirect_uri._replace(netloc=netloc).geturl())
        parameters = {
            "client_id": application.client_id,
            "redirect_uri": application.redirect_uri,
            "response_type": "code",
            "state": listener.state,
            "scope": grants.SCOPE,
            "code_challenge": urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=").decode(),
            "code_challenge_method": "S256",
        }
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            open_url(f"{client.host}/oauth/authorize?{urlencode(parameters)}")
            callback = listener.callbacks.get(timeout=timeout_seconds)
        except queue.Empty:
            raise UsageError(
                f"The browser sent no callback within {timeout_seconds:g} s. If GitLab showed an error, check the "
                f"application's id, its redirect URI ({redirect_uri.geturl()}) and its read_api scope. "
                "If this machine has no browser, use --device."
            ) from None
        finally:
            listener.shutdown()
    if "code" not in callback:
        reason = (callback.get("error_description") or callback.get("error") or "no reason given")[:300]
        raise UsageError(f"Access was not granted ({reason}). Run `copima auth` again, and select Authorize.")
    response = grants.request_tokens(
        client,
        application,
        grant_type="authorization_code",
        code=callback["code"],
        code_verifier=verifier,
        redirect_uri=application.redirect_uri,
    )
    if tokens := grants.parse_token_response(response, application):
        return tokens
    grants.raise_for_invalid_client(client.host, response)
    client.raise_unless_gitlab(response)
    raise UsageError(f"{client.host} rejected the authorization code ({response.message}). Run `copima auth` again.")


def _parse_redirect_uri(text: str) -> SplitResult:
    with suppress(ValueError):
        uri = urlsplit(text.strip())
        is_loopback = (uri.port or 0) >= 0 and uri.hostname in ("127.0.0.1", "::1")
        if uri.scheme == "http" and not uri.fragment and (is_loopback or (uri.hostname == "localhost" and uri.port)):
            return uri
    raise UsageError(
        f"--redirect-uri must be an http URL on this machine, such as {DEFAULT_REDIRECT_URI}. "
        "With localhost it needs the registered port, as in http://localhost:7171/callback."
    )


class _CallbackListener(ThreadingTCPServer):
    """The loopback server for the redirect. It is threaded, because browsers leave speculative connections idle."""

    daemon_threads = True

    def __init__(self, redirect_uri: SplitResult, port: int) -> None:
        self.state = secrets.token_urlsafe(32)
        self.callback_path = redirect_uri.path or "/"
        self.callbacks: queue.Queue[dict[str, str]] = queue.Queue()
        # A fixed port may be in TIME_WAIT. On Windows the option would let another program bind it (RFC 8252, B.3).
        self.allow_reuse_address = bool(port) and os.name == "posix"
        is_ipv6 = redirect_uri.hostname == "::1"
        self.address_family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        super().__init__(("::1" if is_ipv6 else "127.0.0.1", port), _CallbackHandler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore connections that the browser closes early."""


def _start_listener(redirect_uri: SplitResult) -> _CallbackListener:
    try:
        try:
            return _CallbackListener(redirect_uri, redirect_uri.port or 0)
        except OSError:
            if redirect_uri.hostname == "localhost":
                raise
            return _CallbackListener(redirect_uri, 0)  # RFC 8252, section 7.3
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {redirect_uri.netloc}: {error.strerror}. "
            "Free the port, change --redirect-uri, or use --device."
        ) from None


class _CallbackHandler(BaseHTTPRequestHandler):
    server: _CallbackListener

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        parameters = dict(parse_qsl(url.query))
        has_valid_state = secrets.compare_digest(parameters.get("state", "").encode(), self.server.state.encode())
        is_valid = has_valid_state and url.path == self.server.callback_path  # RFC 8252, sections 8.9 and 8.10
        page = (
            INVALID_CALLBACK_PAGE if not is_valid else GRANTED_PAGE if "code" in parameters else DENIED_PAGE
        ).encode()
        try:
            self.send_response(200 if is_valid else 400)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(page)
        finally:
            if is_valid:
                self.server.callbacks.put(parameters)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because the URL contains the authorization code."""
