"""The areas and streams that a crawl fetches."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from copima.gitlab.areas import AreaInfo
from copima.gitlab.resources import get_stored_resources
from copima.gitlab.resources.registry import get_declaration_hash
from copima.gitlab.resources.types import ScopeReference
from copima.planning.access import AccessContext, FetchOptions
from copima.planning.plan import CrawlPlan
from copima.records import INSTANCE
from copima.streams import StreamKey


class StreamTarget(NamedTuple):
    area: AreaInfo
    resource: str
    context: AccessContext
    options: FetchOptions

    @property
    def key(self) -> StreamKey:
        return StreamKey(self.area.id, self.resource)


class CrawlTargets:
    def __init__(self, plan: CrawlPlan, access: AccessContext, server_release: str) -> None:
        self.plan, self._access, self._server_release = plan, access, server_release
        self._selections: dict[
            tuple[tuple[int, ...], int | None, bool], dict[str, tuple[AccessContext, FetchOptions]]
        ] = {}
        self.set_areas([])

    def set_areas(self, discovered_areas: Iterable[AreaInfo]) -> None:
        """Set the crawl's areas. `discovered_areas` includes those that are excluded or belong to another shard."""
        self._discovered_areas = {area.id: area for area in discovered_areas}
        self.areas = {
            area.id: area for area in self._discovered_areas.values() if area.part_indexes and area.is_in_shard
        }
        created_at = min((area.created_at for area in self.areas.values() if area.created_at), default=None)
        self.instance = AreaInfo(INSTANCE, created_at=created_at, part_indexes=self.plan.instance_part_indexes)

    def get_area(self, area_id: str) -> AreaInfo:
        return self.areas[area_id] if area_id else self.instance

    def _get_selections(self, area: AreaInfo) -> dict[str, tuple[AccessContext, FetchOptions]]:
        is_scoped = area.id == INSTANCE and self.plan.is_narrowed
        if (key := (area.part_indexes, area.role, is_scoped)) not in self._selections:
            access = replace(self._access, role=area.role, is_scoped=is_scoped)
            self._selections[key] = {
                resource: (
                    replace(access, includes_inherited=each.includes_inherited, commits_depth=each.commits_depth),
                    replace(
                        each.options,
                        server_release=self._server_release,
                        declaration_hash=get_declaration_hash(resource),
                    ),
                )
                for resource, each in self.plan.get_selections(area.part_indexes).items()
            }
        return self._selections[key]

    def find_stream(self, area_id: str, resource: str) -> StreamTarget | None:
        """Return the target of `resource` in `area_id`, or None if the plan does not select it."""
        area = self.get_area(area_id)
        selection = self._get_selections(area).get(resource)
        return StreamTarget(area, resource, *selection) if selection else None

    def list_streams(self, area: AreaInfo, resources: Collection[str]) -> list[StreamTarget]:
        stored = get_stored_resources(area.id)
        return [
            StreamTarget(area, r, *each)
            for r, each in self._get_selections(area).items()
            if r in resources and r in stored
        ]

    def iterate_streams(self, resources: Collection[str]) -> Iterator[StreamTarget]:
        for area in (*self.areas.values(), self.instance) if resources else ():
            yield from self.list_streams(area, resources)

    def is_in_scope(self, reference: ScopeReference) -> bool:
        """Return True if `reference` is in scope. An empty or dangling one matches only a scope without names."""
        if area := self._discovered_areas.get(reference.area_id):
            return bool(area.part_indexes)
        scopes = [part.scope for part in self.plan.parts]
        return any(
            scope.includes_path(reference.namespace) if reference.namespace else not scope.is_named for scope in scopes
        )
