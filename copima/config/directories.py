"""The paths of the configuration files and of the per-user directories."""

import os
from contextlib import suppress
from pathlib import Path

from copima.utils.paths import path_exists

# Not a directory, so that reads below it find no file and writes fail, even for root.
NO_HOME_DIRECTORY = Path(os.devnull)
LOCAL_CONFIG_NAMES = ("copima.yaml", "copima.yml")


def get_home_directory() -> Path:
    """Return the home directory, or NO_HOME_DIRECTORY if there is none that this process can enter.

    A container can have a uid without a passwd entry, and `su` or `setpriv` can pass on another user's HOME.
    """
    with suppress(RuntimeError):
        home = Path.home()
        if home.is_absolute() and not _is_access_denied(home):
            return home
    return NO_HOME_DIRECTORY


def get_working_directory() -> Path | None:
    """Return the working directory, or None if it was deleted or this process cannot enter it, as after `sudo -u`."""
    with suppress(FileNotFoundError):
        if not _is_access_denied(Path.cwd()):
            return Path.cwd()
    return None


def _is_access_denied(directory: Path) -> bool:
    try:
        os.stat(f"{directory}/.")  # noqa: PTH116 (pathlib drops the "/.", which requires search permission)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def get_config_directory() -> Path:
    """Return the user's configuration directory, which follows XDG on every platform. It may not exist yet."""
    return _get_xdg_directory("XDG_CONFIG_HOME", ".config")


def get_data_directory() -> Path:
    """Return the directory for per-user data that must not be copied together with the configuration directory."""
    return _get_xdg_directory("XDG_DATA_HOME", ".local/share")


def _get_xdg_directory(variable: str, default_path: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else get_home_directory() / default_path) / "copima"


def get_user_config_file() -> Path:
    return _choose_yaml_suffix(get_config_directory() / "config.yaml")


def get_local_config_file() -> Path:
    return _choose_yaml_suffix(Path.cwd() / LOCAL_CONFIG_NAMES[0])


def _choose_yaml_suffix(path: Path) -> Path:
    yml_path = path.with_suffix(".yml")
    return yml_path if not path_exists(path) and path_exists(yml_path) else path
