import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from urllib.request import urlopen

import pytest
from e2e.service.daemons import ScrapydDaemon, copy_checkout
from fakes.oracle import get_expected_keys
from harness import SHARED_DIRECTORY, read_gaps, read_keys

from copima.demo import DROPPED_CONNECTION, FAULT_RESPONSES, USER_TOKEN, FakeGitLab, FakeResponse

slow = pytest.mark.slow


def get_all_secrets(oauth):
    return [secret for token, grant in oauth.grants.items() for secret in (token, grant.refresh_token)]


def get_refresh_calls(server):
    return [call for call in server.request_log if call.path == "/oauth/token"]


def intercept_refresh(server, oauth, handle_refresh):
    server.intercept = lambda call: handle_refresh(call) if call.path == "/oauth/token" else oauth(call)


def test_crawl_refreshes_repeatedly_and_writes_no_token_to_disk_or_log(
    shell, tiny_gitlab, enable_oauth, read_all_files
):
    oauth = enable_oauth(tiny_gitlab, max_uses=4, client_secret="a-confidential-secret")
    result = shell.run_command("crawl", "--log-level", "debug", COPIMA_OAUTH_CLIENT_SECRET=oauth.client_secret)
    assert read_keys(shell.output_directory) == get_expected_keys(tiny_gitlab)
    assert oauth.refresh_count >= 3 and oauth.invalid_refresh_count == 0
    assert all(grant.use_count > oauth.max_uses for grant in oauth.grants.values() if grant.is_revoked), (
        "a token was refreshed before it expired"
    )
    assert "/api/graphql" in result.stderr and "grant_type" not in result.stderr
    file_content = read_all_files()
    assert not [secret for secret in (*get_all_secrets(oauth), oauth.client_secret) if secret in file_content]


@slow
def test_concurrent_401s_cause_one_refresh_that_is_saved_before_use(shell, gitlab, enable_oauth):
    for number in range(10):
        gitlab.world.push_commit(gitlab.world.ensure_project(f"group/app{number}"), "main", {"a": b"a"})
    oauth, blocked_calls, all_arrived, store_snapshots = enable_oauth(gitlab), [], asyncio.Event(), []

    async def intercept_call(call):
        if "/repository/" in call.path and not all_arrived.is_set():
            blocked_calls.append(call)
            if len(blocked_calls) == 8:
                oauth.expire_tokens()
                all_arrived.set()
            await all_arrived.wait()
        if call.path == "/oauth/token" or (oauth.refresh_count and len(store_snapshots) == 1):
            store_snapshots.append(shell.database.read_bytes())
        return oauth(call)

    gitlab.intercept = intercept_call
    shell.run_command("crawl")
    assert [call.status for call in blocked_calls] == [401] * 8
    assert len(get_refresh_calls(gitlab)) == 1
    assert store_snapshots[0] != store_snapshots[1] == shell.database.read_bytes()
    assert read_keys(shell.output_directory) == get_expected_keys(gitlab)


@pytest.mark.parametrize("is_stored", [False, pytest.param(True, marks=slow)])
def test_concurrent_processes_share_one_refresh(shell, gitlab, enable_oauth, unset_tokens, is_stored):
    oauth, both_arrived, received_calls = enable_oauth(gitlab), asyncio.Event(), []
    if is_stored:
        shell.run_command("account", "add", "work")
        unset_tokens()
    oauth.expire_tokens()

    async def intercept_call(call):
        received_calls.append(call)
        if len(received_calls) == 2:
            both_arrived.set()
        await both_arrived.wait()
        return oauth(call)

    gitlab.intercept = intercept_call
    crawls = [shell.start_command("areas", "--output", name) for name in ("a", "b")]
    assert [crawl.wait().exit_code for crawl in crawls] == [0, 0]
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (1, 0)


@slow
def test_crawl_succeeds_when_other_process_refreshes_repeatedly(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)

    async def refresh_in_other_process(call):
        if call.is_graphql and oauth.refresh_count < 7:
            await asyncio.to_thread(shell.run_command, "account", "refresh")
        return oauth(call)

    gitlab.intercept = refresh_in_other_process
    shell.run_command("areas", "--timeout", "60")
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (7, 0)


def test_crawl_uses_stored_tokens_when_variables_are_stale(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)
    for _ in range(2):
        oauth.expire_tokens()
        shell.run_command("crawl", "areas", program="scrapy")
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (2, 0)


@slow
def test_account_and_variables_share_tokens_after_account_add(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)
    for command in (["test"], ["account", "add", "work"], ["test"], ["test", "--account", "work"]):
        oauth.expire_tokens()
        shell.run_command(*command)
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (4, 0)
    assert [row["name"] for row in json.loads(shell.run_command("account", "list", "--json").stdout)] == ["work"]


@slow
def test_crawl_refreshes_before_token_expires(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab, expires_in=0.001)
    shell.run_command("account", "refresh")
    oauth.expires_in = 7200
    shell.run_command("areas")
    assert oauth.refresh_count == 2 and 401 not in [call.status for call in gitlab.request_log]


@pytest.mark.parametrize(
    "fault", [DROPPED_CONNECTION, pytest.param(FAULT_RESPONSES["502"], marks=slow)], ids=["dropped", "502"]
)
def test_refresh_is_not_repeated_when_response_is_lost(shell, gitlab, enable_oauth, fault):
    oauth = enable_oauth(gitlab)
    oauth.expire_tokens()
    intercept_refresh(gitlab, oauth, lambda call: oauth(call) and fault)
    assert "may already be used" in shell.run_command("areas", expected_exit_code=1).stderr
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (1, 0)
    gitlab.intercept = oauth
    assert "refresh whose response was lost" in shell.run_command("test", expected_exit_code=2).stdout


@slow
def test_refresh_succeeds_later_when_dropped_request_was_not_processed(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)
    intercept_refresh(gitlab, oauth, lambda call: DROPPED_CONNECTION)
    assert "Try again later" in shell.run_command("account", "refresh", expected_exit_code=1).stderr
    gitlab.intercept = oauth
    shell.run_command("account", "refresh")
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (1, 0)


@slow
def test_refresh_is_retried_after_429_and_503(shell, gitlab, enable_oauth):
    oauth, faults = enable_oauth(gitlab), [FAULT_RESPONSES["503"], FAULT_RESPONSES["429"]]
    oauth.expire_tokens()
    intercept_refresh(gitlab, oauth, lambda call: faults.pop() if faults else oauth(call))
    shell.run_command("areas")
    assert [call.status for call in get_refresh_calls(gitlab)] == [429, 503, 200]


@pytest.mark.parametrize(
    ("command", "signals"),
    [
        (["areas"], [signal.SIGINT] * 2),
        pytest.param(["areas"], [signal.SIGINT] * 4, marks=slow),
        pytest.param(["areas"], [signal.SIGTERM], marks=slow),
        pytest.param(["account", "refresh"], [signal.SIGINT] * 2, marks=slow),
        pytest.param(["account", "refresh"], [signal.SIGTERM], marks=slow),
    ],
)
def test_refresh_is_saved_when_signal_arrives_during_it(shell, gitlab, enable_oauth, command, signals):
    oauth, was_refreshed, was_signalled = enable_oauth(gitlab), threading.Event(), threading.Event()
    oauth.expire_tokens()

    async def delay_reply(call):
        reply = oauth(call)
        was_refreshed.set()
        await asyncio.to_thread(was_signalled.wait, 30)
        return reply

    intercept_refresh(gitlab, oauth, delay_reply)
    running = shell.start_command(*command)
    assert was_refreshed.wait(60)
    for number in signals:
        running.send_signal(number)
        time.sleep(0.3)
    was_signalled.set()
    assert running.wait().exit_code != 0
    gitlab.intercept = oauth
    shell.run_command("test")
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (1, 0)


@slow
def test_refresh_is_not_sent_when_store_is_unwritable(shell, gitlab, enable_oauth):
    enable_oauth(gitlab).expire_tokens()
    (shell.home_directory / ".config").write_text("a file in place of the directory")
    assert "Cannot save tokens" in shell.run_command("areas", expected_exit_code=2).stderr
    assert not get_refresh_calls(gitlab)


@pytest.mark.parametrize(
    ("variables", "expected_text", "expected_request_count"),
    [
        ({"GITLAB_REFRESH_TOKEN": "a-revoked-refresh-token"}, "to a new pair", 1),
        ({"COPIMA_OAUTH_CLIENT_ID": "mistyped"}, "Check COPIMA_OAUTH_CLIENT_ID", 1),
        ({"COPIMA_OAUTH_CLIENT_ID": None}, "Set COPIMA_OAUTH_CLIENT_ID", 0),
        ({"GITLAB_REFRESH_TOKEN": None}, "invalid, expired or revoked", 0),
    ],
)
@slow
def test_refresh_error_names_remedy_when_credentials_are_invalid(
    shell, gitlab, enable_oauth, variables, expected_text, expected_request_count
):
    enable_oauth(gitlab).expire_tokens()
    assert expected_text in shell.run_command("areas", expected_exit_code=2, **variables).stderr
    assert len(get_refresh_calls(gitlab)) == expected_request_count
    shell.run_command("test")


@slow
def test_crawl_succeeds_with_only_refresh_token(shell, gitlab, enable_oauth):
    enable_oauth(gitlab)
    shell.run_command("areas", GITLAB_TOKEN=None)
    assert all(call.token for call in gitlab.request_log if call.path.startswith("/api/"))


@slow
def test_crawl_stops_refreshing_when_every_token_is_rejected(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)
    gitlab.intercept = lambda call: oauth(call) or FakeResponse(401, {"message": "401 Unauthorized"})
    assert "rejected the token" in shell.run_command("areas", expected_exit_code=2).stderr
    assert oauth.refresh_count == 5


@slow
@pytest.mark.parametrize("with_oauth", [False, True])
def test_crawl_stores_gap_when_one_route_returns_401(shell, gitlab, enable_oauth, with_oauth):
    gitlab.world.push_commit(gitlab.world.ensure_project("group/app"), "main", {"a": b"a"})
    oauth = enable_oauth(gitlab) if with_oauth else lambda call: None
    gitlab.intercept = lambda call: (
        FakeResponse(401, {"message": "401"}) if call.path.endswith("/tree") else oauth(call)
    )
    shell.run_command("crawl")
    assert "tree" in [gap["resource"] for gap in read_gaps(shell.output_directory, "denied")]
    assert len(get_refresh_calls(gitlab)) == with_oauth


@slow
def test_crawl_stores_no_denial_when_token_expires(shell, gitlab, enable_oauth):
    gitlab.world.push_commit(gitlab.world.ensure_project("group/app"), "main", {"a": b"a"})
    oauth = enable_oauth(gitlab)

    def intercept_call(call):
        if call.path.endswith("/tree") and oauth.refresh_count < 2:
            oauth.expire_tokens()
            return FakeResponse(401, {"message": "401 Unauthorized"})
        if call.path == "/api/v4/user" and oauth.refresh_count:
            return FakeResponse(200, "<html>Sign in</html>")
        return oauth(call)

    gitlab.intercept = intercept_call
    shell.run_command("crawl")
    assert read_keys(shell.output_directory) == get_expected_keys(gitlab)


@slow
def test_crawl_redacts_refreshed_token_in_records(shell, gitlab, enable_oauth, read_all_files):
    oauth, group = enable_oauth(gitlab), gitlab.world.ensure_group("team")
    oauth.expire_tokens()

    def paste_tokens(call):
        reply = oauth(call)
        gitlab.world.update_row(group, description=f"try {reply.body['access_token']} {reply.body['refresh_token']}")
        return reply

    intercept_refresh(gitlab, oauth, paste_tokens)
    shell.run_command("areas")
    assert "try [redacted] [redacted]" in read_all_files()


@slow
def test_refresh_verifies_certificate_like_crawl(shell, tls_gitlab, enable_oauth):
    oauth = enable_oauth(tls_gitlab)
    assert "--ca-file" in shell.run_command("account", "refresh", expected_exit_code=1).stderr
    assert not tls_gitlab.request_log
    shell.run_command("account", "refresh", "--insecure")
    oauth.expire_tokens()
    shell.run_command("areas", "--ca-file", tls_gitlab.ca_file)
    assert (oauth.refresh_count, oauth.invalid_refresh_count) == (2, 0)


def test_refresh_uses_proxy_when_variable_is_set(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)
    with FakeGitLab(gitlab.world, intercept=oauth) as proxy:
        shell.run_command("account", "refresh", http_proxy=proxy.url)
    assert len(get_refresh_calls(proxy)) == 1 and not gitlab.request_log


def test_refresh_does_not_follow_redirect(shell, gitlab, enable_oauth):
    oauth = enable_oauth(gitlab)
    with FakeGitLab() as other_gitlab:
        intercept_refresh(
            gitlab, oauth, lambda call: FakeResponse(307, "", {"Location": f"{other_gitlab.url}/oauth/token"})
        )
        assert "allow that path" in shell.run_command("account", "refresh", expected_exit_code=2).stderr
    assert not other_gitlab.request_log


@slow
def test_crawl_fails_with_remedy_when_token_is_revoked(shell, tiny_gitlab):
    tiny_gitlab.intercept = lambda call: (
        tiny_gitlab.world.tokens.pop(USER_TOKEN, None) and None if len(tiny_gitlab.request_log) > 8 else None
    )
    assert "set GITLAB_TOKEN" in shell.run_command("crawl", expected_exit_code=2).stderr
    assert not read_gaps(shell.output_directory, "denied")


@slow
def test_scrapyd_job_refreshes_stored_account(shell, tiny_gitlab, enable_oauth, tmp_path):
    oauth, passphrase = enable_oauth(tiny_gitlab, max_uses=4), {"COPIMA_PASSPHRASE": "four plain words here"}
    shell.run_command("account", "add", "work", **passphrase)
    oauth.expire_tokens()
    daemon = ScrapydDaemon(tmp_path / "node", HOME=str(shell.home_directory), **passphrase)
    try:
        daemon.start().deploy_egg(copy_checkout(tmp_path / "checkout"))
        job = daemon.schedule_job("areas", account="work", output=shell.output_directory, rate_limit=0)
        assert daemon.wait_for_report(job)["exitCode"] == 0
    finally:
        daemon.close()
    assert read_keys(shell.output_directory)
    assert oauth.refresh_count and not oauth.invalid_refresh_count


@pytest.fixture
def reference():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "reference_gitlab"]
    environment = os.environ | {"PYTHONPATH": str(SHARED_DIRECTORY)}
    serve_arguments = ["serve", "--size", "small", "--port", str(port), "--token-life", "25"]
    with subprocess.Popen([*command, *serve_arguments], env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client_socket:
                    if client_socket.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            url = f"http://127.0.0.1:{port}"
            yield url, lambda out: subprocess.run([*command, "check", url, out], env=environment, check=True)
        finally:
            server.terminate()


@pytest.mark.shared
def test_reference_crawl_is_complete_when_tokens_expire_after_25_requests(shell, reference, read_all_files):
    url, check_mirror = reference
    pair = {"GITLAB_TOKEN": "oauth-access-0", "GITLAB_REFRESH_TOKEN": "oauth-refresh-0"}
    for command in ("crawl", "areas"):  # the second run starts with the used refresh token
        shell.run_command(command, "--host", url, "--log-level", "debug", COPIMA_OAUTH_CLIENT_ID="any", **pair)
        check_mirror(shell.output_directory)
    with urlopen(f"{url}/-/stats") as response:
        stats = json.load(response)
    print(stats)
    assert stats["oauth: refreshed"] >= 5 and "oauth: spent refresh token" not in stats
    assert not re.search(r"oauth-(access|refresh)-\d", read_all_files())
