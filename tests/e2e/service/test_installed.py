"""Edits to copima/settings.py in a checkout, after `pip install .`."""

import json
import os
import subprocess

import pytest
from e2e.service.installation import BIN_DIRECTORY, copy_source, install_package

from copima.demo import USER_TOKEN

pytestmark = pytest.mark.slow
MARKER_CODE = "\nopen('settings-ran', 'w').close()\nCOPIMA_RATE_LIMIT = 7\n"


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installation")
    checkout = copy_source(directory / "checkout")
    return install_package(checkout, directory / "venv"), checkout


@pytest.fixture
def checkout(installation):
    """The directory that the package was installed from. Its settings.py is restored after the test."""
    path = installation[1] / "copima/settings.py"
    content = path.read_bytes()
    yield installation[1]
    path.write_bytes(content)


@pytest.fixture
def run_installed(installation, tmp_path):
    def run_program(program, *arguments, cwd, exit_code=0, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        command = [installation[0], BIN_DIRECTORY / program, *map(str, arguments)]
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == exit_code and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result

    return run_program


def append_settings(checkout, code):
    with (checkout / "copima/settings.py").open("a") as file:
        file.write(code)


def get_rate_limit(run_installed, cwd):
    output = run_installed("copima", "config", "show", "--json", cwd=cwd).stdout
    return json.loads(output)["options"]["crawl.rateLimit"]["value"]


@pytest.mark.parametrize("command", [("copima", "areas"), ("scrapy", "crawl", "areas")], ids=["copima", "scrapy"])
def test_crawl_uses_settings_edited_after_installation(run_installed, checkout, gitlab, tmp_path, command):
    append_settings(
        checkout, f"COPIMA_HOST = {gitlab.url!r}\nCOPIMA_OUTPUT = '{tmp_path}/out'\nUSER_AGENT = 'edited'\n"
    )
    result = run_installed(*command, cwd=checkout, GITLAB_TOKEN=USER_TOKEN)
    assert {call.headers["user-agent"] for call in gitlab.request_log} == {"edited"}
    assert (tmp_path / "out/manifest.yaml").exists()
    assert str(checkout / "copima/settings.py") in result.stderr


def test_edited_settings_apply_in_any_directory(run_installed, checkout, tmp_path):
    assert get_rate_limit(run_installed, tmp_path) == 10
    append_settings(checkout, "COPIMA_RATE_LIMIT = 3\n")
    assert get_rate_limit(run_installed, tmp_path) == get_rate_limit(run_installed, checkout / "copima") == 3
    arguments = ("settings", "--get", "COPIMA_RATE_LIMIT")
    assert run_installed("scrapy", *arguments, cwd=tmp_path, SCRAPY_SETTINGS_MODULE="copima.settings").stdout == "3\n"


def test_error_in_edited_settings_is_reported_without_traceback(run_installed, checkout):
    append_settings(checkout, "COPIMA_HOST = undefined_name\n")
    for command in (("copima", "config", "show"), ("scrapy", "list")):
        assert "settings.py (NameError" in run_installed(*command, cwd=checkout, exit_code=2).stderr


def test_scrapy_uses_settings_of_current_checkout(run_installed, tmp_path):
    append_settings(copy_source(tmp_path / "other"), "COPIMA_RATE_LIMIT = 4\n")
    assert run_installed("scrapy", "settings", "--get", "COPIMA_RATE_LIMIT", cwd=tmp_path / "other").stdout == "4\n"


def test_settings_of_other_checkout_run_only_while_trusted(run_installed, tmp_path):
    other_checkout = copy_source(tmp_path / "other")
    assert get_rate_limit(run_installed, other_checkout) == 10
    append_settings(other_checkout, MARKER_CODE)
    assert "copima config trust" in run_installed("copima", "config", "show", cwd=other_checkout, exit_code=2).stderr
    run_installed("copima", "config", "trust", cwd=other_checkout)
    assert not (other_checkout / "settings-ran").exists()
    assert get_rate_limit(run_installed, other_checkout) == 7
    append_settings(other_checkout, "COPIMA_RATE_LIMIT = 8\n")
    run_installed("copima", "config", "show", cwd=other_checkout, exit_code=2)
