"""The paths in a site. A page is index.html in a directory at its GitLab path, so any web server can serve it."""

import re
from functools import lru_cache
from urllib.parse import quote

from xxhash import xxh3_64_hexdigest

from copima.storage.paths import MAX_PATH_LENGTH, is_safe_name

PAGE_FILE, NOT_FOUND_FILE = "index.html", "404.html"
# GitLab reserves these top-level names, so no group or user has one (lib/gitlab/path_regex.rb).
EXPLORE_PAGE, SEARCH_PAGE, GROUP_PREFIX, ASSET_DIRECTORY = "explore", "search", "groups", "-"
RESERVED_TOP_LEVEL_NAMES = (EXPLORE_PAGE, SEARCH_PAGE, GROUP_PREFIX, ASSET_DIRECTORY, NOT_FOUND_FILE)
IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "gif", "webp", "avif", "bmp", "ico")
VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "webm", "ogv")
# No browser runs a file of these types in the site's origin.
INERT_SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, "mp3", "ogg", "wav", "pdf", "txt", "csv", "zip", "gz", "tgz", "7z"}
INERT_SUFFIXES |= {"docx", "xlsx", "pptx", "odt", "ods", "odp"}


def _hash_name(text: str) -> str:
    return f"~{xxh3_64_hexdigest(text.encode(errors='replace'))}"


def escape_path(path: str) -> str:
    """Replace each name that is unsafe as a directory, or that the site uses itself, by "~" and its hash."""
    if len(path.encode(errors="replace")) > MAX_PATH_LENGTH:
        return _hash_name(path)
    return "/".join(
        name
        if is_safe_name(name) and name[0] not in ".~" and name.lower() not in (PAGE_FILE, "-")
        else _hash_name(name)
        for name in path.split("/")
    )


@lru_cache(2**15)
def get_area_page(path: str) -> str:
    """Return the page of a group, project or user."""
    top_name, separator, rest = escape_path(path).partition("/")
    return (_hash_name(top_name) if top_name.lower() in RESERVED_TOP_LEVEL_NAMES else top_name) + separator + rest


def get_list_page(area_path: str, is_group: bool, resource: str) -> str:
    return f"{GROUP_PREFIX}/" * is_group + f"{get_area_page(area_path)}/-/{resource}"


def escape_key(key: str, is_duplicate: bool = False) -> str:
    """Return `key` as a safe name. `is_duplicate` marks a collision on case-insensitive file systems."""
    return key if key.isdecimal() and len(key) < 20 else _hash_name(key) if is_duplicate else escape_path(key)


def get_attachment_path(area_path: str, attachment_id: str) -> str:
    """Return an attachment's site path. A file that a browser or server could run gets .bin, as in page_html.bin.

    A static host chooses the content type by the suffix, and the site cannot send headers. Apache also reads the inner
    suffixes, as in shell.php.png.
    """
    secret, _, name = attachment_id.partition("/")
    stem, _, suffix = name.rpartition(".")
    if not stem or suffix.lower() not in INERT_SUFFIXES:
        stem, suffix = name, "bin"
    stem = re.sub(r"\.(?!\d|tar$)", "_", stem)
    name = f"{stem}.{suffix}" if is_safe_name(f"{stem}.{suffix}") else f"{_hash_name(name)}.{suffix}"
    return f"{get_area_page(area_path)}/uploads/{escape_path(secret)}/{name}"


@lru_cache(4096)
def get_page_url(page: str) -> str:
    """Return the URL relative to the site's root. It names index.html, because file:// has no directory index."""
    return f"{quote(page)}/{PAGE_FILE}"
