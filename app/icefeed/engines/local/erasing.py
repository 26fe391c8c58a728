"""Finds and removes the rows that `icefeed erase` names, without a JVM."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from icefeed.engines.local.changes import RemovedRows, RowRemover
from icefeed.engines.local.snapshots import new_snapshot
from icefeed.engines.local.table import LocalTable
from icefeed.schema.types import Field, Struct, plain_arrow
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict, write_rows
from icefeed.tables.purging import RowMatch
from icefeed.tables.table import commit_attempts


class LocalRows:
    """The steps of a `Purger` that deal with rows."""

    _table: LocalTable

    def count_matching(self, match: RowMatch, by: Sequence[Field]) -> pa.Table:
        names = [column.name for column in by]
        pages = self._table.scan([*match.columns, *by], {})
        found = [page.filter(match.matches(page)).select(names) for page in pages]
        empty = pa.schema(plain_arrow(Struct(tuple(by)))).empty_table()
        return pa.concat_tables([empty, *found]).group_by(names).aggregate([([], "count_all")])

    def delete_matching(self, match: RowMatch) -> None:
        table = self._table
        examined: dict[TableFile, RemovedRows | None] = {}
        for _ in commit_attempts(table):
            table.refresh()
            remover = replace(table.row_remover(table.info()), writes_delete_files=False)
            files = table.files()
            for file in files.keys() - examined.keys():
                examined[file] = _remove_matching(remover, match, file)
            removals = [removed for file in files if (removed := examined[file])]
            added = [file for removed in removals for file in removed.replacements]
            with suppress(Conflict):
                if removals:
                    urls = [removed.file.url for removed in removals]
                    table.swap(new_snapshot(table.handle, added, urls))
                return

    def replace_rows(self, keys: pa.Table, rows: pa.RecordBatch) -> None:
        table = self._table
        table.refresh()
        info = table.info()
        staged = table.stage_removal(write_rows(rows, info, table.layout(info)), keys)
        for _ in commit_attempts(table):
            with suppress(Conflict):
                table.commit_unmarked(staged)
                return
            table.refresh()


def _remove_matching(remover: RowRemover, match: RowMatch, file: TableFile) -> RemovedRows | None:
    """Writes the file again without the rows that match. Returns None if it has none."""
    columns = Struct(tuple(remover.layout.schema.by_name[c.name] for c in match.columns))
    pages = reading.read_with_positions(file, remover.stores, columns)
    matching = reading.united(positions[match.matches(rows)] for rows, positions in pages)
    return remover.remove(file, matching) if len(matching) else None
