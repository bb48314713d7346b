"""Runs the examples of each page of the manual in order.

A block whose first line is a comment with a file's name is that file. The other Python blocks of a page form one
script, and each bash block is run by itself. Each line of a text block must be in the output of the example above it.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CHECKOUT_DIRECTORY, read_keys

from copima.demo import plugin_support  # noqa: F401 (importing it registers its types)

CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")


@pytest.fixture
def project(shell, gitlab):
    world = gitlab.world
    project = world.ensure_project("acme/app")
    world.push_commit(project)
    for is_confidential in (False, True):
        world.add_row("notes", world.add_row("issues", project, confidential=is_confidential))
    for resource in ("merge_requests", "terraform_states", "badges"):
        world.add_row(resource, project)
    shutil.copytree(CHECKOUT_DIRECTORY / "examples", shell.working_directory / "examples")
    packages = str(shell.home_directory / "packages")
    shell.environment |= {
        "PATH": f"{Path(sys.executable).parent}:{shell.environment['PATH']}",
        # pip reads "0" as the value of the negated flag, so it builds with the installed setuptools.
        **{"PIP_TARGET": packages, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": packages},
    }
    return project


def run_example(shell, *command):
    result = subprocess.run(
        command, cwd=shell.working_directory, env=shell.environment, capture_output=True, text=True, timeout=300
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0 and not re.search("Traceback|DeprecationWarning", output), f"{command[-1]}\n{output}"
    return output


def run_page(shell, name):
    script, script_lines, output = "", [], None
    for language, text in CODE_BLOCK.findall((CHECKOUT_DIRECTORY / "docs" / name).read_text("utf-8")):
        if match := FILE_NAME.match(text):
            (shell.working_directory / match[1]).write_text(text)
        elif language == "python":
            script, output = script + text, None
        elif language == "bash":
            output = run_example(shell, "bash", "-e", "-c", text)
        elif language == "text" and output is None:
            script_lines += text.splitlines()
        elif language == "text":
            assert all(line in output for line in text.splitlines()), f"{text}is not in:\n{output}"
        else:
            assert language == "toml", f"{name} has a {language} block that no test runs"
    output = run_example(shell, sys.executable, "-c", script)
    assert all(line in output for line in script_lines), output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scrapy.md", "api.md", "hooks.md"])
def test_examples_of_page_succeed_with_documented_output(shell, project, name):
    run_page(shell, name)


@pytest.mark.slow
def test_plugin_page_installs_example_plugin_and_fetches_its_resources(shell, project):
    run_page(shell, "plugins.md")
    assert read_keys(shell.working_directory / "extended")["acme/app"].keys() >= {"terraform_states", "badges"}
