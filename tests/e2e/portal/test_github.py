import math
import time

import pytest
from e2e.portal.support import METADATA_KEY, override_constant
from fakes.github import GITHUB_TOKEN, compress_reply

from copima.demo import USER_TOKEN, FakeResponse
from copima.portal.github_api import GitHubApi

DAY = 86400
DISABLE_RETRY_DELAYS = override_constant("portal.github_activity.RETRY_DELAYS_SECONDS", (0, 0))


def is_search(call):
    return call.path.endswith("/search/repositories")


def test_github_entry_has_exactly_expected_fields(portal, github):
    files = {"docs/CONTRIBUTING.md": b"", ".github/contributing.adoc": b"", "CONTRIBUTING/x": b""}
    files["innersource.json"] = b'{"language": "Zig", "logo": "/logo.png", "motivation": "Short"}'
    license_info = {"key": "mit", "name": "MIT License", "spdx_id": "MIT"}
    dates = dict.fromkeys(("created_at", "updated_at", "pushed_at"), "2020-01-01T00:00:00Z")
    counts = {"stargazers_count": 9, "forks_count": 1, "open_issues_count": 5}
    commits = [time.time() - 2 * DAY]
    github.add_repository(
        "o/app", files, commits=commits, subscribers=4, language="C", license=license_info, **dates, **counts
    )
    assert portal()["o/app"] == dates | counts | {
        "id": 1,
        "name": "app",
        "full_name": "o/app",
        "html_url": "https://github.example.com/o/app",
        "description": None,
        "watchers_count": 9,
        "language": "Zig",
        "license": license_info,
        "default_branch": "main",
        "owner": {"login": "o", "avatar_url": "https://github.example.com/avatars/o"},
        METADATA_KEY: {
            "language": "Zig",
            "logo": "https://github.example.com/o/app/raw/main/logo.png",
            "motivation": "Short",
            "guidelines": ".github/contributing.adoc",
            "topics": ["inner-source"],
            "participation": [0] * 51 + [1],
            "score": 113,
        },
    }


def test_github_results_follow_topic_org_and_visibility_filters(portal, github):
    github.add_repository("o/fork", fork=True)
    github.add_repository("o/internal", visibility="internal")
    github.add_repository("o/secret", visibility="private")
    github.add_repository("o/archived", archived=True)
    github.add_repository("p/both", topics=["inner-source", "shared"])
    github.add_repository("q/other", topics=["shared"])
    assert set(portal()) == {"o/fork", "o/internal", "p/both"}
    extra_arguments = ("--topic", "inner-source", "--topic", "Shared", "--include-archived", "--visibility", "public")
    assert set(portal(*extra_arguments, "--org", "o", "--org", f"{github.url}/q/")) == {
        "o/fork",
        "o/archived",
        "q/other",
    }


@pytest.mark.slow
@pytest.mark.parametrize("pending_count", [0, 1])
def test_github_search_needs_about_one_request_per_repository_above_result_limit(portal, github, pending_count):
    for index in range(2300):
        github.add_repository(f"o/r{index}", pending_response_count=pending_count)
    entries = portal()
    assert len(entries) == 2300 and all("participation" in entry[METADATA_KEY] for entry in entries.values())
    assert len(github.request_log) <= 1.1 * 2300


def test_github_search_splits_time_range_down_to_seconds(portal, github):
    for index in range(1010):
        github.add_repository(f"o/r{index}", {}, created_at=f"2024-05-05T12:00:0{index % 2}Z")
    assert len(portal()) == 1010


def test_github_counts_commits_by_graphql_when_statistics_are_pending(portal, github):
    recent = time.time() - 2 * DAY
    for index in range(100):
        github.add_repository(
            f"o/r{index}", pending_response_count=1, commits=[recent] * (101 if index == 0 else 3), merges=[recent]
        )
    entries = portal(setup_function=DISABLE_RETRY_DELAYS)
    assert [entries[name][METADATA_KEY]["participation"][-1] for name in ("o/r0", "o/r1")] == [101, 3]
    assert len(github.request_log) <= 110


def test_github_entry_lacks_only_chart_when_statistics_are_unavailable(portal, github):
    replies = {
        "none": FakeResponse(204, b""),
        "bare": FakeResponse(body={"all": []}),
        "conflict": FakeResponse(409, {"message": "Empty"}),
    }
    replies["moved"] = FakeResponse(301, b"", {"Location": f"{github.url}/api/v3/repositories/4"})
    for name in replies:
        github.add_repository(f"o/{name}")
    github.add_repository("o/late", pending_response_count=2)
    github.add_repository("o/never", pending_response_count=math.inf)
    github.add_repository("o/empty", {})
    github.intercept = lambda call: replies.get(call.path.split("/")[-3]) if "/stats/" in call.path else None
    entries = portal(setup_function=DISABLE_RETRY_DELAYS)
    assert len(entries) == 7
    assert {name for name, entry in entries.items() if "participation" in entry[METADATA_KEY]} == {"o/late", "o/empty"}
    assert "o/never on" in portal.error_output and "warnings: 2" in portal.error_output


def test_github_search_is_split_when_results_are_incomplete(portal, github):
    def truncate_large_results(call):
        if is_search(call) and (reply := github.build_response(call)).body["total_count"] > 2:
            return FakeResponse(body={"total_count": 1, "incomplete_results": True, "items": reply.body["items"][:1]})
        return None

    for year in (2009, 2012, 2024):
        github.add_repository(f"o/r{year}", created_at=f"{year}-01-01T00:00:00Z")
    github.intercept = truncate_large_results
    assert len(portal()) == 3


def test_portal_keeps_file_when_github_search_is_always_incomplete(portal, github):
    incomplete_page = {"total_count": 1, "incomplete_results": True, "items": [github.add_repository("o/app").item]}
    github.intercept = lambda call: FakeResponse(body=incomplete_page) if is_search(call) else None
    assert "incomplete results" in portal.run_and_expect_failure()


def test_github_search_finds_result_that_moves_between_pages(portal, github):
    def shift_second_page(call):
        if is_search(call) and call.params["page"] == "2" and "created" not in call.params["q"]:
            reply = github.build_response(call)
            reply.body["items"][0] = github.repositories["o/r0"].item
            return reply
        return None

    for index in range(102):
        github.add_repository(f"o/r{index}", {})
    github.intercept = shift_second_page
    assert len(portal()) == 102


def test_portal_waits_for_github_rate_limits(portal, github):
    def get_exhausted_headers():
        return {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 1)}

    secondary_limit = {"message": "You have exceeded a secondary rate limit."}
    reply_factories = {
        "repositories": [lambda: FakeResponse(403, {"message": "API rate limit exceeded"}, get_exhausted_headers())],
        "graphql": [
            lambda: compress_reply(
                FakeResponse(
                    200, {"errors": [{"type": "RATE_LIMITED", "message": "Too many"}]}, get_exhausted_headers()
                )
            ),
            lambda: compress_reply(FakeResponse(200, {"errors": [secondary_limit]})),
        ],
        "participation": [
            lambda: compress_reply(FakeResponse(403, secondary_limit)),
            lambda: FakeResponse(429, b"", {"Retry-After": "0"}),
        ],
    }
    github.intercept = lambda call: (
        pending.pop()() if (pending := reply_factories.get(call.path.rpartition("/")[2])) else None
    )
    github.add_repository("o/app", {"CONTRIBUTING.md": b""}, description="RATE_LIMITED by a rate limit")
    entries = portal(setup_function=override_constant("middlewares.github.INITIAL_BACKOFF_SECONDS", 0.05))
    assert {"guidelines", "participation"} <= entries["o/app"][METADATA_KEY].keys()
    assert len(github.request_log) == 8 and "warnings: 0" in portal.error_output


def test_portal_backs_off_on_secondary_limit_and_writes_nothing_when_interrupted(shell, github):
    github.intercept = lambda call: compress_reply(
        FakeResponse(403, {"message": "You have exceeded a secondary rate limit."})
    )
    process = shell.start_command("portal")
    while process.process.is_alive() and not github.request_log:
        time.sleep(0.02)
    time.sleep(1.2)
    process.send_signal(2)
    result = process.wait()
    assert (result.exit_code, len(github.request_log)) == (130, 1)
    assert "waiting 59 s" in result.stderr or "waiting 60 s" in result.stderr
    assert not list(shell.working_directory.iterdir())


def test_github_batch_is_split_on_timeout_and_deleted_repository_is_excluded(portal, github):
    def intercept_call(call):
        ids = call.variables.get("ids", [])
        if len(ids) > 3:
            return FakeResponse(504, "<html>Timeout</html>")
        if "R_1" in ids:
            reply = github.build_response(call)
            reply.body["data"]["nodes"][0] = None
            reply.body["errors"] = [{"type": "NOT_FOUND", "path": ["nodes", 0], "message": "Could not resolve"}]
            return reply
        return None

    for index in range(6):
        github.add_repository(f"o/r{index}", {"CONTRIBUTING.md": b""})
    github.intercept = intercept_call
    entries = portal()
    assert (
        "o/r0" not in entries
        and [entry[METADATA_KEY]["guidelines"] for entry in entries.values()] == ["CONTRIBUTING.md"] * 5
    )


def test_portal_sends_each_token_only_to_its_host_and_redacts_both(portal, gitlab, project, github):
    project("a/app", description=f"Pasted {GITHUB_TOKEN}")
    github.add_repository("a/hub", description=f"Pasted {USER_TOKEN} {GITHUB_TOKEN}")
    assert [entry["id"] for _, entry in sorted(portal().items())] == ["gitlab-gitlab-example-com-1", 1]
    assert {call.token for call in gitlab.request_log} == {USER_TOKEN}
    assert {call.token for call in github.request_log} == {GITHUB_TOKEN}
    assert not any(token in portal.path.read_text() + portal.error_output for token in (USER_TOKEN, GITHUB_TOKEN))
    gitlab.request_log.clear()
    assert set(portal("--source", "github")) == {"a/hub"} and not gitlab.request_log


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_message"),
    [
        ((), {"GITHUB_TOKEN": "revoked-token"}, "Set GITHUB_TOKEN to a valid one"),
        ((), {"GITHUB_TOKEN": None}, "Set GITHUB_TOKEN"),
        (("--org", "typo"), {}, "Check --org"),
        (("--org", "o is:private"), {}, "--org takes"),
        (("--topic", "x is:private"), {}, "letters, digits and hyphens"),
        (("--org", "o"), {"COPIMA_GITHUB": None}, "Add --github"),
        (("--to", "repos.json/x"), {}, "not a writable directory"),
    ],
)
def test_portal_keeps_file_when_github_option_is_invalid(
    portal, project, github, arguments, variables, expected_message
):
    project("a/app")
    github.add_repository("o/app")
    assert expected_message in portal.run_and_expect_failure(*arguments, expected_exit_code=2, **variables)


def test_portal_reports_github_redirect_without_following_it(portal, github):
    github.intercept = lambda call: FakeResponse(302, b"", {"Location": f"{github.url}/login?next=1"})
    assert "pass it with --github" in portal.run_and_expect_failure(expected_exit_code=2)
    assert len(github.request_log) == 1


@pytest.mark.parametrize(
    ("url", "rest_url", "graphql_url"),
    [
        ("https://github.com", "https://api.github.com", "https://api.github.com/graphql"),
        ("https://one.ghe.com", "https://api.one.ghe.com", "https://api.one.ghe.com/graphql"),
        ("https://git.example.org", "https://git.example.org/api/v3", "https://git.example.org/api/graphql"),
    ],
)
def test_github_api_urls_match_deployment_type(url, rest_url, graphql_url):
    assert (GitHubApi.from_url(url).rest_url, GitHubApi.from_url(url).graphql_url) == (rest_url, graphql_url)


def test_github_entries_are_complete_despite_transient_errors(portal, github):
    for index in range(30):
        github.add_repository(f"o/r{index}", {"CONTRIBUTING.md": b""})
    github.settings.faults, github.settings.fault_kinds = 0.15, ("502", "503", "drop", "cut")
    entries = portal()
    assert [len({"guidelines", "participation"} & entry[METADATA_KEY].keys()) for entry in entries.values()] == [2] * 30


@pytest.mark.slow
def test_portal_keeps_file_when_github_goes_down(portal, github):
    github.add_repository("o/app")
    github.intercept = lambda call: None if is_search(call) else FakeResponse(503, "<html>Down</html>")
    assert "has been down" in portal.run_and_expect_failure("--outage-minutes", "0")


@pytest.fixture
def ten_repositories(github):
    return [github.add_repository(f"o/r{index}").item["full_name"] for index in range(10)]


@pytest.mark.parametrize(
    ("total_count", "headers", "exit_code", "expected_message"),
    [
        (2, {"X-GitHub-SSO": "partial-results; organizations=21955855"}, 2, "lacks SAML authorisation"),
        (10, {}, 1, "did not return 8 of 10"),
    ],
)
def test_portal_keeps_file_when_search_result_is_partial(
    portal, github, ten_repositories, total_count, headers, exit_code, expected_message
):
    github.unindexed_names = set(ten_repositories[2:])
    github.intercept = lambda call: (
        FakeResponse(200, github.build_response(call).body | {"total_count": total_count}, headers)
        if is_search(call)
        else None
    )
    assert expected_message in portal.run_and_expect_failure(expected_exit_code=exit_code)


def test_portal_checks_previous_entries_when_search_omits_them(portal, shell, github, ten_repositories):
    portal()
    github.unindexed_names = set(ten_repositories[2:])
    github.repositories["o/r9"].item["topics"] = []
    assert set(portal()) == set(ten_repositories[:9])
    assert "Removed 1 of the previous 10 entries: o/r9" in portal.error_output
    expected_content = portal.path.read_bytes()
    for full_name in ten_repositories[2:]:
        del github.repositories[full_name]
    assert "did not return 7 of 9" in shell.run_command("portal", expected_exit_code=1).stderr
    assert portal.path.read_bytes() == expected_content


def test_portal_keeps_file_when_most_repositories_are_not_found(portal, github, ten_repositories):
    def hide_repositories(call):
        if "ids" not in call.variables:
            return None
        reply = github.build_response(call)
        reply.body["data"]["nodes"][2:] = [None] * 8
        reply.body["errors"] = [{"type": "NOT_FOUND", "path": ["nodes", index]} for index in range(2, 10)]
        return reply

    github.intercept = hide_repositories
    assert "did not return 8 of 10" in portal.run_and_expect_failure()


@pytest.mark.parametrize(
    "status", [401, pytest.param(403, marks=pytest.mark.slow), pytest.param(404, marks=pytest.mark.slow)]
)
def test_portal_keeps_file_when_gateway_blocks_github(portal, github, status):
    github.add_repository("o/app")
    github.intercept = lambda call: (
        FakeResponse(status, {"message": "Blocked"}) if len(github.request_log) > 2 else None
    )
    assert "a proxy or gateway responded" in portal.run_and_expect_failure("--outage-minutes", "0")


@pytest.mark.slow
def test_portal_keeps_file_when_split_search_returns_fewer_results_than_counted(portal, github):
    for index in range(1010):
        github.add_repository(f"o/r{index}", {}, created_at=f"{2024 if index % 2 else 2099}-01-01T00:00:00Z")
    # Half are outside every time range, and 50 of those are on the first page of the unsplit query.
    assert "did not return 455 of 1010" in portal.run_and_expect_failure()
