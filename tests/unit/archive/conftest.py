import pytest
from mirror_builder import MirrorBuilder


@pytest.fixture
def builder(tmp_path, monkeypatch):
    """A mirror with the group acme and the project acme/app, and a cache directory of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    builder = MirrorBuilder(tmp_path / "mirror")
    builder.add_group("acme")
    builder.add_project("acme/app")
    return builder
