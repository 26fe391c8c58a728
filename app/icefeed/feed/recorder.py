"""A batch's record in the ledger, and the state that it hands on."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from icefeed.config.settings import Settings
from icefeed.ledger.entries import UNTRACED, Entry
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.skips import MOVED
from icefeed.ledger.state import State
from icefeed.schema.own_columns import SOURCE_FILE, SOURCE_MODIFIED_AT
from icefeed.tables.table import Table
from icefeed.worker.receipts import FileResult, Outcome


class Recorder:
    """Makes each batch's record and state, and knows which entries' rows have lineage."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.first_state = State()
        """The state that the job's first batch starts from."""
        self._ledger = ledger
        self._settings = settings
        self._destination = settings.destination
        self._newest_loaded_micros: int | None = None
        self._lineage_column_id: int | None = None

    def note_lineage_column(self, table: Table) -> None:
        """Notes which column now names each row's file. To be called before each batch."""
        if self._destination.lineage and self._destination.format == "iceberg":
            column = table.info().schema.by_name.get(SOURCE_FILE.name)
            self._lineage_column_id = column.id if column else None

    def state(self) -> State:
        """Returns the state that the next batch hands on, unless it has more to say."""
        ledger = self._ledger
        state = self.first_state if ledger.is_new else ledger.state
        former_sources = {*state.former_sources, ledger.last_source} - {ledger.source}
        return replace(
            state,
            former_sources=tuple(sorted(former_sources)),
            newest_merged_micros=self._newest_merged_micros(state),
            lineage_since_batch=self._lineage_since_batch(state),
            lineage_column_id=self._lineage_column_id,
            cleared_after_seconds=self._settings.cleared_after_seconds,
            cleared_before_micros=self._cleared_before_micros(state),
        )

    def record(
        self, action: str, rows: Sequence[FileResult], state: State | None, started_micros: int
    ) -> BatchRecord:
        """Returns the ledger's record of the next batch."""
        ledger = self._ledger
        state = state or self.state()
        if state.newest_merged_micros is not None and not self._destination.order_by:
            times = (min(r.file.modified_micros, started_micros) for r in rows if r.rows_loaded)
            state = replace(state, newest_merged_micros=max([state.newest_merged_micros, *times]))
        return BatchRecord(
            job=ledger.job,
            batch=ledger.last_batch + 1,
            attempt=uuid.uuid4().hex,
            previous_void=ledger.last_is_void,
            source=ledger.source,
            state=state,
            started_micros=started_micros,
            results=rows,
            action=action,
        )

    def is_traceable(self, entry: Entry) -> bool:
        """Whether all the entry's rows name their file. If not, loading it again doubles them."""
        since = self.state().lineage_since_batch
        if entry.result.outcome == Outcome.LOADED:
            return since is not None and entry.batch >= since and entry.result.reason != UNTRACED
        return entry.result.outcome != Outcome.ADOPTED and entry.result.reason != MOVED

    def with_lineage_of(self, entry: Entry, result: FileResult) -> FileResult:
        """Marks a result as untraced if it also stands for an entry whose rows lack lineage.

        The later batch would otherwise suggest that all the file's rows can be found.
        """
        if self._destination.lineage and not self.is_traceable(entry):
            return replace(result, reason=UNTRACED)
        return result

    def _lineage_since_batch(self, state: State) -> int | None:
        """Returns the batch from which on all rows name their file, in the present column."""
        if not self._destination.lineage:
            return None
        is_same_column = state.lineage_column_id in (None, self._lineage_column_id)
        if state.lineage_since_batch is not None and is_same_column:
            return state.lineage_since_batch
        return self._ledger.last_batch + 1

    def _cleared_before_micros(self, state: State) -> int | None:
        """Returns the time such that `after_load` may have taken any part recorded before it.

        It moves on with the clock for as long as files are cleared, and never back.
        """
        known = state.cleared_before_micros
        now = time.time_ns() // 1000
        # The config of the last batch may have been at work until just now.
        last_wait, present_wait = state.cleared_after_seconds, self._settings.cleared_after_seconds
        waits = [seconds for seconds in (last_wait, present_wait) if seconds is not None]
        has_parts = self._settings.source.delivery.has_folders
        # A job of single files may turn to deliveries later. Its state must not change for nothing.
        if waits and (has_parts or last_wait != present_wait):
            return max(known or 0, now - int(min(waits) * 1e6))
        if known is None and has_parts and (state.archives or state.cleared.batch):
            return now  # Nothing says which files went.
        return known

    def _newest_merged_micros(self, state: State) -> int | None:
        """Returns the time of the newest merged file, for an upsert by the files' times."""
        destination = self._destination
        has_own_order = destination.order_by not in (None, SOURCE_MODIFIED_AT.name)
        if destination.mode != "upsert" or has_own_order:
            return None
        if state.newest_merged_micros is not None:
            return state.newest_merged_micros
        if self._newest_loaded_micros is None:
            self._newest_loaded_micros = self._ledger.entries().newest_loaded_micros()
        return self._newest_loaded_micros
