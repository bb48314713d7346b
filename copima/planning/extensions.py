"""Decides which added fields and plugins' resources a crawl fetches, and which of them the mirror records."""

import logging
from collections.abc import Collection, Iterable

from copima.exceptions import UsageError
from copima.gitlab.resources import GRAPHQL_SOURCES, RESOURCES
from copima.gitlab.resources.added_fields import PERSONAL_KINDS, AddedField
from copima.gitlab.resources.plugin_types import Extensions, PluginResource
from copima.gitlab.resources.registry import (
    ADDED_FIELDS,
    PLUGIN_RESOURCES,
    add_field_to_all,
    is_plugin_missing,
    register_requested_fields,
)
from copima.planning.plan import CrawlPlan
from copima.planning.selection import parse_resource_names

logger = logging.getLogger(__name__)
MAX_ADDED_FIELD_COUNT = 200
SECRET_FIELDS = {("variables", "value")}


def activate_fields(texts: Iterable[str]) -> None:
    """Replace the mirror's added fields with `texts`, the values of --fields. The value `none` adds no field."""
    register_requested_fields([])
    texts = [text for text in texts if text.lower() != "none"]
    if len(texts) > MAX_ADDED_FIELD_COUNT:
        raise UsageError(f"--fields has {len(texts):,} entries. Pass at most {MAX_ADDED_FIELD_COUNT}.")
    resources, fields = dict(RESOURCES), list[AddedField]()
    for text in texts:
        try:
            fields.append(field := _parse_field(text))
            resources = add_field_to_all(resources, field)
        except ValueError as error:
            raise UsageError(f"--fields {text}: {error}.") from None
    register_requested_fields(fields)


def _parse_field(text: str) -> AddedField:
    field = AddedField.from_text(text)
    (resource,) = parse_resource_names([field.resource], f"--fields {text}")
    if not any(source.resource.name == resource for source in GRAPHQL_SOURCES.values()):
        raise ValueError(f"{resource} do not come from GraphQL, and their records have every field already")
    if (resource, field.path) in SECRET_FIELDS:
        raise ValueError("it is a secret, which a mirror never stores")
    return field._replace(resource=resource)


def validate_plugins(plan: CrawlPlan, stored: Extensions, requested_names: Collection[str]) -> None:
    """Check the plugins against `stored`. `requested_names` are this run's explicit values of --with and --only."""
    for name, old in stored.resources.items():
        if name in PLUGIN_RESOURCES and _get_identity(old) != _get_identity(PLUGIN_RESOURCES[name]):
            raise UsageError(
                f"The plugin's {name} has another API, key or parent than the mirror's. Give the "
                "resource a new name, or pass another directory as --output."
            )
    requested = parse_resource_names([text for text in requested_names if text.lower() != "all"], "--with")
    for name in sorted(filter(is_plugin_missing, {name for part in plan.parts for name in part.selections})):
        problem = f"The resource {name} comes from a plugin that is not loaded"
        if name in requested:
            raise UsageError(f"{problem}. Install the plugin, or pass its module to --plugins.")
        logger.warning("%s, so its records are kept but not updated. Install it, or pass --plugins", problem)


def _get_identity(declaration: PluginResource) -> tuple[object, ...]:
    """Return the attributes of `declaration` that the stored files depend on."""
    return type(declaration), declaration.key, getattr(declaration, "parent", "")


def require_personal_declarations(resources: Collection[str]) -> None:
    """Raise UsageError if an added field or plugin resource lacks the declaration that --pseudonymize requires."""
    for field in (added_field for added_field in ADDED_FIELDS if not added_field.personal_kind):
        raise UsageError(
            f"--pseudonymize needs to know whether the added field {field} identifies a person. Write {field}=none if "
            f"it does not, or else one of {', '.join(PERSONAL_KINDS[1:])} after the =."
        )
    for name in sorted(PLUGIN_RESOURCES.keys() & set(resources)):
        if PLUGIN_RESOURCES[name].personal_fields is None:
            raise UsageError(
                f"--pseudonymize needs to know which fields of {name} identify a person. Set personal_fields in its "
                f"plugin, or add --without {name}."
            )


def save_extensions(stored: Extensions, plan: CrawlPlan) -> None:
    """Update `stored` from `plan`. A field is removed only by a run that fetches its whole resource without it."""
    selected = {name for part in plan.parts for name in part.resources if not is_plugin_missing(name)}
    stored.resources |= {name: each for name, each in PLUGIN_RESOURCES.items() if name in selected}
    replaced_resources = plan.resources if plan.covers_saved_scope else ()
    requested = {f"{field.resource}.{field.path}": str(field) for field in ADDED_FIELDS}
    kept = (text for text in stored.fields if text.partition(".")[0] not in replaced_resources)
    stored.fields = list(({text.partition("=")[0]: text for text in kept} | requested).values())
