"""Installs the package as `pip install .` does, since an editable install hides which copy of a module is imported."""

import atexit
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from functools import cache
from pathlib import Path

from harness import CHECKOUT_DIRECTORY

BIN_DIRECTORY = Path(sys.executable).parent


def copy_source(directory):
    """Copy the source tree to `directory`, because pip and scrapyd-deploy write build files into it."""
    shutil.copytree(CHECKOUT_DIRECTORY / "copima", directory / "copima", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "scrapy.cfg", "README.md"):
        shutil.copy(CHECKOUT_DIRECTORY / name, directory)
    return directory


def install_package(source_directory, environment_directory):
    """Install `source_directory` into a new virtual environment, and return the path of its interpreter."""
    venv.create(environment_directory, symlinks=True)
    python = environment_directory / "bin/python"
    (site_packages,) = environment_directory.glob("lib/*/site-packages")
    # This shares the dependencies. Python does not process the .pth files there, so the editable install is inactive.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--quiet --no-index --no-deps --no-build-isolation --ignore-installed --no-compile"
    subprocess.run([python, "-m", "pip", "install", *flags.split(), "."], cwd=source_directory, check=True)
    return python


@cache
def get_installed_python():
    """Return the interpreter of an installation that all tests in this process share."""
    directory = Path(tempfile.mkdtemp(prefix="copima-installed-"))
    atexit.register(shutil.rmtree, directory)
    return install_package(copy_source(directory / "source"), directory / "venv")
