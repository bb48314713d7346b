"""The unencrypted part of the account store: the names, hosts and kinds of the accounts."""

from pathlib import Path

import yaml

from copima.config.directories import get_config_directory
from copima.exceptions import UsageError

FORMAT_VERSION = 1
AccountEntries = dict[str, dict[str, str]]
REQUIRED_KEYS = {"host", "kind", "key", "sealed"}


def get_database_path() -> Path:
    return get_config_directory() / "database.yaml"


def read_entries() -> AccountEntries:
    """Return the stored entries by account name."""
    path = get_database_path()
    corruption_error = UsageError(
        f"The account store {path} is corrupt. Restore it from a backup, or rename it and add the accounts again."
    )
    try:
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)  # loads every scalar as a string
    except FileNotFoundError, NotADirectoryError:
        return {}
    except OSError as error:
        raise UsageError(
            f"Cannot read the account store {path}: {error.strerror}. Check the file's owner and permissions."
        ) from None
    except yaml.YAMLError, RecursionError:
        raise corruption_error from None
    match content:
        case None:
            return {}
        case {"version": version} if version != str(FORMAT_VERSION):
            raise UsageError(f"The account store {path} has an unsupported format version. Upgrade copima.")
        case {"version": _, "accounts": dict(entries)} if all(map(_is_valid_entry, entries.values())):
            return entries
    raise corruption_error


def serialize_entries(entries: AccountEntries) -> bytes:
    header = "# copima's accounts. The tokens are encrypted; change them with `copima account`.\n"
    return (header + yaml.safe_dump({"version": FORMAT_VERSION, "accounts": entries}, sort_keys=False)).encode()


def find_name(entries: AccountEntries, requested_name: str) -> str | None:
    """Return the account name that equals `requested_name`, ignoring case and surrounding whitespace."""
    return next((name for name in entries if name.casefold() == requested_name.strip().casefold()), None)


def _is_valid_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and entry.keys() >= REQUIRED_KEYS
        and all(isinstance(value, str) for value in entry.values())
    )
