"""Plans the batch of one delivery, which lands whole or leaves the table as it is."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.delivery import Delivery, DeliveryState, last_delivery_entries
from icefeed.discovery.deliveries.grouping import rank
from icefeed.discovery.deliveries.manifests import describe_missing
from icefeed.discovery.preexisting import check_adoption
from icefeed.errors import IcefeedError
from icefeed.feed.batch import Recorder
from icefeed.feed.deliveries.revision import Revision, Revisions, holds_rows
from icefeed.feed.deliveries.snapshots import OldSnapshots
from icefeed.feed.denials import Denials
from icefeed.feed.file_filter import FileFilter, why_not_replaced_after_move
from icefeed.feed.plan import LOAD, Outcomes, Plan
from icefeed.feed.removal import ALL_ROWS, NO_ROWS, WITHOUT_LINEAGE, Removal, RowGate
from icefeed.feed.source import Source
from icefeed.ledger.entries import READ, WITHDRAWN, Entry, superseding
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import LATE, OVERWRITTEN, SUPERSEDED, UNCHANGED
from icefeed.ledger.state import Accepted, Newest
from icefeed.logs import counted, log
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.storage.files import SourceFile
from icefeed.tables.table import Table
from icefeed.worker.receipts import FileResult, Outcome

INCOMPLETE, TOO_FEW_ROWS, CLEARED = "incomplete", "too_few_rows", "cleared"
_DEFAULT_RATIO = 0.5
_WOULD_DOUBLE = (
    "it was loaded with other parts. Set destination.mode to replace_delivery, or "
    "source.file.on_overwrite to append, which keeps the earlier rows too, and run `icefeed retry`"
)
_UNTRACED = (
    "its earlier rows came without destination.lineage, so they cannot be found. Delete them "
    "yourself, and send it under another name"
)

_HAS_NO_PLACE = (
    "a newer snapshot has landed, and a history by destination.order_by cannot take an older one "
    "after it. To have it in the history, load the source into a new destination.table. To do "
    "without it, run `icefeed undo CONF {name} --keep-rows`"
)


@dataclass(frozen=True)
class Asked:
    """Why deliveries are planned, and what the user has said of them."""

    action: str = LOAD
    is_chosen: bool = False
    """The user has named one alone, so it counts as the newest."""
    is_whole: bool = False
    """The user vouches that the parts which are there are all that belong to it."""


@dataclass(frozen=True)
class _Load:
    """What a delivery's batch reads, and what that takes the place of."""

    files: list[SourceFile]
    earlier: list[Entry]
    removal: Removal = NO_ROWS
    repeats: Sequence[FileResult] = ()
    withdrawn: Sequence[Entry] = ()
    is_as_loaded: bool = False


_A_LOAD = Asked()


class DeliveryPlanner:
    """For a load and for `retry` alike."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        table: Table,
        gate: RowGate,
        ledger: Ledger,
        recorder: Recorder,
        file_filter: FileFilter,
        denials: Denials,
    ) -> None:
        self._source_settings = settings.source
        self._to = to = settings.destination
        self._source = source
        self._table = table
        self._gate = gate
        self._ledger = ledger
        self._recorder = recorder
        self._file_filter = file_filter
        self._denials = denials
        self._revisions = Revisions(settings, source, ledger, recorder, file_filter)
        self._old = OldSnapshots(self._revisions, source.store)
        self._layout = settings.source.delivery.layout
        is_by_time = to.mode in ("upsert", "history") and to.order_by in (
            None,
            SOURCE_MODIFIED_AT.name,
        )
        self._is_ordered = to.takes_snapshots or is_by_time
        """Whether an older delivery would undo a newer one."""
        self._only_moves_on = to.mode == "history" and to.delete_missing and not is_by_time
        """Whether an older snapshot cannot count as the newest, since its rows tell their time."""
        self._removes = to.takes_snapshots or to.mode == "replace_delivery"

    def plan(self, candidates: Candidates, asked: Asked = _A_LOAD) -> Plan:
        """Records those that are not to load, if there are any. Otherwise loads one."""
        check_adoption(self._ledger)
        last = last_delivery_entries(self._ledger, candidates.deliveries)
        due = [one for one in candidates.deliveries if one.last == last.get(one.url)]
        if not due:
            return Plan.recording(asked.action, [])
        if asked.is_chosen and self._only_moves_on and self._is_older(due[0]):
            raise IcefeedError(f"{due[0].url} cannot load: {self._why_late(due[0])}.")
        if passed_over := [] if asked.is_chosen else self._passed_over(due):
            plan = _recording(asked, passed_over)
            urls = {one.url for one, _ in passed_over}
            rest = [one for one in due if one.url not in urls]
        elif self._to.keeps_newest:
            rest = due[:-1]
            plan = self._loading(due[-1], asked, older=rest)
        else:
            rest = due[1:]
            plan = self._loading(due[0], asked)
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
        return self._ledger.state.newest_in(self._layout)

    def _passed_over(self, due: list[Delivery]) -> list[tuple[Delivery, FileResult]]:
        """Those that would undo a newer delivery, each with its row for the ledger."""
        rows = ((one, self._why_passed_over(one)) for one in due if self._is_ordered)
        return [(one, row) for one, row in rows if row]

    def _why_passed_over(self, delivery: Delivery) -> FileResult | None:
        newest, last = self._newest, delivery.last
        is_older = self._is_older(delivery)
        if delivery.is_settled and last:  # `retry` has come across it.
            if last.result.reason == LATE and (is_older or delivery.is_one_file):
                return last.result
            if is_older and self._to.keeps_newest:
                return FileResult(delivery.as_file, Outcome.SKIPPED, SUPERSEDED)
        elif self._may_be_known(delivery) and (known := self._old.as_known(delivery, newest)):
            return known
        return self._old.late(delivery, self._why_late(delivery)) if is_older else None

    def _is_older(self, delivery: Delivery) -> bool:
        newest = self._newest
        return newest is not None and rank(delivery.name) < rank(newest.name)

    def _why_late(self, delivery: Delivery) -> str | None:
        """Returns the advice for a late delivery, where the usual one does not work."""
        if not self._only_moves_on:
            return None
        name = delivery.url if delivery.is_one_file else delivery.name or delivery.url
        return _HAS_NO_PLACE.format(name=shlex.quote(name))

    def _may_be_known(self, delivery: Delivery) -> bool:
        if not self._to.takes_snapshots:
            return False
        return delivery.state is not DeliveryState.NEW or bool(self._file_filter.former_roots())

    def _loading(self, delivery: Delivery, asked: Asked, older: Sequence[Delivery] = ()) -> Plan:
        """If it lands, the `older` ones are recorded as superseded in the same batch."""
        load = self._load_of(delivery, asked)
        if isinstance(load, FileResult):
            return _recording(asked, [(delivery, load)])
        before = self._ledger.state.newest_delivery
        micros = max(
            min(delivery.changed_micros, time.time_ns() // 1000), before.micros + 1 if before else 1
        )

        files = load.files
        if delivery.is_empty and delivery.success_file and self._removes and not load.is_as_loaded:
            # A file of no bytes is never opened. With it, the batch is that of any empty snapshot.
            files = [replace(delivery.success_file, size=0)]

        def outcomes(results: list[FileResult]) -> Outcomes:
            if delivery.is_empty:
                results = []
            if files and (withdrawn := self._withdrawn(delivery, results, load.earlier)):
                return withdrawn
            if files and (lacking := describe_missing(delivery.missing_optional)):
                log.warning(
                    "The delivery %s loads without %s: not mandatory.", delivery.url, lacking
                )
            state, newest = self._recorder.state(), self._newest
            is_newest = asked.is_chosen or not newest or rank(delivery.name) >= rank(newest.name)
            if files and is_newest:
                rows = sum(result.rows_loaded for result in results)
                now, batch = time.time_ns() // 1000, self._ledger.last_batch + 1
                newest = Newest(self._layout, delivery.name, rows, micros, now, batch)
            if load.removal.is_whole_table:  # What others had added or deleted is gone too.
                state = replace(state, accepted=Accepted(state.accepted.batch))
            own = FileResult(delivery.as_file, Outcome.DELIVERED, None if files else UNCHANGED)
            superseded = self._old.superseded(older) if files else []
            recorded = [*load.repeats, *self._in_place_of(load, results), *superseded]
            return Outcomes(
                recorded if delivery.is_one_file else [own, *recorded],
                [own, *superseded] if files and delivery.is_empty else [*results, *superseded],
                replace(state, newest_delivery=newest),
            )

        return Plan(
            asked.action,
            outcomes,
            files,
            load.removal,
            time_micros=micros,
            is_snapshot=self._to.delete_missing,
        )

    def _load_of(self, delivery: Delivery, asked: Asked) -> _Load | FileResult:
        """What is to be done with the delivery, or the ledger's row that says why nothing is."""
        uncommitted = self._source.spark_output.uncommitted(delivery.parts)
        parts = [part for part in delivery.parts if part not in uncommitted]
        if not (parts or delivery.is_empty):
            problem = delivery.problem or "no part is committed"
            return FileResult(delivery.as_file, Outcome.FAILED, INCOMPLETE, problem)
        if delivery.is_one_file:
            return self._as_snapshot(parts)
        revision = self._revisions.compare(delivery, parts)
        if asked.is_whole and not delivery.cleared_sizes:
            revision.withdrawn += revision.cleared
            revision.cleared = []
        if refusal := self._lacking(delivery, revision, asked):
            return FileResult(delivery.as_file, Outcome.FAILED, CLEARED, refusal)
        if self._is_as_loaded(revision, asked):
            return _Load([], [], repeats=revision.repeats, is_as_loaded=True)
        if self._to.takes_snapshots:
            return self._as_snapshot(parts, revision.withdrawn)
        if self._removes:
            return self._in_its_own_place(delivery, parts, revision)
        if revision.new and revision.may_repeat_rows and self._skips_overwrites:
            return FileResult(delivery.as_file, Outcome.SKIPPED, OVERWRITTEN, _WOULD_DOUBLE)
        again = {part.identity for part in revision.new}
        earlier = [entry for entry in revision.present if entry.file.identity in again]
        return _Load(revision.new, earlier, repeats=revision.repeats)

    @property
    def _skips_overwrites(self) -> bool:
        return self._source_settings.file.on_overwrite == "skip"

    def _is_as_loaded(self, revision: Revision, asked: Asked) -> bool:
        if self._to.takes_snapshots:
            return revision.is_unchanged and revision.has_landed and not asked.is_chosen
        return revision.is_unchanged

    def _lacking(self, delivery: Delivery, revision: Revision, asked: Asked) -> str | None:
        """Why it cannot load, if `after_load` may have taken parts that still belong to it."""
        if not (
            cleared := {entry.file.url for entry in revision.cleared} | {*delivery.cleared_sizes}
        ):
            return None
        # A manifest that only adds parts leaves no doubt: the rows of the others stay.
        loaded = {entry.file.url: entry.file.size for entry in revision.cleared}
        are_as_loaded = all(
            url in loaded and size in (None, loaded[url])
            for url, size in delivery.cleared_sizes.items()
        )
        if delivery.cleared_sizes:
            is_certain = are_as_loaded and not (revision.changed or self._to.takes_snapshots)
        else:
            is_certain = not self._removes or self._is_as_loaded(revision, asked)
        if is_certain:
            return None
        success_file = delivery.success_file.name if delivery.success_file else "its marker"
        why = (
            f"it lacks {counted(len(cleared), 'part')} that had loaded, such as {min(cleared)}, "
            "which source.after_load may have cleared away. To send it whole, put all its parts "
            f"there and write {success_file} again"
        )
        if delivery.cleared_sizes:
            return why
        name = shlex.quote(delivery.name or delivery.url)
        return (
            f"{why}. If the parts that are there are to replace all its rows, run "
            f"`icefeed retry CONF {name} --whole`"
        )

    def _as_snapshot(self, parts: list[SourceFile], withdrawn: Sequence[Entry] = ()) -> _Load:
        removal = ALL_ROWS if self._to.mode == "replace" else NO_ROWS
        return _Load(parts, self._ledger.entries().standing(), removal, withdrawn=withdrawn)

    def _in_its_own_place(
        self, delivery: Delivery, parts: list[SourceFile], revision: Revision
    ) -> _Load | FileResult:
        earlier = [*revision.present, *revision.withdrawn]
        left_behind = [
            entry.file.url.rpartition("/")[0]
            for entry in earlier
            if holds_rows(entry) and self._file_filter.was_left_behind(entry.file.url)
        ]
        # Until it has been seen unchanged under the present path, it may be quite another one.
        if left_behind and not (revision.repeats or revision.has_landed_here):
            why = why_not_replaced_after_move(left_behind[0])
            return FileResult(delivery.as_file, Outcome.SKIPPED, OVERWRITTEN, why)
        proof = self._gate.prove(earlier)
        if revision.was_existing or WITHOUT_LINEAGE in proof.doubts.values():
            return FileResult(delivery.as_file, Outcome.SKIPPED, OVERWRITTEN, _UNTRACED)
        for url, doubt in proof.doubts.items():
            return FileResult(delivery.as_file, Outcome.SKIPPED, OVERWRITTEN, f"{url} {doubt}")
        return _Load(parts, earlier, proof.removal({}), withdrawn=revision.withdrawn)

    def _in_place_of(self, load: _Load, results: list[FileResult]) -> list[FileResult]:
        read = {result.file.url for result in results}
        withdrawn = {entry.file.identity for entry in load.withdrawn}
        rows = superseding(results, load.earlier)
        rows += [
            entry.superseded(
                Outcome.REPLACED, WITHDRAWN if entry.file.identity in withdrawn else None
            )
            for entry in load.earlier
            if entry.file.url not in read
        ]
        if self._to.mode != "history":
            return rows
        # The older snapshot's rows stay, and so do its rejects.
        return [replace(r, amends_batch=None) if r.outcome == Outcome.REPLACED else r for r in rows]

    def _withdrawn(
        self, delivery: Delivery, results: list[FileResult], earlier: list[Entry]
    ) -> Outcomes | None:
        """The outcomes of a delivery that was read and must stay out of the table, if it must."""
        if any(result.outcome == Outcome.GONE for result in results):
            log.info("The delivery %s changed while it was read, so it waits.", delivery.url)
            return Outcomes([], [], is_withdrawn=True)
        self._denials.results_to_record(
            results, self._recorder.state()
        )  # It raises if all is denied.
        failed = [result for result in results if result.outcome not in READ]
        if failed and delivery.is_one_file:
            row = failed[0]
        elif failed:
            which = f"{len(failed):,} of {counted(len(results), 'part')} failed, so none has loaded"
            error = f"{which}. {failed[0].file.url}: {failed[0].error}"
            row = FileResult(delivery.as_file, Outcome.FAILED, INCOMPLETE, error)
        elif shortfall := self._too_small(results, earlier):
            checksum = results[0].checksum if delivery.is_one_file else None
            row = FileResult(delivery.as_file, Outcome.FAILED, TOO_FEW_ROWS, shortfall)
            row = replace(row, checksum=checksum)
        else:
            return None
        return _unread([(delivery, row)])

    def _too_small(self, results: list[FileResult], earlier: list[Entry]) -> str | None:
        ratio, newest = self._source_settings.delivery.min_rows_ratio, self._newest
        if ratio is None:
            ratio = _DEFAULT_RATIO if self._removes else 0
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


def _recording(asked: Asked, rows: Sequence[tuple[Delivery, FileResult]]) -> Plan:
    outcomes = _unread(rows)
    return Plan(asked.action, lambda _results: outcomes)


def _unread(rows: Sequence[tuple[Delivery, FileResult]]) -> Outcomes:
    """The outcomes of deliveries that do not load. What the ledger says already is left out."""

    def gist(row: FileResult) -> object:
        return row.file, row.outcome, row.reason, row.error

    new = [row for one, row in rows if not (one.last and gist(one.last.result) == gist(row))]
    return Outcomes(new, [row for _, row in rows], is_withdrawn=True)
