"""Evidence files: the parts of a stream's index rows that cannot be derived from its records.

A stream that one account has fetched needs none, unless it comes from a per-parent endpoint.
"""

from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from copima.storage.index import RecordIndex
from copima.storage.paths import EVIDENCE_DIRECTORY, get_area_slug
from copima.storage.state import StreamState
from copima.streams import StreamKey
from copima.utils import filesystem


class ViewEvidence(Struct, omit_defaults=True):
    # The stored keys that the view has never returned, and those that it returned in another version.
    never_returned: list[str] = field(default_factory=list)
    not_owned: list[str] = field(default_factory=list)


class StreamEvidence(Struct, omit_defaults=True):
    # By the view's bit.
    views: dict[int, ViewEvidence] = field(default_factory=dict)
    fetched_parents: dict[str, int] = field(default_factory=dict)


def _get_evidence_path(root: Path, stream: StreamKey) -> Path:
    return root / EVIDENCE_DIRECTORY / f"{get_area_slug(stream.area_id)}.{stream.resource}.json"


def read_evidence(root: Path, stream: StreamKey) -> StreamEvidence:
    try:
        return msgspec.json.decode(_get_evidence_path(root, stream).read_bytes(), type=StreamEvidence)
    except FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError:
        return StreamEvidence()


def write_evidence(root: Path, stream: StreamKey, evidence: StreamEvidence) -> None:
    if evidence.views or evidence.fetched_parents:
        filesystem.replace_if_changed(_get_evidence_path(root, stream), msgspec.json.encode(evidence))
    else:
        _get_evidence_path(root, stream).unlink(missing_ok=True)


def save_evidence(root: Path, index: RecordIndex, key: StreamKey, stream: StreamState) -> StreamEvidence:
    """Copy the stream's masks and fetched parents from the index into the portable state."""
    evidence = StreamEvidence(fetched_parents=index.get_fetched_parents(key))
    uncertain_bits = [view.bit for view in stream.views if view.evidence != "all"]
    for row in index.iterate_rows(key) if uncertain_bits else ():
        for bit in uncertain_bits:
            if row.hash is not None and not row.owned_by & bit:
                keys = evidence.views.setdefault(bit, ViewEvidence())
                (keys.not_owned if row.returned_by & bit else keys.never_returned).append(row.key)
    write_evidence(root, key, evidence)
    stream.views = tuple(replace(v, evidence="file" if v.bit in evidence.views else "all") for v in stream.views)
    return evidence


def compute_masks(stream: StreamState, evidence: StreamEvidence) -> tuple[int, dict[str, tuple[int, int]]]:
    """Return the mask of most records, and `returned_by` and `owned_by` for each key that differs from it."""
    saved = {v.bit: evidence.views[v.bit] for v in stream.views if v.evidence == "file" and v.bit in evidence.views}
    mask = sum(view.bit for view in stream.views if view.evidence == "all" or view.bit in saved)
    exceptions: dict[str, tuple[int, int]] = {}
    for bit, keys in saved.items():
        for missing_bit, key in (*((bit, key) for key in keys.never_returned), *((0, key) for key in keys.not_owned)):
            returned_by, owned_by = exceptions.get(key, (mask, mask))
            exceptions[key] = returned_by & ~missing_bit, owned_by & ~bit
    return mask, exceptions
