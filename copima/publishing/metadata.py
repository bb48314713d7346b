"""The machine-readable descriptions of a data set: its provenance, its Data Package and its citation."""

from collections import Counter
from collections.abc import Mapping
from types import NoneType
from typing import Any
from urllib.parse import urlsplit

import orjson

from copima import __version__
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES
from copima.publishing.glossary import RESOURCE_DESCRIPTIONS, describe_field
from copima.publishing.writer import Table
from copima.records import ANONYMOUS
from copima.storage.coverage import summarize_coverage
from copima.storage.reader import MirrorReader
from copima.storage.state import MirrorState
from copima.utils.text import format_timestamp

type Document = dict[str, Any]
FIELD_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
CITATION_TEMPLATE = """\
# Replace each TODO before you publish. The format is described at https://citation-file-format.github.io.
cff-version: 1.2.0
message: If you use this data set, please cite it as below.
type: dataset
title: {title}
authors:
  - family-names: TODO
    given-names: TODO
abstract: {abstract}
version: {version}
# date-released: TODO
# doi: TODO
# license: TODO
"""


def encode_document(document: Document) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def create_provenance(source: MirrorReader, state: MirrorState, tables: Mapping[str, Table]) -> Document:
    """Return the provenance for the data set's `state`. It neither counts nor identifies the omitted data."""
    manifest, header, steps = source.manifest, state.header, source.manifest.steps
    named_ids = {area_id for areas in source.state.header.scope.named_areas.values() for area_id in areas}
    since = max((checkpoint.options.since or 0 for checkpoint in header.checkpoints.values()), default=0)
    coverage = summarize_coverage(state)
    return {
        "id": header.id,
        "host": manifest.host,
        "gitlabVersion": manifest.gitlab_version,
        "crawledWith": manifest.copima and f"copima {manifest.copima}",
        "publishedWith": f"copima {__version__}",
        "crawledWithToken": manifest.accounts != [ANONYMOUS],
        "crawlStartedAt": min(filter(None, (step.started_at for step in steps.values())), default=None),
        "crawlFinishedAt": max(filter(None, (step.finished_at for step in steps.values())), default=None),
        "lastFullRefreshAt": manifest.last_full_refresh,
        "steps": {name: step.state for name, step in source.get_steps().items()},
        "pseudonymKeyFingerprint": header.pseudonym_fingerprint,
        "scope": {
            "wholeInstance": manifest.whole_instance,
            "namedAreas": sorted(state.areas[area_id].path for area_id in named_ids & state.areas.keys()),
            "since": format_timestamp(since) if since else None,
            "commitsDepth": min(filter(None, (context.commits_depth for context in header.contexts)), default=None),
        },
        "coverage": {
            name: {
                "records": tables[name].record_count if name in tables else 0,
                "areas": dict(sorted(coverage.get(name, Counter()).items())),
            }
            for name in sorted({*coverage, *tables})
        },
    }


def get_title(provenance: Document) -> str:
    date = (provenance["crawlFinishedAt"] or "")[:10]
    return f"Public activity on {urlsplit(provenance['host']).netloc}" + (f", {date}" if date else "")


def get_abstract(provenance: Document) -> str:
    users = "Users are pseudonymized" if provenance["pseudonymKeyFingerprint"] else "Users have their real names"
    counts = [provenance["coverage"].get(name, {}).get("records", 0) for name in AREA_RESOURCES]
    return (
        f"Records from the GitLab instance {provenance['host']} that an anonymous visitor could read when it was "
        f"crawled (groups: {counts[0]:,}, projects: {counts[1]:,}). {users}."
    )


def get_field_type(value_counts: Counter[type]) -> str:
    """Return the Table Schema type of the values that a field has."""
    types = value_counts.keys() - {NoneType}
    return "number" if types == {int, float} else FIELD_TYPES[types.pop()] if len(types) == 1 else "any"


def list_key_fields(resource: str) -> list[str]:
    declaration = RESOURCES[resource]
    owner = [] if declaration.step in ("areas", "users") else ["_area"]
    return [*owner, *["_parent"] * declaration.is_key_per_parent, declaration.key]


def create_package(provenance: Document, tables: Mapping[str, Table]) -> Document:
    """Return a Frictionless Data Package. Each table is one resource, whose parts are the files of the areas."""
    return {
        "name": provenance["id"],
        "title": get_title(provenance),
        "description": get_abstract(provenance),
        "sources": [{"title": "GitLab", "path": provenance["host"]}],
        "resources": [_describe_table(name, table) for name, table in sorted(tables.items())],
    }


def _describe_table(resource: str, table: Table) -> Document:
    fields = [
        {"name": name, "type": get_field_type(counts), "description": describe_field(resource, name)}
        for name, counts in table.value_counts.items()
    ]
    return {
        "name": resource,
        "type": "table",
        "description": RESOURCE_DESCRIPTIONS.get(resource, ""),
        "path": table.paths if len(table.paths) > 1 else table.paths[0],
        "format": "jsonl",
        "mediatype": "application/jsonl",
        "encoding": "utf-8",
        "rows": table.record_count,
        "schema": {"fields": fields, "missingValues": [], "primaryKey": list_key_fields(resource)},
    }


def format_citation(provenance: Document) -> str:
    values = {"title": get_title(provenance), "abstract": get_abstract(provenance), "version": provenance["id"]}
    return CITATION_TEMPLATE.format_map({name: orjson.dumps(value).decode() for name, value in values.items()})
