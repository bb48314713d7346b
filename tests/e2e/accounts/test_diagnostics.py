import json
from datetime import UTC, datetime, timedelta

import pytest

from copima.demo import ADMIN_TOKEN, FAULT_RESPONSES, USER_TOKEN, FakeResponse

TOKEN_INFO_PATH = "/api/v4/personal_access_tokens/self"
GRANULAR_SCOPE_REPLY = FakeResponse(403, {"error": "insufficient_granular_scope"})
TOMORROW = (datetime.now(UTC) + timedelta(1)).date().isoformat()


def run_checks(shell, *arguments, **options):
    return {row["check"]: row for row in json.loads(shell.run_command("test", "--json", *arguments, **options).stdout)}


def test_all_checks_pass_when_configuration_is_valid(shell, gitlab):
    gitlab.settings.rate_limit = 600
    lines = shell.run_command("test").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 8
    for expected_text in ("user1 (from $GITLAB_TOKEN)", "read_api", "never", "18.8.0-ee", "Enterprise", "600 a minute"):
        assert expected_text in "\n".join(lines)


@pytest.mark.parametrize(
    ("path", "reply", "check", "status", "expected_text"),
    [
        ("", FakeResponse(200, "<html>Welcome</html>"), "host", "failed", "does not respond like a GitLab"),
        ("", FakeResponse(302, "", {"Location": "/sso?secret"}), "host", "failed", "redirects to /sso,"),
        ("", FAULT_RESPONSES["502"], "host", "failed", "Try again later"),
        ("", FAULT_RESPONSES["429"], "rate limit", "failed", "Wait 1 s"),
        ("", FakeResponse(401, {"message": f"401 bad {USER_TOKEN}"}), "token", "failed", "personal_access_tokens"),
        ("", FakeResponse(403, {"message": "403 Forbidden - blocked"}), "token", "failed", "blocked"),
        (TOKEN_INFO_PATH, FakeResponse(200, {"scopes": ["read_user"]}), "scopes", "failed", "needs read_api"),
        (TOKEN_INFO_PATH, FakeResponse(200, {"scopes": ["api"]}), "scopes", "warning", "can write"),
        (TOKEN_INFO_PATH, FakeResponse(200, {"expires_at": TOMORROW}), "expiry", "warning", TOMORROW),
        (TOKEN_INFO_PATH, FakeResponse(404, {}), "expiry", "ok", "not reported"),
        (TOKEN_INFO_PATH, FakeResponse(200, {"scopes": ["granular"]}), "scopes", "warning", "fine-grained token"),
        (TOKEN_INFO_PATH, GRANULAR_SCOPE_REPLY, "scopes", "warning", "fine-grained token"),
        ("/api/v4/user", GRANULAR_SCOPE_REPLY, "scopes", "warning", "fine-grained token"),
        ("/api/graphql", FakeResponse(403, "<html>Blocked</html>"), "scopes", "failed", "allow /api/graphql"),
        ("/api/v4/version", FakeResponse(200, {"version": "15.3.0"}), "edition", "ok", "Community"),
    ],
)
def test_error_is_reported_under_matching_check(shell, gitlab, path, reply, check, status, expected_text):
    gitlab.intercept = lambda call: reply if path in ("", call.path) else None
    results = run_checks(shell, expected_exit_code=2 if status == "failed" else 0)
    assert results[check]["status"] == status and expected_text in results[check]["detail"]
    assert not [name for name, row in results.items() if row["status"] == "failed" and name != check]
    assert USER_TOKEN not in str(results)


def test_checks_name_missing_host_token_or_server(shell, gitlab):
    assert "--host" in run_checks(shell, expected_exit_code=2, GITLAB_HOST=None)["host"]["detail"]
    assert "copima auth" in run_checks(shell, expected_exit_code=2, GITLAB_TOKEN=None)["token"]["detail"]
    gitlab.stop()
    assert "refuses the connection" in run_checks(shell, expected_exit_code=2)["host"]["detail"]


@pytest.mark.slow
def test_certificate_check_fails_without_sending_token_when_ca_is_unknown(shell, tls_gitlab):
    shell.set_server(tls_gitlab, USER_TOKEN)
    assert "--ca-file" in run_checks(shell, expected_exit_code=2)["certificate"]["detail"]
    assert (
        "Cannot load --ca-file"
        in run_checks(shell, "--ca-file", "absent.pem", expected_exit_code=2)["certificate"]["detail"]
    )
    assert not tls_gitlab.request_log
    assert run_checks(shell, "--ca-file", tls_gitlab.ca_file)["certificate"]["status"] == "ok"
    assert run_checks(shell, "--insecure")["certificate"]["status"] == "warning"


def test_expiry_check_warns_when_refresh_token_is_missing(shell, gitlab, enable_oauth):
    enable_oauth(gitlab)
    assert run_checks(shell)["expiry"]["status"] == "ok"
    assert "no refresh token" in run_checks(shell, GITLAB_REFRESH_TOKEN=None)["expiry"]["detail"]


def test_checks_pass_when_token_expires_between_requests(shell, gitlab, enable_oauth):
    enable_oauth(gitlab, max_uses=2)
    assert {row["status"] for row in run_checks(shell).values()} == {"ok"}


@pytest.mark.parametrize(
    ("scopes", "admin_route_status", "expected_status"),
    [(["read_api"], 403, "warning"), (["read_api"], 200, "ok"), (["read_api", "admin_mode"], 403, "ok")],
)
def test_scopes_check_names_admin_mode_when_scope_is_missing(
    shell, gitlab, scopes, admin_route_status, expected_status
):
    replies = {
        TOKEN_INFO_PATH: FakeResponse(200, {"scopes": scopes}),
        "/api/v4/application/appearance": FakeResponse(admin_route_status, {"message": "403 Forbidden", "title": ""}),
    }
    gitlab.intercept = lambda call: replies.get(call.path)
    result = run_checks(shell, GITLAB_TOKEN=ADMIN_TOKEN)["scopes"]
    assert result["status"] == expected_status
    assert ("lacks the admin_mode scope" in result["detail"]) == (expected_status == "warning")


@pytest.mark.parametrize(
    "variables",
    [{"GITLAB_TOKEN": "glcbt-64_" + "x" * 20}, {"GITLAB_TOKEN": "64_abcdefgh", "CI_JOB_TOKEN": "64_abcdefgh"}],
)
def test_commands_identify_ci_job_token_without_sending_it(shell, gitlab, variables):
    assert "is a CI job token" in run_checks(shell, expected_exit_code=2, **variables)["token"]["detail"]
    for command in (["areas"], ["account", "add"]):
        assert "is a CI job token" in shell.run_command(*command, expected_exit_code=2, **variables).stderr
    assert not any(call.token for call in gitlab.request_log)
