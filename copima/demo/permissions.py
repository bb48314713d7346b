"""The access control of the fake GitLab.

The role "admin" may read everything, and "user" everything that is not explicitly restricted or denied. A "guest" may
read public and internal areas and its memberships, except confidential rows, statistics, audit events, settings, and
a private project's repository and merge requests. "anonymous" may read public areas.
"""

from collections.abc import Iterable

from copima.demo.rows import Row

UNLISTED_USER_STATES = ("blocked", "banned", "ldap_blocked")
FEATURES_BY_FIELD = {
    "workItems": "issues",
    "pipelines": "jobs",
    "pipeline": "jobs",
    "headPipeline": "jobs",
    "epic": "epics",
}
FEATURES_BY_FIELD |= {"containerRepositories": "containerRegistry", "wikis": "wiki", "boards": "issues"}
PERMISSION_ALIASES = {"workItems": "issues", "pipeline": "pipelines", "board": "boards", "release": "releases"}
PRIVILEGED_FIELDS: tuple[str, ...] = (
    "statistics",
    "auditEvents",
    "ciVariables",
    "protectedBranches",
    "vulnerabilities",
)
PRIVILEGED_FIELDS += ("access_tokens", "deploy_tokens", "deploy_keys", "approval_rules")


def get_members(area: Row) -> list[Row]:
    return area.get_list("groupMembers") or area.get_list("projectMembers")


def get_descendant_groups(group: Row) -> list[Row]:
    return [descendant for child in group.get_list("groups") for descendant in (child, *get_descendant_groups(child))]


def is_feature_disabled(row: Row, field: str) -> bool:
    return row.fields.get(f"{FEATURES_BY_FIELD.get(field, field)}Enabled") is False


def get_feature_access_level(project: Row, field: str) -> str:
    """Return the access level of the feature `field`. It is "private" if the role "anonymous" is denied."""
    if is_feature_disabled(project, field):
        return "disabled"
    return "private" if "anonymous" in project.denied_roles.get(field, ()) else "enabled"


class Viewer:
    def __init__(self, user: Row | None, role: str = "") -> None:
        self.user = user
        self.role: str = role or (user["role"] if user else "anonymous")
        self.is_privileged = self.role in ("user", "admin")

    def is_member(self, area: Row) -> bool:
        """Return True if the user is a member of `area` or of an ancestor group, or owns its personal namespace."""
        return any(
            ancestor is self.user or any(member["user"] is self.user for member in get_members(ancestor))
            for ancestor in area.get_lineage()
        )

    def has_membership_below(self, group: Row) -> bool:
        """Return True if the user is a member of `group` or of any subgroup or project in it."""
        return self.is_member(group) or any(
            map(self.has_membership_below, [*group.get_list("groups"), *group.get_list("projects")])
        )

    def can_see_row(self, row: Row) -> bool:
        """Return True if `row` passes the filter that GitLab applies in SQL, before counting and pagination."""
        if row.deleted or self.role in row.restricted_roles:
            return False
        if row.is_area:
            if any(self.role in ancestor.restricted_roles for ancestor in row.get_lineage()):
                return False
            if self.is_privileged or row["visibility"] == "public":
                return True
            return self.user is not None and (row["visibility"] == "internal" or self.has_membership_below(row))
        if self.user is None and row.type == "ProjectMember":
            return False
        if row.kind.name == "personal_snippets" and row["author"] is not self.user:
            return bool(row["visibilityLevel"] == "public" or (row["visibilityLevel"] == "internal" and self.user))
        if self.is_privileged or not (row["confidential"] or row["internal"]):
            return True
        return self.user is not None and row["author"] is self.user

    def filter_visible_rows(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if self.can_see_row(row)]

    def can_read_field(self, row: Row, field: str) -> bool:
        if row.denied_roles and self.role in row.denied_roles.get(PERMISSION_ALIASES.get(field, field), ()):
            return False
        if not row.is_area:
            return True
        needs_reporter = field in ("repository", "mergeRequests") and row["visibility"] == "private"
        return not is_feature_disabled(row, field) and (
            self.is_privileged or not (field in PRIVILEGED_FIELDS or needs_reporter)
        )

    def can_fetch_row(self, row: Row) -> bool:
        """Return True if `row` is visible, and the user may read the lists that contain it and its ancestors."""
        if row.hidden or not self.can_see_row(row):
            return False
        if row.is_area or row.owner is None:
            return True
        return self.can_read_field(row.owner, row.format_name(row.kind.list_field)) and self.can_fetch_row(row.owner)

    def can_list_user(self, user: Row) -> bool:
        return self.role == "admin" or (self.user is not None and user["state"] not in UNLISTED_USER_STATES)
