import pytest
from mirror_builder import MirrorBuilder


@pytest.fixture
def builder(shell):
    """A mirror with the group acme and the project acme/app, in the shell's output directory."""
    builder = MirrorBuilder(shell.output_directory)
    builder.add_group("acme")
    builder.add_project("acme/app")
    return builder
