"""Commits a staged batch with its ledger record, for the job and for the commands alike."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from icefeed.job.stager import StagedRows, Stager
from icefeed.ledger.entries import UNTRACED, Entry
from icefeed.ledger.index import OVERWRITTEN, Choice
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.protocol import StagedBatch
from icefeed.ledger.records import BatchRecord
from icefeed.logs import log
from icefeed.staging.receipts import FileResult, Outcome

LINEAGE_KEY = "lineage_since_batch"


class Recorder:
    def __init__(
        self, ledger: Ledger, stager: Stager, first_state: Mapping[str, Any], has_lineage: bool
    ) -> None:
        self._ledger = ledger
        self._stager = stager
        self._first_state = first_state
        self._has_lineage = has_lineage

    def state(self) -> dict[str, Any]:
        """What the next batch hands on, unless it has more to say."""
        stored = self._ledger.job_state
        state = dict(self._first_state if stored is None else stored)
        since = state.pop(LINEAGE_KEY, self._ledger.last_batch + 1)
        return state | ({LINEAGE_KEY: since} if self._has_lineage else {})

    def is_traceable(self, entry: Entry) -> bool:
        """Whether all its rows name their file. Loading it again would otherwise double them."""
        since = self.state().get(LINEAGE_KEY)
        if entry.result.outcome == Outcome.LOADED:
            return since is not None and entry.batch >= since and entry.result.reason != UNTRACED
        return entry.result.outcome != Outcome.ADOPTED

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
            log.warning("%s cannot replace its rows: they loaded without lineage.", file.url)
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
        batch = StagedBatch(
            record.batch, record.attempt, staged_record, staged.rejects, staged.rows
        )
        return ledger.commit(batch, rows)
