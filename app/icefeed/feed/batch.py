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
    """Knows what the ledger's entries mean under the present config."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.first_state = State()
        self._ledger = ledger
        self._settings = settings
        self._destination = settings.destination
        self._merged_before: int | None = None
        self._column_id: int | None = None

    def look_at(self, table: Table) -> None:
        """Notes which column now names each row's file. To be called before each batch."""
        if self._destination.lineage and self._destination.format == "iceberg":
            column = table.info().schema.by_name.get(SOURCE_FILE.name)
            self._column_id = column.id if column else None

    def state(self) -> State:
        """What the next batch hands on, unless it has more to say."""
        ledger, destination = self._ledger, self._destination
        state = self.first_state if ledger.is_new else ledger.state
        since = state.lineage_since_batch
        if since is None or state.lineage_column_id not in (None, self._column_id):
            since = ledger.last_batch + 1
        return replace(
            state,
            former_sources=tuple(
                sorted({*state.former_sources, ledger.last_source} - {ledger.source})
            ),
            newest_merged_micros=self._newest_merged_micros(state),
            lineage_since_batch=since if destination.lineage else None,
            lineage_column_id=self._column_id,
            cleared_after_seconds=self._settings.cleared_after_seconds,
            cleared_before_micros=self._cleared_before_micros(state),
        )

    def record(
        self, action: str, rows: Sequence[FileResult], state: State | None, started_micros: int
    ) -> BatchRecord:
        ledger, state = self._ledger, state or self.state()
        if state.newest_merged_micros is not None and not self._destination.order_by:
            times = (min(r.file.modified_micros, started_micros) for r in rows if r.rows_loaded)
            state = replace(state, newest_merged_micros=max([state.newest_merged_micros, *times]))
        return BatchRecord(
            ledger.job,
            ledger.last_batch + 1,
            uuid.uuid4().hex,
            ledger.last_is_void,
            ledger.source,
            state,
            started_micros,
            rows,
            action,
        )

    def is_traceable(self, entry: Entry) -> bool:
        """Whether all its rows name their file. Loading it again would otherwise double them."""
        since = self.state().lineage_since_batch
        if entry.result.outcome == Outcome.LOADED:
            return since is not None and entry.batch >= since and entry.result.reason != UNTRACED
        return entry.result.outcome != Outcome.ADOPTED and entry.result.reason != MOVED

    def continuing(self, entry: Entry, result: FileResult) -> FileResult:
        """For an entry that also stands for the rows of an earlier one."""
        would_mislead = self._destination.lineage and not self.is_traceable(entry)
        return replace(result, reason=UNTRACED) if would_mislead else result

    def _cleared_before_micros(self, state: State) -> int | None:
        """Moves on with the clock for as long as files are cleared, and never back."""
        known, now = state.cleared_before_micros, time.time_ns() // 1000
        # The config of the last batch may have been at work until just now.
        times = {state.cleared_after_seconds, self._settings.cleared_after_seconds}
        waits = [seconds for seconds in times if seconds is not None]
        has_parts = self._settings.source.delivery.is_of_folders
        # A job of single files may turn to deliveries later. Its state must not change for nothing.
        if waits and (has_parts or len(times) > 1):
            return max(known or 0, now - int(min(waits) * 1e6))
        if known is None and has_parts and (state.archives or state.cleared.batch):
            return now  # Nothing says which files went.
        return known

    def _newest_merged_micros(self, state: State) -> int | None:
        to = self._destination
        if to.mode != "upsert" or to.order_by not in (None, SOURCE_MODIFIED_AT.name):
            return None
        if state.newest_merged_micros is not None:
            return state.newest_merged_micros
        if self._merged_before is None:
            self._merged_before = self._ledger.entries().newest_loaded_micros()
        return self._merged_before
