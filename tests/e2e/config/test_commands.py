import json
import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest

from copima import __version__
from copima.config.load import load_config_levels
from copima.config.reference import update_option_tables

SECRET = "s3cr3t-of-no-known-shape"
MANUAL_PATH = Path(__file__).parents[3] / "docs/configuration.md"


def test_flags_set_boolean_and_list_options(get_option):
    assert get_option("repository.tags", "--no-tags")[0] is False
    assert get_option("repository.files", "--files")[0] is True
    assert get_option("crawl.resume", "--resume", "false")[0] is False
    assert get_option("resources.with", "--with", "a,b", "--with", "c")[0] == ["a", "b", "c"]


@pytest.mark.parametrize("flag", ["--output", "--exclude"])
def test_flag_is_rejected_when_its_value_is_another_flag(copima, flag):
    result = copima("config", "show", flag, "--pseudonymize")
    assert result.exit_code == 2
    assert f"{flag} has no value" in result.stderr


@pytest.mark.parametrize("format_flags", [[], ["--json"]])
def test_show_masks_secrets_in_each_format(copima, user_file, monkeypatch, format_flags):
    monkeypatch.setenv("GITLAB_TOKEN", SECRET)
    user_file.write_text(f"oauth: {{clientSecret: {SECRET}}}")
    result = copima("config", "show", *format_flags)
    assert result.stdout.count("********") == 2
    assert SECRET not in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["set", "gitlab.token", SECRET],
        ["set", "gitlab.tokenFile", SECRET],
        ["set", "gitlab.host", f"https://user1:{SECRET}@host"],
        ["set", f"gitlab.token={SECRET}", "x"],
        ["show", "--token", SECRET],
        ["show", f"glpat-{SECRET}"],
    ],
)
def test_secret_argument_is_rejected_without_being_written_or_printed(copima, user_file, arguments):
    result = copima("config", *arguments)
    assert (result.exit_code, result.stderr.count("\n"), user_file.exists()) == (2, 1, False)
    assert SECRET not in result.stdout + result.stderr


def test_error_message_is_one_line_with_control_characters_escaped(copima):
    result = copima("config", "show", "--config", "[red]\x1b[2J\nx")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "[red]\\x1b[2J x cannot be read" in result.stderr


def test_command_exits_with_130_on_keyboard_interrupt(copima, home):
    (home / "custom_settings.py").write_text("raise KeyboardInterrupt")
    assert copima("config", "show").exit_code == 130


def test_set_makes_relative_path_absolute_in_user_file(copima, get_option, home):
    copima("config", "set", "output", "mirror")
    assert get_option("output.directory")[0] == str(home / "work/mirror")


def test_set_warns_when_higher_level_overrides_value(copima, monkeypatch):
    monkeypatch.setenv("GITLAB_HOST", "other.example.org")
    assert "$GITLAB_HOST overrides it" in copima("config", "set", "host", "example.org").stderr


def test_validate_reports_errors_in_overridden_values(copima, local_file, user_file):
    user_file.write_text("crawl: {timeout: 5}")
    assert copima("config", "validate").exit_code == 0
    local_file.write_text("crawl: {timeout: soon}\ngitlab: {caFile: missing.pem}")
    copima("config", "trust")
    result = copima("config", "validate")
    assert result.exit_code == 2
    assert "crawl.timeout must be a number" in result.stderr
    assert "missing.pem" in result.stderr


def test_setup_exits_with_2_without_terminal(copima, user_file):
    result = copima("setup")
    assert (result.exit_code, result.stdout, user_file.exists()) == (2, "", False)
    assert "copima config set" in result.stderr


def run_setup_in_pty(*dialog):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "copima", "setup"]
    with subprocess.Popen(command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        try:
            for prompt, user_input in dialog:
                output = b""
                while prompt.encode() not in output:
                    assert select.select([master_fd], [], [], 60)[0], output
                    output += os.read(master_fd, 4096)
                os.write(master_fd, user_input.encode())
            return process.wait(60)
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)


def test_setup_prompts_again_after_invalid_input_and_writes_no_secret(user_file):
    code = run_setup_in_pty(
        ("GitLab host", "ftp://host\n"),
        ("not a host", "GitLab.example.org/\n"),
        ("Path of a file", f"{SECRET}\n"),
        ("cannot be read", "\n"),
        ("Groups", "a, b\n"),
        ("Output directory", "\n"),
        ("Requests", "3\n"),
        ("Write this?", "\n"),
    )
    actual = load_config_levels({}, {}).options
    assert (code, actual.host, actual.group, actual.rate_limit) == (0, "https://gitlab.example.org", ("a", "b"), 3)
    assert SECRET not in user_file.read_text()


def test_setup_writes_nothing_when_aborted(user_file):
    assert run_setup_in_pty(("GitLab host", "host\n"), ("Path of a file", "\x04")) == 130
    assert not user_file.exists()


def test_help_imports_no_slow_package():
    command = [sys.executable, "-X", "importtime", "-m", "copima", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Set up:" in result.stdout
    assert "typer" in imported
    assert not imported & {"scrapy", "twisted", "pydantic", "yaml", "rich", "graphql", "aiohttp", "cryptography"}


def test_version_flag_prints_package_version(copima):
    assert copima("--version").stdout == f"copima {__version__}\n"


def test_shell_completion_lists_matching_keys(copima, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__package__", None)
    monkeypatch.setenv("_COPIMA_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "copima config set gitlab.h")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert copima().stdout.split() == ["gitlab.host"]


def test_manual_option_tables_match_declarations():
    page = MANUAL_PATH.read_text(encoding="utf-8")
    assert page == update_option_tables(page), "run: python -m copima.config.reference docs/configuration.md"


def test_manual_first_example_is_valid(copima, local_file):
    local_file.write_text(MANUAL_PATH.read_text(encoding="utf-8").split("```yaml")[1].split("```")[0])
    copima("config", "trust")
    options = json.loads(copima("config", "show", "--json").stdout)["options"]
    assert options["scope.groups"]["value"] == ["research", "platform/tools"]
