"""`retry`: failed and skipped files are read whole, and of other files the rejected rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from icefeed.config.settings import Settings
from icefeed.discovery.naming import Naming
from icefeed.discovery.offer import NEWEST_KEY
from icefeed.discovery.selection import EXCLUDED
from icefeed.job.command_batches import CommandBatches, Plan
from icefeed.job.existing import check_adoption
from icefeed.job.recording import MERGED_KEY
from icefeed.job.report import Totals
from icefeed.job.screening import OUT_OF_ORDER, Screening
from icefeed.job.session import Session
from icefeed.ledger import rejects
from icefeed.ledger.entries import READ, Entry, everything, superseding
from icefeed.ledger.skips import TOO_OLD, is_set_aside
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile

# Their text passes through the driver.
MOST_REJECTS = 200_000

_Identity = tuple[str, str]


class Retrier:
    """A retried row loads in the very commit that supersedes its reject, so never twice."""

    def __init__(self, settings: Settings, session: Session, patience: Patience) -> None:
        self._settings = settings
        self._batches = CommandBatches.on_existing(settings, session, patience)
        self._ledger = self._batches.ledger
        self._screening = Screening(self._batches.source, self._ledger, self._batches.recorder)
        self._tried: set[_Identity] = set()
        self._in_hand: set[_Identity] = set()
        self._is_last = False

    def retry(self, globs: Sequence[str]) -> Totals:
        while True:
            done = self._batches.commit("retry", lambda: self._plan(globs))
            self._tried |= self._in_hand
            if self._is_last:
                return done.totals

    def _plan(self, globs: Sequence[str]) -> Plan:
        check_adoption(self._ledger)
        batches, entries = self._batches, self._next_entries(globs)
        whole = {e.file.url: e for e in entries if e.result.outcome != Outcome.LOADED}
        partial = {e.file: e for e in entries if e.file.url not in whole}
        kept = rejects.kept_of(batches.tables, self._ledger.job, list(partial.values()))
        if lost := len(partial) - len(kept):
            log.warning("The rejects of %s were deleted; reload reads them.", counted(lost, "file"))
        present, missed = self._present(whole)
        choice, unread, earlier = self._screening.choose(present)
        files = sorted([*choice.load, *kept], key=lambda file: (file.modified_micros, file.url))
        later = {file.url for file in choice.later}
        self._is_last &= not later
        self._in_hand = {entry.file.identity for entry in entries if entry.file.url not in later}
        self._in_hand |= {file.identity for file in choice.load}

        def recorded(results: list[FileResult]) -> list[FileResult]:
            read = [r for r in results if r.file not in kept and r.outcome != Outcome.GONE]
            read += [row for row in unread if not _is_as_before(row, whole[row.file.url])]
            parts = [r for r in results if r.file in kept and r.outcome in READ]
            return [
                *(_in_place_of(row, whole[row.file.url]) for row in superseding(read, earlier)),
                *(self._added_to(partial[result.file], result) for result in parts),
            ]

        failed = {entry.file for entry in whole.values() if entry.result.outcome == Outcome.FAILED}
        order = replace(
            batches.order(files, {entry.file.url for entry in earlier}),
            kept=kept,
            retried={*kept, *failed.intersection(files)},
            unordered_micros=batches.recorder.state().get(MERGED_KEY, 0),
        )
        return Plan(order, recorded, missed + list(filter(is_set_aside, unread)))

    def _next_entries(self, globs: Sequence[str]) -> list[Entry]:
        """One version of each path, and no more than a batch should hold."""
        entries, selection = self._ledger.entries(), self._batches.source.selection
        naming, limits = Naming(globs, selection.root), self._settings.source.file
        narrowed = entries.named(naming.hints, naming.picked) if globs else everything
        oldest = limits.oldest_micros((self._ledger.job_state or {}).get(NEWEST_KEY))

        def is_wanted(entry: Entry) -> bool:
            url, result = entry.file.url, entry.result
            objection = selection.objection(url)
            if result.outcome == Outcome.SKIPPED:
                is_old = result.reason == TOO_OLD and entry.file.modified_micros < oldest
                return not (objection or is_old)
            is_elsewhere = result.outcome == Outcome.FAILED and self._screening.was_left_behind(url)
            return objection != EXCLUDED and not is_elsewhere

        found = entries.retriable(narrowed, with_existing=bool(limits.include_existing))
        waiting = [e for e in found if e.file.identity not in self._tried and is_wanted(e)]
        waiting.sort(key=lambda entry: (entry.file.modified_micros, entry.file.url))
        chosen: dict[str, Entry] = {}
        rows = size = 0
        for entry in waiting:
            rows += entry.result.rows_rejected
            size += 0 if entry.result.rows_rejected else entry.file.size
            is_over = rows > MOST_REJECTS or size > limits.max_bytes_per_trigger
            if chosen and (is_over or len(chosen) >= limits.max_files_per_trigger):
                break
            chosen.setdefault(entry.file.url, entry)
        self._is_last = len(chosen) == len(waiting)
        return list(chosen.values())

    def _present(self, whole: Mapping[str, Entry]) -> tuple[list[SourceFile], list[FileResult]]:
        """Of a file that was corrected, the new content loads, unless the job has seen to it."""
        late = {entry.file for entry in whole.values() if entry.result.reason == OUT_OF_ORDER}
        present, missed = self._batches.look_up((entry.file for entry in whole.values()), late)
        new = set(self._ledger.index.unsettled(present))
        files = [
            file
            for file in present
            if file.identity not in self._tried
            and (file in new or file.identity == whole[file.url].file.identity)
        ]
        return files, [
            one for one in missed if whole[one.file.url].result.outcome == Outcome.FAILED
        ]

    def _added_to(self, entry: Entry, retried: FileResult) -> FileResult:
        old = entry.result
        whole = replace(
            old,
            rows_loaded=old.rows_loaded + retried.rows_loaded,
            rows_filtered=old.rows_filtered + retried.rows_filtered,
            rows_rejected=retried.rows_rejected,
            notes=tuple(dict.fromkeys((*old.notes, *retried.notes))),
            amends_batch=entry.batch,
        )
        return self._batches.recorder.continuing(entry, whole)


def _is_as_before(row: FileResult, entry: Entry) -> bool:
    return (row.file.identity, row.reason) == (entry.file.identity, entry.result.reason)


def _in_place_of(row: FileResult, entry: Entry) -> FileResult:
    return (
        replace(row, amends_batch=entry.batch) if row.file.identity == entry.file.identity else row
    )
