"""The checks. Each is a SQL file in this directory that returns one row for each finding.

A row has `detail`, and any of `_area`, `_area_path`, `user_id` and `record_id`. A file can read the mirror's views, the
macros of ../setup.sql, the variables that `run_audit` sets, and the tables of the requirements that it declares.
"""

from dataclasses import dataclass
from enum import Enum, auto
from importlib.resources import files
from typing import Literal, get_args

Severity = Literal["low", "medium", "high"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


class Requirement(Enum):
    """An input that is not one resource."""

    # Every area's grants. Adds `effective_access` and the table `areas_with_missing_grants`.
    GRANTS = auto()
    # The state and type of every user who has a role.
    USER_STATES = auto()
    PRIVATE_USER_FIELDS = auto()
    # From `protected_branches` or else from `branches`. Adds `projects_with_rules`.
    BRANCH_PROTECTION = auto()
    APPROVALS = auto()
    # Adds the table `earlier_areas`.
    EARLIER_AREAS = auto()
    # It adds `earlier_effective_access`, and must follow EARLIER_AREAS.
    EARLIER_GRANTS = auto()


@dataclass(frozen=True)
class Check:
    name: str
    title: str
    severity: Severity
    requirements: tuple[Requirement, ...] = ()
    # The check requires all of these resources.
    resources: str = ""
    # Each of these resources adds subjects, so the check can run partially with any of them.
    additive_resources: str = ""

    def read_sql(self) -> str:
        return files(__name__).joinpath(f"{self.name}.sql").read_text("utf-8")


_USER_GRANTS = (Requirement.GRANTS, Requirement.USER_STATES)
_PRIVATE_FIELDS, _EARLIER_AREAS = Requirement.PRIVATE_USER_FIELDS, Requirement.EARLIER_AREAS
_CHECKS = (
    Check("dormant_accounts", "Dormant accounts with access", "medium", (*_USER_GRANTS, _PRIVATE_FIELDS), "users"),
    Check(
        "privileged_external_users",
        "External users with Maintainer or above",
        "high",
        (*_USER_GRANTS, _PRIVATE_FIELDS),
        "users",
    ),
    Check("privileged_bots", "Bots with Maintainer or above", "medium", _USER_GRANTS, "users"),
    Check(
        "accounts_without_two_factor", "Accounts without two-factor authentication", "high", (_PRIVATE_FIELDS,), "users"
    ),
    Check("areas_without_owner", "Groups and projects with no active Owner", "medium", _USER_GRANTS, "users"),
    Check(
        "expiring_memberships",
        "Memberships and shares that have expired or soon will",
        "low",
        additive_resources="members shares",
    ),
    Check(
        "expiring_tokens",
        "Tokens and keys that have expired or soon will",
        "low",
        additive_resources="personal_access_tokens access_tokens deploy_tokens deploy_keys",
    ),
    Check(
        "unprotected_default_branches",
        "Unprotected default branches",
        "high",
        (Requirement.BRANCH_PROTECTION,),
    ),
    Check(
        "unapproved_merges",
        "Merge requests merged with no approval but the author's",
        "medium",
        (Requirement.APPROVALS,),
        "merge_requests",
    ),
    Check(
        "widened_access",
        "Access that has widened",
        "medium",
        (Requirement.GRANTS, _EARLIER_AREAS, Requirement.EARLIER_GRANTS),
    ),
    Check("widened_visibility", "Visibility that has widened", "high", (_EARLIER_AREAS,)),
)
CHECKS = {check.name: check for check in _CHECKS}
