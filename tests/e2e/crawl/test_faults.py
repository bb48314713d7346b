import json
import re
import socket
import time

import pytest
from fakes.certificates import CertificateAuthority
from fakes.oracle import assert_mirror_matches_server, get_expected_keys
from harness import read_gaps, read_keys, read_records

from copima.demo import FAULT_RESPONSES, USER_TOKEN, FakeGitLab, FakeResponse

SERVER_ERROR = FakeResponse(500, {"errors": [{"message": "Internal server error"}]})


def read_issues(shell):
    return {issue["id"]: issue for issue in read_records(shell.output_directory / "acme/app/issues.jsonl")}


def add_issues(world, count, **fields):
    return [world.add_row("issues", world.ensure_project("acme/app"), **fields) for _ in range(count)]


@pytest.mark.slow
def test_crawl_omits_only_failing_field_and_retry_fetches_it(shell, gitlab):
    world = gitlab.world
    issues = add_issues(world, 120)
    note = [world.add_row("notes", issues[3]) for _ in range(3)][1]
    for row, field in ((issues[3], "title"), (issues[5], "state"), (issues[5], "description"), (note, "body")):
        world.make_field_fail(row, field)
    assert "Incomplete" in shell.run_command("crawl", expected_exit_code=1).stderr
    stored = read_issues(shell)
    assert read_keys(shell.output_directory) == get_expected_keys(gitlab)
    missing_fields = {(key, name) for key, issue in stored.items() for name in set(stored[issues[0].id]) - set(issue)}
    assert missing_fields == {(issues[3].id, "title"), (issues[5].id, "state"), (issues[5].id, "description")}
    failed_gaps = {
        (gap["fullPath"], gap["resource"], gap["key"]) for gap in read_gaps(shell.output_directory, "failed")
    }
    assert failed_gaps == {
        ("acme/app", *gap_key)
        for gap_key in [("issues", issues[3].id), ("issues", issues[5].id), ("notes", issues[3].id)]
    }

    for row in (*issues, note):
        row.failing_fields.clear()
    gitlab.request_log.clear()
    shell.run_command("crawl", "--retry-failed")
    assert not read_gaps(shell.output_directory)
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert not any(
        "/repository/" in request.path or "projectMembers" in request.query for request in gitlab.request_log
    )


@pytest.mark.slow
@pytest.mark.parametrize("field", ["description", "id"])
def test_crawl_stores_other_rows_when_one_row_causes_http_500(shell, gitlab, field):
    issues = add_issues(gitlab.world, 30)
    gitlab.world.make_field_fail(issues[11], field, causes_http_500=True)
    shell.run_command("crawl", "--only", "issues", expected_exit_code=1)
    assert set(read_issues(shell)) == {issue.id for issue in issues if field != "id" or issue is not issues[11]}
    assert [gap["resource"] for gap in read_gaps(shell.output_directory, "failed")] == ["issues"]


@pytest.mark.slow
def test_crawl_stores_other_projects_when_one_project_causes_http_500(shell, tiny_gitlab):
    failing_project = tiny_gitlab.world.get_rows("issues")[0].area
    tiny_gitlab.intercept = lambda request: (
        SERVER_ERROR
        if f'{failing_project.id}"' in request.body.decode() or f"/projects/{failing_project.number}/" in request.path
        else None
    )
    shell.run_command(
        "crawl", "resources", "-a", "steps=areas,resources,repository", program="scrapy", expected_exit_code=1
    )
    stored_keys, expected = read_keys(shell.output_directory), get_expected_keys(tiny_gitlab)
    assert {path for path in expected if path and stored_keys[path] != expected[path]} == {failing_project["fullPath"]}
    failed_gaps = read_gaps(shell.output_directory, "failed")
    assert {gap["fullPath"] for gap in failed_gaps} == {failing_project["fullPath"]}
    assert {gap["resource"] for gap in failed_gaps} >= {"issues", "members", "commits", "tree"}
    assert len(tiny_gitlab.request_log) < 260


def test_crawl_skips_no_valid_row_after_consecutive_failures(shell, gitlab):
    issues, cursor_only_requests = add_issues(gitlab.world, 30), []

    def fail_until_cursor_only_request(request):
        if ":issues(" not in request.query or "pageInfo" not in request.query or any(cursor_only_requests):
            return None
        cursor_only_requests.append("endCursor}}" in request.query)
        return None if cursor_only_requests[-1] else SERVER_ERROR

    gitlab.intercept = fail_until_cursor_only_request
    shell.run_command("crawl", "--only", "issues")
    assert any(cursor_only_requests)
    assert set(read_issues(shell)) == {issue.id for issue in issues}


def test_crawl_reports_denied_and_disabled_lists_as_gaps_and_exits_0(shell, gitlab):
    world = gitlab.world
    project, denied_project = world.ensure_project("acme/app"), world.ensure_project("acme/closed")
    world.push_commit(denied_project)
    world.deny_field(project, "labels")
    world.disable_feature(project, "issues")
    world.deny_field(denied_project, "repository")
    assert "acme/app labels" in shell.run_command("crawl").stderr
    assert {(gap["fullPath"], gap["resource"]): gap["reason"] for gap in read_gaps(shell.output_directory)} == {
        ("acme/app", "labels"): "denied",
        ("acme/app", "issues"): "disabled",
        ("acme/app", "boards"): "disabled",
        **{("acme/closed", name): "denied" for name in ("branches", "tags", "commits", "tree")},
    }


@pytest.mark.slow
@pytest.mark.parametrize("hidden_ranges", [[(0, 130)], [(10, 90)], [(20, 130), (140, 260)]])
def test_pagination_continues_after_short_and_empty_pages(shell, gitlab, hidden_ranges):
    issues = [
        gitlab.world.add_row(
            "issues",
            gitlab.world.ensure_project("acme/app"),
            createdAt=f"2024-01-01T{index // 60:02}:{index % 60:02}:00Z",
        )
        for index in range(270)
    ]
    notes = [gitlab.world.add_row("notes", issues[-1]) for _ in range(200)]
    gitlab.world.redact_rows(*notes[30:150], *(issue for start, end in hidden_ranges for issue in issues[start:end]))
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert "hidden from this account" in shell.run_command("verify").stdout


def test_pagination_reports_failed_gap_when_cursor_or_link_repeats(shell, gitlab):
    add_issues(gitlab.world, 250)
    project = gitlab.world.ensure_project("acme/app")
    gitlab.world.push_commit(project)

    def ignore_cursor(request):
        request.body = re.sub(rb',(after|before):\\"[^"]*\\"', b"", request.body)
        if request.path.endswith("/branches"):
            next_page, request.params = int(request.params.get("page", 1)) + 1, {}
            return FakeResponse(200, gitlab.build_response(request).body, {"X-Next-Page": str(next_page)})
        return None

    gitlab.intercept = ignore_cursor
    shell.run_command("crawl", expected_exit_code=1)
    assert {"issues", "branches"} <= {gap["resource"] for gap in read_gaps(shell.output_directory, "failed")}


def test_rest_pagination_completes_without_pagination_headers(shell, gitlab):
    project = gitlab.world.ensure_project("acme/app")
    gitlab.world.push_commit(project, files={f"file{index}": b"x" for index in range(150)})
    for index in range(200):
        gitlab.world.push_commit(project, f"branch{index}")
    gitlab.settings.edition = "old"
    gitlab.intercept = lambda request: FakeResponse((response := gitlab.build_response(request)).status, response.body)
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, gitlab)


def test_pagination_skips_no_row_when_rows_change_between_pages(shell, gitlab):
    world, project = gitlab.world, gitlab.world.ensure_project("acme/app")
    issues = add_issues(world, 150)
    merge_requests = [world.add_row("merge_requests", project) for _ in range(150)]
    labels = [world.add_row("labels", project, title=f"label{index:03}") for index in range(150)]
    for index in range(150):
        world.push_commit(project, f"branch{index:03}")
    # By a pattern that matches the request for a later page of the list.
    changes = {
        r":issues\([^)]*after:": lambda: world.delete_row(issues[0]),
        r":mergeRequests\([^)]*after:": lambda: world.update_row(merge_requests[-1], title="Edited"),
        r":labels\([^)]*after:": lambda: world.update_row(labels[-1], title="a first label"),
        r"/branches .*'page(_token)?'": lambda: project["git"].branches.pop("branch001"),
    }

    def apply_changes(request):
        for pattern in [
            pattern for pattern in changes if re.search(pattern, f"{request.path} {request.params} {request.query}")
        ]:
            changes.pop(pattern)()

    gitlab.intercept = apply_changes
    gitlab.settings.edition = "old"
    shell.run_command("crawl")
    assert not changes
    stored_keys = read_keys(shell.output_directory)["acme/app"]
    assert all(keys <= stored_keys[name] for name, keys in get_expected_keys(gitlab)["acme/app"].items())


def test_crawl_stores_every_commit_despite_force_push_and_failing_page(shell, gitlab):
    world, project = gitlab.world, gitlab.world.ensure_project("acme/app")
    original_shas = {world.push_commit(project, commit_time=index + 1) for index in range(420)}

    cursors = []

    def push_and_fail_later_pages(request):
        if (until := request.params.get("until")) and until not in cursors:
            cursors.append(until)
            world.force_push_branch(project, dropped_commit_count=30)
        return SERVER_ERROR if until in cursors[2:] else None

    gitlab.intercept = push_and_fail_later_pages
    shell.run_command("repository")
    assert len(cursors) == 3
    assert read_keys(shell.output_directory)["acme/app"]["commits"] == original_shas


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        FakeResponse(200, "<html>Sign in</html>"),
        FakeResponse(200, {"errors": [{"message": "Something went wrong"}]}),
        FakeResponse(200, {"data": None}),
        FakeResponse(200, {"data": {"a0": {"nodes": [None]}}}),
        FakeResponse(403, "<html>Blocked</html>"),
        FakeResponse(429, "<html>Slow down</html>"),
    ],
    ids=str,
)
def test_crawl_retries_invalid_responses(shell, tiny_gitlab, fault):
    faulted_requests = []

    def inject_fault_twice(request):
        if (
            len(tiny_gitlab.request_log) >= 5 + 3 * len(faulted_requests)
            and len(faulted_requests) < 2
            and request.is_graphql
        ):
            faulted_requests.append(request)
            return fault
        return None

    tiny_gitlab.intercept = inject_fault_twice
    shell.run_command("crawl", "--concurrency", "1")
    assert len(faulted_requests) == 2
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("substring", "fault"),
    [
        ("/tags", FakeResponse(409, {"message": "409 Conflict: Resource lock"})),
        ("/branches", FakeResponse(200, {"message": "Try again"})),
        ("/branches", FakeResponse(200, [None])),
        (":groups(sort", FakeResponse(200, {"data": {"other": None}})),
        (":issues(", FakeResponse(200, {"data": {"other": None}})),
    ],
    ids=str,
)
def test_crawl_recovers_from_one_unexpected_response(shell, tiny_gitlab, substring, fault):
    faults = [fault]
    tiny_gitlab.intercept = lambda request: (
        faults.pop() if faults and substring in request.path + request.query else None
    )
    shell.run_command("crawl")
    assert not faults
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)


@pytest.mark.parametrize("outage_seconds", [2, pytest.param(25, marks=pytest.mark.slow)])
def test_crawl_waits_for_server_during_outage(shell, tiny_gitlab, outage_seconds):
    outage_start_times = []

    def simulate_outage(request):
        if len(tiny_gitlab.request_log) == 6:
            outage_start_times.append(time.monotonic())
        return (
            FAULT_RESPONSES["502"]
            if outage_start_times and time.monotonic() < outage_start_times[0] + outage_seconds
            else None
        )

    tiny_gitlab.intercept = simulate_outage
    assert "is down" in shell.run_command("crawl").stderr
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)


def test_crawl_resumes_after_outage_exceeds_timeout(shell, tiny_gitlab):
    tiny_gitlab.intercept = lambda request: FAULT_RESPONSES["503"] if len(tiny_gitlab.request_log) > 3 else None
    assert "has been down" in shell.run_command("crawl", "--outage-minutes", "0", expected_exit_code=1).stderr
    tiny_gitlab.intercept = None
    shell.run_command("crawl")
    assert_mirror_matches_server(shell.output_directory, tiny_gitlab)


def test_crawl_exits_2_and_writes_nothing_when_host_or_token_is_invalid(shell, gitlab):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        closed_port = listener.getsockname()[1]
    assert (
        "refuses the connection"
        in shell.run_command("crawl", "--host", f"http://127.0.0.1:{closed_port}", expected_exit_code=2).stderr
    )
    assert (
        "token"
        in shell.run_command("crawl", "users", program="scrapy", GITLAB_TOKEN="wrong", expected_exit_code=2).stderr
    )
    assert (
        "secret"
        in shell.run_command("crawl", "users", "-s", "GITLAB_TOKEN=x", program="scrapy", expected_exit_code=2).stderr
    )
    assert "--host" in shell.run_command("crawl", GITLAB_HOST=None, expected_exit_code=2).stderr
    gitlab.intercept = lambda request: FakeResponse(404, "<html>Not here</html>")
    assert "like a GitLab" in shell.run_command("crawl", expected_exit_code=2).stderr
    assert not shell.output_directory.exists()


def test_crawl_does_not_follow_api_redirect_to_other_host(shell, gitlab):
    with FakeGitLab() as other_server:
        gitlab.intercept = lambda request: FakeResponse(301, "", {"Location": other_server.url + request.path})
        assert other_server.url in shell.run_command("crawl", expected_exit_code=2).stderr
    assert not other_server.request_log


def test_crawl_verifies_certificate_unless_insecure(shell, tmp_path):
    authority = CertificateAuthority(tmp_path)
    certificate_path, key_path = authority.issue_certificate("server")
    with FakeGitLab(certificate=str(certificate_path), key=str(key_path)) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        assert "--ca-file" in shell.run_command("users", expected_exit_code=2).stderr
        assert not gitlab.request_log
        shell.run_command("users", "--ca-file", authority.path)
        shell.run_command("users", "--insecure")


@pytest.mark.slow
def test_crawl_bounds_requests_when_field_causes_http_500_for_every_row(shell, gitlab):
    merge_requests = [
        gitlab.world.add_row("merge_requests", gitlab.world.ensure_project("acme/app")) for _ in range(200)
    ]
    gitlab.intercept = lambda request: SERVER_ERROR if "headPipeline" in request.query else None
    shell.run_command("crawl", "--only", "merge_requests", expected_exit_code=1)
    assert read_keys(shell.output_directory)["acme/app"]["merge_requests"] == {
        merge_request.id for merge_request in merge_requests
    }
    assert len(gitlab.request_log) < len(merge_requests)


@pytest.mark.slow
def test_crawl_keeps_field_for_other_rows_when_it_causes_http_500_for_some(shell, gitlab):
    issues = add_issues(gitlab.world, 300)
    for issue in issues[::50]:
        gitlab.world.make_field_fail(issue, "description", causes_http_500=True)
    shell.run_command("crawl", "--only", "issues", expected_exit_code=1)
    missing_fields = {key for key, issue in read_issues(shell).items() if "description" not in issue}
    assert (
        missing_fields
        == {gap["key"] for gap in read_gaps(shell.output_directory, "failed")}
        == {issue.id for issue in issues[::50]}
    )
    assert read_keys(shell.output_directory)["acme/app"]["issues"] == {issue.id for issue in issues}


def test_crawl_reports_audit_events_as_denied_for_developer(shell, gitlab):
    gitlab.world.add_row("audit_events", gitlab.world.ensure_group("acme", level=30))
    shell.run_command("crawl")
    assert [(gap["resource"], gap["reason"]) for gap in read_gaps(shell.output_directory)] == [
        ("audit_events", "denied")
    ]
    assert "audit_events" in read_keys(shell.output_directory)["acme"]


def test_crawl_stores_other_rows_when_one_id_is_null(shell, gitlab):
    pipeline = gitlab.world.add_row("pipelines", gitlab.world.ensure_project("acme/app"))
    broken_job, *jobs = (gitlab.world.add_row("jobs", pipeline) for _ in range(3))

    def replace_id_with_null(request):
        response = gitlab.build_response(request)
        return FakeResponse(
            response.status,
            json.loads(json.dumps(response.body).replace(f'"{broken_job.id}"', "null")),
            response.headers,
        )

    gitlab.intercept = replace_id_with_null
    shell.run_command("crawl", expected_exit_code=1)
    assert read_keys(shell.output_directory)["acme/app"]["jobs"] == {job.id for job in jobs}
    assert [(gap["resource"], gap["key"]) for gap in read_gaps(shell.output_directory)] == [("jobs", pipeline.id)]
