"""Decides whether a discovered ./copima.yaml may be used.

The file can come from another person, in a cloned repository or an archive. Until the user has trusted its content, it
may set only options that cannot direct a secret, run code, or choose a path to read or write.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from copima.config.catalog import OPTIONS, Option
from copima.config.directories import LOCAL_CONFIG_NAMES
from copima.config.entry import Entry
from copima.config.files import ConfigFile, read_templates
from copima.config.interpolation import has_reference
from copima.config.trust_store import Digests, compute_digest, read_trusted_digests, save_trusted_digests
from copima.config.values import MODULE_OPTIONS
from copima.exceptions import UsageError
from copima.utils.paths import is_regular_file

ABSENT_DIGEST = ""


class UntrustedFileError(UsageError):
    """The current content of a discovered file requires the user's trust, and is not trusted."""


def read_local_files(config_file: ConfigFile, overridden_options: Collection[Option]) -> list[ConfigFile]:
    """Return the files of the ./copima.yaml level, or raise UntrustedFileError.

    An untrusted file is accepted, without its restricted entries, if those are all in `overridden_options`.
    """
    try:
        return _read_trusted_files(config_file)
    except UntrustedFileError:
        if get_trust_reason(config_file, overridden_options):
            raise
        return [replace(config_file, entries=[entry for entry in config_file.entries if not _is_restricted(entry)])]


def _read_trusted_files(config_file: ConfigFile) -> list[ConfigFile]:
    """Return the templates of the discovered `config_file`, and then the file. Raise UntrustedFileError if needed."""
    if not (reason := get_trust_reason(config_file)):
        return [config_file]
    path = config_file.path
    trusted_digests = read_trusted_digests(path)

    def verify_digest(file_path: Path, digest: str) -> None:
        if trusted_digests.get(_get_key(file_path), ABSENT_DIGEST) != digest:
            state = f"{file_path} has changed since you trusted it" if trusted_digests else "it is not trusted"
            remedy = f"Review it and run `copima config trust` in {path.parent}, or pass it to --config"
            raise UntrustedFileError(f"{path} {reason}, and {state}. {remedy}.")

    # Each file is verified before its `extends` is followed, so an untrusted file causes no other file to be read.
    files = read_templates(config_file, lambda file: verify_digest(file.path, compute_digest(file.content)))
    for dependency in _find_dependencies(files, path.parent):
        verify_digest(dependency, _compute_file_digest(dependency))
    return files


def trust_file(config_file: ConfigFile) -> Digests:
    """Trust the current content of `config_file`, its templates and its dependencies, and return their digests."""
    files = read_templates(config_file)
    digests = {_get_key(file.path): compute_digest(file.content) for file in reversed(files)}
    for dependency in _find_dependencies(files, config_file.path.parent):
        if digest := _compute_file_digest(dependency):
            digests[_get_key(dependency)] = digest
    save_trusted_digests(config_file.path, digests)
    return digests


def update_trust(old_file: ConfigFile, new_file: ConfigFile, edited_options: Collection[Option]) -> str | None:
    """Trust `new_file` after the user has set `edited_options`, unless it has untrusted restricted content.

    Return a warning if the file remains untrusted.
    """
    path = new_file.path
    if path.name not in LOCAL_CONFIG_NAMES or not get_trust_reason(new_file):
        return None
    try:
        if reason := get_trust_reason(new_file, edited_options):
            _read_trusted_files(old_file)
        trust_file(new_file)
    except UntrustedFileError:
        return f"{path} {reason}, and is not trusted. Review it and run `copima config trust` in {path.parent}."
    except UsageError as error:
        return f"{path} is not trusted: {error}"
    except OSError as error:
        remedy = "Pass it to --config, or set XDG_DATA_HOME to a writable directory and run `copima config trust`"
        return f"{path} is not trusted, because the trust record cannot be saved ({error.strerror}). {remedy}."
    return None


def get_trust_reason(config_file: ConfigFile, ignored_options: Collection[Option] = ()) -> str | None:
    """Return why `config_file` needs trust, as the predicate of a sentence, or None if it needs none."""
    keys = ["extends"] if config_file.templates else []
    keys += [e.option.yaml_key for e in config_file.entries if _is_restricted(e) and e.option not in ignored_options]
    if keys:
        return f"sets {', '.join(keys)}"
    return "belongs to another user" if _belongs_to_other_user(config_file.path) else None


def _is_restricted(entry: Entry) -> bool:
    raw_values = entry.raw_value if isinstance(entry.raw_value, list) else [entry.raw_value]
    return entry.option.needs_trust or any(has_reference(text, entry.option) for text in raw_values)


def _belongs_to_other_user(path: Path) -> bool:
    """Return True if another user owns `path`. In a shared directory, such a file must not even change the scope."""
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    return user_id != 0 and path.lstat().st_uid not in (user_id, 0)  # root in a container owns no mounted file


def _find_dependencies(files: list[ConfigFile], directory: Path) -> Iterator[Path]:
    """Yield the Python files that `files` name, and a CA file inside `directory`, which can change with them."""
    for entry in (entry for file in files for entry in file.entries):
        with suppress(UsageError):  # an invalid value is reported when it is used
            if entry.option.name in MODULE_OPTIONS:
                for name in entry.parse_value():
                    yield from [Path(name)] if name.endswith(".py") else _list_module_files(name, directory)
            elif entry.option is OPTIONS["ca_file"] and entry.parse_value().is_relative_to(directory):
                yield entry.parse_value()


def _list_module_files(module_name: str, directory: Path) -> Iterator[Path]:
    """Yield the files that importing `module_name` can execute if `directory` is on sys.path."""
    for relative_path in accumulate(module_name.split("."), "{}/{}".format):
        yield from (directory / f"{relative_path}.py", directory / relative_path / "__init__.py")


def _compute_file_digest(path: Path) -> str:
    return compute_digest(path.read_bytes()) if is_regular_file(path) else ABSENT_DIGEST


def _get_key(path: Path) -> str:
    return str(path.parent.resolve() / path.name)
