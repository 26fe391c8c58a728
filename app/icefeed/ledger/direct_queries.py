"""What a start must learn from the ledger, read in Python where the table allows it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import FileDenied
from icefeed.ledger.keys import KEY_COLUMNS
from icefeed.ledger.queries import LedgerQueries
from icefeed.logs import log
from icefeed.storage.access import AwsAccess
from icefeed.tables.iceberg.scans import pages_of, plain_files
from icefeed.tables.iceberg.table import IcebergTable

_SHARED = ["previous_void", "source", "job_state"]


class DirectQueries(LedgerQueries):
    def __init__(
        self, table: IcebergTable, job: str, access: Callable[[], AwsAccess | None]
    ) -> None:
        """`access` is None if Python cannot reach the table's files."""
        super().__init__(table, job)
        self._iceberg = table
        self._access = access

    def batches(self, first: int, last: int) -> tuple[dict[int, int], set[int]]:
        if (pages := self._pages(first, last, "previous_void", "path_key")) is None:
            return super().batches(first, last)
        sizes, void = Counter[int](), set()
        try:
            for page in pages:
                groups = page.group_by(["batch", "previous_void"], use_threads=False)
                for row in groups.aggregate([("path_key", "count")]).to_pylist():
                    sizes[row["batch"]] += row["path_key_count"]
                    void |= {row["batch"] - 1} if row["previous_void"] else set()
        except FileDenied as denial:
            log.info("The ledger is read through Spark, which is slower. %s", denial)
            self._access = lambda: None
            return super().batches(first, last)
        return dict(sorted(sizes.items())), void

    def keys(self, sizes: Mapping[int, int], void: Collection[int] = ()) -> Iterator[pa.Table]:
        columns = ("outcome", "reason", *KEY_COLUMNS)
        if not sizes or (pages := self._pages(min(sizes), max(sizes), *columns)) is None:
            return super().keys(sizes, void)
        left_out = pa.array(void, pa.int64())
        return (
            page.filter(pc.and_not(page["path_key"].is_valid(), pc.is_in(page["batch"], left_out)))
            for page in pages
        )

    def record(self, batch: int) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for page in self._pages(batch, batch, "amends_batch", *_SHARED) or ():
            amends = record.get("amends", 0) + pc.count(page["amends_batch"]).as_py()
            record = page.select(_SHARED)[:1].to_pylist()[0] | {"amends": amends}
        return record or super().record(batch)

    def _pages(self, first: int, last: int, *columns: str) -> Iterator[pa.Table] | None:
        access = self._access()
        if access is None or (urls := plain_files(self._iceberg, "batch", first, last)) is None:
            return None

        def wanted(page: pa.Table) -> pa.Table:
            batch = page["batch"]
            is_within = pc.and_(pc.greater_equal(batch, first), pc.less_equal(batch, last))
            return page.filter(pc.and_(pc.equal(page["job"], self._job), is_within))

        return filter(len, map(wanted, pages_of(urls, ["job", "batch", *columns], access)))
