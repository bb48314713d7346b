"""Errors that are shown to the user as one message, with no traceback."""

COMPLETE, INCOMPLETE, USAGE, INTERRUPTED = 0, 1, 2, 130


class CopimaError(Exception):
    """The base error. Its message states the cause and the remedy."""

    exit_code = INCOMPLETE


class UsageError(CopimaError):
    """An invalid option, file, host or credential, which a retry cannot fix."""

    exit_code = USAGE
