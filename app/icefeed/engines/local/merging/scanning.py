"""What a worker does with a table's data files: it spools the rows that a merge needs of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from icefeed.engines.local.merging.key_filter import Bounds, KeyFilter
from icefeed.engines.local.merging.keys import comparable
from icefeed.engines.local.merging.spool import Spool, SpoolWriter
from icefeed.schema.types import Struct
from icefeed.storage.store import Stores
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.reading import RowGroupBounds, TableFile

FILE_NUMBER = "_icefeed_file_number"
ROW_NUMBER = "_icefeed_row_number"
PLACE_SCHEMA = pa.schema([(FILE_NUMBER, pa.int32()), (ROW_NUMBER, pa.int64())])
"""The columns that say where a stored row is: in which data file, and at which position."""

# A file of up to this size is fetched whole, so it costs less to read it than to look at it first.
_SMALL_FILE_BYTES = 256 * 1024


@dataclass(frozen=True)
class FileShare:
    """Every `share_count`-th row group of a data file, starting with that numbered `share`."""

    file: TableFile
    file_number: int
    share: int = 0
    share_count: int = 1


@dataclass(frozen=True)
class Scan:
    """Which rows and columns of a table are wanted, and in what form they are spooled."""

    columns: Struct
    """The table's columns to read."""
    schema: pa.Schema
    """The columns to spool: those that `convert` gives, or else of `columns` and PLACE_SCHEMA."""
    keys: Sequence[str]
    """The key's columns in `schema`."""
    key_filter: KeyFilter | None = None
    """None wants every row."""
    convert: Callable[[pa.Table], pa.Table] | None = None


def spool_stored_rows(
    scan: Scan, stores: Stores, folder: Path, shares: Sequence[FileShare]
) -> Spool:
    spool = SpoolWriter(folder, scan.schema, scan.keys)
    for share in shares:
        for rows in _pages(scan, stores, share):
            spool.write(rows.take(scan.key_filter.matches(rows)) if scan.key_filter else rows)
    return spool.finish()


def _pages(scan: Scan, stores: Stores, share: FileShare) -> Iterator[pa.RecordBatch]:
    """Yields the rows of the row groups that are worth reading, converted or with their places."""
    row_groups = _row_groups(scan, stores, share)
    if row_groups == []:
        return
    pages = reading.read_with_positions(share.file, stores, scan.columns, row_groups)
    for rows, positions in pages:
        if scan.convert:
            yield from scan.convert(pa.table(rows)).to_batches()
        else:
            file_numbers = np.full(len(rows), share.file_number, np.int32)
            rows = rows.append_column(FILE_NUMBER, pa.array(file_numbers))
            yield rows.append_column(ROW_NUMBER, pa.array(positions))


def _row_groups(scan: Scan, stores: Stores, share: FileShare) -> list[int] | None:
    """Returns the share's row groups that may have a wanted row. None stands for the whole file."""
    file = share.file
    if file.size <= _SMALL_FILE_BYTES and share.share_count == 1:
        return None
    key_filter = scan.key_filter
    if key_filter is None or scan.convert:
        groups = reading.row_group_bounds(file, stores, [])
        return [group.number for group in groups[share.share :: share.share_count]]

    key_columns = Struct(tuple(scan.columns.by_name[name] for name in scan.keys))
    groups = reading.row_group_bounds(file, stores, key_columns.fields)
    numbers = [
        group.number
        for group in groups[share.share :: share.share_count]
        if key_filter.may_be_within(_comparable_bounds(group))
    ]
    if len(key_columns.fields) == len(scan.columns.fields):
        return numbers

    def has_match(number: int) -> bool:
        """Reads the keys alone, and only as far as the first that matches."""
        pages = reading.read_with_positions(file, stores, key_columns, [number])
        return any(len(key_filter.matches(keys)) for keys, _ in pages)

    return list(filter(has_match, numbers))


def _comparable_bounds(group: RowGroupBounds) -> dict[str, Bounds]:
    return {
        name: tuple(comparable(pa.array([low, high])).to_pylist())
        for name, (low, high) in group.bounds.items()
    }
