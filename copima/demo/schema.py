"""The fake's GraphQL schema for each edition, and validation errors in GitLab's format."""

import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import graphql as gql

SCHEMA_FILES = ["schema.graphql"]  # a module may append a file with `extend type` definitions
EXCLUDED_DIRECTIVES = {"ee": set(), "ce": {"ee"}, "old": {"ee", "recent"}}
MAX_VALIDATION_ERRORS = 5

ErrorObject = dict[str, Any]


@cache
def _parse_schema_files() -> gql.DocumentNode:
    text = "\n".join(files("copima.demo").joinpath(name).read_text("utf-8") for name in SCHEMA_FILES)
    return gql.parse(text, no_location=True)


@cache
def build_schema(edition: str = "ee", without: frozenset[str] = frozenset()) -> gql.GraphQLSchema:
    def is_excluded(name: str, element: Any) -> bool:
        directive_names = {
            directive.name.value for directive in (element.ast_node and element.ast_node.directives) or ()
        }
        return name in without or bool(directive_names & EXCLUDED_DIRECTIVES[edition])

    schema = gql.build_ast_schema(_parse_schema_files(), assume_valid=True)
    removed_names = {name for name, type_ in schema.type_map.items() if is_excluded(name, type_)}
    removed_names |= {f"{name}Connection" for name in removed_names}
    for name, type_ in list(schema.type_map.items()):
        if name in removed_names:
            del schema.type_map[name]
        elif isinstance(type_, gql.GraphQLObjectType | gql.GraphQLInterfaceType):
            for field_name, field in list(type_.fields.items()):
                if is_excluded(f"{name}.{field_name}", field) or gql.get_named_type(field.type).name in removed_names:
                    del type_.fields[field_name]
                for argument in [
                    argument_name
                    for argument_name, element in field.args.items()
                    if is_excluded(f"{name}.{field_name}({argument_name})", element)
                ]:
                    del field.args[argument]
    return schema


@lru_cache(maxsize=512)
def validate_query(schema: gql.GraphQLSchema, query: str) -> tuple[gql.DocumentNode | None, list[ErrorObject]]:
    """Return the parsed `query` and no errors, or None and its validation errors."""
    try:
        document = gql.parse(query)
    except gql.GraphQLError as error:
        return None, [dict(error.formatted)]
    errors = gql.validate(schema, document, max_errors=MAX_VALIDATION_ERRORS)[:MAX_VALIDATION_ERRORS]
    return (None if errors else document), [_format_validation_error(error, document) for error in errors]


def _get_error_path(document: gql.DocumentNode, target: gql.Node) -> list[str]:
    """Return the names on the path from the document root to `target`. An alias replaces its field's name."""
    assert target.loc
    names: list[str] = []
    candidates: Any = document.definitions
    while node := next(
        (candidate for candidate in candidates if candidate.loc.start <= target.loc.start < candidate.loc.end), None
    ):
        name = node.name.value if getattr(node, "name", None) else ""
        if isinstance(node, gql.OperationDefinitionNode):
            name = f"query {name}".strip()
        elif isinstance(node, gql.FragmentDefinitionNode):
            name = f"fragment {name}"
        elif isinstance(node, gql.InlineFragmentNode):
            name = f"... on {node.type_condition.name.value}" if node.type_condition else "..."
        elif isinstance(node, gql.FieldNode) and node.alias:
            name = node.alias.value
        names.append(name)
        selections = getattr(node, "selection_set", None)
        candidates = [*(getattr(node, "arguments", None) or ()), *(selections.selections if selections else ())]
    return names


def _format_validation_error(error: gql.GraphQLError, document: gql.DocumentNode) -> ErrorObject:
    path = _get_error_path(document, error.nodes[0]) if error.nodes else []
    message, extensions = error.message, {"code": "argumentLiteralsIncompatible"}
    if match := re.match(r"Cannot query field '(\w+)' on type '(\w+)'", message):
        message = f"Field '{match[1]}' doesn't exist on type '{match[2]}'"
        extensions = {"code": "undefinedField", "typeName": match[2], "fieldName": match[1]}
    elif match := re.match(r"Unknown argument '(\w+)'", message):
        message = f"Field '{path[-2]}' doesn't accept argument '{match[1]}'"
        extensions = {"code": "argumentNotAccepted", "name": path[-2], "typeName": "Field", "argumentName": match[1]}
    elif match := re.match(r"Unknown type '(\w+)'", message):
        message = f"No such type {match[1]}, so it can't be a fragment condition"
        extensions = {"code": "undefinedType", "typeName": match[1]}
    elif match := re.match(r"Variable '\$(\w+)' is never used", message):
        message = f"Variable ${match[1]} is declared by {path[0].removeprefix('query ')} but not used"
        extensions = {"code": "variableNotUsed", "variableName": match[1]}
    elif "used in position" in message:
        extensions = {"code": "variableMismatch"}
    elif "is required, but it was not provided" in message:
        extensions = {"code": "missingRequiredArguments"}
    return {**error.formatted, "message": message, "path": path, "extensions": extensions}
