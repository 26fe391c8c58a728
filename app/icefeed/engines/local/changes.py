"""Removes stored rows on the workers, and describes the change that one commit then makes.

Workers import this module, so it does without pyiceberg, which is slow to import.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from icefeed.schema.types import Struct, plain_arrow
from icefeed.storage.store import Stores
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.position_deletes import write_position_deletes
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.staged import Staged
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import DataFile, TableWriter


@dataclass(frozen=True)
class RemovedRows:
    """What has been written so that some rows of one data file leave the table."""

    file: TableFile
    delete_files: Sequence[DataFile] = ()
    """They take the place of the delete files that the data file has to itself.

    If there are none, the data file leaves the table.
    """
    replacements: Sequence[DataFile] = ()
    """If the data file leaves the table, the files that hold its other rows."""

    def removed_urls(self) -> list[str]:
        """Returns the table's files that the commit removes."""
        if not self.delete_files:
            return [self.file.url]
        return [deletes.url for deletes in self.file.deletes if not deletes.is_shared]


@dataclass(frozen=True)
class LocalChange:
    """New data files and removed rows, which hold only for the snapshot that was read."""

    head_id: int | None
    files: list[DataFile]
    removals: list[RemovedRows]
    """At most one for each data file."""

    def written_urls(self) -> Iterator[str]:
        """Yields every file that was written for the change."""
        yield from (file.url for file in self.files)
        for removal in self.removals:
            yield from (file.url for file in (*removal.delete_files, *removal.replacements))


@dataclass
class StagedLocalChange(Staged):
    """A change, and the way to make it again if another writer commits first."""

    change: LocalChange | None
    """None from when an outdated change is discarded until `merge_again` has succeeded."""
    merge_again: Callable[[], LocalChange]


@dataclass(frozen=True)
class RowRemover:
    """Writes the files that remove rows from one table. It pickles, so workers can run it."""

    layout: TableLayout
    stores: Stores
    writes_delete_files: bool
    """Whether the table merges on read. Otherwise a data file is written again."""

    def remove(self, file: TableFile, positions: np.ndarray) -> RemovedRows:
        """Writes what removes the rows at these positions, which may come in any order.

        One call must have all the positions that a change removes from the file.
        """
        positions = reading.united([positions.astype(np.int64)])
        deleted = reading.united([reading.deleted_positions(file, self.stores), positions])
        if len(deleted) == file.rows:
            return RemovedRows(file)
        if not self.writes_delete_files:
            return RemovedRows(file, replacements=self._write_without(file, positions))
        own_deletes = frozenset(deletes for deletes in file.deletes if not deletes.is_shared)
        if own_deletes != file.deletes:
            # Shared delete files stay, so their positions would be counted twice.
            earlier = reading.deleted_positions(replace(file, deletes=own_deletes), self.stores)
            deleted = reading.united([earlier, positions])
        return RemovedRows(
            file, delete_files=write_position_deletes(self.layout, file.url, deleted)
        )

    def remove_matching(self, keys: pa.Table, file: TableFile) -> RemovedRows | None:
        """Removes the rows that equal one of the keys. Returns None if the file has no such row."""
        names = keys.column_names
        key_columns = Struct(tuple(self.layout.schema.by_name[name] for name in names))
        typed_keys = keys.cast(pa.schema(plain_arrow(key_columns)))
        matches = []
        for rows, positions in reading.read_with_positions(file, self.stores, key_columns):
            numbered = pa.table(rows).append_column("#", [positions])
            matches.append(numbered.join(typed_keys, names, join_type="left semi")["#"].to_numpy())
        matching = reading.united(matches)
        return self.remove(file, matching) if len(matching) else None

    def _write_without(self, file: TableFile, removed: np.ndarray) -> list[DataFile]:
        pages = reading.read_with_positions(file, self.stores, self.layout.schema)
        with TableWriter(self.layout) as writer:
            for rows, positions in pages:
                writer.write(rows.filter(~np.isin(positions, removed)))
        return writer.files
