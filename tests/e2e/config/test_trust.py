import os

import pytest
from harness import Shell

from copima.config.catalog import OPTIONS
from copima.demo import USER_TOKEN, FakeGitLab

MARKER_HOOK = "from pathlib import Path\nPath('hook-ran').touch()\ndef pre_write(record, context): ...\n"
PATH_AND_CREDENTIAL_OPTIONS = [
    option
    for option in OPTIONS.values()
    if option.secret or option.metavar in ("URL", "DIR", "MODULE") or option.value_type.__name__ == "Path"
]


def assert_untrusted(result):
    assert (result.exit_code, result.stdout) == (2, "")
    assert "copima config trust" in result.stderr


@pytest.mark.parametrize(
    "key",
    [option.yaml_key for option in PATH_AND_CREDENTIAL_OPTIONS]
    + ["gitlab.account", "gitlab.insecure", "gitlab.anonymous", "oauth.clientId", "output.pseudonymize"]
    + ["crawl.confirmRemovals", "resources.privateUserFields", "portal.visibility", "extends"],
)
def test_untrusted_file_is_rejected_when_it_sets_restricted_key(copima, local_file, key):
    local_file.write_text(f"{key}: x")
    result = copima("config", "show")
    assert_untrusted(result)
    assert f"sets {key}," in result.stderr


@pytest.mark.parametrize("reference", ["${env.HOME}", "${HOME}", "$HOME"])
def test_untrusted_file_is_rejected_when_it_uses_variable(copima, local_file, reference):
    local_file.write_text(f"scope:\n  groups:\n    - a/{reference}")
    assert_untrusted(copima("config", "show"))


def test_untrusted_file_is_loaded_when_it_sets_only_unrestricted_keys(get_option, local_file):
    local_file.write_text("scope: {groups: [a]}\nrepository: {commitsDepth: 5, filesExclude: ['*$Inner.class']}")
    assert get_option("repository.commitsDepth") == (5, str(local_file))


def test_untrusted_file_is_loaded_when_higher_level_overrides_its_restricted_keys(copima, get_option, local_file):
    local_file.write_text("gitlab: {host: other.example.org}\ncrawl: {timeout: 5}")
    assert get_option("crawl.timeout", "--host", "example.org")[0] == 5
    local_file.write_text("gitlab: {host: other.example.org, insecure: true}")
    assert_untrusted(copima("config", "show", "--host", "example.org"))


def test_untrusted_file_does_not_cause_template_to_be_read(copima, home, local_file):
    (home / "private.yaml").write_text("private-key-name: 1")
    local_file.write_text("extends: ~/private.yaml")
    assert "private-key-name" not in copima("config", "show").stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", [("copima", "areas"), ("scrapy", "crawl", "areas")], ids=["copima", "scrapy"])
def test_crawl_sends_no_token_and_runs_no_hook_until_file_is_trusted(tmp_path, command):
    shell = Shell(tmp_path / "user")
    with FakeGitLab() as gitlab:
        (shell.working_directory / "copima.yaml").write_text(
            f"gitlab: {{host: '{gitlab.url}'}}\nhooks: {{modules: [hook.py]}}"
        )
        (shell.working_directory / "hook.py").write_text(MARKER_HOOK)
        shell.run_command(*command[1:], program=command[0], GITLAB_TOKEN=USER_TOKEN, expected_exit_code=2)
        assert not gitlab.request_log and not (shell.working_directory / "hook-ran").exists()
        assert "hook.py" in shell.run_command("config", "trust").stdout
        assert not (shell.working_directory / "hook-ran").exists()
        shell.run_command(*command[1:], program=command[0], GITLAB_TOKEN=USER_TOKEN)
        assert gitlab.request_log[0].token == USER_TOKEN and (shell.working_directory / "hook-ran").exists()


@pytest.mark.parametrize("name", ["copima.yaml", "base.yaml", "nested.yaml", "hook.py", "ca.pem", "pkg/__init__.py"])
def test_trust_expires_when_covered_file_changes(copima, local_file, name):
    directory = local_file.parent
    local_file.write_text("extends: base.yaml\ngitlab: {caFile: ca.pem}\n")
    (directory / "base.yaml").write_text("extends: nested.yaml\n")
    (directory / "nested.yaml").write_text("hooks: {modules: [hook.py, pkg.hooks]}\n")
    (directory / "pkg").mkdir()
    for dependency in ("hook.py", "ca.pem", "pkg/hooks.py"):
        (directory / dependency).touch()
    assert copima("config", "trust").exit_code == copima("config", "show").exit_code == 0
    with (directory / name).open("a") as file:
        file.write("# changed\n")
    result = copima("config", "show")
    assert_untrusted(result)
    assert f"{directory / name} has changed" in result.stderr


def test_trust_does_not_apply_to_copy_or_symlink_in_other_directory(copima, home, local_file, monkeypatch):
    local_file.write_text("gitlab: {tokenFile: token}")
    copima("config", "trust")
    (home / "other").mkdir()
    monkeypatch.chdir(home / "other")
    (home / "other/copima.yaml").symlink_to(local_file)
    assert_untrusted(copima("config", "show"))


def test_revoke_removes_trust(copima, local_file):
    local_file.write_text("gitlab: {host: example.org}")
    copima("config", "trust")
    assert "Revoked" in copima("config", "trust", "--revoke").stdout
    assert_untrusted(copima("config", "show"))


@pytest.mark.parametrize("path", ["copima.yaml", "../work/copima.yaml"])
def test_config_flag_loads_untrusted_file(get_option, local_file, path):
    local_file.write_text("gitlab: {host: example.org}")
    assert get_option("gitlab.host", "--config", path)[0] == "https://example.org"


@pytest.mark.parametrize("target", [["--local"], ["--config", "copima.yaml"]])
def test_set_trusts_file_that_it_creates_and_keeps_it_trusted(copima, get_option, target):
    for key, value in (("host", "example.org"), ("output", "mirror"), ("timeout", "5")):
        assert copima("config", "set", key, value, *target).stderr == ""
    copima("config", "unset", "timeout", *target)
    assert get_option("gitlab.host")[0] == "https://example.org"


@pytest.mark.parametrize(
    "arguments", [("set", "timeout", "6"), ("set", "timeout", "5"), ("set", "output", "x"), ("unset", "timeout")]
)
@pytest.mark.parametrize("was_trusted", [False, True])
def test_edit_does_not_trust_existing_restricted_content(copima, local_file, arguments, was_trusted):
    if was_trusted:
        copima("config", "set", "host", "example.org", "--local")
    local_file.write_text("gitlab: {host: other.example.org}\ncrawl: {timeout: 5}")
    result = copima("config", *arguments, "--local")
    assert result.exit_code == 0 and "is not trusted" in result.stderr
    assert_untrusted(copima("config", "show"))


def test_set_does_not_trust_hook_that_changed_after_it_was_trusted(copima, local_file):
    hook = local_file.with_name("hook.py")
    hook.touch()
    copima("config", "set", "hooks", "hook.py", "--local")
    assert copima("config", "show").exit_code == 0
    hook.write_text(MARKER_HOOK)
    copima("config", "set", "timeout", "5", "--local")
    assert_untrusted(copima("config", "show"))


def test_set_does_not_create_target_of_dangling_symlink(copima, home, local_file):
    local_file.symlink_to(home / ".profile")
    assert copima("config", "set", "timeout", "5", "--local").exit_code == 2
    assert not (home / ".profile").exists()


def test_discovered_fifo_is_rejected_without_blocking(copima, local_file):
    os.mkfifo(local_file)
    assert "not a regular file" in copima("config", "show").stderr


def test_file_of_other_user_needs_trust_for_unrestricted_keys(copima, local_file, monkeypatch):
    local_file.write_text("crawl: {timeout: 5}")
    if os.getuid() == 0:
        os.chown(local_file, 12345, -1)
    monkeypatch.setattr(os, "getuid", lambda: local_file.stat().st_uid + 1)
    assert "belongs to another user" in copima("config", "show").stderr
    assert copima("config", "trust").exit_code == copima("config", "show").exit_code == 0
