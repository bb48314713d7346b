import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
from fakes.oauth import CLIENT_ID

from copima.auth import device_flow
from copima.auth.account import Secrets
from copima.auth.client import GitLabClient
from copima.config.options import Options
from copima.demo import ADMIN_TOKEN, DROPPED_CONNECTION, FAULT_RESPONSES, USER_TOKEN, FakeResponse

# A browser for $BROWSER: headless Chromium, with a script in the consent page that clicks Authorize.
BROWSER_SCRIPT = """#!/bin/sh
"{chromium}" --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \\
  --disable-component-update --disable-sync --host-resolver-rules="MAP * ~NOTFOUND, EXCLUDE 127.0.0.1" {sandbox} \\
  --user-data-dir="{directory}/profile" --virtual-time-budget=10000 --dump-dom "$1" >"{directory}/page.tmp" 2>/dev/null
mv "{directory}/page.tmp" "{directory}/page.html"
"""
CLICK_SCRIPT = "<script>document.querySelector('button[value=authorize]').click()</script>"


@pytest.fixture
def oauth(gitlab, enable_oauth, unset_tokens):
    oauth = enable_oauth(gitlab, interval=0.02)
    unset_tokens()
    return oauth


def wait_for_output(process, pattern):
    while True:
        has_exited, err = not process.process.is_alive(), process.log_directory / "err"
        if err.exists() and (match := re.search(pattern + r"\n", err.read_text())):
            return match[1]
        assert not has_exited, process.wait().stderr
        time.sleep(0.02)


def start_sign_in(shell, *arguments, **variables):
    process = shell.start_command("auth", "--no-browser", "--wait", "60", *arguments, **variables)
    return process, wait_for_output(process, r"  (http\S+)")


@pytest.mark.slow
def test_auth_stores_usable_account_when_real_browser_approves(shell, gitlab, oauth, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    browser, page = tmp_path / "browser", tmp_path / "page.html"
    browser.write_text(
        BROWSER_SCRIPT.format(chromium=chromium, directory=tmp_path, sandbox="--no-sandbox" * (os.geteuid() == 0))
    )
    browser.chmod(0o700)

    def inject_click(call):
        reply = oauth(call)
        return (
            FakeResponse(200, reply.body + CLICK_SCRIPT)
            if (call.method, call.path) == ("GET", "/oauth/authorize")
            else reply
        )

    gitlab.intercept = inject_click
    assert "Stored the account user1@127.0.0.1" in shell.run_command("auth", "--wait", "90", BROWSER=browser).stdout
    for _ in range(600):
        if not page.exists():
            time.sleep(0.1)
    assert "<h1>Access granted</h1>" in page.read_text()
    oauth.expire_tokens()
    shell.run_command("areas")
    assert oauth.refresh_count == 1


def test_auth_ignores_invalid_callback_and_remove_revokes_expired_tokens(shell, gitlab, oauth, read_all_files):
    process, authorization_url = start_sign_in(shell, "--account", "work")
    callback = dict(parse_qsl(urlsplit(authorization_url).query))["redirect_uri"]
    with socket.create_connection(("127.0.0.1", urlsplit(callback).port)):  # browsers leave idle connections open
        assert requests.get(callback, params={"code": "forged", "state": "gu\u00e9ssed"}).status_code == 400
        state = dict(parse_qsl(urlsplit(authorization_url).query))["state"]
        assert requests.get(f"{callback}/other", params={"code": "forged", "state": state}).status_code == 400
        assert "Access granted" in requests.post(authorization_url, data={"choice": "authorize"}).text
        assert process.wait().exit_code == 0
    ((token, grant),) = list(oauth.grants.items())[1:]
    assert token not in read_all_files() and grant.refresh_token not in read_all_files()
    shell.run_command("account", "refresh", "work", COPIMA_OAUTH_CLIENT_ID=None)
    oauth.expire_tokens()
    assert "tokens are revoked" in shell.run_command("account", "remove", "work").stdout
    assert all(grant.is_revoked for grant in list(oauth.grants.values())[1:])


@pytest.mark.slow
def test_auth_needs_only_account_name_when_signing_in_again(shell, gitlab, oauth):
    for variables in ({}, {"GITLAB_HOST": None, "COPIMA_OAUTH_CLIENT_ID": None}):
        process, authorization_url = start_sign_in(shell, "--account", "work", **variables)
        requests.post(authorization_url, data={"choice": "authorize"})
        assert process.wait().exit_code == 0
    assert len(json.loads(shell.run_command("account", "list", "--json").stdout)) == 1


@pytest.mark.slow
def test_auth_stores_nothing_when_user_denies(shell, oauth):
    process, authorization_url = start_sign_in(shell)
    assert "not granted" in requests.post(authorization_url, data={"choice": "deny"}).text
    result = process.wait()
    assert result.exit_code == 2 and "access_denied" in result.stderr and not shell.database.exists()


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_text"),
    [
        ([], {"COPIMA_OAUTH_CLIENT_ID": None}, "/-/user_settings/applications"),
        (["--wait", "0"], {}, "sent no callback"),
        (["--redirect-uri", "https://127.0.0.1/callback"], {}, "an http URL on this machine"),
        (["--redirect-uri", "http://localhost/callback"], {}, "needs the registered port"),
        (["--device"], {"COPIMA_OAUTH_CLIENT_ID": "mistyped"}, "does not accept the OAuth2 application"),
    ],
)
@pytest.mark.slow
def test_auth_error_names_cause_when_sign_in_is_impossible(shell, oauth, arguments, variables, expected_text):
    assert (
        expected_text in shell.run_command("auth", "--no-browser", *arguments, expected_exit_code=2, **variables).stderr
    )


@pytest.mark.parametrize(
    ("choice", "expected_text"),
    [("approved", "Stored"), ("access_denied", "not granted"), ("expired_token", "not entered")],
)
def test_device_flow_polls_until_user_decides(shell, gitlab, oauth, choice, expected_text):
    process = shell.start_command("auth", "--device")
    code = wait_for_output(process, r"enter the code (\w+)")
    while not any(call.status == 400 for call in gitlab.request_log):
        time.sleep(0.02)
    oauth.device_states[code] = choice
    result = process.wait()
    assert expected_text in result.stdout + result.stderr
    assert (result.exit_code, shell.database.exists()) == ((0, True) if choice == "approved" else (2, False))


def test_device_flow_error_names_version_when_route_is_missing(shell, gitlab):
    assert "17.3" in shell.run_command("auth", "--device", "--oauth-client-id", "any", expected_exit_code=2).stderr


@pytest.mark.slow
def test_help_does_not_import_heavy_modules():
    code = "import sys; from copima.cli.app import build_app; build_app(); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"cryptography", "keyring", "copima.auth"} & set(module_names)


def complete_sign_in(shell, *arguments, **variables):
    process, authorization_url = start_sign_in(shell, "--account", "work", *arguments, **variables)
    requests.post(authorization_url, data={"choice": "authorize"}).raise_for_status()
    return process.wait()


def get_revocation_states(oauth):
    """Return `is_revoked` of each grant but the fixture's."""
    return [grant.is_revoked for grant in oauth.grants.values()][1:]


@pytest.mark.parametrize("host", ["localhost", pytest.param("127.0.0.1", marks=pytest.mark.slow)])
def test_auth_reuses_redirect_uri_and_revokes_old_grant_when_signing_in_again(shell, oauth, host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    oauth.redirect_uri = f"http://{host}:{port}/custom"
    assert complete_sign_in(shell, "--redirect-uri", oauth.redirect_uri).exit_code == 0
    oauth.expire_tokens()
    # Only an IP address allows another port, so only that case runs with the stored port in use.
    with socket.create_server(("127.0.0.1", port if host == "127.0.0.1" else 0)):
        assert "previous tokens are revoked" in complete_sign_in(shell).stdout
    assert get_revocation_states(oauth) == [True, False]


@pytest.mark.slow
def test_account_add_revokes_grant_that_it_replaces(shell, oauth):
    complete_sign_in(shell)
    shell.run_command("account", "add", "work", GITLAB_TOKEN=USER_TOKEN)
    assert get_revocation_states(oauth) == [True]


@pytest.mark.slow
def test_auth_revokes_new_grant_when_it_cannot_be_stored(shell, oauth):
    shell.run_command("account", "add", "work", GITLAB_TOKEN=ADMIN_TOKEN)
    result = complete_sign_in(shell)
    assert result.exit_code == 2 and "belongs to" in result.stderr
    assert get_revocation_states(oauth) == [True]


@pytest.mark.parametrize(
    ("reply", "expected_text"),
    [
        (FakeResponse(200, {}), "still accepts the access token"),
        pytest.param(FakeResponse(200, "<html>Sign in</html>"), "not JSON", marks=pytest.mark.slow),
        pytest.param(FakeResponse(503, b"", {"Retry-After": "0"}), "HTTP 503", marks=pytest.mark.slow),
    ],
)
def test_account_remove_does_not_claim_revocation_without_evidence(shell, gitlab, oauth, reply, expected_text):
    complete_sign_in(shell)
    gitlab.intercept = lambda call: reply if call.path == "/oauth/revoke" else oauth(call)
    output = shell.run_command("account", "remove", "work").stdout
    assert "may still be valid" in output and expected_text in output and "are revoked" not in output


@pytest.mark.slow
def test_account_remove_retries_revocation_after_503(shell, gitlab, oauth):
    complete_sign_in(shell)
    replies = [FAULT_RESPONSES["503"]]
    gitlab.intercept = lambda call: replies.pop() if replies and call.path == "/oauth/revoke" else oauth(call)
    assert "tokens are revoked" in shell.run_command("account", "remove", "work").stdout
    assert not replies and get_revocation_states(oauth) == [True]


def test_device_flow_error_names_setting_when_grant_is_disabled(shell, oauth):
    oauth.is_device_grant_enabled = False
    error_output = shell.run_command("auth", "--device", expected_exit_code=2).stderr
    assert "enable the device authorization grant" in error_output and "read_api" not in error_output


def test_device_flow_backs_off_after_errors_and_slow_down(gitlab, oauth, monkeypatch):
    delays, replies = [], [DROPPED_CONNECTION, FAULT_RESPONSES["502"], FakeResponse(400, {"error": "slow_down"}), None]
    oauth.interval = 1
    monkeypatch.setattr(device_flow, "time", SimpleNamespace(sleep=delays.append, monotonic=time.monotonic))
    gitlab.intercept = lambda call: (call.path == "/oauth/token" and replies.pop(0)) or oauth(call)

    def approve_code(verification_uri, user_code):
        oauth.device_states[user_code] = "approved"

    client = GitLabClient(gitlab.url, Options())
    assert device_flow.obtain_tokens(client, Secrets(client_id=CLIENT_ID), approve_code, 60).token in oauth.grants
    assert delays == [1, 2, 4, 9]
