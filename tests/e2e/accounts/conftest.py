import pytest
from fakes.certificates import CertificateAuthority
from fakes.oauth import CLIENT_ID, OAuthProvider

from copima.demo import FakeGitLab


@pytest.fixture
def shell(shell):
    """A shell that does not access the developer's keyring."""
    shell.environment["PYTHON_KEYRING_BACKEND"] = "keyring.backends.fail.Keyring"
    shell.database = shell.home_directory / ".config/copima/database.yaml"
    shell.key_file = shell.home_directory / ".local/share/copima/database.key"
    return shell


@pytest.fixture
def enable_oauth(shell):
    """A function that makes a server an OAuth2 provider, and sets the shell's variables to a pair of its tokens."""

    def enable_oauth(server, **settings):
        oauth = server.intercept = OAuthProvider(server.world, **settings)
        token, refresh_token = oauth.issue_tokens()
        shell.set_server(server, token)
        shell.environment |= {"GITLAB_REFRESH_TOKEN": refresh_token, "COPIMA_OAUTH_CLIENT_ID": CLIENT_ID}
        return oauth

    return enable_oauth


@pytest.fixture
def unset_tokens(shell):
    def unset_tokens():
        shell.environment |= {"GITLAB_TOKEN": None, "GITLAB_REFRESH_TOKEN": None}

    return unset_tokens


@pytest.fixture
def read_all_files(tmp_path):
    """A function that returns the content of all files that the commands wrote, including their output."""
    return lambda: b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()).decode("latin-1")


@pytest.fixture
def tls_gitlab(tmp_path):
    """A GitLab with TLS. The certificate of its authority is in `ca_file`."""
    authority = CertificateAuthority(tmp_path)
    certificate, key = authority.issue_certificate("server")
    with FakeGitLab(certificate=str(certificate), key=str(key)) as server:
        server.ca_file = authority.path
        yield server
