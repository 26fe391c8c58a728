"""Writes a table's Parquet files as Iceberg's own writer would, without the JVM."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icefeed.errors import IcefeedError
from icefeed.schema.types import BOOLEAN, Array, Field, Map, Scalar, Struct, arrow_schema, walk
from icefeed.worker.layout import TableLayout
from icefeed.worker.partitioning import Partitioner, PartitionKey
from icefeed.worker.statistics import Statistics

CODECS = {
    "zstd": "zstd",
    "gzip": "gzip",
    "snappy": "snappy",
    "brotli": "brotli",
    "uncompressed": "none",
}
CODECS_WITHOUT_LEVELS = ("snappy", "none")

_MB = 1024**2
_MOST_BUFFERED_BYTES = 128 * _MB
_MOST_OPEN_FILES = 200
_SAMPLED_VALUES = 4096


@dataclass(frozen=True)
class DataFile:
    """A file that has been written, as a manifest will describe it."""

    url: str
    spec_id: int
    partition: PartitionKey
    size: int
    rows: int
    split_offsets: list[int]
    statistics: dict[str, dict[int, Any]]
    """The column statistics, by Iceberg's name for each kind and then by field id."""


class _OpenFile:
    """A data file that is being written to a local draft, and is published when it is finished."""

    def __init__(self, layout: TableLayout, key: PartitionKey, first_rows: pa.Table) -> None:
        self._layout = layout
        self._key = key
        self._url = layout.new_url(key.folders)
        self._draft = layout.store.draft(self._url)
        self._sink = pa.OSFile(str(self._draft), "wb")
        self._footers: list[pq.FileMetaData] = []
        self._statistics = Statistics(layout)
        self._writer = pq.ParquetWriter(
            self._sink,
            arrow_schema(layout.schema),
            metadata_collector=self._footers,
            **_writer_options(layout, first_rows),
        )

    @property
    def size(self) -> int:
        return int(self._sink.tell())

    def write_row_group(self, rows: pa.Table) -> None:
        self._writer.write_table(rows, row_group_size=rows.num_rows)
        self._statistics.add(rows)

    def finish(self) -> DataFile:
        self._writer.close()
        size = self.size
        self._sink.close()
        self._layout.store.publish(self._draft, self._url)
        footer = self._footers[0]
        first_columns = (footer.row_group(i).column(0) for i in range(footer.num_row_groups))
        return DataFile(
            self._url,
            self._layout.spec_id,
            self._key,
            size,
            footer.num_rows,
            [c.dictionary_page_offset or c.data_page_offset for c in first_columns],
            self._statistics.summarize(footer),
        )

    def abandon(self) -> None:
        self._draft.unlink(missing_ok=True)


@dataclass
class _Buffer:
    """The rows of one partition that wait to become a row group."""

    batches: list[pa.RecordBatch] = field(default_factory=list)
    size: int = 0


class TableWriter:
    """Writes rows into a table's data files, split by partition and by size.

    Use it as a context manager. `files` is complete once it has closed.
    """

    def __init__(self, layout: TableLayout) -> None:
        self.files: list[DataFile] = []
        self._layout = layout
        self._partitioner = Partitioner(layout)
        self._target_bytes = layout.int_property("write.target-file-size-bytes", 512 * _MB)
        # Measured before encoding, so a row group comes out no larger than the table asks.
        self._row_group_bytes = min(
            layout.int_property("write.parquet.row-group-size-bytes", 128 * _MB), self._target_bytes
        )
        self._buffers: dict[PartitionKey, _Buffer] = {}
        self._buffered_bytes = 0
        self._open: dict[PartitionKey, _OpenFile] = {}

    def __enter__(self) -> "TableWriter":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                for key in list(self._buffers | self._open):
                    self._flush(key)
                    self._finish(key)
        except OSError as error:
            raise self._unwritable(error) from error
        finally:
            for file in self._open.values():
                file.abandon()

    def write(self, rows: pa.RecordBatch) -> None:
        if not rows.num_rows:
            return
        try:
            for key, part in self._partitioner.split(rows):
                self._buffer(key, part)
            while self._buffered_bytes > _MOST_BUFFERED_BYTES:
                self._flush(max(self._buffers, key=lambda key: self._buffers[key].size))
        except OSError as error:
            raise self._unwritable(error) from error

    def write_plain(self, rows: pa.Table) -> None:
        """Writes rows that have the types of `plain_arrow`."""
        schema = self._layout.schema
        for batch in rows.to_batches():
            arrays = [_as_stored(batch[column.name], column) for column in schema.fields]
            self.write(pa.RecordBatch.from_arrays(arrays, schema=arrow_schema(schema)))

    def _buffer(self, key: PartitionKey, rows: pa.RecordBatch) -> None:
        size = rows.get_total_buffer_size()
        if key in self._buffers and self._buffers[key].size + size > self._row_group_bytes:
            self._flush(key)
        buffer = self._buffers.setdefault(key, _Buffer())
        buffer.batches.append(rows)
        buffer.size += size
        self._buffered_bytes += size

    def _flush(self, key: PartitionKey) -> None:
        """Writes a partition's buffered rows as row groups, and finishes each file that is full."""
        if not (buffer := self._buffers.pop(key, None)):
            return
        self._buffered_bytes -= buffer.size
        rows = pa.Table.from_batches(buffer.batches)
        step = max(rows.num_rows * self._row_group_bytes // max(buffer.size, 1), 1)
        for start in range(0, rows.num_rows, step):
            file = self._open_file(key, rows)
            file.write_row_group(rows.slice(start, step))
            if file.size >= self._target_bytes:
                self._finish(key)

    def _open_file(self, key: PartitionKey, rows: pa.Table) -> _OpenFile:
        """Returns the partition's open file. A new one chooses its encodings by `rows`."""
        if key not in self._open:
            if len(self._open) >= _MOST_OPEN_FILES:
                self._finish(next(iter(self._open)))
            self._open[key] = _OpenFile(self._layout, key, rows)
        return self._open[key]

    def _finish(self, key: PartitionKey) -> None:
        if key in self._open:
            self.files.append(self._open[key].finish())
            del self._open[key]

    def _unwritable(self, error: OSError) -> IcefeedError:
        return IcefeedError(
            f"Cannot write a file for {self._layout.data_prefix}: {error}. Check the free space."
        )


def _as_stored(values: pa.Array, column: Field) -> pa.Array:
    """Gives the members of nested values their field ids and NOT NULL.

    A cast would refuse a struct that is null, and has a member that is NOT NULL.
    """
    kind = column.arrow.type
    match column.type:
        case Struct(fields):
            members = [_as_stored(values.field(n), member) for n, member in enumerate(fields)]
            return pa.StructArray.from_arrays(members, type=kind, mask=values.is_null())
        case Array(item):
            items = _as_stored(values.values, item)
            return pa.ListArray.from_arrays(values.offsets, items, kind, mask=values.is_null())
        case Map(key, value):
            keys = _as_stored(values.keys, key)
            items = _as_stored(values.items, value)
            return pa.MapArray.from_arrays(values.offsets, keys, items, kind, mask=values.is_null())
    return values


def _writer_options(layout: TableLayout, rows: pa.Table) -> dict[str, Any]:
    """Translates the table's write properties into Arrow's options. `rows` serve as a sample."""
    properties = layout.properties
    codec = CODECS[properties.get("write.parquet.compression-codec", "gzip").lower()]
    level = properties.get("write.parquet.compression-level")
    paths = [path for path in walk(layout.schema) if isinstance(path[-1].type, Scalar)]
    names = [".".join(field.name for field in path) for path in paths]
    parquet_paths = dict(zip(names, map(_parquet_path, paths), strict=True))
    booleans = {name for name, path in zip(names, paths, strict=True) if path[-1].type == BOOLEAN}

    def columns_with(prefix: str, default: bool) -> list[str]:
        return [name for name in parquet_paths if layout.bool_property(prefix + name, default)]

    bloom_filters = {
        parquet_paths[name]: {
            "fpp": float(properties.get(f"write.parquet.bloom-filter-fpp.column.{name}", 0.01)),
            "ndv": layout.int_property(f"write.parquet.bloom-filter-ndv.column.{name}", _MB),
        }
        for name in columns_with("write.parquet.bloom-filter-enabled.column.", default=False)
        if name not in booleans  # Parquet has no bloom filter for them.
    }
    with_statistics = columns_with("write.parquet.stats-enabled.column.", default=True)
    # As in Java's writer, which gives a dictionary up if it does not pay on the first page.
    sample = rows[:_SAMPLED_VALUES].combine_chunks().to_batches()[0].to_struct_array()
    allows_dictionary = layout.bool_property("parquet.enable.dictionary", default=True)
    with_dictionary = [
        name
        for name, values in zip(names, _leaf_arrays(sample), strict=True)
        if layout.bool_property(
            f"write.parquet.dict-encoding-enabled.column.{name}",
            allows_dictionary and _values_repeat(values),
        )
    ]
    page_version = "2.0" if properties.get("write.parquet.page-version") == "v2" else "1.0"
    return {
        "compression": codec,
        "compression_level": int(level) if level and codec not in CODECS_WITHOUT_LEVELS else None,
        "data_page_version": page_version,
        "data_page_size": layout.int_property("write.parquet.page-size-bytes", _MB),
        "max_rows_per_page": layout.int_property("write.parquet.page-row-limit", 20_000),
        "dictionary_pagesize_limit": layout.int_property("write.parquet.dict-size-bytes", 2 * _MB),
        "use_dictionary": [parquet_paths[name] for name in with_dictionary if name not in booleans],
        # In pages of version 2 they would be run-length encoded, which Spark cannot read.
        "column_encoding": {parquet_paths[name]: "PLAIN" for name in booleans} or None,
        "write_statistics": [parquet_paths[name] for name in with_statistics],
        "bloom_filter_options": bloom_filters or None,
        "store_decimal_as_integer": True,
        "store_schema": False,
    }


def _leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    """Yields the values of each scalar column inside the array, in the schema's order."""
    if pa.types.is_struct(array.type):
        for member in array.flatten():
            yield from _leaf_arrays(member)
    elif pa.types.is_nested(array.type):
        yield from _leaf_arrays(array.values[:_SAMPLED_VALUES])
    else:
        yield array


def _values_repeat(values: pa.Array) -> bool:
    """Whether the average value comes at least twice, so that a dictionary pays."""
    return bool(2 * pc.count_distinct(values).as_py() <= len(values) - values.null_count)


def _parquet_path(path: tuple[Field, ...]) -> str:
    """Returns a column's dotted name in Parquet, which has an extra level in each list and map."""
    wrappers = {Array: ".list", Map: ".key_value"}
    return ".".join(field.name + wrappers.get(type(field.type), "") for field in path)
