"""gaps.jsonl: the data currently missing from the mirror, with reasons. It is derived from the portable state."""

from collections import Counter
from pathlib import Path

import msgspec
from msgspec import Struct, field

from copima.gitlab.resources import AREA_RESOURCES
from copima.records import INSTANCE, GapCode, GapReason
from copima.storage.lines import encode_record, read_lines
from copima.storage.paths import GAPS_FILE
from copima.storage.state import MirrorState
from copima.utils import filesystem


class GapLine(Struct, rename="camel", kw_only=True):
    area_id: str | None = field(default=None, name="_area")
    full_path: str | None = None
    resource: str
    key: str | None = None
    reason: GapReason
    detail: str
    code: GapCode | None = None
    seen_at: str = ""


def list_gap_lines(state: MirrorState) -> list[GapLine]:
    """Return the lines of gaps.jsonl. A resource that the edition lacks has one line for all areas."""
    gaps = [
        (a, name, gap) for a, name, stream in state.iterate_streams() if stream.gaps for gap in stream.gaps.values()
    ]
    unsupported = [(area, name, gap) for area, name, gap in gaps if gap.reason == "unsupported" and not gap.key]
    area_counts = Counter((name, gap.detail) for _, name, gap in unsupported)
    stream_counts = Counter(name for _, name, stream in state.iterate_streams() if stream.views) if unsupported else {}
    universal = {pair for pair, area_count in area_counts.items() if area_count >= stream_counts.get(pair[0], 0)}
    universal |= {(name, gap.detail) for area, name, gap in unsupported if area.id == INSTANCE}
    lines: dict[tuple[str, ...], GapLine] = {}
    for area, resource, gap in gaps:
        is_universal = (resource, gap.detail) in universal
        area_id, key = (INSTANCE, None) if is_universal else (area.id, gap.key)
        subject = state.areas.get(key or "" if area_id == INSTANCE and resource in AREA_RESOURCES else area_id)
        path = subject.path if subject else ""
        lines[path, resource, key or "", gap.detail, area_id] = GapLine(
            area_id=area_id or None,
            full_path=path or None,
            resource=resource,
            key=key,
            reason=gap.reason,
            detail=gap.detail,
            code=gap.code,
            seen_at=gap.seen_at,
        )
    return [lines[sort_key] for sort_key in sorted(lines)]


def write_gap_file(root: Path, state: MirrorState) -> None:
    lines = map(encode_record, msgspec.to_builtins(list_gap_lines(state)))
    filesystem.replace_if_changed(root / GAPS_FILE, b"".join(lines))


def read_gap_file(root: Path) -> list[GapLine]:
    gaps = []
    for text in read_lines(root / GAPS_FILE):
        try:
            gaps.append(msgspec.json.decode(text, type=GapLine))
        except msgspec.DecodeError, UnicodeDecodeError:
            continue
    return gaps
