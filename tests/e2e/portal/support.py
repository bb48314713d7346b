from functools import partial
from importlib import import_module

METADATA_KEY = "_InnerSourceMetadata"


def _set_constant(name, value):
    module_name, _, constant_name = f"copima.{name}".rpartition(".")
    module = import_module(module_name)
    assert hasattr(module, constant_name)
    setattr(module, constant_name, value)


def override_constant(name, value):
    """Return a `prepare` function that sets a constant, such as a delay, in the command's process."""
    return partial(_set_constant, name, value)
