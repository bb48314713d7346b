"""Selects the copy of copima/settings.py that `import copima.settings` loads in place of the installed one.

Python imports the installed package first. Users expect two other copies to take precedence: the egg that scrapyd runs,
and the checkout that they edit after `pip install .`. Both `copima` and `scrapy` import copima.settings before any
other component, so that module calls select_settings_module().
"""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from zipimport import zipimporter

from copima.config.directories import get_working_directory
from copima.config.trust_store import compute_digest, read_trusted_digests, save_trusted_digests
from copima.exceptions import UsageError
from copima.utils.paths import is_regular_file
from copima.utils.text import escape_control_characters

MODULE_NAME = "copima.settings"
PACKAGE_DIRECTORY = Path(__file__).parent.parent
INSTALLED_SETTINGS = PACKAGE_DIRECTORY / "settings.py"
RELATIVE_PATH = Path("copima", "settings.py")


def select_settings_module(caller_file: str) -> None:
    """Replace copima.settings in sys.modules with the deployed egg's or the checkout's copy, if there is one.

    `caller_file` is the __file__ of the settings module that is being executed.
    """
    if Path(caller_file) != INSTALLED_SETTINGS or PACKAGE_DIRECTORY.parent.suffix == ".egg":
        return
    try:
        if egg_path := _find_deployed_egg():
            _import_from_egg(egg_path)
        elif checkout_settings := _read_checkout_settings():
            _execute_settings(*checkout_settings)
    except (UsageError, OSError) as error:  # the scrapy command would print a traceback
        print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        sys.exit(UsageError.exit_code)


def get_active_checkout_settings() -> Path | None:
    """Return the path of the checkout's settings.py if it has replaced the installed one in this process."""
    path = Path(getattr(sys.modules.get(MODULE_NAME), "__file__", INSTALLED_SETTINGS))
    return None if path == INSTALLED_SETTINGS else path


def find_checkout_settings() -> Path | None:
    """Return settings.py of the checkout with the closest scrapy.cfg at or above the working directory."""
    if working_directory := get_working_directory():
        for directory in (working_directory, *working_directory.parents):
            with suppress(PermissionError):  # a parent that this user cannot search is not this user's checkout
                if is_regular_file(directory / "scrapy.cfg"):
                    return directory / RELATIVE_PATH if is_regular_file(directory / RELATIVE_PATH) else None
    return None


def trust_checkout_settings(path: Path) -> None:
    save_trusted_digests(path, {str(path): compute_digest(path.read_bytes())})


def _find_deployed_egg() -> str | None:
    """Return the egg that scrapyd has appended to sys.path, after site-packages (scrapyd/runner.py)."""
    for path in sys.path if "SCRAPY_PROJECT" in os.environ else ():
        with suppress(ImportError):
            if path.endswith(".egg") and zipimporter(path).find_spec("copima"):
                return path
    return None


def _import_from_egg(egg_path: str) -> None:
    sys.path.insert(0, egg_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "copima"]:
        del sys.modules[name]
    import_module(MODULE_NAME)


def _read_checkout_settings() -> tuple[Path, bytes] | None:
    """Return the path and the content of the checkout's settings.py, or None if the installed file applies."""
    source_path = _find_installation_source()
    discovered_path = find_checkout_settings()
    if not (path := discovered_path or source_path):
        return None
    content = path.read_bytes()
    if content == INSTALLED_SETTINGS.read_bytes():
        return None
    # `pip install` has already run code from its source directory. Another user can recreate that path, e.g. in /tmp.
    if path == source_path and path.stat().st_uid in _get_trusted_user_ids():
        return path, content
    # The scrapy command adds the project directory to sys.path, and runs whichever module its scrapy.cfg names.
    if str(path.parent.parent) in sys.path:
        return path, content
    if read_trusted_digests(path).get(str(path)) == compute_digest(content):
        return path, content
    problem = f"{path} differs from the installed settings, and its current content is not trusted"
    remedy = f"It is Python code: review it and run `copima config trust` in {path.parent.parent}"
    if discovered_path:
        raise UsageError(f"{problem}. {remedy}, or change to a directory outside that checkout.")
    print(escape_control_characters(f"Warning: {problem}, so it is ignored. {remedy}."), file=sys.stderr)
    return None


def _find_installation_source() -> Path | None:
    """Return settings.py in the directory that pip installed this package from (PEP 610), if this user can read it."""
    for metadata_path in PACKAGE_DIRECTORY.parent.glob("copima-*.dist-info/direct_url.json"):
        with suppress(ValueError, KeyError, PermissionError):
            metadata = json.loads(metadata_path.read_bytes())
            path = Path.from_uri(metadata["url"]).resolve() / RELATIVE_PATH
            if "dir_info" in metadata and is_regular_file(path) and os.access(path, os.R_OK):
                return path
    return None


def _get_trusted_user_ids() -> set[int]:
    """Return root, the current user and the owner of the installed package, who can all run code as this user."""
    return {0, os.getuid() if hasattr(os, "getuid") else 0, INSTALLED_SETTINGS.stat().st_uid}


def _execute_settings(path: Path, content: bytes) -> None:
    """Execute `content`, which is what was verified, instead of reading `path` again."""
    module = ModuleType(MODULE_NAME)
    module.__file__, module.__package__ = str(path), "copima"
    try:
        exec(compile(content, path, "exec"), vars(module))
    except Exception as error:
        remedy = "Fix the file or, if the checkout has been updated, run `pip install .` again"
        raise UsageError(f"Cannot load {path} ({type(error).__name__}: {error}). {remedy}.") from None
    sys.modules[MODULE_NAME] = module
