import os
import random
import shutil

import pytest

from copima.analysis import modelling, outline, rows, tables
from copima.analysis.views import open_views
from copima.storage.cache import get_cache_directory


def create_issue(number, title="Title"):
    return {"id": f"gid://gitlab/Issue/{number}", "title": title, "createdAt": "2026-01-01T00:00:00Z"}


@pytest.fixture
def encoded_rows(monkeypatch):
    """The records that the cache has converted."""
    records, encode_row = [], rows.RowEncoder.encode_row
    monkeypatch.setattr(rows.RowEncoder, "encode_row", lambda *args: records.append(args[1]) or encode_row(*args))
    return records


@pytest.mark.slow
@pytest.mark.parametrize("min_base_row_count", [0, 1000])
def test_cached_views_equal_files_after_random_edits(files, monkeypatch, min_base_row_count):
    monkeypatch.setattr(tables, "MIN_BASE_ROW_COUNT", min_base_row_count)
    monkeypatch.setattr(tables, "MAX_DELTA_SHARE", 0.5)
    monkeypatch.setattr(modelling, "MAX_BATCH_ROW_COUNT", 10)
    rng, stored = random.Random(1), {files.app: {}, files.lib: {}}
    for area, start in zip(stored, (0, 100), strict=True):
        stored[area] = {number: create_issue(number) for number in range(start, start + 20)}
        files.add_records("issues", *stored[area].values(), area=area)
    for step in range(8):
        area = rng.choice(list(stored))
        records, number = stored[area], rng.choice(list(stored[area]))
        records[number] = create_issue(number, f"Step {step}")
        if step % 2:  # as a compaction does
            del records[rng.choice(list(records))]
            (files.root / files.paths[area] / "issues.jsonl").unlink()
        files.add_records("issues", *(records.values() if step % 2 else [records[number]]), area=area)
        expected = sorted((record["id"], record["title"]) for records in stored.values() for record in records.values())
        assert files.run_query("issues", "id, title") == expected
        if step % 3 == 1:
            assert files.run_query("timeline_events", "thread_id") == [row[:1] for row in expected]


def test_cache_converts_only_new_lines(files, encoded_rows):
    files.add_records("issues", *map(create_issue, range(10)))
    files.run_query("issues")
    encoded_rows.clear()
    files.add_records("issues", create_issue(3, "Changed"))
    assert len(files.run_query("issues")) == 10 and [each["title"] for each in encoded_rows] == ["Changed"]


def test_cache_detects_edit_that_keeps_size_and_modification_time(files, monkeypatch):
    monkeypatch.setattr(outline, "TIMESTAMP_RESOLUTION_NS", 0)
    files.add_records("issues", create_issue(1, "aaa"))
    files.run_query("issues")
    stat = (path := files.root / "acme/app/issues.jsonl").stat()
    path.write_text(path.read_text().replace("aaa", "bbb"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    files.add_records("issues", create_issue(2, "ccc"), area=files.lib)
    assert files.run_query("issues", "title") == [("bbb",), ("ccc",)]


@pytest.mark.parametrize("pattern", ["*.parquet", "*.index", "@outline"])
def test_damaged_cache_is_rebuilt(files, pattern):
    files.add_records("issues", create_issue(1))
    files.run_query("issues")
    for path in (paths := list(get_cache_directory(files.root).rglob(pattern))):
        path.write_bytes(b"damaged")
    assert paths and files.run_query("issues", "title") == [("Title",)]


def test_open_view_keeps_its_rows_while_another_reader_updates_cache(files):
    files.add_records("issues", create_issue(1))
    with open_views(files.root) as views:
        views.load_views("issues")
        files.add_records("issues", create_issue(2))
        assert len(files.run_query("issues")) == 2
        assert views.db.sql("SELECT count(*) FROM issues").fetchall() == [(1,)]


def test_query_writes_nothing_to_mirror_and_needs_no_cache_directory(files, monkeypatch, tmp_path):
    files.add_records("issues", create_issue(1))
    paths = set(files.root.rglob("*"))
    files.run_query("issues")
    assert not get_cache_directory(files.root).stat().st_mode & 0o077
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("not a directory")
    assert files.run_query("issues", "title") == [("Title",)] and set(files.root.rglob("*")) == paths
