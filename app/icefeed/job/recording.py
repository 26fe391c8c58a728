"""Commits a staged batch with its ledger record, for the job and for the commands alike."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from icefeed.job.stager import StagedRows, Stager
from icefeed.ledger.entries import UNTRACED, Entry
from icefeed.ledger.index import Choice
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.protocol import StagedBatch
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.skips import MOVED, OVERWRITTEN
from icefeed.logs import log
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.staging.receipts import FileResult, Outcome

LINEAGE_KEY = "lineage_since_batch"
ACCEPTED_KEY = "accepted"
FORMER_KEY = "former_sources"
MERGED_KEY = "newest_merged_micros"
"""Of the files that an upsert has merged without keeping an order in their rows."""


class Recorder:
    def __init__(self, ledger: Ledger, stager: Stager, first_state: Mapping[str, Any]) -> None:
        self._ledger = ledger
        self._stager = stager
        self._first_state = first_state
        self._destination = destination = stager.settings.destination
        self._has_lineage = destination.lineage
        self._merged_before: int | None = None

    def state(self) -> dict[str, Any]:
        """What the next batch hands on, unless it has more to say."""
        ledger, destination = self._ledger, self._destination
        state = dict(self._first_state if ledger.job_state is None else ledger.job_state)
        if former := {*state.pop(FORMER_KEY, ()), ledger.last_source} - {ledger.source}:
            state[FORMER_KEY] = sorted(former)
        if destination.mode != "upsert" or destination.order_by not in (
            None,
            SOURCE_MODIFIED_AT.name,
        ):
            state.pop(MERGED_KEY, None)
        elif MERGED_KEY not in state:
            if self._merged_before is None:
                self._merged_before = (
                    ledger.entries().newest_loaded_micros() if ledger.job_state is not None else 0
                )
            state[MERGED_KEY] = self._merged_before
        since = state.pop(LINEAGE_KEY, ledger.last_batch + 1)
        return state | ({LINEAGE_KEY: since} if self._has_lineage else {})

    def is_traceable(self, entry: Entry) -> bool:
        """Whether all its rows name their file. Loading it again would otherwise double them."""
        since = self.state().get(LINEAGE_KEY)
        if entry.result.outcome == Outcome.LOADED:
            return since is not None and entry.batch >= since and entry.result.reason != UNTRACED
        return entry.result.outcome != Outcome.ADOPTED and entry.result.reason != MOVED

    def continuing(self, entry: Entry, result: FileResult) -> FileResult:
        """For an entry that also stands for the rows of an earlier one."""
        would_mislead = self._has_lineage and not self.is_traceable(entry)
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

    def commit(
        self,
        staged: StagedRows,
        results: Sequence[FileResult],
        state: Mapping[str, Any],
        started: float,
        action: str = "load",
    ) -> bool:
        """If False, catch up and choose again."""
        ledger = self._ledger
        if MERGED_KEY in state and not self._destination.order_by:
            times = (
                min(r.file.modified_micros, int(started * 1e6)) for r in results if r.rows_loaded
            )
            state = {**state, MERGED_KEY: max([state[MERGED_KEY], *times])}
        record = BatchRecord(
            ledger.job,
            ledger.last_batch + 1,
            uuid.uuid4().hex,
            ledger.last_is_void,
            ledger.source,
            state,
            int(started * 1e6),
            results,
            action,
        )
        staged_record, rows = self._stager.stage_record(record)
        batch = StagedBatch(record.batch, record.attempt, staged_record, staged.beside, staged.rows)
        return ledger.commit(batch, rows)
