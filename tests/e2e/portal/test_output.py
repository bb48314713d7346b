"""The format of repos.json. The real portal depends on each rule in `assert_valid_entry`."""

import json
import os
import re
import resource
from datetime import UTC, datetime
from functools import partial

import pytest
from e2e.portal.support import METADATA_KEY
from hypothesis import given, settings
from hypothesis import strategies as st

from copima.portal.activity import compute_score
from copima.portal.entries import build_entries
from copima.portal.innersource_metadata import COMPUTED_KEYS, VALUE_PARSERS, parse_metadata
from copima.portal.repository import Repository

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def create_repository(created="2020-01-01", updated="2020-01-01", **fields):
    times = (datetime.fromisoformat(text).replace(tzinfo=UTC) for text in (created, updated))
    return Repository("GitLab", 1, "a/app", "https://gitlab.example.com/a/app", True, *times, **fields)


def iterate_strings(value):
    if isinstance(value, dict):
        for key, child in value.items():
            assert "." not in key and key not in ("constructor", "prototype", "__proto__", "valueOf", "toString")
            yield from iterate_strings(child)
    elif isinstance(value, list):
        for child in value:
            yield from iterate_strings(child)
    elif isinstance(value, str):
        yield value


def assert_valid_entry(entry):
    metadata = entry[METADATA_KEY]
    assert type(entry["id"]) is int or re.fullmatch(r"[a-z][a-z0-9-]*", entry["id"])
    assert entry["full_name"] == f"{entry['owner']['login']}/{entry['name']}"
    assert entry["language"] is None or re.fullmatch(r"[^<>&\"]+", entry["language"])
    assert type(metadata["score"]) is int and 0 <= metadata["score"] < 5000
    assert [type(count) for count in metadata.get("participation", [0] * 52)] == [int] * 52
    assert all(isinstance(metadata.get(key, ""), str) for key in ("title", "motivation", "guidelines"))
    for strings in (metadata["topics"], metadata.get("skills", []), metadata.get("contributions", [])):
        assert isinstance(strings, list) and all(isinstance(text, str) for text in strings)
    for url in (entry["html_url"], metadata.get("docs", "http://"), metadata.get("logo", "http://")):
        assert re.fullmatch(r"(https?://|\./data/)[^\s\"'<>]*", url)
    assert not any(
        isinstance(value, dict) for child in metadata.values() if isinstance(child, dict) for value in child.values()
    )
    assert not any(re.search(r'[\r\n]|(^|[;,])"*[=+@-]', text) for text in iterate_strings(entry))


def test_portal_sanitizes_entries_and_score_when_metadata_is_malicious(portal, malicious_repository_count):
    entries = portal()
    assert len({entry["id"] for entry in entries.values()}) == malicious_repository_count
    for entry in entries.values():
        assert_valid_entry(entry)
    scores = [entry[METADATA_KEY]["score"] for entry in entries.values()]
    assert scores == sorted(scores, reverse=True) and next(iter(entries)) == "lab/valid"
    assert entries["hub/malicious4"][METADATA_KEY]["score"] == 0 and entries["hub/malicious3"][METADATA_KEY][
        "skills"
    ] == ["Rust"]
    assert b"<script" not in (portal.path.parent / entries["lab/valid"][METADATA_KEY]["logo"]).read_bytes()
    assert "hub/malicious9 on" in portal.error_output and "not valid JSON (line 1" in portal.error_output


KEYS = st.sampled_from([*VALUE_PARSERS, *COMPUTED_KEYS, "Title", "x", "a.b", "valueOf"]) | st.text(max_size=3)
TEXTS = st.lists(st.sampled_from([*"=;,\"'<\n\t /\\.@-a", "http://", "HTTPS://h", "javascript:", ".."])).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda child: st.lists(child, max_size=3) | st.dictionaries(KEYS, child, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=5), TEXTS)
def test_build_entries_returns_valid_entry_for_any_metadata(document, text):
    metadata, _ = parse_metadata(json.dumps(document), 0)
    repository = create_repository(
        metadata=metadata, description=text, title=text, default_branch=text, topics=[text], language=text
    )
    (entry,) = build_entries([repository], NOW, {}, is_merged=True)
    assert_valid_entry(entry)
    assert entry[METADATA_KEY]["score"] in (0, 50)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n"title": "App",\r\n"skills": ["Go"], "docs": "https://x.example/a b"}\r\n',
        '{"Title": " App ", "SKILLS": "Go", "docs ": "HTTPS://x.example/a%20b", "logo": "", "language": null}',
    ],
)
def test_parse_metadata_normalizes_bom_case_and_whitespace(text):
    assert parse_metadata(text, len(text)) == (
        {"title": "App", "skills": ["Go"], "docs": "https://x.example/a%20b"},
        [],
    )


@pytest.mark.parametrize("language", ["python", "Python.", "Ｐｙｔｈｏｎ"])
def test_build_entries_unifies_language_spellings(language):
    metadata, _ = parse_metadata(json.dumps({"language": language}), 0)
    entries = build_entries(
        [create_repository(language="Python"), create_repository(metadata=metadata)], NOW, {}, is_merged=False
    )
    assert [entry["language"] for entry in entries] == ["Python", "Python"]


@pytest.mark.parametrize(
    ("expected", "counts", "dates", "fields"),
    [
        (0, (0, 0, 0, 0), ("2020-01-01", "2023-01-01"), {}),
        (
            977,
            (1, 0, 3, 5),
            ("2025-12-02", "2025-12-30T12:00"),
            {"description": "x" * 30, "weekly_commits": [0] * 39 + [2] * 13},
        ),
        (
            440,
            (12, 7, 40, 9),
            ("2022-03-15", "2025-12-12"),
            {
                "metadata": {"motivation": "x" * 31},
                "weekly_commits": [20] * 39 + [6] * 13,
                "guidelines_path": "CONTRIBUTING",
            },
        ),
        (
            3839,
            (331, 0, 136, 98),
            ("2017-01-31", "2026-01-01"),
            {"description": "x" * 69, "weekly_commits": [12] * 52, "guidelines_path": "CONTRIBUTING"},
        ),
        (1, (0, 0, 0, 0), ("2020-01-01", "2025-09-24"), {}),
        (50, (0, 0, 0, 0), ("2020-01-01", "2023-01-01"), {"description": "\U0001f600" * 16, "weekly_commits": []}),
        (1050, (0, 0, 0, 0), ("2099-01-01", "2099-01-01"), {}),
    ],
)
def test_compute_score_matches_published_formula(expected, counts, dates, fields):
    count_fields = dict(zip(("fork_count", "subscriber_count", "star_count", "open_issue_count"), counts, strict=True))
    assert compute_score(create_repository(*dates, **count_fields, **fields), NOW) == expected


def test_portal_preserves_file_mode_and_symlink(portal, shell, project):
    project("a/app")
    umask = os.umask(0o022)
    os.umask(umask)
    shell.run_command("portal", "--to", "site/")
    published_path = shell.working_directory / "site/repos.json"
    assert (published_path.stat().st_mode & 0o777, published_path.parent.stat().st_mode & 0o777) == (
        0o666 & ~umask,
        0o777 & ~umask,
    )
    published_path.write_text("[]")
    published_path.chmod(0o640)
    portal.path.symlink_to(published_path)
    assert set(portal()) == {"a/app"}
    assert portal.path.is_symlink() and published_path.stat().st_mode & 0o777 == 0o640


def test_portal_keeps_file_when_no_repository_is_found(portal, gitlab):
    assert portal() == {}
    assert "would empty the portal" in portal.run_and_expect_failure()


def test_portal_keeps_file_when_disk_is_full(portal, project):
    for index in range(8):
        project(f"a/p{index}", {})
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (4096, 4096))
    assert "Cannot write to repos.json" in portal.run_and_expect_failure(setup_function=limit_file_size)
