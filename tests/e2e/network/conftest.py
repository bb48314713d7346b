import pytest
from fakes.certificates import CertificateAuthority
from fakes.proxies import ForwardProxy, Gateway

from copima.demo import USER_TOKEN


@pytest.fixture
def shell(shell):
    shell.environment["PYTHON_KEYRING_BACKEND"] = "keyring.backends.fail.Keyring"
    return shell


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


@pytest.fixture
def proxy():
    with ForwardProxy() as server:
        yield server


@pytest.fixture
def gateway(shell, gitlab):
    """A gateway in front of `gitlab`, which the shell uses as its host."""
    with Gateway(gitlab) as server:
        shell.set_server(server, USER_TOKEN)
        yield server


@pytest.fixture
def tls_gateway(shell, gitlab, authority):
    """A gateway with TLS in front of `gitlab`. The shell trusts its certificate."""
    with Gateway(gitlab, authority.create_server_context()) as server:
        shell.set_server(server, USER_TOKEN)
        shell.environment["COPIMA_CA_FILE"] = authority.path
        yield server
