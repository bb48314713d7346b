"""The fake's schema is a subset of GitLab's, so every query that is valid for the fake is valid for GitLab."""

from pathlib import Path

import graphql
import pytest

from copima.demo.schema import build_schema

SCHEMA_DIRECTORY = Path(__file__).parents[4] / "shared/gitlab/schemas"


def list_schema_coordinates(schema, *, with_types):
    """Yield every field and argument of `schema`. If `with_types`, include types, defaults and enum values."""
    for name, type_ in schema.type_map.items():
        if with_types:
            yield f"{type(type_).__name__} {name}"
            yield from (f"{name}.{value}" for value in getattr(type_, "values", ()))
            yield from (f"{name} implements {interface}" for interface in getattr(type_, "interfaces", ()))
        for field_name, field in getattr(type_, "fields", {}).items():
            yield f"{name}.{field_name}" + (f": {field.type}" if with_types else "")
            for argument, definition in getattr(field, "args", {}).items():
                default = definition.ast_node and definition.ast_node.default_value
                signature = f": {definition.type} = {default and graphql.print_ast(default)}"
                yield f"{name}.{field_name}({argument})" + (signature if with_types else "")


def load_real_schema(name):
    return graphql.build_schema((SCHEMA_DIRECTORY / f"{name}.graphql").read_text("utf-8"), assume_valid=True)


@pytest.mark.shared
def test_fake_schema_is_subset_of_real_schema():
    assert (
        set(list_schema_coordinates(build_schema(), with_types=True))
        - set(list_schema_coordinates(load_real_schema("18.8-ee"), with_types=True))
        == set()
    )


@pytest.mark.shared
@pytest.mark.parametrize(("edition", "version"), [("ce", "18.8-ce-derived"), ("old", "15.3-ce")])
def test_limited_edition_schema_is_subset_of_real_schema(edition, version):
    extra_coordinates = set(list_schema_coordinates(build_schema(edition), with_types=False)) - set(
        list_schema_coordinates(load_real_schema(version), with_types=False)
    )
    renamed_prefixes = ("CurrentUser.", "PipelineInterface.")  # 15.3 has these fields on UserCore and Pipeline
    assert {coordinate for coordinate in extra_coordinates if not coordinate.startswith(renamed_prefixes)} == set()
