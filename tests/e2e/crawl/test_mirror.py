import json
import stat

import pytest
import yaml
from fakes.oracle import assert_mirror_matches_server
from harness import read_gaps, read_record_lines, read_records

from copima.demo import ADMIN_TOKEN, USER_TOKEN, FakeGitLab, FakeResponse, create_seeded_world


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"edition": "ce"},
        {"edition": "old"},
        {"max_complexity": 110},
        {"timeout_rows": 40},
        {"max_page_size": 7},
        {"faults": 0.15, "fault_kinds": ("502", "503", "drop", "cut")},
        {"prefix": "/gitlab", "link_origin": "http://127.0.0.1:9", "max_page_size": 7},
    ],
    ids=str,
)
def test_crawl_stores_each_record_once_for_each_server_configuration(shell, settings):
    with FakeGitLab(create_seeded_world("tiny"), **settings) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_crawl_reports_unsupported_features_once_on_old_server(shell, tiny_gitlab):
    tiny_gitlab.settings.edition = "old"
    shell.run_command("crawl")
    unsupported_gaps = [
        (gap["resource"], gap["key"], gap["_area"]) for gap in read_gaps(shell.output_directory, "unsupported")
    ]
    assert (
        unsupported_gaps.count(("epics", None, None)) == unsupported_gaps.count(("issues", "Issue.weight", None)) == 1
    )
    assert {
        "weight" in issue for path in shell.output_directory.rglob("issues.jsonl") for issue in read_records(path)
    } == {False}


def test_crawl_stores_public_records_and_warns_without_token(shell, tiny_gitlab):
    assert "only what is public" in shell.run_command("crawl", GITLAB_TOKEN=None).stderr
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab, None)


@pytest.mark.slow
def test_spiders_sharing_jobdir_produce_same_mirror_as_one_crawl(shell, tiny_gitlab):
    for step in ("repository", "users", "resources", "areas"):
        shell.run_command("crawl", step, "-s", "JOBDIR=state", program="scrapy")
    shell.run_command("crawl", "--output", "whole")
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "whole")


def test_finished_job_replaces_changed_records_when_run_again(shell, tiny_gitlab):
    command = ("crawl", "resources", "-s", "JOBDIR=state", "-O", "feed.jsonl")
    shell.run_command(*command, program="scrapy")
    issue = tiny_gitlab.world.get_rows("issues")[0]
    tiny_gitlab.world.update_row(issue, title="Changed")
    shell.run_command(*command, program="scrapy")
    stored_issues = read_records(shell.output_directory / issue.area["fullPath"] / "issues.jsonl")
    assert [item["title"] for item in stored_issues if item["id"] == issue.id] == ["Changed"]
    feed_ids = [
        item["id"] for item in read_records(shell.working_directory / "feed.jsonl") if item["_resource"] == "issues"
    ]
    assert sorted(feed_ids) == sorted(item.id for item in tiny_gitlab.world.get_rows("issues"))


def test_crawl_paginates_nested_lists_to_end(shell, gitlab):
    world = gitlab.world
    project = world.ensure_project("acme/app")
    users = [world.add_row("users") for _ in range(130)]
    labels = [world.add_row("labels", project) for _ in range(130)]
    issue = world.add_row("issues", project, labels=labels, assignees=users)
    notes = [world.add_row("notes", issue) for _ in range(230)]
    board, pipeline = world.add_row("boards", project), world.add_row("pipelines", project)
    for user in users:
        for owner in (issue, notes[0], notes[-1]):
            world.add_row("reactions", owner, user=user)
        world.add_row("lists", board)
        world.add_row("jobs", pipeline)
    shell.run_command("crawl")
    directory = shell.output_directory / "acme/app"
    (stored_issue,) = read_records(directory / "issues.jsonl")
    assert [len(stored_issue[name]) for name in ("labels", "assignees", "awardEmoji")] == [130, 130, 130]
    assert sorted(len(note["awardEmoji"]) for note in read_records(directory / "notes.jsonl"))[-3:] == [0, 130, 130]
    assert len(read_records(directory / "boards.jsonl")[0]["lists"]) == 130
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_areas_with_reserved_names_get_separate_directories(shell, gitlab):
    world = gitlab.world
    for index in range(105):
        world.ensure_project(f"many/p{index}")
    for path in ("a/b/c/app", "a/app", "users.jsonl/issues.jsonl", "CON/nul.txt", ".copima/app.", "user1/own"):
        world.add_row("issues", world.ensure_project(path), author=None)
    world.add_row("issues", world.ensure_project("a/app"), author=world.ensure_ghost_user())
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert (shell.output_directory / "users.jsonl~/issues.jsonl~/issues.jsonl").is_file()
    authors = [issue["author"] for issue in read_records(shell.output_directory / "a/app/issues.jsonl")]
    assert sorted((author and author["username"]) or "" for author in authors) == ["", "ghost"]
    assert not (shell.output_directory / "user1/groups.jsonl").exists()


def test_crawl_stays_inside_output_directory_when_server_path_has_traversal(shell, gitlab):
    gitlab.world.ensure_project("acme/app").fields["fullPath"] = "../../escaped//x"
    shell.run_command("crawl")
    assert [path.name for path in shell.working_directory.iterdir()] == ["output"]
    assert not (shell.working_directory.parent / "escaped").exists()


def test_crawl_preserves_control_characters_and_replaces_lone_surrogate(shell, gitlab):
    text = 'quote " slash \\ nul \0 newline \r\n separators \u2028\x85 emoji 🚀 =cmd() \x1b[31m' + "x" * 1_000_000
    gitlab.world.add_row("issues", gitlab.world.ensure_project("acme/app"), description=text, title="BROKEN")

    def inject_lone_surrogate(request):
        response = gitlab.build_response(request)
        return FakeResponse(
            response.status, json.dumps(response.body).replace("BROKEN", "a\\ud800b").encode(), response.headers
        )

    gitlab.intercept = inject_lone_surrogate
    shell.run_command("crawl")
    (line,) = (shell.output_directory / "acme/app/issues.jsonl").read_text().splitlines()
    assert (json.loads(line)["description"], json.loads(line)["title"]) == (text, "a\ufffdb")


def test_private_user_fields_require_option_and_administrator(shell, gitlab):
    shell.run_command("users", GITLAB_TOKEN=ADMIN_TOKEN)
    assert "private.example.com" not in (shell.output_directory / "users.jsonl").read_text()
    shell.run_command("users", "--private-user-fields", GITLAB_TOKEN=ADMIN_TOKEN)
    emails = {user["email"] for user in read_records(shell.output_directory / "users.jsonl")}
    assert emails == {user["privateEmail"] for user in gitlab.world.get_rows("users")}
    shell.run_command("users", "--private-user-fields", "--output", "plain")
    assert [gap["key"] for gap in read_gaps(shell.working_directory / "plain", "denied")] == ["email"]


def test_output_is_owner_only_and_token_is_absent_from_files_and_logs(shell, tiny_gitlab):
    tiny_gitlab.world.update_row(tiny_gitlab.world.get_rows("issues")[0], description=f"my token is {USER_TOKEN}")
    result = shell.run_command("crawl", "--log-level", "debug")
    assert "/api/graphql" in result.stderr
    assert USER_TOKEN not in result.stderr + result.stdout
    for path in (shell.output_directory, *shell.output_directory.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
        assert path.is_dir() or USER_TOKEN.encode() not in path.read_bytes(), path


def test_crawl_rejects_output_directory_of_other_host_or_newer_format(shell, gitlab):
    shell.run_command("areas")
    with FakeGitLab() as other_server:
        assert "is a mirror of" in shell.run_command("crawl", "--host", other_server.url, expected_exit_code=2).stderr
        assert not other_server.request_log
    manifest = shell.output_directory / "manifest.yaml"
    manifest.write_text(yaml.safe_dump(yaml.safe_load(manifest.read_text()) | {"format": 99}))
    assert "newer copima" in shell.run_command("crawl", expected_exit_code=2).stderr


def test_dry_run_writes_nothing_and_estimates_request_count(shell, tiny_gitlab):
    stdout = shell.run_command("crawl", "--dry-run").stdout
    assert not list(shell.working_directory.iterdir())
    assert all(project["fullPath"] in stdout for project in tiny_gitlab.world.get_rows("projects"))
    estimated_request_count = int(stdout.partition("about ")[2].split()[0])
    tiny_gitlab.request_log.clear()
    shell.run_command("crawl")
    assert estimated_request_count == pytest.approx(len(tiny_gitlab.request_log), rel=0.25)


@pytest.mark.slow
def test_demo_succeeds_when_run_twice(shell):
    for _ in range(2):
        assert "demo-output" in shell.run_command("demo", GITLAB_HOST="http://127.0.0.1:9").stdout
    assert list((shell.working_directory / "demo-output").rglob("merge_requests.jsonl"))
