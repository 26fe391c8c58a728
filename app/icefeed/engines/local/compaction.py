"""Commits compacted files, though merges have removed some of their rows since they were read.

A job that merges without pause would otherwise overtake every compaction. The commit deletes those
rows in the new files too, so that these hold exactly the rows that the old files hold by then.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from pyiceberg import manifest

from icefeed import hooks
from icefeed.engines.local.changes import RowRemover
from icefeed.engines.local.planning import listed_twice
from icefeed.engines.local.snapshots import new_snapshot, position_delete_file, to_iceberg_file
from icefeed.engines.local.table import LocalTable
from icefeed.errors import TransientError
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict
from icefeed.tables.purging import ERASED_AT_KEY
from icefeed.tables.staged import TableInfo
from icefeed.tables.table import commit_attempts
from icefeed.worker.parquet import DataFile


@dataclass(frozen=True)
class Rewrite:
    """Some data files of one partition, and the files that were written with their rows."""

    old: Mapping[TableFile, np.ndarray]
    """The files in the order in which they were read, each with its deleted positions then."""
    new: Sequence[DataFile]


def commit_rewrites(
    table: LocalTable, rewrites: Sequence[Rewrite], info: TableInfo, erased_at: str | None
) -> int:
    """Commits the new files in place of the old, and returns how many fewer files the table has.

    `info` and `erased_at` are the table's from when the old files were read. If the new ones no
    longer fit, this raises TransientError and leaves them to the sweep: a commit that was refused
    as a conflict may have been the SDK's second try of one that landed.
    """
    old_urls = {file.url for rewrite in rewrites for file in rewrite.old}
    hooks.reach("compaction_written")
    for _ in commit_attempts(table):
        table.refresh()
        if table.properties().get(ERASED_AT_KEY) != erased_at:
            raise _overtaken(table)  # The new files may hold erased rows, or be deleted for that.
        live = {file.url: file for file in table.files() if file.url in old_urls}
        if not live or table.info() != info or not listed_twice(table.handle).isdisjoint(live):
            raise _overtaken(table)
        added = [file for rewrite in rewrites for file in _files_to_add(table, rewrite, live)]
        updates = new_snapshot(table.handle, added, live, is_compaction=True)
        hooks.reach("compaction_checked")
        with suppress(Conflict):
            table.swap(updates)
            break
    return len(live) - sum(file.content == manifest.DataFileContent.DATA for file in added)


def _files_to_add(
    table: LocalTable, rewrite: Rewrite, live: Mapping[str, TableFile]
) -> list[manifest.DataFile]:
    """Returns the rewrite's new files, with delete files for the rows that have gone meanwhile."""
    if all(live.get(file.url) == file for file in rewrite.old):
        return [to_iceberg_file(file) for file in rewrite.new]
    remover = table.row_remover(table.info())
    # Under another partitioning the rows are spread over several, and do not keep their order.
    keeps_order = len({file.partition for file in rewrite.new}) <= 1
    if not (remover.writes_delete_files and keeps_order):
        raise _overtaken(table)
    gone = _rows_gone(table, rewrite, live)
    added = []
    start = 0
    for file in rewrite.new:
        added += _with_deletes(
            file, gone[(start <= gone) & (gone < start + file.rows)] - start, remover
        )
        start += file.rows
    return added


def _rows_gone(table: LocalTable, rewrite: Rewrite, live: Mapping[str, TableFile]) -> np.ndarray:
    """Returns the rewritten rows that the old files have lost, numbered as they were written."""
    parts = []
    start = 0
    for file, deleted_before in rewrite.old.items():
        assert file.rows is not None
        rows_written = file.rows - len(deleted_before)
        present = live.get(file.url)
        if present is None:
            parts.append(np.arange(start, start + rows_written))
        elif present != file:
            deleted = reading.deleted_positions(present, table.stores)
            newly_deleted = np.setdiff1d(deleted, deleted_before, assume_unique=True)
            if len(deleted) - len(newly_deleted) < len(deleted_before):
                raise _overtaken(table)  # A rollback has brought back rows that were not written.
            parts.append(start + newly_deleted - np.searchsorted(deleted_before, newly_deleted))
        start += rows_written
    return reading.united(parts)


def _with_deletes(
    file: DataFile, positions: np.ndarray, remover: RowRemover
) -> list[manifest.DataFile]:
    """Returns a new data file with a delete file for these positions, or nothing if that is all."""
    if len(positions) == file.rows:
        return []
    described = to_iceberg_file(file)
    if not len(positions):
        return [described]
    removed = remover.remove(TableFile(file.url, file.size), positions)
    return [described, *(position_delete_file(f, described) for f in removed.delete_files)]


def _overtaken(table: LocalTable) -> TransientError:
    return TransientError(f"Another writer has changed the files of {table.name}.")
