import pytest
from harness import read_gaps, read_keys, read_records

from copima.config.options import Options
from copima.exceptions import UsageError
from copima.planning.scope import Scope
from copima.steps.setup import prepare_crawl

HOST = "https://git.example.org/root"


@pytest.fixture
def world(gitlab):
    world = gitlab.world
    for path in ("acme/app", "acme/sub/lib", "acme/old-site", "acmeco/app", "other/tool"):
        project = world.ensure_project(path)
        world.add_row("notes", world.add_row("issues", project, author=world.add_row("users")))
        world.add_row("labels", project)
        world.push_commit(project)
    return world


def get_area_paths(shell):
    return set(read_keys(shell.output_directory)) - {""}


def test_group_scope_includes_subgroups_and_only_referenced_users(shell, world):
    shell.run_command("crawl", "--group", "ACME", "--exclude", "acme/old-*")
    assert get_area_paths(shell) == {"acme", "acme/app", "acme/sub", "acme/sub/lib"}
    authors = {issue["author"].id for issue in world.get_rows("issues")[:2]}
    assert read_keys(shell.output_directory)[""]["users"] == authors | {world.user.id}


def test_projects_from_accepts_path_variants_and_reports_missing_project(shell, gitlab, world):
    sample = f"\ufeff# my sample\r\nAcme/App \r\n\r\n{gitlab.url}/other/tool/-/issues/1\r\ngone/project\r\nacme/app.git"
    (shell.working_directory / "sample.txt").write_text(sample)
    shell.run_command("crawl", "--projects-from", "sample.txt")
    assert get_area_paths(shell) == {"acme/app", "other/tool"}
    assert [gap["key"] for gap in read_gaps(shell.output_directory, "denied")] == ["gone/project"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--group", "acme", "--project", "acme/typo"), "no project acme/typo"),
        (("--group", "acme/app"), "no group acme/app"),
        (("--project", "https://elsewhere.example.org/a/b"), "elsewhere.example.org"),
        (("--only", "isues"), "Did you mean issues?"),
        (("--with", "job_logs", "--without", "jobs"), "without jobs"),
        (("--projects-from", "absent.txt"), "absent.txt"),
    ],
)
def test_invalid_scope_or_resource_exits_2_before_resources_are_fetched(shell, world, arguments, expected_message):
    assert expected_message in shell.run_command("crawl", *arguments, expected_exit_code=2).stderr
    assert not list(shell.output_directory.rglob("issues.jsonl"))


def test_only_and_without_select_resources(shell, world):
    shell.run_command("crawl", "--only", "Notes,commits")
    assert set(read_keys(shell.output_directory)["acme/app"]) == {"projects", "issues", "notes", "commits"}
    shell.run_command("crawl", "--without", "notes,labels", "--no-tree", "--output", "less")
    assert set(read_keys(shell.working_directory / "less")["acme/app"]) == {"projects", "issues", "branches", "commits"}


def test_since_filters_threads_and_deletes_no_older_records(shell, world):
    world.add_row("issues", world.ensure_project("acme/app"), createdAt="2020-01-01T00:00:00Z")
    issues_path = shell.output_directory / "acme/app/issues.jsonl"
    for arguments, expected_count in ((["--since", "2021-01-01"], 1), ([], 2), (["--since", "2021-01-01"], 2)):
        shell.run_command("crawl", *arguments)
        assert len(read_records(issues_path)) == expected_count


def test_commits_depth_stores_newest_commits_and_keeps_deeper_history(shell, world):
    project = world.ensure_project("acme/app")
    shas = [world.push_commit(project, commit_time=world.clock.get_time() + index) for index in range(1, 150)]
    commits_path = shell.output_directory / "acme/app/commits.jsonl"
    for _ in range(2):
        shell.run_command("repository", "--commits-depth", "120")
        assert {commit["id"] for commit in read_records(commits_path)} == set(shas[-120:])
        shas.append(world.push_commit(project, commit_time=world.clock.get_time() + 1000))
    for arguments in ([], ["--commits-depth", "5"]):
        shell.run_command("repository", *arguments)
        assert {commit["id"] for commit in read_records(commits_path)} == set(project["git"].commits)
        world.push_commit(project, commit_time=world.clock.get_time() + 2000)


def test_sync_reuses_saved_scope(shell, world):
    shell.run_command("crawl", "--group", "other", "--without", "labels")
    shell.run_command("sync")
    assert get_area_paths(shell) == {"other", "other/tool"}
    assert "labels" not in read_keys(shell.output_directory)["other/tool"]


@pytest.mark.parametrize(
    "raw_value",
    [
        "/A/b/",
        f"{HOST}/a/b/-/merge_requests/3?x=1#note",
        "git.example.org/root/a/b",
        "git@git.example.org:a/b.git",
        "ssh://git@git.example.org:2222/a/b.git",
        '"a%2Fb"',
    ],
)
def test_scope_parses_project_from_path_url_or_clone_address(raw_value):
    assert Scope.from_options(Options(host=HOST, project=(raw_value,))).projects == {"a/b"}


def test_gitlab_com_defaults_to_memberships_and_requires_scope_without_token(tmp_path):
    options = Options(host="https://gitlab.com", output=tmp_path)
    assert prepare_crawl("crawl", options, (), True, None).plan.parts[0].scope.is_memberships
    with pytest.raises(UsageError, match="name a scope"):
        prepare_crawl("crawl", options, (), False, None)
