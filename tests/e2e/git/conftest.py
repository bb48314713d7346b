import pytest
from e2e.git.repositories import start_git_server


@pytest.fixture
def server(tmp_path):
    with start_git_server(tmp_path) as started:
        yield started
