"""Errors of requests that received no HTTP response."""

from copima.exceptions import UsageError


class NetworkError(UsageError):
    """`summary` names the cause in a few words, for a log line or a gap. The message adds the URL and the remedy."""

    def __init__(self, message: str, summary: str, *, is_permanent: bool = False, is_timeout: bool = False) -> None:
        super().__init__(message)
        self.summary = summary
        # True if the cause is probably the configuration, so that a retry is unlikely to succeed.
        self.is_permanent = is_permanent
        self.is_timeout = is_timeout


class RequestNotSentError(NetworkError):
    """The request did not reach the server."""


class TlsError(RequestNotSentError):
    """A certificate could not be loaded or verified, or the server rejected the client certificate."""

    def __init__(self, message: str, summary: str) -> None:
        super().__init__(message, summary, is_permanent=True)


class NoResponseError(NetworkError):
    """The request was sent, so the server may have processed it."""
