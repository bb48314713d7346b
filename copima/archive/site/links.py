"""Creates the links of one page. Each is relative, so that the site works from any directory or URL."""

import posixpath
import re
from collections.abc import Collection
from functools import lru_cache
from html import escape
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from markupsafe import Markup

from copima.archive.site import paths
from copima.archive.site.catalog import Catalog, Target, get_query_key
from copima.gitlab.references import Reference, parse_reference, parse_web_path

EXTERNAL_SCHEMES = frozenset({"http", "https", "mailto", "ftp", "irc", "xmpp"})
UPLOAD_PATH = re.compile(r"(?:/groups)?/?(?P<area>.*?)(?:/-)?/uploads/(?P<id>[0-9a-f]{32}/[^/]+|[0-9a-f]{10}/[^/]+)")
HEADING_ID_PREFIX = "user-content-"


class AreaContext(NamedTuple):
    """The area that contains a text, against which its relative references and links are resolved."""

    path: str = ""
    is_group: bool = False
    # The URLs of the instance: the area's own, and the one that the crawl used.
    base_urls: Collection[str] = ()
    default_branch: str = "HEAD"


class ResolvedUrl(NamedTuple):
    # Empty if no link may be rendered.
    url: str
    is_external: bool = False
    # The area's path and the id, if `url` is a stored attachment.
    attachment: tuple[str, str] | None = None


class Linker:
    def __init__(self, catalog: Catalog, area: AreaContext, file_path: str, wiki_slug: str | None = None) -> None:
        self.catalog, self.area, self._wiki_slug = catalog, area, wiki_slug
        self.root = "../" * file_path.count("/") or "./"

    def get_url(self, page: str) -> str:
        return self.root + paths.get_page_url(page)

    def link_target(self, target: Target | None, text: str) -> Markup:
        if not target:
            return Markup.escape(text)
        return Markup(f'<a href="{self.get_url(target.page)}" title="{escape(target.title)}">{escape(text)}</a>')

    def link_user(self, username: str, shows_name: bool = False) -> Markup:
        if not (user := self.catalog.run_query("find_user", username)):
            return Markup.escape(f"@{username}" if username else "")
        return _format_user(self.root, user[0], user[1] * shows_name)

    def link_url(self, url: str) -> Markup:
        """Return a link to the thread at the GitLab URL `url`, or a reference if the site lacks the thread."""
        path = next((url.removeprefix(each) for each in self.area.base_urls if url.startswith(f"{each}/")), url)
        reference = parse_web_path(path)
        target = reference and self._find_target(reference)
        text = reference.format_text() if reference else url
        return self.link_target(target, f"{text} {target.title}" if target else text)

    def format_label(self, title: str) -> Markup:
        return _format_label(*self.catalog.run_query("find_label", self.area.path, f"title:{title}") or (title, ""))

    def link_reference(self, match: re.Match[str]) -> Markup | None:
        """Return the HTML for a match of REFERENCE_PATTERN, or None if the site lacks its target."""
        reference = parse_reference(match, self.area.path, self.area.is_group)
        if reference.resource == "labels":
            label = self.catalog.run_query("find_label", reference.path, get_query_key(reference))
            return _format_label(*label) if label else None
        if self.area.is_group and match["sigil"] == "#" and not match["path"]:  # a group's work items are its epics
            reference = reference._replace(resource="epics")
        target = self._find_target(reference)
        return self.link_target(target, match[0]) if target else None

    def resolve_url(self, url: str) -> ResolvedUrl:
        """Return the site's page or attachment for `url`, or else the link's target on GitLab."""
        try:
            parts = urlsplit(url := url.strip().replace("\\", "/"))
        except ValueError:
            return ResolvedUrl("")
        is_note = re.fullmatch(r"note_\d+", parts.fragment)
        fragment = (
            parts.fragment
            and f"#{'' if is_note else HEADING_ID_PREFIX}{parts.fragment.removeprefix(HEADING_ID_PREFIX)}"
        )
        if parts.scheme or url.startswith("//"):
            url = url if parts.scheme else f"https:{url}"
            external = ResolvedUrl(url if urlsplit(url).scheme in EXTERNAL_SCHEMES else "", True)
            prefixes = (
                each.path.rstrip("/")
                for each in map(urlsplit, self.area.base_urls)
                if each.netloc.lower() == parts.netloc.lower()
            )
            path = next((parts.path.removeprefix(each) for each in prefixes if parts.path.startswith(f"{each}/")), None)
            return (path and self._resolve_instance_path(path, fragment)) or external
        if not parts.path:
            return ResolvedUrl(fragment)
        return self._resolve_relative_path(parts.path, fragment) or self._resolve_on_gitlab(url)

    def _resolve_relative_path(self, path: str, fragment: str) -> ResolvedUrl | None:
        if self._wiki_slug is not None:
            # A link is relative to the page if it starts with a dot or names a file, and otherwise to the wiki's root
            # (doc/user/project/wiki/markdown.md).
            is_sibling = path.startswith(".") or posixpath.splitext(path)[1]
            slug = posixpath.normpath(
                posixpath.join(posixpath.dirname(f"/{self._wiki_slug}") if is_sibling else "/", unquote(path))
            )
            if target := self._find_target(Reference(self.area.path, "wikis", slug.strip("/"))):
                return ResolvedUrl(self.get_url(target.page) + fragment)
        if not path.startswith("/"):
            return None
        prefixes = (urlsplit(base_url).path.rstrip("/") for base_url in self.area.base_urls)
        return self._resolve_instance_path(
            next((path[len(p) :] for p in prefixes if path.startswith(f"{p}/")), path), fragment
        )

    def _resolve_instance_path(self, path: str, fragment: str) -> ResolvedUrl | None:
        if upload := UPLOAD_PATH.fullmatch(path):
            for attachment in ((self.area.path, unquote(upload["id"])), (upload["area"], unquote(upload["id"]))):
                if file_path := self.catalog.run_query("find_attachment", *attachment):
                    return ResolvedUrl(self.root + quote(file_path), attachment=attachment)
            return None
        target = (reference := parse_web_path(path)) and self._find_target(reference)
        return ResolvedUrl(self.get_url(target.page) + fragment) if target else None

    def _resolve_on_gitlab(self, url: str) -> ResolvedUrl:
        """Resolve the relative `url` on GitLab, as an upload, a wiki page or a file in the repository."""
        base_url = next((each for each in self.area.base_urls if urlsplit(each).scheme in ("http", "https")), "")
        area_url = f"{base_url}/{'groups/' * self.area.is_group}{quote(self.area.path)}"
        if url.startswith("/uploads/"):
            url = f"{area_url}{'/-' * self.area.is_group}{url}"
        elif url.startswith("/"):
            url = "/".join(base_url.split("/")[:3]) + url
        else:
            url = f"{area_url}/-/{'wikis' if self._wiki_slug else f'blob/{quote(self.area.default_branch)}'}/{url}"
        return ResolvedUrl(url if base_url else "", True)

    def _find_target(self, reference: Reference) -> Target | None:
        target: Target | None = self.catalog.run_query(
            "find_page", reference.path, reference.resource, get_query_key(reference)
        )
        if not target and not reference.resource and (user := self.catalog.run_query("find_user", reference.path)):
            return Target(paths.get_area_page(user[0]), user[1])
        return target


@lru_cache(2**15)
def _format_user(root: str, username: str, full_name: str) -> Markup:
    url, name = root + paths.get_page_url(paths.get_area_page(username)), full_name and f"<b>{escape(full_name)}</b> "
    return Markup(f'<a class="user" href="{url}">{name}@{escape(username)}</a>')


@lru_cache(4096)
def _format_label(title: str, color: str) -> Markup:
    return Markup('<span class="label" style="--color:{}">{}</span>').format(color or "gray", title)
