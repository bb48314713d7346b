"""The public interface of plugins. A plugin is a module with a list of declarations:

RESOURCES = [GraphQLResource(name="terraform_states", connection="terraformStates", node_type=…, fields=…)]
"""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import entry_points

from copima.exceptions import UsageError
from copima.gitlab.resources.plugin_types import GraphQLResource, PluginResource, RestResource
from copima.gitlab.resources.registry import register_installed_resources, validate_declaration
from copima.gitlab.resources.types import PersonalKind
from copima.user_code import import_user_module

__all__ = ["GraphQLResource", "PersonalKind", "RestResource"]
ENTRY_POINT_GROUP = "copima.plugins"


@cache
def load_plugins(names: tuple[str, ...]) -> None:
    """Register the resources of the installed packages' entry points, and of the modules and files in `names`."""
    declarations: dict[str, PluginResource] = {}
    modules = dict.fromkeys([*(entry.module for entry in entry_points(group=ENTRY_POINT_GROUP)), *names])
    for module_name, declaration in _iterate_declarations(modules):
        try:
            validate_declaration(declaration)
            if declarations.setdefault(declaration.name, declaration) != declaration:
                raise ValueError("another plugin's resource has this name")
        except ValueError as error:
            raise UsageError(f"The plugin {module_name} cannot declare {declaration.name}: {error}.") from None
    register_installed_resources(declarations)


def _iterate_declarations(module_names: Iterable[str]) -> Iterator[tuple[str, PluginResource]]:
    for name in module_names:
        declarations = getattr(import_user_module(name, "plugin"), "RESOURCES", None)
        if not isinstance(declarations, list | tuple) or not all(
            isinstance(declaration, GraphQLResource | RestResource) for declaration in declarations
        ):
            raise UsageError(f"The plugin {name} must define RESOURCES, a list of GraphQLResource and RestResource.")
        yield from ((name, declaration) for declaration in declarations)
