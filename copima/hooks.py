"""Users' own code in a crawl: plain functions, found by name in a module.

def pre_write(record: Record, context: HookContext) -> Record | Drop | None
def post_write(record: Record, context: HookContext) -> None
def on_error(gap: Gap, context: HookContext) -> None
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from importlib.metadata import entry_points

from copima.exceptions import UsageError
from copima.records import Gap, Record
from copima.user_code import import_user_module

__all__ = ["DROP", "Drop", "Gap", "HookContext", "Record"]
ENTRY_POINTS = "copima.hooks"


class Drop(Enum):
    DROP = "drop"


# Returning None keeps the record, so a missing `return` loses no data.
DROP = Drop.DROP


@dataclass(frozen=True)
class HookContext:
    host: str
    # The username of the token's owner, or None without a token.
    account: str | None
    # The full path and global id of the group or project. Both are "" for users and the flat lists.
    area: str
    area_id: str
    resource: str


@dataclass
class Hooks:
    pre_write: list[Callable[[Record, HookContext], Record | Drop | None]] = field(default_factory=list)
    post_write: list[Callable[[Record, HookContext], object]] = field(default_factory=list)
    on_error: list[Callable[[Gap, HookContext], object]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


def load_hooks(names: Iterable[str]) -> Hooks:
    """Load the hooks of installed packages' entry points, and then those of the modules and files in `names`."""
    hooks = Hooks()
    for name in dict.fromkeys([*(entry.module for entry in entry_points(group=ENTRY_POINTS)), *names]):
        module = import_user_module(name, "hook module")
        found = {kind: getattr(module, kind) for kind in vars(hooks) if hasattr(module, kind)}
        if not found:
            raise UsageError(f"The hooks {name} define none of {', '.join(vars(hooks))}. Check the functions' names.")
        for kind, function in found.items():
            try:
                inspect.signature(function).bind(None, None)
            except TypeError:
                raise UsageError(f"{kind} in {name} must be a function of two arguments.") from None
            if inspect.iscoroutinefunction(function):
                raise UsageError(f"{kind} in {name} is async. Make it a plain function.")
            getattr(hooks, kind).append(function)
    return hooks
