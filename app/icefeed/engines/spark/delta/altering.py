"""The statements that make a Delta table's schema grow, and the features that they need."""

import re
from collections.abc import Iterator

from pyspark.sql import types as spark

from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.types import type_sql
from icefeed.schema.growth import differences
from icefeed.schema.types import TIMESTAMP_NTZ, Struct, walk

_Path = tuple[str, ...]
_PHYSICAL_NAME = "delta.columnMapping.physicalName"
_NOT_IN_PARQUET_NAMES = re.compile(r"[ ,;{}()\n\t=]")


def needed_features(old: Struct, new: Struct) -> dict[str, str]:
    """As table properties. Each shuts out readers that lack it, so none is set without need."""
    fields = {path[-1].name: path[-1].type for path in walk(new)}
    had_ntz = any(path[-1].type == TIMESTAMP_NTZ for path in walk(old))
    features = {}
    if any(map(_NOT_IN_PARQUET_NAMES.search, fields)):
        features["delta.columnMapping.mode"] = "name"
    if old.fields and not had_ntz and any(path[-1].type == TIMESTAMP_NTZ for path in walk(new)):
        features["delta.feature.timestampNtz"] = "supported"
    if any(change.old is not None for change in differences(old, new)):
        features["delta.enableTypeWidening"] = "true"
    return features


def physical_paths(
    type_: spark.DataType, names: _Path = (), physical: _Path = ()
) -> Iterator[tuple[_Path, _Path]]:
    """Each column's path, and the path that it has in the data files, which no rename changes."""
    steps: list[tuple[str, str, spark.DataType]] = []
    match type_:
        case spark.StructType():
            steps = [(f.name, f.metadata.get(_PHYSICAL_NAME, f.name), f.dataType) for f in type_]
        case spark.ArrayType():
            steps = [("element", "element", type_.elementType)]
        case spark.MapType():
            steps = [("key", "key", type_.keyType), ("value", "value", type_.valueType)]
    for name, physical_name, inner in steps:
        paths = (*names, name), (*physical, physical_name)
        yield paths
        yield from physical_paths(inner, *paths)


def alterations(old: Struct, new: Struct) -> Iterator[str]:
    """Each completes ALTER TABLE."""
    found = list(differences(old, new))
    if added := [f"{quoted(*c.path)} {type_sql(c.new)}" for c in found if c.old is None]:
        yield f"ADD COLUMNS ({', '.join(added)})"
    for change in (change for change in found if change.old is not None):
        yield f"ALTER COLUMN {quoted(*change.path)} TYPE {type_sql(change.new)}"
