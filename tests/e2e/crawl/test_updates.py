import json
import random
import shutil
import signal
import time
from functools import partial

import pytest
import yaml
from fakes.oracle import assert_mirror_matches_server, get_expected_keys
from fault_injection import kill_at_fsync, treat_loopback_as_gitlab_com
from harness import find_record_files, hold_requests, read_gaps, read_keys, read_record_lines, read_records, wait_until

from copima.demo import GUEST_TOKEN, USER_TOKEN, FakeResponse
from copima.storage.gaps import list_gap_lines
from copima.storage.reader import open_mirror

HOUR, DAY = 3600, 86_400


def assert_mirror_equals_fresh_crawl(shell, *options):
    shutil.rmtree(shell.working_directory / "fresh", ignore_errors=True)
    shell.run_command("crawl", "--output", "fresh", *options)
    assert read_record_lines(shell.output_directory) == read_record_lines(shell.working_directory / "fresh")


def read_history(shell, path):
    return [
        (line["resource"], line["change"], line["record"])
        for line in read_records(shell.output_directory / path / "history.jsonl")
    ]


@pytest.fixture
def app_project(gitlab):
    """A project whose `lastActivityAt` is two days old."""
    world = gitlab.world
    project = world.ensure_project("acme/app")
    label = world.add_row("labels", project)
    for index in range(5):
        world.add_row("notes", world.add_row("issues", project, labels=[label]))
        world.ensure_project(f"acme/other{index}")
        world.push_commit(project)
    world.push_commit(project, "feature")
    world.add_row("merge_requests", project, diffHeadSha="a" * 40)
    world.clock.advance_time(2 * DAY)
    return project


@pytest.mark.slow
@pytest.mark.parametrize("command", ["crawl", "sync"])
def test_rerun_rewrites_no_file_when_server_is_unchanged(shell, tiny_gitlab, command):
    def get_file_versions():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in shell.output_directory.rglob("*.jsonl")}

    shell.run_command(command, "--group-rollups")
    initial_state = get_file_versions()
    tiny_gitlab.request_log.clear()
    shell.run_command(command, "--group-rollups")
    assert get_file_versions() == initial_state
    assert not any(request.path.endswith(("/commits", "/tree")) for request in tiny_gitlab.request_log)


@pytest.mark.parametrize("command", ["crawl", "sync"])
def test_rerun_moves_superseded_deleted_and_orphaned_records_to_history(shell, gitlab, app_project, command):
    world = gitlab.world
    shell.run_command("crawl")
    edited_issue, deleted_issue, *_ = world.get_rows("issues")
    title, orphaned_sha = edited_issue["title"], app_project["git"].branches["feature"]
    world.update_row(edited_issue, title="New")
    world.delete_row(deleted_issue)
    world.add_row("issues", app_project)
    world.force_push_branch(app_project, "feature")
    world.push_commit(app_project, "rescued", commit_time=1000)
    world.clock.advance_time(HOUR)
    shell.run_command(command)
    assert_mirror_equals_fresh_crawl(shell)
    history = read_history(shell, "acme/app")
    assert sorted((change, record["title"]) for name, change, record in history if name == "issues") == [
        ("gone", deleted_issue["title"]),
        ("updated", title),
    ]
    assert [record["_parent"] for name, change, record in history if (name, change) == ("notes", "gone")] == [
        deleted_issue.id
    ]
    assert [record["id"] for name, _, record in history if name == "commits"] == [orphaned_sha]
    assert not any("since" in request.params for request in gitlab.request_log)


def test_crawl_fetches_only_new_commits_after_force_push(shell, gitlab, app_project):
    for _ in range(350):
        gitlab.world.push_commit(app_project)
    shell.run_command("crawl")
    for prune in (False, True):
        gitlab.world.force_push_branch(app_project, dropped_commit_count=3)
        if prune:
            app_project["git"].prune_commits()
        gitlab.request_log.clear()
        shell.run_command("crawl")
        assert sum(request.path.endswith("/commits") for request in gitlab.request_log) == 1 + prune
        assert_mirror_matches_server(shell.output_directory, gitlab)


@pytest.mark.slow
def test_sync_detects_changes_with_throttled_timestamps(shell, gitlab, app_project):
    world, issue = gitlab.world, gitlab.world.get_rows("issues")[0]
    world.add_row("notes", issue)
    world.push_commit(app_project)
    world.clock.advance_time(20)
    assert "only changes" not in shell.run_command("sync").stderr
    world.clock.advance_time(20)
    world.add_row("notes", issue)  # within a minute of the first, so updatedAt is unchanged
    world.clock.advance_time(HOUR / 2)
    world.force_push_branch(
        app_project
    )  # within an hour of the last push, so lastActivityAt and commitCount are unchanged
    world.get_rows("merge_requests")[0].fields["diffHeadSha"] = "b" * 40
    world.clock.advance_time(DAY)
    assert "The last full refresh was at" in shell.run_command("sync").stderr
    assert_mirror_equals_fresh_crawl(shell)

    world.update_row(world.get_rows("labels")[0], title="renamed")  # the issues' updatedAt is unchanged
    shell.run_command("sync")
    assert_mirror_equals_fresh_crawl(shell)

    world.delete_row(world.get_rows("notes")[2])
    world.clock.advance_time(7 * DAY)
    last_full_refresh = yaml.safe_load((shell.output_directory / "manifest.yaml").read_text())["lastExactPass"]
    shell.run_command("sync")
    assert_mirror_equals_fresh_crawl(shell)
    assert yaml.safe_load((shell.output_directory / "manifest.yaml").read_text())["lastExactPass"] > last_full_refresh


@pytest.mark.slow
@pytest.mark.parametrize("command", ["crawl", "sync"])
def test_rerun_moves_directories_when_areas_swap_or_reuse_paths(shell, gitlab, app_project, command):
    world = gitlab.world
    first_project, second_project, deleted_project = (world.ensure_project(f"acme/other{index}") for index in range(3))
    for project in (first_project, second_project, deleted_project):
        world.add_row("issues", project)
    shell.run_command("crawl")
    world.rename_area(first_project, "other1")
    world.rename_area(second_project, "other0")
    world.delete_row(deleted_project)
    world.ensure_project("acme/other2")
    world.transfer_area(app_project, world.ensure_group("acme/sub"))
    shell.run_command(command)
    world.rename_area(world.ensure_group("acme"), "Acme2")
    shell.run_command(command)
    assert_mirror_equals_fresh_crawl(shell)
    assert not (shell.output_directory / "acme").exists()
    assert len(read_records(shell.output_directory / f"@removed/{deleted_project.number}/issues.jsonl.old")) == 1


def test_sync_requires_confirmation_when_many_areas_are_missing(shell, gitlab, app_project):
    shell.run_command("crawl")
    initial_state = read_record_lines(shell.output_directory)
    for project in gitlab.world.get_rows("projects")[:3]:
        gitlab.world.restrict_row(project)
    assert "--confirm-removals" in shell.run_command("sync", expected_exit_code=1).stderr
    assert read_record_lines(shell.output_directory) == initial_state
    shell.run_command("sync", "--confirm-removals")
    assert_mirror_equals_fresh_crawl(shell)
    assert len(list((shell.output_directory / "@removed").iterdir())) == 3
    assert not read_gaps(shell.output_directory)


@pytest.mark.slow
def test_crawl_deletes_no_record_after_denial_failure_or_narrower_scope(shell, gitlab, app_project):
    world = gitlab.world
    shell.run_command("crawl")
    initial_state = read_record_lines(shell.output_directory)
    shell.run_command("crawl", "--project", "acme/other1")
    shell.run_command("crawl", "--without", "notes", "--exclude", "acme/other2")
    world.make_field_fail(world.get_rows("issues")[0], "title")
    world.make_field_fail(world.get_rows("notes")[1], "id")
    shell.run_command("crawl", expected_exit_code=1)
    for field in ("labels", "repository"):
        world.deny_field(app_project, field)
    world.disable_feature(app_project, "issues")
    shell.run_command("crawl")
    final_state = read_record_lines(shell.output_directory)
    assert {name for name in initial_state if initial_state[name] != final_state.get(name)} == {
        "projects.jsonl",
        "acme/app/projects.jsonl",
    }


def test_second_account_adds_records_and_removes_no_values(shell, gitlab, app_project):
    world = gitlab.world
    world.add_row("issues", app_project, confidential=True)
    world.ensure_project("secret/app", visibility="private")
    shell.run_command("crawl")
    initial_state = read_record_lines(shell.output_directory)
    shell.run_command("crawl", GITLAB_TOKEN=GUEST_TOKEN)
    assert read_record_lines(shell.output_directory) == initial_state
    guest_project = world.ensure_project("guests/app")
    world.restrict_row(guest_project, "user")
    for token in (GUEST_TOKEN, USER_TOKEN):
        shell.run_command("sync", GITLAB_TOKEN=token)
        assert "guests/app" in read_keys(shell.output_directory)
    assert not list(shell.output_directory.rglob("history.jsonl"))


def test_group_rollups_and_inherited_members_require_options(shell, gitlab, app_project):
    world = gitlab.world
    member = world.add_row("members", world.ensure_group("acme"))
    world.add_row("issues", world.ensure_project("acme/sub/lib"))
    shell.run_command("crawl", "--group-rollups", "--inherited-members")
    stored_keys = read_keys(shell.output_directory)
    assert stored_keys["acme"]["issues"] == stored_keys["acme/app"]["issues"] | stored_keys["acme/sub"]["issues"]
    assert stored_keys["acme/sub/lib"]["members"] == {member.id}
    shell.run_command("crawl")
    assert "issues" not in read_keys(shell.output_directory)["acme"]


def test_verify_detects_corruption_and_sync_repairs_it(shell, gitlab, app_project):
    shell.run_command("crawl")
    assert "matches the server" in shell.run_command("verify").stdout
    directory = shell.output_directory / "acme/app"
    corruptions = {
        "issues": ("lost", lambda lines: lines[1:]),
        "notes": ("repeated", lambda lines: lines + lines[:1]),
        "commits": ("damaged", lambda lines: [*lines[:-1], lines[-1][:20]]),
        "labels": ("edited", lambda lines: [lines[0].replace(b"label1", b"label9")]),
    }
    for name, (_, corrupt_lines) in corruptions.items():
        (directory / f"{name}.jsonl").write_bytes(
            b"".join(corrupt_lines((directory / f"{name}.jsonl").read_bytes().splitlines(True)))
        )
    (directory / "releases.jsonl").write_text('{"id": "made up"}\n')
    stdout = shell.run_command("verify", "--offline", GITLAB_HOST=None, expected_exit_code=1).stdout
    assert all(f"{name}.jsonl: 1 {fault_name}" in stdout for name, (fault_name, _) in corruptions.items()), stdout
    assert "releases.jsonl: 1 added" in stdout
    shell.run_command("sync")
    assert_mirror_equals_fresh_crawl(shell)
    shell.run_command("verify")
    gitlab.world.add_row("issues", app_project)
    assert "acme/app has 6 on the server and 5 here" in shell.run_command("verify", expected_exit_code=1).stdout


def test_sync_rebuilds_deleted_index_from_files(shell, gitlab, app_project):
    shell.run_command("crawl")
    status = json.loads(shell.run_command("status", "--json").stdout)
    assert (status["records"]["issues"], status["steps"]["repository"]["state"]) == (5, "complete")
    shutil.rmtree(shell.output_directory / ".copima")
    assert json.loads(shell.run_command("status", "--json").stdout)["records"] == status["records"]
    gitlab.world.delete_row(gitlab.world.get_rows("issues")[0])
    gitlab.world.rename_area(gitlab.world.ensure_project("acme/other0"), "moved")
    shell.run_command("sync")
    assert_mirror_equals_fresh_crawl(shell)
    assert sorted(name for name, *_ in read_history(shell, "acme/app")) == ["issues", "notes"]


@pytest.mark.slow
def test_sync_every_repeats_until_sigterm(shell, gitlab, app_project):
    assert "15m" in shell.run_command("sync", "--every", "often", expected_exit_code=2).stderr
    process, deadline = shell.start_command("sync", "--every", "1s"), time.monotonic() + 60
    for expected_count in (5, 6):
        while (
            len(read_records(shell.output_directory / "acme/app/issues.jsonl")) < expected_count
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        gitlab.world.add_row("issues", app_project)
    process.send_signal(signal.SIGTERM)
    assert process.wait().exit_code == 130
    assert len(read_records(shell.output_directory / "acme/app/issues.jsonl")) >= 6


def apply_random_change(world, rng):
    project = rng.choice(world.get_rows("projects"))
    thread = rng.choice(world.get_rows("issues") + world.get_rows("merge_requests"))
    changes = [
        lambda: world.add_row(rng.choice(["issues", "merge_requests", "pipelines", "labels", "milestones"]), project),
        lambda: world.update_row(thread, title=f"Title {rng.random()}"),
        lambda: world.add_row("notes", thread, author=world.add_row("users", state="blocked")),
        lambda: world.delete_row(rng.choice(world.get_rows(rng.choice(["issues", "pipelines", "members"])))),
        lambda: world.update_row(rng.choice(world.get_rows("labels")), title=f"label {rng.random()}"),
        lambda: world.push_commit(project, rng.choice(["main", "side"]), commit_time=rng.choice([None, 1000])),
        lambda: project["git"].branches and world.force_push_branch(project, project["git"].default_branch),
        lambda: world.rename_area(
            rng.choice(world.get_rows("projects") + world.get_rows("groups")), f"p{rng.randrange(10**9)}"
        ),
        lambda: world.transfer_area(project, rng.choice(world.get_rows("groups"))),
        lambda: world.add_row("issues", world.ensure_project(f"new/p{rng.randrange(10**9)}")),
        lambda: project["path"].startswith("p") and not project.get_list("labels") and world.delete_row(project),
    ]
    rng.choice(changes)()
    world.clock.advance_time(rng.choice([0, 30, HOUR, 3 * HOUR]))


def read_all_record_versions(output):
    current_lines = {
        line for path in [*find_record_files(output), *output.rglob("*.old")] for line in path.read_bytes().splitlines()
    }
    history = [line for path in output.rglob("history.jsonl*") for line in read_records(path)]
    return {
        json.dumps(record, sort_keys=True)
        for record in [*map(json.loads, current_lines), *(line["record"] for line in history)]
    }


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_mirror_equals_fresh_crawl_after_random_changes_and_kills(shell, tiny_gitlab, seed):
    rng, earlier_versions, exit_codes = random.Random(seed), set(), []
    for _ in range(3):
        command = (rng.choice(["crawl", "sync", "sync"]), "--confirm-removals")
        for _ in range(2):
            for _ in range(6):
                apply_random_change(tiny_gitlab.world, rng)
            resume = rng.choice(["true", "false"])
            inject_kill = partial(kill_at_fsync, rng.randrange(2, 60))
            exit_codes.append(
                shell.run_command(
                    *command, "--resume", resume, expected_exit_code=None, setup_function=inject_kill
                ).exit_code
            )
        shell.run_command(*command)  # this may resume a crawl that started before the last changes
        shell.run_command("sync", "--confirm-removals")
        assert_mirror_equals_fresh_crawl(shell)
        assert earlier_versions <= read_all_record_versions(shell.output_directory)
        earlier_versions = read_all_record_versions(shell.output_directory)
    assert -signal.SIGKILL in exit_codes
    assert set(exit_codes) <= {0, -signal.SIGKILL}
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)
    shell.run_command("verify")


def test_sync_follows_named_area_after_rename_or_transfer(shell, gitlab, app_project):
    world, scope = gitlab.world, ("--project", "acme/app", "--group", "team")
    nested_project = world.ensure_project("team/sub/lib")
    shell.run_command("crawl", *scope)
    world.rename_area(app_project, "renamed")
    world.rename_area(world.ensure_group("team"), "crew")
    new_issues = [world.add_row("issues", project) for project in (app_project, nested_project)]
    shell.run_command("sync")
    assert all(issue.id in read_keys(shell.output_directory)[issue.area["fullPath"]]["issues"] for issue in new_issues)
    assert not read_gaps(shell.output_directory)
    world.transfer_area(world.ensure_group("crew/sub"), world.ensure_group("elsewhere"))
    shell.run_command("sync", "--confirm-removals")
    assert "elsewhere/sub/lib" in read_keys(shell.output_directory)
    assert not (shell.output_directory / "@removed").exists()


def test_crawl_keeps_records_when_repository_storage_is_missing(shell, gitlab, app_project):
    shell.run_command("crawl", "--files")
    initial_state = read_keys(shell.output_directory)
    app_project.fields["repository"] = {"exists": False, "empty": True, "rootRef": None}
    gitlab.intercept = lambda request: (
        FakeResponse(404, {"message": "404 Repository Not Found"}) if "/repository/" in request.path else None
    )
    shell.run_command("crawl", "--files")
    assert read_keys(shell.output_directory) == initial_state
    assert (shell.output_directory / "acme/app/files/README.md").exists()


@pytest.mark.slow
@pytest.mark.parametrize("other_token", [GUEST_TOKEN, None])
def test_crawl_leaves_no_stale_value_after_crawl_by_other_account(shell, gitlab, app_project, other_token):
    world, (reopened_issue, deleted_issue, *_) = gitlab.world, gitlab.world.get_rows("issues")
    app_project.fields["visibility"] = app_project.owner.fields["visibility"] = "public"
    world.update_row(
        reopened_issue, closedAt="2024-01-01T00:00:00Z", milestone=world.add_row("milestones", app_project)
    )
    shell.run_command("crawl", GITLAB_TOKEN=other_token and USER_TOKEN)
    world.clock.advance_time(HOUR)
    world.update_row(reopened_issue, closedAt=None, milestone=None)
    shell.run_command("crawl", GITLAB_TOKEN=other_token)
    world.delete_row(deleted_issue)
    shell.run_command("crawl")
    assert_mirror_equals_fresh_crawl(shell)


@pytest.mark.slow
def test_failed_gap_persists_until_run_with_same_access_resolves_it(shell, gitlab, app_project):
    confidential_issue = gitlab.world.add_row("issues", app_project, confidential=True)
    gitlab.world.make_field_fail(confidential_issue, "title")
    shell.run_command("crawl", expected_exit_code=1)
    confidential_issue.failing_fields.clear()
    shell.run_command("crawl", GITLAB_TOKEN=GUEST_TOKEN)
    shell.run_command("crawl", "--since", "2200-01-01")
    assert [gap["key"] for gap in read_gaps(shell.output_directory, "failed")] == [confidential_issue.id]
    shell.run_command("sync")
    assert not read_gaps(shell.output_directory)


def test_crawl_rebuilds_corrupt_index(shell, tiny_gitlab):
    shell.run_command("crawl")
    index_path = shell.output_directory / ".copima/index.sqlite"
    content = index_path.read_bytes()
    index_path.write_bytes(content[:-30_000] + b"x" * 30_000)
    first_result = shell.run_command("crawl", expected_exit_code=None)
    assert first_result.exit_code == 0 or "Run again: it is rebuilt" in first_result.stderr
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resource", "revoke_method", "field"),
    [
        ("issues", "disable_feature", "issues"),
        ("merge_requests", "deny_field", "mergeRequests"),
        ("pipelines", "deny_field", "pipelines"),
    ],
)
@pytest.mark.parametrize("substring", ["pageInfo", "after:"])
def test_crawl_deletes_no_record_when_access_is_revoked_during_pagination(
    shell, gitlab, resource, revoke_method, field, substring
):
    project = gitlab.world.ensure_project("acme/app")
    expected_ids = {gitlab.world.add_row(resource, project).id for _ in range(150)}
    shell.run_command("crawl", "--only", resource)
    gitlab.intercept = lambda request: (
        getattr(gitlab.world, revoke_method)(project, field)
        if substring in request.query and "id iid" in request.query
        else None
    )
    shell.run_command("crawl", "--only", resource)
    assert read_keys(shell.output_directory)["acme/app"][resource] == expected_ids
    assert [gap["resource"] for gap in read_gaps(shell.output_directory)] == [resource]


def test_crawl_leaves_no_stale_record_after_run_with_other_options(shell, gitlab, app_project):
    world = gitlab.world
    inherited_member, direct_member = (
        world.add_row("members", world.ensure_group("acme")),
        world.add_row("members", app_project, user=world.add_row("users")),
    )
    shell.run_command("crawl")
    shell.run_command("crawl", "--commits-depth", "3", "--inherited-members")
    world.force_push_branch(app_project, "feature")
    world.delete_row(direct_member)
    shell.run_command("crawl")
    assert read_keys(shell.output_directory)["acme/app"] == get_expected_keys(gitlab)["acme/app"] | {
        "members": {inherited_member.id}
    }
    assert "matches the server" in shell.run_command("verify").stdout


def test_sync_resolves_gap_of_interrupted_crawl(shell, gitlab, app_project):
    shell.run_command("crawl")
    issue = gitlab.world.get_rows("issues")[0]
    gitlab.world.make_field_fail(issue, "title")
    hold_flag = hold_requests(gitlab, "/audit_events")
    process = shell.start_command("crawl")
    wait_until(lambda: list_gap_lines(open_mirror(shell.output_directory).state))
    process.send_signal(signal.SIGKILL)
    assert process.wait().exit_code == -signal.SIGKILL
    hold_flag.clear()
    issue.failing_fields.clear()
    shell.run_command("sync")
    assert not read_gaps(shell.output_directory)


def test_sync_fetches_new_fields_after_server_upgrade(shell, gitlab, app_project):
    gitlab.settings.edition = "old"
    shell.run_command("crawl")
    gitlab.settings.edition = "ee"
    shell.run_command("sync")
    assert_mirror_equals_fresh_crawl(shell)
    assert not read_gaps(shell.output_directory)


def test_crawl_reports_group_renamed_during_discovery_and_sync_follows_it(shell, gitlab, app_project):
    group = gitlab.world.ensure_group("acme")
    gitlab.intercept = lambda request: (
        gitlab.world.rename_area(group, "other") if "descendantGroups" in request.query else None
    )
    assert "moved while" in shell.run_command("crawl", "--group", "acme", expected_exit_code=1).stderr
    gitlab.intercept = None
    shell.run_command("sync")
    assert read_keys(shell.output_directory)["other/app"] == get_expected_keys(gitlab)["other/app"]
    assert not read_gaps(shell.output_directory)


def test_branch_pagination_skips_no_branch_when_total_is_unchanged(shell, gitlab, app_project):
    for index in range(150):
        gitlab.world.push_commit(app_project, f"branch{index:03}")
    shell.run_command("repository")

    def delete_and_add_branch(request):
        if request.path.endswith("/branches"):
            request.params.pop("pagination", None)
        if request.params.get("page") == "2" and app_project["git"].branches.pop("branch010", None):
            gitlab.world.push_commit(app_project, "newest")

    gitlab.intercept = delete_and_add_branch
    shell.run_command("repository")
    assert "branch010" not in app_project["git"].branches
    assert read_keys(shell.output_directory)["acme/app"]["branches"] >= app_project["git"].branches.keys()


def test_sync_with_since_detects_new_head_sha_and_renamed_label(shell, gitlab, app_project):
    world = gitlab.world
    shell.run_command("crawl", "--since", "2020-01-01")
    world.get_rows("merge_requests")[0].fields["diffHeadSha"] = "b" * 40
    world.update_row(world.get_rows("labels")[0], title="renamed")
    shell.run_command("sync")
    assert_mirror_equals_fresh_crawl(shell, "--since", "2020-01-01")
    shell.run_command("verify")


@pytest.mark.slow
def test_retry_failed_reuses_saved_options_and_reports_remaining_failures(shell, gitlab, app_project):
    gitlab.world.add_row("wikis", app_project)
    gitlab.intercept = lambda request: FakeResponse(400, {"message": "No"}) if request.path.endswith("/wikis") else None
    shell.run_command("crawl", "--project", "acme/app", "--only", "wikis", expected_exit_code=1)
    gitlab.intercept = None
    shell.run_command("crawl", "--retry-failed")
    assert [record["fullPath"] for record in read_records(shell.output_directory / "projects.jsonl")] == ["acme/app"]
    assert len(read_records(shell.output_directory / "acme/app/wikis.jsonl")) == 1
    gitlab.intercept = lambda request: FakeResponse(400, {"message": "No"}) if request.path.endswith("/wikis") else None
    shell.run_command("crawl", "--project", "acme/app", "--only", "wikis", expected_exit_code=1)
    shell.run_command("crawl", "--retry-failed", "--only", "labels", expected_exit_code=1)


def test_verify_passes_when_only_referenced_users_are_stored(shell, gitlab, app_project):
    shell.run_command("crawl", "--only", "issues")
    assert "matches the server" in shell.run_command("verify").stdout


def test_verify_passes_with_records_from_former_membership(shell, gitlab, app_project):
    world = gitlab.world
    former_membership, _ = (
        world.add_row("members", project, user=world.user)
        for project in (app_project, world.ensure_project("mine/app"))
    )
    shell.run_command("crawl", setup_function=treat_loopback_as_gitlab_com)
    world.delete_row(former_membership)
    shell.run_command("crawl", setup_function=treat_loopback_as_gitlab_com)
    assert "earlier membership" in shell.run_command("verify", setup_function=treat_loopback_as_gitlab_com).stdout
