"""Turns the errors of a request to a catalog into icefeed's, which say whether retrying helps."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import requests
from pyiceberg import exceptions

from icefeed.errors import AccessDenied, IcefeedError, TransientError

_TRANSIENT_STATUSES = {408, 419, 429, 500, 502, 503, 504}


@contextmanager
def translated(attempt: str) -> Iterator[None]:
    """`attempt` completes "Cannot ...". pyiceberg lets the errors of its libraries through."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "orig", error)
        said = f"Cannot {attempt}: {str(cause).partition(chr(10))[0].rstrip('.')}."
        if type(error).__module__.startswith("botocore"):
            from icefeed.clouds.aws import clients

            with clients.translated(attempt, "glue:GetTable, CreateTable and UpdateTable"):
                raise
        if getattr(cause, "sqlite_errorcode", 0) & 0xFF in (
            sqlite3.SQLITE_BUSY,
            sqlite3.SQLITE_LOCKED,
        ):
            raise TransientError(
                f"Cannot {attempt}: another process, perhaps a frozen one, has locked catalog.db."
            ) from error
        if is_transient(error):
            raise TransientError(said) from error
        if isinstance(
            error, exceptions.UnauthorizedError | exceptions.ForbiddenError | exceptions.OAuthError
        ):
            raise AccessDenied(
                f"{said} Check the catalog's credentials, and what they may do."
            ) from error
        if isinstance(cause, exceptions.RESTError | requests.RequestException | sqlite3.Error):
            raise IcefeedError(f"{said} Check the catalog's settings.") from error
        raise


def is_transient(error: Exception) -> bool:
    """Whether trying again may help. pyiceberg raises its own errors from those of `requests`."""
    for refusal in (error, error.__cause__):
        if isinstance(refusal, requests.HTTPError) and refusal.response is not None:
            return refusal.response.status_code in _TRANSIENT_STATUSES
    lost = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
    return isinstance(error, lost) and not isinstance(error, requests.exceptions.SSLError)
