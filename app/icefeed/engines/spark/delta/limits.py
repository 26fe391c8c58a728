"""The rows that a Delta table cannot store as they are."""

import json
from collections.abc import Iterator
from typing import Any

from pyspark.sql.types import ArrayType, CharType, MapType, StructType, VarcharType

from icefeed.engines.spark.jvm import java
from icefeed.engines.spark.sql.session import quoted, string_literal
from icefeed.engines.spark.table import Limit, folder_limit
from icefeed.engines.spark.versions import is_not_utf_8

_CHECK_PREFIX = "delta.constraints."
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
# The characters that are escaped in a folder's name, where each takes three.
_ESCAPED = string_literal(r"""[\p{Cntrl}"#%'*/:=?\\{\[\]^]""")


def table_limits(metadata: dict[str, Any], location: str) -> Iterator[Limit]:
    """Yields the limits of a table, given its metadata and its folder."""
    fields = json.loads(metadata["schemaString"])["fields"]
    yield from _length_limits(fields)
    yield from _constraint_limits(metadata["configuration"])
    yield from _partition_limits(fields, metadata, location)


def _length_limits(fields: list[dict[str, Any]]) -> Iterator[Limit]:
    for field in fields:
        if declared := field["metadata"].get("__CHAR_VARCHAR_TYPE_STRING"):
            parsed = java("org.apache.spark.sql.types.DataType").fromDDL(declared).json()
            (column,) = StructType.fromJson({"fields": [{"name": "", "type": json.loads(parsed)}]})
            for condition in _too_long(quoted(field["name"]), column.dataType):
                yield Limit(condition, field["name"], f"it is too long for {declared}")


def _constraint_limits(properties: dict[str, str]) -> Iterator[Limit]:
    for key, constraint in properties.items():
        if key.startswith(_CHECK_PREFIX):
            reason = f"it breaks the table's constraint {key.removeprefix(_CHECK_PREFIX)}"
            yield Limit(f"({constraint}) IS NOT TRUE", None, reason)


def _partition_limits(
    fields: list[dict[str, Any]], metadata: dict[str, Any], location: str
) -> Iterator[Limit]:
    properties = metadata["configuration"]
    is_mapped = properties.get("delta.columnMapping.mode") in ("name", "id")
    has_random_folders = is_mapped or properties.get("delta.randomizeFilePrefixes") == "true"
    for field in fields:
        name, type_ = field["name"], field["type"]
        if name not in metadata["partitionColumns"] or type_ not in ("string", "binary"):
            continue
        text = f"CAST({quoted(name)} AS STRING)"
        reason = "Delta would store it as null in a partition column"
        yield Limit(f"{text} IN ('', '{_NULL_FOLDER}')", name, reason)
        if type_ == "binary":
            yield Limit(is_not_utf_8(quoted(name)), name, "Delta keeps a partition's value as text")
        if not has_random_folders:
            length = f"octet_length({text}) + 2 * regexp_count({text}, {_ESCAPED})"
            yield folder_limit(name, length, name, location)


def _too_long(value: str, type_: Any, depth: int = 0) -> Iterator[str]:
    """Yields a condition for each `char` and `varchar` in the type: that the value is too long."""
    item = f"item{depth}"
    match type_:
        case CharType() | VarcharType():
            yield f"length({value}) > {type_.length}"
        case StructType():
            for field in type_:
                yield from _too_long(f"{value}.{quoted(field.name)}", field.dataType, depth)
        case ArrayType():
            for condition in _too_long(item, type_.elementType, depth + 1):
                yield f"exists({value}, {item} -> {condition})"
        case MapType():
            yield from _too_long(f"map_keys({value})", ArrayType(type_.keyType), depth)
            yield from _too_long(f"map_values({value})", ArrayType(type_.valueType), depth)
