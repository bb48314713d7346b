"""Reports what a data set contains and omits. The report counts private records, so it is not in the data set."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from copima.publishing.dataset import Publication
from copima.publishing.visibility import OmissionReason
from copima.publishing.writer import CITATION_FILE
from copima.storage.lines import encode_record
from copima.utils.text import format_table

REMEDIES = {
    OmissionReason.UNKNOWN_FEATURE: "Repeat the crawl with `--with project_features`, and publish again.",
    OmissionReason.STALE: "`copima status` has details. Run `copima sync`, and publish again.",
    OmissionReason.RAW: "They are published only with --no-pseudonymize.",
}


def format_summary(publication: Publication, destination: Path) -> Iterator[str]:
    selection, tables = publication.selection, publication.tables
    counts_by_reason: dict[OmissionReason, Counter[str]] = defaultdict(Counter)
    for (stream, reason), count in (+selection.omissions).items():
        counts_by_reason[reason][stream.resource] += count
    omitted = sum(counts_by_reason.values(), Counter[str]())
    published = Counter({name: table.record_count for name, table in tables.items()})
    rows = [(name, f"{published[name]:,}", f"{omitted[name]:,}") for name in sorted({*published, *omitted})]
    yield from format_table([("Resource", "Published", "Omitted"), *rows], "<>>")
    yield ""
    for reason in (each for each in OmissionReason if each in counts_by_reason):
        counts = ", ".join(f"{count:,} {name}" for name, count in sorted(counts_by_reason[reason].items()))
        yield f"Omitted because {reason}: {counts}. {REMEDIES.get(reason, '')}".rstrip()
    if count := selection.redactor.redaction_count:
        yield f"References to omitted groups and projects that were removed from text: {count:,}."
    if count := sum(stream.is_damaged for stream in selection.streams.values()):
        yield f"Warning: {count:,} lists of the mirror have lost data. `copima verify --offline` has details."
    for name, step in publication.source.get_steps().items():
        if step.state != "complete":
            yield f"Warning: the mirror's step {name} is {step.state}, so the data set may lack public records."
    yield f"Wrote {published.total():,} records to {destination}. Complete {CITATION_FILE} before you share it."
    if publication.key_file:
        yield f"Users are pseudonymized with the key {publication.key_file}. Keep it private."


def encode_omissions(publication: Publication) -> bytes:
    """Return one JSON line for each area, resource and reason."""
    areas = publication.source.state.areas
    rows = sorted(
        (areas[stream.area_id].path, stream.resource, reason, count)
        for (stream, reason), count in (+publication.selection.omissions).items()
    )
    return b"".join(
        encode_record({"fullPath": path or None, "resource": resource, "reason": reason.name.lower(), "count": count})
        for path, resource, reason, count in rows
    )
