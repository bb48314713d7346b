"""The user's own code, such as a pipeline, a middleware or a hook: importing it, and attributing exceptions to it."""

import logging
import sys
from collections import Counter
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from sysconfig import get_path
from traceback import walk_tb
from typing import Any

from copima.exceptions import CopimaError, UsageError

logger = logging.getLogger(__name__)
PACKAGE_DIRECTORY = f"{Path(__file__).parent}/"
LIBRARY_DIRECTORIES = (get_path("stdlib"), get_path("purelib"))
MAX_MESSAGE_LENGTH = 300
# Prevents the module of a .py file from replacing an installed module with the same name.
FILE_MODULE_PREFIX = "copima_user_"


class ComponentError(CopimaError):
    """A user's component has failed."""


def get_object_name(value: Any) -> str:
    """Return the import path of a class or a function, or of the class of any other value."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}".removeprefix(FILE_MODULE_PREFIX)


def import_user_module(name: str, kind: str) -> Any:
    """Import a module by its name, or by the path of its .py file. `kind` describes it in the error message."""
    try:
        if not name.endswith(".py"):
            return import_module(name)
        spec = spec_from_file_location(FILE_MODULE_PREFIX + Path(name).stem, name)
        assert spec and spec.loader
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(
            f"The {kind} {name} cannot be loaded ({type(error).__name__}: {error}). "
            "Name an importable module, or the path of a .py file, and check that it runs."
        ) from None
    return module


def describe_exception(error: BaseException) -> str:
    """Return the exception with the line that raised it, or else with the user's line that called a library."""
    frames = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if not frame[0].startswith(PACKAGE_DIRECTORY)]
    user_frames = [frame for frame in frames if not frame[0].startswith(LIBRARY_DIRECTORIES)]
    location = "".join(f" (at {path}:{line})" for path, line in (user_frames or frames)[-1:])
    return f"{type(error).__name__}: {str(error)[:MAX_MESSAGE_LENGTH]}".removesuffix(": ") + location


def list_classes_in_traceback(error: BaseException) -> list[type]:
    """Return the classes whose methods the exception has passed through, innermost first."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    owners = (frame.f_locals.get("self", frame.f_locals.get("cls")) for frame in reversed(frames))
    return [owner if isinstance(owner, type) else type(owner) for owner in owners if owner is not None]


def create_component_error(description: str, error: BaseException) -> ComponentError:
    logger.debug("The traceback of %s:", description, exc_info=error)
    return ComponentError(
        f"The crawl stopped because {description} raised {describe_exception(error)}. "
        "Fix or disable it, and run the command again. No stored data is lost."
    )


class ComponentErrorLog:
    """Counts the exceptions after which the crawl continues, and logs the first of each type for each component."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._logged: set[tuple[str, type]] = set()

    def add_error(self, description: str, error: BaseException) -> None:
        self.counts[description] += 1
        if (description, type(error)) not in self._logged:
            self._logged.add((description, type(error)))
            logger.error(
                "Error in %s: %s. Further errors of this type are not logged", description, describe_exception(error)
            )
            logger.debug("The traceback of %s:", description, exc_info=error)
