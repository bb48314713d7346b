"""`scrapy parse`, with copima's error messages."""

import argparse

from scrapy.commands import parse

from copima.commands._single_request import validate_command


class Command(parse.Command):
    def run(self, args: list[str], opts: argparse.Namespace) -> None:
        if validate_command(self, opts):
            super().run(args, opts)
