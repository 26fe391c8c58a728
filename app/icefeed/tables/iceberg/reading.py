"""Reads a table's Parquet files by their field ids.

It does not use pyiceberg's reader, whose projection turns a null list of structs into an empty one.
"""

import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icefeed.errors import FileGone, NeedsSpark, TransientError
from icefeed.schema.types import Array, Field, Map, Struct, arrow_schema, plain_arrow
from icefeed.storage.store import RandomAccess, Stores
from icefeed.tables.table import Where

_PAGE_BYTES = 16 * 1024**2
_MOST_PAGE_ROWS = 2**16
_BUFFER_BYTES = 4 * 1024**2
_ID = b"PARQUET:field_id"

ById = Mapping[int | None, Any]
"""A value for each of some columns, by their field ids."""


@dataclass(frozen=True)
class TableFile:
    """A data file, with the files that list its deleted positions."""

    url: str
    size: int
    deletes: frozenset["TableFile"] = frozenset()
    partition: ById = dataclasses.field(default_factory=dict, compare=False)
    """The values of its identity partitions, by their columns' ids. The file need not hold them."""
    defaults: ById = dataclasses.field(default_factory=dict, compare=False)
    """The values of columns that were added with a default after it was written, by their ids."""


def scan(
    files: Sequence[TableFile],
    stores: Stores,
    schema: Struct,
    columns: Sequence[Field],
    where: Where,
) -> Iterator[pa.Table]:
    """Does what `Table.scan` promises, for these files of a table that has this schema."""
    selected = {field.name: schema.by_name.get(field.name, field) for field in columns}
    filtered = {name: schema.by_name[name] for name in where}
    to_read = Struct(tuple((selected | filtered).values()))
    plain = pa.schema(plain_arrow(Struct(tuple(columns))))
    for file in files:
        for rows in read_rows(file, stores, to_read, where):
            for name, values in where.items():
                rows = rows.filter(_is_among(rows[name], values))
            if rows.num_rows:
                yield pa.table(rows).select(plain.names).cast(plain)


def read_rows(
    file: TableFile, stores: Stores, schema: Struct, where: Where | None = None
) -> Iterator[pa.RecordBatch]:
    """Yields the file's rows that are not deleted, with the columns of `schema`.

    `where` only lets it skip whole row groups, so the caller must still filter the rows.
    """
    deleted = deleted_positions(file, stores)
    with _opened(file, stores) as parquet:
        names = {_field_id(field): field.name for field in parquet.schema_arrow}
        if None in names:
            raise NeedsSpark("the table has files without field ids")
        columns: list[str] | None = [names[f.id] for f in schema.fields if f.id in names]
        if any("." in name for name in names.values()):
            columns = None  # To pyarrow, a dot means a member of a struct. So all are read.
        bounds = {names.get(schema.by_name[name].id): v for name, v in (where or {}).items()}
        group_end = 0
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            start = group_end
            group_end += group.num_rows
            if not _may_hold(group, bounds):
                continue
            pages = parquet.iter_batches(_page_rows(group), [number], columns, use_threads=False)
            for page in pages:
                arrays = _members(page.schema, page.columns, schema, page.num_rows, file)
                rows = pa.RecordBatch.from_arrays(arrays, schema=arrow_schema(schema))
                positions = np.arange(start, start + len(rows))
                start += len(rows)
                yield rows.filter(~np.isin(positions, deleted)) if len(deleted) else rows


def _page_rows(group: Any) -> int:
    """Returns how many rows of a row group to read at a time."""
    fitting: int = group.num_rows * _PAGE_BYTES // max(group.total_byte_size, 1)
    return min(max(fitting, 1), _MOST_PAGE_ROWS)


@contextmanager
def _opened(file: TableFile, stores: Stores) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file, and translates the errors that arise while it is read."""
    if not file.url.endswith(".parquet"):
        raise NeedsSpark("the table has files that are not Parquet")
    store = stores(file.url)
    try:
        is_small = file.size <= _BUFFER_BYTES
        data = (
            io.BytesIO(store.read(file.url))
            if is_small
            else RandomAccess(store, file.url, file.size)
        )
        yield pq.ParquetFile(
            data, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise NeedsSpark(f"pyarrow cannot read {file.url} as the table's schema has it") from error
    except FileGone as error:
        raise TransientError(f"Cannot read {file.url}: upkeep has just removed it.") from error


def deleted_positions(file: TableFile, stores: Stores) -> Any:
    """Returns the sorted positions of a data file's deleted rows, as a NumPy array."""
    positions = np.zeros(0, np.int64)
    for deletes in file.deletes:
        with _opened(deletes, stores) as parquet:
            rows = parquet.read(["file_path", "pos"], use_threads=False)
        positions = np.union1d(positions, rows.filter(pc.field("file_path") == file.url)["pos"])
    return positions


def _may_hold(group: Any, bounds: dict[str | None, Any]) -> bool:
    """Whether a row group may hold matching rows, by the statistics of a column with a `range`."""
    for column in map(group.column, range(group.num_columns)):
        values = bounds.get(column.path_in_schema)
        statistics = column.statistics
        if isinstance(values, range) and statistics and statistics.has_min_max:
            return bool(statistics.min < values.stop and values.start <= statistics.max)
    return True


def _is_among(column: pa.Array, values: Any) -> pa.Array:
    if isinstance(values, range):
        return pc.and_(pc.greater_equal(column, values.start), pc.less(column, values.stop))
    return pc.is_in(column, pa.array(values, column.type))


def _field_id(field: pa.Field) -> int | None:
    return int(field.metadata[_ID]) if _ID in (field.metadata or ()) else None


def _members(
    fields: Any, arrays: Sequence[pa.Array], struct: Struct, length: int, file: TableFile
) -> list[pa.Array]:
    """Returns an array for each field of the struct, as Java would read it from these arrays.

    A partition's value comes first, then the file's own column, then the default, and else null.
    """
    by_id = dict(zip(map(_field_id, fields), arrays, strict=True))
    if None in by_id:
        raise NeedsSpark("the table has files without field ids")
    members = []
    for field in struct.fields:
        if field.id in file.partition:
            members.append(_repeated(file.partition[field.id], field, length))
        elif field.id in by_id:
            members.append(_projected(by_id[field.id], field, file))
        elif field.id in file.defaults:
            members.append(_repeated(file.defaults[field.id], field, length))
        else:
            members.append(pa.nulls(length, field.arrow.type))
    return members


def _repeated(value: Any, field: Field, length: int) -> pa.Array:
    return pa.repeat(pa.scalar(value, field.arrow.type), length)


def _projected(array: pa.Array, field: Field, file: TableFile) -> pa.Array:
    """Returns a file's column in the table's present type, matching nested fields by id."""
    kind = field.arrow.type
    mask = array.is_null()
    match field.type:
        case Struct() as struct:
            arrays = [array.field(index) for index in range(array.type.num_fields)]
            members = _members(array.type, arrays, struct, len(array), file)
            return pa.StructArray.from_arrays(members, type=kind, mask=mask)
        case Array(item):
            items = _projected(array.values, item, file)
            return pa.ListArray.from_arrays(array.offsets, items, kind, mask=mask)
        case Map(key, value):
            keys = _projected(array.keys, key, file)
            items = _projected(array.items, value, file)
            return pa.MapArray.from_arrays(array.offsets, keys, items, kind, mask=mask)
    return array.cast(kind)
