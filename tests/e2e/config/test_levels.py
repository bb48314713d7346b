import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from copima.config.load import load_config_levels
from copima.exceptions import UsageError

SECRET = "s3cr3t-of-no-known-shape"


def load_options(**flags):
    return load_config_levels({f"COPIMA_{name.upper()}": value for name, value in flags.items()}, {}).options


def get_load_error(**flags):
    with pytest.raises(UsageError) as error:
        load_options(**flags)
    return str(error.value)


def test_show_reports_value_and_source_of_highest_precedence_level(
    home, local_file, user_file, get_option, monkeypatch
):
    (home / "custom_settings.py").write_text("COPIMA_RATE_LIMIT = 1\nBOT_NAME = 'other'")
    assert get_option("crawl.rateLimit") == (1, "settings.py")
    local_file.write_text("crawl: {rateLimit: 2}")
    assert get_option("crawl.rateLimit") == (2, str(local_file))
    user_file.write_text("crawl: {rateLimit: 3}")
    assert get_option("crawl.rateLimit") == (3, str(user_file))
    (home / "named.yaml").write_text("crawl: {rateLimit: 4}")
    assert get_option("crawl.rateLimit", "--config", "~/named.yaml") == (4, str(home / "named.yaml"))
    monkeypatch.setenv("COPIMA_CONFIG", str(home / "named.yaml"))
    assert load_config_levels({}, {}).files == (local_file, user_file, home / "named.yaml")
    monkeypatch.setenv("COPIMA_RATE_LIMIT", "5")
    assert get_option("crawl.rateLimit") == (5, "$COPIMA_RATE_LIMIT")
    assert get_option("crawl.rateLimit", "--rate-limit", "0") == (0, "command line")
    assert get_option("crawl.concurrency") == (16, "default")


@pytest.mark.parametrize(
    ("name", "raw_value", "expected"),
    [
        ("host", "gitlab.example.org", "https://gitlab.example.org"),
        ("host", " HTTPS://Host:443/\n", "https://host"),
        ("host", "http://host:80/api/graphql", "http://host"),
        ("host", "host:8443/GitLab/api/v4/", "https://host:8443/GitLab"),
        ("host", "http://[::1]:3000/users/sign_in", "http://[::1]:3000"),
        ("host", "bücher.example", "https://xn--bcher-kva.example"),
        ("github", "https://api.github.com/", "https://github.com"),
        ("since", "2025-01-31", datetime(2025, 1, 31, tzinfo=UTC)),
        ("since", "January 31, 2025", datetime(2025, 1, 31, tzinfo=UTC)),
        ("since", "2025-01-31T10:00+02:00", datetime(2025, 1, 31, 8, tzinfo=UTC)),
        ("since", datetime(2025, 1, 31, 8), datetime(2025, 1, 31, 8, tzinfo=UTC)),
        ("steps", ["Repository, areas", "areas"], ("areas", "repository")),
        ("files_include", "*.{md,txt},*.py", ("*.{md,txt}", "*.py")),
        ("shard", "02 / 4", "2/4"),
        ("resume", "No", False),
        ("resume", 0, False),
        ("output", Path("a"), Path("a")),
    ],
)
def test_load_normalizes_common_value_formats(name, raw_value, expected):
    assert getattr(load_options(**{name: raw_value}), name) == expected


@pytest.mark.parametrize(
    ("name", "raw_value", "cause"),
    [
        ("host", f"https://user1:{SECRET}@host", "password"),
        ("host", f"host/api/v4/projects?private_token={SECRET}", "query"),
        ("host", f"host:{SECRET}", "not a host"),
        ("host", "ftp://host", "not a host"),
        ("host", "https:/host", "not a host"),
        ("host", "gitlab.com/some-group", "--group"),
        ("since", "01/02/2025", "ambiguous"),
        ("since", "2025-02-30", "must be a date"),
        ("shard", "0/4", "i/n"),
        ("shard", "5/4", "i/n"),
        ("steps", "user", "Did you mean users?"),
        ("group", [""], "empty"),
        ("group", "", "empty"),
        ("rate_limit", "nan", "number"),
        ("concurrency", 65, "from 1 to 64"),
        ("commits_depth", "1.000", "separator"),
        ("rate_limt", 1, "Did you mean COPIMA_RATE_LIMIT?"),
        ("token", SECRET, "GITLAB_TOKEN"),
        ("token_file", SECRET, "cannot be read"),
    ],
)
def test_load_reports_invalid_value_without_printing_it(name, raw_value, cause):
    message = get_load_error(**{name: raw_value})
    assert cause in message
    assert f"COPIMA_{name.upper()}" in message
    assert SECRET not in message


@pytest.mark.parametrize(
    ("raw_value", "expected"),
    [("PSEUDONYMISE", "PSEUDONYMIZE"), ("GROUPS", "GROUP"), ("DIRECTORY", "OUTPUT"), ("rate_limit", "RATE_LIMIT")],
)
def test_load_rejects_misspelled_environment_variable(monkeypatch, raw_value, expected):
    monkeypatch.setenv(f"COPIMA_{raw_value}", "1")
    assert f"Did you mean COPIMA_{expected}?" in get_load_error()


def test_load_rejects_scope_list_with_only_null_items(local_file):
    local_file.write_text("scope:\n  groups:\n    - # acme\n")
    assert "scope.groups is empty" in get_load_error()


def test_load_strips_token_and_rejects_multiline_token_without_printing_it(monkeypatch):
    monkeypatch.setenv("COPIMA_SERVICE_PORT", "not an option")
    monkeypatch.setenv("GITLAB_ACCESS_TOKEN", f" {SECRET}\r\n")
    assert load_options().token == SECRET
    assert SECRET not in repr(load_config_levels({}, {}))
    monkeypatch.setenv("GITLAB_TOKEN", "first-half\nsecond-half")
    assert "GITLAB_TOKEN" in get_load_error()
    assert "half" not in get_load_error()


def test_load_uses_higher_precedence_of_token_and_token_file(home, user_file, monkeypatch):
    (home / "token").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    user_file.write_text("gitlab: {tokenFile: ~/token}")
    assert load_options().token == "from-file"
    monkeypatch.setenv("GITLAB_TOKEN", SECRET)
    assert load_options().token == SECRET
    assert load_options(token_file="~/token").token == "from-file"
    monkeypatch.setenv("COPIMA_TOKEN_FILE", "~/token")
    assert "both set" in get_load_error()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_gives_same_options_for_each_encoding(user_file, encoding):
    text = """---
repository:
  commitsDepth: 100  # recent ones
  Tags: no
  files_include:
    - "*.md"
resources: {groupRollups: true, inheritedMembers: on, since: 2025-01-31}
scope:
  groups: [no, 007, 1.10, é]
  shard:
"""
    user_file.write_text(text, encoding=encoding, newline="\r\n")
    actual = load_options()
    assert (actual.commits_depth, actual.tags, actual.files_include, actual.shard) == (100, False, ("*.md",), None)
    assert (actual.group_rollups, actual.inherited_members, actual.group) == (True, True, ("no", "007", "1.10", "é"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("repository:\n  comitsDepth: 1", "line 2: repository.comitsDepth .* Did you mean repository.commitsDepth"),
        ("host: a", "Did you mean gitlab.host"),
        ("repositry:\n  tags: true", "Did you mean repository"),
        ("crawl:\n  timeout: 5\n  Timeout: 6", "line 3: .* set twice"),
        ("crawl:\n\ttimeout: 5", "line 2.*spaces"),
        ("crawl: {timeout: [1, 2]}", "one value"),
        ("crawl:\n  timeout:\xa05", "line 2: .*no-break space"),
        ("output: mirror", "directory: "),
        ("version: 2", "Upgrade"),
        ("crawl: {timeout: 5}\n---\ncrawl: {timeout: 6}", "several"),
        ("gitlab: {host: !ENV HOST}", "tag"),
        ("gitlab:\n  host: ${env.NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE.*not set"),
        (f"gitlab:\n  token:{SECRET}", "space"),
        (f"gitlab: {{token:{SECRET}}}", "not an option"),
        (f"gitlab:\n  token: *{SECRET}", "not valid YAML"),
        (f'gitlab:\n  token: "{SECRET}', "not valid YAML"),
        ("extends: config.yaml", "cycle"),
        ("extends: missing.yaml", "missing.yaml cannot be read"),
        ("extends: .", "not a regular file"),
        ("scope: {groups: &a [x, x], projects: [*a, *a]}", "list of scalars"),
        ("scope: {groups: &a [*a]}", "list of scalars"),
        pytest.param(f"scope: {{groups: [&a {'x' * 2000}{', *a' * 600}]}}", "aliases", id="aliases"),
        pytest.param("- " * 2000, "nested", id="nesting"),
        pytest.param("#" * 2**21, "1 MiB", id="size"),
    ],
)
def test_load_reports_path_and_cause_of_invalid_file(user_file, text, cause):
    user_file.write_text(text)
    message = get_load_error()
    assert message.startswith(str(user_file))
    assert re.search(cause, message)
    assert SECRET not in message


def test_extends_applies_templates_in_order_with_their_own_base_directory(home, user_file):
    (home / "a.yaml").write_text("crawl: {timeout: 1, concurrency: 1, rateLimit: 1}\nhooks: {modules: [h.py, a.b]}")
    (home / "b.yaml").write_text("extends: a.yaml\ncrawl: {timeout: 2, concurrency: 2}\noutput: {directory: out}")
    user_file.write_text("extends: ['${env.HOME}/a.yaml', ~/b.yaml]\ncrawl: {timeout: 3}")
    config = load_config_levels({}, {})
    assert (config.options.rate_limit, config.options.concurrency, config.options.timeout) == (1, 2, 3)
    assert (config.options.output, config.options.hooks) == (home / "out", (str(home / "h.py"), "a.b"))
    assert config.files == (home / "a.yaml", home / "b.yaml", user_file)


@pytest.mark.parametrize(("levels", "width"), [(12, 1), (8, 10)])
def test_extends_is_rejected_past_depth_or_file_limit(user_file, levels, width):
    for level in range(levels):
        user_file.with_name(f"{level}.yaml").write_text(f"extends: {[f'{level + 1}.yaml'] * width}")
    user_file.with_name(f"{levels}.yaml").touch()
    user_file.write_text("extends: 0.yaml")
    assert "exceeds the limit" in get_load_error()
