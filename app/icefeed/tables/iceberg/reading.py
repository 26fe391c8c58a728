"""Reads a table's Parquet files by their field ids.

Not through pyiceberg, whose projection turns a null list of structs into an empty one.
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
    """`Table.scan`, for a table of this schema."""
    wanted = {field.name: schema.by_name.get(field.name, field) for field in columns}
    read = Struct(tuple((wanted | {name: schema.by_name[name] for name in where}).values()))
    plain = pa.schema(plain_arrow(Struct(tuple(columns))))
    for file in files:
        for rows in rows_of(file, stores, read, where):
            for name, values in where.items():
                rows = rows.filter(_is_among(rows[name], values))
            if rows.num_rows:
                yield pa.table(rows).select(plain.names).cast(plain)


def rows_of(
    file: TableFile, stores: Stores, schema: Struct, where: Where | None = None
) -> Iterator[pa.RecordBatch]:
    """Those that are not deleted. `where` only spares row groups."""
    gone = deleted(file, stores)
    with _opened(file, stores) as parquet:
        names = {_id_of(field): field.name for field in parquet.schema_arrow}
        if None in names:
            raise NeedsSpark("the table has files without field ids")
        needed = [names[field.id] for field in schema.fields if field.id in names]
        bounds = {names.get(schema.by_name[name].id): v for name, v in (where or {}).items()}
        end = 0
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            start, end = end, end + group.num_rows
            if not _may_hold(group, bounds):
                continue
            size = max(group.num_rows * _PAGE_BYTES // max(group.total_byte_size, 1), 1)
            # To pyarrow, a dot means a member of a struct.
            columns = None if any("." in name for name in names.values()) else needed
            for page in parquet.iter_batches(min(size, 2**16), [number], columns, False):
                found = _members(page.schema, page.columns, schema, page.num_rows, file)
                rows = pa.RecordBatch.from_arrays(found, schema=arrow_schema(schema))
                positions, start = np.arange(start, start + len(rows)), start + len(rows)
                yield rows.filter(~np.isin(positions, gone)) if len(gone) else rows


@contextmanager
def _opened(file: TableFile, stores: Stores) -> Iterator[pq.ParquetFile]:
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


def deleted(file: TableFile, stores: Stores) -> Any:
    """The positions of its deleted rows."""
    positions = np.zeros(0, np.int64)
    for deletes in file.deletes:
        with _opened(deletes, stores) as parquet:
            rows = parquet.read(["file_path", "pos"], use_threads=False)
        positions = np.union1d(positions, rows.filter(pc.field("file_path") == file.url)["pos"])
    return positions


def _may_hold(group: Any, bounds: dict[str | None, Any]) -> bool:
    for column in map(group.column, range(group.num_columns)):
        values, known = bounds.get(column.path_in_schema), column.statistics
        if isinstance(values, range) and known and known.has_min_max:
            return bool(known.min < values.stop and values.start <= known.max)
    return True


def _is_among(column: pa.Array, values: Any) -> pa.Array:
    if isinstance(values, range):
        return pc.and_(pc.greater_equal(column, values.start), pc.less(column, values.stop))
    return pc.is_in(column, pa.array(values, column.type))


def _id_of(field: pa.Field) -> int | None:
    return int(field.metadata[_ID]) if _ID in (field.metadata or ()) else None


def _members(
    fields: Any, arrays: Sequence[pa.Array], struct: Struct, length: int, file: TableFile
) -> list[pa.Array]:
    """The struct's columns as Java reads them.

    A partition's value comes first, then the file's own column, then the default, and else null.
    """
    by_id = dict(zip(map(_id_of, fields), arrays, strict=True))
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
