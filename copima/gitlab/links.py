"""Resolves the links in Markdown texts and in releases to the API paths of their files."""

import re
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from urllib.parse import quote, unquote

import comrak

from copima.gitlab.areas import AreaInfo
from copima.records import Record, get_area_type, get_numeric_id

UPLOAD_URL = re.compile(r"(?P<prefix>[^?#]*?)/uploads/(?P<secret>[0-9a-f]{32}|[0-9a-f]{10})/(?P<name>[^/?#]+)([?#].*)?")
# No upload's name is a path or has a control character, but a link is untrusted input.
UPLOAD_NAME = re.compile(r"(?!\.\.?$)[^/\\\x00-\x1f]+")
_FULL_PATH = r"[\w.][\w.-]*(?:/[\w.][\w.-]*)*"
# The part of an upload's URL that identifies its owner. The forms with an id exist since GitLab 17.1.
UPLOAD_OWNERS = (
    ("projects", re.compile(r"/-/project/(\d+)")),
    ("groups", re.compile(r"/-/group/(\d+)")),
    ("groups", re.compile(rf"/groups/({_FULL_PATH})/-")),
    ("projects", re.compile(r"/api/v4/projects/([\w.%-]+)")),
    ("projects", re.compile(rf"/([\w.][\w.-]*/{_FULL_PATH})")),
)
# A release's link is requested with the crawl's token, so it must not be able to address any other endpoint. An archive
# of the repository would count toward the download ban.
FILE_ENDPOINT = re.compile(
    r"/api/v4/projects/[\w.%-]+/(packages/(generic|maven|npm|pypi/files)/[^?#]+|packages/\d+/package_files/\d+/download"
    r"|jobs/\d+/artifacts(/[^?#]+)?|jobs/artifacts/[^?#]+|repository/files/[^/?#]+/raw)"
    r"(\?((job|ref|lfs)=[^&#]*&?)*)?"
)
JOB_ARTIFACT_PAGE = re.compile(rf"/({_FULL_PATH})/-/jobs/(\d+)/artifacts/(?:download|(?:raw|file)(/[^?#]+))(?:\?.*)?")
DOT_SEGMENT = re.compile(r"(^|[/\\])\.\.?($|[/\\?])")


def list_base_urls(host: str, area: AreaInfo) -> tuple[str, ...]:
    """Return the configured URL and the instance's external URL, which GitLab uses in its own links."""
    prefix = "/groups" if get_area_type(area.id) == "Group" else ""
    external_url = (area.web_url or "").removesuffix(f"/{area.path}").removesuffix(prefix)
    return (host, external_url) if external_url not in ("", area.web_url) else (host,)


def get_instance_path(url: str, base_urls: Iterable[str]) -> str | None:
    """Return the part of `url` after the instance's base URL, or None if it is elsewhere. The scheme is ignored."""
    for base_url in sorted(base_urls, key=lambda each: -each.count("/")):  # a relative URL may match several
        authority, _, root = base_url.partition("//")[2].partition("/")
        pattern = rf"(?i:(?:https?:)?//{re.escape(authority)})?{re.escape(f'/{root}'.removesuffix('/'))}(/(?!/).*)"
        if (match := re.fullmatch(pattern, url)) and not DOT_SEGMENT.search(unquote(match[1])):
            return match[1]
    return None


class _LinkCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.urls: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.urls += [value.strip() for name, value in attrs if name in ("href", "src") and value]


def extract_link_targets(markdown: str) -> list[str]:
    """Return the targets of the links and images, as GitLab's own Markdown engine finds them (glfm_markdown.rb)."""
    extensions, rendering, collector = comrak.ExtensionOptions(), comrak.RenderOptions(), _LinkCollector()
    extensions.autolink = extensions.table = extensions.footnotes = extensions.multiline_block_quotes = True
    extensions.strikethrough = rendering.unsafe_ = True  # the HTML is only parsed
    collector.feed(comrak.render_markdown(markdown, extension_options=extensions, render_options=rendering))
    return collector.urls


def parse_upload_url(url: str) -> Record | None:
    """Parse an upload's `url`. /uploads/… belongs to the text's own area (lib/banzai/filter/upload_link_filter.rb).

    The result for any other URL has a `prefix`, which `resolve_upload` replaces.
    """
    if not (match := UPLOAD_URL.fullmatch(url)) or not UPLOAD_NAME.fullmatch(name := unquote(match["name"])):
        return None
    upload = {"id": f"{match['secret']}/{name}", "secret": match["secret"], "name": name}
    return upload | {"prefix": match["prefix"]} if match["prefix"] else upload


def iterate_uploads(markdown: str) -> Iterator[Record]:
    if "/uploads/" in markdown:
        yield from filter(None, map(parse_upload_url, extract_link_targets(markdown)))


def resolve_upload(upload: Record, area: AreaInfo, base_urls: Iterable[str]) -> Record | None:
    """Resolve the `prefix` of `upload`: return None for another host, and set `owner` to another area's API path."""
    if "prefix" not in upload:
        return upload
    resolved = {name: value for name, value in upload.items() if name != "prefix"}
    path = get_instance_path(upload["prefix"], base_urls) or ""
    for collection, pattern in UPLOAD_OWNERS:
        if match := pattern.fullmatch(path):
            name, own_collection = unquote(match[1]), f"{get_area_type(area.id).lower()}s"
            is_own = collection == own_collection and name.lower() in (area.path.lower(), get_numeric_id(area.id))
            return resolved if is_own else resolved | {"owner": f"{collection}/{quote(name, safe='')}"}
    return None


def find_file_endpoint(url: str, area: AreaInfo, base_urls: Iterable[str]) -> str | None:
    """Return the API path from which a token can download the file at `url`, or None if there is none."""
    if (upload := parse_upload_url(url)) and (upload := resolve_upload(upload, area, base_urls)):
        owner = upload.get("owner") or f"projects/{get_numeric_id(area.id)}"
        return f"/api/v4/{owner}/uploads/{upload['secret']}/{quote(upload['name'], safe='')}"
    path = (get_instance_path(url, base_urls) or "").partition("#")[0]
    if match := JOB_ARTIFACT_PAGE.fullmatch(path):
        return f"/api/v4/projects/{quote(match[1], safe='')}/jobs/{match[2]}/artifacts{match[3] or ''}"
    return path if FILE_ENDPOINT.fullmatch(path) else None
