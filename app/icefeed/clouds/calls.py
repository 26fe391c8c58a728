"""What calls to Google's and Azure's services share: connections, and failures as ours."""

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

_S = TypeVar("_S", bound=Session)
_MOST_CONNECTIONS = 64
_QUERY = re.compile(r"\?\S+")  # It may hold a signature.


def pooled(session: _S) -> _S:
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=_MOST_CONNECTIONS))
    return session


@dataclass(frozen=True)
class Call:
    service: str
    verb: str
    url: str
    role: str
    """That which allows it."""
    on: Literal["object", "bucket", "queue"] = "object"

    def passing(self, cause: object) -> TransientError:
        return TransientError(self._cannot(cause), self.service)

    def without_credentials(self, cause: object, remedy: str) -> IcefeedError:
        return IcefeedError(f"{self._cannot(cause)} {remedy}")

    def refused(self, status: int, said: str, lacks_bucket: bool = False) -> IcefeedError:
        if status in (408, 429, 499) or status >= 500:
            return self.passing(f"the service answered {status}")
        if self.on == "object" and status in (404, 412, 416) and not lacks_bucket:
            return FileDeleted() if status == 404 else FileOverwritten()
        kind = IcefeedError
        if status == 404:
            what, kind = ("queue", kind) if self.on == "queue" else ("bucket", NoBucket)
            message = f"{self._cannot(f'the {what} does not exist')} Check its name and endpoint."
        elif status in (401, 403):
            kind = AccessDenied
            message = f"{self._cannot(f'access is denied ({_brief(said)})')} Grant {self.role}."
        else:
            message = f"{self._cannot(f'the service answered {status} ({_brief(said)})')} Check "
            message += "the credentials, the endpoint and the encryption key."
        return FileDenied(message) if self.verb == "read" else kind(message)

    def _cannot(self, cause: object) -> str:
        return f"Cannot {self.verb} {self.url}: {_brief(cause)}."


def _brief(cause: object) -> str:
    return _QUERY.sub("", str(cause).partition("\n")[0]).rstrip(". ")
