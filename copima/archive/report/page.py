"""Writes the report as a self-contained page, with its data, stylesheet, script and chart library embedded."""

import base64
import hashlib
from datetime import datetime
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from copima.analysis import require_extra
from copima.archive.content import MirrorContent, defer_garbage_collection, get_file_versions
from copima.archive.report.data import collect_report_data
from copima.archive.report.statistics import compute_all_statistics
from copima.exceptions import UsageError
from copima.gitlab.resources import RESOURCES
from copima.storage.reader import open_mirror
from copima.utils import filesystem
from copima.utils.paths import is_regular_file, path_exists

# Reports of release 0.1.0 have this tag, and no checksum line.
LEGACY_GENERATOR_TAG = b'<meta name="generator" content="copima report, format 1">'


def read_asset(name: str) -> str:
    return files("copima.archive").joinpath(name).read_text("utf-8")


def read_chart_library() -> str:
    plotly = find_spec("plotly")  # importing the package would take longer than writing a small report
    assert plotly and plotly.origin
    return Path(plotly.origin).with_name("package_data").joinpath("plotly.min.js").read_text("utf-8")


def render_report(data: dict[str, Any], navigation_html: str = "") -> bytes:
    """Return the report's HTML. `navigation_html` is the site's header, if the report is its front page."""
    scripts = {
        "plotly": read_chart_library(),
        "script": "".join(read_asset(f"report/{name}.js") for name in ("coverage", "charts", "tree")),
    }
    hashes = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in scripts.values())
    html = Template(read_asset("report/page.html")).substitute(
        scripts,
        script_hashes=" ".join(f"'sha256-{digest}'" for digest in hashes),
        style=read_asset("theme.css") + read_asset("report/report.css"),
        navigation=navigation_html,
        # Escaping "<" prevents text from GitLab from closing the script element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )
    return html.encode()


def list_warnings(data: dict[str, Any]) -> list[str]:
    """Return one line for each finding that makes the mirror incomplete."""
    return [
        f"{each.heading} {each.items[0]}." + f" The report lists {len(each.items) - 1} more." * (len(each.items) > 1)
        for each in data["findings"]
        if each.is_gap and each.items
    ]


def _build_checksum_line(content: bytes) -> bytes:
    return f"<!-- sha256 {hashlib.sha256(content).hexdigest()} -->\n".encode()


def _verify_target(target: Path) -> None:
    """Raise UsageError unless `target` is absent, empty or an unmodified report."""
    if not path_exists(target):
        return
    if is_regular_file(target):
        content = target.read_bytes()
        body = content[: -len(_build_checksum_line(b""))]
        is_legacy_report = LEGACY_GENERATOR_TAG in content[:1024] and content.endswith(b"</html>\n")
        if not content or is_legacy_report or content == body + _build_checksum_line(body):
            return
    raise UsageError(f"{target} exists, and is not an unmodified copima report. Move it, or pass another path to --to.")


@defer_garbage_collection()
def write_report(root: Path, target: Path, as_of: datetime | None = None) -> list[str]:
    """Write the report of the mirror to `target`, and return the coverage warnings, which the report also shows."""
    require_extra("plotly")
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{target} is not the name of an HTML file. Pass a name such as report.html to --to.")
    _verify_target(target)
    if as_of:
        from copima.archive.report.past import collect_past_data

        data = collect_past_data(root, as_of)
    else:
        content = MirrorContent(open_mirror(root))
        areas = content.mirror.state.areas.values()
        file_versions = {area.id: get_file_versions(root, area.directory, RESOURCES) for area in areas}
        data = collect_report_data(content, compute_all_statistics(content), file_versions)
    html = render_report(data)
    _verify_target(target)
    filesystem.create_directory(target.parent)
    filesystem.replace_file(target, html + _build_checksum_line(html))
    return list_warnings(data)
