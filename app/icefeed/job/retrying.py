"""`retry`: failed files are read again, and rejected rows from the text that was kept of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from icefeed.config.settings import Settings
from icefeed.discovery.naming import Naming
from icefeed.discovery.selection import EXCLUDED
from icefeed.job.command_batches import CommandBatches, Plan
from icefeed.job.existing import check_adoption
from icefeed.job.report import Totals
from icefeed.job.session import Session
from icefeed.ledger import rejects
from icefeed.ledger.entries import READ, Entry, everything, superseding
from icefeed.ledger.index import Choice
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
        self._tried: set[_Identity] = set()
        self._in_hand: set[_Identity] = set()
        self._is_last = False

    def retry(self, globs: Sequence[str]) -> Totals:
        destination = self._settings.destination
        if destination.mode == "upsert" and not destination.order_by:
            log.warning("Without destination.order_by, a retried record overwrites later ones.")
        while True:
            done = self._batches.commit("retry", lambda: self._plan(globs))
            self._tried |= self._in_hand
            if self._is_last:
                return done.totals

    def _plan(self, globs: Sequence[str]) -> Plan:
        check_adoption(self._ledger)
        batches, entries = self._batches, self._next_entries(globs)
        failed = {e.file.url: e for e in entries if e.result.outcome == Outcome.FAILED}
        partial = {e.file: e for e in entries if e.file.url not in failed}
        kept = rejects.kept_of(batches.tables, self._ledger.job, list(partial.values()))
        if lost := len(partial) - len(kept):
            log.warning("The rejects of %s were deleted; reload reads them.", counted(lost, "file"))
        choice, missed = self._choose(failed)
        earlier = batches.recorder.to_replace(choice)
        files = sorted([*choice.load, *kept], key=lambda file: (file.modified_micros, file.url))

        later = {file.url for file in choice.later}
        self._is_last &= not later
        self._in_hand = {entry.file.identity for entry in entries if entry.file.url not in later}
        self._in_hand |= {file.identity for file in choice.load}

        def recorded(results: list[FileResult]) -> list[FileResult]:
            whole = [r for r in results if r.file not in kept and r.outcome != Outcome.GONE]
            whole += [FileResult(file, Outcome.SKIPPED, why) for file, why in choice.skip.items()]
            parts = [r for r in results if r.file in kept and r.outcome in READ]
            return [
                *(_after_failure(row, failed) for row in superseding(whole, earlier)),
                *(self._added_to(partial[result.file], result) for result in parts),
            ]

        replaces = {entry.file.url for entry in earlier}
        return Plan(batches.order(files, replaces, kept=kept), recorded, missed)

    def _next_entries(self, globs: Sequence[str]) -> list[Entry]:
        """One version of each path, and no more than a batch should hold."""
        entries, selection = self._ledger.entries(), self._batches.source.selection
        naming = Naming(globs, selection.root)
        narrowed = entries.named(naming.hints, naming.names) if globs else everything
        waiting = [
            entry
            for entry in entries.set_aside(narrowed)
            if entry.file.identity not in self._tried
            and selection.objection(entry.file.url) != EXCLUDED
        ]
        limits = self._settings.source.file
        chosen: dict[str, Entry] = {}
        rows = size = 0
        for entry in waiting:
            rows += entry.result.rows_rejected
            size += 0 if entry.result.rows_rejected else entry.file.size
            is_over = rows > MOST_REJECTS or size > limits.max_bytes_per_trigger
            if chosen and is_over:
                break
            chosen.setdefault(entry.file.url, entry)
        self._is_last = len(chosen) == len(waiting)
        return list(chosen.values())

    def _choose(self, failed: Mapping[str, Entry]) -> tuple[Choice, list[FileResult]]:
        """Of a file that was corrected, the new content loads, unless the job has seen to it."""
        index = self._ledger.index
        present, missed = self._batches.look_up(entry.file for entry in failed.values())
        new = set(index.unsettled(present))
        files: list[SourceFile] = [
            file
            for file in present
            if file.identity not in self._tried
            and (file in new or file.identity == failed[file.url].file.identity)
        ]
        return index.by_path(files), missed

    def _added_to(self, entry: Entry, retried: FileResult) -> FileResult:
        old = entry.result
        whole = replace(
            old,
            rows_loaded=old.rows_loaded + retried.rows_loaded,
            rows_filtered=old.rows_filtered + retried.rows_filtered,
            rows_rejected=retried.rows_rejected,
            amends_batch=entry.batch,
        )
        return self._batches.recorder.continuing(entry, whole)


def _after_failure(row: FileResult, failed: Mapping[str, Entry]) -> FileResult:
    entry = failed[row.file.url]
    return (
        replace(row, amends_batch=entry.batch) if row.file.identity == entry.file.identity else row
    )
