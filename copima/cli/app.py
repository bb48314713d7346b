"""The entry point of the copima command. Each module in commands/ adds its commands in `register_commands`.

--help imports all of those modules, so each imports slow packages inside the command function that needs them.
"""

import errno
import os
import pkgutil
import sqlite3
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, NoReturn

import typer
from typer.models import CommandInfo

from copima import __version__
from copima.cli import commands
from copima.cli.help import enable_help_panels
from copima.cli.terminal import print_message
from copima.config.catalog import OPTIONS
from copima.config.directories import NO_HOME_DIRECTORY, get_home_directory
from copima.config.secrets import looks_like_token, redact_text
from copima.exceptions import INCOMPLETE, INTERRUPTED, CopimaError, UsageError


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_message(f"copima {__version__}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Mirror everything a token can read on a GitLab instance into a directory of JSONL files."""


def build_app(command_name: str = "") -> typer.Typer:
    """Build the app with only the command `command_name`, if it is one: Typer takes 5 ms to build each command."""
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # Typer's tracebacks can print local variables, including tokens
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
    )
    for module in pkgutil.iter_modules(commands.__path__):
        # A module without register_commands() contains code that several commands share.
        if add_commands := getattr(import_module(f"{commands.__name__}.{module.name}"), "register_commands", None):
            add_commands(app)
    enable_help_panels(app)
    selected_commands = [each for each in app.registered_commands if _get_command_name(each) == command_name]
    selected_groups = [each for each in app.registered_groups if each.name == command_name]
    if selected_commands or selected_groups:
        app.registered_commands, app.registered_groups = selected_commands, selected_groups
    return app


def _get_command_name(command: CommandInfo) -> str:
    return command.name or getattr(command.callback, "__name__", "")


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    with suppress(OSError):  # stderr can be on the disk that is full
        print_message("Error: " + " ".join(redact_text(message).splitlines()), err=True)
    sys.exit(exit_code)


def _reject_secret_arguments(arguments: list[str]) -> None:
    """Raise UsageError if an argument is a secret. This runs before the parser, whose errors would print the secret."""
    secret_flags = {option.flag: option.primary_variable for option in OPTIONS.values() if option.secret}
    for argument in arguments:
        variable = secret_flags.get(argument.partition("=")[0])
        if variable or looks_like_token(argument):
            remedy = f"Set the environment variable {variable or 'GITLAB_TOKEN'}"
            raise UsageError(f"Secrets are not accepted as arguments, because other users can read them. {remedy}.")


def _flush_stdout() -> None:
    """Raise a pending write error now. At interpreter shutdown it would print a traceback and exit with 120."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _describe_os_error(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if get_home_directory() == NO_HOME_DIRECTORY and str(error.filename).startswith(str(NO_HOME_DIRECTORY)):
        remedy = "Set HOME, or XDG_CONFIG_HOME and XDG_DATA_HOME, to a writable directory"
        return f"This command stores per-user data, but there is no accessible home directory. {remedy}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}. Free some disk space, and run the command again."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{cause}. Check the owner and the permissions."
    return f"{cause}."


def main() -> None:
    try:
        _reject_secret_arguments(sys.argv[1:])
        if "--install-completion" in sys.argv and get_home_directory() == NO_HOME_DIRECTORY:
            raise UsageError("--install-completion needs a home directory. Set HOME, or use --show-completion.")
        try:
            build_app("".join(sys.argv[1:2]))()
        finally:
            _flush_stdout()
    except CopimaError as error:
        _exit_with_error(str(error), error.exit_code)
    except BrokenPipeError:  # the reader has exited, as in `copima query … | head`
        sys.exit(INCOMPLETE)
    except OSError as error:
        _exit_with_error(_describe_os_error(error), INCOMPLETE)
    except sqlite3.OperationalError as error:
        _exit_with_error(f"Cannot use the state directory: {error}. Check its free space and permissions.", INCOMPLETE)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
