"""One job's view of the ledger, kept up to date with every writer's batches."""

from collections.abc import Mapping

import pyarrow as pa

from icefeed.errors import IcefeedError
from icefeed.ledger import rejects
from icefeed.ledger.cache import IndexCache
from icefeed.ledger.entries import Entries
from icefeed.ledger.index import Index
from icefeed.ledger.keys import KEY_COLUMNS, FileKeys
from icefeed.ledger.keyset import KeySet
from icefeed.ledger.protocol import Committer, StagedBatch
from icefeed.ledger.reader import LedgerReader
from icefeed.ledger.state import State
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.storage.files import storable
from icefeed.tables.marker import Marker


class Ledger:
    """Which files the job has recorded, and the state that its last batch left."""

    def __init__(self, tables: Tables, job: str, source: str, index: Index, retry: Retry) -> None:
        self.job = job
        self.index = index
        self.reader = LedgerReader(tables.ledger, job)
        self.last_batch = 0
        self.last_is_void = False
        self.is_new = True
        """No batch has landed."""
        self.state = State()
        self.source = self.last_source = storable(source)
        self._tables = tables
        self._retry = retry
        self._committer = Committer(tables, job, retry)
        self._cache = IndexCache(index, tables.ledger.uuid, job)
        self._cached = 0
        self._void: set[int] = set()
        self._other_sources: set[str] = set()
        self._is_starting = True

    def catch_up(self) -> None:
        """Settle the last batch, then take in whatever landed since the last look."""
        self._take_in(self._committer.settle(), is_writer=True)
        self._is_starting = False

    def look(self) -> int | None:
        """Take in what has landed, and write nothing. Returns the batch that is in doubt."""
        last, decided = self._committer.markers()
        self._take_in(decided, is_writer=False)
        return last if last > decided.batch else None

    def commit(self, batch: StagedBatch, rows: pa.RecordBatch) -> bool:
        """`rows` are the batch's ledger rows. If False, catch up and choose the files again."""
        if not self._committer.commit(batch):
            return False
        self.index.add(pa.table(rows))
        self._note(rows[:1].to_pylist()[0])
        if rows["amends_batch"].null_count < rows.num_rows:
            self._delete_superseded(batch.number)
        self.last_batch, self.last_is_void = batch.number, False
        self._cache.bound(is_writer=True)
        self._cache.save(batch.number, batch.attempt, self._void)
        return True

    def entries(self, as_of: int | None = None) -> Entries:
        return Entries(self.reader, self.last_batch if as_of is None else as_of, self._void)

    def skipped_at_first(self, reason: str) -> KeySet:
        """The versions that batch 1 skipped for this reason, even if it was voided."""
        versions = KeySet()
        rows = self.reader.rows(KEY_COLUMNS, batch=[1], reason=[reason])
        versions.add(FileKeys.stored(rows).file)
        return versions

    def state_at_first(self) -> State:
        """That of batch 1, even if it was voided."""
        return State.decode(self.reader.record(1)["job_state"])

    def _take_in(self, last: Marker, is_writer: bool) -> None:
        if last.batch <= self.last_batch:
            return
        if not self.last_batch and (saved := self._cache.load(last.batch, self._attempt)):
            self._void, self._cached = saved.void, saved.batch
        first = max(self.last_batch, self._cached) + 1
        sizes, void = self.reader.batches(first, last.batch) if first <= last.batch else ({}, set())
        void |= {last.batch} if last.void else set()
        self._check_whole(sizes, first, last.batch)
        self._void |= void
        if newest := max(sizes.keys() - void, default=0 if self.last_batch else self._cached):
            for page in self.reader.keys(sizes, void) if sizes else ():
                self.index.add(page)
                self._cache.bound(is_writer)
            self._note(record := self.reader.record(newest))
            self._cache.save(newest, record["attempt"], {n for n in self._void if n < newest})
            if is_writer:
                self._notice_source(self.last_source)
                self._delete_superseded(newest)  # Its driver may have died before that.
        self.last_batch, self.last_is_void = last.batch, last.void

    def _attempt(self, batch: int) -> str:
        return str(self.reader.record(batch)["attempt"])

    def _note(self, record: Mapping[str, str]) -> None:
        self.state, self.last_source = State.decode(record["job_state"]), record["source"]
        self.is_new = False

    def _delete_superseded(self, batch: int) -> None:
        self._retry.call(lambda: rejects.delete_superseded(self._tables, self.job, batch))

    def _check_whole(self, sizes: Mapping[int, int], first: int, last: int) -> None:
        """Every batch leaves at least one row, so a gap is someone's DELETE."""
        if lost := next((n for n in range(first, last + 1) if n not in sizes), None):
            raise IcefeedError(
                f"The rows of batch {lost} were deleted from {self._tables.ledger.name}, so its "
                "files would load again. Roll the ledger back to its snapshot before that DELETE."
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
