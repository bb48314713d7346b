"""The validated parameters of one run."""

from dataclasses import dataclass, replace
from typing import Self

from copima.config import values
from copima.config.options import Options
from copima.exceptions import UsageError
from copima.planning.scope import Scope
from copima.portal.github_search import build_search_queries
from copima.portal.output import PortalOutput


@dataclass(frozen=True)
class PortalPlan:
    output: PortalOutput
    gitlab_scope: Scope | None
    github_queries: list[str]

    @classmethod
    def from_options(cls, options: Options, output_path: str) -> Self:
        """Validate the options before any request is sent. `output_path` is the value of --to."""
        if not options.host and not options.github:
            raise UsageError("No server is set. Pass a GitLab with --host, a GitHub with --github, or both.")
        if options.host == options.github:
            raise UsageError("--host and --github have the same value. --host is only for a GitLab.")
        if options.github and not options.github_token:
            raise UsageError("GitHub's GraphQL API requires a token. Set GITHUB_TOKEN.")
        if not options.topic:
            raise UsageError("The list of topics is empty. Pass at least one with --topic.")
        if not output_path.strip():
            raise UsageError("--to is empty. Pass a file such as repos.json, or omit the option.")
        try:
            path = values.parse_path(output_path)
        except ValueError as error:
            raise UsageError(f"--to {error}.") from None
        return cls(
            PortalOutput(path, is_directory=output_path.endswith(("/", "\\"))),
            Scope.from_options(replace(options, shard=None)) if options.host else None,
            build_search_queries(options) if options.github else [],
        )
