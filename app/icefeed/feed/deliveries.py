"""Plans the batch of one delivery, which lands whole or leaves the table as it is."""

import time
from collections.abc import Sequence
from dataclasses import replace

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries import Delivery, last_rows, rank
from icefeed.discovery.existing import check_adoption
from icefeed.discovery.folder import is_in
from icefeed.feed.batch import Recorder
from icefeed.feed.denials import Denials
from icefeed.feed.plan import LOAD, Outcomes, Plan
from icefeed.feed.screening import Screening
from icefeed.feed.source import Source
from icefeed.ledger.entries import READ, Entry, superseding
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING, LATE, OVERWRITTEN, REPEATS, SUPERSEDED
from icefeed.ledger.state import Newest
from icefeed.logs import counted, log
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.table import Table

INCOMPLETE, TOO_FEW_ROWS = "incomplete", "too_few_rows"
_DEFAULT_RATIO = 0.5
_WOULD_DOUBLE = (
    "it was loaded with other parts. Set destination.mode to replace_delivery, or "
    "source.file.on_overwrite to append, which keeps the earlier rows too, and run `icefeed retry`"
)
_UNTRACED = (
    "its earlier rows came without destination.lineage, so they cannot be found. Delete them "
    "yourself, and send it under another name"
)


class DeliveryPlanner:
    """For a load and for `retry` alike."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        table: Table,
        ledger: Ledger,
        recorder: Recorder,
        screening: Screening,
        denials: Denials,
    ) -> None:
        self._source_settings, self._to = source_settings, to = (
            settings.source,
            settings.destination,
        )
        self._source = source
        self._table = table
        self._ledger = ledger
        self._recorder = recorder
        self._screening = screening
        self._denials = denials
        self._layout = source_settings.delivery.folder or source_settings.delivery.manifest or ""
        is_by_time = to.mode in ("upsert", "history") and to.order_by in (
            None,
            SOURCE_MODIFIED_AT.name,
        )
        self._is_ordered = to.takes_snapshots or is_by_time
        """Whether an older delivery would undo a newer one."""
        self._removes = to.takes_snapshots or to.mode == "replace_delivery"

    def plan(self, candidates: Candidates, action: str = LOAD, is_chosen: bool = False) -> Plan:
        """One that `is_chosen` by the user counts as the newest."""
        check_adoption(self._ledger)
        last = last_rows(self._ledger, candidates.deliveries)
        due = [one for one in candidates.deliveries if one.last == last.get(one.url)]
        newest = None if is_chosen else self._newest
        if self._is_ordered and newest and due and rank(due[0].name) < rank(newest.name):
            now = [one for one in due if rank(one.name) < rank(newest.name)]
            outcomes = _unread([(one, self._passed_over(one, newest)) for one in now])
            plan, rest = Plan(action, lambda _results: outcomes), due[len(now) :]
        elif due:
            first = due.pop(-1 if self._to.keeps_newest else 0)
            plan, rest = self._loading(first, action, is_chosen), due
        else:
            return Plan.recording(action, [])
        return replace(plan, rest=Candidates(deliveries=rest) if rest else None)

    def of_newest(self, plan: Plan) -> Plan:
        """For one that reads the standing snapshot again, whole or in part."""
        newest = self._ledger.state.newest_delivery
        return (
            replace(plan, time_micros=newest.micros)
            if newest and self._to.takes_snapshots
            else plan
        )

    @property
    def _newest(self) -> Newest | None:
        newest = self._ledger.state.newest_delivery
        return newest if newest and newest.layout == self._layout else None

    def _passed_over(self, delivery: Delivery, newest: Newest) -> FileResult:
        was_there = self._to.keeps_newest and delivery.micros < newest.landed_micros
        return FileResult(delivery.row, Outcome.SKIPPED, SUPERSEDED if was_there else LATE)

    def _loading(self, delivery: Delivery, action: str, is_chosen: bool) -> Plan:
        def refused(outcome: Outcome, reason: str, error: str) -> Plan:
            outcomes = _unread([(delivery, FileResult(delivery.row, outcome, reason, error))])
            return Plan(action, lambda _results: outcomes)

        to, uncommitted = self._to, self._source.commits.uncommitted(delivery.parts)
        if not (files := [part for part in delivery.parts if part not in uncommitted]):
            return refused(Outcome.FAILED, INCOMPLETE, delivery.problem or "no part is committed")
        repeats: list[FileResult] = []
        if to.takes_snapshots:
            earlier = self._ledger.entries().standing()
        else:
            known = self._own_entries(delivery)
            new, repeats, is_rewritten = self._news(files, known)
            earlier = [entry for entry in known if entry.stands]
            if self._removes and (new or is_rewritten or delivery.last):
                is_traced = all(map(self._recorder.is_traceable, earlier))
                if not is_traced or self._was_existing(known):
                    return refused(Outcome.SKIPPED, OVERWRITTEN, _UNTRACED)
                repeats = []
            elif new and is_rewritten and self._source_settings.file.on_overwrite == "skip":
                return refused(Outcome.SKIPPED, OVERWRITTEN, _WOULD_DOUBLE)
            else:
                files, again = new, {file.identity for file in new}
                earlier = [entry for entry in earlier if entry.file.identity in again]
        before = self._ledger.state.newest_delivery
        micros = max(
            min(delivery.micros, time.time_ns() // 1000), before.micros + 1 if before else 1
        )

        def outcomes(results: list[FileResult]) -> Outcomes:
            if withdrawn := self._withdrawn(delivery, results, earlier):
                return withdrawn
            state, newest = self._recorder.state(), self._newest
            if results and (is_chosen or not newest or rank(delivery.name) >= rank(newest.name)):
                rows = sum(result.rows_loaded for result in results)
                newest = Newest(self._layout, delivery.name, rows, micros, time.time_ns() // 1000)
            own = [] if delivery.is_one_file else [FileResult(delivery.row, Outcome.DELIVERED)]
            recorded = [*own, *repeats, *self._in_place_of(earlier, results)]
            return Outcomes(recorded, results, replace(state, newest_delivery=newest))

        return Plan(
            action,
            outcomes,
            files,
            removes={e.file.url for e in earlier} if to.mode == "replace_delivery" else (),
            replaces_all=to.mode == "replace",
            time_micros=micros,
            is_snapshot=to.delete_missing,
        )

    def _own_entries(self, delivery: Delivery) -> list[Entry]:
        """Of all that was ever in it, even before the source moved or had deliveries."""
        entries, root = self._ledger.entries(), self._source.selection.root.rstrip("/")
        roots = [root, *self._screening.former_roots()]
        homes = [one + delivery.url[len(root) :] for one in roots]
        hint = delivery.url[len(root) :].encode("ascii", "replace").decode().partition("?")[0]
        urls = entries.named(
            [hint], lambda all_: {u for u in all_ if any(is_in(u, h) for h in homes)}
        )
        urls |= {one + part.url[len(root) :] for one in roots for part in delivery.parts}
        rows = entries.as_recorded(homes)
        urls |= entries.paths_in({e.batch for e in rows if e.result.outcome == Outcome.DELIVERED})
        return entries.of_paths(urls)

    def _news(
        self, parts: list[SourceFile], known: list[Entry]
    ) -> tuple[list[SourceFile], list[FileResult], bool]:
        """The parts that the table lacks, those that only seem so, and whether any loaded part
        has changed or left."""
        roots = sorted(
            [self._source.selection.root.rstrip("/"), *self._screening.former_roots()], key=len
        )

        def below(url: str) -> str:
            return next((url[len(root) :] for root in reversed(roots) if is_in(url, root)), url)

        held = {
            below(entry.file.url): entry.file.identity
            for entry in known
            if entry.stands or (entry.result.reason in (*REPEATS, EXISTING) and entry.file.size)
        }
        unknown = [part for part in parts if held.get(below(part.url)) != part.identity]
        repeats = self._screening.repeats(unknown)
        new = [part for part in unknown if part not in repeats]
        same = {below(part.url) for part in parts} - {below(part.url) for part in new}
        return new, list(repeats.values()), bool(held.keys() - same) or self._was_existing(known)

    def _was_existing(self, known: list[Entry]) -> bool:
        """Then an earlier job may have loaded it."""
        is_left = not self._source_settings.file.include_existing
        has_landed = any(entry.result.outcome == Outcome.DELIVERED for entry in known)
        return is_left and not has_landed and any(e.result.reason == EXISTING for e in known)

    def _in_place_of(self, earlier: list[Entry], results: list[FileResult]) -> list[FileResult]:
        read = {result.file.url for result in results}
        rows = superseding(results, earlier)
        rows += [e.superseded(Outcome.REPLACED) for e in earlier if e.file.url not in read]
        if self._to.mode != "history":
            return rows
        # The older snapshot's rows stay, and so do its rejects.
        return [replace(r, amends_batch=None) if r.outcome == Outcome.REPLACED else r for r in rows]

    def _withdrawn(
        self, delivery: Delivery, results: list[FileResult], earlier: list[Entry]
    ) -> Outcomes | None:
        if any(result.outcome == Outcome.GONE for result in results):
            log.info("The delivery %s changed while it was read, so it waits.", delivery.url)
            return Outcomes([], [], is_withdrawn=True)
        self._denials.to_record(results, self._recorder.state())  # It raises if all is denied.
        failed = [result for result in results if result.outcome not in READ]
        if failed and delivery.is_one_file:
            row = failed[0]
        elif failed:
            which = f"{len(failed):,} of {counted(len(results), 'part')} failed, so none has loaded"
            error = f"{which}. {failed[0].file.url}: {failed[0].error}"
            row = FileResult(delivery.row, Outcome.FAILED, INCOMPLETE, error)
        elif results and (shortfall := self._too_small(results, earlier)):
            row = FileResult(delivery.row, Outcome.FAILED, TOO_FEW_ROWS, shortfall)
        else:
            return None
        return _unread([(delivery, row)])

    def _too_small(self, results: list[FileResult], earlier: list[Entry]) -> str | None:
        ratio, newest = self._source_settings.delivery.min_rows_ratio, self._newest
        ratio = _DEFAULT_RATIO * self._removes if ratio is None else ratio
        if not ratio:
            return None
        if self._to.mode == "replace_delivery":
            before = sum(entry.result.rows_loaded for entry in earlier)
        elif self._to.mode == "replace" or (self._to.takes_snapshots and not newest):
            before = self._table.row_counts()[None]
        else:
            before = newest.rows if newest else 0
        if (rows := sum(result.rows_loaded for result in results)) >= ratio * before:
            return None
        return (
            f"it has {counted(rows, 'row')}, against {before:,} before. If that is right, run "
            "`icefeed retry CONF --set source.delivery.min_rows_ratio=0`"
        )


def _unread(rows: Sequence[tuple[Delivery, FileResult]]) -> Outcomes:
    """What the ledger says already is not recorded again."""

    def gist(row: FileResult) -> object:
        return row.file, row.outcome, row.error

    new = [row for one, row in rows if not (one.last and gist(one.last.result) == gist(row))]
    return Outcomes(new, [row for _, row in rows], is_withdrawn=True)
