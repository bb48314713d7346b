"""The result of a migration, and the options that an older manifest implies."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from copima.config.catalog import OPTIONS
from copima.config.options import Options
from copima.planning.saved import (
    FILTER_OPTIONS,
    RESOURCE_OPTIONS,
    SavedPlan,
    decode_options,
)
from copima.planning.selection import StreamSelection, select_resources, select_streams
from copima.storage.evidence import StreamEvidence
from copima.storage.manifest import Manifest
from copima.storage.state import Checkpoint, MirrorState, StreamState, StreamView
from copima.streams import StreamKey

WITH_KEY = OPTIONS["with_"].yaml_key
# What `--with all` meant in format 1.
FORMAT_1_OPTIONAL_RESOURCES = (
    "files file_sizes commit_diffs commit_comments detached_commits merge_request_commits merge_request_files "
    "label_events state_events milestone_events issue_links timelogs iterations wikis personal_snippets "
    "snippet_files snippet_notes attachments job_logs artifacts environments deployments packages ci_variables "
    "project_audit_events instance_audit_events events protected_branches vulnerabilities "
)
# The saved options select these now, but no crawl of format 1 has fetched them.
DEFAULT_RESOURCES_AFTER_FORMAT_1 = ("shares",)


@dataclass
class Migration:
    state: MirrorState
    evidence: dict[StreamKey, StreamEvidence] = field(default_factory=dict)
    checkpoints: list[tuple[StreamState, StreamView, Checkpoint]] = field(default_factory=list)


def _decode_resource_options(saved_options: dict[str, Any]) -> Options:
    return replace(Options(), **decode_options(SavedPlan(saved_options), RESOURCE_OPTIONS + FILTER_OPTIONS))


def expand_options(manifest: Manifest) -> dict[str, Any]:
    """Return the saved options with `--with all` of format 1 expanded, so that it includes no later resource."""
    saved_options = manifest.options or {}
    options = _decode_resource_options(saved_options)
    if manifest.format != 1 or "all" not in map(str.lower, options.with_):
        return saved_options
    selected = select_resources(options)
    return saved_options | {WITH_KEY: [name for name in FORMAT_1_OPTIONAL_RESOURCES.split() if name in selected]}


def select_saved_streams(manifest: Manifest) -> dict[str, StreamSelection]:
    options = _decode_resource_options(expand_options(manifest))
    later_resources = DEFAULT_RESOURCES_AFTER_FORMAT_1 if manifest.format == 1 else ()
    return select_streams(options, select_resources(options).difference(later_resources))


def parse_time(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None
