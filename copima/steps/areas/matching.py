"""Applies a plan's names and exclusions to the discovered areas. A name that has matched is bound to the area's id."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from copima.gitlab.areas import AreaInfo
from copima.gitlab.resources import get_area_resource
from copima.planning.plan import CrawlPlan
from copima.planning.saved import SavedScope
from copima.planning.scope import list_ancestors
from copima.privacy.pseudonymizer import NullPseudonymizer
from copima.records import is_group
from copima.storage.state import AreaState


class ScopeName(NamedTuple):
    resource: str
    path: str
    is_explicit: bool


class ScopeMatcher:
    def __init__(
        self,
        plan: CrawlPlan,
        saved: SavedScope,
        pseudonymizer: NullPseudonymizer,
        found_areas: Mapping[str, AreaInfo],
        redirects: Mapping[str, str],
    ) -> None:
        """`redirects` maps a name to the path to which GitLab has moved its area."""
        self._plan, self._saved, self._pseudonymizer = plan, saved, pseudonymizer
        self._found, self._redirects = found_areas, redirects
        self._by_path = {area.path.lower(): area for area in found_areas.values()}
        self._namespaces = {path.partition("/")[0] for path in self._by_path if "/" in path} - self._by_path.keys()
        self.names_by_part = [
            [
                ScopeName(resource, path, part.is_explicit)
                for resource, paths in (("groups", part.scope.groups), ("projects", part.scope.projects))
                for path in sorted(paths)
            ]
            for part in plan.parts
        ]
        self.names = list(dict.fromkeys(name for names in self.names_by_part for name in names))

    def get_bound_areas(self, name: ScopeName) -> dict[str, str | None]:
        """Return the id and creation time of the areas that the name has matched in earlier crawls."""
        areas = self._saved.named_areas.get(self._pseudonymizer.seal(name.path), {})
        return {area_id: time for area_id, time in areas.items() if get_area_resource(area_id) == name.resource}

    def _find_identical(self, identities: Mapping[str, str | None]) -> list[AreaInfo]:
        found = ((self._found[area_id], time) for area_id, time in identities.items() if area_id in self._found)
        return [area for area, time in found if not (time and area.created_at) or time == area.created_at]

    def resolve_name(self, name: ScopeName) -> list[AreaInfo]:
        """Return the areas that `name` matches. While its bound area exists, another area at its path does not."""
        areas = self._find_identical(self.get_bound_areas(name))
        holder = self._by_path.get(name.path) or (
            None if areas else self._by_path.get(self._redirects.get(name.path, ""))
        )
        if (
            holder
            and get_area_resource(holder.id) == name.resource
            and holder not in areas
            and (name.is_explicit or not areas)
        ):
            areas.append(holder)
        return areas

    def is_personal_namespace(self, name: ScopeName) -> bool:
        return name.resource == "groups" and name.path in self._namespaces

    def list_unresolved_names(self) -> list[ScopeName]:
        return [name for name in self.names if not (self.resolve_name(name) or self.is_personal_namespace(name))]

    @cached_property
    def _roots_by_part(self) -> list[dict[str, str]]:
        """For each part, the current path of each named area or namespace, with the name that it has in the scope."""
        return [
            {name.path: name.path for name in names if self.is_personal_namespace(name)}
            | {area.path.lower(): name.path for name in names for area in self.resolve_name(name)}
            for names in self.names_by_part
        ]

    @cached_property
    def excluded_areas(self) -> dict[str, list[AreaInfo]]:
        """By pattern, the topmost areas that it matches now or has matched before."""
        roots = {path: name for part_roots in self._roots_by_part for path, name in part_roots.items() if path != name}
        result = {}
        for pattern in {pattern for part in self._plan.parts for pattern in part.scope.excluded}:
            paths = {
                path for path in self._by_path if any(fnmatchcase(each, pattern) for each in _list_aliases(path, roots))
            }
            bound = self._find_identical(self._saved.excluded_areas.get(self._pseudonymizer.seal(pattern), {}))
            result[pattern] = [
                *bound,
                *(self._by_path[p] for p in sorted(paths) if paths.isdisjoint(list_ancestors(p)[:-1])),
            ]
        return result

    def list_unmatched_exclusions(self) -> list[str]:
        saved, seal = self._saved.excluded_areas, self._pseudonymizer.seal
        return sorted(
            pattern for pattern, areas in self.excluded_areas.items() if not areas and seal(pattern) not in saved
        )

    def is_named(self, area: AreaInfo) -> bool:
        return any(self._is_named_in_part(area, index) for index in range(len(self._plan.parts)))

    def _is_named_in_part(self, area: AreaInfo, index: int) -> bool:
        return not self._plan.parts[index].scope.is_named or not self._roots_by_part[index].keys().isdisjoint(
            list_ancestors(area.path)
        )

    def match_areas(self) -> list[AreaInfo]:
        """Return the found areas, each with the parts of the plan that include it."""
        parts = self._plan.parts
        excluded = [
            {a.path.lower() for pattern in part.scope.excluded for a in self.excluded_areas[pattern]} for part in parts
        ]
        matched = []
        for area in self._found.values():
            ancestors = list_ancestors(area.path)
            indexes = [
                n for n in range(len(parts)) if self._is_named_in_part(area, n) and excluded[n].isdisjoint(ancestors)
            ]
            in_shard = [n for n in indexes if parts[n].scope.is_in_shard(area.id)]
            matched.append(replace(area, part_indexes=tuple(in_shard or indexes), is_in_shard=bool(in_shard)))
        return matched

    def list_expected_areas(self, stored_areas: Mapping[str, AreaState]) -> list[AreaState]:
        """Return the stored areas that this discovery would have found if they still existed at their paths."""
        expected: dict[str, AreaState] = {}
        for part, names, roots in zip(self._plan.parts, self.names_by_part, self._roots_by_part, strict=True):
            paths = {
                self._pseudonymizer.pseudonymize_path(path) if path in self._namespaces else path for path in roots
            }
            for name in (name for name in names if self.resolve_name(name)):
                paths |= {stored_areas[i].path.lower() for i in self.get_bound_areas(name) if i in stored_areas}
            for area in (area for area in stored_areas.values() if area.id and not part.scope.excludes_path(area.path)):
                if not part.scope.is_named or not paths.isdisjoint(list_ancestors(area.path)):
                    expected[area.id] = area
        return list(expected.values())

    def list_named_groups(self) -> list[AreaInfo]:
        return list(
            {area.id: area for name in self.names for area in self.resolve_name(name) if is_group(area.id)}.values()
        )

    def save_bindings(self) -> None:
        seal = self._pseudonymizer.seal
        excluded_areas = self.excluded_areas
        for path, areas in [(name.path, self.resolve_name(name)) for name in self.names]:
            if areas:
                self._saved.named_areas[seal(path)] = {area.id: area.created_at for area in areas}
        for pattern, areas in excluded_areas.items():
            if areas:
                self._saved.excluded_areas.setdefault(seal(pattern), {}).update(
                    {area.id: area.created_at for area in areas}
                )


def _list_aliases(path: str, renamed_roots: Mapping[str, str]) -> Iterator[str]:
    """Yield the path and its ancestors, also as they would be spelled under the old name of a renamed group."""
    ancestors = list_ancestors(path)
    yield from ancestors
    for root in renamed_roots.keys() & set(ancestors):
        yield from list_ancestors(renamed_roots[root] + path.removeprefix(root))
