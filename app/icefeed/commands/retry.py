"""`retry`: failed and skipped files are read whole, and of other files the rejected rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.grouping import DeliveryLayout
from icefeed.discovery.paths.folder import EXCLUDED
from icefeed.discovery.paths.globs import Naming
from icefeed.discovery.preexisting import check_adoption
from icefeed.feed.deliveries.planning import Asked
from icefeed.feed.feed import OpenFeed
from icefeed.feed.file_filter import OUT_OF_ORDER
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.report import Result
from icefeed.ledger import rejects
from icefeed.ledger.entries import READ, Entry, superseding
from icefeed.ledger.skips import (
    EXISTING,
    PUT_ASIDE,
    REPEATS,
    ROLLED_BACK,
    SUPERSEDED,
    TOO_OLD,
    is_set_aside,
)
from icefeed.logs import counted, log
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

# Their text passes through the driver.
MOST_REJECTS = 200_000

_Identity = tuple[str, str]


class Retrier:
    """A retried row loads in the very commit that supersedes its reject, so never twice."""

    def __init__(self, feed: OpenFeed) -> None:
        self._feed = feed
        self._settings, self._ledger, self._screening = feed.settings, feed.ledger, feed.file_filter
        self._tried: set[_Identity] = set()
        self._in_hand: set[_Identity] = set()
        self._is_last = False
        self._takes_only_failed = False

    def retry(self, globs: Sequence[str], is_whole: bool = False) -> Result:
        """With `is_whole`, the named deliveries consist of the parts that are there."""
        if layout := self._feed.source.selection.layout:
            self._retry_deliveries(layout, globs, is_whole)
        while True:
            result = self._feed.correct(lambda: self._plan(globs))
            self._tried |= self._in_hand
            if self._is_last:
                return result

    def retry_failed(self) -> Result:
        """Tries the files and deliveries that have failed, and neither rejects nor skipped ones."""
        self._takes_only_failed = True
        return self.retry([])

    def _retry_deliveries(
        self, layout: DeliveryLayout, globs: Sequence[str], is_whole: bool
    ) -> None:
        """Each is read whole. One that is named alone need not be the newest."""
        feed, names = self._feed, Naming(globs, layout.root).names
        with feed.tables.explaining(self._ledger.job):
            feed.retry.call(self._ledger.catch_up)
        found = feed.retry.call(lambda: layout.held_against(feed.source.store, self._ledger))
        named = [
            one
            for one in found.deliveries
            if not globs or names(one.url.rstrip("/")) or any(names(p.url) for p in one.parts)
        ]
        asked = Asked("retry", is_chosen=bool(globs) and len(named) == 1, is_whole=is_whole)
        kept_out = [] if asked.is_chosen else [SUPERSEDED, *REPEATS]
        if not globs:
            kept_out += [PUT_ASIDE, ROLLED_BACK]
        if not self._settings.source.file.include_existing:
            kept_out.append(EXISTING)
        again = [
            one
            for one in named
            if (last := one.last and one.last.result)
            and (last.outcome in (Outcome.FAILED, Outcome.SKIPPED) or last.reason == ROLLED_BACK)
            and not (one.waits_for or last.reason in kept_out)
            and (one.parts or one.problem or one.is_empty)
            and (last.outcome == Outcome.FAILED or not self._takes_only_failed)
        ]
        rest = Candidates(deliveries=again) if again else None
        while rest is not None:
            batch = feed.commit(partial(feed.deliveries.plan, rest, asked))
            rest = batch.plan.rest
            feed.reported(batch)

    def _plan(self, globs: Sequence[str]) -> Plan:
        check_adoption(self._ledger)
        feed, entries = self._feed, self._next_entries(globs)
        whole = {e.file.url: e for e in entries if e.result.outcome != Outcome.LOADED}
        partly = {e.file: e for e in entries if e.file.url not in whole}
        stored = rejects.stored_for(feed.tables, self._ledger.job, list(partly.values()))
        if lost := len(partly) - len(stored):
            log.warning("The rejects of %s were deleted; reload reads them.", counted(lost, "file"))
        present, missed = self._present(whole)
        choice = self._screening.choose(present)
        unread, earlier = choice.unread, choice.replaced
        files = sorted([*choice.load, *stored], key=lambda file: (file.modified_micros, file.url))
        later = {file.url for file in choice.later}
        self._is_last &= not later
        self._in_hand = {entry.file.identity for entry in entries if entry.file.url not in later}
        self._in_hand |= {file.identity for file in choice.load}

        def outcomes(results: list[FileResult]) -> Outcomes:
            read = [r for r in results if r.file not in stored and r.outcome != Outcome.GONE]
            read += [row for row in unread if not _is_as_before(row, whole[row.file.url])]
            parts = [r for r in results if r.file in stored and r.outcome in READ]
            rows = [
                *(_in_place_of(row, whole[row.file.url]) for row in superseding(read, earlier)),
                *(self._added_to(partly[result.file], result) for result in parts),
            ]
            return Outcomes(rows, [*results, *missed, *filter(is_set_aside, unread)])

        failed = {entry.file for entry in whole.values() if entry.result.outcome == Outcome.FAILED}
        # Rejects without their text are read from their file, which may have been moved since.
        textless = [partly[f] for f, groups in stored.items() if any(g.textless for g in groups)]
        plan = Plan(
            "retry",
            outcomes,
            files,
            choice.removal,
            stored=stored,
            copies=feed.originals.find(textless),
            retried={*stored, *failed.intersection(files)},
            unordered_micros=feed.recorder.state().newest_merged_micros or 0,
        )
        return feed.deliveries.of_newest(plan)

    def _next_entries(self, globs: Sequence[str]) -> list[Entry]:
        """One version of each path, and no more than a batch should hold."""
        entries, selection = self._ledger.entries(), self._feed.source.selection
        naming, limits = Naming(globs, selection.root), self._settings.source.file
        named = entries.named(naming.hints, naming.picked) if globs else None
        oldest = limits.oldest_micros(self._ledger.state.newest_modified_micros)

        def is_wanted(entry: Entry) -> bool:
            url, result = entry.file.url, entry.result
            skip_reason = selection.skip_reason(url)
            if selection.layout and result.outcome != Outcome.LOADED:
                return False
            if self._takes_only_failed and result.outcome != Outcome.FAILED:
                return False
            if result.outcome == Outcome.SKIPPED:
                is_old = result.reason == TOO_OLD and entry.file.modified_micros < oldest
                return not (skip_reason or is_old)
            is_elsewhere = result.outcome == Outcome.FAILED and self._screening.was_left_behind(url)
            return skip_reason != EXCLUDED and not is_elsewhere

        found = entries.retriable(named, with_existing=bool(limits.include_existing))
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
        present, missed = self._feed.look_up((entry.file for entry in whole.values()), late)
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
        return self._feed.recorder.continuing(entry, whole)


def _is_as_before(row: FileResult, entry: Entry) -> bool:
    return (row.file.identity, row.reason) == (entry.file.identity, entry.result.reason)


def _in_place_of(row: FileResult, entry: Entry) -> FileResult:
    return (
        replace(row, amends_batch=entry.batch) if row.file.identity == entry.file.identity else row
    )
