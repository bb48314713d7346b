"""`scrapy fetch`, which also exits with 1 if there is no response."""

import argparse

from scrapy.commands import fetch
from scrapy.http import Response

from copima.commands._single_request import validate_command
from copima.exceptions import COMPLETE, INCOMPLETE


class Command(fetch.Command):
    def run(self, args: list[str], opts: argparse.Namespace) -> None:
        self.exitcode = INCOMPLETE
        if validate_command(self, opts):
            super().run(args, opts)

    def _print_response(self, response: Response, opts: argparse.Namespace) -> None:
        super()._print_response(response, opts)
        self.exitcode = COMPLETE
