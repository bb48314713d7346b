"""Checks a data set against its SHA256SUMS."""

from pathlib import Path

from copima.publishing.writer import CHECKSUM_FILE
from copima.storage.contents import compute_sha256
from copima.storage.lines import read_lines


def list_checksum_faults(root: Path) -> list[str]:
    """Return a sentence for each listed file that is missing or altered."""
    entries = [
        line.decode(errors="replace").rstrip("\r\n").partition("  ") for line in read_lines(root / CHECKSUM_FILE)
    ]
    faults = [] if entries else [f"{CHECKSUM_FILE} is missing"]
    for checksum, _, name in entries:
        if not (path := root / name).resolve().is_relative_to(root.resolve()) or not path.is_file():
            faults.append(f"{name} is missing")
        elif compute_sha256(path) != checksum:
            faults.append(f"{name} differs from {CHECKSUM_FILE}")
    return faults
