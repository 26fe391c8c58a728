"""Plans the batch of one delivery, which lands whole or leaves the table as it is.

The planner picks the next delivery, passes over those that would undo a newer one, and works out
what the batch reads and replaces. `landing.py` takes over once the parts have been read.
"""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.delivery import Delivery, DeliveryState, last_delivery_entries
from icefeed.discovery.deliveries.grouping import natural_order
from icefeed.discovery.preexisting import check_adoption
from icefeed.errors import IcefeedError
from icefeed.feed.deliveries.landing import (
    INCOMPLETE,
    DeliveryLanding,
    DeliveryLoad,
    PlannedDelivery,
    outcomes_without_loading,
    replaces_rows,
)
from icefeed.feed.deliveries.revision import Revision, Revisions, holds_rows
from icefeed.feed.deliveries.snapshots import OldSnapshots
from icefeed.feed.denials import Denials
from icefeed.feed.file_filter import FileFilter, why_not_replaced_after_move
from icefeed.feed.plan import LOAD, Plan
from icefeed.feed.recorder import Recorder
from icefeed.feed.removal import ALL_ROWS, NO_ROWS, WITHOUT_LINEAGE, RowGate
from icefeed.feed.source import Source
from icefeed.ledger.entries import Entry
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import LATE, OVERWRITTEN, SUPERSEDED
from icefeed.ledger.state import NewestDelivery
from icefeed.logs import counted
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.storage.files import SourceFile
from icefeed.tables.table import Table
from icefeed.worker.receipts import FileResult, Outcome

CLEARED = "cleared"
"""The reason why a delivery fails that has new content, but lacks parts that were cleared."""

_WOULD_DOUBLE = (
    "it was loaded with other parts. Set destination.mode to replace_delivery, or "
    "source.file.on_overwrite to append, which keeps the earlier rows too, and run `icefeed retry`"
)
_UNTRACED = (
    "its earlier rows came without destination.lineage, so they cannot be found. Delete them "
    "yourself, and send it under another name"
)
_TOO_LATE_FOR_HISTORY = (
    "a newer snapshot has landed, and a history by destination.order_by cannot take an older one "
    "after it. To have it in the history, load the source into a new destination.table. To do "
    "without it, run `icefeed undo CONF {name} --keep-rows`"
)


@dataclass(frozen=True)
class DeliveryRequest:
    """Why deliveries are planned, and what the user has said of them."""

    action: str = LOAD
    is_chosen: bool = False
    """Whether the user has named one alone, so that it counts as the newest."""
    is_whole: bool = False
    """Whether the user vouches that the parts which are there are all that belong to it."""


_PLAIN_LOAD = DeliveryRequest()


class DeliveryPlanner:
    """Plans the batches of deliveries, for a load and for `retry` alike."""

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
        destination = settings.destination
        self._destination = destination
        self._source = source
        self._gate = gate
        self._ledger = ledger
        self._file_filter = file_filter
        self._revisions = Revisions(settings, source, ledger, recorder, file_filter)
        self._old_snapshots = OldSnapshots(self._revisions, source.store)
        self._landing = DeliveryLanding(
            settings, table, ledger, recorder, denials, self._old_snapshots
        )
        self._layout = settings.source.delivery.layout
        self._skips_overwrites = settings.source.file.on_overwrite == "skip"
        self._replaces_rows = replaces_rows(destination)
        has_own_order = destination.order_by not in (None, SOURCE_MODIFIED_AT.name)
        merges_by_file_time = destination.mode in ("upsert", "history") and not has_own_order
        self._order_matters = destination.takes_snapshots or merges_by_file_time
        """Whether an older delivery would undo a newer one."""
        self._refuses_older = (
            destination.mode == "history" and destination.delete_missing and has_own_order
        )
        """Whether an older snapshot cannot count as the newest, since its rows tell their time."""

    def plan(self, candidates: Candidates, request: DeliveryRequest = _PLAIN_LOAD) -> Plan:
        """Plans the next batch, and leaves the other deliveries in the plan's `rest`.

        If some deliveries are not to load, the batch records those. Otherwise it loads one.
        """
        check_adoption(self._ledger)
        due = self._still_due(candidates.deliveries)
        if not due:
            return Plan.recording(request.action, [])
        if request.is_chosen and self._refuses_older and self._is_older(due[0]):
            raise IcefeedError(f"{due[0].url} cannot load: {self._why_late(due[0])}.")
        passed_over = [] if request.is_chosen else self._passed_over(due)
        if passed_over:
            plan = _plan_recording(request, passed_over)
            urls = {delivery.url for delivery, _ in passed_over}
            rest = [delivery for delivery in due if delivery.url not in urls]
        elif self._destination.keeps_newest:
            rest = due[:-1]
            plan = self._plan_load(due[-1], request, older=rest)
        else:
            rest = due[1:]
            plan = self._plan_load(due[0], request)
        return replace(plan, rest=Candidates(deliveries=rest) if rest else None)

    def with_snapshot_time(self, plan: Plan) -> Plan:
        """Gives the present snapshot's time to a plan that reads it again, whole or in part."""
        newest = self._ledger.state.newest_delivery
        if newest and self._destination.takes_snapshots:
            return replace(plan, time_micros=newest.micros)
        return plan

    # Which delivery is next

    def _still_due(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Leaves out the deliveries that a batch has recorded since their state was decided."""
        last = last_delivery_entries(self._ledger, deliveries)
        return [delivery for delivery in deliveries if delivery.last == last.get(delivery.url)]

    @property
    def _newest(self) -> NewestDelivery | None:
        return self._ledger.state.newest_in(self._layout)

    def _passed_over(self, due: list[Delivery]) -> list[tuple[Delivery, FileResult]]:
        """Returns the deliveries that would undo a newer one, each with its row for the ledger."""
        if not self._order_matters:
            return []
        rows = ((delivery, self._row_if_passed_over(delivery)) for delivery in due)
        return [(delivery, row) for delivery, row in rows if row]

    def _row_if_passed_over(self, delivery: Delivery) -> FileResult | None:
        is_older = self._is_older(delivery)
        if delivery.is_settled and delivery.last:  # Only a command offers a settled one.
            if delivery.last.result.reason == LATE and (is_older or delivery.is_one_file):
                return delivery.last.result
            if is_older and self._destination.keeps_newest:
                return FileResult(delivery.as_file, Outcome.SKIPPED, SUPERSEDED)
        elif self._may_be_known_snapshot(delivery):
            row = self._old_snapshots.row_if_known(delivery, self._newest)
            if row:
                return row
        if is_older:
            return self._old_snapshots.late_row(delivery, self._why_late(delivery))
        return None

    def _is_older(self, delivery: Delivery) -> bool:
        """Whether a newer delivery has landed."""
        newest = self._newest
        return newest is not None and natural_order(delivery.name) < natural_order(newest.name)

    def _why_late(self, delivery: Delivery) -> str | None:
        """Returns the advice for a late delivery, where the usual one does not work."""
        if not self._refuses_older:
            return None
        name = delivery.url if delivery.is_one_file else delivery.name or delivery.url
        return _TOO_LATE_FOR_HISTORY.format(name=shlex.quote(name))

    def _may_be_known_snapshot(self, delivery: Delivery) -> bool:
        """Whether it is a snapshot that the ledger may know, under this or an earlier path."""
        if not self._destination.takes_snapshots:
            return False
        return delivery.state is not DeliveryState.NEW or bool(self._file_filter.former_roots())

    # What its batch reads and replaces

    def _plan_load(
        self, delivery: Delivery, request: DeliveryRequest, older: Sequence[Delivery] = ()
    ) -> Plan:
        """Plans the delivery's batch. If it lands, the `older` ones are recorded as superseded."""
        load = self._load_or_refusal(delivery, request)
        if isinstance(load, FileResult):
            return _plan_recording(request, [(delivery, load)])
        load = self._with_stand_in_if_empty(delivery, load)
        time_micros = self._time_of_rows(delivery)
        planned = PlannedDelivery(delivery, load, time_micros, request.is_chosen, older)
        return Plan(
            request.action,
            partial(self._landing.outcomes, planned),
            load.files,
            load.removal,
            time_micros=time_micros,
            is_snapshot=self._destination.delete_missing,
        )

    def _time_of_rows(self, delivery: Delivery) -> int:
        """Returns the delivery's own time, but at most now, and always after the newest one's."""
        newest = self._ledger.state.newest_delivery
        earliest = newest.micros + 1 if newest else 1
        return max(min(delivery.changed_micros, time.time_ns() // 1000), earliest)

    def _with_stand_in_if_empty(self, delivery: Delivery, load: DeliveryLoad) -> DeliveryLoad:
        """Gives a file to read to a delivery without parts that is to take the place of rows.

        A file of no bytes is never opened. With it, the batch is that of any empty snapshot.
        """
        manifest = delivery.success_file
        if delivery.is_empty and manifest and self._replaces_rows and not load.is_as_loaded:
            return replace(load, files=[replace(manifest, size=0)])
        return load

    def _load_or_refusal(
        self, delivery: Delivery, request: DeliveryRequest
    ) -> DeliveryLoad | FileResult:
        """Returns what is to be done with the delivery, or the ledger's row on why nothing is."""
        uncommitted = self._source.spark_output.uncommitted(delivery.parts)
        parts = [part for part in delivery.parts if part not in uncommitted]
        if not (parts or delivery.is_empty):
            problem = delivery.problem or "no part is committed"
            return FileResult(delivery.as_file, Outcome.FAILED, INCOMPLETE, problem)
        if delivery.is_one_file:
            return self._load_as_snapshot(parts)
        revision = self._revisions.compare(delivery, parts)
        if request.is_whole and not delivery.cleared_sizes:
            revision.withdrawn += revision.cleared
            revision.cleared = []
        if not self._can_do_without_cleared(delivery, revision, request):
            error = _cleared_parts_error(delivery, revision)
            return FileResult(delivery.as_file, Outcome.FAILED, CLEARED, error)
        if self._is_as_loaded(revision, request):
            return DeliveryLoad([], [], repeats=revision.repeats, is_as_loaded=True)
        if self._destination.takes_snapshots:
            return self._load_as_snapshot(parts, revision.withdrawn)
        if self._replaces_rows:
            return self._load_over_own_rows(delivery, parts, revision)
        return self._load_new_parts(delivery, revision)

    def _is_as_loaded(self, revision: Revision, request: DeliveryRequest) -> bool:
        """Whether the delivery brings nothing that is to be read."""
        if self._destination.takes_snapshots:
            return revision.is_unchanged and revision.has_landed and not request.is_chosen
        return revision.is_unchanged

    def _can_do_without_cleared(
        self, delivery: Delivery, revision: Revision, request: DeliveryRequest
    ) -> bool:
        """Whether it loses no rows of parts that `after_load` may have taken away."""
        if not delivery.cleared_sizes:
            if not (revision.cleared and self._replaces_rows):
                return True
            return self._is_as_loaded(revision, request)
        # A manifest that only adds parts leaves no doubt: the rows of the others stay.
        loaded_sizes = {entry.file.url: entry.file.size for entry in revision.cleared}
        are_as_loaded = all(
            url in loaded_sizes and size in (None, loaded_sizes[url])
            for url, size in delivery.cleared_sizes.items()
        )
        return are_as_loaded and not (revision.changed or self._destination.takes_snapshots)

    def _load_as_snapshot(
        self, parts: list[SourceFile], withdrawn: Sequence[Entry] = ()
    ) -> DeliveryLoad:
        """Reads all parts, in place of all that has loaded."""
        removal = ALL_ROWS if self._destination.mode == "replace" else NO_ROWS
        return DeliveryLoad(
            parts, self._ledger.entries().current_versions(), removal, withdrawn=withdrawn
        )

    def _load_over_own_rows(
        self, delivery: Delivery, parts: list[SourceFile], revision: Revision
    ) -> DeliveryLoad | FileResult:
        """Reads all parts in place of the delivery's earlier rows, if those can be found."""
        earlier = [*revision.present, *revision.withdrawn]
        former_folders = [
            entry.file.url.rpartition("/")[0]
            for entry in earlier
            if holds_rows(entry) and self._file_filter.was_left_behind(entry.file.url)
        ]
        # Until it has been seen unchanged under the present path, it may be quite another one.
        if former_folders and not (revision.repeats or revision.has_landed_here):
            return _skipped_as_overwritten(delivery, why_not_replaced_after_move(former_folders[0]))
        proof = self._gate.prove(earlier)
        if revision.was_existing or WITHOUT_LINEAGE in proof.doubts.values():
            return _skipped_as_overwritten(delivery, _UNTRACED)
        if proof.doubts:
            url, doubt = next(iter(proof.doubts.items()))
            return _skipped_as_overwritten(delivery, f"{url} {doubt}")
        return DeliveryLoad(parts, earlier, proof.removal({}), withdrawn=revision.withdrawn)

    def _load_new_parts(self, delivery: Delivery, revision: Revision) -> DeliveryLoad | FileResult:
        """Reads the new parts, unless they may double rows and `on_overwrite` forbids that."""
        if revision.new and revision.may_repeat_rows and self._skips_overwrites:
            return _skipped_as_overwritten(delivery, _WOULD_DOUBLE)
        to_read = {part.identity for part in revision.new}
        earlier = [entry for entry in revision.present if entry.file.identity in to_read]
        return DeliveryLoad(revision.new, earlier, repeats=revision.repeats)


def _plan_recording(request: DeliveryRequest, rows: Sequence[tuple[Delivery, FileResult]]) -> Plan:
    """Plans a batch that reads nothing, and records why these deliveries do not load."""
    outcomes = outcomes_without_loading(rows)
    return Plan(request.action, lambda _results: outcomes)


def _skipped_as_overwritten(delivery: Delivery, why: str) -> FileResult:
    return FileResult(delivery.as_file, Outcome.SKIPPED, OVERWRITTEN, why)


def _cleared_parts_error(delivery: Delivery, revision: Revision) -> str:
    cleared = {entry.file.url for entry in revision.cleared} | set(delivery.cleared_sizes)
    success_file = delivery.success_file.name if delivery.success_file else "its marker"
    error = (
        f"it lacks {counted(len(cleared), 'part')} that had loaded, such as {min(cleared)}, "
        "which source.after_load may have cleared away. To send it whole, put all its parts "
        f"there and write {success_file} again"
    )
    if delivery.cleared_sizes:
        return error
    name = shlex.quote(delivery.name or delivery.url)
    return (
        f"{error}. If the parts that are there are to replace all its rows, run "
        f"`icefeed retry CONF {name} --whole`"
    )
