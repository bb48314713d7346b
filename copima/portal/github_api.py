"""The base URLs of a GitHub server's APIs."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from copima.gitlab.http import ApiRequest


@dataclass(frozen=True)
class GitHubApi:
    """REST, search and GraphQL have separate rate limits, so each has its own base URL and rate limiter."""

    root_url: str
    rest_url: str

    @classmethod
    def from_url(cls, url: str) -> Self:
        netloc = urlsplit(url).netloc
        if netloc == "github.com" or netloc.endswith(".ghe.com"):
            root_url = f"https://api.{netloc.removeprefix('api.')}"
            return cls(root_url, root_url)
        return cls(f"{url}/api", f"{url}/api/v3")  # Enterprise Server

    @property
    def search_url(self) -> str:
        return f"{self.rest_url}/search"

    @property
    def graphql_url(self) -> str:
        return f"{self.root_url}/graphql"

    @property
    def health_checks(self) -> dict[str, ApiRequest]:
        """The health check of each API, by base URL."""
        return {
            self.rest_url: ApiRequest("/meta", timeout=20, is_health_check=True),
            self.search_url: ApiRequest(
                "/repositories?q=topic%3Ainner-source&per_page=1", timeout=20, is_health_check=True
            ),
            self.graphql_url: ApiRequest("", {"query": "{__typename}"}, timeout=20, is_health_check=True),
        }
