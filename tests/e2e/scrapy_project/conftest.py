import pytest

from copima.demo import FakeGitLab, FakeResponse


@pytest.fixture
def issues(gitlab):
    """A public and a confidential issue in acme/app, each with more than one page of notes."""
    world = gitlab.world
    project = world.ensure_project("acme/app")
    public, confidential = (world.add_row("issues", project, confidential=flag) for flag in (False, True))
    for issue, body in ((public, "a comment"), (confidential, "top secret")):
        for _ in range(110):
            world.add_row("notes", issue, body=body)
    return public, confidential


@pytest.fixture
def other_host():
    """A second server, which must get no token."""
    with FakeGitLab() as server:
        server.intercept = lambda request: FakeResponse(200, "<html><b>elsewhere</b></html>")
        yield server
