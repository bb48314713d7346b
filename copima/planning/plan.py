"""A crawl's plan: one part for each combination of scope and resources. Only a sync has more than one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce

from copima.config.options import STEPS, Options, Step
from copima.gitlab.resources.registry import is_plugin_missing
from copima.planning.scope import Scope
from copima.planning.selection import StreamSelection, parse_resource_names, select_resources, select_streams


@dataclass(frozen=True)
class PlanPart:
    options: Options
    scope: Scope
    # True if the user set the scope in this run. A saved scope's names refer to the areas that they matched then.
    is_explicit: bool = True

    @cached_property
    def resources(self) -> frozenset[str]:
        """The selected resources of all steps, including those that do not run."""
        return select_resources(self.options)

    @cached_property
    def selections(self) -> dict[str, StreamSelection]:
        return select_streams(self.options, self.resources)

    @property
    def lists_all_users(self) -> bool:
        only = self.options.only
        is_selected = "users" in self.selections and (not only or "users" in parse_resource_names(only, "--only"))
        return is_selected and self.scope.is_first_shard and not self.scope.is_narrowed

    def includes(self, other: PlanPart) -> bool:
        """Return True if this part fetches everything that `other` does."""
        has_users = self.lists_all_users >= other.lists_all_users
        has_user_fields = self.options.private_user_fields >= other.options.private_user_fields
        has_streams = all(
            name in self.selections and self.selections[name].merge_with(selection) == self.selections[name]
            for name, selection in other.selections.items()
        )
        return has_users and has_user_fields and has_streams and self.scope.includes(other.scope)


@dataclass(frozen=True)
class CrawlPlan:
    parts: tuple[PlanPart, ...]
    # False if the mirror's saved scope has areas that this plan omits.
    covers_saved_scope: bool = True
    # The user's pipelines and hooks that can modify or drop a record before it is stored.
    record_processors: tuple[str, ...] = ()
    _merged_selections: dict[tuple[int, ...], dict[str, StreamSelection]] = field(default_factory=dict)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for step in STEPS if any(step in part.options.steps for part in self.parts))

    @cached_property
    def resources(self) -> frozenset[str]:
        """The resources that this run fetches for at least one area."""
        return frozenset(name for part in self.parts for name in part.selections if not is_plugin_missing(name))

    @property
    def is_narrowed(self) -> bool:
        return all(part.scope.is_narrowed for part in self.parts)

    @property
    def instance_part_indexes(self) -> tuple[int, ...]:
        return tuple(index for index, part in enumerate(self.parts) if part.scope.is_first_shard)

    def get_selections(self, part_indexes: tuple[int, ...]) -> dict[str, StreamSelection]:
        """Return the stream selections for an area that is in the scope of the parts `part_indexes`."""
        if part_indexes not in self._merged_selections:
            parts = [self.parts[index].selections for index in part_indexes]
            self._merged_selections[part_indexes] = {
                name: _merge_selections(part[name] for part in parts if name in part)
                for part in parts
                for name in part
                if name in self.resources
            }
        return self._merged_selections[part_indexes]


def _merge_selections(selections: Iterable[StreamSelection]) -> StreamSelection:
    return reduce(StreamSelection.merge_with, selections)
