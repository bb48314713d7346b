"""The account store. Names and hosts are plain text, and secrets are encrypted with AES-GCM."""

import os
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from filelock import FileLock, Timeout

from copima.auth import keys
from copima.auth.account import Account, Secrets
from copima.config.database import AccountEntries, find_name, get_database_path, read_entries, serialize_entries
from copima.config.directories import get_config_directory
from copima.exceptions import CopimaError, UsageError
from copima.utils.filesystem import replace_file

NONCE_BYTES = 12
LOCK_TIMEOUT_SECONDS = 300


@contextmanager
def acquire_lock() -> Iterator[None]:
    """Hold the write lock. Readers need no lock, because the file is replaced atomically."""
    try:
        get_config_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(get_config_directory() / "database.lock", timeout=LOCK_TIMEOUT_SECONDS, mode=0o600):
            yield
    except Timeout:
        raise CopimaError(
            f"Another copima process has held the lock on {get_database_path()} for {LOCK_TIMEOUT_SECONDS} s. "
            "Stop that process, and run again."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot save tokens to {error.filename or get_database_path()}: {error.strerror}. Free disk space, fix "
            "the permissions, or set XDG_CONFIG_HOME and XDG_DATA_HOME to writable, persistent directories."
        ) from None


def resolve_account_name(entries: AccountEntries, requested_name: str) -> str:
    """Return the stored spelling of `requested_name`, or raise UsageError."""
    if name := find_name(entries, requested_name):
        return name
    remedy = f"Choose from: {', '.join(entries)}" if entries else "Add one with `copima auth` or `copima account add`"
    # The message omits `requested_name`, which may be a token passed by mistake.
    raise UsageError(f"No stored account has that name. {remedy}.")


def load_account(requested_name: str) -> Account:
    entries = read_entries()
    name = resolve_account_name(entries, requested_name)
    entry = entries[name]
    try:
        encrypted = b64decode(entry["sealed"])
        nonce, ciphertext = encrypted[:NONCE_BYTES], encrypted[NONCE_BYTES:]
        plaintext = _create_cipher(entry).decrypt(nonce, ciphertext, entry["host"].encode())
    except InvalidTag, ValueError:
        raise UsageError(
            f"The account {name} cannot be decrypted with {keys.describe_key_source(entry['key'])}: the key is wrong, "
            f"or {get_database_path()} was edited. Restore the original, or run `copima account remove {name}`."
        ) from None
    secrets = Secrets(**orjson.loads(plaintext))
    return Account(entry["host"], entry["kind"], secrets, name, entry.get("username", ""), entry.get("origin", ""))


def find_account_by_origin(origin: str) -> Account | None:
    return next((load_account(name) for name, entry in read_entries().items() if entry.get("origin") == origin), None)


def save_account(account: Account, *, use_new_key: bool = False) -> Account:
    """Store `account`, replacing any account with its name or its origin: a refresh token is single-use."""
    entries = read_entries()
    name = find_name(entries, account.name) or account.name
    entry = {"host": account.host, "kind": str(account.kind), "username": account.username, "origin": account.origin}
    if name in entries and not use_new_key:
        entry |= {"key": entries[name]["key"], "salt": entries[name].get("salt", "")}
    else:
        entry |= {"key": keys.select_key_source(), "salt": os.urandom(16).hex()}
    nonce = os.urandom(NONCE_BYTES)
    # The host is associated data, so editing it in the file cannot send the secrets to another host.
    encrypted = nonce + _create_cipher(entry).encrypt(nonce, orjson.dumps(account.secrets), account.host.encode())
    if account.origin:
        entries = {other_name: other for other_name, other in entries.items() if other.get("origin") != account.origin}
    entries[name] = {key: value for key, value in entry.items() if value} | {"sealed": b64encode(encrypted).decode()}
    replace_file(get_database_path(), serialize_entries(entries))
    return replace(account, name=name)


def delete_account(name: str) -> None:
    entries = read_entries()
    entries.pop(name, None)
    replace_file(get_database_path(), serialize_entries(entries))


def _create_cipher(entry: dict[str, str]) -> AESGCM:
    return AESGCM(keys.derive_key(entry["key"], entry.get("salt", "")))
