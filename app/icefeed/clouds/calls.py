"""What calls to Google and Azure share: a pool of connections, and our errors for failures."""

import re
from dataclasses import dataclass
from typing import Literal, TypeVar

from requests import Session
from requests.adapters import HTTPAdapter

from icefeed.errors import (
    AccessDenied,
    FileDeleted,
    FileDenied,
    FileOverwritten,
    IcefeedError,
    NoBucket,
    TransientError,
)

Resource = Literal["object", "bucket", "queue"]

_S = TypeVar("_S", bound=Session)
_MOST_CONNECTIONS = 64
_URL_QUERY = re.compile(r"\?\S+")  # It may hold a signature.


def pooled(session: _S) -> _S:
    """Gives the session enough connections for many threads, and returns it."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=_MOST_CONNECTIONS))
    return session


@dataclass(frozen=True)
class Call:
    """Describes one call to a service, in order to word the error if it fails."""

    service: str
    """The service's name in the metrics."""
    verb: str
    """What was tried, to complete "Cannot ... URL"."""
    url: str
    role: str
    """The role to grant if the call is denied."""
    on: Resource = "object"
    """What is missing if the service answers 404."""

    def transient_error(self, cause: object) -> TransientError:
        return TransientError(self._cannot(cause), self.service)

    def credentials_error(self, cause: object, remedy: str) -> IcefeedError:
        return IcefeedError(f"{self._cannot(cause)} {remedy}")

    def error_for_status(
        self, status: int, detail: str, *, lacks_bucket: bool = False
    ) -> IcefeedError:
        """Returns our error for an HTTP status. `detail` is the service's own explanation."""
        if status in (408, 429, 499) or status >= 500:
            return self.transient_error(f"the service answered {status}")
        if self.on == "object" and status in (404, 412, 416) and not lacks_bucket:
            return FileDeleted() if status == 404 else FileOverwritten()
        error_type = IcefeedError
        if status == 404:
            if self.on == "queue":
                cause = "the queue does not exist"
            else:
                error_type = NoBucket
                cause = "the bucket does not exist"
            remedy = "Check its name and endpoint."
        elif status in (401, 403):
            error_type = AccessDenied
            cause = f"access is denied ({_brief(detail)})"
            remedy = f"Grant {self.role}."
        else:
            cause = f"the service answered {status} ({_brief(detail)})"
            remedy = "Check the credentials, the endpoint and the encryption key."
        message = f"{self._cannot(cause)} {remedy}"
        return FileDenied(message) if self.verb == "read" else error_type(message)

    def _cannot(self, cause: object) -> str:
        return f"Cannot {self.verb} {self.url}: {_brief(cause)}."


def _brief(cause: object) -> str:
    """Returns the first line of the cause, without the query of any URL in it."""
    return _URL_QUERY.sub("", str(cause).partition("\n")[0]).rstrip(". ")
