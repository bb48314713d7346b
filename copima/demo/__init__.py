"""A fake GitLab on the loopback interface, for `copima demo`, the tests and the benchmarks.

    with FakeGitLab(create_seeded_world("tiny"), edition="ce", timeout_rows=300) as gitlab:
        crawl(gitlab.url, USER_TOKEN)

`FakeGitLab` is the HTTP server, and its keyword arguments are the fields of `ServerSettings`. `World` holds the data,
and has a method for each edit that users make. `permissions.py` defines what each of the three tokens may read.

To extend the fake, write a module and import it below. The module can declare record types, register REST routes,
GraphQL resolvers and seed steps, and append its own .graphql file to `schema.SCHEMA_FILES`.
"""

from copima.demo import (  # noqa: F401 (importing them registers their types, routes and resolvers)
    access,
    git_http,
    optional_resolvers,
    plugin_support,
    portal_support,
    rest_downloads,
    rest_listed_files,
    rest_optional,
    rest_records,
    rest_repository,
    seed_access,
    seed_activity,
    seed_optional,
)
from copima.demo.disk_repository import adopt_repository
from copima.demo.git import Executable, Submodule, Symlink
from copima.demo.http import DROPPED_CONNECTION, FAULT_RESPONSES, FakeRequest, FakeResponse, ServerSettings
from copima.demo.rows import Row
from copima.demo.seed import SIZES, create_seeded_world
from copima.demo.server import FakeGitLab
from copima.demo.world import ADMIN_TOKEN, GUEST_TOKEN, USER_TOKEN, World

__all__ = [
    "ADMIN_TOKEN",
    "DROPPED_CONNECTION",
    "FAULT_RESPONSES",
    "GUEST_TOKEN",
    "SIZES",
    "USER_TOKEN",
    "Executable",
    "FakeGitLab",
    "FakeRequest",
    "FakeResponse",
    "Row",
    "ServerSettings",
    "Submodule",
    "Symlink",
    "World",
    "adopt_repository",
    "create_seeded_world",
]
