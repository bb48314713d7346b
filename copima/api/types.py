"""The values that the Python API returns. They are separate from the stored types, which may change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from copima.records import GapReason
from copima.storage.coverage import CoverageStatus
from copima.storage.gaps import GapLine


@dataclass(frozen=True)
class Area:
    # The global id, which records have as `_area`.
    id: str
    path: str
    type: Literal["group", "project"]


@dataclass(frozen=True)
class Gap:
    """Data missing from the mirror. With a key, one record or its children are affected; otherwise the whole list."""

    # "" for a list of the whole instance, and for a gap in every area.
    area_path: str
    resource: str
    key: str | None
    reason: GapReason
    detail: str


@dataclass(frozen=True)
class Coverage:
    """The completeness of one resource of one area in the mirror."""

    # "" for a list of the whole instance.
    area_path: str
    resource: str
    status: CoverageStatus
    detail: str
    # When the last unfiltered listing without a failure began.
    last_full_refresh: datetime | None


@dataclass(frozen=True)
class Changes:
    added: int = 0
    updated: int = 0
    deleted: int = 0


@dataclass(frozen=True)
class RunResult:
    output: Path
    # The command's exit code: 0, 1, or 130 if the run was stopped early.
    exit_code: int
    request_count: int
    # By resource: the records in the whole mirror, and this run's change counts.
    record_counts: Mapping[str, int]
    changes: Mapping[str, Changes]
    gaps: Sequence[Gap] = field(repr=False)
    summary: str = field(repr=False)

    @property
    def is_complete(self) -> bool:
        """True if the run has finished and nothing failed. It can still have gaps, such as a denied list."""
        return self.exit_code == 0


def convert_gap(line: GapLine) -> Gap:
    return Gap(line.full_path or "", line.resource, line.key, line.reason, line.detail)
