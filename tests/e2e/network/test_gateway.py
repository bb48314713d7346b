"""Only GitLab's own error may be stored as "denied" or "absent"."""

import json
import time
from functools import partial

import pytest
from fakes.oauth import CLIENT_ID, OAuthProvider
from fakes.oracle import get_expected_keys
from fakes.proxies import GITLAB_HEADERS, Gateway
from fault_injection import limit_file_size
from harness import read_gaps, read_keys

from copima.demo import USER_TOKEN, FakeResponse
from copima.gitlab.http import ApiRequest
from copima.network.origin import GITLAB, Origin, ResponseVerifier

FORBIDDEN = (403, {"message": "Forbidden"})
# This gateway response has the same body as GitLab's.
IDENTICAL_FORBIDDEN = (403, {"message": "403 Forbidden"})
RUNTIME_HEADER = {"X-Runtime": "0.01"}
slow = pytest.mark.slow


@pytest.fixture
def tiny_gateway(shell, tiny_gitlab):
    with Gateway(tiny_gitlab) as server:
        shell.set_server(server, USER_TOKEN)
        yield server


def block_requests(gateway, response, after_count, seconds):
    """Make `gateway` send `response` to all requests for `seconds`, starting after request number `after_count`."""
    start_times = []

    def intercept_request(request):
        if len(gateway.log) > after_count and not start_times:
            start_times.append(time.monotonic())
        return start_times and time.monotonic() < start_times[0] + seconds and response

    gateway.intercept = intercept_request


def count_health_checks(gitlab):
    return sum(call.query == "{currentUser{id}}" for call in gitlab.request_log)


@pytest.mark.parametrize(
    ("server_headers", "status", "body", "headers", "expected_origin"),
    [
        (GITLAB_HEADERS, 403, {"message": "403 Forbidden"}, GITLAB_HEADERS, Origin.CERTAIN),
        (GITLAB_HEADERS, 403, {"message": "403 Forbidden"}, {}, Origin.GATEWAY),
        (GITLAB_HEADERS, 403, {"message": "Not licensed"}, GITLAB_HEADERS, Origin.UNVERIFIED),
        (GITLAB_HEADERS, 400, {"error": "ref_name is invalid"}, {}, Origin.GATEWAY),
        (GITLAB_HEADERS, 200, [], {}, Origin.GATEWAY),
        (GITLAB_HEADERS, 200, [], GITLAB_HEADERS, None),
        (RUNTIME_HEADER, 403, {"message": "403 Forbidden"}, RUNTIME_HEADER, Origin.PROBABLE),
        (RUNTIME_HEADER, 403, {"message": "Forbidden"}, RUNTIME_HEADER, Origin.GATEWAY),
        ({}, 404, {"message": "404 Project Not Found"}, {}, Origin.PROBABLE),
        ({}, 404, {"error": "404 Not Found"}, {}, Origin.UNVERIFIED),
        ({}, 404, {"message": "no Route matched with those values"}, {}, Origin.GATEWAY),
        ({}, 401, {"message": "Unauthorized"}, {}, Origin.GATEWAY),
        ({}, 200, {"message": "Maintenance"}, {}, Origin.GATEWAY),
        ({}, 301, {}, {"location": "https://sso.example/login"}, Origin.GATEWAY),
        ({}, 301, {}, {"location": "https://gitlab.example/api/v4/projects/1"}, Origin.UNVERIFIED),
        ({}, 429, {}, {}, None),
    ],
)
def test_verifier_classifies_response_and_hides_gateway_status(server_headers, status, body, headers, expected_origin):
    verifier, request = ResponseVerifier(GITLAB), ApiRequest("/api/v4/projects/a", may_have_moved=True)
    server_headers, headers = ({k.lower(): v for k, v in each.items()} for each in (server_headers, headers))
    verifier.parse_response(ApiRequest("/api/graphql", {}), 200, b'{"data": {}}', server_headers, 0)
    response, origin = verifier.parse_response(request, status, json.dumps(body).encode(), headers, 0)
    assert origin is expected_origin
    assert response.status == (0 if origin is Origin.GATEWAY else status)


def test_crawl_stores_no_denial_and_resumes_when_gateway_rejects_everything(shell, tiny_gitlab, tiny_gateway):
    block_requests(tiny_gateway, FORBIDDEN, after_count=10, seconds=3600)
    error_output = shell.run_command("crawl", "--outage-minutes", "0", expected_exit_code=1).stderr
    assert "has been down" in error_output and "a proxy or gateway responded with HTTP 403: Forbidden" in error_output
    assert not [gap for gap in read_gaps(shell.output_directory) if "Forbidden" in gap["detail"]]
    tiny_gateway.intercept = None
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == get_expected_keys(tiny_gitlab)


@pytest.mark.parametrize(
    ("response", "upstream_headers"),
    [
        (IDENTICAL_FORBIDDEN, {}),
        pytest.param((*IDENTICAL_FORBIDDEN, RUNTIME_HEADER), RUNTIME_HEADER, marks=slow),
        pytest.param((404, {"error": "404 Not Found"}), {}, marks=slow),
        pytest.param((401, {"message": "401 Unauthorized"}), GITLAB_HEADERS, marks=slow),
        pytest.param((400, {"message": "Bad Request"}), {}, marks=slow),
        pytest.param((200, []), GITLAB_HEADERS, marks=slow),
        pytest.param((302, "", {"Location": "/login"}), {}, marks=slow),
    ],
    ids=str,
)
def test_crawl_is_complete_when_gateway_rejects_temporarily(
    shell, tiny_gitlab, tiny_gateway, response, upstream_headers
):
    tiny_gateway.upstream_headers = upstream_headers
    block_requests(tiny_gateway, response, after_count=12, seconds=1.5)
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == get_expected_keys(tiny_gitlab)


def test_crawl_repeats_request_when_single_error_is_unverified(shell, gitlab, gateway):
    gitlab.world.push_commit(gitlab.world.ensure_project("acme/app"))
    gateway.upstream_headers, responses = {}, [IDENTICAL_FORBIDDEN]
    gateway.intercept = lambda request: "/branches" in request.target and responses and responses.pop()
    shell.run_command("repository")
    assert not responses and read_keys(shell.output_directory)["acme/app"]["branches"] == {"main"}


@slow
def test_crawl_stores_failed_gaps_when_gateway_blocks_some_paths(shell, gitlab, gateway):
    project = gitlab.world.ensure_project("acme/app")
    gitlab.world.push_commit(project)
    gitlab.world.add_row("jobs", gitlab.world.add_row("pipelines", project), artifacts=b"archive")
    responses = {"/tree": IDENTICAL_FORBIDDEN, "/artifacts": (404, {"message": "404 Not Found"})}
    gateway.intercept = lambda request: next((responses[path] for path in responses if path in request.target), None)
    shell.run_command("crawl", "--with", "artifacts", expected_exit_code=1)
    failed_gaps = read_gaps(shell.output_directory, "failed")
    assert {"tree", "artifacts"} == {gap["resource"] for gap in failed_gaps}
    assert all("a proxy or gateway" in gap["detail"] for gap in failed_gaps)
    gateway.intercept = None
    shell.run_command("crawl", "--with", "artifacts", "--retry-failed")
    assert {"tree", "artifacts"} <= read_keys(shell.output_directory)["acme/app"].keys()


@pytest.mark.parametrize("upstream_headers", [GITLAB_HEADERS, pytest.param(RUNTIME_HEADER, marks=slow)], ids=str)
def test_crawl_stores_denials_with_few_health_checks(shell, gitlab, gateway, upstream_headers):
    gateway.upstream_headers = upstream_headers
    for index in range(30):
        project = gitlab.world.ensure_project(f"acme/app{index}")
        gitlab.world.push_commit(project)
        gitlab.world.deny_field(project, "repository")
    shell.run_command("repository")
    denied_paths = [call.path for call in gitlab.request_log if call.status == 403]
    assert len({gap["fullPath"] for gap in read_gaps(shell.output_directory, "denied")}) == 30
    assert len(denied_paths) == len(set(denied_paths)) >= 30
    assert count_health_checks(gitlab) <= 5


def test_crawl_stops_without_denials_when_account_is_blocked(shell, tiny_gitlab):
    blocked_reply = FakeResponse(403, {"message": "403 Forbidden - Your account has been blocked."})
    tiny_gitlab.intercept = lambda call: blocked_reply if len(tiny_gitlab.request_log) > 12 else None
    assert "Your account has been blocked" in shell.run_command("crawl", expected_exit_code=2).stderr
    assert not [gap for gap in read_gaps(shell.output_directory) if "blocked" in gap["detail"]]


@slow
def test_refresh_waits_when_gateway_rejects_everything(shell, gitlab, gateway):
    oauth = gitlab.intercept = OAuthProvider(gitlab.world)
    token, refresh_token = oauth.issue_tokens()
    oauth.expire_tokens()
    block_requests(gateway, FORBIDDEN, after_count=1, seconds=1)
    shell.run_command("areas", GITLAB_TOKEN=token, GITLAB_REFRESH_TOKEN=refresh_token, COPIMA_OAUTH_CLIENT_ID=CLIENT_ID)
    assert sum(request.target == "/oauth/token" for request in gateway.log) > 1 == oauth.refresh_count


def test_portal_keeps_file_when_gateway_rejects_rest_requests(shell, gitlab, gateway):
    gitlab.world.push_commit(gitlab.world.ensure_project("acme/app", topics=["inner-source"]))
    shell.run_command("portal")
    portal_file = shell.output_directory.parent / "repos.json"
    expected_content = portal_file.read_bytes()
    gateway.upstream_headers = {}
    gateway.log.clear()
    gateway.intercept = lambda request: any("/commits" in each.target for each in gateway.log) and IDENTICAL_FORBIDDEN
    assert "has been down" in shell.run_command("portal", "--outage-minutes", "0", expected_exit_code=1).stderr
    assert portal_file.read_bytes() == expected_content


def test_download_stops_crawl_without_traceback_when_disk_is_full(shell, gitlab):
    pipeline = gitlab.world.add_row("pipelines", gitlab.world.ensure_project("acme/app"))
    gitlab.world.add_row("jobs", pipeline, artifacts=bytes(9_000_000))
    result = shell.run_command(
        "crawl", "--with", "artifacts", expected_exit_code=1, setup_function=partial(limit_file_size, 8_000_000)
    )
    assert "Cannot write to" in result.stderr
    assert sum(call.path.endswith("/artifacts") for call in gitlab.request_log) == 1
