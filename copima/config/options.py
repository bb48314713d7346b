"""Declares every option. Its flag, environment variable, Scrapy setting, YAML key and manual entry are derived."""

# ruff: noqa: RUF009  (declare_option() returns a dataclass field)
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

Step = Literal["areas", "users", "resources", "repository"]
STEPS: tuple[Step, ...] = ("areas", "users", "resources", "repository")


def declare_option[T](default: T, section: str, help_text: str, **metadata: Any) -> T:
    """Return the dataclass field of an option.

    `metadata` accepts key (the YAML key, if it is not the name in camelCase), variable_aliases (other environment
    variables),
    secret, ge and le (the bounds of a number), and metavar.
    """
    return field(
        default=default, repr=not metadata.get("secret"), metadata={"section": section, "help": help_text, **metadata}
    )


@dataclass(frozen=True)
class Options:
    host: str | None = declare_option(
        None,
        "gitlab",
        "The GitLab to crawl, such as gitlab.example.org.",
        variable_aliases=("GITLAB_HOST",),
        metavar="URL",
    )
    token: str | None = declare_option(
        None,
        "gitlab",
        "An access token with the read_api scope.",
        variable_aliases=("GITLAB_TOKEN", "GITLAB_ACCESS_TOKEN"),
        secret=True,
    )
    token_file: Path | None = declare_option(None, "gitlab", "A file that contains the access token.")
    refresh_token: str | None = declare_option(
        None,
        "gitlab",
        "The OAuth2 refresh token that belongs to the access token.",
        variable_aliases=("GITLAB_REFRESH_TOKEN",),
        secret=True,
    )
    account: str | None = declare_option(None, "gitlab", "A stored account to sign in with.", metavar="NAME")
    anonymous: bool = declare_option(False, "gitlab", "Continue without a token on a mirror that was made with one.")
    ca_file: Path | None = declare_option(None, "gitlab", "Trust the certificate authorities in this PEM file.")
    client_cert: Path | None = declare_option(None, "gitlab", "Present the client certificate in this PEM file.")
    client_key: Path | None = declare_option(
        None, "gitlab", "The client certificate's private key, if it is in another file."
    )
    headers: str | None = declare_option(
        None, "gitlab", "HTTP headers for a gateway in front of GitLab, one `Name: value` per line.", secret=True
    )
    insecure: bool = declare_option(False, "gitlab", "Do not verify the server's certificate.")

    oauth_client_id: str | None = declare_option(
        None, "oauth", "The OAuth2 application's id.", key="clientId", metavar="ID"
    )
    oauth_client_secret: str | None = declare_option(
        None, "oauth", "The secret of a confidential OAuth2 application.", key="clientSecret", secret=True
    )

    output: Path = declare_option(
        Path("output"), "output", "The output directory of the mirror.", key="directory", metavar="DIR"
    )
    state_dir: Path | None = declare_option(
        None, "output", "The state directory, if it is not .copima in the output directory.", metavar="DIR"
    )
    pseudonymize: bool = declare_option(False, "output", "Replace user identities with stable, keyed pseudonyms.")
    pseudonym_key_file: Path | None = declare_option(None, "output", "The file that contains the pseudonym key.")

    group: tuple[str, ...] = declare_option(
        (), "scope", "Crawl this group and its subgroups (a path or a URL).", key="groups", metavar="PATH"
    )
    project: tuple[str, ...] = declare_option(
        (), "scope", "Crawl this project (a path or a URL).", key="projects", metavar="PATH"
    )
    projects_from: Path | None = declare_option(None, "scope", "Crawl the projects listed in this file, one per line.")
    exclude: tuple[str, ...] = declare_option(
        (), "scope", "Exclude this group or project (a path, a URL or a glob).", metavar="PATH"
    )
    shard: str | None = declare_option(
        None, "scope", "Crawl one stable partition of the areas, such as 2/4.", metavar="I/N"
    )

    only: tuple[str, ...] = declare_option((), "resources", "Fetch only these resources.")
    without: tuple[str, ...] = declare_option((), "resources", "Exclude these resources.")
    with_: tuple[str, ...] = declare_option((), "resources", "Add these optional resources, or all.")
    fields: tuple[str, ...] = declare_option(
        (), "resources", "Add these GraphQL fields, such as issues.severity.", metavar="RESOURCE.FIELD"
    )
    since: datetime | None = declare_option(
        None, "resources", "Fetch only the issues, merge requests and pipelines updated since this date (UTC)."
    )
    private_user_fields: bool = declare_option(
        False,
        "resources",
        "Add users' email, last activity, flags and two-factor state. Needs an administrator's token.",
    )
    group_rollups: bool = declare_option(
        False, "resources", "Also write each group's issues and merge requests to its directory."
    )
    inherited_members: bool = declare_option(False, "resources", "Also store inherited and invited members.")

    branches: bool = declare_option(True, "repository", "Store branches.")
    tags: bool = declare_option(True, "repository", "Store tags.")
    commits: bool = declare_option(True, "repository", "Store the commit history.")
    commits_depth: int | None = declare_option(None, "repository", "Keep only each project's newest N commits.", ge=1)
    tree: bool = declare_option(True, "repository", "Store the default branch's file tree.")
    files: bool = declare_option(False, "repository", "Store the default branch's file contents.")
    files_include: tuple[str, ...] = declare_option(
        (), "repository", "Store only files that match these globs.", metavar="GLOB"
    )
    files_exclude: tuple[str, ...] = declare_option(
        (), "repository", "Exclude files that match these globs.", metavar="GLOB"
    )
    git: Literal["auto", "always", "never"] = declare_option(
        "auto", "repository", "When to read repositories with Git instead of the REST API."
    )
    git_max_mb: int = declare_option(
        1000, "repository", "With --git auto, use the REST API for a repository larger than this.", ge=1
    )
    max_file_mb: int = declare_option(
        100, "repository", "Skip any file or download larger than this, and record a gap.", ge=1
    )

    steps: tuple[Step, ...] = declare_option(STEPS, "crawl", "The steps to run.")
    resume: bool = declare_option(
        True, "crawl", "Resume an interrupted crawl; false discards its checkpoint.", metavar="true|false"
    )
    retry_failed: bool = declare_option(False, "crawl", "Fetch only what gaps.jsonl lists as failed.")
    confirm_removals: bool = declare_option(False, "crawl", "Confirm the removal of more than a fifth of the areas.")
    exact_after_days: float = declare_option(
        7, "crawl", "A sync does a full refresh if the last one is older than this.", ge=0
    )
    rate_limit: float = declare_option(
        10, "crawl", "Maximum requests per second; 0 disables the client-side limit.", ge=0, le=100_000
    )
    concurrency: int = declare_option(
        16, "crawl", "The upper bound of concurrent requests. A crawl adapts to the server below it.", ge=1, le=64
    )
    timeout: float = declare_option(65, "crawl", "The timeout of one request, in seconds.", ge=1)
    retries: int | None = declare_option(
        None, "crawl", "How often to retry a failed request. By default, up to 7 times in 9 seconds.", ge=0, le=100
    )
    outage_minutes: float = declare_option(60, "crawl", "How long to retry during a server outage.", ge=0)

    hooks: tuple[str, ...] = declare_option(
        (), "hooks", "Modules or .py files that define hooks.", key="modules", metavar="MODULE"
    )

    plugins: tuple[str, ...] = declare_option(
        (), "plugins", "Modules or .py files that declare resources.", key="modules", metavar="MODULE"
    )

    log_level: Literal["debug", "info", "warning", "error"] = declare_option(
        "warning", "log", "The log level.", key="level"
    )
    log_format: Literal["text", "json"] = declare_option("text", "log", "The log format.", key="format")
    progress: bool = declare_option(True, "log", "Show progress while crawling.")

    github: str | None = declare_option(None, "portal", "A GitHub to search, such as github.com.", metavar="URL")
    github_token: str | None = declare_option(
        None, "portal", "A GitHub token.", variable_aliases=("GITHUB_TOKEN",), secret=True
    )
    org: tuple[str, ...] = declare_option(
        (), "portal", "Search only this GitHub organisation.", key="orgs", metavar="NAME"
    )
    topic: tuple[str, ...] = declare_option(
        ("inner-source",), "portal", "List repositories with this topic.", key="topics", metavar="NAME"
    )
    visibility: tuple[Literal["public", "internal", "private"], ...] = declare_option(
        ("public", "internal"), "portal", "List repositories with this visibility."
    )
    include_archived: bool = declare_option(False, "portal", "List archived repositories too.")


# An untrusted ./copima.yaml may set only these options, so a new option is restricted by default. None of them directs
# a secret, runs code, names a path, disables a safety check, or widens what is published.
UNRESTRICTED_OPTIONS = frozenset(
    {"group", "project", "exclude", "shard"}
    | {"only", "without", "with_", "since", "group_rollups", "inherited_members"}
    | {"branches", "tags", "commits", "commits_depth", "tree", "files", "files_include", "files_exclude", "max_file_mb"}
    | {"git_max_mb", "retries"}
    | {"steps", "resume", "retry_failed", "exact_after_days", "rate_limit", "concurrency", "timeout", "outage_minutes"}
    | {"log_level", "log_format", "progress", "org", "topic", "include_archived"}
)
