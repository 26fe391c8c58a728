"""Opens a catalog with pyiceberg, by the properties that Iceberg's Java library takes."""

import re
from collections.abc import Mapping
from typing import Any

from pyiceberg.catalog import Catalog as Client
from pyiceberg.io import PY_IO_IMPL, FileIO

from icefeed.engines.iceberg.applying import ApplyingCatalog
from icefeed.engines.iceberg.avro import add_snappy
from icefeed.engines.iceberg.failures import translated
from icefeed.engines.iceberg.file_io import StoreIO
from icefeed.errors import NeedsSpark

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
