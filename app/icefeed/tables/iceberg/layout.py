"""Decides whether Python can write a table's files, and tells it how."""

from collections.abc import Iterator, Mapping
from itertools import islice

from icefeed.config.schemes import cloud_of
from icefeed.errors import NeedsSpark
from icefeed.extras import lacking
from icefeed.schema.types import DOUBLE, FLOAT, UUID, Field, Scalar, Struct, Type, children, walk
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import CODECS
from icefeed.storage.files import is_local
from icefeed.storage.store import Stores
from icefeed.tables.staged import TableInfo

_TRANSFORMS = {"identity", "void", "year", "month", "day", "hour", "bucket", "truncate"}
_NEEDS_JVM = ("write.location-provider.impl", "encryption.key-id")
_METRICS = "write.metadata.metrics"


def layout_of(
    info: TableInfo, properties: Mapping[str, str], location: str, data_folder: str, stores: Stores
) -> TableLayout:
    """Raises NeedsSpark."""
    check_writable(info, properties)
    check_place(data_folder)
    return TableLayout(
        info.schema,
        info.spec_id,
        info.partitions,
        {k: v for k, v in properties.items() if k.startswith(("write.", "parquet."))},
        _metrics_modes(info.schema, properties),
        data_folder.rstrip("/") + "/",
        stores(data_folder),
        "" if data_folder.startswith(location) else "/".join([*location.split("/")[-2:], ""]),
    )


def is_reachable(url: str) -> bool:
    cloud = cloud_of(url)
    return is_local(url) or cloud == "s3" or (cloud == "gcs" and not lacking("gcs"))


def check_place(url: str) -> None:
    if not is_reachable(url):
        raise NeedsSpark("the table is not in a local folder, on S3, or on GCS with the extra gcs")


def check_writable(info: TableInfo, properties: Mapping[str, str]) -> None:
    types = {path[-1].id: path[-1].type for path in walk(info.schema)}
    if properties.get("write.format.default", "parquet").lower() != "parquet":
        raise NeedsSpark("the table's files are not Parquet")
    if properties.get("write.parquet.compression-codec", "gzip").lower() not in CODECS:
        raise NeedsSpark("of the table's compression codec")
    for key in properties.keys() & _NEEDS_JVM:
        raise NeedsSpark(f"the table sets {key}")
    if UUID in types.values():
        raise NeedsSpark("the table has a uuid column")
    for field in info.partitions:
        is_unfit = field.transform != "void" and types.get(field.source_id) in (FLOAT, DOUBLE, None)
        if is_unfit or field.transform not in _TRANSFORMS:
            raise NeedsSpark(f"of the table's partition field {field.name}")


def _metrics_modes(schema: Struct, properties: Mapping[str, str]) -> dict[int, str]:
    """As in Java: unless the table names a default, only so many columns have statistics."""
    default = properties.get(f"{_METRICS}.default")
    most = None if default else int(properties.get(f"{_METRICS}.max-inferred-column-defaults", 100))
    first = {field.id for field in islice(_outermost_first(schema), most)}
    modes = {}
    for path in (path for path in walk(schema) if isinstance(path[-1].type, Scalar)):
        own = properties.get(f"{_METRICS}.column.{'.'.join(field.name for field in path)}")
        mode = own or ((default or "truncate(16)") if path[-1].id in first else "none")
        modes[path[-1].id or 0] = mode.lower()
    return modes


def _outermost_first(type_: Type) -> Iterator[Field]:
    yield from (field for field in children(type_) if isinstance(field.type, Scalar))
    for field in children(type_):
        yield from _outermost_first(field.type)
