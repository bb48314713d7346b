import json

import pytest
from cassette import CASSETTE_DIRECTORY, run_with_cassette

from copima.demo import USER_TOKEN


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(CASSETTE_DIRECTORY.glob("*.expected.json")), ids=lambda path: path.name)
def test_crawl_replays_cassette_without_server(shell, path):
    expected = json.loads(path.read_text())
    record_counts = run_with_cassette(shell, path.name.removesuffix(".expected.json"), expected["group"])
    assert record_counts == expected["stored"], "If the queries have changed, record again: see tests/cassette.py"


def test_bundled_cassette_contains_no_token():
    texts = [path.read_text() for path in CASSETTE_DIRECTORY.glob("fake.*.json")]
    assert any("Bearer <TOKEN>" in text for text in texts)
    assert not any(USER_TOKEN in text for text in texts)
