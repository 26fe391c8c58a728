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
from icefeed.storage.files import escape_surrogates
from icefeed.tables.marker import Marker


class Ledger:
    """Which files the job has recorded, and the state that its last batch left."""

    def __init__(self, tables: Tables, job: str, source: str, index: Index, retry: Retry) -> None:
        self.job = job
        self.index = index
        self.reader = LedgerReader(tables.ledger, job)
        self.last_batch = 0
        """The last batch that is known to be decided: it has landed, or is void."""
        self.last_is_void = False
        self.is_new = True
        """Whether no batch has landed yet."""
        self.state = State()
        self.source = escape_surrogates(source)
        """The path or queue that this driver loads from."""
        self.last_source = self.source
        """The path or queue of the last batch that has landed."""
        self._tables = tables
        self._retry = retry
        self._committer = Committer(tables, job, retry)
        self._cache = IndexCache(index, tables.ledger.uuid, job)
        self._cached_batch = 0
        """The batch up to which the cache has filled the index."""
        self._void: set[int] = set()
        self._other_sources: set[str] = set()
        self._is_starting = True

    def catch_up(self) -> None:
        """Settles the last batch if it is in doubt, then takes in what has landed meanwhile."""
        self._take_in(self._committer.settle(), is_writer=True)
        self._is_starting = False

    def catch_up_read_only(self) -> int | None:
        """Takes in what has landed, and writes nothing. Returns the batch in doubt, if any."""
        last, decided = self._committer.markers()
        self._take_in(decided, is_writer=False)
        return last if last > decided.batch else None

    def commit(self, batch: StagedBatch, rows: pa.RecordBatch) -> bool:
        """Commits a batch, and returns whether it has landed. `rows` are its rows in the ledger.

        If it has not, the caller must catch up and choose the files again.
        """
        if not self._committer.commit(batch):
            return False
        self.index.add(pa.table(rows))
        self._take_state(rows[:1].to_pylist()[0])
        if rows["amends_batch"].null_count < rows.num_rows:
            self._delete_superseded(batch.number)
        self.last_batch = batch.number
        self.last_is_void = False
        self._cache.spill_if_large(is_writer=True)
        self._cache.save(batch.number, batch.attempt, self._void)
        return True

    def entries(self, as_of: int | None = None) -> Entries:
        """Returns the entries up to this batch, or else up to the last that was taken in."""
        return Entries(self.reader, self.last_batch if as_of is None else as_of, self._void)

    def skipped_at_first(self, reason: str) -> KeySet:
        """Returns the versions that batch 1 skipped for this reason, even if it was voided."""
        versions = KeySet()
        rows = self.reader.rows(KEY_COLUMNS, batch=[1], reason=[reason])
        versions.add(FileKeys.stored(rows).file)
        return versions

    def state_at_first(self) -> State:
        """Returns the state that batch 1 recorded, even if it was voided."""
        return State.decode(self.reader.record(1)["job_state"])

    def _take_in(self, last: Marker, is_writer: bool) -> None:
        """Reads the batches that it has not seen, up to the decided one that `last` names."""
        if last.batch <= self.last_batch:
            return
        if not self.last_batch:
            self._load_cache(last.batch)
        sizes, void = self._read_batches(max(self.last_batch, self._cached_batch) + 1, last)
        self._void |= void
        # At a start, the state may have to come from the batch with which the cache ends.
        fallback = 0 if self.last_batch else self._cached_batch
        newest = max(sizes.keys() - void, default=fallback)
        if newest:
            if sizes:
                self._add_to_index(sizes, void, is_writer)
            self._take_in_newest(newest, is_writer)
        self.last_batch = last.batch
        self.last_is_void = last.void

    def _load_cache(self, last_batch: int) -> None:
        if saved := self._cache.load(last_batch, self._attempt):
            self._void = saved.void
            self._cached_batch = saved.batch

    def _read_batches(self, first: int, last: Marker) -> tuple[dict[int, int], set[int]]:
        """Returns each batch's number of rows from `first` on, and the batches that are void."""
        sizes: dict[int, int] = {}
        void: set[int] = set()
        if first <= last.batch:
            sizes, void = self.reader.batches(first, last.batch)
        if last.void:  # No later batch says so yet.
            void.add(last.batch)
        self._check_no_gap(sizes, first, last.batch)
        return sizes, void

    def _add_to_index(self, sizes: Mapping[int, int], void: set[int], is_writer: bool) -> None:
        for page in self.reader.keys(sizes, void):
            self.index.add(page)
            self._cache.spill_if_large(is_writer)

    def _take_in_newest(self, batch: int, is_writer: bool) -> None:
        """Takes the state from the newest batch that has landed, and finishes its driver's work."""
        record = self.reader.record(batch)
        self._take_state(record)
        self._cache.save(batch, record["attempt"], {n for n in self._void if n < batch})
        if is_writer:
            self._warn_of_other_source(self.last_source)
            self._delete_superseded(batch)  # Its driver may have died before that.

    def _attempt(self, batch: int) -> str:
        return str(self.reader.record(batch)["attempt"])

    def _take_state(self, record: Mapping[str, str]) -> None:
        self.state = State.decode(record["job_state"])
        self.last_source = record["source"]
        self.is_new = False

    def _delete_superseded(self, batch: int) -> None:
        self._retry.call(lambda: rejects.delete_superseded(self._tables, self.job, batch))

    def _check_no_gap(self, sizes: Mapping[int, int], first: int, last: int) -> None:
        """Raises if a batch is missing. Each leaves at least one row, so someone has deleted it."""
        if lost := next((n for n in range(first, last + 1) if n not in sizes), None):
            raise IcefeedError(
                f"The rows of batch {lost} were deleted from {self._tables.ledger.name}, so its "
                "files would load again. Roll the ledger back to its snapshot before that DELETE."
            )

    def _warn_of_other_source(self, source: str) -> None:
        """Warns if a batch came from another source: the job has moved, or two share its name."""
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
