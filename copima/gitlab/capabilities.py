"""The server's capabilities, derived from its validation errors. There is no table of GitLab versions."""

import re
from collections.abc import Collection, Iterable, Mapping

from copima.gitlab.resources import GRAPHQL_SOURCES
from copima.gitlab.resources.types import Nested, SelectionSet

COMPLEXITY_ERROR = re.compile(r"complexity of (\d+), which exceeds max complexity of (\d+)")
UNKNOWN_FIELD_ERROR = re.compile(r"Field '(\w+)' doesn't exist on type '(\w+)'")
UNKNOWN_ARGUMENT_ERROR = re.compile(r"Field '(\w+)' doesn't accept argument '(\w+)'")
UNKNOWN_TYPE_ERROR = re.compile(r"(?:No such type |Unknown type ')(\w+)")
UNKNOWN_VALUE_ERROR = re.compile(r"has an invalid value \(([A-Z_, \[\]]+)\)|Value '([A-Z_]+)' does not exist in")
VALIDATION_ERRORS = (
    COMPLEXITY_ERROR,
    UNKNOWN_FIELD_ERROR,
    UNKNOWN_ARGUMENT_ERROR,
    UNKNOWN_TYPE_ERROR,
    UNKNOWN_VALUE_ERROR,
)
ANY_TYPE = "*"


def is_validation_error(message: str) -> bool:
    return any(pattern.search(message) for pattern in VALIDATION_ERRORS)


def _list_type_names(selection: SelectionSet) -> set[str]:
    children = (field.selection if isinstance(field, Nested) else field for field in selection.fields.values() if field)
    widgets = {field.widget.type for field in selection.fields.values() if isinstance(field, Nested) and field.widget}
    return {selection.type, *widgets}.union(*map(_list_type_names, children))


def _list_enum_values(literal: str) -> list[str]:
    return [] if '"' in literal else re.findall(r"[A-Z][A-Z_]*", literal)


class ServerCapabilities:
    def __init__(self, complexity_limit: int = 200) -> None:
        self.complexity_limit = complexity_limit
        # Increases with every change, so a query that was built at an earlier revision can be retried.
        self.revision = 0
        # By type and field: the disabled service that makes the field cause HTTP 500.
        self.disabled_services: dict[tuple[str, str], str] = {}
        # By source: the server's complexity score divided by our estimate, for the rejected queries that contained it.
        # One wrong estimate therefore does not shrink the queries for other sources.
        self._correction_factors: dict[str, float] = {}
        self._unsupported_features: set[tuple[str, ...]] = set()
        selections = (source.connection.selection for source in GRAPHQL_SOURCES.values())
        self._known_types = {"Query", "WorkItem"}.union(*map(_list_type_names, selections))

    def get_effective_complexity_limit(self, sources: Iterable[str]) -> int:
        """Return the maximum estimated complexity of a query that selects `sources`."""
        return int(self.complexity_limit / max((self._correction_factors.get(name, 1) for name in sources), default=1))

    def has_field(self, owner: str, name: str) -> bool:
        unsupported = self._unsupported_features
        return ("field", owner, name) not in unsupported and ("field", ANY_TYPE, name) not in unsupported

    def has_type(self, name: str) -> bool:
        return ("type", name) not in self._unsupported_features

    def has_argument(self, field: str, name: str) -> bool:
        return ("argument", field, name) not in self._unsupported_features

    def disable_field(self, owner: str, name: str, service: str) -> None:
        """Omit the field `owner.name` from later queries, because `service` is disabled."""
        self.disabled_services[owner, name] = service
        self._unsupported_features.add(("field", owner, name))
        self.revision += 1

    def filter_arguments(self, field: str, arguments: Mapping[str, str]) -> dict[str, str]:
        """Return `arguments` of `field` without the arguments and enum values that the server has rejected."""
        values = {
            name: self._filter_values(value) for name, value in arguments.items() if self.has_argument(field, name)
        }
        return {name: value for name, value in values.items() if value}

    def _filter_values(self, literal: str) -> str:
        """Remove the last enum value of `literal` while it is rejected. Declarations list the newest value last."""
        while literal[-1:] != '"' and (values := _list_enum_values(literal)):
            if not any(("value", *each) in self._unsupported_features for each in (values, values[-1:])):
                break
            literal = f"[{','.join(values[:-1])}]" if len(values) > 1 else ""
        return literal

    def update_from_errors(
        self, messages: Iterable[str], query: str, estimated_complexity: int, sources: Collection[str] = ("",)
    ) -> None:
        unsupported = self._unsupported_features
        before = (len(unsupported), self.complexity_limit, dict(self._correction_factors))
        for message in messages:
            if match := COMPLEXITY_ERROR.search(message):
                self.complexity_limit = int(match[2])
                if estimated_complexity <= self.get_effective_complexity_limit(sources):
                    self._correction_factors |= dict.fromkeys(sources, int(match[1]) / max(1, estimated_complexity))
            elif match := UNKNOWN_FIELD_ERROR.search(message):
                is_known_type = match[2] in self._known_types or match[2].endswith("Connection")
                unsupported.add(("field", match[2] if is_known_type else ANY_TYPE, match[1]))
            elif match := UNKNOWN_ARGUMENT_ERROR.search(message):
                aliased = re.search(rf"\b{match[1]}:(\w+)\(", query)  # GitLab reports the alias, not the field
                unsupported.add(("argument", aliased[1] if aliased else match[1], match[2]))
            elif match := UNKNOWN_TYPE_ERROR.search(message):
                unsupported.add(("type", match[1]))
            elif match := UNKNOWN_VALUE_ERROR.search(message):
                unsupported.add(("value", *_list_enum_values(match[1] or match[2])))
        if before != (len(unsupported), self.complexity_limit, self._correction_factors):
            self.revision += 1
