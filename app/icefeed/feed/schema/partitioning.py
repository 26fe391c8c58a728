"""Points out a partition column that gives nearly every row a file of its own."""

from collections.abc import Sequence

from icefeed.logs import counted, log
from icefeed.schema.types import DATE, walk
from icefeed.tables.table import Table
from icefeed.worker.receipts import FileResult

# A batch has made too many data files if it passes all three of these limits.
_MANY_FILES = 100
_FEW_ROWS_A_FILE = 100
_MANY_FOR_EACH_SOURCE_FILE = 10


class PartitionWatch:
    """Warns once if a batch has spread its rows over far too many data files."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._file_count = table.file_count()
        self._has_warned = False

    def after_batch(self, results: Sequence[FileResult]) -> None:
        """Compares the batch's rows with the data files that the table has gained."""
        before = self._file_count
        self._file_count = self._table.file_count()
        files = self._file_count - before
        rows = sum(result.rows_loaded for result in results)
        many = max(_MANY_FILES, _MANY_FOR_EACH_SOURCE_FILE * len(results), rows / _FEW_ROWS_A_FILE)
        if self._has_warned or not many <= files <= rows:
            return
        info = self._table.info()
        types = {path[-1].id: path[-1].type for path in walk(info.schema)}
        names = [
            field.name
            for field in info.partitions
            if field.transform == "identity" and types[field.source_id] != DATE
        ]
        if names:
            self._has_warned = True
            log.warning(
                "The batch's %s took %s in %s: the partition column %s looks like an id. That "
                "slows loading and queries. Partition by a date, by a bucket, or not at all.",
                counted(rows, "row"),
                counted(files, "data file"),
                self._table.name,
                " or ".join(names),
            )
