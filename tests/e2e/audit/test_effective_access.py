"""The view effective_access, against the examples in GitLab's manual and against the fake's own computation."""

import json
import random
import re
from contextlib import closing

import pytest
from harness import Shell

from copima.demo import ADMIN_TOKEN, FakeGitLab, FakeResponse, World
from copima.demo.authorizations import compute_access_level
from copima.demo.clock import DAY
from copima.demo.permissions import get_members

CRAWL = ("crawl", "--steps", "areas,users,resources", "--only", "users,members,shares")
LEVELS = (10, 15, 20, 30, 40, 50)
ROLES_SQL = "SELECT _area, user_id, max(access_level) AS level FROM effective_access GROUP BY ALL"


def run_query(shell, sql):
    result = shell.run_command("query", sql, "--format", "json")
    return [tuple(row.values()) for row in json.loads(result.stdout)], result.stderr


def add_member(world, path, username, level, **fields):
    user = next((user for user in world.get_rows("users") if user["username"] == username), None)
    user = user or (username and world.add_row("users", username=username))
    return world.add_row("members", world.find_area(path), user=user, level=level, **fields)


def add_share(world, path, group_path, level, **fields):
    return world.add_row("shares", world.find_area(path), group=world.find_area(group_path), level=level, **fields)


def add_documented_cases(world):
    for path in ("acme/team/app", "acme/locked/app", "user1/tools"):
        world.ensure_project(path)
    for path in ("vendor/staff/interns", "auditors", "lawyers"):
        world.ensure_group(path)
    world.ensure_group("acme/locked", shareWithGroupLock=True)
    add_member(world, "acme", "owner", 50, createdBy=world.admin)
    add_member(world, "acme/team/app", "owner", 30)
    add_member(world, "acme/team/app", None, 30)
    add_member(world, "vendor", "director", 50, expiresAt="2031-01-01T00:00:00Z")
    add_member(world, "vendor/staff", "guest", 10)
    add_member(world, "vendor/staff/interns", "intern", 30)
    add_member(world, "auditors", "auditor", 40)
    add_member(world, "lawyers", "lawyer", 40)
    add_share(world, "acme/team/app", "vendor/staff", 30, expiresAt="2031-06-01T00:00:00Z")
    add_share(world, "acme/locked/app", "vendor/staff", 30)
    add_share(world, "vendor/staff", "auditors", 20)
    add_share(world, "auditors", "lawyers", 40)
    add_share(world, "acme/locked", "vendor/staff", 40)


def add_random_cases(world, rng):
    users, groups = [world.add_row("users") for _ in range(12)], []
    for _ in range(12):
        groups.append(world.add_row("groups", rng.choice([None, *groups]), shareWithGroupLock=rng.random() < 0.15))
    projects = [world.add_row("projects", rng.choice([*groups, users[0]])) for _ in range(12)]
    for area in (*groups, *projects):
        for user in rng.sample(users, rng.randint(0, 2)):
            world.add_row("members", area, user=user, level=rng.choice(LEVELS))
        for group in rng.sample([group for group in groups if group is not area], rng.randint(0, 2)):
            world.add_row("shares", area, group=group, level=rng.choice(LEVELS))


def create_world(seed=None):
    world = World()
    world.clock.advance_time(-DAY)
    add_documented_cases(world)
    if seed is not None:
        add_random_cases(world, random.Random(seed))
    world.clock.advance_time(DAY)
    return world


def compute_roles(world, path_prefix=""):
    areas = (area for name in ("groups", "projects") for area in world.get_rows(name))
    pairs = ((a, user) for a in areas if a["fullPath"].startswith(path_prefix) for user in world.get_rows("users"))
    return {(area.id, user.id, level) for area, user in pairs if (level := compute_access_level(area, user))}


@pytest.fixture(scope="module")
def crawled(tmp_path_factory):
    with FakeGitLab(create_world(seed=1)) as gitlab, closing(Shell(tmp_path_factory.mktemp("access"))) as shell:
        shell.set_server(gitlab, ADMIN_TOKEN)
        shell.run_command(*CRAWL)
        yield shell, gitlab


@pytest.fixture
def documented_gitlab(shell):
    with FakeGitLab(create_world()) as gitlab:
        shell.set_server(gitlab, ADMIN_TOKEN)
        yield gitlab


def run_verification(shell, **options):
    """Return the output, and the counts of equal, changed, unverified, different and failed roles."""
    output = shell.run_command("verify", "--sample", 50, **options).stdout
    return output, [int(cell) for cell in re.search(r"^effective_access(.*)", output, re.MULTILINE)[1].split()]


def test_view_has_row_with_type_source_and_expiry_for_each_grant(crawled):
    rows, warnings = run_query(
        crawled[0],
        """SELECT grants._area_path, username, access_level, grant_type, source.fullPath, expires_at::DATE
        FROM effective_access AS grants JOIN users ON users.id = user_id
        LEFT JOIN (FROM groups UNION ALL BY NAME FROM projects) AS source ON source.id = source_area
        WHERE grants._area_path IN ('acme/team/app', 'acme/locked/app', 'user1/tools') ORDER BY ALL""",
    )
    assert rows == [
        # The project's own share is suspended. Its group's share admits only the invited group's direct members.
        ("acme/locked/app", "guest", 10, "shared", "vendor/staff", None),
        ("acme/locked/app", "owner", 50, "inherited", "acme", None),
        # A project's share admits the invited group's direct, inherited and shared members, but no subgroup's.
        ("acme/team/app", "auditor", 20, "shared", "auditors", "2031-06-01"),
        ("acme/team/app", "director", 30, "shared", "vendor", "2031-01-01"),
        ("acme/team/app", "guest", 10, "shared", "vendor/staff", "2031-06-01"),
        ("acme/team/app", "owner", 30, "direct", "acme/team/app", None),
        ("acme/team/app", "owner", 50, "inherited", "acme", None),
        ("user1/tools", "user1", 50, "namespace_owner", "user1/tools", None),
    ]
    assert warnings.count("Warning") == 1 and "acme/team/app: a member has no user" in warnings, warnings


def test_view_equals_server_computation_for_random_memberships_and_shares(crawled):
    shell, gitlab = crawled
    assert set(run_query(shell, ROLES_SQL)[0]) == compute_roles(gitlab.world)
    equal_count, *other_counts = run_verification(shell)[1]
    assert equal_count > 30 and other_counts == [0, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_view_equals_server_computation_on_old_server_for_other_seeds(shell, seed):
    with FakeGitLab(create_world(seed), edition="old") as gitlab:
        shell.set_server(gitlab, ADMIN_TOKEN)
        shell.run_command(*CRAWL)
    assert set(run_query(shell, ROLES_SQL)[0]) == compute_roles(gitlab.world)


def test_verify_reports_difference_when_server_computes_other_role_from_same_inputs(crawled):
    shell, gitlab = crawled
    project = gitlab.world.find_area("acme/locked/app")
    rows = [{"id": get_members(gitlab.world.find_area("acme"))[0]["user"].number, "access_level": 40}]
    path = f"/api/v4/projects/{project.number}/members/all"
    gitlab.intercept = lambda request: request.path == path and FakeResponse(200, rows)
    try:
        output, counts = run_verification(shell, expected_exit_code=1)
    finally:
        gitlab.intercept = None
    assert counts[1:] == [0, 0, 2, 0]
    assert "acme/locked/app, members/all: the access level of user 4 is 50 in the mirror and 40 on the server" in output


@pytest.mark.slow
def test_verify_excuses_later_changes_and_reports_modified_shares(shell, documented_gitlab):
    world = documented_gitlab.world
    shell.run_command(*CRAWL)
    world.clock.advance_time(60)
    add_member(world, "acme/team", "newcomer", 30)
    add_share(world, "acme/locked", "lawyers", 10)
    output, counts = run_verification(shell)
    assert counts[1:] == [1, 1, 0, 0] and "the shares of acme/locked can have changed" in output
    (shell.output_directory / "acme/team/app/shares.jsonl").unlink()
    assert run_verification(shell, expected_exit_code=1)[1][3] >= 2


@pytest.mark.slow
def test_scoped_view_warns_of_missing_groups_and_inherited_members_supply_them(shell, documented_gitlab):
    scope = ("--group", "acme/team")
    shell.run_command(*CRAWL, *scope)
    _, warnings = run_query(shell, ROLES_SQL)
    assert "an ancestor group is not in the mirror" in warnings and "an invited group is not in the mirror" in warnings
    assert run_verification(shell)[1][3] == 0

    shell.run_command(*CRAWL, *scope, "--inherited-members")
    rows, _ = run_query(shell, "SELECT _area_path, access_level, grant_type FROM effective_access ORDER BY ALL")
    assert rows == [
        ("acme/team", 50, "inherited"),
        ("acme/team/app", 10, "indirect"),
        ("acme/team/app", 30, "indirect"),
        ("acme/team/app", 50, "direct"),
    ]
