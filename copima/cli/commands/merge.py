"""copima merge: one mirror from the shards of a crawl."""

from pathlib import Path
from typing import Annotated, Any

import typer

from copima.cli.flags import add_option_flags, load_config
from copima.cli.terminal import print_message
from copima.exceptions import COMPLETE, INCOMPLETE

ShardDirectories = Annotated[
    list[Path],
    typer.Argument(metavar="SHARD...", help="The shards' output directories, or a directory that contains them."),
]


@add_option_flags("output.directory", "state_dir", "pseudonym_key_file")
def merge(directories: ShardDirectories, flags: dict[str, Any]) -> None:
    """Merge the shards of a crawl into a new mirror. The shards are not modified."""
    from copima.cluster.merge import merge_shards
    from copima.reporting.summary import format_summary
    from copima.steps.setup import get_key_file

    options = load_config(flags).options
    roots = [path.expanduser() for path in directories]
    result = merge_shards(roots, options.output, options.state_dir, get_key_file(options))
    for line in (*result.warnings, *format_summary(result.mirror, None)):
        print_message(line, err=True)
    raise typer.Exit(INCOMPLETE if result.mirror.has_failures else COMPLETE)


def register_commands(app: typer.Typer) -> None:
    app.command()(merge)
