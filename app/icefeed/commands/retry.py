"""`retry`: reads failed and skipped files whole, and of other files only the rejected rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.discovery.deliveries.grouping import DeliveryLayout
from icefeed.discovery.paths.folder import EXCLUDED
from icefeed.discovery.paths.globs import GlobMatcher
from icefeed.discovery.preexisting import check_adoption
from icefeed.feed.deliveries.planning import DeliveryRequest
from icefeed.feed.engine import batch_limit
from icefeed.feed.feed import OpenFeed
from icefeed.feed.file_filter import OUT_OF_ORDER
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.report import Result
from icefeed.ledger import rejects
from icefeed.ledger.entries import READ, Entry, with_amendments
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

# The most rejects in one batch. Their text passes through the driver.
MOST_REJECTS = 200_000

_Identity = tuple[str, str]


class Retrier:
    """Retries what was set aside, in as many batches as that takes.

    A retried row loads in the very commit that supersedes its reject, so it never loads twice.
    """

    def __init__(self, feed: OpenFeed) -> None:
        self._feed = feed
        self._settings = feed.settings
        self._ledger = feed.ledger
        self._file_filter = feed.file_filter
        self._tried: set[_Identity] = set()
        """The versions that this command's earlier batches have tried."""
        self._planned: set[_Identity] = set()
        """The versions of the latest plan. They count as tried once that is committed."""
        self._is_last_batch = False
        self._takes_only_failed = False

    def retry(self, globs: Sequence[str], is_whole: bool = False) -> Result:
        """Retries the files that match, or all if there is no glob.

        With `is_whole`, the named deliveries consist of the parts that are there.
        """
        if layout := self._feed.source.selection.layout:
            self._retry_deliveries(layout, globs, is_whole)
        while True:
            result = self._feed.correct(lambda: self._plan(globs))
            self._tried |= self._planned
            if self._is_last_batch:
                return result

    def retry_failed(self) -> Result:
        """Tries the files and deliveries that have failed, and neither rejects nor skipped ones."""
        self._takes_only_failed = True
        return self.retry([])

    def _retry_deliveries(
        self, layout: DeliveryLayout, globs: Sequence[str], is_whole: bool
    ) -> None:
        """Loads deliveries again, each whole. One that is named alone need not be the newest."""
        feed = self._feed
        with feed.tables.explaining_errors(self._ledger.job):
            feed.retry.call(self._ledger.catch_up)
        find = partial(feed.retry.call, partial(self._named_deliveries, layout, globs))
        named = feed.uploads.settled_deliveries(find, is_wanted=_is_left_out)
        asked = DeliveryRequest(
            "retry", is_chosen=bool(globs) and len(named) == 1, is_whole=is_whole
        )
        reasons_to_leave = [] if asked.is_chosen else [SUPERSEDED, *REPEATS]
        if not globs:
            reasons_to_leave += [PUT_ASIDE, ROLLED_BACK]
        if not self._settings.source.file.include_existing:
            reasons_to_leave.append(EXISTING)
        retried = [d for d in named if self._should_retry_delivery(d, reasons_to_leave)]
        rest = Candidates(deliveries=retried) if retried else None
        while rest is not None:
            batch = feed.commit(partial(feed.deliveries.plan, rest, asked))
            rest = batch.plan.rest
            feed.reported(batch)

    def _named_deliveries(self, layout: DeliveryLayout, globs: Sequence[str]) -> list[Delivery]:
        is_named = GlobMatcher(globs, layout.root).matches
        return [
            delivery
            for delivery in layout.find_with_states(
                self._feed.source.store, self._ledger
            ).deliveries
            if not globs
            or is_named(delivery.url.rstrip("/"))
            or any(is_named(part.url) for part in delivery.parts)
        ]

    def _should_retry_delivery(self, delivery: Delivery, reasons_to_leave: list[str]) -> bool:
        if not (delivery.last and _is_left_out(delivery)):
            return False
        last = delivery.last.result
        if last.reason in reasons_to_leave:
            return False
        if self._takes_only_failed and last.outcome != Outcome.FAILED:
            return False
        return bool(delivery.parts or delivery.problem or delivery.is_empty)

    def _plan(self, globs: Sequence[str]) -> Plan:
        """Plans the next batch, and notes what it tries and whether another must follow."""
        check_adoption(self._ledger)
        feed = self._feed
        entries = self._next_entries(globs)
        # A file that has not loaded is read whole. Of one that has, only the rejects are read.
        whole = {e.file.url: e for e in entries if e.result.outcome != Outcome.LOADED}
        with_rejects = {e.file: e for e in entries if e.file.url not in whole}
        stored = rejects.read_for_retry(feed.tables, self._ledger.job, list(with_rejects.values()))
        if lost := len(with_rejects) - len(stored):
            log.warning("The rejects of %s were deleted; reload reads them.", counted(lost, "file"))
        present, unreadable = self._look_up_whole_files(whole)
        decision = self._file_filter.choose(present, insisted=whole if globs else ())
        if decision.trimmed:
            self._is_last_batch = False
            self._planned = set()
            return feed.planner.plan_trimming(decision.trimmed)
        files = sorted([*decision.load, *stored], key=lambda file: (file.modified_micros, file.url))

        postponed = {file.url for file in decision.later}
        if postponed:
            self._is_last_batch = False
        self._planned = {e.file.identity for e in entries if e.file.url not in postponed}
        self._planned |= {file.identity for file in decision.load}

        def outcomes(results: list[FileResult]) -> Outcomes:
            of_files = [r for r in results if r.file not in stored and r.outcome != Outcome.GONE]
            of_files += [r for r in decision.unread if not _repeats_entry(r, whole[r.file.url])]
            of_rejects = [r for r in results if r.file in stored and r.outcome in READ]
            rows = [
                _amending(row, whole.get(row.file.url))
                for row in with_amendments(of_files, decision.replaced)
            ]
            rows += [self._with_retried_rejects(with_rejects[r.file], r) for r in of_rejects]
            return Outcomes(rows, [*results, *unreadable, *filter(is_set_aside, decision.unread)])

        failed = {entry.file for entry in whole.values() if entry.result.outcome == Outcome.FAILED}
        # Rejects without their text are read from their file, which may have been moved since.
        textless = [
            with_rejects[file]
            for file, groups in stored.items()
            if any(group.textless for group in groups)
        ]
        plan = Plan(
            "retry",
            outcomes,
            files,
            decision.removal,
            stored=stored,
            copies={**feed.originals.find(textless), **decision.excerpts},
            retried={*stored, *failed.intersection(files)},
            unordered_micros=feed.recorder.state().newest_merged_micros or 0,
        )
        return feed.deliveries.with_snapshot_time(plan)

    def _next_entries(self, globs: Sequence[str]) -> list[Entry]:
        """Returns the next batch's entries: one version of each path, within a batch's limits."""
        limits = self._settings.source.file
        most_bytes = batch_limit(limits, self._feed.engine).most_bytes
        waiting = self._waiting_entries(globs)
        chosen: dict[str, Entry] = {}
        reject_count = 0
        size = 0
        for entry in waiting:
            if entry.result.rows_rejected:
                reject_count += entry.result.rows_rejected
            else:
                size += entry.file.size
            is_too_much = reject_count > MOST_REJECTS or size > most_bytes
            if chosen and (is_too_much or len(chosen) >= limits.max_files_per_trigger):
                break
            chosen.setdefault(entry.file.url, entry)
        self._is_last_batch = len(chosen) == len(waiting)
        return list(chosen.values())

    def _waiting_entries(self, globs: Sequence[str]) -> list[Entry]:
        """Returns the entries that are still to be retried, in load order."""
        entries = self._ledger.entries()
        file_settings = self._settings.source.file
        matcher = GlobMatcher(globs, self._feed.source.selection.root)
        urls = entries.matching_urls(matcher.hints, matcher.select_matching) if globs else None
        oldest_micros = file_settings.oldest_micros(self._ledger.state.newest_modified_micros)
        retriable = entries.retriable(urls, with_existing=bool(file_settings.include_existing))
        waiting = [
            entry
            for entry in retriable
            if entry.file.identity not in self._tried and self._should_retry(entry, oldest_micros)
        ]
        return sorted(waiting, key=lambda entry: (entry.file.modified_micros, entry.file.url))

    def _should_retry(self, entry: Entry, oldest_micros: float) -> bool:
        """Whether the present config wants the file. `oldest_micros` comes from `max_file_age`."""
        selection = self._feed.source.selection
        url = entry.file.url
        result = entry.result
        skip_reason = selection.skip_reason(url)
        if selection.layout and result.outcome != Outcome.LOADED:
            return False  # It loads with its delivery, or not at all.
        if self._takes_only_failed and result.outcome != Outcome.FAILED:
            return False
        if result.outcome == Outcome.SKIPPED:
            is_still_too_old = (
                result.reason == TOO_OLD and entry.file.modified_micros < oldest_micros
            )
            return not (skip_reason or is_still_too_old)
        is_elsewhere = result.outcome == Outcome.FAILED and self._file_filter.was_left_behind(url)
        return skip_reason != EXCLUDED and not is_elsewhere

    def _look_up_whole_files(
        self, whole: Mapping[str, Entry]
    ) -> tuple[list[SourceFile], list[FileResult]]:
        """Returns the files to read for these entries, and why any failed one cannot be read.

        Where a file has been corrected, the new content is read, unless the job has seen to it.
        """
        late = {entry.file for entry in whole.values() if entry.result.reason == OUT_OF_ORDER}
        present, unreadable = self._feed.look_up((entry.file for entry in whole.values()), late)
        new = set(self._ledger.index.new_if_announced(present))
        files = [
            file
            for file in present
            if file.identity not in self._tried
            and (file in new or file.identity == whole[file.url].file.identity)
        ]
        failures = [r for r in unreadable if whole[r.file.url].result.outcome == Outcome.FAILED]
        return files, failures

    def _with_retried_rejects(self, entry: Entry, retried: FileResult) -> FileResult:
        """Returns the ledger's row for a whole file, given what became of its retried rejects."""
        old = entry.result
        combined = replace(
            old,
            rows_loaded=old.rows_loaded + retried.rows_loaded,
            rows_filtered=old.rows_filtered + retried.rows_filtered,
            rows_rejected=retried.rows_rejected,
            notes=tuple(dict.fromkeys((*old.notes, *retried.notes))),
            amends_batch=entry.batch,
        )
        return self._feed.recorder.with_lineage_of(entry, combined)


def _is_left_out(delivery: Delivery) -> bool:
    """Whether the delivery is complete, and has failed, was skipped or was rolled back."""
    if not delivery.last or delivery.waits_for:
        return False
    last = delivery.last.result
    return last.outcome in (Outcome.FAILED, Outcome.SKIPPED) or last.reason == ROLLED_BACK


def _repeats_entry(row: FileResult, entry: Entry) -> bool:
    """Whether the row gives the same version the same reason, so that it need not be recorded."""
    return (row.file.identity, row.reason) == (entry.file.identity, entry.result.reason)


def _amending(row: FileResult, entry: Entry | None) -> FileResult:
    """Has the row supersede the entry, if both are about the same version."""
    if entry and row.file.identity == entry.file.identity:
        return replace(row, amends_batch=entry.batch)
    return row
