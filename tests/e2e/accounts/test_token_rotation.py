import signal

import pytest
from harness import wait_until

from copima.demo import USER_TOKEN

NEW_TOKEN = "a-rotated-token-0123456789"


@pytest.mark.slow
def test_sync_every_sends_new_token_when_token_file_is_rotated(shell, gitlab, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_text(USER_TOKEN)
    shell.run_command("areas")
    gitlab.request_log.clear()
    process = shell.start_command("sync", "--every", "1s", "--token-file", token_file, GITLAB_TOKEN=None)
    error_log = process.log_directory / "err"
    wait_until(lambda: gitlab.request_log)
    token_file.write_text("")
    wait_until(lambda: "uses the previous token" in error_log.read_text())
    gitlab.world.tokens[NEW_TOKEN] = gitlab.world.tokens.pop(USER_TOKEN)
    token_file.write_text(f"{NEW_TOKEN}\n")
    wait_until(lambda: any(call.token == NEW_TOKEN and call.status == 200 for call in gitlab.request_log), 30)
    process.send_signal(signal.SIGINT)
    assert process.wait().exit_code == 130
    assert all(call.token for call in gitlab.request_log)
