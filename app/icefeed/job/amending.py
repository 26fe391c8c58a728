"""`reload` and `undo`: batches that take back what earlier ones did."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from icefeed.config.settings import Settings
from icefeed.discovery.naming import Naming
from icefeed.errors import ConfigError, FileGone, IcefeedError
from icefeed.job.opening import open_existing
from icefeed.job.recording import Recorder
from icefeed.job.report import Reporter, Totals
from icefeed.job.session import Session
from icefeed.job.source import Source
from icefeed.job.stager import Order, Stager
from icefeed.ledger.entries import Entry, superseding
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.table import RolledBack

ROLLED_BACK = "rolled_back"

_PARALLEL_LOOKS = 32
_READ = (Outcome.LOADED, Outcome.EMPTY)


@dataclass
class _Plan:
    order: Order
    recorded: Callable[[list[FileResult]], list[FileResult]]
    """The ledger's rows, given what became of the files that were read."""
    missed: list[FileResult] = field(default_factory=list)
    is_owed: bool = False
    """Whether the batch must land even with nothing to record."""


@dataclass(frozen=True)
class Amended:
    totals: Totals
    """Of the files that were read."""
    undone_files: int


class Amender:
    """Each command is one batch, however many files it takes, so it happens whole or not at all."""

    def __init__(self, settings: Settings, session: Session, patience: Patience) -> None:
        self._settings = settings
        self._patience = patience
        self._source = source = Source(settings, session.conf)
        self._tables = tables = patience.retry(
            lambda: open_existing(settings, session.catalog(settings))
        )
        index = Index(settings.source.file.filename_only, settings.source.file.on_overwrite)
        self._ledger = Ledger(tables, settings.job, source.selection.source, index, patience)
        self._stager = Stager(settings, session, source, tables)
        self._recorder = Recorder(self._ledger, self._stager, {}, settings.destination.lineage)

    def reload(self, globs: Sequence[str]) -> Amended:
        return self._amend("reload", lambda: self._reloading(self._named(globs)))

    def undo(self, globs: Sequence[str]) -> Amended:
        return self._amend("undo", lambda: self._undoing(self._named(globs)))

    def reload_rolled_back(self) -> Amended:
        return self._after_rollback("reload", self._loading_again)

    def undo_rolled_back(self) -> Amended:
        return self._after_rollback("undo", self._accepting)

    def _amend(self, action: str, plan: Callable[[], _Plan]) -> Amended:
        with self._tables.explaining(self._settings.job):
            while (done := self._patience.retry(lambda: self._try(action, plan))) is None:
                self._patience.pause(0)
        return done

    def _try(self, action: str, make_plan: Callable[[], _Plan]) -> Amended | None:
        started = time.time()
        self._ledger.catch_up()
        plan = make_plan()
        with self._stager.stage_files(plan.order) as staged:
            rows = plan.recorded(staged.results)
            if not (rows or plan.is_owed):
                self._stager.discard(staged)
            elif not self._recorder.commit(staged, rows, self._recorder.state(), started, action):
                return None
        reporter = Reporter(self._settings.source.new_fields)
        reporter.files([_as_failure(result) for result in staged.results + plan.missed])
        return Amended(reporter.totals, sum(row.outcome == Outcome.UNDONE for row in rows))

    def _named(self, globs: Sequence[str]) -> list[Entry]:
        """A skipped file is left alone: an earlier job may have loaded it."""
        naming = Naming(globs, self._source.selection.root)
        entries = [
            entry
            for entry in self._ledger.entries().containing(naming.hints)
            if naming.names(entry.file.url)
            and (entry.stands or entry.result.outcome == Outcome.FAILED)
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

    def _reloading(self, entries: list[Entry]) -> _Plan:
        """A file that cannot be read keeps its rows and its entry."""
        known = {entry.file.url: entry.file for entry in entries}
        with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
            looks = list(pool.map(self._present, known.values()))
        files = [look for look in looks if isinstance(look, SourceFile)]
        return _Plan(
            self._order(files, replaces=known.keys()),
            lambda results: superseding([r for r in results if r.outcome in _READ], entries),
            [look for look in looks if isinstance(look, FileResult)],
        )

    def _present(self, known: SourceFile) -> SourceFile | FileResult:
        try:
            found = self._source.store.describe(known.url)
        except FileGone as gone:
            return FileResult(known, Outcome.GONE, gone.reason, str(gone))
        # An announced file has its event's time, which gave it its place in the load order.
        return (
            replace(found, modified_micros=known.modified_micros)
            if found.identity == known.identity
            else found
        )

    def _undoing(self, entries: list[Entry]) -> _Plan:
        undone = [e.superseded(Outcome.UNDONE) for e in entries if e.result.outcome in _READ]
        return _Plan(self._order([], removes={row.file.url for row in undone}), lambda _: undone)

    def _after_rollback(self, action: str, plan: Callable[[int], _Plan]) -> Amended:
        destination = self._tables.destination

        def checked_plan() -> _Plan:
            return replace(plan(self._last_surviving_batch()), is_owed=True)

        destination.accepts_rollback = True
        try:
            return self._amend(action, checked_plan)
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

    def _loading_again(self, surviving: int) -> _Plan:
        lost = [entry for entry in self._ledger.entries().after(surviving) if entry.stands]
        back = {entry.file.url for entry in self._back_again(surviving)}
        if back and not self._settings.destination.lineage:
            raise ConfigError(
                "The rollback brought back rows that had been replaced or undone, and removing "
                "them needs destination.lineage. Set it to true."
            )
        loaded = [entry for entry in lost if entry.result.outcome in _READ]
        undone = [entry for entry in lost if entry.result.outcome == Outcome.UNDONE]
        batches = {entry.file: entry.batch for entry in loaded}
        order = self._order(
            list(batches), replaces=back, removes=back & {entry.file.url for entry in undone}
        )
        return _Plan(
            order,
            lambda results: (
                [replace(r, amends_batch=batches[r.file]) for r in results]
                + [entry.superseded(Outcome.UNDONE) for entry in undone]
            ),
        )

    def _accepting(self, surviving: int) -> _Plan:
        later = {entry.file.identity: entry for entry in self._ledger.entries().after(surviving)}
        rows = {
            identity: entry.superseded(Outcome.UNDONE, ROLLED_BACK)
            for identity, entry in later.items()
            if entry.result.outcome in _READ
        }
        for entry in self._back_again(surviving):
            rows[entry.file.identity] = entry.in_place_of(later[entry.file.identity])
        return _Plan(self._order([]), lambda _: list(rows.values()))

    def _back_again(self, surviving: int) -> list[Entry]:
        """The entries that the removed batches had superseded, whose rows have returned."""
        later = {entry.file.identity for entry in self._ledger.entries().after(surviving)}
        before = self._ledger.entries(surviving).of_paths(url for url, _ in later)
        return [
            e for e in before if e.result.outcome == Outcome.LOADED and e.file.identity in later
        ]

    def _order(self, files: Sequence[SourceFile], **paths: Collection[str]) -> Order:
        return Order(self._ledger.last_batch + 1, files, **paths)


def _as_failure(result: FileResult) -> FileResult:
    """To the job a file that is gone is no loss, but here it was asked for."""
    return replace(result, outcome=Outcome.FAILED) if result.outcome == Outcome.GONE else result
