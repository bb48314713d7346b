"""Applies the personal-data declarations of added fields and of plugins' resources."""

from collections.abc import Callable, Sequence
from typing import Any

from copima.gitlab.resources import PERSONAL_FIELDS
from copima.records import Record

type IdentityReplacer = Callable[[str, Any], Any]


def is_declared_text(object_type: str, name: str) -> bool:
    """Return True if `name` is declared as text. `object_type` is the resource, or a nested object's field name."""
    return any(
        kind == "text" and f".{resource}.{path}".endswith(f".{object_type}.{name}")
        for resource, kinds in PERSONAL_FIELDS.items()
        for path, kind in kinds.items()
    )


def replace_declared_fields(resource: str, record: Record, result: Record, replace_identity: IdentityReplacer) -> None:
    """Replace declared fields in `result`, the pseudonymized `record`. Kinds none and text get only general rules."""
    for path, kind in PERSONAL_FIELDS.get(resource, {}).items():
        if kind not in ("none", "text"):
            _replace_path(record, result, path.split("."), kind, replace_identity)


def _replace_path(value: Any, result: Any, names: Sequence[str], kind: str, replace_identity: IdentityReplacer) -> None:
    name, *rest = names
    if isinstance(value, list) and isinstance(result, list):
        for each, each_result in zip(value, result, strict=False):
            _replace_path(each, each_result, names, kind, replace_identity)
    elif not (isinstance(value, dict) and isinstance(result, dict) and name in value and name in result):
        return
    elif rest:
        _replace_path(value[name], result[name], rest, kind, replace_identity)
    elif kind == "remove":
        del result[name]
    else:
        result[name] = _replace_scalars(value[name], kind, replace_identity)


def _replace_scalars(value: Any, kind: str, replace_identity: IdentityReplacer) -> Any:
    if isinstance(value, list):
        return [_replace_scalars(each, kind, replace_identity) for each in value]
    if isinstance(value, dict):
        return {name: _replace_scalars(each, kind, replace_identity) for name, each in value.items()}
    return replace_identity(kind, value)
