"""Turns the errors of a request to a catalog into icefeed's, which say whether retrying helps."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from pyiceberg import exceptions

from icefeed.errors import AccessDenied, IcefeedError, TransientError

_TRANSIENT_STATUSES = {408, 419, 429, 500, 502, 503, 504}


@contextmanager
def translated(
    attempt: str, glue_permissions: str = "glue:GetTable, CreateTable and UpdateTable"
) -> Iterator[None]:
    """Raises icefeed's own errors for those of pyiceberg, and of the libraries that it uses.

    `attempt` completes "Cannot ...". An error that is not recognised passes through.
    """
    try:
        yield
    except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
        raise
    except Exception as error:
        import requests  # It is slow to import, and most runs meet no error.

        first_line = str(error).partition("\n")[0]
        message = f"Cannot {attempt}: {first_line.rstrip('.')}."
        if type(error).__module__.startswith("botocore"):
            from icefeed.clouds.aws import clients

            with clients.translating_errors(attempt, glue_permissions):
                raise
        if _is_locked(error):
            raise TransientError(
                f"Cannot {attempt}: another process, perhaps a frozen one, has locked catalog.db."
            ) from error
        if is_transient(error):
            raise TransientError(message) from error
        if isinstance(
            error, exceptions.UnauthorizedError | exceptions.ForbiddenError | exceptions.OAuthError
        ):
            raise AccessDenied(
                f"{message} Check the catalog's credentials, and what they may do."
            ) from error
        if isinstance(error, exceptions.RESTError | requests.RequestException | sqlite3.Error):
            raise IcefeedError(f"{message} Check the catalog's settings.") from error
        raise


def _is_locked(error: object) -> bool:
    """Whether SQLite has met another's lock. The low byte of its code is the kind of error."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def is_transient(error: Exception) -> bool:
    """Whether trying again may help. pyiceberg raises its own errors from those of `requests`."""
    import requests

    for refusal in (error, error.__cause__):
        if isinstance(refusal, requests.HTTPError) and refusal.response is not None:
            return refusal.response.status_code in _TRANSIENT_STATUSES
    lost = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
    return isinstance(error, lost) and not isinstance(error, requests.exceptions.SSLError)
