"""Adding accounts to the store and removing them, including the revocation of the tokens that are discarded."""

from dataclasses import dataclass, replace

from copima.auth import store
from copima.auth.account import Account, AccountKind, get_default_account_name, validate_account_name
from copima.auth.client import get_fields
from copima.auth.revocation import RevocationResult, revoke_tokens
from copima.auth.session import CURRENT_USER_PATH, AccountSession
from copima.config.database import find_name, read_entries
from copima.config.options import Options
from copima.exceptions import UsageError


@dataclass(frozen=True)
class Registration:
    account: Account
    # Set if the account replaced one from `copima auth`.
    revocation: RevocationResult | None


def check_name_available(name: str, host: str, username: str = "") -> None:
    """Raise UsageError if an account with this name belongs to another host or user."""
    entries = read_entries()
    if stored_name := find_name(entries, validate_account_name(name)):
        owner, stored_host = entries[stored_name].get("username", ""), entries[stored_name]["host"]
        if stored_host != host or (owner and username and owner != username):
            raise UsageError(
                f"The account {stored_name} belongs to {owner or 'a user'} on {stored_host}. "
                f"Choose another name, or first run `copima account remove {stored_name}`."
            )


def register_account(account: Account, name: str | None, options: Options, *, verify: bool = True) -> Registration:
    """Store `account` under `name`, by default USER@HOST. With `verify`, GitLab must accept its token."""
    session = AccountSession(account, options)
    username = _fetch_username(session) if verify else ""
    name = validate_account_name(name or get_default_account_name(username, account.host))
    with store.acquire_lock():
        check_name_available(name, account.host, username)
        replaced = _load_revocable_account(name)
        account = session.load_stored_account() if account.origin else account
        kind = AccountKind.OAUTH if account.kind == AccountKind.ENVIRONMENT else account.kind
        account = store.save_account(replace(account, name=name, username=username, kind=kind), use_new_key=True)
    if isinstance(replaced, Account):
        is_still_used = replaced.secrets.token == account.secrets.token
        return Registration(account, None if is_still_used else revoke_tokens(replaced, options))
    return Registration(account, replaced)


def remove_account(requested_name: str, options: Options) -> tuple[str, RevocationResult | None]:
    """Return the name of the removed account, and the result of the revocation if it came from `copima auth`."""
    store.resolve_account_name(read_entries(), requested_name)  # fails before the lock file is created
    with store.acquire_lock():
        name = store.resolve_account_name(read_entries(), requested_name)
        revocable = _load_revocable_account(name)
        revocation = revoke_tokens(revocable, options) if isinstance(revocable, Account) else revocable
        store.delete_account(name)
    return name, revocation


def _load_revocable_account(name: str) -> Account | RevocationResult | None:
    """Return the account if it came from `copima auth`, or a failed result if it did but cannot be decrypted.

    Tokens that the user supplied are never revoked, because other programs may use them.
    """
    entries = read_entries()
    entry = entries.get(find_name(entries, name) or "")
    if not entry or entry["kind"] != AccountKind.OAUTH or "origin" in entry:
        return None
    try:
        return store.load_account(name)
    except UsageError:
        return RevocationResult(entry["host"], "they cannot be decrypted")


def _fetch_username(session: AccountSession) -> str:
    response = session.fetch_path(CURRENT_USER_PATH)
    session.client.raise_unless_gitlab(response)
    if response.status != 200 or not (username := get_fields(response).get("username")):
        raise UsageError(
            f"{session.account.host} rejected the token ({response.message}), so it was not stored. "
            "Check that it is for this host, has not expired, and has the read_api scope."
        )
    return str(username)
