import json
import shutil

import pytest
from fakes.oracle import get_expected_keys
from harness import Shell

from copima.analysis.columns import list_stored_resources
from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world
from copima.gitlab.resources import RESOURCES


@pytest.fixture(scope="session")
def crawled_mirror(tmp_path_factory):
    """The output directory of a crawl with rollups, and the expected keys by area and resource."""
    shell, world = Shell(tmp_path_factory.mktemp("crawled")), create_seeded_world("tiny")
    for path in ("files/files/files", "user1/files", "users.jsonl/issues.jsonl"):
        world.add_row("issues", world.ensure_project(path), title="In an oddly named project")
    with FakeGitLab(world) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.run_command("crawl", "--group-rollups")
        return shell.output_directory, get_expected_keys(gitlab, USER_TOKEN)


@pytest.fixture
def mirror(crawled_mirror, shell):
    """A copy of the mirror without .copima, at a path with SQL and glob metacharacters."""
    shell.output_directory = shell.working_directory / "it's [a] *mirror?" / "id=1"
    shell.environment["COPIMA_OUTPUT"] = shell.output_directory
    return shutil.copytree(crawled_mirror[0], shell.output_directory, ignore=shutil.ignore_patterns(".copima"))


@pytest.fixture
def expected_counts(crawled_mirror):
    """The record count of each resource. Groups and projects are counted only in the top-level files."""
    areas = crawled_mirror[1]
    return {
        name: sum(
            len(keys.get(name, ())) for path, keys in areas.items() if not path or RESOURCES[name].step != "areas"
        )
        for name in list_stored_resources()
    }


@pytest.fixture
def run_query(shell):
    return lambda sql: json.loads(shell.run_command("query", sql, "--format", "json").stdout)


@pytest.fixture
def append_records():
    def append_lines(path, *lines):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    return append_lines
