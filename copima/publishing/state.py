"""Builds a data set's portable state, so that every read command opens it as a mirror.

Only times and filters are copied from the source's state. Its accounts, scope and gap texts can contain private data.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from copima import __version__
from copima.gitlab.resources import RESOURCES
from copima.planning.access import AccessContext, FetchOptions
from copima.planning.saved import SavedScope
from copima.publishing.selection import SelectedStream
from copima.publishing.visibility import OmissionReason
from copima.publishing.writer import METADATA_FILES
from copima.records import ANONYMOUS, GapReason
from copima.storage.coverage import get_coverage
from copima.storage.manifest import Manifest
from copima.storage.paths import get_area_directory
from copima.storage.reader import MirrorReader
from copima.storage.state import AreaState, Checkpoint, MirrorState, StateHeader, StoredGap, StreamView
from copima.streams import StreamKey

RESERVED_DIRECTORIES = {name.lower() for name in METADATA_FILES}


def create_state(
    source: MirrorReader, paths: Mapping[str, str], streams: Mapping[StreamKey, SelectedStream], fingerprint: str | None
) -> MirrorState:
    """Return a state without an id or files. `paths` has the published path of each public area by id."""
    # `sync` refuses a mirror with an unknown scope.
    header = StateHeader(id="", host=source.manifest.host, pseudonym_fingerprint=fingerprint, needs_log_baseline=True)
    header.scope = SavedScope(is_unknown=True)
    areas = [
        AreaState(area_id, path, _get_directory(path), source.state.areas[area_id].created_at)
        for area_id, path in sorted(paths.items(), key=lambda pair: pair[1])
    ]
    state, checkpoint_ids = MirrorState(header, areas), {Checkpoint(): 0}
    resources = {key.resource for key, each in streams.items() if not each.reason and key.area_id in state.areas}
    for area in state.areas.values():
        for resource, source_stream in sorted(source.state.areas[area.id].streams.items()):
            selected = streams.get(StreamKey(area.id, resource))
            if not selected or (RESOURCES[resource].is_optional and resource not in resources):
                continue
            if not area.id and selected.reason:  # a gap of the instance would apply to every area
                continue
            stream, views = state.get_stream(area.id, resource), list[StreamView]()
            for view in source_stream.views:
                checkpoint = _copy_checkpoint(source.state.get_checkpoint(view), resources)
                context = AccessContext(ANONYMOUS, commits_depth=source.state.get_context(view).commits_depth)
                checkpoint_id = checkpoint_ids.setdefault(checkpoint, len(checkpoint_ids))
                views.append(StreamView(state.get_context_id(context), checkpoint_id, bit=1 << len(views)))
            stream.views = tuple(views)
            stream.set_gaps(filter(None, [_create_gap(source, StreamKey(area.id, resource), selected)]))
    header.checkpoints = {number: checkpoint for checkpoint, number in checkpoint_ids.items()}
    return state


def _get_directory(path: str) -> str:
    namespace, separator, rest = get_area_directory(path).partition("/")
    return namespace + "~" * (namespace.lower() in RESERVED_DIRECTORIES) + separator + rest


def _copy_checkpoint(checkpoint: Checkpoint, resources: set[str]) -> Checkpoint:
    """Copy `checkpoint`, with its globs replaced by "*", because a glob can contain a private directory name."""
    old = checkpoint.options
    globs = ("*",) if old.files_include or old.files_exclude else ()
    options = FetchOptions(tuple(name for name in old.children if name in resources), old.since, globs)
    return Checkpoint(checkpoint.attempted_at, checkpoint.refreshed_at, options=options)


def _create_gap(source: MirrorReader, stream: StreamKey, selected: SelectedStream) -> StoredGap | None:
    """Return the gap of `stream`, if any. It is never `failed`, which `verify` would report to the recipient."""
    coverage = get_coverage(source.state, *stream)
    reason: GapReason
    if coverage.status == "unsupported" and not coverage.is_partial:
        reason, detail = "unsupported", "this version or edition of GitLab lacks it"
    elif selected.reason == OmissionReason.FEATURE or (coverage.status == "disabled" and not coverage.is_partial):
        reason, detail = "disabled", OmissionReason.FEATURE.value
    elif selected.reason:
        reason, detail = "denied", f"omitted because {selected.reason}"
    elif selected.is_damaged or coverage.status in ("failed", "truncated"):
        reason, detail = "truncated", "the source mirror may lack some of its records"
    else:
        return None
    return StoredGap(reason, detail, coverage.last_attempt or "")


def create_manifest(source: MirrorReader, state: MirrorState) -> Manifest:
    """Return a manifest with all steps complete. Omissions are in the coverage, and real states in the provenance."""
    header, steps = state.header, source.manifest.steps
    return Manifest(
        format=header.format,
        id=header.id,
        host=header.host,
        pseudonyms=header.pseudonym_fingerprint,
        copima=__version__,
        gitlab_version=source.manifest.gitlab_version,
        account=ANONYMOUS,
        accounts=[ANONYMOUS],
        last_full_refresh=source.manifest.last_full_refresh,
        steps={name: replace(step, state="complete", crawl_number=None) for name, step in steps.items()},
    )
