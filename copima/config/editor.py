"""Sets and removes options in a configuration file, and preserves its comments, BOM, line endings and permissions."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import yaml
from filelock import FileLock
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from copima.config import trust
from copima.config.catalog import Option, format_value, normalize_name
from copima.config.entry import Entry, attribute_errors_to
from copima.config.files import FORMAT_VERSION, ConfigFile, parse_config_file, read_config_file
from copima.config.interpolation import escape_references, has_reference
from copima.config.round_trip import edit_yaml
from copima.config.secrets import read_secret
from copima.exceptions import UsageError
from copima.utils.filesystem import replace_file
from copima.utils.paths import path_exists

RawValue = str | list[str]
NEW_FILE_CONTENT = f"# Options for copima. `copima config show` lists them all.\nversion: {FORMAT_VERSION}\n".encode()
BOM = "\ufeff"
LINE_ENDING = re.compile(r"\r\n?|\n")
YAML_NULLS = ("null", "Null", "NULL", "~")


@dataclass(frozen=True)
class EditResult:
    is_modified: bool
    trust_warning: str | None = None  # why the file will be rejected when it is discovered as ./copima.yaml


def convert_arguments(option: Option, arguments: list[str], path: Path) -> RawValue:
    """Validate the `arguments` of `option`, and return a value that has the same meaning in the file `path`."""
    if option.secret:
        remedy = f"Set the environment variable {option.primary_variable}"
        if option.name == "token":
            remedy += ", or set gitlab.tokenFile to a file that contains the token"
        raise UsageError(f"{option.yaml_key} is a secret, so it is not written to a file. {remedy}.")
    raw_value = arguments if option.is_list or len(arguments) > 1 else arguments[0]
    if any(has_reference(argument, option) for argument in arguments):
        Entry(option, raw_value, "", option.yaml_key, path).parse_value()
        return raw_value
    value = Entry(option, raw_value, "", option.yaml_key).parse_value()
    if option.name == "token_file":  # a token passed by mistake is not a readable path, so it is never written
        with attribute_errors_to(option.yaml_key):
            read_secret(value)
    if isinstance(value, Path):
        return _format_path(value, path)
    if isinstance(value, tuple):
        return [_format_path(Path(v), path) if option.name == "hooks" and v.endswith(".py") else v for v in value]
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, datetime) else format_value(value)


def _format_path(target: Path, config_path: Path) -> str:
    """Make `target` absolute, unless `config_path` is in the working directory, where it resolves identically."""
    is_relative = not target.is_absolute() and config_path.absolute().parent == Path.cwd()
    return escape_references(str(target if is_relative else target.absolute()))


def read_or_create_file(path: Path) -> ConfigFile:
    """Parse the file `path`, or return an empty configuration if it does not exist. A dangling symlink is an error."""
    if not path_exists(path):
        return parse_config_file(NEW_FILE_CONTENT, path)
    return read_config_file(path)


def update_options(path: Path, changes: Mapping[Option, RawValue | None]) -> EditResult:
    """Set each option in `changes` in the file `path`, or remove it if its value is None."""
    with _lock_file(path):
        old_file = read_or_create_file(path)
        old_values = _get_raw_values(old_file)
        expected_values = {option: value for option, value in {**old_values, **changes}.items() if value is not None}
        if expected_values == old_values:
            return EditResult(False, trust.update_trust(old_file, old_file, changes) if path_exists(path) else None)
        try:
            new_file = parse_config_file(_edit_content(old_file, changes), path)
        except UnicodeError:
            raise UsageError(f"{path} is not UTF-8. Save it as UTF-8, or edit it manually.") from None
        except UsageError, YAMLError, yaml.YAMLError:
            new_file = old_file
        if _get_raw_values(new_file) != expected_values:
            raise UsageError(f"Cannot edit {path} safely. Remove its YAML aliases and directives, or edit it manually.")
        _write_file(path, new_file.content)
        return EditResult(True, trust.update_trust(old_file, new_file, changes))


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    """Serialize concurrent edits. The lock file is next to `path`, because the home directory can be read-only."""
    target = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise UsageError(f"Cannot edit {path}: {target.parent} is not writable. Pass another file to --config.")
    lock_path = target.with_name(f".{target.name}.lock")
    with FileLock(lock_path):
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


def _get_raw_values(config_file: ConfigFile) -> dict[Option, RawValue]:
    return {entry.option: entry.raw_value for entry in config_file.entries}


def _edit_content(config_file: ConfigFile, changes: Mapping[Option, RawValue | None]) -> bytes:
    def apply_changes(document: CommentedMap) -> None:
        for option, raw_value in changes.items():
            _set_value(document, option, raw_value)

    text = config_file.content.decode()
    bom, newline = BOM * text.startswith(BOM), (LINE_ENDING.findall(text) or ["\n"])[0]
    text = LINE_ENDING.sub("\n", text.removeprefix(bom)).removesuffix("\n") + "\n"
    return (bom + edit_yaml(text, apply_changes).replace("\n", newline)).encode()


def _set_value(document: CommentedMap, option: Option, raw_value: RawValue | None) -> None:
    section_name, key_name = option.yaml_key.split(".")
    section_key = _find_key(document, section_name) or section_name
    if dotted_key := _find_key(document, option.yaml_key):
        mapping, key = document, dotted_key
    else:
        mapping = document[section_key] if isinstance(document.get(section_key), CommentedMap) else CommentedMap()
        key = _find_key(mapping, key_name) or key_name
    if raw_value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = _create_node(raw_value)
    if mapping is not document and (mapping or section_key in document):
        document[section_key] = mapping or None


def _find_key(mapping: CommentedMap, name: str) -> str | None:
    return next((key for key in mapping if normalize_name(str(key)) == normalize_name(name)), None)


def _create_node(raw_value: RawValue) -> CommentedSeq | str:
    if isinstance(raw_value, str):
        return DoubleQuotedScalarString(raw_value) if raw_value in YAML_NULLS or "?" in raw_value else raw_value
    sequence = CommentedSeq(map(_create_node, raw_value))
    sequence.fa.set_flow_style()
    return sequence


def _write_file(path: Path, content: bytes) -> None:
    if not path_exists(path):
        replace_file(path, content)
        return
    if not os.access(path, os.W_OK):
        raise UsageError(f"{path} is read-only. Change its permissions, or pass another file to --config.")
    status = path.stat()
    replace_file(path, content, stat.S_IMODE(status.st_mode))
    if hasattr(os, "chown"):
        with suppress(PermissionError):  # root in a container must not change the owner of a mounted file
            os.chown(path, status.st_uid, status.st_gid)
