"""Credentials for Azure's services, and their failures as ours."""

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

_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
_REMEDY = (
    "Set AZURE_STORAGE_KEY to the account's key, or give this machine an identity that may use it."
)


def connection_to(account: str) -> dict[str, str]:
    """What the connection string says, unless it is another account's. Names are in lower case."""
    try:
        parts = dict(parse_connection_string(text)) if (text := os.getenv(_CONNECTION)) else {}
    except ValueError:
        raise ConfigError(f"{_CONNECTION} is not one. Copy it from the portal again.") from None
    return parts if parts.get("accountname", account) == account else {}


def client_options(access: AzureAccess, account: str) -> dict[str, Any]:
    connection = connection_to(account)
    key = dict(access.keys).get(account) or connection.get("accountkey")
    token = None if key else connection.get("sharedaccesssignature")
    if not (key or token):
        key, token = os.getenv("AZURE_STORAGE_KEY"), os.getenv("AZURE_STORAGE_SAS_TOKEN")
    hide_secrets({"secret": key or "", "token": token or ""})
    credential = {"account_name": account, "account_key": key} if key else token or _identity()
    return {"credential": credential, "session": pooled(Session()), **RETRY}


@cache
def _identity() -> Any:
    from azure.identity import DefaultAzureCredential

    return DefaultAzureCredential()


@contextmanager
def translated(call: Call) -> Iterator[None]:
    try:
        yield
    except exceptions.AzureError as error:
        status, code = getattr(error, "status_code", None) or 0, code_of(error)
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            raise BrokenFile(
                "the blob is archived; rehydrate it, then run `icefeed retry`"
            ) from None
        if status >= 400:
            raise call.refused(status, code, code == "ContainerNotFound") from error
        if isinstance(error, exceptions.ClientAuthenticationError):
            raise call.without_credentials(error, _REMEDY) from error
        raise call.passing(error) from error


def code_of(error: Exception) -> str:
    code = getattr(error, "error_code", None)
    return str(getattr(code, "value", code))
