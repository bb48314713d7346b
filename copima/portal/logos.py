"""Copies of the logos that a viewer's browser cannot fetch without signing in."""

import hashlib
import re
from base64 import b64encode
from pathlib import PurePosixPath

from copima.portal.innersource_metadata import is_url
from copima.portal.repository import Repository

MAX_BYTES = 2 * 1024 * 1024
# A web server derives a file's content type from its extension, so no other extension may be copied into the portal.
ALLOWED_EXTENSIONS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".avif", ".ico", ".svg")
COPY_NAME_PATTERN = re.compile(r"[0-9a-f]{24}\.[a-z]+")
# An SVG that is opened as a page runs its scripts in the portal's origin. Inside an <image> element it cannot.
SVG_WRAPPER = (
    b'<svg xmlns="http://www.w3.org/2000/svg" width="256" height="256" viewBox="0 0 256 256">'
    b'<image width="256" height="256" href="data:image/svg+xml;base64,%s"/></svg>'
)


def _get_extension(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def get_private_logo_path(repository: Repository) -> str | None:
    """Return the path of the logo in the repository, if it must be copied."""
    path: str = repository.metadata.get("logo", "")
    return (
        path if not repository.is_public and not is_url(path) and _get_extension(path) in ALLOWED_EXTENSIONS else None
    )


def create_logo_copy(repository: Repository) -> tuple[str, bytes]:
    """Return the file name and the content. The name is a content hash, so the published file's logos stay valid."""
    assert repository.logo_content
    extension = _get_extension(repository.metadata["logo"])
    content = SVG_WRAPPER % b64encode(repository.logo_content) if extension == ".svg" else repository.logo_content
    return hashlib.sha256(content).hexdigest()[:24] + extension, content
