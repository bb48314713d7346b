import socket

import pytest


@pytest.fixture
def closed_port():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed_socket.getsockname()[1]}"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--node {port}", "connection refused"),
        ("--node {gitlab}", "is not a scrapyd"),
        ("--node ftp://{port}", "not a valid URL"),
        ("--node http://user1:hunter22@{port}", "~/.netrc"),
        ("--node {port} --account a --account b", "--account once"),
        ("--node {port} --only isues", "Did you mean issues?"),
    ],
)
def test_cluster_reports_usage_error_before_scheduling(shell, gitlab, closed_port, arguments, expected_message):
    result = shell.run_command(
        "cluster", *arguments.format(port=closed_port, gitlab=gitlab.url).split(), expected_exit_code=2
    )
    assert expected_message in result.stderr
    assert "hunter22" not in result.stderr
    assert not any(call.token for call in gitlab.request_log)
