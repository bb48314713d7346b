import json
import signal
import socket
import stat
from http.client import HTTPConnection

import pytest
from fakes.oracle import get_expected_keys
from harness import read_keys, wait_until

from copima.demo import USER_TOKEN


def find_endpoint_files(shell):
    return list(shell.home_directory.glob(".config/copima/control/*/*.json"))


@pytest.fixture
def crawl(shell, tiny_gitlab):
    """A crawl whose rate limit keeps it running for the whole test."""
    running = shell.start_command("crawl", "--rate-limit", "1", "--concurrency", "2", JSONRPC_ENABLED=1)
    wait_until(lambda: find_endpoint_files(shell))
    yield running
    running.send_signal(signal.SIGKILL)


def post_message(shell, body, token=None):
    endpoint = json.loads(find_endpoint_files(shell)[0].read_text())
    connection = HTTPConnection(endpoint["url"].removeprefix("http://"))
    body = body if isinstance(body, str) else json.dumps(body)
    connection.request("POST", "/", body, {"Authorization": f"Bearer {token or endpoint['token']}"})
    response = connection.getresponse()
    assert not any(name.lower().startswith("access-control") for name in response.headers)
    return response.status, json.loads(response.read() or "null")


def build_request(method, **fields):
    return {"jsonrpc": "2.0", "id": 7, "method": method, **fields}


@pytest.mark.slow
def test_paused_crawl_sends_no_requests_and_resumes_at_new_rate(shell, tiny_gitlab, crawl):
    def get_status():
        return post_message(shell, build_request("status"))[1]["result"]

    wait_until(lambda: "steps" in get_status())  # the server info has been fetched
    assert shell.run_command("control", "pause").stdout.startswith("Paused")
    paused_status = get_status()
    assert "none" in shell.run_command("control", "rate-limit", "0").stdout
    wait_until(lambda: get_status()["elapsedSeconds"] > paused_status["elapsedSeconds"] + 1)
    assert (get_status()["state"], get_status()["requests"]) == ("paused", paused_status["requests"])
    assert json.loads(shell.run_command("control", "stats", "--json").stdout)["downloader/request_count"] == len(
        tiny_gitlab.request_log
    )
    shell.run_command("control", "resume", "--output", "output")
    assert crawl.wait().exit_code == 0
    assert read_keys(shell.output_directory) == get_expected_keys(tiny_gitlab, USER_TOKEN)
    assert not find_endpoint_files(shell)


def test_server_rejects_wrong_token_and_invalid_requests(shell, crawl):
    assert stat.S_IMODE(find_endpoint_files(shell)[0].stat().st_mode) == 0o600
    assert post_message(shell, build_request("stop"), token="wrong")[0] == 401
    for body, code in [
        ("{", -32700),
        ([], -32600),
        ({"method": "status", "id": 1}, -32600),
        (build_request("_close"), -32601),
        (build_request("status", params=[1]), -32602),
        (build_request("set_rate_limit", params={"rate": -1}), -32602),
        (build_request("set_rate_limit", params=[None]), -32602),
    ]:
        assert post_message(shell, body)[1]["error"]["code"] == code
    notification = {"jsonrpc": "2.0", "method": "set_rate_limit", "params": [0.5]}
    assert post_message(shell, notification) == (204, None)
    _, (status, stats) = post_message(shell, [build_request("status"), notification, build_request("stats")])
    assert (status["id"], status["result"]["rateLimit"]) == (7, 0.5)
    assert USER_TOKEN not in json.dumps([status, stats])
    assert "writes to" in shell.run_command("control", "stop", "--output", "elsewhere", expected_exit_code=2).stderr
    shell.run_command("control", "pause")
    shell.run_command("control", "stop")
    assert crawl.wait().exit_code == 130


def test_control_ignores_endpoint_of_killed_crawl(shell, crawl):
    crawl.send_signal(signal.SIGKILL)
    crawl.wait()
    assert "JSONRPC_ENABLED=1" in shell.run_command("control", "status", expected_exit_code=2).stderr
    assert not find_endpoint_files(shell)


def test_json_rpc_is_disabled_by_default(shell, gitlab):
    shell.run_command("areas")
    assert not (shell.home_directory / ".config/copima/control").exists()


def test_crawl_fails_when_address_is_not_loopback_or_port_is_in_use(shell, gitlab):
    def get_error_output(setting):
        return shell.run_command(
            "crawl", "areas", "-s", "JSONRPC_ENABLED=1", "-s", setting, program="scrapy", expected_exit_code=2
        ).stderr

    assert "must be a loopback address" in get_error_output("JSONRPC_HOST=everywhere")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Choose another JSONRPC_PORT" in get_error_output(f"JSONRPC_PORT={listener.getsockname()[1]}")
    assert not gitlab.request_log


def break_stats_method():
    from copima.extensions.control import JsonRpcControl

    def raise_error(self):
        raise KeyError("missing")

    JsonRpcControl.get_stats = raise_error


def test_batch_returns_internal_error_only_for_failing_method(shell, tiny_gitlab):
    from e2e.service.test_control import break_stats_method as prepare

    shell.start_command("crawl", "--rate-limit", "1", JSONRPC_ENABLED=1, setup_function=prepare)
    wait_until(lambda: find_endpoint_files(shell))
    status, responses = post_message(shell, [build_request("status"), build_request("stats"), build_request("pause")])
    assert status == 200
    assert [response.get("error", {}).get("code") for response in responses] == [None, -32603, None]
    # The control client must ignore proxy variables.
    assert shell.run_command("control", "status", all_proxy="127.0.0.1:1").stdout.startswith("Paused")
