"""Parses GitLab's references, such as acme/app#12, and the paths of its web pages."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

# The syntax follows doc/user/markdown.md, "GitLab-specific references". It is ASCII only, so that a reference may
# directly follow Chinese or Japanese text.
REFERENCE_PATTERN = re.compile(
    r"""
    (?<![\w./@-]) (?P<path>/?\w[\w./-]{0,2000}+)?
    (?: (?P<sigil>[#!&$%]) (?P<number>\d{1,18}+) (?!\w)
      | (?P<name_sigil>[%~]) (?: "(?P<quoted_name>[^"\n]{1,255})" | (?P<name>\w(?:[\w.:?-]*\w)?) )
      | (?(path) @(?P<sha>[0-9a-f]{7,64}) (?![\w@]|\.\w) | @(?P<username>\w(?:[\w./-]*\w)?) )
    )
    """,
    re.VERBOSE | re.ASCII,
)
SHA_PATTERN = re.compile(r"[0-9a-f]{7,64}")
RESOURCES_BY_SIGIL = {
    "#": "issues",
    "!": "merge_requests",
    "&": "epics",
    "$": "snippets",
    "%": "milestones",
    "~": "labels",
}
SIGILS = {resource: sigil for sigil, resource in RESOURCES_BY_SIGIL.items()} | {"commits": "@"}
RESOURCES_BY_SEGMENT = {name: name for name in ("issues", "merge_requests", "epics", "milestones", "releases", "wikis")}
RESOURCES_BY_SEGMENT |= {"snippets": "snippets", "work_items": "issues", "commit": "commits"}
# Older releases had no "/-/" before the resource, and GitLab still redirects those URLs (config/routes/project.rb).
LEGACY_PATH_PATTERN = re.compile(r"([^/]+/.+?)/((?:issues|merge_requests|milestones|commit|wikis)/.+)")


class Reference(NamedTuple):
    """A parsed reference. Without `resource`, it identifies a user, group or project. Without `key`, a list."""

    path: str
    resource: str = ""
    key: str = ""
    # `key` is the title of a label or milestone, instead of its number.
    is_title: bool = False

    def format_text(self) -> str:
        """Return the text that `copima show` accepts."""
        if self.resource in SIGILS:
            return f"{self.path}{SIGILS[self.resource]}{self.key}"
        return f"{self.path}/-/{self.resource}/{quote(self.key)}" if self.resource else self.path


def parse_reference(match: re.Match[str], context_path: str = "", is_group: bool = False) -> Reference:
    """Convert a match of REFERENCE_PATTERN in a text of the area `context_path` to a reference with a full path."""
    if match["username"]:
        return Reference(match["username"])
    resource = "commits" if match["sha"] else RESOURCES_BY_SIGIL[match["sigil"] or match["name_sigil"]]
    group_path = context_path if is_group else context_path.rpartition("/")[0]
    path = match["path"] or (group_path if resource == "epics" else context_path)
    if match["path"] and "/" not in path and group_path and resource != "epics":
        path = f"{group_path}/{path}"
    name = match["quoted_name"] or match["name"]
    is_title = bool(name) and not (match["name"] or "").isdecimal()
    return Reference(path.strip("/"), resource, match["sha"] or name or str(int(match["number"])), is_title)


def parse_web_path(url_path: str) -> Reference | None:
    """Return the reference for `url_path`, relative to the instance's root, or None for an unsupported page type."""
    path = unquote(url_path).strip("/")
    is_group = path.startswith("groups/")
    path = path.removeprefix("groups/")
    area_path, separator, page = path.partition("/-/")
    if not separator:
        if not (match := LEGACY_PATH_PATTERN.fullmatch(path)):
            return Reference(path)
        area_path, page = match.groups()
    segment, _, key = page.partition("/")
    if not (resource := RESOURCES_BY_SEGMENT.get(segment)):
        return None
    if resource not in ("wikis", "releases"):  # drop a tab such as /diffs, and a format such as .json
        key = re.split("[/.]", key.removeprefix("incident/"))[0]
    return Reference(area_path, "epics" if is_group and resource == "issues" else resource, key)


def list_ancestor_paths(path: str) -> list[str]:
    """Return the paths of the namespaces above `path`, nearest first."""
    names = path.split("/")
    return ["/".join(names[:length]) for length in range(len(names) - 1, 0, -1)]
