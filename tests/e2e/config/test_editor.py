import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from copima.config.catalog import OPTIONS
from copima.config.editor import update_options
from copima.config.files import read_config_file

COMMENTED_YAML = """\
# Our study
---
repository:
    commitsDepth: 100  # recent ones
    filesInclude:
      - "*.md # no comment"  # prose
      - "*.txt"

    # Tags are cheap
    tags: true
# The end
"""


def read_raw_values(path):
    return {entry.option.name: entry.raw_value for entry in read_config_file(path).entries}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_set_and_unset_preserve_comments_encoding_and_mode(copima, local_file, encoding, newline):
    local_file.write_text(COMMENTED_YAML, encoding=encoding, newline=newline)
    local_file.chmod(0o640)
    copima("config", "set", "commits-depth", "500", "--local")
    copima("config", "unset", "repository.filesInclude", "--local")
    copima("config", "set", "repository.tree", "No", "--local")
    copima("config", "set", "scope.groups", "a,b", "null", "--local")
    expected = """\
# Our study
---
repository:
    commitsDepth: 500  # recent ones
      # prose

    # Tags are cheap
    tags: true
    tree: false
# The end

scope:
    groups: [a, b, "null"]
"""
    assert local_file.read_bytes() == expected.replace("\n", newline).encode(encoding)
    assert local_file.stat().st_mode & 0o777 == 0o640
    assert [path.name for path in local_file.parent.iterdir()] == ["copima.yaml"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "\ncrawl:\n  timeout: 6\n"),
        ("# only a comment", "# only a comment\n\ncrawl:\n  timeout: 6\n"),
        ("crawl: {timeout: 5, rateLimit: 1}", "crawl: {timeout: 6, rateLimit: 1}\n"),
        ("Crawl:\n  Timeout: '5'\n", "Crawl:\n  Timeout: '6'\n"),
        ("crawl.timeout: 5\n", "crawl.timeout: 6\n"),
        ("crawl: null\n", "crawl:\n  timeout: 6\n"),
        ("crawl:  # empty\n", "crawl:  # empty\n  timeout: 6\n"),
        ("crawl:\n  resume: True\n\n# Logs\nlog: ~\n", "crawl:\n  resume: True\n  timeout: 6\n\n# Logs\nlog: ~\n"),
        ("log:\n  level: info\n...\n", "log:\n  level: info\ncrawl:\n  timeout: 6\n...\n"),
    ],
)
def test_set_changes_only_its_key_in_each_yaml_style(copima, user_file, before, after):
    user_file.write_text(before)
    assert copima("config", "set", "timeout", "6").exit_code == 0
    assert user_file.read_text() == after


def test_set_preserves_spelling_of_other_values(copima, user_file):
    text = """\
scope:
  groups:
  - 007
  - no
  - 1.10
resources:
  since: 2025-01-31 08:00:00 +02:00
gitlab:
  headers: |
    # not a comment

    Name: value
"""
    user_file.write_text(text)
    copima("config", "set", "timeout", "6")
    assert user_file.read_text() == text + "\ncrawl:\n  timeout: 6\n"


def test_set_does_not_change_value_that_shares_anchor(copima, user_file):
    user_file.write_text("crawl:\n  timeout: &t 5\n  rateLimit: *t")
    assert copima("config", "set", "timeout", "6").exit_code == 0
    assert read_raw_values(user_file) == {"timeout": "6", "rate_limit": "5"}


def test_set_leaves_file_unchanged_when_edit_would_change_other_values(copima, user_file):
    user_file.write_text(text := "crawl: &shared {}\nlog: *shared\n")
    assert "aliases" in copima("config", "set", "timeout", "6").stderr
    assert user_file.read_text() == text


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["files_include", "files_exclude", "commits_depth", "tags", "group", "hooks"]),
            st.none() | st.lists(st.text("a1é #:-?'\"\\[]{}*&!~,|>%@", min_size=1).filter(str.strip), max_size=3),
        ),
        max_size=5,
    )
)
def test_editor_preserves_values_and_comments_for_any_edit_sequence(user_file, edits):
    user_file.write_text(COMMENTED_YAML)
    expected = read_raw_values(user_file)
    for name, value in edits:
        update_options(user_file, {OPTIONS[name]: value})
        expected[name] = value
    assert read_raw_values(user_file) == {name: value for name, value in expected.items() if value is not None}
    for comment in ("# Our study", "# recent ones", "# prose", "# Tags are cheap", "# The end"):
        assert user_file.read_text().count(comment) == 1


@pytest.mark.slow
def test_concurrent_set_commands_lose_no_update(user_file):
    names = ["timeout", "concurrency", "rate_limit", "commits_depth", "max_file_mb", "outage_minutes"]
    processes = [subprocess.Popen([sys.executable, "-m", "copima", "config", "set", name, "7"]) for name in names]
    assert [process.wait(120) for process in processes] == [0] * len(names)
    assert read_raw_values(user_file) == dict.fromkeys(names, "7")
