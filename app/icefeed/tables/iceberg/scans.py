"""Reads an Iceberg table's Parquet files in Python, without Spark's planning and heap."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from icefeed.errors import FileGone, IcefeedError, PassingFault
from icefeed.formats.streams import Peeked, seekable
from icefeed.logs import log
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import canonical
from icefeed.storage.store import store_for
from icefeed.tables.iceberg.direct import NotDirect, direct_layout
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.jvm import copied, iceberg, translated

_PAGE_ROWS = 64 * 1024
_BUFFER_BYTES = 1024**2
# They are read one after another, so beyond this Spark is faster.
_MOST_FILES = 500


def reading_access(table: IcebergTable, spark_conf: dict[str, str]) -> AwsAccess | None:
    """How Python reaches the table's files, if it does, found out without writing one."""
    with translated(f"read {table.name}"):
        url = canonical(table.handle.operations().current().metadataFileLocation())
    try:
        access = direct_layout(table, table.shape(), spark_conf).access
        store_for(url, access).describe(url)
    except (NotDirect, IcefeedError) as reason:
        log.info("%s is read through Spark, which is slower: %s", table.name, reason)
        return None
    return access


def plain_files(table: IcebergTable, column: str, lowest: int, highest: int) -> list[str] | None:
    """Those that may hold such values. None unless they alone tell what the table holds."""
    with translated(f"read {table.name}"):
        expressions = iceberg("expressions.Expressions")
        scan = table.handle.newScan().filter(expressions.greaterThanOrEqual(column, lowest))
        planned = scan.filter(expressions.lessThanOrEqual(column, highest)).planFiles()
        tasks = copied(planned)
        if len(tasks) > _MOST_FILES or not all(task.deletes().isEmpty() for task in tasks):
            return None
        urls = [canonical(task.file().location()) for task in tasks]
    return urls if all(url.endswith(".parquet") for url in urls) else None


def pages_of(urls: Sequence[str], columns: Sequence[str], access: AwsAccess) -> Iterator[pa.Table]:
    for url in urls:
        store = store_for(url, access)
        try:
            with store.open(store.describe(url)) as stream, seekable(Peeked(stream), True) as file:
                parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                batches = parquet.iter_batches(_PAGE_ROWS, columns=list(columns), use_threads=False)
                yield from map(pa.table, batches)
        except FileGone as error:
            raise PassingFault(f"Cannot read {url}: upkeep has just removed it.") from error
