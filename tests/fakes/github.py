"""A small fake GitHub Enterprise Server: repository search, participation and the portal's GraphQL queries.

with FakeGitHub() as github:
    github.add_repository("org1/app", files={"innersource.json": b"{}"}, commits=[seconds, ...], stargazers_count=3)

It extends the fake GitLab's server, and so has .url, .log, .intercept and `faults`.
"""

import gzip
from collections import Counter
from dataclasses import dataclass, field

import graphql as gql
import orjson

from copima.demo.clock import DAY, format_timestamp, parse_timestamp
from copima.demo.http import FakeResponse
from copima.demo.portal_support import decode_text_blob
from copima.demo.rows import Fields
from copima.demo.server import FakeGitLab

GITHUB_TOKEN = "demo-github-token-0123456789"
WEB_URL = "https://github.example.com"
MAX_SEARCH_RESULTS, WEEK = 1000, 7 * DAY
SCHEMA = gql.build_schema("""
    scalar DateTime
    scalar GitTimestamp
    type Query { nodes(ids: [ID!]!): [Node]! }
    interface Node { id: ID! }
    interface GitObject { id: ID! }
    type Repository implements Node {
      id: ID!, isEmpty: Boolean!, watchers: UserConnection!, defaultBranchRef: Ref
      repositoryTopics(first: Int): RepositoryTopicConnection!, object(expression: String): GitObject
    }
    type UserConnection { totalCount: Int! }
    type RepositoryTopicConnection { nodes: [RepositoryTopic] }
    type RepositoryTopic { topic: Topic! }
    type Topic { name: String! }
    type Blob implements GitObject { id: ID!, text: String, byteSize: Int! }
    type Tree implements GitObject { id: ID!, entries: [TreeEntry!] }
    type TreeEntry { name: String!, type: String! }
    type Ref { target: GitObject }
    type Commit implements GitObject {
      id: ID!, committedDate: DateTime!, parents: CommitConnection!
      history(first: Int, since: GitTimestamp, until: GitTimestamp): CommitHistoryConnection!
    }
    type CommitConnection { totalCount: Int! }
    type CommitHistoryConnection { nodes: [Commit], pageInfo: PageInfo! }
    type PageInfo { hasNextPage: Boolean! }
""")


@dataclass
class FakeRepository:
    item: Fields  # the search result
    files: dict[str, bytes] = field(default_factory=dict)
    commits: list[float] = field(default_factory=list)
    merges: list[float] = field(default_factory=list)
    subscribers: int = 0
    # The number of further statistics requests that get a 202.
    pending_response_count: float = 0

    def build_node(self):
        target = {"__typename": "Commit", "history": self._resolve_history}
        return {
            "__typename": "Repository",
            "isEmpty": not self.files,
            "watchers": {"totalCount": self.subscribers},
            "repositoryTopics": {"nodes": [{"topic": {"name": name}} for name in self.item["topics"]]},
            "object": self._resolve_object,
            "defaultBranchRef": {"target": target} if self.files else None,
        }

    def _resolve_object(self, _, expression):
        path = expression.removeprefix("HEAD:")
        if path in self.files:
            return {"__typename": "Blob", "text": decode_text_blob(self.files[path]), "byteSize": len(self.files[path])}
        prefix = f"{path}/".lstrip("/")
        descendants = [name.removeprefix(prefix).partition("/") for name in self.files if name.startswith(prefix)]
        entries = [{"name": name, "type": "tree" if slash else "blob"} for name, slash, _ in descendants]
        return {"__typename": "Tree", "entries": entries} if entries else None

    def _resolve_history(self, _, first, since, until):
        nodes = [
            {"committedDate": format_timestamp(timestamp), "parents": {"totalCount": parents}}
            for parents, timestamps in ((1, self.commits), (2, self.merges))
            for timestamp in timestamps
            if parse_timestamp(since) <= timestamp <= parse_timestamp(until)
        ]
        return {"nodes": nodes[:first], "pageInfo": {"hasNextPage": len(nodes) > first}}


class FakeGitHub(FakeGitLab):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.repositories: dict[str, FakeRepository] = {}
        self.unindexed_names = set()  # the repositories that the search omits

    def add_repository(self, full_name, files=None, **fields):
        """Add a repository. `fields` are FakeRepository attributes or search result keys. files={} means no commits."""
        attributes = {
            name: fields.pop(name)
            for name in ("commits", "merges", "subscribers", "pending_response_count")
            if name in fields
        }
        owner, _, name = full_name.partition("/")
        repository_id = len(self.repositories) + 1
        item = {
            "id": repository_id,
            "node_id": f"R_{repository_id}",
            "name": name,
            "full_name": full_name,
            "owner": {"login": owner, "avatar_url": f"{WEB_URL}/avatars/{owner}"},
            "html_url": f"{WEB_URL}/{full_name}",
            "visibility": "public",
            "private": fields.get("visibility", "public") != "public",
            "default_branch": "main",
            "topics": ["inner-source"],
            "score": 1.0,
            "temp_clone_token": "not-for-viewers",
            **dict.fromkeys(("description", "language", "license")),
            **dict.fromkeys(("archived", "fork"), False),
            **dict.fromkeys(("stargazers_count", "watchers_count", "forks_count", "open_issues_count"), 0),
            **dict.fromkeys(
                ("created_at", "updated_at", "pushed_at"), format_timestamp(1_500_000_000 + repository_id * DAY // 2)
            ),
        }
        self.repositories[full_name] = FakeRepository(
            item | fields, {"README.md": b"# Read me\n"} if files is None else files, **attributes
        )
        return self.repositories[full_name]

    def build_response(self, call):
        if call.token != GITHUB_TOKEN:
            return FakeResponse(401, {"message": "Bad credentials"})
        if call.is_graphql:
            result = gql.graphql_sync(
                SCHEMA, call.query, {"nodes": self._resolve_nodes}, variable_values=call.variables
            )
            return FakeResponse(body=result.formatted)
        if call.path == "/api/v3/search/repositories":
            return self._search_repositories(call)
        if repository := self.repositories.get(
            call.path.removeprefix("/api/v3/repos/").removesuffix("/stats/participation")
        ):
            return self._get_participation(repository) if "/stats/" in call.path else FakeResponse(body=repository.item)
        return FakeResponse(body={}) if call.path == "/api/v3/meta" else FakeResponse(404, {"message": "Not Found"})

    def _resolve_nodes(self, _, ids):
        by_id = {repository.item["node_id"]: repository for repository in self.repositories.values()}
        return [by_id[key].build_node() if key in by_id else None for key in ids]

    def _search_repositories(self, call):
        qualifiers = dict(term.split(":", 1) for term in call.params["q"].split())
        page_size, page = min(100, int(call.params.get("per_page", 30))), int(call.params.get("page", 1))
        items = [repository.item for repository in self.repositories.values()]
        if "org" in qualifiers and not (
            items := [item for item in items if item["full_name"].startswith(qualifiers["org"] + "/")]
        ):
            error = {"message": "The organisation cannot be searched", "field": "q", "code": "invalid"}
            return FakeResponse(422, {"message": "Validation Failed", "errors": [error]})
        if (page - 1) * page_size >= MAX_SEARCH_RESULTS:
            return FakeResponse(422, {"message": "Only the first 1000 search results are available"})
        first, last = qualifiers.get("created", "0..9").split("..")
        items = [
            item
            for item in items
            if item["full_name"] not in self.unindexed_names
            and qualifiers["topic"] in item["topics"]
            and first <= item["created_at"] <= last
            and qualifiers.get("is") in (None, item["visibility"])
            and (not item["fork"] or qualifiers.get("fork") == "true")
            and not (item["archived"] and qualifiers.get("archived") == "false")
        ]
        page_items = items[(page - 1) * page_size : page * page_size]
        return FakeResponse(body={"total_count": len(items), "incomplete_results": False, "items": page_items})

    def _get_participation(self, repository):
        if not repository.files:
            return FakeResponse(204, b"")
        if repository.pending_response_count:
            repository.pending_response_count -= 1
            return FakeResponse(202, b"")
        start = self.world.clock.get_time() // DAY * DAY - 52 * WEEK
        weekly_counts = Counter((timestamp - start) // WEEK for timestamp in repository.commits)
        return FakeResponse(body={"all": [weekly_counts[index] for index in range(52)], "owner": [0] * 52})


def compress_reply(reply):
    """Return `reply` with gzip encoding, as GitHub sends it."""
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    return FakeResponse(reply.status, gzip.compress(orjson.dumps(reply.body)), reply.headers | headers)
