"""Parses a YAML configuration file, and the templates that it extends, into entries.

Scalars are read as strings, and each option parses its own. A group named `no` or `007` therefore stays a string, no
tag constructs an object, and aliases are expanded only to the depth of section, key and list.
"""

import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from copima.config import values
from copima.config.catalog import SECTIONS, get_option_by_key, normalize_name
from copima.config.entry import Entry, attribute_errors_to
from copima.config.interpolation import expand_variables
from copima.config.secrets import redact_text
from copima.exceptions import UsageError

MAX_FILE_BYTES = 1024 * 1024
MAX_EXTENDS_DEPTH = 10
MAX_FILE_COUNT = 50
MAX_HEADER_COUNT = 100
FORMAT_VERSION = "1"
NO_BREAK_SPACE = re.compile(rb"^ *(?:[\w.-]+:|-)?\xc2\xa0", re.MULTILINE)  # U+00A0 where YAML requires U+0020


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    content: bytes = field(repr=False)
    entries: list[Entry]
    templates: list[tuple[str, str]]  # the location and the unexpanded path of each item of `extends`


def read_templates(
    root_file: ConfigFile, verify_file: Callable[[ConfigFile], None] = lambda _: None
) -> list[ConfigFile]:
    """Return the files that `root_file` extends, recursively, and then `root_file`: in ascending order of precedence.

    `verify_file` is called for each file before its templates are read.
    """
    files: list[ConfigFile] = []

    def add_file(config_file: ConfigFile, including_paths: tuple[Path, ...]) -> None:
        verify_file(config_file)
        including_paths += (config_file.path,)
        for location, raw_path in config_file.templates:
            with attribute_errors_to(f"{location}extends"):
                template = read_config_file(
                    values.parse_path(expand_variables(raw_path), config_file.path.parent), location
                )
            if any(template.path.samefile(path) for path in including_paths):
                cycle = " -> ".join(map(str, (*including_paths, template.path)))
                raise UsageError(f"{location}extends has a cycle ({cycle}). Remove one of these references.")
            if len(including_paths) > MAX_EXTENDS_DEPTH or len(files) >= MAX_FILE_COUNT:
                limits = f"{MAX_EXTENDS_DEPTH} levels or {MAX_FILE_COUNT} files"
                raise UsageError(f"{location}extends exceeds the limit of {limits}. Merge some templates.")
            add_file(template, including_paths)
        files.append(config_file)

    add_file(root_file, ())
    return files


def read_config_file(path: Path, location: str = "", *, allow_pipe: bool = False) -> ConfigFile:
    """Read and parse the file `path`. `location` is the prefix of error messages about a template."""
    try:
        if not allow_pipe and not stat.S_ISREG(path.stat().st_mode):  # reading a FIFO or a TTY can block indefinitely
            raise UsageError(f"{location}{path} is not a regular file. Specify a YAML file.")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        remedy = "Check the path and its permissions"
        raise UsageError(redact_text(f"{location}{path} cannot be read ({reason}). {remedy}.")) from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB. Put long lists of projects in a file for --projects-from.")
    return parse_config_file(content, path)


def parse_config_file(content: bytes, path: Path) -> ConfigFile:
    entries: list[Entry] = []
    templates: list[tuple[str, str]] = []
    for location, key, node in _iterate_options(_compose_document(content, path), path):
        if normalize_name(key) == "extends":
            names = _get_raw_value(node, location + key) or []
            templates = [(location, name) for name in (names if isinstance(names, list) else [names])]
        elif normalize_name(key) == "version":
            if _get_raw_value(node, location + key) != FORMAT_VERSION:
                raise UsageError(
                    f"{location}this release supports only format version {FORMAT_VERSION}. Upgrade copima."
                )
        else:
            try:
                option = get_option_by_key(key, location)
            except UsageError as error:
                raise UsageError(redact_text(str(error))) from None
            subject = location + option.yaml_key
            raw_value = _get_header_lines(node, subject) if option.name == "headers" else _get_raw_value(node, subject)
            if raw_value is not None:
                entries.append(Entry(option, raw_value, str(path), subject, path))
    return ConfigFile(path, content, entries, templates)


def _compose_document(content: bytes, path: Path) -> Node | None:
    if match := NO_BREAK_SPACE.search(content):
        line = content.count(b"\n", 0, match.end()) + 1
        raise UsageError(f"{path}, line {line}: contains a no-break space (U+00A0). Replace it with a space.")
    try:
        documents = [node for node in yaml.compose_all(content, yaml.SafeLoader) if not _is_blank(node)]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"{path}, line {mark.line + 1}, column {mark.column + 1}" if mark else path
        # The parser's message quotes the file, which can contain a token.
        problem = re.sub(r" '[^']{4,}'", "", error.problem or "")
        remedy = "Indent with spaces, put a space after each colon, and quote values that start with * or contain {"
        raise UsageError(f"{location}: not valid YAML ({problem}). {remedy}.") from None
    except yaml.YAMLError, ValueError, OverflowError:
        raise UsageError(f"{path} is not UTF-8 text, or contains a control character. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply. Use only sections, their keys, and lists of scalars.") from None
    if len(documents) > 1:
        raise UsageError(f"{path} contains several YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def _iterate_options(root: Node | None, path: Path) -> Iterator[tuple[str, str, Node]]:
    """Yield the location, the dotted key and the value node of each option under `root`."""
    seen_keys = set()
    for location, name, node in _iterate_mapping(root, path, "the file", "gitlab:"):
        if normalize_name(name) in SECTIONS:
            example = "directory: mirror" if normalize_name(name) == "output" else "key: value"
            keys = [
                (key_location, f"{name}.{key}", value)
                for key_location, key, value in _iterate_mapping(node, path, name, example)
            ]
        else:
            keys = [(location, name, node)]
        for key_location, key, value in keys:
            if normalize_name(key) in seen_keys:
                raise UsageError(f"{key_location}{key} is set twice. Remove one of the two keys.")
            seen_keys.add(normalize_name(key))
            yield key_location, key, value


def _iterate_mapping(node: Node | None, path: Path, mapping_name: str, example: str) -> Iterator[tuple[str, str, Node]]:
    if node is None or _is_blank(node):
        return
    if not isinstance(node, MappingNode):
        remedy = f"Write lines such as `{example}`, with a space between a colon and its value"
        raise UsageError(f"{_format_location(node, path)}{mapping_name} must be a mapping. {remedy}.")
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise UsageError(f"{_format_location(key, path)}a mapping key must be a scalar, not a {key.id}.")
        yield _format_location(key, path), key.value, value


def _get_raw_value(node: Node, subject: str) -> str | list[str] | None:
    items = node.value if isinstance(node, SequenceNode) else [node]
    if not all(isinstance(item, ScalarNode) for item in items):
        raise UsageError(f"{subject} must be a scalar or a list of scalars. Quote a value that has a colon or a brace.")
    if not all(item.tag.startswith("tag:yaml.org,2002:") for item in items):
        raise UsageError(f"{subject} has a YAML tag. Quote a value that starts with !, and use ${{env.NAME}}.")
    if sum(len(item.value) for item in items) > MAX_FILE_BYTES:
        raise UsageError(f"{subject} is larger than 1 MiB once its aliases are expanded. Remove the duplicates.")
    if isinstance(node, SequenceNode):
        # A list of only null items is rejected as empty. Ignoring it would widen the scope to the whole instance.
        return ["" if _is_blank(item) else item.value for item in items]
    return None if _is_blank(node) else str(node.value)


def _get_header_lines(node: Node, subject: str) -> str | None:
    """Return one `Name: value` per line, from a string, a mapping, or a list of either."""
    lines: list[str] = []
    for item in node.value if isinstance(node, SequenceNode) else [node]:
        for parts in item.value if isinstance(item, MappingNode) else [(item,)]:
            texts = [_get_raw_value(part, subject) or "" for part in parts]
            if any(isinstance(text, list) for text in texts):
                raise UsageError(f"{subject} has a nested list. Write one `Name: value` per line.")
            lines.append(": ".join(map(str, texts)))
            if len(lines) > MAX_HEADER_COUNT:
                raise UsageError(f"{subject} has more than {MAX_HEADER_COUNT} headers. Remove some.")
    return "\n".join(lines).strip() or None


def _is_blank(node: Node) -> bool:
    return isinstance(node, ScalarNode) and (node.tag.endswith(":null") or not node.value.strip())


def _format_location(node: Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}: "
