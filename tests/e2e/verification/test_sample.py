import re
import shutil
from collections import Counter

import pytest
from harness import edit_state

from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, FakeResponse
from copima.verification.sampling import sample_keys

DAY = 86_400
EXPECTED_COUNTS = {
    "issues": 3,
    "merge_requests": 2,
    "pipelines": 3,
    "members": 2,
    "labels": 2,
    "milestones": 2,
    "notes": 5,
}
COMPARED_COUNTS = EXPECTED_COUNTS | {"effective_access": 2}
ALL_EQUAL = {resource: {"equal": count} for resource, count in COMPARED_COUNTS.items()}
CRAWL = ("crawl", "--steps", "areas,resources")


@pytest.fixture
def project(gitlab):
    """The project acme/app, whose records were created a day before the test's crawl."""
    world = gitlab.world
    world.clock.advance_time(-DAY)
    project = world.ensure_project("acme/app")
    for resource in ("issues", "merge_requests", "labels", "milestones"):
        for index in range(EXPECTED_COUNTS[resource]):
            row = world.add_row(resource, project, title=f"Title {index} for @{world.user['username']}")
            if resource in ("issues", "merge_requests"):
                world.add_row("notes", row, body=f"Thanks @{world.user['username']}")
    for fields in ({}, {}, {"child": True, "source": "parent_pipeline"}):
        world.add_row("pipelines", project, **fields)
    for user, level in ((world.user, 40), (world.guest, 10)):
        world.add_row("members", project, user=user, level=level)
    world.clock.advance_time(DAY)
    return project


def get_path(shell, resource):
    return shell.output_directory / f"acme/app/{resource}.jsonl"


def test_verify_matches_fresh_mirror_through_rest_without_index_or_writes(shell, gitlab, project, verify):
    shell.run_command(*CRAWL)
    shutil.rmtree(shell.output_directory / ".copima")
    files_before = {path: path.stat().st_mtime_ns for path in shell.output_directory.rglob("*")}
    gitlab.request_log.clear()
    assert verify()[1] == ALL_EQUAL
    assert len(gitlab.request_log) <= 20 and not any(call.is_graphql for call in gitlab.request_log)
    assert {path: path.stat().st_mtime_ns for path in shell.output_directory.rglob("*")} == files_before


def test_verify_reports_missing_record_of_each_resource(shell, project, verify, edit_records):
    shell.run_command(*CRAWL)
    for resource in EXPECTED_COUNTS.keys() - {"notes"}:
        edit_records(get_path(shell, resource), lambda records: sorted(records, key=lambda r: r["id"])[1:])
    edit_records(get_path(shell, "notes"), lambda records: [])
    output, counts = verify(expected_exit_code=1)
    assert {name: cells["different"] for name, cells in counts.items()} == dict.fromkeys(counts, 1) | {"notes": 3}
    assert counts.keys() == COMPARED_COUNTS.keys()
    assert re.search(r"acme/app, issues: id \d+ \(iid 1\) is missing from the mirror", output)


def test_verify_reports_wrong_field_of_each_resource(shell, project, verify, edit_records):
    shell.run_command(*CRAWL)
    wrong_fields = {
        "issues": {"title": "Wrong\x1b[2J"},
        "merge_requests": {"state": "locked"},
        "pipelines": {"status": "SKIPPED"},
        "members": {"accessLevel": {"integerValue": 50}},
        "labels": {"color": "#123456"},
        "milestones": {"updatedAt": "2001-01-01T00:00:00Z"},
        "notes": {"body": "Wrong"},
    }
    for resource, fields in wrong_fields.items():
        edit_records(get_path(shell, resource), lambda records, fields=fields: [records[0] | fields, *records[1:]])
    output, counts = verify(expected_exit_code=1)
    assert counts == {name: {"equal": count - 1, "different": 1} for name, count in COMPARED_COUNTS.items()}
    assert "title is 'Wrong\\x1b[2J' in the mirror and 'Title" in output


def test_verify_reports_extra_records_that_cannot_have_been_deleted(shell, project, verify, edit_records):
    shell.run_command(*CRAWL)
    extra_fields = {
        "issues": {"id": "gid://gitlab/Issue/900001"},
        "merge_requests": {"id": "gid://gitlab/MergeRequest/900002", "iid": "5000"},
        "milestones": {"id": "gid://gitlab/Milestone/900003", "iid": "3", "_area": "gid://gitlab/Project/900"},
        "labels": {},
    }
    for resource, fields in extra_fields.items():
        edit_records(get_path(shell, resource), lambda records, fields=fields: [*records, records[0] | fields])
    output, counts = verify(expected_exit_code=1)
    assert {name for name, cells in counts.items() if cells.get("different") == 1} == extra_fields.keys()
    assert "id 900001 (iid" in output and "is stored 2 times" in output


@pytest.mark.slow
@pytest.mark.parametrize("crawl_flags", [(), ("--pseudonymize",)], ids=["plain", "pseudonymized"])
def test_verify_allows_changes_after_crawl(shell, gitlab, project, verify, crawl_flags):
    shell.run_command(*CRAWL, *crawl_flags)
    assert verify()[1] == ALL_EQUAL
    world, (first_issue, second_issue, deleted_issue) = gitlab.world, project.get_list("issues")
    for resource in ("issues", "merge_requests", "pipelines", "labels", "milestones"):
        world.add_row(resource, project)
    world.add_row("members", project, user=world.admin, level=30)
    world.add_row("notes", first_issue)
    world.update_row(second_issue, title="Edited", state="closed")
    world.update_row(project.get_list("labels")[0], color="#123456")
    world.update_row(project.get_list("projectMembers")[1], level=20)
    world.delete_row(deleted_issue)
    world.rename_area(project, "renamed")
    output, counts = verify()
    assert all("different" not in cells for cells in counts.values())
    assert all(counts[resource]["changed"] for resource in EXPECTED_COUNTS)
    assert "(iid 3) is in the mirror, but not on the server; it can have been deleted" in output


@pytest.mark.slow
def test_verify_allows_change_after_crawl_when_server_clock_is_behind(shell, gitlab, project, verify):
    gitlab.world.clock.advance_time(-3600)
    shell.run_command(*CRAWL)
    gitlab.world.add_row("issues", project)
    assert verify()[1]["issues"] == {"equal": 3, "changed": 1}


@pytest.mark.slow
def test_verify_finds_missing_records_in_pseudonymized_mirror_without_key(shell, gitlab, project, verify, edit_records):
    shell.run_command(*CRAWL, "--pseudonymize")
    shutil.rmtree(shell.home_directory)
    for resource in ("members", "issues"):
        edit_records(get_path(shell, resource), lambda records: records[1:])
    output, counts = verify(expected_exit_code=1)
    assert counts["members"]["different"] == counts["issues"]["different"] == 1
    assert gitlab.world.user["username"] not in output


def test_verify_reports_records_as_unverified_when_hooks_are_configured(shell, project, verify):
    (shell.working_directory / "hook.py").write_text(
        "from copima.hooks import DROP\n"
        "def pre_write(record, context):\n"
        "    return DROP if context.resource == 'issues' and record['iid'] == '1' else None\n"
    )
    shell.run_command(*CRAWL, "--hooks", "hook.py")
    output, counts = verify("--hooks", "hook.py")
    assert counts["issues"] == {"equal": 2, "unverified": 1} and "a hook or an item pipeline" in output


def test_verify_compares_only_records_and_resources_that_crawl_selected(shell, gitlab, project, verify, edit_records):
    project.get_list("issues")[0].fields["updatedAt"] = "2020-01-01T00:00:00Z"
    gitlab.world.add_row("members", project.owner, user=gitlab.world.admin, level=50)
    shell.run_command(*CRAWL, "--since", "2021-01-01", "--without", "Labels,comments", "--inherited-members")
    expected = {name: cells for name, cells in ALL_EQUAL.items() if name not in ("labels", "notes")}
    assert verify()[1] == expected | {"issues": {"equal": 2}, "effective_access": {"equal": 3}}
    edit_records(get_path(shell, "issues"), lambda records: records[1:])
    assert verify(expected_exit_code=1)[1]["issues"] == {"equal": 1, "different": 1}


def test_verify_accepts_denied_list_only_when_gap_agrees_with_rest(shell, gitlab, project, verify):
    gitlab.world.deny_field(project, "milestones", "user")
    shell.run_command(*CRAWL)
    assert "milestones" not in verify()[1]

    def claim_complete(state):
        state.get_stream(project.id, "milestones").gaps = None
        state.get_stream(project.id, "milestones").views = state.get_stream(project.id, "labels").views

    state_path = shell.output_directory / "@state/state.ndjson"
    original_state = state_path.read_bytes()
    edit_state(shell.output_directory, claim_complete)
    assert "the mirror has it as empty, with no gap" in verify(expected_exit_code=1)[0]

    state_path.write_bytes(original_state)
    project.denied_roles.clear()
    assert "although gaps.jsonl reports the list as denied" in verify(expected_exit_code=1)[0]


@pytest.mark.slow
def test_verify_finds_one_missing_record_in_long_list_within_request_limit(shell, gitlab, verify, edit_records):
    gitlab.settings.max_page_size, world = 10, gitlab.world
    world.clock.advance_time(-DAY)
    project = world.ensure_project("acme/app")
    for _ in range(400):
        world.clock.advance_time(2)
        world.add_row("issues", project)
    world.clock.advance_time(DAY - 800)
    gitlab.settings.max_page_size = 100
    shell.run_command(*CRAWL, "--only", "issues")
    gitlab.settings.max_page_size = 10
    assert verify()[1] == {"issues": {"equal": 150}}
    edit_records(get_path(shell, "issues"), lambda records: [record for record in records if record["iid"] != "277"])
    for seed in (1, 2):
        gitlab.request_log.clear()
        assert "(iid 277) is missing" in verify("--seed", seed, expected_exit_code=1)[0]
        assert len(gitlab.request_log) <= 21


def test_verify_exits_with_1_when_requests_fail_or_nothing_is_compared(shell, gitlab, project, verify):
    shell.run_command(*CRAWL)
    gitlab.intercept = lambda call: FakeResponse(400, {"message": "invalid"}) if call.path.endswith("/labels") else None
    assert verify(expected_exit_code=1)[1]["labels"] == {"failed": 1}
    gitlab.world.delete_row(project)
    assert "No record could be compared" in verify(expected_exit_code=1)[0]


@pytest.mark.slow
def test_verify_rejects_other_account_host_and_unfinished_mirror(shell, gitlab, project):
    shell.run_command("areas")
    assert "resources step" in shell.run_command("verify", "--sample", 1, expected_exit_code=1).stderr
    shell.run_command(*CRAWL)
    for token in (GUEST_TOKEN, None):
        assert (
            "credentials that the crawl used"
            in shell.run_command("verify", "--sample", 1, expected_exit_code=2, GITLAB_TOKEN=token).stderr
        )
    gitlab.request_log.clear()
    assert (
        "is a mirror of"
        in shell.run_command("verify", "--sample", 1, "--host", f"{gitlab.url}/other", expected_exit_code=2).stderr
    )
    shell.run_command("verify", "--sample", 1, "--offline", expected_exit_code=2)
    assert not gitlab.request_log


@pytest.mark.slow
@pytest.mark.parametrize("token", [None, GUEST_TOKEN, ADMIN_TOKEN])
def test_verify_finds_no_difference_in_seeded_world_for_each_account(shell, tiny_gitlab, verify, token):
    shell.environment["GITLAB_TOKEN"] = token
    shell.run_command(*CRAWL)
    assert verify()[1]["issues"]["equal"] > 0


def test_sample_keys_is_reproducible_and_weighted_by_size():
    sizes = {"large": 900, "small": 100, "empty": 0}
    assert sample_keys(sizes, 2, 7) == sample_keys(dict(reversed(sizes.items())), 2, 7)
    assert sorted(sample_keys(sizes, 9, 7)) == sorted(sizes)
    counts = Counter(sample_keys(sizes, 1, seed)[0] for seed in range(1300))
    assert counts == pytest.approx({"large": 1000, "small": 200, "empty": 100}, rel=0.25)
