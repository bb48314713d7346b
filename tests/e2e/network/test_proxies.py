import socket

import pytest
from fakes.oauth import CLIENT_ID
from fakes.proxies import ForwardProxy

from copima.network.errors import NetworkError
from copima.network.proxies import find_proxy

COMMANDS = (["test"], ["areas"])
slow = pytest.mark.slow


@pytest.fixture
def set_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "expected_url", "expected_credentials"),
    [
        ({"https_proxy": "proxy.example:3128"}, "http://proxy.example:3128", None),
        ({"HTTPS_PROXY": " HTTP://Proxy.Example:3128/ "}, "http://proxy.example:3128", None),
        ({"https_proxy": "a.example", "HTTPS_PROXY": "b.example"}, "http://a.example:80", None),
        ({"https_proxy": "https://[::1]"}, "https://[::1]:443", None),
        ({"ALL_PROXY": "socks5h://proxy.example"}, "socks5h://proxy.example:1080", None),
        ({"all_proxy": "a.example", "https_proxy": "b.example:1"}, "http://b.example:1", None),
        ({"https_proxy": "corp%5Cuser:p%40ss@proxy.example:1"}, "http://proxy.example:1", ("corp\\user", "p@ss")),
        ({"https_proxy": "http://user:p@s/s#:@proxy.example:1"}, "http://proxy.example:1", ("user", "p@s/s#:")),
        ({"http_proxy": "proxy.example:1"}, None, None),
        ({"https_proxy": "", "HTTPS_PROXY": "proxy.example:1"}, None, None),
    ],
)
def test_find_proxy_accepts_common_variable_forms(set_variables, variables, expected_url, expected_credentials):
    set_variables(**variables)
    proxy = find_proxy("https://gitlab.example.org/api")
    assert (proxy and proxy.url, proxy and proxy.credentials) == (expected_url, expected_credentials)


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("*", "gitlab.example.org", True),
        ("other, .EXAMPLE.org", "gitlab.example.org", True),
        ("other *.example.org", "gitlab.example.org", True),
        (".example.org", "example.org", True),
        ("example.org", "notexample.org", False),
        ("example.org:443", "gitlab.example.org", True),
        ("example.org:8443", "gitlab.example.org", False),
        ("192.0.2.0/24", "192.0.2.7:8443", True),
        ("192.0.2.0/30,gitlab", "192.0.2.7", False),
        ("::1", "[::1]:8443", True),
        ("[::1]:8443", "[::1]:8443", True),
        (",", "gitlab.example.org", False),
    ],
)
def test_find_proxy_returns_none_when_no_proxy_matches(set_variables, no_proxy, host, is_direct):
    set_variables(https_proxy="proxy.example:1", NO_PROXY=no_proxy)
    assert (find_proxy(f"https://{host}/api") is None) == is_direct


@pytest.mark.parametrize("value", ["socks4://user:hunter22@proxy.example", "user:hunter22@proxy.example:port", "://"])
def test_find_proxy_error_names_variable_and_omits_password(set_variables, value):
    set_variables(HTTPS_PROXY=value)
    with pytest.raises(NetworkError, match="HTTPS_PROXY is not a supported proxy URL") as error:
        find_proxy("https://gitlab.example.org")
    assert "hunter22" not in str(error.value)


@pytest.mark.parametrize(
    ("variable", "template", "expected_method"),
    [("https_proxy", "{}", "CONNECT"), pytest.param("ALL_PROXY", "socks5h://{}", "SOCKS", marks=slow)],
)
def test_all_commands_use_proxy_when_variable_is_set(shell, tls_gateway, proxy, variable, template, expected_method):
    sign_in = ["auth", "--device", "--oauth-client-id", CLIENT_ID]
    for command in (*COMMANDS, ["portal"], sign_in):
        proxy.log.clear()
        shell.run_command(
            *command, expected_exit_code=2 if command is sign_in else 0, **{variable: template.format(proxy.address)}
        )
        assert {request.method for request in proxy.log} == {expected_method}
        assert not any("authorization" in request.headers for request in proxy.log)


@slow
def test_crawl_succeeds_when_proxy_uses_tls(shell, tls_gateway, authority):
    with ForwardProxy(authority.create_server_context()) as proxy:
        for command in COMMANDS:
            proxy.log.clear()
            shell.run_command(*command, https_proxy=proxy.url)
            assert proxy.log


@pytest.mark.parametrize("server_fixture", ["tls_gateway", pytest.param("gateway", marks=slow)])
@pytest.mark.parametrize(("status", "expected_remedy"), [(407, "USER:PASSWORD"), (403, "no_proxy")])
def test_error_names_proxy_when_proxy_rejects_request(shell, proxy, request, server_fixture, status, expected_remedy):
    request.getfixturevalue(server_fixture)
    proxy.error_status = status
    for command in COMMANDS:
        result = shell.run_command(*command, expected_exit_code=2, all_proxy=f"user:hunter22@{proxy.address}")
        output = result.stdout + result.stderr
        assert f"proxy {proxy.url} (from all_proxy)" in output and str(status) in output and expected_remedy in output
        assert "hunter22" not in output and "read_api" not in output


def test_proxy_credentials_reach_only_proxy(shell, tls_gateway, proxy):
    proxy.credentials = b"user:p@ssword1"
    result = shell.run_command("areas", "--log-level", "debug", https_proxy=f"user:p%40ssword1@{proxy.address}")
    assert proxy.log and "ssword1" not in result.stderr
    assert not any("proxy-authorization" in request.headers for request in tls_gateway.log)


@slow
def test_error_names_proxy_when_proxy_is_down_unless_no_proxy_matches(shell, tls_gateway):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        for command in COMMANDS:
            result = shell.run_command(*command, expected_exit_code=2, https_proxy=address)
            assert (
                f"The proxy http://{address} (from https_proxy) refuses the connection" in result.stdout + result.stderr
            )
            shell.run_command(*command, https_proxy=address, no_proxy="127.0.0.0/8")
