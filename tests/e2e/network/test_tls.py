import ssl

import pytest
from fakes.certificates import CertificateAuthority
from fakes.oauth import CLIENT_ID, OAuthProvider

from copima.config.options import Options
from copima.network.connection import ConnectionConfig
from copima.network.errors import TlsError

COMMANDS = (["test"], ["areas"])
slow = pytest.mark.slow


@pytest.fixture
def mutual_tls_gateway(tls_gateway, authority):
    tls_gateway.ssl_context = authority.create_server_context(require_client_cert=True)
    return tls_gateway


def get_error_output(shell, *arguments, **variables):
    result = shell.run_command(*arguments, expected_exit_code=2, **variables)
    return result.stdout + result.stderr


@pytest.mark.parametrize("tls_version", [ssl.TLSVersion.TLSv1_3, pytest.param(ssl.TLSVersion.TLSv1_2, marks=slow)])
def test_error_names_client_cert_when_server_requires_one(shell, mutual_tls_gateway, tls_version):
    mutual_tls_gateway.ssl_context.maximum_version = tls_version
    for command in COMMANDS:
        output = get_error_output(shell, *command)
        assert "requires a client certificate" in output and "--ca-file" not in output


def test_all_commands_succeed_when_client_cert_is_valid(shell, gitlab, mutual_tls_gateway, authority, tmp_path):
    certificate, key = authority.issue_certificate("client")
    oauth = gitlab.intercept = OAuthProvider(gitlab.world)
    token, refresh_token = oauth.issue_tokens()
    variables = {"GITLAB_TOKEN": token, "GITLAB_REFRESH_TOKEN": refresh_token, "COPIMA_OAUTH_CLIENT_ID": CLIENT_ID}
    for command in (*COMMANDS, ["portal"], ["account", "refresh"]):
        shell.run_command(*command, "--client-cert", certificate, "--client-key", key, **variables)
    assert oauth.refresh_count == 1
    combined_file = tmp_path / "combined.pem"
    combined_file.write_bytes(b"\xef\xbb\xbf" + (key.read_bytes() + certificate.read_bytes()).replace(b"\n", b"\r\n"))
    shell.run_command("crawl", "areas", "-s", f"COPIMA_CLIENT_CERT={combined_file}", program="scrapy")


@slow
def test_error_names_client_cert_when_server_rejects_it(shell, mutual_tls_gateway, tmp_path):
    certificate, key = CertificateAuthority(tmp_path, "other-ca").issue_certificate("client")
    for command in COMMANDS:
        output = get_error_output(shell, *command, "--client-cert", certificate, "--client-key", key)
        assert f"rejected the client certificate {certificate}" in output


@pytest.mark.parametrize(
    ("certificate_name", "key_name", "expected_message"),
    [
        ("client.crt", None, "pass that with --client-key"),
        ("client.crt", "other.key", "matching private key"),
        ("client.crt", "missing.key", r"--client-key \(.*missing.key\): No such file"),
        ("encrypted.crt", "encrypted.key", "the private key is encrypted"),
        (None, "client.key", "without --client-cert"),
    ],
)
def test_ssl_context_error_names_cause_when_client_files_are_invalid(
    authority, tmp_path, certificate_name, key_name, expected_message
):
    for name, password in (("client", None), ("other", None), ("encrypted", b"password")):
        authority.issue_certificate(name, password)
    options = Options(
        client_cert=certificate_name and tmp_path / certificate_name, client_key=key_name and tmp_path / key_name
    )
    with pytest.raises(TlsError, match=expected_message):
        ConnectionConfig.from_options(options).create_ssl_context(with_client_cert=True)


@pytest.mark.parametrize(
    "variable",
    ["REQUESTS_CA_BUNDLE", *(pytest.param(name, marks=slow) for name in ("CURL_CA_BUNDLE", "SSL_CERT_FILE"))],
)
def test_commands_trust_authority_when_ca_variable_is_set(shell, tls_gateway, authority, variable):
    for command in COMMANDS:
        assert "--ca-file" in get_error_output(shell, *command, COPIMA_CA_FILE=None)
        shell.run_command(*command, COPIMA_CA_FILE=None, **{variable: authority.path})


@slow
def test_error_names_variable_when_ca_bundle_is_missing(shell, tls_gateway):
    for command in COMMANDS:
        output = get_error_output(shell, *command, COPIMA_CA_FILE=None, REQUESTS_CA_BUNDLE="missing.pem")
        assert "Cannot load REQUESTS_CA_BUNDLE (missing.pem)" in output
    assert not tls_gateway.log
