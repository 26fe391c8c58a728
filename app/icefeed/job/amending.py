"""`reload` and `undo`: batches that take back what earlier ones did."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from icefeed.config.settings import Settings
from icefeed.discovery.naming import Naming
from icefeed.errors import ConfigError, IcefeedError
from icefeed.job.command_batches import CommandBatches, Done, Plan
from icefeed.job.recording import ACCEPTED_KEY
from icefeed.job.session import Session
from icefeed.ledger.entries import READ, Entry, everything, superseding
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.staging.receipts import Outcome
from icefeed.tables.jvm import translated
from icefeed.tables.table import RolledBack

ROLLED_BACK = "rolled_back"


class Amender:
    """Each command is one batch, however many files it takes, so it happens whole or not at all."""

    def __init__(self, settings: Settings, session: Session, patience: Patience) -> None:
        self._settings = settings
        self._batches = batches = CommandBatches.on_existing(settings, session, patience)
        self._tables, self._ledger = batches.tables, batches.ledger
        self._recorder = batches.recorder

    def reload(self, globs: Sequence[str]) -> Done:
        return self._batches.commit("reload", lambda: self._reloading(self._named(globs)))

    def undo(self, globs: Sequence[str]) -> Done:
        return self._batches.commit("undo", lambda: self._undoing(self._named(globs)))

    def reload_rolled_back(self) -> Done:
        return self._after_rollback("reload", self._loading_again)

    def undo_rolled_back(self) -> Done:
        return self._after_rollback("undo", self._accepting)

    def accept_rows(self) -> int:
        """Records by how many rows the table differs from the ledger, as after a user's DELETE."""

        def plan() -> Plan:
            with translated(f"compare {self._tables.destination.name} with its ledger"):
                latest = self._ledger.entries().latest(everything)
                loaded = latest.groupBy().sum("rows_loaded").collect()[0][0] or 0
                rows = self._tables.destination.rows_as_refreshed().count() - loaded
            state = self._recorder.state() | {
                ACCEPTED_KEY: {"batch": self._ledger.last_batch, "rows": rows}
            }
            return Plan(self._batches.order([]), lambda _: [], is_owed=True, state=state)

        self._batches.commit("accept", plan)
        return int(self._recorder.state()[ACCEPTED_KEY]["rows"])

    def _named(self, globs: Sequence[str]) -> list[Entry]:
        """A skipped file is left alone: an earlier job may have loaded it."""
        naming = Naming(globs, self._batches.source.selection.root)
        found = self._ledger.entries().containing(naming.hints)
        named = naming.picked({entry.file.url for entry in found})
        entries = [
            entry
            for entry in found
            if entry.file.url in named and (entry.stands or entry.result.outcome == Outcome.FAILED)
        ]
        if not entries:
            raise IcefeedError(
                f"The job {self._settings.job!r} has loaded no file that matches "
                f"{' or '.join(globs)}. Its paths are in {self._tables.ledger.name}."
            )
        if old := [entry for entry in entries if not self._recorder.is_traceable(entry)]:
            raise IcefeedError(
                f"{counted(len(old), 'file')}, such as {old[0].file.url}, loaded without "
                "destination.lineage, so those rows cannot be found. Nothing was changed. Name "
                "only later files."
            )
        return entries

    def _reloading(self, entries: list[Entry]) -> Plan:
        """A file that cannot be read keeps its rows and its entry."""
        known = {entry.file.url: entry.file for entry in entries}
        files, missed = self._batches.look_up(known.values())
        return Plan(
            self._batches.order(files, replaces=known.keys()),
            lambda results: superseding([r for r in results if r.outcome in READ], entries),
            missed,
        )

    def _undoing(self, entries: list[Entry]) -> Plan:
        undone = [e.superseded(Outcome.UNDONE) for e in entries if e.result.outcome in READ]
        return Plan(
            self._batches.order([], removes={row.file.url for row in undone}), lambda _: undone
        )

    def _after_rollback(self, action: str, plan: Callable[[int], Plan]) -> Done:
        destination = self._tables.destination

        def checked_plan() -> Plan:
            return replace(plan(self._last_surviving_batch()), is_owed=True)

        destination.accepts_rollback = True
        try:
            return self._batches.commit(action, checked_plan)
        finally:
            destination.accepts_rollback = False

    def _last_surviving_batch(self) -> int:
        destination, job = self._tables.destination, self._settings.job
        destination.accepts_rollback = False
        try:
            destination.marker(job)
        except RolledBack:
            batch = destination.last_surviving_batch(job)
        else:
            raise IcefeedError(f"{destination.name} shows no rollback, so nothing was changed.")
        finally:
            destination.accepts_rollback = True
        if batch is None:
            raise IcefeedError(
                f"The history of {destination.name} has expired, so it is not known which batches "
                "the rollback removed. Undo the rollback, or give the job a new `name` and set "
                "source.file.include_existing."
            )
        log.info("The rollback removed what came after batch %d.", batch)
        return batch

    def _loading_again(self, surviving: int) -> Plan:
        lost = [entry for entry in self._ledger.entries().after(surviving) if entry.stands]
        returned = self._back_again(surviving)
        back = {entry.file.url for entry in returned}
        if back and not self._settings.destination.lineage:
            raise ConfigError(
                "The rollback brought back rows that had been replaced or undone, and removing "
                "them needs destination.lineage. Set it to true."
            )
        if old := [entry for entry in returned if not self._recorder.is_traceable(entry)]:
            raise IcefeedError(
                f"The rollback removed a retry of {old[0].file.url}, whose other rows loaded "
                "without lineage and would load twice. Undo the rollback, or accept it with "
                "`icefeed undo CONF --rolled-back`."
            )
        loaded = [entry for entry in lost if entry.result.outcome in READ]
        undone = [entry for entry in lost if entry.result.outcome == Outcome.UNDONE]
        batches = {entry.file: entry.batch for entry in loaded}
        order = self._batches.order(
            list(batches), replaces=back, removes=back & {entry.file.url for entry in undone}
        )
        return Plan(
            order,
            lambda results: (
                [replace(r, amends_batch=batches[r.file]) for r in results]
                + [entry.superseded(Outcome.UNDONE) for entry in undone]
            ),
        )

    def _accepting(self, surviving: int) -> Plan:
        later = {entry.file.identity: entry for entry in self._ledger.entries().after(surviving)}
        rows = {
            identity: entry.superseded(Outcome.UNDONE, ROLLED_BACK)
            for identity, entry in later.items()
            if entry.result.outcome in READ
        }
        for entry in self._back_again(surviving):
            restored = entry.in_place_of(later[entry.file.identity])
            rows[entry.file.identity] = self._recorder.continuing(entry, restored)
        return Plan(self._batches.order([]), lambda _: list(rows.values()))

    def _back_again(self, surviving: int) -> list[Entry]:
        """The entries that the removed batches had superseded, whose rows have returned."""
        later = {entry.file.identity for entry in self._ledger.entries().after(surviving)}
        before = self._ledger.entries(surviving).of_paths(url for url, _ in later)
        return [
            e for e in before if e.result.outcome == Outcome.LOADED and e.file.identity in later
        ]
