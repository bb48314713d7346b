from contextlib import closing

import pytest
from harness import Shell

from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world

pytest.register_assert_rewrite("fakes.oracle")


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as new_shell:
        yield new_shell


@pytest.fixture
def gitlab(shell):
    """A fake GitLab with three users and no other data. The shell's environment variables point to it."""
    with FakeGitLab() as server:
        shell.set_server(server, USER_TOKEN)
        yield server


@pytest.fixture
def tiny_gitlab(shell):
    """A fake GitLab with six projects and records of every type. The shell's environment variables point to it."""
    with FakeGitLab(create_seeded_world("tiny")) as server:
        shell.set_server(server, USER_TOKEN)
        yield server
