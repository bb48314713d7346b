"""Gaps for rows that GitLab omits without an error, and the classification of gaps that depends on the server."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from copima.core.tasks import ResponseBatch
from copima.gitlab.graphql.tasks import GraphQLTask
from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES
from copima.gitlab.resources.types import RestEndpoint
from copima.gitlab.server_info import ServerInfo
from copima.records import INSTANCE, Gap, GapCode, get_area_type
from copima.steps.targets import StreamTarget

ADMIN_MODE_REMEDY = "if Admin Mode is on, an administrator's token needs the admin_mode scope"
NOT_IN_COMMUNITY_EDITION = "the Community Edition has none"


def _find_unavailable_resources(server: ServerInfo, resources: Collection[str]) -> list[Gap]:
    """Return a gap for each resource that is unavailable in this edition or to an anonymous user.

    If only the endpoint for one type of area is missing, that type is the gap's key.
    """
    gaps, is_community = [], server.is_enterprise is False
    for resource in (each for name, each in RESOURCES.items() if name in resources):
        if resource.is_enterprise and is_community:
            gaps.append(Gap(INSTANCE, resource.name, "unsupported", NOT_IN_COMMUNITY_EDITION))
        elif resource.requires_token and not server.user:
            gaps.append(Gap(INSTANCE, resource.name, "denied", "they need a token"))
        elif is_community:
            endpoints = (each for each in resource.sources if isinstance(each, RestEndpoint) and each.is_enterprise)
            gaps += [
                Gap(INSTANCE, resource.name, "unsupported", NOT_IN_COMMUNITY_EDITION, each.owner) for each in endpoints
            ]
    return gaps


class ResourceAvailability:
    def __init__(self, server: ServerInfo, resources: Collection[str]) -> None:
        self.gaps = _find_unavailable_resources(server, resources)
        self._unavailable = {(gap.resource, gap.key) for gap in self.gaps}

    def includes(self, target: StreamTarget) -> bool:
        return self._unavailable.isdisjoint([(target.resource, None), (target.resource, get_area_type(target.area.id))])


def list_import_gaps(target: StreamTarget) -> list[Gap]:
    """Return a gap for the stream and its nested resources, if its project is being imported.

    Imported rows keep their original timestamps, and imported notes do not update their parent's `updatedAt`
    (app/models/note.rb). The gap makes the next sync fetch the whole list again.
    """
    if not target.area.is_importing:
        return []
    detail = "the project is still being imported; sync again when the import has finished"
    resources = (target.resource, *(name for name in target.options.children if name in PARENT_RESOURCES))
    return [Gap(target.area.id, name, "truncated", detail, code=GapCode.IMPORT_IN_PROGRESS) for name in resources]


def adjust_gaps(server: ServerInfo, batch: ResponseBatch) -> None:
    batch.gaps = [_escalate_unsupported_gap(gap, server) for gap in batch.gaps]
    if not isinstance(batch.tasks[0], GraphQLTask):
        batch.gaps = [_add_admin_mode_remedy(gap, server) for gap in batch.gaps]
    elif not server.user or server.is_fine_grained:
        tasks = (task for task in batch.tasks if isinstance(task, GraphQLTask))
        batch.gaps += {gap for task in tasks for gap in _iterate_token_gaps(server, task)}


def _iterate_token_gaps(server: ServerInfo, task: GraphQLTask) -> Iterator[Gap]:
    resource, connection = task.target.source.resource, task.target.source.connection
    if not server.user and connection.requires_token:
        yield Gap(*task.stream, "denied", "GitLab omits them from responses without a token")
    if server.is_fine_grained and resource.step == "resources" and any(connection.selection.fields.values()):
        detail = "a fine-grained token omits the references and list items whose type it may not read"
        yield Gap(INSTANCE, resource.name, "denied", detail, connection.selection.type)


def _escalate_unsupported_gap(gap: Gap, server: ServerInfo) -> Gap:
    """Make `gap` a failure if the edition has the whole default resource. Groups are exempt: REST lists them."""
    resource = RESOURCES[gap.resource]
    is_expected = (
        resource.is_optional or (resource.is_enterprise and not server.is_enterprise) or gap.resource == "groups"
    )
    if gap.reason != "unsupported" or gap.key or is_expected:
        return gap
    return replace(gap, reason="failed", detail=f"{gap.detail}; upgrade copima, or pass --without {resource.name}")


def _add_admin_mode_remedy(gap: Gap, server: ServerInfo) -> Gap:
    """Add the Admin Mode remedy to `gap`. Without admin_mode, only REST denies the role (lib/api/api_guard.rb)."""
    if gap.reason in ("denied", "disabled") and server.user and server.is_admin and not server.user.is_admin_in_rest:
        return replace(gap, detail=f"{gap.detail}; {ADMIN_MODE_REMEDY}")
    return gap
