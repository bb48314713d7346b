import json
import os
import sys
from dataclasses import dataclass

import pytest

from copima.cli.app import main


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Set up an empty home directory, an empty settings module, and work/ as the working directory."""
    for name in list(os.environ):
        if name.startswith(("COPIMA_", "GITLAB_", "GITHUB_", "XDG_")):
            monkeypatch.delenv(name)
    (tmp_path / "work").mkdir()
    (tmp_path / ".config/copima").mkdir(parents=True)
    (tmp_path / "custom_settings.py").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SCRAPY_SETTINGS_MODULE", "custom_settings")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    yield tmp_path
    sys.modules.pop("custom_settings", None)


@pytest.fixture
def local_file(home):
    return home / "work/copima.yaml"


@pytest.fixture
def user_file(home):
    return home / ".config/copima/config.yaml"


@pytest.fixture
def copima(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["copima", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def get_option(copima):
    def get_value_and_source(key, *arguments):
        result = copima("config", "show", "--json", *arguments)
        assert result.exit_code == 0, result.stderr
        return tuple(json.loads(result.stdout)["options"][key].values())

    return get_value_and_source
