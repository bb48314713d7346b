"""The settings of the fake server, and its HTTP request and response types."""

from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import orjson

from copima.demo.permissions import Viewer
from copima.demo.world import World


@dataclass
class FakeResponse:
    status: int = 200
    body: Any = None  # bytes are sent unchanged, a string as HTML, and any other value as JSON
    headers: dict[str, str] = field(default_factory=dict)
    is_truncated: bool = False  # close the connection after half of the body


DROPPED_CONNECTION = FakeResponse(0)  # close the connection without a response
FAULT_RESPONSES = {
    "502": FakeResponse(502, "<html><body><h1>502</h1>GitLab is not responding.</body></html>"),
    "503": FakeResponse(503, "<html><body><h1>503</h1>Service Unavailable</body></html>"),
    "429": FakeResponse(429, b"Retry later\n", {"Retry-After": "1", "Content-Type": "text/plain"}),
    "drop": DROPPED_CONNECTION,
}


class HttpError(Exception):
    """Aborts a request with an HTTP `status` and a JSON `body`."""

    def __init__(self, status: int, **body: Any) -> None:
        self.reply = FakeResponse(status, body)


@dataclass
class ServerSettings:
    """All fields except `port`, `workers`, `certificate` and `key` can be changed while the server runs."""

    edition: str = "ee"  # "ee", "ce" or "old" (15.3 CE)
    without: Collection[str] = ()  # "Epic", "Issue.weight", "Query.projects(archived)", "/groups/{group}/audit_events"
    max_complexity: int | None = None  # by default 200, 250 or 300, by role
    max_query_size: int = 10_000
    max_page_size: int = 100
    timeout_rows: int | None = None  # the row count after which a query times out with partial data
    rate_limit: int | None = None  # the maximum number of requests per `rate_window` seconds
    rate_window: int = 60
    rate_headers: bool = True
    request_ms: float = 0
    row_ms: float = 0
    workers: int = 8
    faults: float = 0  # the probability that a request fails
    fault_kinds: Collection[str] = (*FAULT_RESPONSES, "cut")
    fault_seed: int = 1
    prefix: str = ""
    link_origin: str = ""
    storage_origin: str = ""  # the URL of a second server with the same data, to which downloads redirect
    filters_archived_labels: bool = True  # the feature flag labels_archive
    admin_mode: bool = False  # an administrator's token then needs the admin_mode scope in REST
    token_scopes: Collection[str] = ("read_api",)  # of every token; ("granular",) for a fine-grained one
    redacted_types: Collection[str] = ()  # the GraphQL types that a fine-grained token may not read
    has_registry_key: bool = True  # without the key, ContainerRepository.location causes HTTP 500
    has_git_keyset_pagination: bool = True  # for branches it depends on a feature flag
    branch_cache_seconds: int = 0  # GitLab caches each page of branches for 30 s
    diff_max_files: int = 1000  # a commit's diff omits further files
    diff_max_bytes: int = 200_000  # a larger patch is returned as an empty string
    serves_git: bool = False  # only repositories that `adopt_repository` has added can be fetched
    download_limit: int | None = None  # the account is banned from further downloads after this many private projects
    certificate: str = ""  # the path of a PEM file, which may include the private key
    key: str = ""
    port: int = 0

    @property
    def version(self) -> dict[str, Any]:
        version = {"ee": "18.8.0-ee", "ce": "18.8.0", "old": "15.3.0"}[self.edition]
        return {"version": version, "revision": "0123456789a", "enterprise": self.edition == "ee"}


@dataclass
class FakeRequest:
    method: str
    path: str  # without the URL prefix, and percent-encoded
    params: dict[str, str]
    headers: dict[str, str] = field(repr=False)  # names in lower case
    body: bytes = field(repr=False)
    base_url: str = field(repr=False)
    world: World = field(repr=False)
    settings: ServerSettings = field(repr=False)
    viewer: Viewer = field(default_factory=lambda: Viewer(None), repr=False)
    row_count: int = 0
    status: int | None = None  # 0 for a dropped connection
    errors: list[str] = field(default_factory=list)  # the GraphQL error messages of the response

    @property
    def token(self) -> str | None:
        bearer_token = self.headers.get("authorization", "").removeprefix("Bearer ")
        if bearer_token.startswith("Basic ") and ".git/" in self.path:
            return b64decode(bearer_token.removeprefix("Basic ")).decode().partition(":")[2]
        query_token = self.params.get("private_token") or self.params.get("access_token")
        return bearer_token or self.headers.get("private-token") or query_token

    @property
    def is_graphql(self) -> bool:
        return self.path == "/api/graphql"

    @property
    def payload(self) -> dict[str, Any]:
        return dict(orjson.loads(self.body)) if self.is_graphql and self.body else dict(self.params)

    @property
    def query(self) -> str:
        return str(self.payload.get("query", ""))

    @property
    def variables(self) -> dict[str, Any]:
        return self.payload.get("variables") or {}
