"""Turns the options into a plan, and checks them against the mirror, before any request is sent."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from copima.auth.known_hosts import adopt_mirror_host
from copima.config.directories import get_config_directory
from copima.config.load import Config
from copima.config.options import Options
from copima.exceptions import UsageError
from copima.gitlab.resources import RESOURCES
from copima.gitlab.server_info import ServerInfo
from copima.planning.access import AccessContext
from copima.planning.extensions import activate_fields, require_personal_declarations, validate_plugins
from copima.planning.plan import CrawlPlan
from copima.planning.saved import SavedScope, create_plan
from copima.plugins import load_plugins
from copima.privacy.keys import load_key
from copima.privacy.pseudonymizer import NullPseudonymizer, Pseudonymizer
from copima.records import ANONYMOUS, get_numeric_id
from copima.storage.manifest import Manifest
from copima.storage.mirror import require_same_host, require_usable_directory
from copima.storage.reader import read_description

type Command = Literal["crawl", "sync"]


@dataclass(frozen=True)
class CrawlSetup:
    command: Command
    options: Options
    plan: CrawlPlan
    pseudonymizer: NullPseudonymizer
    # The options that the user has set. None unless the plan continues the mirror's saved scope.
    explicit_options: Collection[str] | None = None
    job_directory: Path | None = None

    def identify_account(self, server: ServerInfo) -> tuple[AccessContext, str]:
        """Return the access context and the username, as the mirror stores them."""
        if not (user := server.user):
            return AccessContext(ANONYMOUS), ANONYMOUS
        user_id, username = self.pseudonymizer.pseudonymize_account(int(get_numeric_id(user.id)), user.username)
        # A token's id could identify its owner.
        token_grant = user.fine_grained_token_id and self.pseudonymizer.seal(user.fine_grained_token_id)
        return AccessContext(str(user_id), user.is_admin, token_grant), username


def resolve_host(config: Config) -> Config:
    """For a sync, return `config` with the mirror's host, unless it already has a host."""
    description = None if config.options.host else read_description(config.options.output)
    return adopt_mirror_host(config, description[0].host) if description else config


def prepare_crawl(
    command: Command, options: Options, explicit_options: Collection[str], has_token: bool, job_directory: Path | None
) -> CrawlSetup:
    if not options.host:
        raise UsageError("No GitLab is named. Pass --host URL, or set GITLAB_HOST (for Scrapy, -s COPIMA_HOST=URL).")
    manifest, saved_scope = read_description(options.output) or (None, SavedScope())
    if manifest:
        require_same_host(options.output, manifest, options.host)
    else:
        require_usable_directory(options.output)
    pseudonymizer = _create_pseudonymizer(options, manifest, job_directory)
    continued_options = explicit_options if command == "sync" or options.retry_failed else None
    load_plugins(options.plugins)
    has_saved_fields = continued_options is not None and "fields" not in continued_options
    activate_fields(saved_scope.extensions.fields if has_saved_fields else options.fields)
    plan = create_plan(options, saved_scope, pseudonymizer, continued_options)
    validate_plugins(plan, saved_scope.extensions, (*options.with_, *options.only))
    if options.pseudonymize:
        require_personal_declarations(plan.resources)
        raw_resources = {name for part in plan.parts for name in part.resources if RESOURCES[name].is_raw}
        if names := ",".join(sorted(raw_resources)):
            raise UsageError(f"Identities inside files, diffs and logs cannot be replaced. Add --without {names}.")
    if not has_token:
        require_anonymous_access(options, plan, manifest)
    return CrawlSetup(command, options, plan, pseudonymizer, continued_options, job_directory)


def require_anonymous_access(options: Options, plan: CrawlPlan, manifest: Manifest | None) -> None:
    """Raise UsageError if the token is missing and anonymous access was probably not intended."""
    if any(part.scope.is_memberships for part in plan.parts):
        raise UsageError(
            "Without a token, a crawl of gitlab.com would cover every public project. "
            "Set GITLAB_TOKEN, or name a scope with --group, --project or --projects-from."
        )
    if manifest and set(manifest.accounts) - {ANONYMOUS} and not options.anonymous:
        raise UsageError(
            f"No token is set, but {options.output} was crawled with one, so its private records could not be "
            "updated. Set GITLAB_TOKEN, or pass --anonymous to continue with the public ones."
        )


def get_key_file(options: Options) -> Path:
    return options.pseudonym_key_file or get_config_directory() / "pseudonym.key"


def _create_pseudonymizer(options: Options, manifest: Manifest | None, job_directory: Path | None) -> NullPseudonymizer:
    output, remedy = options.output, "or pass another directory as --output."
    if not options.pseudonymize:
        if manifest and manifest.pseudonyms:
            raise UsageError(
                f"{output} is pseudonymized, and must not get real identities. Add --pseudonymize, {remedy}"
            )
        return NullPseudonymizer()
    if manifest and not manifest.pseudonyms:
        raise UsageError(f"{output} already holds real identities. Omit --pseudonymize, {remedy}")
    key_file = get_key_file(options)
    for name, path in (("The pseudonym key", key_file), ("--state-dir", options.state_dir), ("JOBDIR", job_directory)):
        if path and path.resolve().is_relative_to(output.resolve()):
            raise UsageError(
                f"{name} ({path}) must be outside the output directory ({output}) with --pseudonymize, because it "
                "can be used to identify users."
            )
    pseudonymizer = Pseudonymizer(load_key(key_file, may_create=not manifest), str(options.host))
    if manifest and manifest.pseudonyms != pseudonymizer.fingerprint:
        raise UsageError(
            f"{output} was pseudonymized with another key. Pass that key as --pseudonym-key-file, {remedy}"
        )
    return pseudonymizer
