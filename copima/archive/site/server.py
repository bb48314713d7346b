"""Serves a site on loopback, with a search of the whole mirror."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import parse_qs, unquote, urlsplit

import orjson

from copima.archive.search import MAX_RANKED_MATCHES, SearchQuery, open_index
from copima.archive.site import paths
from copima.archive.site.catalog import SECTION_TITLES
from copima.archive.site.search_files import SERVER_PATH
from copima.exceptions import CopimaError, UsageError
from copima.gitlab.references import Reference, parse_web_path

SEARCH_API_PATH = f"{paths.ASSET_DIRECTORY}/api/search"
MAX_RESULT_COUNT = 100
LOOPBACK_NAMES = ("127.0.0.1", "localhost")
HEADERS = {
    "Cache-Control": "no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class SiteServer(ThreadingHTTPServer):
    def __init__(self, root: Path, directory: Path, is_public: bool, port: int) -> None:
        super().__init__((LOOPBACK_NAMES[0], port), SiteRequestHandler)
        self.root, self.directory, self.is_public = root, directory.resolve(), is_public
        # Other users of this machine can connect to loopback too, so a private site is under a secret path.
        self.prefix = "/" if is_public else f"/{secrets.token_urlsafe(16)}/"

    def find_page(self, reference: Reference | None) -> str | None:
        """Return the URL of the page, relative to the site's root."""
        if not reference or reference.resource not in SECTION_TITLES:
            return None
        for is_group in (False, True):
            for is_duplicate in (True, False):
                list_page = paths.get_list_page(reference.path, is_group, reference.resource)
                page = f"{list_page}/{paths.escape_key(reference.key, is_duplicate)}"
                if (self.directory / page / paths.PAGE_FILE).is_file():
                    return paths.get_page_url(page)
        return None

    def search_mirror(self, query_string: str) -> dict[str, Any]:
        values = parse_qs(query_string)
        areas, types, states, authors = (values.get(name, []) for name in ("area", "type", "state", "author"))
        query = SearchQuery(" ".join(values.get("q", [])), areas, types, states, authors, MAX_RESULT_COUNT)
        try:
            with open_index(self.root, self.is_public) as index:
                hits, match_count, _ = index.find_documents(query)
        except (CopimaError, OSError) as error:
            return {"error": str(error)}
        results = [hit.to_json() | {"snippet": hit.snippet, "url": self.find_page(hit.reference)} for hit in hits]
        return {"results": results, "matchCount": match_count, "isCapped": match_count == MAX_RANKED_MATCHES}


class SiteRequestHandler(SimpleHTTPRequestHandler):
    server: SiteServer

    def send_head(self) -> BinaryIO | None:
        url, prefix = urlsplit(self.path), self.server.prefix
        # A check of the Host header stops DNS rebinding.
        is_local = self.headers.get("Host", "").rsplit(":", 1)[0].lower() in LOOPBACK_NAMES
        if not is_local or not secrets.compare_digest(url.path[: len(prefix)].encode(), prefix.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the URL that copima site --serve has printed")
            return None
        path = unquote(url.path.removeprefix(prefix))
        if path == SEARCH_API_PATH:
            return self._send_content(orjson.dumps(self.server.search_mirror(url.query)), "application/json")
        if path == SERVER_PATH:
            return self._send_content(b"useSearchApi();\n", "text/javascript")
        with suppress(ValueError, OSError):  # a NUL character, or a name that is too long
            self._file_path = file_path = (self.server.directory / path).resolve()
            is_hidden = any(name.startswith(".") for name in file_path.relative_to(self.server.directory).parts)
            if not is_hidden and (file_path.is_file() or (file_path / paths.PAGE_FILE).is_file()):
                return super().send_head()
        if page_url := self.server.find_page(parse_web_path(url.path.removeprefix(prefix))):  # such as …/34/diffs
            self.send_response(HTTPStatus.FOUND)
            self.send_header("Location", prefix + page_url)
            self.end_headers()
        else:
            self.send_error(HTTPStatus.NOT_FOUND, "The archive has no such page")
        return None

    def translate_path(self, path: str) -> str:
        return str(self._file_path)

    def end_headers(self) -> None:
        for name, value in HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a URL has the secret path and the user's queries."""

    def _send_content(self, content: bytes, content_type: str) -> BinaryIO:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return BytesIO(content)


def serve_site(root: Path, directory: Path, is_public: bool, port: int, print_message: Callable[[str], object]) -> None:
    """Serve until the process is interrupted."""
    try:
        server = SiteServer(root, directory, is_public, port)
    except OSError as error:
        raise UsageError(f"--port: cannot listen on port {port}: {error.strerror}. Pass another port.") from None
    with server:
        with open_index(root, is_public, print_message) as index:
            index.update_index()
        print_message(
            f"Serving the site at http://{LOOPBACK_NAMES[0]}:{server.server_port}{server.prefix} (Ctrl+C stops it)"
        )
        server.serve_forever()
