"""Opens a catalog with pyiceberg, by the properties that Java takes, and translates its errors."""

import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from pyiceberg import exceptions
from pyiceberg.catalog import Catalog as Client
from pyiceberg.io import PY_IO_IMPL, FileIO

from icefeed.engines.iceberg.applying import ApplyingCatalog
from icefeed.engines.iceberg.avro import add_snappy
from icefeed.engines.iceberg.failures import is_transient
from icefeed.engines.iceberg.file_io import StoreIO
from icefeed.errors import AccessDenied, IcefeedError, NeedsSpark, TransientError

_OWN_IO = {PY_IO_IMPL: f"{StoreIO.__module__}.{StoreIO.__name__}"}
_KINDS = {
    "org.apache.iceberg.rest.RESTCatalog": "rest",
    "org.apache.iceberg.aws.glue.GlueCatalog": "glue",
    "org.apache.iceberg.jdbc.JdbcCatalog": "jdbc",
}
# Any other might change what Java does, and pyiceberg would pass over it.
_UNDERSTOOD = re.compile(
    r"type|uri|warehouse|prefix|catalog-impl|io-impl|default-namespace|clients|cache[.-].*"
    r"|jdbc\.schema-version|token|credential|scope|audience|resource|oauth2-server-uri|header\..*"
    r"|rest\.(sigv4-enabled|signing-name|signing-region)|(s3|gcs)\..*|client\.region|http-client\..*"
    r"|glue\.(id|endpoint|skip-archive|skip-name-validation)"
)


class _WithOwnFiles(ApplyingCatalog):
    def _load_file_io(self, properties: Any = None, location: str | None = None) -> FileIO:
        """Reaches files through icefeed's stores, though a table's properties name another way."""
        return super()._load_file_io({**(properties or {}), **_OWN_IO}, location)


def open_client(name: str, properties: Mapping[str, str]) -> Client:
    """Raises NeedsSpark for a catalog that pyiceberg would not treat as Java does."""
    implementation = properties.get("catalog-impl")
    kind = (
        _KINDS.get(implementation, implementation)
        if implementation
        else properties.get("type", "hive")
    )
    for key in (key for key in properties if not _UNDERSTOOD.fullmatch(key)):
        raise NeedsSpark(f"the catalog {name} sets {key}")
    if not properties.get("io-impl", "org.apache.iceberg.").startswith("org.apache.iceberg."):
        raise NeedsSpark(f"the catalog {name} has an io-impl of its own")
    add_snappy()
    options = {**properties, **_OWN_IO}
    with translated(f"open the catalog {name}"):
        if kind == "rest":
            from icefeed.engines.iceberg.rest import RestClient

            return RestClient(name, **options)
        if kind == "glue":
            from pyiceberg.catalog.glue import GlueCatalog

            class Glue(_WithOwnFiles, GlueCatalog):
                pass

            return Glue(name, None, **options)
        if kind == "jdbc" and (
            file := re.fullmatch(
                r"jdbc:sqlite:(.*?)(?:\?[^?/]*?(?:busy_timeout=(\d+))?)?", options.get("uri", "")
            )
        ):
            from icefeed.engines.iceberg.sqlite import SqliteCatalog

            class Embedded(_WithOwnFiles, SqliteCatalog):
                pass

            return Embedded(name, file[1], int(file[2] or 3000) / 1000, options)
    raise NeedsSpark(f"the catalog {name} is of the type {kind}")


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
