"""A forward proxy and a reverse proxy (a gateway). Both listen on loopback and connect only to loopback."""

import json
import select
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
# The headers that GitLab adds to every response.
GITLAB_HEADERS = {"X-Gitlab-Meta": '{"correlation_id":"1","version":"1"}', "X-Runtime": "0.01"}
REMOVED_HEADERS = {"content-length", "transfer-encoding", "connection", *map(str.lower, GITLAB_HEADERS)}


@dataclass
class LoggedRequest:
    method: str
    target: str
    headers: dict  # with lowercase names
    body: bytes = b""


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler_class, ssl_context):
        super().__init__((LOOPBACK, 0), handler_class)
        self.ssl_context, self.log = ssl_context, []
        self.address = f"{LOOPBACK}:{self.server_address[1]}"
        self.url = f"{'https' if ssl_context else 'http'}://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, client_address):
        with suppress(OSError):
            if self.ssl_context:
                request = self.ssl_context.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
            with closing(request):
                try:
                    if self.ssl_context:
                        request.do_handshake()
                except ssl.SSLError:
                    # Closing with unread data would reset the connection before the client reads the TLS alert.
                    while socket.socket.recv(request, 65536):
                        pass
                else:
                    super().finish_request(request, client_address)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def read_request(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = LoggedRequest(
            self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0)))
        )
        self.server.log.append(request)
        return request

    def write_response(self, status, body, headers=None):
        """Send `body` unchanged if it is bytes, as HTML if it is a string, and otherwise as JSON."""
        headers = dict(headers or {})
        if not isinstance(body, bytes):
            headers["Content-Type"] = "text/html" if isinstance(body, str) else "application/json"
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def forward_request(self, request, port, path, extra_headers):
        with closing(HTTPConnection(LOOPBACK, port)) as connection:
            connection.request(request.method, path, request.body or None, request.headers)
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name.lower() not in REMOVED_HEADERS}
            self.write_response(response.status, response.read(), headers | extra_headers)


class _GatewayHandler(_Handler):
    def do_GET(self):
        request = self.read_request()
        if response := self.server.intercept and self.server.intercept(request):
            self.write_response(*response)
            return
        for name in self.server.consumed_headers:
            request.headers.pop(name, None)
        self.forward_request(request, self.server.upstream_port, self.path, self.server.upstream_headers)

    do_POST = do_GET


class Gateway(_Server):
    """A reverse proxy. `intercept(request)` returns `(status, body[, headers])` to respond in place of the upstream.

    Forwarded responses get `upstream_headers` as their only marker headers.
    """

    def __init__(self, upstream, ssl_context=None):
        super().__init__(_GatewayHandler, ssl_context)
        self.upstream_port = urlsplit(upstream.url).port
        self.upstream_headers = GITLAB_HEADERS
        self.consumed_headers = ()
        self.intercept = None


class _ProxyHandler(_Handler):
    rbufsize = 0

    def handle(self):
        if not self.server.ssl_context and self.connection.recv(1, socket.MSG_PEEK) == b"\x05":
            self._handle_socks()
        else:
            super().handle()

    def do_GET(self):
        request, url = self.read_request(), urlsplit(self.path)
        if not self._reject_request(request):
            request.headers.pop("proxy-authorization", None)
            self.forward_request(request, url.port, url._replace(scheme="", netloc="").geturl(), {})

    do_POST = do_GET

    def do_CONNECT(self):
        if not self._reject_request(self.read_request()):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            self._relay_bytes(int(self.path.rpartition(":")[2]))
        self.close_connection = True

    def read_request(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body, length = b"", int(headers.get("content-length", 0))
        while len(body) < length and (chunk := self.rfile.read(length - len(body))):  # the stream is unbuffered
            body += chunk
        self.server.log.append(LoggedRequest(self.command, self.path, dict(headers), body))
        return LoggedRequest(self.command, self.path, headers, body)

    def _reject_request(self, request):
        credentials, status = self.server.credentials, self.server.error_status
        if credentials and request.headers.get("proxy-authorization") != f"Basic {b64encode(credentials).decode()}":
            status = 407
        if status:
            self.write_response(status, "<html><title>Access denied</title></html>")
        return status

    def _handle_socks(self):
        """Implement SOCKS5 without authentication for an IPv4 address (RFC 1928)."""
        self.connection.recv(257)
        self.connection.sendall(b"\x05\x00")
        port = int.from_bytes(self.connection.recv(262)[-2:])
        self.server.log.append(LoggedRequest("SOCKS", str(port), {}))
        self.connection.sendall(b"\x05\x00\x00\x01" + bytes(6))
        self._relay_bytes(port)

    def _relay_bytes(self, port):
        with socket.create_connection((LOOPBACK, port)) as upstream:
            peers = {self.connection: upstream, upstream: self.connection}
            for peer in peers:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (chunk := source.recv(65536)):
                        return
                    peers[source].sendall(chunk)


class ForwardProxy(_Server):
    """An HTTP and SOCKS5 proxy. It can require `credentials` (b"user:password") or respond with `error_status`."""

    def __init__(self, ssl_context=None):
        super().__init__(_ProxyHandler, ssl_context)
        self.credentials = self.error_status = None
