"""Credentials for Google's services, and their failures as ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import google.auth
from google.api_core.exceptions import Aborted, GoogleAPICallError, RetryError
from google.auth import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage.exceptions import DataCorruption
from google.oauth2.credentials import Credentials
from requests import RequestException
from urllib3.exceptions import HTTPError

from icefeed.clouds.calls import Call
from icefeed.clouds.gcs.access import GcsAccess

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_PASSING = (RetryError, RequestException, HTTPError, DataCorruption, exceptions.TransportError)
_REMEDY = "Set GOOGLE_APPLICATION_CREDENTIALS, or give this machine a service account."


@lru_cache(maxsize=16)
def credentials_of(access: GcsAccess) -> Any:
    if access.is_anonymous:
        return AnonymousCredentials()
    if access.token:
        return Credentials(access.token)
    if access.key_file:
        return google.auth.load_credentials_from_file(access.key_file, _SCOPES)[0]
    return google.auth.default(_SCOPES)[0]


@contextmanager
def translated(call: Call, access: GcsAccess) -> Iterator[None]:
    try:
        yield
    except Aborted as error:  # Its status is 409, but Pub/Sub's own client tries again.
        raise call.passing("the service aborted the call") from error
    except GoogleAPICallError as error:
        said = str(error.message).split(": ", 1)[-1]  # It starts with the request.
        raise call.refused(error.code or 500, said, "bucket does not exist" in said) from error
    except _PASSING as error:
        raise call.passing(getattr(error, "cause", error)) from error
    except exceptions.GoogleAuthError as error:
        if error.retryable or access.token:  # The catalog hands out a new one.
            raise call.passing(error) from error
        raise call.without_credentials(error, _REMEDY) from error
