"""Generates a data set's codebook from the resource declarations and the published records."""

from collections.abc import Iterator, Mapping
from types import NoneType

from copima.gitlab.resources import GRAPHQL_SOURCES, RESOURCES, REST_SOURCES, get_parent_resources
from copima.privacy.fields import FieldType, classify_field
from copima.publishing.glossary import RESOURCE_DESCRIPTIONS, describe_field
from copima.publishing.metadata import Document, get_abstract, get_field_type, get_title, list_key_fields
from copima.publishing.rules import NESTED_FIELDS
from copima.publishing.writer import Table

INTRODUCTION = """\
Each table is a set of JSON Lines files, one in the directory of each group or project. `groups.jsonl`,
`projects.jsonl` and `users.jsonl` are at the top. `datapackage.json` lists the files, and `provenance.json` says how
they were collected. Run these commands in this directory:

```bash
sha256sum --check --quiet SHA256SUMS
copima verify --offline --output .
copima query --output . "SELECT count(*) FROM projects"
```

## What is omitted

The data set has no group, project or feature that is not public, no confidential thread, internal note, user profile
or earlier version of a record, and nothing whose visibility could not be established. A system note is included only
if its type is known and all that it refers to is published, so there are fewer of them than GitLab shows. In text,
`[omitted]` replaces the path of an omitted group or project. `gaps.jsonl` names the lists that are missing or partial.
"""
PSEUDONYM_SECTION = """\
## Pseudonyms

A user has the same pseudonyms in every table: another id, a username such as `user-3f9a…`, a name such as
`Person 3f9a…` and an address such as `3f9a…@pseudonym.invalid`. They are not anonymous: a name can remain in prose, and
anyone can look up a public record on the instance.
"""
TREATMENTS = {
    **dict.fromkeys((FieldType.USER_ID, FieldType.NAME, FieldType.EMAIL), "Pseudonymized."),
    **dict.fromkeys((FieldType.PROSE, FieldType.REF, FieldType.FULL_PATH), "Users in it are pseudonymized."),
}


def format_codebook(provenance: Document, tables: Mapping[str, Table]) -> str:
    is_pseudonymized = bool(provenance["pseudonymKeyFingerprint"])
    lines = [f"# {get_title(provenance)}", "", get_abstract(provenance), "", INTRODUCTION]
    lines += [PSEUDONYM_SECTION] * is_pseudonymized
    for resource in (name for name in RESOURCES if name in tables):
        lines += _format_table(resource, tables[resource], is_pseudonymized)
    return "\n".join(lines)


def _format_table(resource: str, table: Table, is_pseudonymized: bool) -> Iterator[str]:
    yield from (f"## {resource}", "", RESOURCE_DESCRIPTIONS.get(resource, ""), "")
    yield f"- Records: {table.record_count:,}"
    yield f"- Key: {_format_names(list_key_fields(resource))}"
    if "_parent" in table.value_counts:
        yield f"- `_parent` refers to: {_format_names(sorted(get_parent_resources(resource)))}"
    yield f"- Source: {', '.join(_list_sources(resource))}"
    yield from ("", "| Field | Type | Not null | Meaning |", "|---|---|--:|---|")
    for name, counts in table.value_counts.items():
        notes, nested_fields = [describe_field(resource, name)], NESTED_FIELDS.get(name, "").split()
        if nested_fields and counts.keys() & {dict, list}:
            notes.append(f"It can have the fields {_format_names(nested_fields)}.")
        if is_pseudonymized and (resource == "users" or "username" in nested_fields):
            notes.append("Pseudonymized.")
        elif is_pseudonymized and str in counts:
            notes.append(TREATMENTS.get(classify_field(resource, name), ""))
        meaning, value_count = " ".join(filter(None, notes)), counts.total() - counts[NoneType]
        yield f"| `{name}` | {get_field_type(counts)} | {value_count:,} | {meaning} |"
    yield ""


def _list_sources(resource: str) -> list[str]:
    connections = [each.connection for each in GRAPHQL_SOURCES.values() if each.resource.name == resource]
    endpoints = [rest_source.endpoint for rest_source in REST_SOURCES.values() if rest_source.resource.name == resource]
    names = [f"GraphQL `{each.owner}.{each.field}`" for each in connections if not each.is_on_demand]
    return list(dict.fromkeys(names or [f"REST `{endpoint.path}`" for endpoint in endpoints]))


def _format_names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
