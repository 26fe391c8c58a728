"""`reload` and `undo`: batches that take back what earlier ones did."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from icefeed.config.settings import Destination
from icefeed.discovery.naming import Naming
from icefeed.errors import ConfigError, FileDeleted, FileOverwritten, IcefeedError
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.report import Result
from icefeed.ledger.entries import READ, Entry, latest, superseding, total
from icefeed.ledger.state import Accepted
from icefeed.logs import counted, log
from icefeed.staging.receipts import FileResult, Outcome, result_of
from icefeed.tables.table import RolledBack

ROLLED_BACK = "rolled_back"


def check_amendable(
    command: str, globs: Sequence[str], rolled_back: bool, destination: Destination
) -> None:
    if bool(globs) == rolled_back:
        raise ConfigError(
            f'Give either files or --rolled-back: icefeed {command} CONF "2026-01-05/*.csv".'
        )
    if globs and destination.is_keyed:
        raise ConfigError(
            f"{command} cannot take rows back in the mode {destination.mode}, which has changed "
            "earlier ones. Send a correcting file, or roll the table back and use --rolled-back."
        )
    if globs and not destination.lineage:
        raise ConfigError(
            f"{command} must know each row's file. Set destination.lineage to true; it then works "
            "on the files that load from there on."
        )


class Amender:
    """Each command is one batch, however many files it takes, so it happens whole or not at all."""

    def __init__(self, feed: OpenFeed) -> None:
        self._feed = feed
        self._settings = feed.settings
        self._tables, self._ledger, self._recorder = feed.tables, feed.ledger, feed.recorder

    def reload(self, globs: Sequence[str]) -> Result:
        """Without globs, what a rollback removed."""
        if not globs:
            return self._after_rollback(self._loading_again)
        return self._feed.correct(lambda: self._reloading(self._named(globs)))

    def undo(self, globs: Sequence[str]) -> Result:
        if not globs:
            return self._after_rollback(self._accepting)
        return self._feed.correct(lambda: self._undoing(self._named(globs)))

    def accept_rows(self) -> int:
        """Records by how many rows the table differs from the ledger, as after a user's DELETE."""

        def plan() -> Plan:
            loaded = total(latest(self._ledger.entries().rows()), "rows_loaded")
            rows = self._tables.destination.row_counts()[None] - loaded
            state = replace(
                self._recorder.state(), accepted=Accepted(self._ledger.last_batch, rows)
            )
            return Plan.recording("accept", [], state, is_owed=True)

        self._feed.commit(plan)
        return self._ledger.state.accepted.rows

    def _named(self, globs: Sequence[str]) -> list[Entry]:
        """A skipped file is left alone: an earlier job may have loaded it."""
        naming, all_entries = (
            Naming(globs, self._feed.source.selection.root),
            self._ledger.entries(),
        )
        found = all_entries.of_paths(all_entries.named(naming.hints, naming.picked))
        takes_failed = not self._settings.has_deliveries  # A part cannot load without the others.
        entries = [
            e for e in found if e.stands or (takes_failed and e.result.outcome == Outcome.FAILED)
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
        files, missed = self._feed.look_up(known.values())
        if self._settings.has_deliveries:  # New content is part of a new delivery.
            changed = [file for file in files if file.identity != known[file.url].identity]
            files = [file for file in files if file not in changed]
            missed += (result_of(known[file.url], FileOverwritten()) for file in changed)
        lacking = {result.file for result in missed if result.outcome == Outcome.GONE}
        copies = self._feed.archive.copies([e for e in entries if e.file in lacking])
        files += copies
        missed = [self._as_gone(result) for result in missed if result.file not in copies]

        def outcomes(results: list[FileResult]) -> Outcomes:
            return Outcomes(
                superseding([r for r in results if r.outcome in READ], entries), results + missed
            )

        return Plan("reload", outcomes, files, replaces=known.keys(), copies=copies)

    def _undoing(self, entries: list[Entry]) -> Plan:
        undone = [e.superseded(Outcome.UNDONE) for e in entries if e.result.outcome in READ]
        return Plan(
            "undo", lambda _: Outcomes(undone, undone), removes={row.file.url for row in undone}
        )

    def _after_rollback(self, plan: Callable[[int], Plan]) -> Result:
        destination = self._tables.destination
        destination.accepts_rollback = True
        try:
            return self._feed.correct(lambda: plan(self._last_surviving_batch()))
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
        to, entries = self._settings.destination, self._ledger.entries()
        lost = [entry for entry in entries.after(surviving) if entry.stands]
        returned = self._back_again(surviving)
        if to.takes_snapshots and lost:
            lost, returned = entries.standing(), []
        back = {entry.file.url for entry in returned}
        if back and not to.lineage:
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

        def outcomes(results: list[FileResult]) -> Outcomes:
            results = list(map(self._as_gone, results))
            for result in results if self._settings.has_deliveries else ():
                if result.outcome not in READ:
                    raise IcefeedError(
                        f"{result.file.url} cannot be read again: {result.error}. A delivery "
                        "loads whole, so nothing was changed. Put the file back, or accept the "
                        "rollback with `icefeed undo CONF --rolled-back` and send it anew."
                    )
            rows = [replace(result, amends_batch=batches[result.file]) for result in results]
            rows += [entry.superseded(Outcome.UNDONE) for entry in undone]
            return Outcomes(rows, results, is_owed=True)

        plan = Plan(
            "reload",
            outcomes,
            list(batches),
            replaces=back,
            removes=back - {entry.file.url for entry in loaded},
            replaces_all=to.mode == "replace" and bool(loaded),
            is_snapshot=to.delete_missing,
            copies=self._feed.archive.copies(loaded),
        )
        return self._feed.deliveries.of_newest(plan)

    def _as_gone(self, result: FileResult) -> FileResult:
        action, archives = self._settings.source.after_load.action, self._feed.archive.folders
        if result.reason != FileDeleted.reason or not (archives or action == "delete"):
            return result
        places = " or ".join(["the source", *archives])
        cause = ", as source.after_load deletes files" * (action == "delete")
        return replace(result, error=f"it is no longer in {places}{cause}")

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
        undone = [row for row in rows.values() if row.outcome == Outcome.UNDONE]
        return Plan("undo", lambda _: Outcomes(list(rows.values()), undone, is_owed=True))

    def _back_again(self, surviving: int) -> list[Entry]:
        """The entries that the removed batches had superseded, whose rows have returned."""
        later = {entry.file.identity for entry in self._ledger.entries().after(surviving)}
        before = self._ledger.entries(surviving).of_paths(url for url, _ in later)
        return [
            e for e in before if e.result.outcome == Outcome.LOADED and e.file.identity in later
        ]
