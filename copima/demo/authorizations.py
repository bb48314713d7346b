"""Computes the roles in an area for one user at a time, as GitLab does (lib/gitlab/project_authorizations.rb)."""

from copima.demo.permissions import Viewer, get_members
from copima.demo.rows import Fields, Row

OWNER = 50


def list_shares(area: Row) -> list[Row]:
    return [share for share in area.get_list("shares") if not share["group"].deleted]


def list_visible_shares(area: Row, viewer: Viewer) -> list[Row]:
    """Return the shares of `area`. Like REST, omit a share with a group that `viewer` cannot read."""
    return [share for share in list_shares(area) if viewer.can_see_row(share["group"])]


def serialize_share(share: Row) -> Fields:
    group = share["group"]
    return {
        "group_id": group.number,
        "group_name": group["name"],
        "group_full_path": group["fullPath"],
        "group_access_level": share["level"],
        "expires_at": share["expiresAt"] and share["expiresAt"][:10],
    }


def _get_direct_level(area: Row, user: Row) -> int:
    return max((member["level"] for member in get_members(area) if member["user"] is user), default=0)


def compute_access_level(area: Row, user: Row) -> int:
    levels = [_get_direct_level(area, user)]
    if area.owner:
        levels.append(compute_access_level(area.owner, user) if area.owner.is_area else OWNER * (area.owner is user))
    if area.type == "Group":
        levels += (min(share["level"], _get_direct_level(share["group"], user)) for share in list_shares(area))
    elif not (area.owner and area.owner["shareWithGroupLock"]):
        levels += (min(share["level"], compute_access_level(share["group"], user)) for share in list_shares(area))
    return max(levels)


def list_all_members(area: Row, viewer: Viewer) -> list[Row]:
    """Return one membership for each user that `members/all` lists (app/finders/members_finder.rb).

    It omits the users who have access to a project only through a share of an invited group. A viewer who is not a
    member does not get the members of the invited groups that they cannot read.
    """
    is_member = viewer.is_privileged or viewer.is_member(area)
    sources = [each for each in area.get_lineage() if each.is_area]
    for source in list(sources):
        for share in list_shares(source) if is_member else list_visible_shares(source, viewer):
            sources += share["group"].get_lineage() if source.type == "Project" else [share["group"]]
    members = {row["user"]: row for source in reversed(sources) for row in get_members(source) if row["user"]}
    return list(members.values())
