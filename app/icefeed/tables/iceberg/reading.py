"""Reads a table's Parquet files by their field ids.

It does not use pyiceberg's reader, whose projection turns a null list of structs into an empty one.
"""

import dataclasses
import io
import json
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icefeed.errors import FileGone, NeedsSpark, TransientError
from icefeed.schema.types import DOUBLE, FLOAT, Array, Field, Map, Struct, arrow_schema, plain_arrow
from icefeed.storage.store import RandomAccess, Stores
from icefeed.tables.table import Where

_PAGE_BYTES = 16 * 1024**2
_MOST_PAGE_ROWS = 2**16
_BUFFER_BYTES = 4 * 1024**2
_MOST_POSITIONS_KEPT = 4_000_000
_NO_POSITIONS = np.zeros(0, np.int64)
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
    rows: int | None = dataclasses.field(default=None, compare=False)
    """How many rows it has, counting the deleted ones, if that is known."""
    is_shared: bool = dataclasses.field(default=False, compare=False)
    """For a delete file: whether it may list positions of several data files."""


@dataclass(frozen=True)
class RowGroupBounds:
    """What a file's footer says of one row group."""

    number: int
    rows: int
    """How many rows it has, counting the deleted ones."""
    bounds: Mapping[str, tuple[pa.Scalar, pa.Scalar]]
    """The least and greatest value by each field's name, in the field's type, where known."""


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
    with _opened(file, stores) as parquet:
        names = _names_by_id(parquet)
        bounds = {names.get(schema.by_name[name].id): v for name, v in (where or {}).items()}
        groups = range(parquet.num_row_groups)
        wanted = {n for n in groups if _may_hold(parquet.metadata.row_group(n), bounds)}
        for rows, _ in _live_pages(parquet, file, stores, schema, wanted):
            yield rows


def read_with_positions(
    file: TableFile, stores: Stores, schema: Struct, row_groups: Collection[int] | None = None
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yields the file's rows that are not deleted, in pages, each with its rows' positions.

    It reads only the row groups with these numbers, or for None all.
    """
    with _opened(file, stores) as parquet:
        if row_groups is None:
            row_groups = range(parquet.num_row_groups)
        yield from _live_pages(parquet, file, stores, schema, row_groups)


def row_group_bounds(
    file: TableFile, stores: Stores, fields: Sequence[Field]
) -> list[RowGroupBounds]:
    """Returns each row group's size, and its bounds for these top-level fields."""
    with _opened(file, stores) as parquet:
        columns = {field: _column_with_bounds(parquet, file, field) for field in fields}
        groups = []
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            bounds = {}
            for field, column in columns.items():
                if column is not None and (ends := _ends(group.column(column).statistics, field)):
                    bounds[field.name] = ends
            groups.append(RowGroupBounds(number, group.num_rows, bounds))
        return groups


def _column_with_bounds(parquet: pq.ParquetFile, file: TableFile, field: Field) -> int | None:
    """Returns the index of the field's column in the file, if its statistics bound its values.

    Those of floats leave out NaN, and a partition's value comes before the file's own.
    """
    name = _names_by_id(parquet).get(field.id)
    if name is None or field.id in file.partition or field.type in (FLOAT, DOUBLE):
        return None
    for index in range(len(parquet.schema)):
        column = parquet.schema.column(index)
        if column.path == column.name == name:
            return index
    return None


def _ends(statistics: Any, field: Field) -> tuple[pa.Scalar, pa.Scalar] | None:
    """Returns a column chunk's least and greatest value, unless they are unknown or in doubt."""
    if not (statistics and statistics.has_min_max):
        return None
    kind = field.arrow.type
    if pa.types.is_temporal(kind):
        # Python's own dates and times end with the year 9999.
        is_in_micros = (
            json.loads(statistics.logical_type.to_json()).get("timeUnit") == "microseconds"
        )
        if not (is_in_micros or pa.types.is_date(kind)):
            return None
        return pa.scalar(statistics.min_raw, kind), pa.scalar(statistics.max_raw, kind)
    try:
        return pa.scalar(statistics.min, kind), pa.scalar(statistics.max, kind)
    except (UnicodeDecodeError, pa.ArrowInvalid, pa.ArrowTypeError):
        return None  # A writer has cut a text inside a character, or stored another type.


def _names_by_id(parquet: pq.ParquetFile) -> dict[int | None, str]:
    """Returns the names that the file gives to its top-level columns."""
    names = {_field_id(field): field.name for field in parquet.schema_arrow}
    if None in names:
        raise NeedsSpark("the table has files without field ids")
    return names


def _live_pages(
    parquet: pq.ParquetFile,
    file: TableFile,
    stores: Stores,
    schema: Struct,
    row_groups: Collection[int],
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yields pages of the rows in these row groups that are not deleted, with their positions."""
    names = _names_by_id(parquet)
    if not row_groups:
        return
    columns: list[str] | None = [names[f.id] for f in schema.fields if f.id in names]
    if any("." in name for name in names.values()):
        columns = None  # To pyarrow, a dot means a member of a struct. So all are read.
    deleted = deleted_positions(file, stores)
    group_end = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        start = group_end
        group_end += group.num_rows
        if number not in row_groups:
            continue
        for page in parquet.iter_batches(_page_rows(group), [number], columns, use_threads=False):
            arrays = _members(page.schema, page.columns, schema, page.num_rows, file)
            rows = pa.RecordBatch.from_arrays(arrays, schema=arrow_schema(schema))
            end = start + page.num_rows
            positions = np.arange(start, end)
            first, last = np.searchsorted(deleted, [start, end])
            if first < last:
                is_live = np.ones(page.num_rows, bool)
                is_live[deleted[first:last] - start] = False
                rows = rows.filter(is_live)
                positions = positions[is_live]
            start = end
            yield rows, positions


def _page_rows(group: Any) -> int:
    """Returns how many rows of a row group to read at a time."""
    fitting: int = group.num_rows * _PAGE_BYTES // max(group.total_byte_size, 1)
    return min(max(fitting, 1), _MOST_PAGE_ROWS)


def check_is_parquet(file: TableFile) -> None:
    if not file.url.endswith(".parquet"):
        raise NeedsSpark("the table has files that are not Parquet")


@contextmanager
def _opened(
    file: TableFile, stores: Stores, as_dictionaries: list[str] | None = None
) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file, and translates the errors that arise while it is read."""
    check_is_parquet(file)
    store = stores(file.url)
    try:
        is_small = file.size <= _BUFFER_BYTES
        data = (
            io.BytesIO(store.read(file.url))
            if is_small
            else RandomAccess(store, file.url, file.size)
        )
        yield pq.ParquetFile(
            data,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            read_dictionary=as_dictionaries,
        )
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise NeedsSpark(f"pyarrow cannot read {file.url} as the table's schema has it") from error
    except FileGone as error:
        raise TransientError(f"Cannot read {file.url}: upkeep has just removed it.") from error


def deleted_positions(file: TableFile, stores: Stores) -> np.ndarray:
    """Returns the sorted positions of a data file's deleted rows."""
    parts = []
    for deletes in file.deletes:
        if deletes.is_shared:
            parts.append(_shared_deletes.read(deletes, stores).get(file.url, _NO_POSITIONS))
        else:
            with _opened(deletes, stores) as parquet:
                parts.append(parquet.read(["pos"], use_threads=False)["pos"].to_numpy())
    return united(parts)


def united(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the positions of all the parts in order, each of them once."""
    # A stable sort only has to merge the parts, which are usually sorted already.
    positions = np.sort(np.concatenate([_NO_POSITIONS, *parts]), kind="stable")
    return np.compress(np.diff(positions, prepend=-1) != 0, positions)


class _SharedDeletes:
    """Keeps the shared delete files that were read last, which the next data file needs too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[TableFile, dict[str, np.ndarray]] = {}
        self._positions = 0

    def read(self, deletes: TableFile, stores: Stores) -> Mapping[str, np.ndarray]:
        """Returns the positions that a delete file lists, by the URLs of their data files."""
        with self._lock:
            if deletes not in self._files:
                while self._positions > _MOST_POSITIONS_KEPT:
                    oldest = self._files.pop(next(iter(self._files)))
                    self._positions -= sum(map(len, oldest.values()))
                self._files[deletes] = _positions_by_url(deletes, stores)
                self._positions += sum(map(len, self._files[deletes].values()))
            return self._files[deletes]


_shared_deletes = _SharedDeletes()


def _positions_by_url(deletes: TableFile, stores: Stores) -> dict[str, np.ndarray]:
    with _opened(deletes, stores, as_dictionaries=["file_path"]) as parquet:
        rows = parquet.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
    groups = rows.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
    lists = (positions.values.to_numpy() for positions in groups["pos_list"])
    return dict(zip(groups["file_path"].to_pylist(), lists, strict=True))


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
