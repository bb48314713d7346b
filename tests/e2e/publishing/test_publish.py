import shutil

import pytest
from e2e.privacy.canary import TEXT, add_canary_user, find_leaks
from e2e.storage.support import HOUR
from harness import read_keys, read_record_lines


@pytest.fixture
def world(gitlab):
    world = gitlab.world
    world.user, account = add_canary_user(world), world.user
    world.ensure_group("acme", visibility="public")
    for path, visibility in (("acme/app", "public"), ("zqann/tool", "public"), ("acme/hush", "private")):
        project = world.ensure_project(path, visibility=visibility)
        world.push_commit(project, message=TEXT)
        world.add_row("releases", project)
        world.add_row("notes", world.add_row("issues", project, description=TEXT), body="hush", internal=True)
        world.add_row("issues", project, title="hush", confidential=True)
    world.user = account
    return world


def test_published_data_set_can_be_verified_and_queried_without_key_or_server(shell, world):
    shell.run_command("crawl")
    assert "--with project_features" in shell.run_command("publish", "--to", "first").stdout
    shell.run_command("crawl", "--with", "project_features")
    result = shell.run_command("publish", "--to", "public", "--omissions", "omissions.jsonl")
    assert "project_features`" not in result.stdout
    assert "acme/hush" in (shell.working_directory / "omissions.jsonl").read_text()
    data_set = shell.working_directory / "public"
    assert find_leaks(data_set, "hush") == []
    assert read_keys(data_set)["acme/app"].keys() >= {"issues", "commits", "releases"}

    shutil.rmtree(shell.home_directory)
    shell.environment |= {"GITLAB_HOST": None, "GITLAB_TOKEN": None, "COPIMA_OUTPUT": "public"}
    shell.run_command("verify", "--offline")
    query = "SELECT count(*) AS n FROM issues JOIN users ON author.id = users.id"
    assert shell.run_command("query", query, "--format", "csv").stdout.split() == ["n", "2"]
    shell.run_command("report")
    (data_set / "provenance.json").write_text("{}")
    assert "provenance.json differs" in shell.run_command("verify", "--offline", expected_exit_code=1).stdout


@pytest.mark.slow
def test_publish_gives_same_records_from_plain_and_pseudonymized_mirror(shell, world):
    for name, options in (("plain", ()), ("pseudonymized", ("--pseudonymize",))):
        shell.run_command("crawl", "--with", "project_features", "--output", name, *options)
        shell.run_command("publish", "--output", name, "--to", f"{name}-public")
    directory = shell.working_directory
    assert read_record_lines(directory / "plain-public") == read_record_lines(directory / "pseudonymized-public")
    arguments = "publish", "--output", "pseudonymized", "--to", "named", "--no-pseudonymize"
    assert "has no real names" in shell.run_command(*arguments, expected_exit_code=2).stderr
    for command in (("crawl", "--pseudonymize"), ("purge", "acme/app#1")):
        result = shell.run_command(*command, "--output", "plain-public", expected_exit_code=2)
        assert "is a published data set" in result.stderr
    shell.run_command("verify", "--offline", "--output", "plain-public")


@pytest.mark.slow
def test_publish_omits_lists_from_before_project_became_public_until_next_sync(shell, world):
    project, options = world.find_area("acme/hush"), ("--with", "project_features")
    issue, kept_issue = (world.add_row("issues", project, title=title) for title in ("never public", "Kept"))
    note = world.add_row("notes", kept_issue, body="never public")
    world.clock.advance_time(3 * HOUR)
    shell.run_command("crawl", *options)
    world.update_row(issue, confidential=True)
    world.delete_row(note)
    world.update_row(project, visibility="public")
    for name, arguments in (("early", ("--only", "project_features")), ("late", ())):
        shell.run_command("sync", *arguments)
        shell.run_command("publish", "--to", name)
        data_set = shell.working_directory / name
        assert find_leaks(data_set, "never public") == []
        assert ({"issues", "commits", "releases"} <= read_keys(data_set)["acme/hush"].keys()) == (name == "late")
