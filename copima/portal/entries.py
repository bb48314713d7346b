"""Conversion of repositories into the entries of repos.json. Only the fields listed here are published."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from copima.portal.activity import compute_score
from copima.portal.innersource_metadata import is_url
from copima.portal.repository import Repository, format_time
from copima.portal.sanitize import sanitize_language, sanitize_text, sanitize_url

METADATA_KEY = "_InnerSourceMetadata"
LICENSE_FIELDS = ("key", "name", "spdx_id")
Entry = dict[str, Any]


def build_entries(
    repositories: Sequence[Repository], now: datetime, logo_urls: Mapping[Repository, str], is_merged: bool
) -> list[Entry]:
    """Return the entries by descending score, because the portal initially shows the file's order.

    `logo_urls` contains the URLs of copied logos. `is_merged` is True if the repositories are from both platforms.
    """
    # The language filter would list "python" separately from "Python".
    declared_languages = sorted((repository.metadata.get("language", "") for repository in repositories), reverse=True)
    detected_languages = [repository.language or "" for repository in repositories]
    spellings = {name.lower(): name for name in (*declared_languages, *detected_languages)}
    entries = []
    for repository in repositories:
        metadata = _build_metadata(repository, now, logo_urls.get(repository))
        language = metadata.get("language") or repository.language or ""
        entries.append(
            _build_base_fields(repository, is_merged)
            | {"language": sanitize_language(spellings.get(language.lower(), language)), METADATA_KEY: metadata}
        )
    return sorted(entries, key=lambda entry: (-entry[METADATA_KEY]["score"], entry["full_name"], str(entry["id"])))


def _get_entry_id(repository: Repository, is_merged: bool) -> int | str:
    """Return an id that is unique across platforms. The portal puts a string id in a script, so a letter is first."""
    if repository.platform == "GitHub" or not is_merged:
        return repository.id
    host = re.sub(r"[^a-z0-9]+", "-", urlsplit(repository.url).hostname or "")
    return f"gitlab-{host}-{repository.id}"


def _build_base_fields(repository: Repository, is_merged: bool) -> Entry:
    owner, _, name = repository.full_name.rpartition("/")
    license_info = repository.license
    return {
        "id": _get_entry_id(repository, is_merged),
        "name": name,
        "full_name": repository.full_name,
        "html_url": sanitize_url(repository.url),
        "description": sanitize_text(repository.description),
        "created_at": format_time(repository.created_at),
        "updated_at": format_time(repository.updated_at),
        "pushed_at": format_time(repository.pushed_at or repository.updated_at),
        "stargazers_count": repository.star_count,
        "watchers_count": repository.star_count,  # as in GitHub's API
        "forks_count": repository.fork_count,
        "open_issues_count": repository.open_issue_count,
        "license": {key: sanitize_text(license_info.get(key)) for key in LICENSE_FIELDS} if license_info else None,
        "default_branch": sanitize_text(repository.default_branch),
        "owner": {"login": owner, "avatar_url": sanitize_url(repository.avatar_url)},
    }


def _build_metadata(repository: Repository, now: datetime, logo_url: str | None) -> Entry:
    metadata: Entry = {"title": title} if (title := sanitize_text(repository.title)) else {}
    metadata |= repository.metadata
    if (logo := metadata.get("logo")) and not is_url(logo):
        metadata["logo"] = logo_url or repository.get_file_url("raw", logo)
    if (docs := metadata.get("docs")) and not is_url(docs):
        metadata["docs"] = repository.get_file_url("blob", docs)
    if guidelines_path := repository.guidelines_path:
        metadata["guidelines"] = sanitize_text(guidelines_path)
        # The portal builds the Contribute link in GitHub's format without percent-encoding. `docs` overrides it.
        url = repository.get_file_url("blob", guidelines_path)
        if url != f"{repository.url}/blob/{repository.default_branch}/{guidelines_path}":
            metadata.setdefault("docs", url)
    metadata["topics"] = list(filter(None, map(sanitize_text, repository.topics)))
    if repository.weekly_commits and not repository.is_history_truncated:
        metadata["participation"] = repository.weekly_commits
    return metadata | {"score": compute_score(repository, now)}
