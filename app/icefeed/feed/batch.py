"""A batch's record in the ledger, and the state that it hands on."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from icefeed.config.settings import Destination
from icefeed.ledger.entries import UNTRACED, Entry
from icefeed.ledger.index import Choice
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.skips import MOVED, OVERWRITTEN
from icefeed.ledger.state import State
from icefeed.logs import log
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.staging.receipts import FileResult, Outcome


class Recorder:
    """Knows what the ledger's entries mean under the present config."""

    def __init__(self, ledger: Ledger, destination: Destination) -> None:
        self.first_state = State()
        self._ledger = ledger
        self._destination = destination
        self._merged_before: int | None = None

    def state(self) -> State:
        """What the next batch hands on, unless it has more to say."""
        ledger, destination = self._ledger, self._destination
        state = self.first_state if ledger.is_new else ledger.state
        since = state.lineage_since_batch or ledger.last_batch + 1
        return replace(
            state,
            former_sources=tuple(
                sorted({*state.former_sources, ledger.last_source} - {ledger.source})
            ),
            newest_merged_micros=self._newest_merged_micros(state),
            lineage_since_batch=since if destination.lineage else None,
        )

    def record(
        self, action: str, rows: Sequence[FileResult], state: State | None, started: float
    ) -> BatchRecord:
        ledger, state, started_micros = self._ledger, state or self.state(), int(started * 1e6)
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

    def to_replace(self, choice: Choice) -> list[Entry]:
        """What the new content supersedes. A file whose old rows cannot be found is skipped."""
        if not choice.replacing:
            return []
        entries = self._ledger.entries().of_paths(file.url for file in choice.replacing)
        stuck = {entry.file.url for entry in entries if not self.is_traceable(entry)}
        for file in (file for file in choice.replacing if file.url in stuck):
            log.warning(
                "%s cannot replace its rows: they loaded without lineage, or from another path.",
                file.url,
            )
            choice.load.remove(file)
            choice.skip[file] = OVERWRITTEN
        return [entry for entry in entries if entry.stands and entry.file.url not in stuck]

    def _newest_merged_micros(self, state: State) -> int | None:
        to = self._destination
        if to.mode != "upsert" or to.order_by not in (None, SOURCE_MODIFIED_AT.name):
            return None
        if state.newest_merged_micros is not None:
            return state.newest_merged_micros
        if self._merged_before is None:
            self._merged_before = self._ledger.entries().newest_loaded_micros()
        return self._merged_before
