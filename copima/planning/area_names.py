"""Converts the ways in which users name a group, a project or a personal namespace into its full path."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from copima.exceptions import UsageError

FULL_PATH = re.compile(r"[\w.][\w.-]*(/[\w.][\w.-]*)*", re.ASCII)
PATH_PATTERN = re.compile(r"[\w.*?\[\]!/-]+", re.ASCII)
CLONE_ADDRESS = re.compile(r"[\w.-]+@([\w.-]+):(.+)")
MAX_PROJECT_LIST_SIZE = 50_000_000  # bytes, which is about a million projects
# The CSV columns that can name a project, best first, in lower case and without separators.
PROJECT_COLUMNS = (
    "fullpath",
    "areapath",
    "pathwithnamespace",
    "projectpath",
    "project",
    "weburl",
    "url",
    "httpurltorepo",
)


def parse_area_path(text: str, host: str, origin: str, syntax: re.Pattern[str] = FULL_PATH) -> str:
    """Return the full path in lower case, from a path, a page's URL or a clone address. Errors start with `origin`."""
    text, configured = text.strip().strip("\"'<>").strip(), urlsplit(host)
    if clone := CLONE_ADDRESS.fullmatch(text):
        text = f"ssh://{clone[1]}/{clone[2]}"
    elif text.lower().startswith((f"{configured.hostname}/", f"{configured.netloc}/")):
        text = f"https://{text}"
    path = text.removeprefix("@")
    if "://" in text:
        try:
            url = urlsplit(text)
        except ValueError:
            raise UsageError(f"{origin} is not a valid URL. Pass a path such as acme/app.") from None
        if (url.hostname or "").removeprefix("www.") != (configured.hostname or "").removeprefix("www."):
            raise UsageError(f"{origin} is on {url.hostname}, but the crawl is of {host}. Crawl one GitLab at a time.")
        path = url.path.lower().removeprefix(configured.path.lower() + "/").lstrip("/").removeprefix("groups/")
        path = re.sub(r"^users/([^/]+).*", r"\1", path)
    path = (unquote(path) + "/").partition("/-/")[0].strip("/").lower().removesuffix(".git")
    if not syntax.fullmatch(path):
        raise UsageError(f"{origin}: {path[:80]!r} is not a GitLab path. Pass one such as acme/app, or its URL.")
    return path


def parse_project_path(text: str, host: str, origin: str) -> str:
    path = parse_area_path(text, host, origin)
    if "/" not in path:
        raise UsageError(
            f"{origin}: {path[:80]!r} is not a project's full path, such as acme/app. "
            "Name a group with --group, and start a heading with #."
        )
    return path


def read_project_list(file: Path, host: str) -> frozenset[str]:
    """Read a file with one project per line, or a CSV file whose header has one of PROJECT_COLUMNS."""
    try:
        if file.stat().st_size > MAX_PROJECT_LIST_SIZE:
            raise UsageError(
                f"{file} is larger than {MAX_PROJECT_LIST_SIZE // 10**6} MB. Split it, and crawl each part."
            )
        lines = file.read_text("utf-8-sig").split("\n")
        cells = list(_iterate_project_cells(lines))
    except OSError as error:
        raise UsageError(f"--projects-from: cannot read {file} ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8, with one project per line.") from None
    except csv.Error as error:
        raise UsageError(f"{file} is not valid CSV ({error}). Keep only the column of project paths.") from None
    paths = frozenset(parse_project_path(cell, host, f"{file}, line {number}") for number, cell in cells if cell)
    if not paths:
        raise UsageError(f"{file} names no project. Write one path or URL per line.")
    return paths


def _iterate_project_cells(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each line number with the text that names a project there."""
    start = next((n for n, line in enumerate(lines) if _strip_comment(line) and not line.startswith("sep=")), 0)
    delimiter = max(",;\t", key=lines[start].count)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = [re.sub(r"[\s_-]", "", name).lower() for name in next(rows, [])]
    columns = [name for name in (*PROJECT_COLUMNS, "path") if name in header]
    if not columns:
        yield from ((number, _strip_comment(line)) for number, line in enumerate(lines, 1))
        return
    index = header.index(columns[0])
    for row in rows:
        if len(row) > index and not row[0].lstrip().startswith("#"):
            yield start + rows.line_num, row[index].strip()


def _strip_comment(line: str) -> str:
    return re.sub(r"(^|\s)#.*", "", line).strip().rstrip(",;")
