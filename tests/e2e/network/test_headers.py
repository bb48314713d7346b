import pytest

from copima.config.secrets import parse_headers
from copima.demo import USER_TOKEN, FakeGitLab

CLIENT_ID, CLIENT_SECRET = "0123456789abcdef.access", "gateway-secret&0123456789"
HEADERS = f"CF-Access-Client-Id: {CLIENT_ID}\nCF-Access-Client-Secret: {CLIENT_SECRET}"
BLOCK_PAGE = (403, "<html><head><title>Forbidden by\n Access</title></head></html>")


@pytest.fixture
def protected_gateway(gateway):
    gateway.intercept = lambda request: request.headers.get("cf-access-client-secret") != CLIENT_SECRET and BLOCK_PAGE
    return gateway


@pytest.mark.parametrize(
    "text", ["A-B: 1\nC: x y", "\ufeffA-B:1\r\n\r\n  C : x y \r\n", r"A-B: 1\nC: x y", r"A-B: 1\r\nC: x y\n"]
)
def test_parse_headers_accepts_common_line_separators(text):
    assert parse_headers(text) == {"A-B": "1", "C": "x y"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("secret-value", "invalid header in line 1"),
        ("A: 1\nName=secret-value", "invalid header in line 2"),
        ("A: secret-valué", "in ASCII"),
        ("A-B: secret-value, C-D: 2", "several headers"),
        ("A: secret-value\na: 2", "twice"),
        ("Host: secret-value", "reserved"),
        ("PRIVATE-TOKEN: secret-value", "reserved"),
    ],
)
def test_parse_headers_error_omits_value_when_text_is_invalid(text, expected_message):
    with pytest.raises(ValueError, match=expected_message) as error:
        parse_headers(text)
    assert "secret-val" not in str(error.value)


@pytest.mark.parametrize("command", ["test", "areas", pytest.param("portal", marks=pytest.mark.slow)])
def test_error_names_gateway_when_headers_are_missing(shell, protected_gateway, command):
    result = shell.run_command(command, expected_exit_code=2)
    output = result.stdout + result.stderr
    assert "a proxy or gateway responded with HTTP 403: Forbidden by Access" in output
    assert "COPIMA_HEADERS" in output and "read_api" not in output
    shell.run_command(command, COPIMA_HEADERS=HEADERS)


def test_headers_reach_only_gitlab_and_are_never_stored(shell, gitlab, protected_gateway, tmp_path):
    project = gitlab.world.ensure_project("acme/app", description=f"pasted {CLIENT_SECRET} and {CLIENT_ID}")
    gitlab.world.add_row("jobs", gitlab.world.add_row("pipelines", project), artifacts=b"archive")
    with FakeGitLab(gitlab.world) as storage:
        gitlab.settings.storage_origin = storage.url
        shell.run_command("crawl", "--with", "all", "--log-level", "debug", COPIMA_HEADERS=HEADERS)
    assert storage.request_log
    assert not any(
        name.startswith("cf-") or name == "authorization" for call in storage.request_log for name in call.headers
    )
    shell.run_command("config", "show", COPIMA_HEADERS=HEADERS)
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"pasted [redacted] and [redacted]" in content
    assert b"gateway-secret" not in content and CLIENT_ID.encode() not in content


@pytest.mark.slow
def test_headers_are_not_sent_when_account_has_another_host(shell, gitlab):
    shell.run_command("account", "add", "work")
    gitlab.request_log.clear()
    with FakeGitLab() as other_gitlab:
        shell.run_command(
            "account", "add", "work", GITLAB_HOST=other_gitlab.url, COPIMA_HEADERS=HEADERS, expected_exit_code=2
        )
        shell.run_command(
            "portal",
            "--source",
            "github",
            "--github",
            gitlab.url,
            expected_exit_code=2,
            GITLAB_HOST=other_gitlab.url,
            GITHUB_TOKEN="github-token",
            COPIMA_HEADERS=HEADERS,
        )
    assert gitlab.request_log and not any("cf-access-client-id" in call.headers for call in gitlab.request_log)


def test_headers_are_rejected_when_passed_as_argument(shell, gitlab):
    for result in (
        shell.run_command("areas", "--headers", HEADERS, expected_exit_code=2),
        shell.run_command("crawl", "areas", "-s", f"COPIMA_HEADERS={HEADERS}", program="scrapy", expected_exit_code=2),
    ):
        assert "COPIMA_HEADERS" in result.stderr and CLIENT_SECRET not in result.stderr


def test_token_uses_private_token_header_when_gateway_uses_authorization(shell, gitlab, gateway):
    gateway.intercept = lambda request: request.headers.get("authorization") != "Basic dXNlcjpwYXNz" and BLOCK_PAGE
    gateway.consumed_headers = ["authorization"]
    shell.run_command("areas", COPIMA_HEADERS="Authorization: Basic dXNlcjpwYXNz")
    assert {call.headers["private-token"] for call in gitlab.request_log} == {USER_TOKEN}
