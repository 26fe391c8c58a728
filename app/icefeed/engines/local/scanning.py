"""Streams a table's rows to a reader, and skips the files and row groups that it does not want."""

from collections.abc import Iterator, Sequence
from itertools import compress

import pyarrow as pa
from pyiceberg import manifest
from pyiceberg.table import TableProperties

from icefeed.conditions.bounds import ColumnBounds, may_match
from icefeed.conditions.expressions import Expression, columns_in
from icefeed.engines.local.manifests import value_bounds
from icefeed.engines.local.table import LocalTable
from icefeed.errors import NeedsSpark
from icefeed.feed.engine import RowFilter
from icefeed.schema.types import DOUBLE, FLOAT, UUID, Field, Scalar, Struct, plain_arrow
from icefeed.storage.store import Stores
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.reading import TableFile


def stream_rows(table: LocalTable, row_filter: RowFilter | None) -> Iterator[pa.RecordBatch]:
    """Yields the rows that pass the filter, as of the table's last refresh, oldest file first."""
    schema = table.info().schema
    stores = table.stores
    files = table.files()
    # Spark can take over only before the first row.
    for file in files:
        reading.check_is_parquet(file)
    if TableProperties.DEFAULT_NAME_MAPPING in table.properties():
        raise NeedsSpark(f"{table.name} has imported files, which may lack field ids")

    plain = pa.schema(plain_arrow(schema))
    skipping = _Skipping(row_filter.condition, schema) if row_filter else None
    for file in skipping.files(files) if skipping else files:
        row_groups = skipping.row_groups(file, stores) if skipping else None
        for page, _positions in reading.read_with_positions(file, stores, schema, row_groups):
            rows = page.cast(plain)
            yield row_filter.apply(rows) if row_filter else rows


class _Skipping:
    """Chooses what may hold a row that meets a condition."""

    def __init__(self, condition: Expression, schema: Struct) -> None:
        self._condition = condition
        names = {column.path[0] for column in columns_in(condition)}
        self._fields = [f for f in schema.fields if f.name in names and _has_usable_bounds(f)]
        self._columns = pa.schema(plain_arrow(Struct(tuple(self._fields))))

    def files(self, entries: dict[TableFile, manifest.DataFile]) -> list[TableFile]:
        bounds = [_file_bounds(entry, self._fields) for entry in entries.values()]
        return list(compress(entries, may_match(self._condition, self._columns, bounds)))

    def row_groups(self, file: TableFile, stores: Stores) -> list[int]:
        groups = reading.row_group_bounds(file, stores, self._fields)
        bounds = [
            {name: ColumnBounds(*ends) for name, ends in group.bounds.items()} for group in groups
        ]
        wanted = compress(groups, may_match(self._condition, self._columns, bounds))
        return [group.number for group in wanted]


def _has_usable_bounds(field: Field) -> bool:
    """Whether statistics bound the field's values. They leave out NaN, and hold a UUID as bytes."""
    return isinstance(field.type, Scalar) and field.type not in (FLOAT, DOUBLE, UUID)


def _file_bounds(entry: manifest.DataFile, fields: Sequence[Field]) -> dict[str, ColumnBounds]:
    bounds = {}
    for field in fields:
        low, high = value_bounds(entry, field) or (None, None)
        nulls = (entry.null_value_counts or {}).get(field.id)
        bounds[field.name] = ColumnBounds(low, high, None if nulls is None else nulls > 0)
    return bounds
