"""Decides whether Python can write a table's files, and tells it how."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

import pyarrow as pa

from icefeed.config.schemes import cloud_of
from icefeed.errors import NeedsSpark
from icefeed.extras import lacking
from icefeed.schema.types import DOUBLE, FLOAT, UUID, Field, Scalar, Struct, Type, children, walk
from icefeed.storage.files import is_local
from icefeed.storage.store import Stores
from icefeed.tables.iceberg.table import tag_of
from icefeed.tables.staged import TableInfo
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import CODECS, CODECS_WITHOUT_LEVELS

_TRANSFORMS = {"identity", "void", "year", "month", "day", "hour", "bucket", "truncate"}
_NEEDS_JVM = ("write.location-provider.impl", "encryption.key-id")
_METRICS = "write.metadata.metrics"
_POSITIVE = r"0*[1-9]\d{0,17}"
_WRITER_PROPERTIES = {
    r"write\.target-file-size-bytes": _POSITIVE,
    r"write\.parquet\.((row-group|page|dict)-size-bytes|page-row-limit)": _POSITIVE,
    r"write\.parquet\.compression-level": r"-?\d+",
    r"write\.parquet\.bloom-filter-ndv\.column\..*": r"0*[1-9]\d{0,8}",
    r"write\.parquet\.bloom-filter-fpp\.column\..*": r"0?\.0*[1-9]\d*|[1-9](\.\d+)?e-0*[1-9]\d?",
    r"write\.metadata\.metrics\.max-inferred-column-defaults": r"\d{1,9}",
    r"write\.metadata\.metrics\.(default|column\..*)": rf"none|counts|full|truncate\({_POSITIVE}\)",
}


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
        tag_of(location, properties),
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
    check_values(properties, _WRITER_PROPERTIES)
    _check_compression(properties)
    for key in properties.keys() & _NEEDS_JVM:
        raise NeedsSpark(f"the table sets {key}")
    if UUID in types.values():
        raise NeedsSpark("the table has a uuid column")
    if Struct(()) in types.values():
        raise NeedsSpark("the table has a struct without members")
    for field in info.partitions:
        is_unfit = field.transform != "void" and types.get(field.source_id) in (FLOAT, DOUBLE, None)
        if is_unfit or field.transform not in _TRANSFORMS:
            raise NeedsSpark(f"of the table's partition field {field.name}")


def check_values(properties: Mapping[str, str], understood: Mapping[str, str]) -> None:
    """Raises NeedsSpark for a value that does not match the pattern given for its key's pattern."""
    for keys, values in understood.items():
        for key, value in properties.items():
            if re.fullmatch(keys, key) and not re.fullmatch(values, value, re.IGNORECASE):
                raise NeedsSpark(f"the table sets {key} to {value!r}")


def _check_compression(properties: Mapping[str, str]) -> None:
    codec = CODECS.get(properties.get("write.parquet.compression-codec", "gzip").lower())
    if codec is None:
        raise NeedsSpark("of the table's compression codec")
    level = properties.get("write.parquet.compression-level")
    if level and codec not in CODECS_WITHOUT_LEVELS:
        lowest = pa.Codec.minimum_compression_level(codec)
        if not lowest <= int(level) <= pa.Codec.maximum_compression_level(codec):
            raise NeedsSpark("of the table's compression level")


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
