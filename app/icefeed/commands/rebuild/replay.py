"""Finds the files that a table was loaded from, and the steps in which a rebuild reads them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import BatchLimit
from icefeed.errors import IcefeedError
from icefeed.ledger.entries import READ, REBUILD, Entry, is_one_of, latest
from icefeed.ledger.increments import joined, joined_rows
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.state import State
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

_LANDED = (*READ, Outcome.ADOPTED)
_VERSION_KEY = ["path_key", "version_key"]
_Identity = tuple[str, str]


@dataclass(frozen=True)
class ReplayStep:
    """Files that load together."""

    files: list[SourceFile]
    time_micros: int | None = None
    """The time that its rows get, if that is not each file's own, as in a delivery."""


class Replay:
    """The loads that have led to the table's rows, as the ledger shows them."""

    def __init__(
        self, settings: Settings, ledger: Ledger, with_old_snapshots: bool = False
    ) -> None:
        """`with_old_snapshots` replays all snapshots of an upsert, even if the newest may do."""
        self._settings = settings
        self._ledger = ledger
        destination = settings.destination
        # With these settings, a snapshot leaves something of the older ones in the table.
        keeps_traces = (
            destination.mode == "history" or destination.soft_delete or destination.partial
        )
        self._needs_old_snapshots = destination.delete_missing and (
            with_old_snapshots or keeps_traces
        )
        self._time_by_batch = self._delivery_times() if settings.has_deliveries else {}

        history = self._history()
        self._last_entries = {entry.file.identity: entry for entry in history}
        # A rebuild's entry for an old snapshot says `replaced`, but it has that snapshot's rejects.
        history = [
            e for e in history if e.result.outcome != Outcome.REPLACED or e.action == REBUILD
        ]
        self._last_read_in = {entry.file.identity: entry.batch for entry in history}
        """The batch to which each version's rejects belong."""
        loads = list(map(self._with_present_lines, self._loads(history)))
        self._runs: list[list[Entry]] = []
        """The increments that are read together. A merge reads each at its own time."""
        if not destination.is_keyed:
            runs = joined(loads)
            loads = list(runs)
            last_entries = self._last_entries
            self._runs = [[last_entries[e.file.identity] for e in run] for run in runs.values()]
        self.loads = sorted(loads, key=lambda load: (load.batch, _load_order(load.file)))
        """The entry of each time that a version was loaded, in that order."""

    @property
    def versions(self) -> list[Entry]:
        """The last load of each version."""
        return list({load.file.identity: load for load in self.loads}.values())

    @property
    def keeps_only_newest(self) -> bool:
        """Whether the newest snapshot alone is read."""
        return self._settings.destination.takes_snapshots and not self._needs_old_snapshots

    @property
    def may_keep_older_rows(self) -> bool:
        """Whether an upsert may have kept a row, where the newest snapshot has another record."""
        destination = self._settings.destination
        if not (destination.delete_missing and self.keeps_only_newest):
            return False
        is_guarded = destination.update_when or destination.order_by not in (
            None,
            SOURCE_MODIFIED_AT.name,
        )
        return bool(is_guarded) or any(e.result.rows_rejected for e in self._last_entries.values())

    @property
    def mixes_snapshots(self) -> bool:
        """Whether the config wants one snapshot, and the files have loaded in another mode."""
        if not (self.keeps_only_newest and len(self.loads) > 1):
            return False
        newest = self._ledger.state.newest_in(self._settings.source.delivery.layout)
        return newest is None or len({load.batch for load in self.loads}) > 1

    def are_rewritten(self, entries: Sequence[Entry]) -> bool:
        """Whether each entry is a part of an old snapshot whose folder has landed again since."""
        if not (self._needs_old_snapshots and self._settings.source.delivery.has_folders):
            return False
        recorded = self._ledger.entries()
        is_landing = is_one_of("outcome", Outcome.DELIVERED) & pc.field("reason").is_null()
        landings = recorded.to_entries(recorded.rows().filter(is_landing))
        last_batch = {landing.file.url: landing.batch for landing in landings}
        outdated = {
            delivery.batch
            for delivery in landings
            if delivery.batch < last_batch[delivery.file.url]
        }
        return all(entry.batch in outdated for entry in entries)

    def changed_among(self, results: Sequence[FileResult]) -> list[Entry]:
        """Finds local files whose content has changed, though their time and size have not."""
        changed = []
        for result in results:
            if result.file.etag or not result.checksum:
                continue
            entry = self._last_entries.get(result.file.identity)
            if entry and entry.result.checksum not in (None, result.checksum):
                changed.append(entry)
        return changed

    def steps(self, batch_limit: Callable[[], BatchLimit]) -> list[ReplayStep]:
        """Groups the files into steps that give the same rows as their batches gave."""
        if self.keeps_only_newest and self.loads:
            return [ReplayStep([load.file for load in self.loads], self._newest_time())]
        if self._needs_old_snapshots or self._is_merge_of_deliveries:
            return list(self._delivery_steps())
        return list(self._bulk_steps(batch_limit))

    def rows_for(self, results: Sequence[FileResult]) -> list[FileResult]:
        """Returns the ledger's rows, each in place of the entry that the old rejects belong to."""
        rows = []
        for result in {result.file.identity: result for result in results}.values():
            identity = result.file.identity
            last = self._last_entries[identity]
            # An old snapshot stays replaced.
            row = (
                result if last.is_current else last.amended_to(Outcome.REPLACED, last.result.reason)
            )
            rows.append(replace(row, amends_batch=self._last_read_in[identity]))
        return rows + joined_rows(self._runs)

    def _with_present_lines(self, load: Entry) -> Entry:
        """Gives a load the lines that its increment has now, since it may have been trimmed."""
        last = self._last_entries[load.file.identity]
        return load.with_increment(last.increment) if last.file.increment else load

    def _history(self) -> list[Entry]:
        """Returns the entries of the versions that the table has rows from, oldest first.

        They are those that loaded, undid or rebuilt a version, and in any case its last one.
        """
        entries = self._ledger.entries()
        rows = entries.rows()
        in_table = (*_LANDED, Outcome.REPLACED) if self._needs_old_snapshots else _LANDED
        last_rows = latest(rows).filter(is_one_of("outcome", *in_table))
        is_step = is_one_of("outcome", *_LANDED, Outcome.UNDONE) | is_one_of("action", REBUILD)
        their_rows = rows.filter(is_step).join(last_rows, _VERSION_KEY, join_type="left semi")
        return entries.to_entries(pa.concat_tables([their_rows, last_rows]))

    def _loads(self, history: list[Entry]) -> list[Entry]:
        """Returns the entries that count as loads: each for a merge, and otherwise the last.

        A command that reads a version again does not load it a second time.
        """
        loads_by_version: dict[_Identity, list[Entry]] = {}
        for entry in history:
            loads = loads_by_version.setdefault(entry.file.identity, [])
            outcome = entry.result.outcome
            is_load = entry.action == "load" or entry.batch in self._time_by_batch
            if outcome == Outcome.UNDONE:
                loads.clear()
            elif outcome in _LANDED and (is_load or not loads):
                loads.append(entry)
        if self._settings.destination.is_keyed and not self.keeps_only_newest:
            return [load for loads in loads_by_version.values() for load in loads]
        return [loads[-1] for loads in loads_by_version.values() if loads]

    @property
    def _is_merge_of_deliveries(self) -> bool:
        return self._settings.destination.is_keyed and self._settings.has_deliveries

    def _bulk_steps(self, batch_limit: Callable[[], BatchLimit]) -> Iterator[ReplayStep]:
        """Fills each step with as many files as a batch may have."""
        for run in self._ordered_runs():
            files = deque(run.files)
            while files:
                limit = batch_limit()
                taken = []
                while files and limit.admits(files[0].size):
                    taken.append(files.popleft())
                yield replace(run, files=taken)

    def _ordered_runs(self) -> list[ReplayStep]:
        """Splits the loads into runs, in each of which a merge applies the files in their order.

        A merge goes by the files' times, so a file that loaded out of order starts a new run.
        """
        if not self._settings.destination.is_keyed:
            return [ReplayStep([load.file for load in self.loads])]
        runs: list[ReplayStep] = []
        seen: set[_Identity] = set()
        # A batch's records are folded first, and only then held against the stored row.
        is_by_batch = bool(self._settings.destination.update_when)
        previous = None
        for load in self.loads:
            file = load.file
            # A file that was dated in the future has the time at which it loaded.
            micros = load.recorded_micros if file.modified_micros > load.recorded_micros else None
            if (
                previous is None
                or _load_order(file) <= _load_order(previous.file)
                or file.identity in seen
                or micros != runs[-1].time_micros
                or (is_by_batch and load.batch != previous.batch)
            ):
                runs.append(ReplayStep([], micros))
                seen.clear()
            runs[-1].files.append(file)
            seen.add(file.identity)
            previous = load
        return runs

    def _delivery_steps(self) -> Iterator[ReplayStep]:
        """Yields a step for each delivery, with the time that it had."""
        times = self._time_by_batch
        for batch, loads in groupby(self.loads, lambda load: load.batch):
            files = [load.file for load in loads]
            if batch in times:
                yield ReplayStep(files, times[batch])
            elif not self._settings.source.delivery.has_folders:
                yield from (ReplayStep([file], file.modified_micros) for file in files)
            elif self._needs_old_snapshots:
                raise IcefeedError(
                    f"{files[0].url} did not load as part of a snapshot, so its place among the "
                    "snapshots is not known. Nothing was changed. Load the files into a new "
                    "destination.table."
                )
            else:
                yield ReplayStep(files)

    def _newest_time(self) -> int:
        last = self.loads[-1]
        return self._time_by_batch.get(last.batch, last.file.modified_micros)

    def _delivery_times(self) -> dict[int, int]:
        """Returns, for each batch that loaded a delivery, the time that it gave its rows."""
        rows = self._ledger.reader.rows(("batch", "job_state"))
        void = self._ledger.entries().void
        times = {}
        previous_micros = None
        for row in rows.group_by(rows.column_names).aggregate([]).sort_by("batch").to_pylist():
            newest = State.decode(row["job_state"]).newest_delivery
            if row["batch"] not in void and newest and newest.micros != previous_micros:
                times[row["batch"]] = newest.micros
                previous_micros = newest.micros
        return times


def _load_order(file: SourceFile) -> tuple[int, str]:
    return file.modified_micros, file.url
