"""The sources of an account's encryption key: a passphrase, the OS keyring or a key file."""

import getpass
import hashlib
import os
import secrets
import signal
import sys
import threading
import unicodedata
from functools import cache
from pathlib import Path

from copima.config.catalog import PASSPHRASE_VARIABLE
from copima.config.directories import get_data_directory
from copima.exceptions import UsageError
from copima.utils.filesystem import replace_file
from copima.utils.paths import path_exists

PASSPHRASE_SOURCE, KEYRING_SOURCE, FILE_SOURCE = "passphrase", "keyring", "file"
KEYRING_ENTRY = ("copima", "database.yaml")


def get_key_file_path() -> Path:
    return get_data_directory() / "database.key"


def describe_key_source(source: str) -> str:
    descriptions = {PASSPHRASE_SOURCE: "your passphrase", KEYRING_SOURCE: "a key in the OS keyring"}
    return descriptions.get(source, f"the key in {get_key_file_path()}")


def select_key_source() -> str:
    """Return the key source for a new account, creating its key if necessary. The caller holds the store's lock."""
    if os.environ.get(PASSPHRASE_VARIABLE, "").strip():
        return PASSPHRASE_SOURCE
    if _query_keyring(create=True):
        return KEYRING_SOURCE
    if not path_exists(get_key_file_path()):
        get_data_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(get_key_file_path(), f"{secrets.token_hex(32)}\n".encode())
    return FILE_SOURCE


@cache
def derive_key(source: str, salt: str) -> bytes:
    if source == PASSPHRASE_SOURCE:
        passphrase = os.fsencode(unicodedata.normalize("NFKC", _read_passphrase()))
        return hashlib.scrypt(passphrase, salt=salt.encode(), n=2**15, r=8, p=3, maxmem=2**26, dklen=32)
    master_key = _read_keyring_key() if source == KEYRING_SOURCE else _read_key_file()
    return hashlib.sha256(salt.encode() + master_key).digest()


def _read_key_file() -> bytes:
    try:
        return get_key_file_path().read_bytes().strip()
    except OSError as error:
        raise UsageError(
            f"Cannot read the key file {get_key_file_path()}: {error.strerror}. "
            "Restore that file, or remove the account and add it again."
        ) from None


def _read_keyring_key() -> bytes:
    if key := _query_keyring(create=False):
        return key.encode()
    raise UsageError(
        "Cannot read the account's key from the OS keyring: it is locked, unavailable or lacks the key. "
        f"Unlock the keyring; for cron or SSH, set {PASSPHRASE_VARIABLE} and add the account again."
    )


def _query_keyring(*, create: bool) -> str | None:
    import keyring

    try:
        if create and not keyring.get_password(*KEYRING_ENTRY):
            keyring.set_password(*KEYRING_ENTRY, secrets.token_hex(32))
        return keyring.get_password(*KEYRING_ENTRY)  # read again, because the null backend discards writes
    except Exception:  # each backend raises its own exception types, such as D-Bus errors
        return None


@cache
def _read_passphrase() -> str:
    if passphrase := os.environ.get(PASSPHRASE_VARIABLE, "").strip():
        return passphrase
    missing_error = UsageError(f"The account is encrypted with a passphrase. Set {PASSPHRASE_VARIABLE} to it.")
    has_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    if not has_terminal or threading.current_thread() is not threading.main_thread():
        raise missing_error
    # Scrapy's SIGINT handler would not interrupt the prompt.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return getpass.getpass("Passphrase of the stored account: ").strip()
    except EOFError, KeyboardInterrupt:
        raise missing_error from None
    finally:
        signal.signal(signal.SIGINT, previous_handler)
