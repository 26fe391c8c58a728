"""One job's view of the ledger, kept up to date with every writer's batches."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import IcefeedError
from icefeed.ledger import rejects
from icefeed.ledger.direct_queries import DirectQueries
from icefeed.ledger.entries import Entries
from icefeed.ledger.index import Index
from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import KeySet
from icefeed.ledger.protocol import Protocol, StagedBatch
from icefeed.ledger.queries import LedgerQueries, rejected_messages
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.retry import Patience
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import SourceFile, storable
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.marker import Marker


class Ledger:
    def __init__(
        self,
        tables: Tables,
        job: str,
        source: str,
        index: Index,
        patience: Patience,
        direct_access: Callable[[], AwsAccess | None] = lambda: None,
    ) -> None:
        """`direct_access` is how Python reaches the ledger's files, if it can."""
        self.index = index
        self._queries = (
            DirectQueries(tables.ledger, job, direct_access)
            if isinstance(tables.ledger, IcebergTable) and not index.needs_batch_order
            else LedgerQueries(tables.ledger, job)
        )
        self.last_batch = 0
        self.last_is_void = False
        self.job_state: Mapping[str, Any] | None = None
        """As the last batch that landed left it; None before the first."""
        self.job = job
        self._tables = tables
        self._patience = patience
        self._void: set[int] = set()
        self._name = tables.ledger.name
        self.source = storable(source)
        self._protocol = Protocol(tables, job, patience)
        self._other_sources: set[str] = set()
        self._is_starting = True
        self.last_source = self.source
        """That of the last batch that landed."""

    def catch_up(self) -> None:
        """Settle the last batch, then take in whatever landed since the last look."""
        self._take_in(self._protocol.settle(), is_writer=True)
        self._is_starting = False

    def look(self) -> int | None:
        """Take in what has landed, and write nothing. Returns the batch that is in doubt."""
        last, decided = self._protocol.markers()
        self._take_in(decided, is_writer=False)
        return last if last > decided.batch else None

    def commit(self, batch: StagedBatch, rows: pa.RecordBatch) -> bool:
        """`rows` are the batch's ledger rows. If False, catch up and choose the files again."""
        if not self._protocol.commit(batch):
            return False
        self.index.add(pa.table(rows))
        self.job_state, self.last_source = json.loads(rows["job_state"][0].as_py()), self.source
        if rows["amends_batch"].null_count < rows.num_rows:
            self._delete_superseded(batch.number)
        self.last_batch, self.last_is_void = batch.number, False
        return True

    def entries(self, as_of: int | None = None) -> Entries:
        last = self.last_batch if as_of is None else as_of
        return Entries(self._tables.ledger, self.job, last, self._void)

    def skipped_at_first(self, reason: str) -> KeySet:
        """The versions that batch 1 skipped for this reason, even if it was voided."""
        versions = KeySet()
        for page in self._queries.keys(self._queries.batches(1, 1)[0]):
            versions.add(FileKeys.stored(page.filter(pc.field("reason") == reason)).file)
        return versions

    def state_at_first(self) -> Mapping[str, Any]:
        """That of batch 1, even if it was voided."""
        return dict(json.loads(self._queries.record(1)["job_state"]))

    def last_loaded(self, count: int) -> list[SourceFile]:
        return self._queries.last_loaded(self.last_batch, count)

    def kept_messages(self, message_ids: Sequence[str]) -> set[str]:
        """Those that a batch that landed has put in the rejects."""
        return rejected_messages(self._tables.rejects, self.job, self.last_batch, message_ids)

    def _take_in(self, last: Marker, is_writer: bool) -> None:
        if last.batch <= self.last_batch:
            return
        sizes, void = self._queries.batches(self.last_batch + 1, last.batch)
        void |= {last.batch} if last.void else set()
        self._check_whole(sizes, last.batch)
        self._void |= void
        if newest := max(sizes.keys() - void, default=None):
            for page in self._queries.keys(sizes, void):
                self.index.add(page)
            record = self._queries.record(newest)
            self.job_state, self.last_source = json.loads(record["job_state"]), record["source"]
            if is_writer:
                self._notice_source(record["source"])
                if record["amends"]:  # Its driver may have died before it got that far.
                    self._delete_superseded(newest)
        self.last_batch, self.last_is_void = last.batch, last.void

    def _delete_superseded(self, batch: int) -> None:
        self._patience.retry(lambda: rejects.delete_superseded(self._tables, self.job, batch))

    def _check_whole(self, sizes: Mapping[int, int], last: int) -> None:
        """Every batch leaves at least one row, so a gap is someone's DELETE."""
        if lost := next((n for n in range(self.last_batch + 1, last + 1) if n not in sizes), None):
            raise IcefeedError(
                f"The rows of batch {lost} were deleted from {self._name}, so its files would "
                "load again. Roll the ledger back to its snapshot before that DELETE."
            )

    def _notice_source(self, source: str) -> None:
        if source == self.source or source in self._other_sources:
            return
        if self._is_starting:
            news = (
                "Its last batch came from %s, not %s; files that have moved with it do not load "
                "again. If that job still runs,"
            )
        else:
            news = "Another live job with this name loads from %s, not %s. They slow each other:"
            self._other_sources.add(source)
        log.warning(f"Job %r: {news} give each its own `name`.", self.job, source, self.source)
