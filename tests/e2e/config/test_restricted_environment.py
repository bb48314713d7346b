"""Commands under cron and in a container: no HOME, no passwd entry, no terminal, and no root privileges."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import Shell

from copima.demo import USER_TOKEN, FakeGitLab, create_seeded_world

pytestmark = pytest.mark.slow
# Without its capabilities, root is subject to file permissions.
DROP_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
RUN_WITHOUT_PASSWD_ENTRY = """
import pwd
pwd.getpwuid = {}.__getitem__
from copima.cli.app import main
main()
"""


@pytest.fixture
def run_restricted(home):
    def run_command(*arguments, exit_code=0, stdout=subprocess.PIPE, **variables):
        result = subprocess.run(
            [*DROP_CAPABILITIES, sys.executable, "-c", RUN_WITHOUT_PASSWD_ENTRY, *map(str, arguments)],
            env={"PATH": os.defpath, **{name: str(value) for name, value in variables.items()}},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert result.returncode == exit_code and "Traceback" not in result.stderr, result.stderr
        return result

    return run_command


@pytest.fixture(scope="module")
def crawled_mirror(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("crawled"))
    with FakeGitLab(create_seeded_world("tiny")) as gitlab:
        shell.set_server(gitlab, USER_TOKEN)
        shell.run_command("crawl", "--steps", "areas,resources")
        yield shell.output_directory, gitlab.url


@pytest.mark.parametrize("home_mode", [None, 0o000, 0o555], ids=["no home", "inaccessible home", "read-only home"])
def test_read_commands_work_without_writable_home(run_restricted, crawled_mirror, home, home_mode):
    variables = {"COPIMA_OUTPUT": crawled_mirror[0], "GITLAB_HOST": crawled_mirror[1], "GITLAB_TOKEN": USER_TOKEN}
    if home_mode is not None:
        variables["HOME"] = home / "restricted"
        variables["HOME"].mkdir(home_mode)
    assert "is valid" in run_restricted("config", "validate", **variables).stdout
    assert "issues" in run_restricted("query", "SHOW TABLES", **variables).stdout
    assert "Wrote" in run_restricted("export", "--to", "x.duckdb", **variables).stdout
    assert "Wrote" in run_restricted("report", **variables).stdout
    assert "No differences" in run_restricted("verify", "--sample", 1, **variables).stdout


def test_set_and_config_flag_work_without_home(run_restricted):
    assert "Pass it to --config" in run_restricted("config", "set", "host", "example.org", "--local").stderr
    assert "example.org" in run_restricted("config", "show", COPIMA_CONFIG="copima.yaml").stdout
    assert "XDG_DATA_HOME" in run_restricted("config", "trust", exit_code=1).stderr
    assert "home directory" in run_restricted("--install-completion", exit_code=2).stderr
    assert "~" in run_restricted("report", "--to", "~/x.html", exit_code=2).stderr


def test_export_writes_into_volume_whose_parent_is_read_only(run_restricted, crawled_mirror, home):
    volume = home / "mount/volume"
    volume.mkdir(parents=True)
    volume.parent.chmod(0o555)
    for _ in range(2):
        run_restricted("export", "--to", volume, "--output", crawled_mirror[0])
    assert {path.suffix for path in volume.iterdir()} == {".parquet"}


def test_unreadable_path_is_not_reported_as_absent(run_restricted, crawled_mirror, home, user_file):
    mirror = shutil.copytree(crawled_mirror[0], home / "mirror")
    mirror.chmod(0)
    for command in (("query", "SELECT 1"), ("export", "--to", "x"), ("verify", "--sample", 1)):
        assert "Permission denied" in run_restricted(*command, "--output", mirror, exit_code=1).stderr
    user_file.write_text("output: {pseudonymize: true}")
    user_file.parent.chmod(0)
    assert "Permission denied" in run_restricted("config", "show", HOME=home, exit_code=2).stderr
    assert "Permission denied" in run_restricted("config", "unset", "timeout", HOME=home, exit_code=1).stderr


@pytest.mark.parametrize("command", [("config", "show"), ("query", "FROM issues", "--format", "csv"), ("--help",)])
def test_command_reports_full_disk_without_traceback(run_restricted, crawled_mirror, command):
    with open("/dev/full", "w") as full_device:  # noqa: PTH123
        result = run_restricted(*command, stdout=full_device, exit_code=1, COPIMA_OUTPUT=crawled_mirror[0])
    assert result.stderr == "Error: No space left on device. Free some disk space, and run the command again.\n"
