"""Writes the files of a data set, and keeps their checksums and a description of each table."""

import hashlib
import shutil
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from copima.gitlab.resources import AREA_RESOURCES
from copima.records import Record
from copima.storage.contents import compute_sha256
from copima.storage.lines import compute_hash, encode_record, get_record_key
from copima.storage.state import EMPTY_FILE, AreaState, StreamState

CHECKSUM_FILE, PACKAGE_FILE, PROVENANCE_FILE = "SHA256SUMS", "datapackage.json", "provenance.json"
CODEBOOK_FILE, CITATION_FILE = "CODEBOOK.md", "CITATION.cff"
METADATA_FILES = (CHECKSUM_FILE, PACKAGE_FILE, PROVENANCE_FILE, CODEBOOK_FILE, CITATION_FILE)


@dataclass
class Table:
    """The records of one resource, in all areas."""

    paths: list[str] = field(default_factory=list)
    record_count: int = 0
    # By field, in the order of first occurrence: the number of its values of each type.
    value_counts: dict[str, Counter[type]] = field(default_factory=lambda: defaultdict(Counter))

    def add_records(self, path: str, records: list[Record]) -> None:
        self.paths.append(path)
        self.record_count += len(records)
        pair_counts = Counter((name, type(value)) for record in records for name, value in record.items())
        for (name, value_type), count in pair_counts.items():
            self.value_counts[name][value_type] += count


class DataSetWriter:
    """Writes the files of a data set with the default permissions, since they are public."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.tables: dict[str, Table] = defaultdict(Table)
        # By relative path.
        self.checksums: dict[str, str] = {}
        self._first_files: dict[str, tuple[AreaState, list[Record]]] = {}

    def write_file(self, name: str, content: bytes) -> None:
        self._create_parent(name).write_bytes(content)
        self.checksums[name] = hashlib.sha256(content).hexdigest()

    def copy_file(self, name: str, source: Path) -> None:
        shutil.copyfile(source, self._create_parent(name))
        self.checksums[name] = compute_sha256(self.root / name)

    def write_records(self, area: AreaState, resource: str, records: list[Record]) -> None:
        """Write `records` sorted by their published keys, because the order of real user ids would identify users."""
        if not records:
            return
        records = sorted(records, key=lambda record: (len(key := get_record_key(resource, record)), key))
        if not (area.id and resource in AREA_RESOURCES):  # a table has only the flat list of areas
            self.tables[resource].add_records(area.get_file_name(resource), records)
            if resource not in self._first_files:
                self._first_files[resource] = area, records
                return
        self._write_record_file(area, resource, records)

    def finish_tables(self) -> None:
        """Write each table's first record with every field in order, since Frictionless infers columns from it."""
        for resource, (area, records) in self._first_files.items():
            records[0] = dict.fromkeys(self.tables[resource].value_counts) | records[0]
            self._write_record_file(area, resource, records)
        self._first_files.clear()

    def write_checksums(self) -> None:
        """Write the checksums in `sha256sum` format. A stored name contains no backslash and no line break."""
        lines = [f"{checksum}  {name}\n" for name, checksum in sorted(self.checksums.items())]
        (self.root / CHECKSUM_FILE).write_bytes("".join(lines).encode())

    def _write_record_file(self, area: AreaState, resource: str, records: list[Record]) -> None:
        lines = list(map(encode_record, records))
        self.write_file(area.get_file_name(resource), content := b"".join(lines))
        file = EMPTY_FILE.add_lines(len(content), len(lines), len(lines), sum(map(compute_hash, lines)))
        area.streams.setdefault(resource, StreamState()).file = file

    def _create_parent(self, name: str) -> Path:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return path
