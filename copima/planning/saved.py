"""The saved scope: the options of the crawls that made a mirror. `sync`, `verify` and --retry-failed use them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import orjson
from msgspec import Struct, field

from copima.config import values
from copima.config.catalog import OPTIONS
from copima.config.options import STEPS, Options, Step
from copima.exceptions import UsageError
from copima.gitlab.resources.plugin_types import Extensions
from copima.planning.plan import CrawlPlan, PlanPart
from copima.planning.scope import Scope

NAME_OPTIONS = ("group", "project", "projects_from")
RESOURCE_OPTIONS = ("only", "without", "with_")
# These options can identify users, so a pseudonymized mirror stores them encrypted.
SEALED_OPTIONS = (*NAME_OPTIONS, "exclude")
FILTER_OPTIONS = (
    *("shard", "since", "inherited_members", "private_user_fields", "commits_depth", "branches", "tags", "commits"),
    *("tree", "files", "files_include", "files_exclude", "max_file_mb"),
)
SAVED_OPTIONS = (*SEALED_OPTIONS, *RESOURCE_OPTIONS, *FILTER_OPTIONS)
# The placeholder that is displayed, and that format 1 stored, for a pseudonymized mirror's paths.
HIDDEN = "hidden"


class Sealer(Protocol):
    """Deterministic encryption with the pseudonym key. Without pseudonyms, it returns its input unchanged."""

    fingerprint: str | None

    def seal(self, text: str) -> str: ...

    def unseal(self, text: str) -> str: ...


def seal_namespace(sealer: Sealer, name: str, is_group: bool, base_url: str | None) -> str:
    return sealer.seal(orjson.dumps([name, is_group, base_url]).decode())


class SavedPlan(Struct, frozen=True, omit_defaults=True):
    # The options that differ from their defaults, by YAML key.
    options: dict[str, Any] = field(default_factory=dict)
    steps: tuple[Step, ...] = STEPS
    # The sealed content of the --projects-from file, one path per line.
    sample: str | None = None


class SavedScope(Struct, omit_defaults=True):
    plans: list[SavedPlan] = field(default_factory=list)
    # By sealed name or pattern: the id and creation time of each area that it has named or excluded.
    named_areas: dict[str, dict[str, str | None]] = field(default_factory=dict)
    excluded_areas: dict[str, dict[str, str | None]] = field(default_factory=dict)
    # The ids of the areas that a pipeline or hook has dropped, and the pipelines and hooks of the latest run.
    dropped_areas: list[str] = field(default_factory=list)
    record_processors: tuple[str, ...] = ()
    # With these, the mirror can be read without its plugins, and a sync keeps its added fields.
    extensions: Extensions = field(default_factory=Extensions)
    # The mirror has records, but their options are not known.
    is_unknown: bool = False
    # The plans are those of a first crawl that has not been validated yet. Another crawl replaces them.
    is_provisional: bool = False

    def add_shard(self, shard: SavedScope) -> None:
        """Merge the saved scope `shard`, except its plans, into this one."""
        self.named_areas |= shard.named_areas
        for pattern, areas in shard.excluded_areas.items():
            self.excluded_areas.setdefault(pattern, {}).update(areas)
        self.dropped_areas = sorted({*self.dropped_areas, *shard.dropped_areas})
        self.extensions.resources |= shard.extensions.resources
        self.extensions.fields = list(dict.fromkeys((*self.extensions.fields, *shard.extensions.fields)))
        self.record_processors = tuple(dict.fromkeys((*self.record_processors, *shard.record_processors)))


def encode_part(part: PlanPart, sealer: Sealer) -> SavedPlan:
    options = {}
    for name in SAVED_OPTIONS:
        if (value := getattr(part.options, name)) != OPTIONS[name].default:
            value = value.absolute() if isinstance(value, Path) else value
            value = list(value) if isinstance(value, tuple) else value if isinstance(value, int) else str(value)
            is_sealed = sealer.fingerprint and name in SEALED_OPTIONS
            options[OPTIONS[name].yaml_key] = sealer.seal(orjson.dumps(value).decode()) if is_sealed else value
    sample = sealer.seal("\n".join(sorted(part.scope.sample))) if part.options.projects_from else None
    return SavedPlan(options, part.options.steps, sample)


def select_scope_options(saved: SavedPlan) -> SavedPlan:
    """Return the plan with only the options that decide which areas it covers."""
    keys = [OPTIONS[name].yaml_key for name in (*SEALED_OPTIONS, "shard")]
    return SavedPlan({key: saved.options[key] for key in keys if key in saved.options}, sample=saved.sample)


def mask_sealed_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return a pseudonymized mirror's saved options for display."""
    sealed_keys = {OPTIONS[name].yaml_key for name in SEALED_OPTIONS}
    return {key: HIDDEN if key in sealed_keys else value for key, value in options.items()}


def has_sealed_options(saved: SavedScope) -> bool:
    return any(OPTIONS[name].yaml_key in plan.options for plan in saved.plans for name in SEALED_OPTIONS)


def decode_options(saved: SavedPlan, names: Collection[str], sealer: Sealer | None = None) -> dict[str, Any]:
    """Return the saved value, or else the default, of each option in `names`."""
    decoded = {}
    for name in names:
        option = OPTIONS[name]
        value = saved.options.get(option.yaml_key)
        if sealer and sealer.fingerprint and name in SEALED_OPTIONS and value is not None:
            if value == HIDDEN:
                flags = [OPTIONS[n].flag for n in SEALED_OPTIONS if saved.options.get(OPTIONS[n].yaml_key) == HIDDEN]
                raise UsageError(
                    f"This pseudonymized mirror has not saved its scope. Pass {' and '.join(flags)} again."
                )
            value = orjson.loads(sealer.unseal(str(value)))
        try:
            decoded[name] = option.default if value is None else values.parse_option_value(option, value)
        except ValueError as error:
            raise UsageError(f"The mirror's saved {option.yaml_key} {error}. Pass {option.flag}.") from None
    return decoded


def _decode_part(saved: SavedPlan, options: Options, explicit_options: Collection[str], sealer: Sealer) -> PlanPart:
    """Decode `saved`. An explicit option replaces the saved options of its family, but exclusions are combined."""
    replaced = {
        name for name in explicit_options if name != "exclude" or saved.options.get(OPTIONS[name].yaml_key) == HIDDEN
    }
    for family in (NAME_OPTIONS, RESOURCE_OPTIONS):
        replaced.update(family if replaced.intersection(family) else ())
    changes = decode_options(saved, [name for name in SAVED_OPTIONS if name not in replaced], sealer)
    changes["exclude"] = tuple(dict.fromkeys((*changes.get("exclude", ()), *options.exclude)))
    changes["steps"] = options.steps if "steps" in explicit_options else saved.steps
    options, is_explicit = replace(options, **changes), "group" in replaced
    sample = None if is_explicit or saved.sample is None else sealer.unseal(saved.sample).split()
    return PlanPart(options, Scope.from_options(options, sample), is_explicit)


def create_plan(
    options: Options, saved: SavedScope, sealer: Sealer, explicit_options: Collection[str] | None = None
) -> CrawlPlan:
    """Return the crawl's plan. With `explicit_options`, it uses the saved plans, overridden by only those options."""
    has_names = explicit_options is not None and any(name in explicit_options for name in NAME_OPTIONS)
    if explicit_options is not None and saved.is_unknown and not has_names:
        raise UsageError(
            f"The scope of {options.output} is not known, because it was crawled in parts. Name it with --group, "
            "--project or --projects-from, or run `copima crawl` to mirror everything."
        )
    if explicit_options is None or not saved.plans:
        parts = [PlanPart(options, Scope.from_options(options))]
    else:
        plans = saved.plans
        if "steps" in explicit_options:
            plans = [plan for plan in plans if set(plan.steps) & set(options.steps)] or plans
        parts = [_decode_part(plan, options, explicit_options, sealer) for plan in plans[: 1 if has_names else None]]
    saved_parts = _decode_parts(saved, options, sealer)
    covers = all(any(part.scope.includes(other.scope) for part in parts) for other in saved_parts.values())
    return CrawlPlan(tuple(parts), covers and not saved.is_unknown)


def _decode_parts(saved: SavedScope, options: Options, sealer: Sealer) -> dict[int, PlanPart]:
    """Return the saved plans by index, without those of format 1 whose paths or project list are lost."""
    parts = {}
    for index, plan in enumerate(saved.plans):
        try:
            part = _decode_part(plan, replace(options, exclude=()), (), sealer)
            if part.resources:  # this raises for a plugin's resource whose declaration was lost with the state
                parts[index] = part
        except UsageError:
            continue
    return parts


def add_saved_plans(saved: SavedScope, new_parts: Sequence[PlanPart], sealer: Sealer) -> None:
    """Add each of `new_parts` that no saved plan includes, and delete the saved plans that those parts include."""
    parts = list(_decode_parts(saved, new_parts[0].options, sealer).values())
    for new in new_parts:
        for part in parts:  # the steps of one crawl can be run one at a time
            if encode_part(part, sealer).options == encode_part(new, sealer).options and part.scope == new.scope:
                steps = tuple(step for step in STEPS if step in (*part.options.steps, *new.options.steps))
                new = replace(new, options=replace(new.options, steps=steps))
        if not any(part.includes(new) and set(part.options.steps) >= set(new.options.steps) for part in parts):
            parts = [*(part for part in parts if not new.includes(part)), new]
    saved.plans, saved.is_unknown = [encode_part(part, sealer) for part in parts], False
