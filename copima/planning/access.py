"""The access context and the options of a stream's fetch. They determine whether a missing record is deleted."""

from msgspec import Struct
from msgspec.structs import replace

from copima.records import ANONYMOUS


class AccessContext(Struct, frozen=True, omit_defaults=True, gc=False):
    """Everything that determines which rows of a stream the server returns. An empty `account` is an unknown one."""

    account: str = ""
    is_admin: bool = False
    # Identifies a token whose scopes hide rows, such as a fine-grained one. Empty for any other token.
    token_grant: str = ""
    # The account's access level in the area.
    role: int | None = None
    includes_inherited: bool = False
    commits_depth: int | None = None
    # Only the rows that belong to a narrowed scope, of a list that spans the instance.
    is_scoped: bool = False

    @property
    def row_limit(self) -> tuple[int | None, bool] | None:
        """The filters that omit rows which the account can read, or None if there are none."""
        return (self.commits_depth, self.is_scoped) if self.commits_depth or self.is_scoped else None

    def includes(self, other: AccessContext) -> bool:
        """Return True if a listing in this context returns every live row that `other` has returned.

        Accounts and roles are compared for equality, because fine-grained tokens and Admin Mode break any ranking.
        The two exceptions are a wider filter for the same access, and public rows for an unrestricted token.
        """
        if self.includes_inherited < other.includes_inherited or self.row_limit not in (None, other.row_limit):
            return False
        if other.account == ANONYMOUS and not self.token_grant:
            return True
        return self.has_same_account(other) and self.role == other.role

    def has_same_account(self, other: AccessContext) -> bool:
        return (self.account, self.is_admin, self.token_grant) == (other.account, other.is_admin, other.token_grant)


class FetchOptions(Struct, frozen=True, omit_defaults=True, gc=False):
    """The options with which a crawl fetched a stream. An incremental sync needs an earlier crawl that covers them."""

    # The resources that were fetched with its records, such as the notes of issues.
    children: tuple[str, ...] = ()
    since: float | None = None
    files_include: tuple[str, ...] = ()
    files_exclude: tuple[str, ...] = ()
    max_file_mb: int | None = None
    # GitLab's minor version and edition. A new release adds fields to unchanged records.
    server_release: str = ""
    # Of the added fields and of a plugin's declaration. A change to either also applies to unchanged records.
    declaration_hash: str = ""

    @property
    def is_filtered(self) -> bool:
        return self.since is not None or bool(self.files_include or self.files_exclude)

    def includes(self, other: FetchOptions) -> bool:
        has_wider_range = self.since is None or (other.since is not None and self.since <= other.since)
        is_otherwise_equal = replace(other, children=self.children, since=self.since) == self
        return has_wider_range and is_otherwise_equal and set(self.children) >= set(other.children)
