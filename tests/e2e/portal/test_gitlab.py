import json
import time
from datetime import UTC, datetime

import pytest
from e2e.portal.support import METADATA_KEY, override_constant

from copima.demo import GUEST_TOKEN, FakeResponse

DAY = 86400
WEB_URL = "https://gitlab.example.com"


@pytest.mark.parametrize("edition", ["ee", "old"])
def test_gitlab_entry_has_exactly_expected_fields_on_each_release(portal, gitlab, project, edition):
    gitlab.settings.edition = edition
    today = time.time() // DAY * DAY
    row = project("a/b/app", {}, name="The App", description="Does things", starCount=6, forksCount=2)
    row.fields |= {"createdAt": "2020-01-01T01:00:00+01:00", "avatarUrl": "/uploads/app.png"}
    files = {"app.py": b"", "Contributing.rst": b"", "innersource.json": b'{"skills": ["SQL"], "team": "one"}'}
    for days in (400, 364, 7.5, 7, 0.5):
        tip = gitlab.world.push_commit(row, files=files, commit_time=today - days * DAY)
    side_tip = gitlab.world.push_commit(row, "side", commit_time=today - 100)
    gitlab.world.push_commit(row, parents=[tip, side_tip], commit_time=today - 50)
    gitlab.world.push_commit(row, "unmerged", commit_time=today - 10)
    gitlab.world.add_row("issues", row)
    row.fields["lastActivityAt"] = "2021-01-01T00:00:00Z"
    assert portal()["a/b/app"] == {
        "id": row.number,
        "name": "app",
        "full_name": "a/b/app",
        "html_url": f"{WEB_URL}/a/b/app",
        "description": "Does things",
        "created_at": "2020-01-01T00:00:00Z",
        "updated_at": "2021-01-01T00:00:00Z",
        "pushed_at": f"{datetime.fromtimestamp(today - 50, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "stargazers_count": 6,
        "watchers_count": 6,
        "forks_count": 2,
        "open_issues_count": 1,
        "language": "Python",
        "license": None,
        "default_branch": "main",
        "owner": {"login": "a/b", "avatar_url": f"{WEB_URL}/uploads/app.png"},
        METADATA_KEY: {
            "title": "The App",
            "skills": ["SQL"],
            "team": "one",
            "guidelines": "Contributing.rst",
            "docs": f"{WEB_URL}/a/b/app/-/blob/main/Contributing.rst",
            "topics": ["inner-source"],
            "participation": [1, *[0] * 49, 1, 3],
            "score": 112,
        },
    }


def test_gitlab_excludes_private_and_archived_projects_by_default(portal, project):
    project("a/open", visibility="public")
    project("a/internal")
    project("a/secret", visibility="private")
    project("a/archived", archived=True)
    project("b/other", topics=["Inner Source"])
    project("a/plain", topics=[])
    assert set(portal()) == {"a/open", "a/internal"}
    assert "1 archived, 1 private" in portal.error_output
    assert set(portal("--visibility", "private,internal", "--include-archived")) == {
        "a/internal",
        "a/secret",
        "a/archived",
    }
    topics = ("--topic", "inner-source", "--topic", "Inner Source")
    assert set(portal(*topics, "--exclude", "a/open")) == {"a/internal", "b/other"}


def test_gitlab_lists_project_when_repository_is_empty_or_denied(portal, gitlab, project):
    project("a/empty", {})
    project("user1/personal")
    gitlab.world.deny_field(project("a/closed"), "repository")
    entries = portal(GITLAB_TOKEN=GUEST_TOKEN)
    assert entries["a/empty"][METADATA_KEY]["participation"] == [0] * 52
    assert "participation" not in entries["a/closed"][METADATA_KEY]
    assert entries["user1/personal"]["owner"]["login"] == "user1"


def test_gitlab_lists_all_projects_despite_timeouts_and_transient_errors(portal, gitlab, project):
    paths = {project(f"a/p{index}", {})["fullPath"] for index in range(130)}
    gitlab.settings.timeout_rows, gitlab.settings.faults, gitlab.settings.fault_kinds = 15, 0.1, ("502", "drop")
    assert set(portal()) == paths
    assert "warnings: 0" in portal.error_output


def test_gitlab_finds_guidelines_when_root_has_several_pages(portal, project):
    project("a/app", {f"A{index}": b"" for index in range(150)} | {"CONTRIBUTING.md": b""})
    assert portal()["a/app"][METADATA_KEY]["guidelines"] == "CONTRIBUTING.md"


def test_gitlab_limits_requests_and_keeps_score_when_history_is_long(portal, gitlab, project):
    row = project("a/busy", {}, createdAt="2020-01-01T00:00:00Z")
    for index in range(450):
        gitlab.world.push_commit(row, files={}, commit_time=time.time() - 2 * DAY + index)
    row.fields["lastActivityAt"] = "2021-01-01T00:00:00Z"
    entries = portal(setup_function=override_constant("portal.gitlab_rest.MAX_COMMIT_PAGES", 2))
    assert sum(call.path.endswith("/commits") for call in gitlab.request_log) == 2
    assert entries["a/busy"][METADATA_KEY] == {"topics": ["inner-source"], "score": 50}
    assert "only the first 200 of its commits" in portal.error_output


def test_portal_copies_logo_when_project_is_not_public(portal, gitlab, project):
    def create_logo_files(path):
        return {"art/my logo.png": b"\x89PNG\0", "innersource.json": json.dumps({"logo": path}).encode()}

    project("a/open", create_logo_files("./art/my logo.png"), visibility="public")
    internal_project = project("a/internal", create_logo_files("art\\my logo.png"))
    project("a/typo", create_logo_files("logo.png"))
    entries = portal()
    assert entries["a/open"][METADATA_KEY]["logo"] == f"{WEB_URL}/a/open/-/raw/main/art/my%20logo.png"
    assert "logo" not in entries["a/typo"][METADATA_KEY]
    logo_copy = portal.path.parent / entries["a/internal"][METADATA_KEY]["logo"]
    assert entries["a/internal"][METADATA_KEY]["logo"].startswith("./") and logo_copy.read_bytes() == b"\x89PNG\0"
    assert logo_copy.stat().st_mode == portal.path.stat().st_mode
    internal_project.fields["visibility"] = "private"
    portal()
    assert not logo_copy.exists()


def test_portal_warns_when_one_project_fails(portal, gitlab, project):
    project("a/valid", {"app.py": b""})
    gitlab.world.make_field_fail(project("a/broken"), "repository")
    entries = portal()
    assert set(entries) == {"a/valid", "a/broken"} and entries["a/valid"]["language"] == "Python"
    assert "a/broken on" in portal.error_output and "warnings: 1" in portal.error_output


@pytest.mark.slow
def test_portal_lists_project_without_git_data_when_it_causes_500(portal, gitlab, project):
    project("a/valid")
    gitlab.world.make_field_fail(project("a/broken"), "repository", causes_http_500=True)
    assert set(portal()) == {"a/valid", "a/broken"}


def test_portal_keeps_file_when_many_projects_fail(portal, gitlab, project):
    for index in range(6):
        gitlab.world.make_field_fail(project(f"a/p{index}"), "repository")
    assert "failed on 4 of 6" in portal.run_and_expect_failure()


def test_portal_keeps_file_when_pagination_fails(portal, gitlab, project):
    gitlab.settings.max_page_size = 2
    for index in range(3):
        project(f"a/p{index}")
    gitlab.intercept = lambda call: FakeResponse(403, {"message": "403 Forbidden"}) if "after:" in call.query else None
    assert "Cannot list the projects" in portal.run_and_expect_failure(expected_exit_code=2)


def test_portal_keeps_file_when_scope_does_not_exist(portal, gitlab, project):
    project("web/app")
    gitlab.world.ensure_group("Quiet")
    assert "no group platfrom" in portal.run_and_expect_failure(
        "--group", "web", "--group", "platfrom", expected_exit_code=2
    )
    assert "no project web/missing" in portal.run_and_expect_failure(
        "--group", "web", "--project", "web/missing", expected_exit_code=2
    )
    assert list(portal("--group", "web", "--group", "Quiet")) == ["web/app"]


@pytest.mark.parametrize("edition", ["ee", "old"])
def test_gitlab_treats_project_as_archived_when_scheduled_for_deletion(portal, gitlab, project, edition):
    gitlab.settings.edition = edition
    project("a/undeleted-deleted-999")
    if edition == "ee":
        project("a/app", markedForDeletionOn="2026-01-01T00:00:00Z")
    else:
        row = project("a/app")
        gitlab.world.rename_area(row, f"app-deleted-{row.number}")
    project("b-deletion_scheduled-7/app")
    assert set(portal()) == {"a/undeleted-deleted-999"} and "2 archived" in portal.error_output
    assert len(portal("--include-archived")) == 3


def test_gitlab_listing_continues_from_the_end_when_a_whole_page_is_hidden(portal, gitlab, project):
    projects = [project(f"a/app{index}", {}) for index in range(104)]
    gitlab.world.redact_rows(*projects[:100])
    assert portal().keys() == {row["fullPath"] for row in projects[100:]}
