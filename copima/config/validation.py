"""Finds every error in the configuration, including errors in values that a higher-precedence level overrides."""

import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from copima.config.catalog import OPTIONS
from copima.config.load import Config, load_config_levels, read_levels
from copima.exceptions import UsageError

INPUT_FILE_OPTIONS = ("ca_file", "client_cert", "client_key", "projects_from", "hooks")


def validate_config(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[Config | None, list[str]]:
    """Return the configuration, or None if it cannot be loaded, and the error messages."""
    errors = []
    config = None
    try:
        for level in read_levels(flags, defaults):
            for entry in level.entries:
                try:
                    entry.parse_value()
                except UsageError as error:
                    errors.append(str(error))
        config = load_config_levels(flags, defaults)
        errors += _find_unreadable_files(config)
    except UsageError as error:
        errors.append(str(error))
    return config, list(dict.fromkeys(errors))


def _find_unreadable_files(config: Config) -> Iterator[str]:
    for name in INPUT_FILE_OPTIONS:
        value = getattr(config.options, name)
        paths = [Path(hook) for hook in value if hook.endswith(".py")] if name == "hooks" else filter(None, [value])
        for path in paths:
            try:
                problem = "Is a directory" if stat.S_ISDIR(path.stat().st_mode) else None
                problem = problem if os.access(path, os.R_OK) else "Permission denied"
            except OSError as error:
                problem = error.strerror
            if problem:
                subject = f"{config.sources[name]}: {OPTIONS[name].yaml_key}"
                yield f"{subject}: cannot read {path} ({problem}). Check the path and its permissions."
