"""Scrapy's standard commands, a user's own spider, and the add-on."""

import json
import stat

import pytest
from e2e.scrapy_project.support import create_project, enable_pipelines, list_files_containing, run_crawl, run_scrapy
from fakes.certificates import CertificateAuthority
from fakes.oauth import CLIENT_ID, OAuthProvider
from fakes.proxies import ForwardProxy, Gateway
from harness import read_records

from copima.demo import DROPPED_CONNECTION, FAULT_RESPONSES, USER_TOKEN, FakeResponse

slow = pytest.mark.slow
SPIDER = """
import scrapy

class StatusSpider(scrapy.Spider):
    name = "status"

    async def start(self):
        for url in self.urls.split():
            yield scrapy.Request(url)

    def parse(self, response):
        yield {"url": response.url, "text": response.text}
"""


def fail_first_requests(server, *responses):
    remaining = list(responses)
    server.intercept = lambda request: remaining.pop(0) if remaining else None


def test_fetch_authenticates_retries_and_waits_for_retry_after(shell, gitlab):
    times, responses = [], [DROPPED_CONNECTION, FAULT_RESPONSES["429"], None]
    gitlab.intercept = lambda request: times.append(gitlab.world.clock.get_time()) or responses.pop(0)
    result = run_scrapy(shell, "fetch", f"{gitlab.url}/api/v4/user")
    assert json.loads(result.stdout)["username"] == gitlab.world.user["username"]
    assert times[2] - times[1] >= 0.99 and not result.stderr


def test_fetch_sends_no_token_to_other_host_after_redirect(shell, gitlab, other_host):
    fail_first_requests(gitlab, FakeResponse(302, "", {"Location": f"{other_host.url}/page"}))
    result = run_scrapy(shell, "fetch", "--headers", f"{gitlab.url}/api/v4/user", COPIMA_HEADERS="X-Gate: gate-secret")
    ((first,), (second,)) = gitlab.request_log, other_host.request_log
    assert first.token == USER_TOKEN and first.headers["x-gate"] == "gate-secret"
    assert not second.token and "x-gate" not in second.headers and USER_TOKEN not in result.stdout


@slow
def test_fetch_refreshes_expired_token(shell, gitlab):
    oauth = gitlab.intercept = OAuthProvider(gitlab.world)
    token, refresh_token = oauth.issue_tokens()
    oauth.expire_tokens()
    variables = {"GITLAB_TOKEN": token, "GITLAB_REFRESH_TOKEN": refresh_token, "COPIMA_OAUTH_CLIENT_ID": CLIENT_ID}
    keyring = {"PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring"}
    result = run_scrapy(shell, "fetch", f"{gitlab.url}/api/v4/user", **variables, **keyring)
    assert "username" in json.loads(result.stdout) and oauth.refresh_count == 1


@slow
def test_fetch_explains_rejected_token(shell, gitlab):
    result = run_scrapy(shell, "fetch", f"{gitlab.url}/api/v4/user", GITLAB_TOKEN="glpat-revoked-long-ago")
    assert "401" in result.stdout and "token" in result.stderr and "revoked-long-ago" not in result.stderr


@slow
def test_plain_request_uses_ca_file_and_proxy_credentials(shell, gitlab, tmp_path):
    authority = CertificateAuthority(tmp_path)
    create_project(shell)
    with Gateway(gitlab, authority.create_server_context()) as gateway, ForwardProxy() as proxy:
        shell.set_server(gateway, USER_TOKEN)
        arguments = ("fetch", "--nolog", f"{gateway.url}/api/v4/user")
        assert not run_scrapy(shell, *arguments).stdout and not gitlab.request_log
        proxy.credentials = b"me:pass"
        proxy_url = proxy.url.replace("://", "://me:pass@")
        assert "username" in run_scrapy(shell, *arguments, COPIMA_CA_FILE=authority.path, https_proxy=proxy_url).stdout
        assert proxy.log and "proxy-authorization" not in gitlab.request_log[0].headers


def test_shell_graphql_returns_data_and_updates_response(shell, gitlab):
    gitlab.world.ensure_project("acme/app")
    code = "graphql('query($p: ID!) { project(fullPath: $p) { path } }', p='acme/app'), response.status"
    assert run_scrapy(shell, "shell", "-c", code).stdout.strip() == "({'project': {'path': 'app'}}, 200)"
    assert gitlab.request_log[-1].token == USER_TOKEN


@slow
@pytest.mark.parametrize(
    ("arguments", "variables", "expected_exit_code", "expected_message"),
    [
        (("shell", "-c", "graphql('{ nope }')"), {}, 1, "Field 'nope' doesn't exist"),
        (("shell", "-c", "graphql('{ nope }')"), {"GITLAB_HOST": None}, 2, "No GitLab is named"),
        (("shell", "--spider", "resources", "-c", "1"), {}, 2, "parses only its own requests"),
        (("parse", "--spider", "resources", "data:,"), {}, 2, "parses only its own requests"),
        (("fetch", "data:,"), {"COPIMA_RATE_LIMIT": "fast"}, 2, "COPIMA_RATE_LIMIT"),
    ],
)
def test_command_explains_error(shell, gitlab, arguments, variables, expected_exit_code, expected_message):
    assert expected_message in run_scrapy(shell, *arguments, expected_exit_code=expected_exit_code, **variables).stderr


@pytest.mark.parametrize("settings", ["", pytest.param('COMMANDS_MODULE = "copima.commands"', marks=slow)])
def test_own_spider_is_rate_limited_and_stores_no_token(shell, gitlab, other_host, settings):
    create_project(shell, f"HTTPCACHE_ENABLED = True\nJOBDIR = 'job'\n{settings}", SPIDER)
    times, responses = [], [FAULT_RESPONSES["502"]]
    gitlab.intercept = lambda request: times.append(gitlab.world.clock.get_time()) or (responses and responses.pop())
    urls = [f"{other_host.url}/", *(f"{gitlab.url}/api/v4/user?n={number}" for number in range(4))]
    arguments = ("-a", f"urls={' '.join(urls)}", "-o", "out.jsonl", "-s", "HTTPCACHE_IGNORE_HTTP_CODES=502")
    run_scrapy(shell, "crawl", "status", *arguments, COPIMA_RATE_LIMIT=10)
    assert sorted(item["url"] for item in read_records(shell.working_directory / "out.jsonl")) == sorted(urls)
    assert [request.token for request in gitlab.request_log] == [USER_TOKEN] * 5 and times[-1] - times[1] > 0.15
    assert not other_host.request_log[0].token and not list_files_containing(shell.working_directory, USER_TOKEN)


@slow
def test_parse_runs_callback_of_plain_spider(shell, gitlab):
    create_project(shell, 'COMMANDS_MODULE = "copima.commands"', SPIDER)
    result = run_scrapy(shell, "parse", "--spider", "status", "--nocolour", f"{gitlab.url}/api/v4/user")
    assert gitlab.world.user["username"] in result.stdout


@slow
def test_own_spider_stops_with_message_when_option_is_invalid(shell, gitlab):
    create_project(shell, "COPIMA_RATE_LIMIT = 'fast'", SPIDER)
    arguments = ("crawl", "status", "-a", f"urls={gitlab.url}/api/v4/user")
    result = run_scrapy(shell, *arguments, expected_exit_code=1, COPIMA_RATE_LIMIT=None)
    assert "settings.py: COPIMA_RATE_LIMIT" in result.stderr and not gitlab.request_log


def test_addon_runs_copima_spider_with_pipeline_of_other_project(shell, issues):
    create_project(shell, "ITEM_PIPELINES = {'e2e.scrapy_project.components.DropConfidential': 300}", SPIDER)
    result = run_crawl(shell)
    path = shell.output_directory / "acme/app/issues.jsonl"
    assert [issue["id"] for issue in read_records(path)] == [issues[0].id] and "Done: nothing failed" in result.stderr
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("-s", "COPIMA_TIMEOUT=soon"), "COPIMA_TIMEOUT"),
        (("-s", "COPIMA_GROUP=absent"), "absent"),
        (("-s", "CLOSESPIDER_PAGECOUNT=4"), "not finished"),
    ],
)
def test_addon_exits_1_when_crawl_is_not_complete(shell, tiny_gitlab, arguments, expected_message):
    create_project(shell)
    assert expected_message in run_crawl(shell, *arguments, expected_exit_code=1).stderr


def test_pipeline_awaits_requests_to_gitlab_and_other_host(shell, gitlab, issues, other_host):
    pipelines = enable_pipelines(AddServerVersion=100, AddLabelFromOtherHost=200)
    run_crawl(shell, *pipelines, steps="areas,resources", OTHER_URL=other_host.url)
    (project,) = read_records(shell.output_directory / "acme/app/projects.jsonl")
    assert (project["version"], project["label"]) == ("18.8.0-ee", "elsewhere")
    assert [request.token for request in other_host.request_log] == [None]
