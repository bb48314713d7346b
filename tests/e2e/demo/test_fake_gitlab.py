"""The fake reproduces GitLab's behaviour, on which all end-to-end tests depend."""

import asyncio
import subprocess
import sys
from email.utils import parsedate_to_datetime

import pytest
import requests
from fakes.oracle import get_expected_keys

from copima.demo import (
    ADMIN_TOKEN,
    DROPPED_CONNECTION,
    GUEST_TOKEN,
    USER_TOKEN,
    FakeGitLab,
    FakeResponse,
    create_seeded_world,
)


@pytest.fixture
def gitlab():
    with FakeGitLab() as server:
        yield server


def post_query(gitlab, query, token=USER_TOKEN, **variables):
    body = {"query": query, "variables": variables}
    return requests.post(f"{gitlab.url}/api/graphql", json=body, headers={"PRIVATE-TOKEN": token})


def run_query(gitlab, query, token=USER_TOKEN, **variables):
    return post_query(gitlab, query, token, **variables).json()


def get_rest(gitlab, path, token=USER_TOKEN, **params):
    return requests.get(f"{gitlab.url}/api/v4/{path}", params=params, headers={"PRIVATE-TOKEN": token})


def query_project(gitlab, selection, token=USER_TOKEN):
    return run_query(gitlab, f'{{ project(fullPath: "a/app") {{ {selection} }} }}', token)


def get_node_values(connection, field):
    return [node and node[field] for node in connection["nodes"]]


def add_issues(gitlab, count):
    project = gitlab.world.ensure_project("a/app")
    return [gitlab.world.add_row("issues", project) for _ in range(count)]


def test_cursor_stays_valid_after_row_deletion_and_for_work_items(gitlab):
    issues = add_issues(gitlab, 5)
    gitlab.world.add_row("reactions", issues[2], name="tada")
    first = query_project(gitlab, "issues(first: 2, sort: CREATED_ASC) { pageInfo { endCursor } }")["data"]["project"]
    gitlab.world.delete_row(issues[1])
    args = f'(first: 1, sort: CREATED_ASC, after: "{first["issues"]["pageInfo"]["endCursor"]}")'
    widget = "widgets(onlyTypes: [AWARD_EMOJI]) { ... on WorkItemWidgetAwardEmoji { awardEmoji { nodes { name } } } }"
    response = query_project(
        gitlab,
        f"issues{args} {{ count nodes {{ iid }} }} workItems{args} {{ nodes {{ iid {widget} }} }}"
        "end: issues(last: 2, sort: CREATED_ASC) { nodes { iid } }",
    )
    assert response["data"]["project"] == {
        "issues": {"count": 4, "nodes": [{"iid": "3"}]},
        "workItems": {"nodes": [{"iid": "3", "widgets": [{"awardEmoji": {"nodes": [{"name": "tada"}]}}]}]},
        "end": {"nodes": [{"iid": "4"}, {"iid": "5"}]},
    }


def test_fully_redacted_page_is_empty_without_cursor(gitlab):
    gitlab.world.redact_rows(*add_issues(gitlab, 3)[1:])
    response = query_project(gitlab, "issues(first: 2) { count nodes { id } pageInfo { hasNextPage endCursor } }")
    assert response["data"]["project"]["issues"] == {
        "count": 3,
        "nodes": [],
        "pageInfo": {"hasNextPage": True, "endCursor": None},
    }


def test_default_arguments_omit_archived_and_include_inherited_rows(gitlab):
    world = gitlab.world
    project = world.ensure_project("a/app", archived=True)
    world.add_row("labels", project.owner, title="inherited")
    world.add_row("labels", project, title="old", archived=True)
    world.add_row("pipelines", project, source="parent_pipeline")
    world.add_row("members", project.owner)
    counts = run_query(gitlab, "{ projects { count } all: projects(archived: INCLUDE) { count } }")["data"]
    assert counts == {"projects": {"count": 0}, "all": {"count": 1}}
    response = query_project(
        gitlab,
        "labels { nodes { title } } old: labels(archived: true) { nodes { title } } pipelines { count }"
        'children: pipelines(source: "parent_pipeline") { count } projectMembers { nodes { id } }',
    )["data"]["project"]
    assert (get_node_values(response["labels"], "title"), get_node_values(response["old"], "title")) == (
        ["inherited"],
        ["old"],
    )
    assert (response["pipelines"]["count"], response["children"]["count"]) == (0, 1)
    assert get_node_values(response["projectMembers"], "id") == ["gid://gitlab/GroupMember/1"]


@pytest.mark.parametrize(
    ("selection", "score"),
    [
        ("id", 2),
        ("mergeRequests(first: 100) { nodes { iid } }", 9),
        ("mergeRequests(first: 10) { nodes { iid } }", 5),
    ],
)
def test_complexity_matches_scores_of_real_servers(gitlab, selection, score):
    gitlab.settings.max_complexity = 1
    message = f"Query has complexity of {score}, which exceeds max complexity of 1"
    assert query_project(gitlab, selection) == {"errors": [{"message": message}]}


def test_graphql_rejects_long_query_and_unknown_token(gitlab):
    assert post_query(gitlab, "{ currentUser { id } }" + " " * 10_000).status_code == 422
    assert run_query(gitlab, "{ currentUser { id } }", "wrong") == {"errors": [{"message": "Invalid token"}]}
    assert run_query(gitlab, "{ currentUser { id } }", None) == {"data": {"currentUser": None}}


def test_query_timeout_returns_partial_data(gitlab):
    add_issues(gitlab, 3)
    gitlab.settings.timeout_rows = 2
    response = query_project(gitlab, "issues { nodes { iid } }")
    assert get_node_values(response["data"]["project"]["issues"], "iid") == ["3", "2", None]
    assert [(error["message"], error["path"]) for error in response["errors"]] == [
        ("Timeout on Issue.iid", ["project", "issues", "nodes", 2, "iid"])
    ]


def test_failing_field_nulls_field_or_row_or_causes_http_500(gitlab):
    first, second = add_issues(gitlab, 2)
    gitlab.world.make_field_fail(first, "description")
    gitlab.world.make_field_fail(second, "title")
    response = query_project(gitlab, "issues { nodes { title description } }")
    assert response["data"]["project"]["issues"]["nodes"] == [None, {"title": "Issue 1", "description": None}]
    assert len(response["errors"]) == 2
    gitlab.world.make_field_fail(first, "id", causes_http_500=True)
    assert post_query(gitlab, "query($id: IssueID!) { issue(id: $id) { id } }", id=first.id).status_code == 500


def test_denied_lists_return_empty_null_or_http_403(gitlab):
    project = add_issues(gitlab, 1)[0].area
    gitlab.world.disable_feature(project, "issues")
    gitlab.world.deny_field(project, "labels")
    gitlab.world.deny_field(project, "repository")
    response = query_project(gitlab, "issues { count } labels { count } repository { empty }")
    assert response["data"]["project"] == {"issues": {"count": 0}, "labels": None, "repository": None}
    assert [error["path"] for error in response["errors"]] == [["project", "labels"]]
    assert get_rest(gitlab, "projects/a%2Fapp/repository/tags").status_code == 403
    assert get_rest(gitlab, "projects/a%2Fapp/repository/tags", ADMIN_TOKEN).json() == []


def test_old_edition_reports_unsupported_fields_and_arguments(gitlab):
    gitlab.settings.edition = "old"
    errors = run_query(gitlab, "query Q { groups { count } p: projects(archived: INCLUDE) { count } }")["errors"]
    assert [(error["path"], error["extensions"]["code"]) for error in errors] == [
        (["query Q", "groups"], "undefinedField"),
        (["query Q", "p", "archived"], "argumentNotAccepted"),
    ]
    assert len(run_query(gitlab, "{ a b c d e f g }")["errors"]) == 5
    assert get_rest(gitlab, f"groups/{gitlab.world.ensure_group('a').number}/audit_events").status_code == 404


def test_timestamp_updates_are_throttled(gitlab):
    world = gitlab.world
    world.clock.frozen_time = 1_800_000_000
    (issue,) = add_issues(gitlab, 1)
    timestamps = []
    for delay_seconds in (30, 60, 3600):
        world.clock.advance_time(delay_seconds)
        world.add_row("notes", issue)
        timestamps.append((issue["updatedAt"][11:], issue.area["lastActivityAt"][11:]))
    assert timestamps == [("08:00:00Z", "08:00:00Z"), ("08:01:30Z", "08:00:00Z"), ("09:01:30Z", "09:01:30Z")]
    assert parsedate_to_datetime(get_rest(gitlab, "version").headers["Date"]).timestamp() == world.clock.get_time()


def test_commit_list_matches_git_log_for_refs_and_ranges(gitlab):
    world, project = gitlab.world, gitlab.world.ensure_project("a/app")
    base_sha, orphaned_sha = world.push_commit(project), world.push_commit(project)
    project["git"].internal_refs["refs/keep-around/1"] = orphaned_sha
    new_sha = world.force_push_branch(project)

    def list_commit_ids(**params):
        return [commit["id"] for commit in get_rest(gitlab, "projects/1/repository/commits", **params).json()]

    assert list_commit_ids() == [new_sha, base_sha]
    assert list_commit_ids(all="true") == [base_sha, orphaned_sha, new_sha]
    assert list_commit_ids(ref_name=f"{orphaned_sha}..{new_sha}") == [new_sha]
    assert list_commit_ids(ref_name=f"{'0' * 40}..{new_sha}") == []
    assert "X-Total" not in get_rest(gitlab, "projects/1/repository/commits").headers
    assert get_expected_keys(gitlab)["a/app"]["commits"] == {base_sha, new_sha}


def test_link_header_keeps_prefix_and_uses_link_origin():
    with FakeGitLab(prefix="/gitlab", link_origin="http://127.0.0.1:1") as gitlab:
        gitlab.world.push_commit(gitlab.world.ensure_project("a/app"), files={"src/a.py": b"", "src/b.py": b""})
        first = get_rest(gitlab, "projects/1/repository/tree", recursive="true", pagination="keyset", per_page=2)
        origin, _, path = first.links["next"]["url"].partition("/gitlab/api/v4/")
        assert origin == "http://127.0.0.1:1"
        assert [entry["path"] for entry in first.json() + get_rest(gitlab, path).json()] == [
            "src",
            "src/a.py",
            "src/b.py",
        ]


def test_rate_limit_returns_429_when_window_is_exhausted(gitlab):
    gitlab.settings.rate_limit, gitlab.world.clock.frozen_time = 2, 6015
    responses = [get_rest(gitlab, "version") for _ in range(3)]
    assert [(response.status_code, response.headers["RateLimit-Remaining"]) for response in responses] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    assert responses[-1].headers["Retry-After"] == "45"


@pytest.mark.parametrize("fault", ["drop", "cut"])
def test_connection_fault_raises_client_error(gitlab, fault):
    gitlab.settings.faults, gitlab.settings.fault_kinds = 1, [fault]
    with pytest.raises((requests.ConnectionError, requests.exceptions.ChunkedEncodingError)):
        get_rest(gitlab, "version")


def test_interceptor_replaces_drops_or_forwards_request(gitlab):
    async def intercept_request(request):
        await asyncio.sleep(0)
        return {"/api/v4/user": FakeResponse(200, "<html>Sign in</html>"), "/api/v4/users": DROPPED_CONNECTION}.get(
            request.path
        )

    gitlab.intercept = intercept_request
    assert get_rest(gitlab, "user").text == "<html>Sign in</html>"
    with pytest.raises(requests.ConnectionError):
        get_rest(gitlab, "users")
    gitlab.stop()
    assert get_rest(gitlab.start(), "version").json()["enterprise"]
    assert [request.status for request in gitlab.request_log] == [200, 0, 200]


@pytest.mark.parametrize("token", [USER_TOKEN, GUEST_TOKEN, ADMIN_TOKEN, None])
def test_oracle_keys_match_graphql_response(token):
    threads = "(first: 30) { nodes { id notes { nodes { id } } } }"
    query = f"""{{ projects(archived: INCLUDE, first: 10) {{ nodes {{
        id fullPath issues{threads} merge_requests: mergeRequests{threads} }} }} }}"""
    with FakeGitLab(create_seeded_world("tiny"), max_complexity=1000) as gitlab:
        expected, projects = get_expected_keys(gitlab, token), run_query(gitlab, query, token)["data"]["projects"]
    assert set(get_node_values(projects, "id")) == expected[""]["projects"]
    assert len(projects["nodes"]) == (6 if token in (USER_TOKEN, ADMIN_TOKEN) else 4)
    for project in projects["nodes"]:
        served_keys = {
            resource: set(get_node_values(project[resource], "id")) for resource in ("issues", "merge_requests")
        }
        all_threads = project["issues"]["nodes"] + project["merge_requests"]["nodes"]
        served_keys["notes"] = {note for thread in all_threads for note in get_node_values(thread["notes"], "id")}
        assert served_keys == {resource: expected[project["fullPath"]].get(resource, set()) for resource in served_keys}


def test_transfer_and_deletion_apply_to_descendants(gitlab):
    (issue,) = add_issues(gitlab, 1)
    gitlab.world.transfer_area(gitlab.world.ensure_group("a"), gitlab.world.ensure_group("b"))
    gitlab.world.rename_area(issue.area, "new")
    assert get_expected_keys(gitlab)["b/a/new"]["issues"] == {issue.id}
    gitlab.world.delete_row(gitlab.world.ensure_group("b"))
    assert list(get_expected_keys(gitlab)) == [""]


def test_user_deletion_reassigns_rows_to_ghost_user(gitlab):
    gitlab.world.add_row("issues", gitlab.world.ensure_project("a/app"), author=gitlab.world.guest)
    gitlab.world.delete_row(gitlab.world.guest)
    issues = query_project(gitlab, "issues { nodes { author { username } } }")["data"]["project"]["issues"]
    assert get_node_values(issues, "author") == [{"username": "ghost"}]


def test_tiny_instance_includes_edge_cases():
    world = create_seeded_world("tiny")
    for resource, field in [("notes", "position"), ("notes", "resolved"), ("notes", "awardEmoji"), ("jobs", "retried")]:
        assert any(row[field] for row in world.get_rows(resource)), field
    for resource, field in [("pipelines", "child"), ("labels", "archived"), ("projects", "archived")]:
        assert any(row[field] for row in world.get_rows(resource)), resource
    assert any(not project["git"].commits for project in world.get_rows("projects"))


def test_demo_module_serves_requested_edition():
    command = [sys.executable, "-m", "copima.demo", "--size", "tiny", "--edition", "ce"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            response = requests.get(f"{server.stdout.readline().strip()}/api/v4/version?private_token={USER_TOKEN}")
        finally:
            server.terminate()
    assert response.json()["version"] == "18.8.0"
