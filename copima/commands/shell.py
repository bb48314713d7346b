"""`scrapy shell`, with a shortcut that sends a GraphQL query to the configured GitLab."""

import argparse
from typing import Any

from scrapy.commands import shell

from copima.addon import build_graphql_request
from copima.commands._single_request import validate_command
from copima.exceptions import CopimaError
from copima.gitlab.http import get_error_messages, parse_json
from copima.runner import report_failure

HELP_LINE = "[s]   graphql(query, **variables) Send a query to GitLab, update local objects and return its data\n"


class Command(shell.Command):
    def run(self, args: list[str], opts: argparse.Namespace) -> None:
        assert self.settings is not None
        try:
            if validate_command(self, opts):
                super().run(args, opts)
        except CopimaError as error:
            self.exitcode = report_failure(error, self.settings, {})

    def update_vars(self, vars: dict[str, Any]) -> None:
        def send_query(query: str, /, **variables: Any) -> Any:
            """Send `query` and return its `data`, or raise CopimaError. `response` has the full response."""
            vars["fetch"](build_graphql_request(vars["crawler"], query, variables))
            if (response := vars["response"]) is None:
                raise CopimaError("A downloader middleware has ignored the request. Check ROBOTSTXT_OBEY.")
            try:
                body = parse_json(response.body)
            except ValueError:
                body = None
            if (messages := get_error_messages(body)) or not isinstance(body, dict) or "data" not in body:
                raise CopimaError(f"The query failed with HTTP {response.status}. {'; '.join(messages)}".rstrip())
            return body["data"]

        # The shell has no hook for its help text.
        console = vars["shelp"].__self__
        console.get_help = lambda: type(console).get_help(console) + HELP_LINE
        vars["graphql"] = send_query
