"""manifest.yaml: a description of the mirror for users and scripts. The portable state is authoritative."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml
from msgspec import Struct, field

from copima.storage.paths import MANIFEST_FILE
from copima.storage.state import require_known_format
from copima.utils.filesystem import replace_if_changed

# `partial` means that nothing failed, but some areas in the mirror never had the step.
type StepState = Literal["running", "interrupted", "incomplete", "partial", "complete"]


class StepStatus(Struct, rename="camel", omit_defaults=True):
    state: StepState
    crawl_number: int | None = field(default=None, name="pass")
    started_at: str | None = None
    finished_at: str | None = None


class Manifest(Struct, rename="camel", omit_defaults=True, kw_only=True):
    format: int
    id: str
    host: str
    # The fingerprint of the pseudonym key.
    pseudonyms: str | None = None
    # `copima demo` created the mirror, so the demo may change its host.
    demo: bool = False
    copima: str | None = None
    gitlab_version: str | None = None
    account: str | None = None
    accounts: list[str] = field(default_factory=list)
    # The options of the latest saved plan, and whether there are other plans.
    options: dict[str, Any] | None = None
    options_varied: bool = False
    # One of the saved plans has no names and no exclusions.
    whole_instance: bool | None = None
    last_full_refresh: str | None = field(default=None, name="lastExactPass")
    merged_from: list[str] = field(default_factory=list)
    steps: dict[str, StepStatus] = field(default_factory=dict)


class _TextTimestampLoader(yaml.SafeLoader):
    """A YAML loader that keeps timestamps as strings, because an editor may remove their quotes."""


_TextTimestampLoader.add_constructor("tag:yaml.org,2002:timestamp", _TextTimestampLoader.construct_yaml_str)  # type: ignore[type-var]


def read_manifest(root: Path) -> Manifest | None:
    """Return None if the file is missing or is not a valid manifest."""
    try:
        content = yaml.load((root / MANIFEST_FILE).read_bytes(), _TextTimestampLoader)
        if isinstance(content, dict) and isinstance(content.get("format"), int):
            require_known_format(root, content["format"])
        return msgspec.convert(content, Manifest)
    except FileNotFoundError, NotADirectoryError, yaml.YAMLError, msgspec.ValidationError, RecursionError:
        return None


def write_manifest(root: Path, manifest: Manifest) -> None:
    text = yaml.safe_dump(msgspec.to_builtins(manifest), sort_keys=False, allow_unicode=True)
    replace_if_changed(root / MANIFEST_FILE, text.encode())
