"""Credentials for Azure's services, and our errors for their failures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from azure.core import exceptions
from azure.core.utils import parse_connection_string
from requests import Session

from icefeed.clouds.azure.access import AzureAccess
from icefeed.clouds.calls import Call, pooled
from icefeed.errors import BrokenFile, ConfigError
from icefeed.logs import hide_secrets

RETRY = {"retry_total": 3, "initial_backoff": 1, "increment_base": 2, "random_jitter_range": 1}

_CONNECTION_VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
_CREDENTIALS_REMEDY = (
    "Set AZURE_STORAGE_KEY to the account's key, or give this machine an identity that may use it."
)


def connection_string_parts(account: str) -> dict[str, str]:
    """Returns the parts of the environment's connection string, by their names in lower case.

    There are none if it is not set, or is another account's.
    """
    text = os.getenv(_CONNECTION_VARIABLE)
    if not text:
        return {}
    try:
        parts = dict(parse_connection_string(text))
    except ValueError:
        raise ConfigError(
            f"{_CONNECTION_VARIABLE} is not one. Copy it from the portal again."
        ) from None
    return parts if parts.get("accountname", account) == account else {}


def client_options(access: AzureAccess, account: str) -> dict[str, Any]:
    """Returns the keyword arguments for a client of this account.

    The credential is the first of: Spark's key for the account, the connection string's key or
    token, AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN, and the machine's identity.
    """
    connection = connection_string_parts(account)
    key = dict(access.keys).get(account) or connection.get("accountkey")
    token = None if key else connection.get("sharedaccesssignature")
    if not (key or token):
        key = os.getenv("AZURE_STORAGE_KEY")
        token = os.getenv("AZURE_STORAGE_SAS_TOKEN")
    hide_secrets({"secret": key or "", "token": token or ""})
    credential = {"account_name": account, "account_key": key} if key else token or _identity()
    return {"credential": credential, "session": pooled(Session()), **RETRY}


@cache
def _identity() -> Any:
    from azure.identity import DefaultAzureCredential

    return DefaultAzureCredential()


@contextmanager
def translating_errors(call: Call) -> Iterator[None]:
    """Turns the SDK's exceptions into our errors."""
    try:
        yield
    except exceptions.AzureError as error:
        status = getattr(error, "status_code", None) or 0
        code = error_code(error)
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            raise BrokenFile(
                "the blob is archived; rehydrate it, then run `icefeed retry`"
            ) from None
        if status >= 400:
            raise call.error_for_status(
                status, code, lacks_bucket=code == "ContainerNotFound"
            ) from error
        if isinstance(error, exceptions.ClientAuthenticationError):
            raise call.credentials_error(error, _CREDENTIALS_REMEDY) from error
        raise call.transient_error(error) from error


def error_code(error: Exception) -> str:
    """Returns Azure's name for the error, which the SDK gives as text or as an enum."""
    code = getattr(error, "error_code", None)
    return str(getattr(code, "value", code))
