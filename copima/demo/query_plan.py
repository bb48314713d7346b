"""Plans a query as a tree of fields, with fragments and variables resolved, and computes its complexity."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import graphql as gql

# A field has a resolver if it takes any other argument, or is listed in RESOLVER_COMPLEXITIES.
PAGINATION_ARGUMENTS = {"first", "after", "last", "before"}
FIXED_COMPLEXITIES = dict.fromkeys(
    ["Group.descendantGroups", *(f"MergeRequest.{f}" for f in ("assignees", "reviewers", "labels", "closedAt"))], 5
) | {"MergeRequest.mergedAt": 5, "Release.commit": 10}
RESOLVER_COMPLEXITIES = dict.fromkeys(
    ["Issue.labels", "Issue.notes", "MergeRequest.notes", "Release.milestones", "Query.metadata"], 0
) | {"Epic.labels": 0, "Group.projects": 10, "Project.pipeline": -1, "Project.snippets": 0, "Snippet.blobs": 0}
GITALY_FIELDS = {
    "Project.avatarUrl",
    "Project.forksCount",
    "Project.languages",
    "Project.pipelines",
    "Pipeline.beforeSha",
}
GITALY_FIELDS |= {"Repository.empty", "Repository.exists", "Repository.rootRef", "MergeRequest.approved"}
GITALY_FIELDS |= {"MergeRequest.diffHeadSha", "MergeRequest.diffStatsSummary", "MergeRequest.detailedMergeStatus"}
GITALY_FIELDS |= {"Project.pipeline"}
PAGE_SIZE_MULTIPLIERS = {"Board.lists": 0.005, "Epic.children": 0.001, "Group.epics": 0.001, "Project.snippets": 0.05}


@dataclass(slots=True)
class PlannedField:
    alias: str
    name: str
    coordinate: str  # "Issue.title"
    node: gql.FieldNode
    field: gql.GraphQLField
    args: dict[str, Any]
    children_by_type: dict[str, list[PlannedField]]  # by the concrete type of the value
    is_connection: bool
    is_non_null: bool


@dataclass
class QueryPlanner:
    schema: gql.GraphQLSchema
    fragments: dict[str, gql.FragmentDefinitionNode]
    variables: Any

    def plan_fields(
        self, type_: gql.GraphQLObjectType, selection_sets: Iterable[gql.SelectionSetNode]
    ) -> list[PlannedField]:
        nodes_by_alias = defaultdict(list)
        for selections in selection_sets:
            for node in self._collect_fields(type_, selections):
                nodes_by_alias[(node.alias or node.name).value].append(node)
        return [self._plan_field(type_, alias, nodes) for alias, nodes in nodes_by_alias.items()]

    def _plan_field(self, parent: gql.GraphQLObjectType, alias: str, nodes: list[gql.FieldNode]) -> PlannedField:
        name = nodes[0].name.value
        field = parent.fields.get(name, gql.TypeNameMetaFieldDef)
        named_type = gql.get_named_type(field.type)
        selection_sets = [node.selection_set for node in nodes if node.selection_set]
        child_fields = {
            type_.name: self.plan_fields(type_, selection_sets) for type_ in self._get_concrete_types(named_type)
        }
        args = gql.get_argument_values(field, nodes[0], self.variables)
        is_connection, is_non_null = named_type.name.endswith("Connection"), gql.is_non_null_type(field.type)
        return PlannedField(
            alias, name, f"{parent.name}.{name}", nodes[0], field, args, child_fields, is_connection, is_non_null
        )

    def _get_concrete_types(self, type_: Any) -> list[gql.GraphQLObjectType]:
        if gql.is_abstract_type(type_):
            return [
                concrete_type
                for concrete_type in self.schema.get_possible_types(type_)
                if concrete_type.name in self.schema.type_map
            ]
        return [type_] if gql.is_object_type(type_) else []

    def _collect_fields(
        self, type_: gql.GraphQLObjectType, selections: gql.SelectionSetNode
    ) -> Iterator[gql.FieldNode]:
        node: Any
        for node in selections.selections:
            skip = gql.get_directive_values(gql.GraphQLSkipDirective, node, self.variables)
            include = gql.get_directive_values(gql.GraphQLIncludeDirective, node, self.variables)
            if skip == {"if": True} or include == {"if": False}:
                continue
            if isinstance(node, gql.FieldNode):
                yield node
                continue
            fragment = self.fragments[node.name.value] if isinstance(node, gql.FragmentSpreadNode) else node
            condition = fragment.type_condition
            if not condition or type_ in self._get_concrete_types(self.schema.type_map[condition.name.value]):
                yield from self._collect_fields(type_, fragment.selection_set)


def compute_complexity(planned_field: PlannedField) -> int:
    child_complexity = max(
        (sum(map(compute_complexity, planned_fields)) for planned_fields in planned_field.children_by_type.values()),
        default=0,
    )
    if planned_field.coordinate in FIXED_COMPLEXITIES:
        return FIXED_COMPLEXITIES[planned_field.coordinate] + child_complexity
    complexity = 1 + child_complexity + (planned_field.coordinate in GITALY_FIELDS)
    if (
        planned_field.coordinate not in RESOLVER_COMPLEXITIES
        and not planned_field.field.args.keys() - PAGINATION_ARGUMENTS - {"limit"}
    ):
        return complexity
    complexity += RESOLVER_COMPLEXITIES.get(planned_field.coordinate, 0) + bool(planned_field.args.get("sort"))
    if not planned_field.is_connection:
        return complexity
    size = min(
        page_size
        for page_size in (planned_field.args.get("first"), planned_field.args.get("last"), 100)
        if page_size is not None
    )
    multiplier = PAGE_SIZE_MULTIPLIERS.get(planned_field.coordinate, 0.01)
    if iids := planned_field.args.get("iids"):
        multiplier = 0.05 if len(iids) <= 100 else 0.5
    return int(complexity + complexity * (size * (0 if planned_field.args.get("iid") else multiplier)))


def generate_field_paths(planned_fields: list[PlannedField]) -> Iterator[list[str]]:
    """Yield the field names on each path from the root to a leaf."""
    for planned_field in planned_fields:
        child_fields = [child for children in planned_field.children_by_type.values() for child in children]
        for subpath in generate_field_paths(child_fields) if child_fields else [[]]:
            yield [planned_field.name, *subpath]
