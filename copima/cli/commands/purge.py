"""copima purge: erases records, users and text from a mirror."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from copima.cli.flags import add_option_flags, expand_path_flag, load_config
from copima.cli.terminal import is_interactive, print_message
from copima.exceptions import UsageError

if TYPE_CHECKING:
    from copima.privacy.purge.targets import PurgePlan

MAX_LISTED_ITEMS, MAX_TEXT_FILE_SIZE = 20, 100_000
OUTSIDE_COPIES = (
    "GitLab itself. Delete the data there too, and revoke a leaked secret.",
    "Warehouses. Run `copima load` again for each destination, which deletes it.",
    "Sites, reports, exports and published data sets. Build them again, and replace the copies that you have shared.",
    "Backups, shards and other copies of the mirror, and the caches of other users who have queried it.",
    "Feeds, logs, a JOBDIR of your own, and whatever your hooks, pipelines and consumers of `copima changes` store.",
)


@add_option_flags("output.directory", "state_dir", "pseudonym_key_file")
def purge(
    flags: dict[str, Any],
    references: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECORD]...",
            help="acme/app#12, acme/app@SHA, a URL, a global id, PATH:RESOURCE:KEY, or a group or project.",
        ),
    ] = None,
    users: Annotated[
        list[str] | None,
        typer.Option("--user", metavar="NAME", help="Erase a user (a username or an address) and their own projects."),
    ] = None,
    includes_contributions: Annotated[
        bool, typer.Option("--contributions", help="Also delete that user's issues, merge requests and comments.")
    ] = False,
    erases_words: Annotated[
        bool, typer.Option("--in-prose", help="Also erase that username in prose, where it could be a common word.")
    ] = False,
    text_file: Annotated[
        Path | None,
        typer.Option("--text-from", metavar="FILE", help="Erase each line of FILE, or of stdin for -, everywhere."),
    ] = None,
    is_history_only: Annotated[
        bool, typer.Option("--history-only", help="Delete only the earlier versions of RECORD.")
    ] = False,
    is_dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation at a terminal.")] = False,
) -> None:
    """Erase a record, a user or a secret from the mirror, permanently. Later syncs do not restore it."""
    from copima.privacy.purge import command
    from copima.privacy.purge.log import read_purges
    from copima.privacy.purge.targets import PurgeRequest
    from copima.steps.setup import get_key_file

    options = load_config(flags).options
    secrets = _read_secrets(text_file) if text_file else []
    if (includes_contributions or erases_words) and not users:
        raise UsageError("--contributions and --in-prose have no effect without --user. Add --user NAME.")
    if is_history_only and (users or secrets):
        raise UsageError("--history-only applies to records, groups and projects. Omit --user and --text-from.")
    request = PurgeRequest(
        references or (), users or (), secrets, includes_contributions, erases_words, is_history_only
    )
    arguments, is_empty = (
        (options.output, options.state_dir, get_key_file(options)),
        not (references or users or secrets),
    )
    if is_empty and not read_purges(options.output)[1]:
        raise UsageError("Nothing is named. Pass a record such as acme/app#12, --user NAME or --text-from FILE.")
    if is_dry_run:
        _print_plan(command.plan_purge(*arguments, request))
        print_message("This was a dry run, so nothing was changed.")
        return

    def confirm_plan(plan: PurgePlan) -> None:
        _print_plan(plan)
        if is_interactive() and not is_confirmed:
            typer.confirm("This cannot be undone. Continue?", abort=True)

    plan = command.purge_mirror(*arguments, None if is_empty else request, confirm_plan)
    print_message("The purge is complete. It cannot reach these copies:")
    remaining = list(command.find_remaining_copies(options.output, options.state_dir, plan)) if plan else []
    _print_items([f"{options.output / name} {reason}." for name, reason in remaining])
    _print_items(list(OUTSIDE_COPIES))


def _read_secrets(path: Path) -> list[str]:
    try:
        if str(path) == "-":
            content = sys.stdin.buffer.read(MAX_TEXT_FILE_SIZE + 1)
        else:
            with expand_path_flag("--text-from", path).open("rb") as file:
                content = file.read(MAX_TEXT_FILE_SIZE + 1)
        if len(content) > MAX_TEXT_FILE_SIZE:
            raise UsageError(f"--text-from: {path} is larger than {MAX_TEXT_FILE_SIZE:,} bytes. Split it.")
        secrets = [line.strip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise UsageError(f"--text-from: cannot read {path} ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"--text-from: {path} is not UTF-8 text. Save it as UTF-8, with one text per line.") from None
    if not secrets:
        raise UsageError(f"--text-from: {path} is empty. Write one text per line.")
    return secrets


def _print_plan(plan: PurgePlan) -> None:
    def format_counts(counts: Counter[str]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in (+counts).most_common()) or "none"

    if plan.area_paths:
        print_message("Groups and projects to delete:")
        _print_items(sorted(plan.area_paths))
    if plan.identities:
        print_message(f"Names and addresses to erase: {', '.join(sorted(plan.identities))}")
    if any(phrase.kind == "username" for phrase in plan.purge.phrases):
        print_message("A username that could be a common word stays in prose, unless you add --in-prose.")
    print_message(f"Records to delete: {format_counts(plan.deleted_counts)}")
    print_message(f"Records to edit: {format_counts(plan.edited_counts)}")


def _print_items(items: list[str]) -> None:
    for item in items[:MAX_LISTED_ITEMS]:
        print_message(f"  - {item}")
    if len(items) > MAX_LISTED_ITEMS:
        print_message(f"  - and {len(items) - MAX_LISTED_ITEMS:,} more")


def register_commands(app: typer.Typer) -> None:
    app.command()(purge)
