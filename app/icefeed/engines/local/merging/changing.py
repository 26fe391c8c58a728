"""What workers do to make a change: merge a range of keys, and write what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from icefeed.engines.local.changes import RemovedRows, RowRemover
from icefeed.engines.local.merging.scanning import FILE_NUMBER, PLACE_SCHEMA, ROW_NUMBER
from icefeed.engines.local.merging.spool import Spool, SpooledRange, SpoolWriter
from icefeed.merge.apply import keys_to_remember, merge
from icefeed.merge.change import KeyRows, UpdateWhen
from icefeed.merge.remembered import RememberedRows
from icefeed.merge.rules import MergeRules
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.merge_counts import MergeCounts
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import DataFile, TableWriter
from icefeed.worker.positions import RefusedRows


class RangeRows(NamedTuple):
    """The `KeyRows` of one range of keys, as they lie on disk."""

    records: SpooledRange
    stored: SpooledRange
    remembered: SpooledRange
    kept_keys: SpooledRange


@dataclass
class MergeReceipt:
    """What one task of a merge has written. It is of no use if records are refused."""

    files: list[DataFile] = field(default_factory=list)
    removed: Spool = field(default_factory=lambda: Spool(PLACE_SCHEMA))
    """The places of the stored rows that go."""
    changed_files: set[int] = field(default_factory=set)
    """The numbers of the data files that hold those rows."""
    counts: list[MergeCounts] = field(default_factory=list)
    """One for each range."""
    refusals: list[RefusedRows] = field(default_factory=list)


def merge_ranges(
    rules: MergeRules,
    update_when: UpdateWhen | None,
    layout: TableLayout,
    folder: Path,
    ranges: Sequence[RangeRows],
) -> MergeReceipt:
    """Merges the ranges one after another, and writes their new rows into the same data files."""
    receipt = MergeReceipt()
    writer = TableWriter(layout)
    removed = SpoolWriter(folder, PLACE_SCHEMA, [FILE_NUMBER])

    def merge_range(rows: RangeRows) -> None:
        given = KeyRows(*(selection.read() for selection in rows))
        change = merge(rules, given, update_when)
        receipt.refusals += change.refusals
        if receipt.refusals:
            return
        receipt.counts.append(MergeCounts.of(change))
        for places in given.stored.select(PLACE_SCHEMA.names).take(change.removed).to_batches():
            removed.write(places)
            receipt.changed_files.update(places[FILE_NUMBER].unique().to_pylist())
        writer.write_plain(change.rows_with_copies())

    with writer:
        for rows in ranges:
            merge_range(rows)
    receipt.files = writer.files
    receipt.removed = removed.finish()
    return receipt


def remove_rows(remover: RowRemover, task: tuple[TableFile, SpooledRange]) -> RemovedRows:
    """Writes what removes the rows at the selected places, which are all in this data file."""
    file, places = task
    return remover.remove(file, places.read()[ROW_NUMBER].to_numpy())


def write_remembered(
    rules: MergeRules, remembered: RememberedRows, layout: TableLayout, records: SpooledRange
) -> list[DataFile]:
    """Writes what `<table>_deletes` is to keep of these records."""
    keys = keys_to_remember(rules, records.read())
    return write_plain_rows(remembered.from_keys(keys), layout)


def write_plain_rows(rows: pa.Table, layout: TableLayout) -> list[DataFile]:
    """Writes rows that have the types of `plain_arrow` as data files of the table."""
    with TableWriter(layout) as writer:
        writer.write_plain(rows)
    return writer.files
