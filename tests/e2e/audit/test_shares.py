"""Share discovery: its results, its request counts, and its gaps on failure."""

import re

import pytest
from fakes.oracle import get_expected_records
from harness import read_gaps, read_records

from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, USER_TOKEN, FakeResponse

CRAWL = ("crawl", "--steps", "areas,resources", "--only", "shares")
AREA_ROUTE = re.compile(r"/api/v4/(projects|groups)(/\d+(/projects)?)?")


@pytest.fixture
def world(gitlab):
    """acme/team and acme/team/app1 have invited the group partners. Seven other projects have no share."""
    world = gitlab.world
    projects = [world.ensure_project(f"acme/team/app{number}") for number in range(1, 9)]
    partners = world.ensure_group("partners")
    world.add_row("shares", world.ensure_group("acme/team"), group=partners, level=20)
    world.add_row("shares", projects[0], group=partners, level=40, expiresAt="2031-05-01T00:00:00Z")
    return world


def read_shares(shell):
    paths = shell.output_directory.rglob("shares.jsonl")
    return {str(path.parent.relative_to(shell.output_directory)): read_records(path) for path in paths}


def assert_shares_match_server(shell, gitlab, token=USER_TOKEN):
    areas = get_expected_records(gitlab, token).items()
    expected = {path: list(resources["shares"].values()) for path, resources in areas if "shares" in resources}
    assert expected and read_shares(shell) == expected


def list_area_requests(gitlab):
    paths = [request.path for request in gitlab.request_log if AREA_ROUTE.fullmatch(request.path)]
    gitlab.request_log.clear()
    return sorted(path.removeprefix("/api/v4/") for path in paths)


def test_crawl_requests_only_shared_areas_and_sync_follows_changes(shell, gitlab, world):
    shell.run_command(*CRAWL)
    assert list_area_requests(gitlab) == ["groups/2", "projects/1"]
    assert read_shares(shell)["acme/team/app1"] == [
        {
            "group_id": 3,
            "group_name": "partners",
            "group_full_path": "partners",
            "group_access_level": 40,
            "expires_at": "2031-05-01",
            "_area": "gid://gitlab/Project/1",
        }
    ]
    assert not any(b"secret-value" in p.read_bytes() for p in shell.output_directory.rglob("*") if p.is_file())

    group_share, project_share = world.get_rows("shares")
    group_share.fields["level"] = 30
    world.delete_row(project_share)
    shell.run_command("sync")
    assert_shares_match_server(shell, gitlab)
    history = read_records(shell.output_directory / "acme/team/app1/history.jsonl")
    assert [(entry["resource"], entry["change"]) for entry in history] == [("shares", "gone")]


def test_crawl_lists_projects_when_many_are_shared(shell, gitlab, world):
    gitlab.settings.max_page_size = 5
    for project in world.get_rows("projects")[1:]:
        world.add_row("shares", project, group=world.ensure_group("partners"))
    shell.run_command(*CRAWL)
    assert list_area_requests(gitlab) == ["groups/2", "projects", "projects"]
    assert_shares_match_server(shell, gitlab)
    assert not any(b"secret-value" in p.read_bytes() for p in shell.output_directory.rglob("*") if p.is_file())


def test_scoped_crawl_finds_shares_with_groups_outside_scope(shell, gitlab, world):
    shell.run_command(*CRAWL, "--group", "acme")
    assert list_area_requests(gitlab) == ["groups/1", "groups/1/projects", "groups/2"]
    assert_shares_match_server(shell, gitlab)


def test_crawl_requests_each_area_when_probe_and_list_fail(shell, gitlab, world):
    for field in ("sharedGroups", "sharedProjects"):
        world.deny_field(world.ensure_group("partners"), field)
    gitlab.intercept = lambda request: request.path == "/api/v4/projects" and FakeResponse(403, {"message": "403"})
    shell.run_command(*CRAWL)
    assert len(list_area_requests(gitlab)) == 1 + 3 + 8
    assert_shares_match_server(shell, gitlab)
    assert read_gaps(shell.output_directory) == []


@pytest.mark.slow
def test_crawl_reports_share_that_admin_mode_hides_from_rest(shell, gitlab, world):
    world.ensure_group("partners", visibility="private")
    gitlab.settings.admin_mode = True
    shell.run_command(*CRAWL, GITLAB_TOKEN=ADMIN_TOKEN)
    gaps = read_gaps(shell.output_directory)
    assert {(gap["resource"], gap["reason"], gap["key"]) for gap in gaps} == {("shares", "denied", "3")}
    assert len(gaps) == 2 and all("admin_mode" in gap["detail"] for gap in gaps)


@pytest.mark.slow
def test_sync_keeps_shares_when_response_lacks_them_or_account_cannot_see_them(shell, gitlab, world):
    world.ensure_group("partners", visibility="private")
    shell.run_command(*CRAWL)
    stored = read_shares(shell)
    shell.run_command("sync", GITLAB_TOKEN=GUEST_TOKEN)
    assert read_shares(shell) == stored
    gitlab.intercept = lambda request: request.path == "/api/v4/projects/1" and FakeResponse(200, {"id": 1})
    shell.run_command("sync", expected_exit_code=1)
    assert read_shares(shell) == stored


def test_crawl_reports_denied_tokens_for_account_without_role(shell, gitlab):
    world = gitlab.world
    world.add_row("access_tokens", world.ensure_project("acme/app"))
    for user in (world.guest, world.user):
        world.add_row("personal_access_tokens", user=user)
    only = ("--only", "access_tokens,personal_access_tokens")
    shell.run_command("crawl", "--steps", "areas,resources", *only, GITLAB_TOKEN=GUEST_TOKEN)
    assert [token["user_id"] for token in read_records(shell.output_directory / "personal_access_tokens.jsonl")] == [2]
    gaps = [(gap["resource"], gap["reason"]) for gap in read_gaps(shell.output_directory)]
    assert sorted(gaps) == [("access_tokens", "denied")] * 2 + [("personal_access_tokens", "denied")]
