import pytest
from e2e.storage.support import DAY


@pytest.fixture
def app(gitlab):
    """The project acme/app, with six issues that have a note each, beside five other projects. All are two days old."""
    world = gitlab.world
    project = world.ensure_project("acme/app")
    for _ in range(6):
        world.add_row("notes", world.add_row("issues", project))
    world.push_commit(project)
    for index in range(5):
        world.add_row("issues", world.ensure_project(f"other/project{index}"))
    world.clock.advance_time(2 * DAY)
    return project
