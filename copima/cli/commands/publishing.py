"""copima publish: a data set that holds only public records."""

from pathlib import Path
from typing import Annotated, Any

import typer

from copima.cli.flags import add_option_flags, expand_path_flag, load_config
from copima.cli.terminal import print_message
from copima.exceptions import UsageError


@add_option_flags("output.directory", "state_dir", "pseudonym_key_file")
def publish(
    flags: dict[str, Any],
    destination: Annotated[Path, typer.Option("--to", metavar="DIR", help="A new or empty directory.")],
    is_pseudonymized: Annotated[
        bool, typer.Option("--pseudonymize/--no-pseudonymize", help="Replace users with pseudonyms.")
    ] = True,
    omissions_file: Annotated[
        Path | None, typer.Option("--omissions", metavar="FILE", help="List what is omitted in each area, as JSONL.")
    ] = None,
) -> None:
    """Build a pseudonymized data set of what an anonymous visitor could read."""
    from copima.publishing.dataset import publish_mirror
    from copima.publishing.report import encode_omissions, format_summary
    from copima.steps.setup import get_key_file
    from copima.utils import filesystem

    options, destination = load_config(flags).options, expand_path_flag("--to", destination)
    if omissions_file:
        omissions_file = expand_path_flag("--omissions", omissions_file)
        if omissions_file.resolve().is_relative_to(destination.resolve()):
            raise UsageError(f"--omissions names private projects, so it must be outside {destination}.")
        if filesystem.get_stat(omissions_file) or not omissions_file.parent.is_dir():
            raise UsageError(f"--omissions: {omissions_file} exists, or its directory does not. Pass a new file.")
    key_file = get_key_file(options) if is_pseudonymized else None
    publication = publish_mirror(options.output, options.state_dir, destination, key_file)
    if omissions_file:
        filesystem.replace_file(omissions_file, encode_omissions(publication))
    for line in format_summary(publication, destination):
        print_message(line)


def register_commands(app: typer.Typer) -> None:
    app.command()(publish)
