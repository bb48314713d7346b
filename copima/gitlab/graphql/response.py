"""Finds each task's part in the response to a batched query, together with the errors that belong to it."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

EMPTY_CONNECTION: dict[str, Any] = {"nodes": (), "pageInfo": {"hasNextPage": False, "endCursor": None}}
NULL_ERROR = re.compile(r"Cannot return null for non-nullable field (\w+)\.(\w+)")
DENIAL_MESSAGE = "does not exist or you don't have permission"
MAX_DETAIL_LENGTH = 300


class GraphQLError(NamedTuple):
    path: tuple[Any, ...]
    message: str

    @property
    def is_denial(self) -> bool:
        return DENIAL_MESSAGE in self.message

    @property
    def is_null_violation(self) -> bool:
        """True if a non-nullable field of the row itself is null, as an author can be."""
        return len(self.path) == 1 and self.message.startswith("Cannot return null")

    @property
    def is_timeout(self) -> bool:
        return self.message.startswith("Timeout on")


class TaskError(Exception):
    """The task got no usable response. It is retried in smaller parts before it becomes a gap."""

    def __init__(self, detail: str, is_timeout: bool = False, status: int = 200) -> None:
        super().__init__(detail)
        self.detail, self.is_timeout, self.status = detail, is_timeout, status


@dataclass
class ResponseNode:
    """A value in a response, and the errors at or below it, with paths that start there."""

    value: Any
    errors: list[GraphQLError] = field(default_factory=list)
    _errors_by_child: dict[Any, list[GraphQLError]] | None = None

    def get_child(self, name: str | int) -> ResponseNode:
        """Return the child `name`. The child of a null is null, with the errors that caused the parent's null."""
        if self.value is None:
            return ResponseNode(None, [GraphQLError((), error.message) for error in self.errors[:5]])
        if self._errors_by_child is None:
            self._errors_by_child = {}
            for error in (error for error in self.errors if error.path):
                self._errors_by_child.setdefault(error.path[0], []).append(GraphQLError(error.path[1:], error.message))
        value = self.value[name] if isinstance(name, int) else self.value.get(name)
        return ResponseNode(value, self._errors_by_child.get(name, []))

    def list_items(self) -> list[ResponseNode]:
        return [self.get_child(index) for index in range(len(self.value or ()))]

    def get_first_row(self) -> ResponseNode:
        rows = self.get_child("nodes")
        return rows.get_child(0) if rows.value else ResponseNode(None, rows.errors)

    def get_widget_field(self, name: str) -> ResponseNode:
        """On a work item, return the field `name` of whichever widget has it."""
        widgets = self.get_child(name)
        for widget in widgets.list_items():
            if widget.value and name in widget.value:
                return widget.get_child(name)
        is_unavailable = widgets.errors or self.value is None
        return ResponseNode(None, widgets.errors) if is_unavailable else ResponseNode(EMPTY_CONNECTION | {"nodes": []})

    def convert_to_connection(self) -> ResponseNode:
        """Return a plain list or a single object as the only page of a connection."""
        if self.value is None and not (self.first_error and any(error.path for error in self.errors)):
            return self
        is_list = isinstance(self.value, list)
        errors = [error._replace(path=("nodes", *(() if is_list else (0,)), *error.path)) for error in self.errors]
        return ResponseNode(EMPTY_CONNECTION | {"nodes": self.value if is_list else [self.value]}, errors)

    @property
    def first_error(self) -> TaskError | None:
        """The first error that is not a denial."""
        errors = [error for error in self.errors if not error.is_denial]
        return TaskError(errors[0].message[:MAX_DETAIL_LENGTH], any(e.is_timeout for e in errors)) if errors else None


class TaskResponse(NamedTuple):
    """One task's part of a response."""

    # The area's node, or the root. Its value is None if the area was not returned.
    owner: ResponseNode
    alias: str
    page_size: int
    # By type: the non-nullable fields that were null. GitLab does not report the row.
    null_fields: dict[str, set[str]]

    @property
    def node(self) -> ResponseNode:
        return self.owner.get_child(self.alias)


class BatchResponse:
    def __init__(self, data: dict[str, Any], errors: list[dict[str, Any]]) -> None:
        located = [
            GraphQLError(tuple(error["path"]), str(error.get("message"))) for error in errors if error.get("path")
        ]
        self._root = ResponseNode(data, located)
        self._areas_by_block: dict[str, dict[str | None, ResponseNode]] = {}
        self.null_fields: dict[str, set[str]] = {}
        for error in errors:
            if not error.get("path") and (match := NULL_ERROR.match(str(error.get("message")))):
                self.null_fields.setdefault(match[1], set()).add(match[2])

    def get_owner(self, block_alias: str, area_id: str, alias: str) -> ResponseNode:
        """Return the node that contains `alias`: that of `area_id` in the block or, without `block_alias`, the root."""
        owner = self._root
        if block_alias:
            if block_alias not in self._areas_by_block:
                self._areas_by_block[block_alias] = self._index_areas(self._root.get_child(block_alias))
            areas = self._areas_by_block[block_alias]
            owner = areas.get(area_id) or areas.get(None) or ResponseNode(None)
        # A denial is a null. GitLab never omits a key, so an intermediary has altered such a response.
        if (block_alias and block_alias not in self._root.value) or (owner.value and alias not in owner.value):
            raise owner.first_error or TaskError("the response lacks a requested field")
        return owner

    @staticmethod
    def _index_areas(block: ResponseNode) -> dict[str | None, ResponseNode]:
        """Return the nodes of `block` by area id. A node that an error has made null has the key None."""
        nodes = [block]
        if block.value is not None and "nodes" in block.value:
            rows = block.get_child("nodes")
            nodes = [rows] if rows.value is None else rows.list_items()
            null_row = ResponseNode(None, [GraphQLError((), "a null row")])
            nodes = [node if node.value or node.errors else null_row for node in nodes]
        return {node.value and node.value["id"]: node for node in nodes}
