import json
import os
import pty
import stat
import subprocess
import sys
import termios
from contextlib import suppress
from functools import partial

import pytest

from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, USER_TOKEN, FakeGitLab

KEYRING_MODULE = """
import pathlib, keyring.backend
class Keyring(keyring.backend.KeyringBackend):
    priority, file = 1, pathlib.Path("keyring.txt")
    def get_password(self, service, name): return self.file.read_text() if self.file.exists() else None
    def set_password(self, service, name, password): self.file.write_text(password)
"""


def redirect_stdin(path):
    """Return a `prepare` function. It is pickled for another process, so it consists of importable functions."""
    return partial(exec, f"import sys; sys.stdin = open({str(path)!r})", {})


def get_sent_token(shell, gitlab, *arguments, **variables):
    gitlab.request_log.clear()
    shell.run_command("test", *arguments, **variables)
    (token,) = {call.token for call in gitlab.request_log}
    return token


def list_accounts(shell):
    return json.loads(shell.run_command("account", "list", "--json").stdout)


@pytest.fixture
def work_account(shell, gitlab, unset_tokens):
    shell.run_command("account", "add", "work")
    unset_tokens()


def test_account_add_stores_encrypted_token_that_crawl_uses(shell, gitlab, work_account, read_all_files):
    shell.run_command("areas")
    assert {call.token for call in gitlab.request_log} == {USER_TOKEN}
    assert USER_TOKEN not in read_all_files()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (shell.database, shell.key_file)] == [0o600, 0o600]
    assert list_accounts(shell) == [
        {"name": "work", "host": gitlab.url, "username": "user1", "kind": "token", "key": "file"}
    ]


@pytest.mark.slow
def test_scrapy_crawl_uses_account_host_when_host_is_unset(shell, gitlab, work_account):
    result = shell.run_command("crawl", "areas", "-s", "COPIMA_ACCOUNT=Work", program="scrapy", GITLAB_HOST=None)
    assert gitlab.url in result.stderr and {call.token for call in gitlab.request_log} == {USER_TOKEN}


@pytest.mark.parametrize("source", ["pipe", "file"])
def test_account_add_strips_bom_and_whitespace_from_token(shell, gitlab, unset_tokens, source):
    unset_tokens()
    file = shell.working_directory / "token.txt"
    file.write_bytes(f"\ufeff {GUEST_TOKEN}\r\n".encode())
    shell.run_command(
        "account", "add", *["--token-file", file] * (source == "file"), setup_function=redirect_stdin(file)
    )
    assert get_sent_token(shell, gitlab) == GUEST_TOKEN


def run_in_terminal(shell, arguments, prompt, input_text):
    """Type `input_text` after `prompt`, and return the terminal output."""
    primary_fd, secondary_fd = pty.openpty()
    environment = {name: value for name, value in shell.environment.items() if value}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], secondary_fd)
    command = [sys.executable, "-m", "copima", *arguments]
    with subprocess.Popen(
        command, env=environment, cwd=shell.working_directory, start_new_session=True, **streams
    ) as process:
        os.close(secondary_fd)
        output = b""
        while prompt.encode() not in output:
            output += os.read(primary_fd, 1000)
        while termios.tcgetattr(primary_fd)[3] & termios.ECHO and process.poll() is None:
            pass
        os.write(primary_fd, f"{input_text}\n".encode())
        with suppress(OSError):  # Linux raises EIO when the other end is closed
            while chunk := os.read(primary_fd, 1000):
                output += chunk
    os.close(primary_fd)
    assert process.returncode == 0, output
    return output.decode()


@pytest.mark.slow
def test_prompts_do_not_echo_token_or_passphrase(shell, gitlab, unset_tokens):
    unset_tokens()
    shell.environment["COPIMA_PASSPHRASE"] = "four plain words here"
    assert USER_TOKEN not in run_in_terminal(shell, ["account", "add"], "Access token", USER_TOKEN)
    del shell.environment["COPIMA_PASSPHRASE"]
    assert "plain words" not in run_in_terminal(shell, ["areas"], "Passphrase", "four plain words here")
    assert {call.token for call in gitlab.request_log} == {USER_TOKEN}


def test_account_add_stores_nothing_when_token_or_name_is_invalid(shell, gitlab):
    assert "No token was given" in shell.run_command("account", "add", expected_exit_code=2, GITLAB_TOKEN=None).stderr
    assert (
        "was not stored"
        in shell.run_command("account", "add", expected_exit_code=2, GITLAB_TOKEN="not-a-known-token").stderr
    )
    assert "Invalid account name" in shell.run_command("account", "add", "../a b", expected_exit_code=2).stderr
    assert not shell.database.exists()


def test_account_selection_follows_precedence_when_token_is_also_set(shell, gitlab, work_account):
    assert get_sent_token(shell, gitlab, GITLAB_TOKEN=ADMIN_TOKEN) == ADMIN_TOKEN
    assert get_sent_token(shell, gitlab, "--account", "work", GITLAB_TOKEN=ADMIN_TOKEN) == USER_TOKEN
    (shell.working_directory / "copima.yaml").write_text("gitlab: {account: work}")
    assert get_sent_token(shell, gitlab, GITLAB_TOKEN=ADMIN_TOKEN) == ADMIN_TOKEN
    assert get_sent_token(shell, gitlab, GITLAB_TOKEN=ADMIN_TOKEN, COPIMA_ACCOUNT="work") == USER_TOKEN


@pytest.mark.slow
def test_account_commands_fail_when_name_or_selection_is_ambiguous(shell, gitlab, work_account):
    assert (
        "belongs to user1"
        in shell.run_command("account", "add", "WORK", expected_exit_code=2, GITLAB_TOKEN=ADMIN_TOKEN).stderr
    )
    shell.run_command("account", "add", "admin", GITLAB_TOKEN=ADMIN_TOKEN)
    result = shell.run_command("crawl", "areas", program="scrapy", expected_exit_code=2)
    assert result.stderr.splitlines()[-1].endswith("Select one with --account: work, admin.")
    shell.run_command("account", "remove", "work")
    assert get_sent_token(shell, gitlab) == ADMIN_TOKEN


def test_stored_token_is_not_sent_when_host_differs(shell, gitlab, work_account):
    with FakeGitLab() as other_gitlab:
        assert (
            f"belongs to {gitlab.url}"
            in shell.run_command("areas", "--account", "work", "--host", other_gitlab.url, expected_exit_code=2).stderr
        )
        shell.run_command("test", "--host", other_gitlab.url, expected_exit_code=2)
        shell.database.write_text(shell.database.read_text().replace(gitlab.url, other_gitlab.url))
        assert (
            "cannot be decrypted" in shell.run_command("test", "--host", other_gitlab.url, expected_exit_code=2).stdout
        )
    assert {call.token for call in other_gitlab.request_log} == {None}


@pytest.mark.slow
def test_error_lists_accounts_when_name_is_unknown(shell, gitlab, work_account):
    assert (
        "Choose from: work"
        in shell.run_command("areas", "--account", "wrok", expected_exit_code=2, GITLAB_HOST=None).stderr
    )


@pytest.mark.slow
def test_account_requires_passphrase_and_writes_no_key_file(shell, gitlab, unset_tokens):
    shell.run_command("account", "add", "work", COPIMA_PASSPHRASE="caf\u00e9 au lait")
    unset_tokens()
    assert not shell.key_file.exists()
    assert "Set COPIMA_PASSPHRASE" in shell.run_command("test", expected_exit_code=2).stdout
    assert (
        "cannot be decrypted with your passphrase"
        in shell.run_command("test", expected_exit_code=2, COPIMA_PASSPHRASE="tea").stdout
    )
    assert get_sent_token(shell, gitlab, COPIMA_PASSPHRASE="cafe\u0301 au lait\n") == USER_TOKEN


@pytest.mark.slow
def test_account_key_is_in_keyring_when_keyring_is_available(shell, gitlab, unset_tokens):
    (shell.working_directory / "own_keyring.py").write_text(KEYRING_MODULE)
    keyring = {"PYTHON_KEYRING_BACKEND": "own_keyring.Keyring"}
    keyring["setup_function"] = partial(exec, "import sys; sys.path.append('.')", {})
    assert "OS keyring" in shell.run_command("account", "add", "work", **keyring).stdout
    unset_tokens()
    assert not shell.key_file.exists() and get_sent_token(shell, gitlab, **keyring) == USER_TOKEN
    assert "Unlock the keyring" in shell.run_command("test", expected_exit_code=2).stdout


@pytest.mark.slow
def test_account_key_is_in_file_when_keyring_discards_writes(shell, gitlab):
    shell.run_command("account", "add", PYTHON_KEYRING_BACKEND="keyring.backends.null.Keyring")
    assert list_accounts(shell)[0]["key"] == "file"


@pytest.mark.slow
def test_account_add_succeeds_when_key_file_is_lost(shell, gitlab, work_account):
    shell.key_file.unlink()
    assert "Restore that file" in shell.run_command("test", expected_exit_code=2).stdout
    shell.run_command("account", "add", "work", GITLAB_TOKEN=USER_TOKEN)
    assert get_sent_token(shell, gitlab) == USER_TOKEN


@pytest.mark.parametrize(
    ("text", "expected_text"), [("{", "corrupt"), ("- a", "corrupt"), ("version: 2", "Upgrade copima")]
)
def test_account_add_keeps_store_when_it_is_unreadable(shell, gitlab, text, expected_text):
    shell.database.parent.mkdir(parents=True)
    shell.database.write_text(text)
    assert expected_text in shell.run_command("account", "add", expected_exit_code=2).stderr
    assert shell.database.read_text() == text


@pytest.mark.slow
def test_account_add_keeps_all_accounts_when_run_concurrently(shell, gitlab, unset_tokens):
    processes = [shell.start_command("account", "add", f"name{index}", "--offline") for index in range(4)]
    assert [process.wait().exit_code for process in processes] == [0] * 4
    unset_tokens()
    assert [get_sent_token(shell, gitlab, "--account", f"name{index}") for index in range(4)] == [USER_TOKEN] * 4


def test_scrapy_crawl_uses_account_when_passed_as_spider_argument(shell, gitlab, work_account):
    gitlab.request_log.clear()
    shell.run_command("crawl", "areas", "-a", "account=work", program="scrapy")
    assert {call.token for call in gitlab.request_log} == {USER_TOKEN}
