"""Upkeep of a feed's tables: in the background of a running job, or at once for `maintain`.

A round takes three steps for each table. It compacts small files, expires old snapshots, and sweeps
away the files that no snapshot uses.
"""

import operator
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import copy_context
from dataclasses import dataclass
from itertools import chain

from icefeed.config.settings import DELETES, LEDGER, REJECTS, Settings
from icefeed.discovery.paths.folder import is_in
from icefeed.discovery.paths.places import Places
from icefeed.errors import AccessDenied, IcefeedError, NeedsSpark, TransientError
from icefeed.events import Events
from icefeed.feed.engine import Engine
from icefeed.feed.merging import forget_old_deletes
from icefeed.feed.schema.opening import find_existing, is_maintained
from icefeed.feed.source import Source
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.ledger.state import State
from icefeed.ledger.tables import Tables, configured_retention, locate_state_tables
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import canonical, resolve_links
from icefeed.tables.purging import Purger
from icefeed.tables.table import Catalog, Maintenance, RolledBack, Table, TableReplaced

# A background round is due after so many batches, or so many new data files.
BATCHES_A_ROUND = 20
_NEW_FILES_A_ROUND = 100
# It compacts only where there are at least so many files, and only so many partitions, since
# `--once` waits for each.
_FEWEST_FILES = 5
MOST_PARTITIONS = 20
_SWEEP_SECONDS = 24 * 3600
_WATCH_SECONDS = 0.2
# If a job's merges have overtaken a compaction, it waits so long at most for the next round.
_LONGEST_WAIT_SECONDS = 10
_COMPACTED = "compacted"
_SWEPT = "swept"


@dataclass(frozen=True)
class UpkeepResult:
    """What upkeep did to one table."""

    table: str
    merged_files: int
    """How many data files fewer the table has."""
    snapshots: int
    """How many snapshots were expired."""
    orphans: int
    """How many unused files were deleted."""

    def __bool__(self) -> bool:
        return bool(self.merged_files or self.snapshots or self.orphans)

    def __str__(self) -> str:
        return (
            f"{self.table}: {counted(self.merged_files, 'data file')} fewer, "
            f"{counted(self.snapshots, 'snapshot')} expired, "
            f"{counted(self.orphans, 'unused file')} deleted"
        )


@dataclass(frozen=True)
class FailedStep:
    """A step of upkeep that could not be done."""

    table: str
    step: str
    """The step, in words that complete "The table was not ..."."""
    error: Exception

    def __str__(self) -> str:
        if isinstance(self.error, NeedsSpark):
            return (
                f"{self.table} was not {self.step}. That takes Spark, because {self.error}. "
                "Run `icefeed maintain CONF --set engine=spark`."
            )
        return f"{self.error} So {self.table} was not {self.step}."


class Upkeep:
    """Takes the steps of upkeep on each of a feed's tables."""

    def __init__(self, settings: Settings, engine: Engine, tables: Tables, places: Places) -> None:
        self.settings = settings
        self.engine = engine
        self.destination = tables.destination
        self._deletes_name = tables.deletes.name if tables.deletes else None
        self._places = places
        self._archives: set[str] | None = None
        self._retention = configured_retention(settings.destination)

    def maintenances(self, catalog: Catalog) -> Iterator[Purger]:
        """Yields the maintenance of the destination, and then of each of its side tables."""
        destination = self.settings.destination
        state, stem = locate_state_tables(catalog, destination)
        suffixes = [LEDGER, REJECTS, DELETES] if self._deletes_name else [LEDGER, REJECTS]
        of_side_tables = (state.maintenance(stem + suffix) for suffix in suffixes)
        return filter(None, chain([catalog.maintenance(destination.table)], of_side_tables))

    def tidy(
        self,
        catalog: Catalog,
        maintenance: Maintenance,
        is_thorough: bool,
        sweeps: bool,
        call: Callable[[Callable[[], int]], int] = operator.call,
    ) -> tuple[UpkeepResult, list[FailedStep]]:
        """Compacts, expires and sweeps one table. A step that fails does not hold up the others.

        If it `is_thorough`, it compacts all that can be. `call` runs each step, and may try it
        again.
        """
        table = maintenance.table
        failures = []

        def attempt(name: str, step: Callable[[], int]) -> int:
            def checked() -> int:
                # This raises after a rollback, since expiry would take the way back.
                table.marker(self.settings.job)
                return step()

            try:
                return call(checked)
            except (RolledBack, TableReplaced):
                raise
            except (IcefeedError, NeedsSpark) as error:
                failures.append(FailedStep(table.name, name, error))
                return 0

        def compact() -> int:
            if table.name == self._deletes_name:
                forget_old_deletes(table, self.settings.destination)
            if is_thorough:
                return maintenance.compact(2, None)
            return maintenance.compact(_FEWEST_FILES, MOST_PARTITIONS)

        def expire() -> int:
            return maintenance.expire(self._retention, self.spared(catalog, table))

        def sweep() -> int:
            if table.name == self.destination.name:
                self._archives = None  # Another job may have begun a new one since the last sweep.
            try:
                return maintenance.sweep(self.spared(catalog, table))
            except AccessDenied as denial:  # Many catalogs' keys can neither list nor delete.
                log.warning("Unused files of %s are not deleted. %s", table.name, denial)
                return 0

        merged = attempt(_COMPACTED, compact)
        expired = attempt("rid of old snapshots", expire)
        orphans = attempt(_SWEPT, sweep) if sweeps else 0
        return UpkeepResult(table.name, merged, expired, orphans), failures

    def spared(self, catalog: Catalog, table: Table) -> set[str]:
        """Returns the sources, archives and checkpoints that lie in the table's folders."""
        if self._archives is None:
            self._archives = self._read_archives(catalog)
        table_folders = {resolve_links(canonical(folder)).rstrip("/") for folder in table.folders()}
        places = {resolve_links(place) for place in self._places.written.copy()} - table_folders
        places |= {
            resolve_links(place) for place in (*self._places.sources.copy(), *self._archives)
        }
        return {place for place in places if any(is_in(place, folder) for folder in table_folders)}

    def _read_archives(self, catalog: Catalog) -> set[str]:
        """Returns every folder to which a job of this table has ever moved files."""
        state, stem = locate_state_tables(catalog, self.settings.destination)
        ledger = state.find(stem + LEDGER)
        if ledger is None:
            raise TableReplaced(f"{state.full_name(stem + LEDGER)} was dropped while the job ran.")
        archives: set[str] = set()
        for page in ledger.scan([LEDGER_SCHEMA.by_name["job_state"]], {}):
            for text in page["job_state"].drop_null().unique().to_pylist():
                archives.update(canonical(url) for _, url in State.decode(text).archives)
        return archives


def maintain_now(
    settings: Settings, engine: Engine, source: Source, retry: Retry
) -> Iterator[UpkeepResult]:
    """Runs a thorough round on all the job's tables, whatever `maintenance.enabled` says.

    If steps fail, the others are still done, and the error comes last.
    """
    tables = retry.call(lambda: find_existing(settings, engine.catalog))
    upkeep = Upkeep(settings, engine, tables, source.selection.places)
    results = []
    failures = []
    with tables.explaining_errors(settings.job):
        for table in tables:
            table.marker(settings.job)  # It raises if the table was rolled back.
        for maintenance in upkeep.maintenances(engine.catalog):
            result, failed = upkeep.tidy(
                engine.catalog, maintenance, is_thorough=True, sweeps=True, call=retry.call
            )
            results.append(result)
            failures += failed
    if failures:
        for result in filter(None, results):
            log.info("Upkeep of %s.", result)
        for failure in failures:
            if isinstance(failure.error, NeedsSpark):
                raise failure.error  # Spark then runs the round again, if `engine` allows that.
        raise IcefeedError(" ".join(map(str, failures))) from failures[0].error
    yield from results


class BackgroundUpkeep:
    """Runs rounds of upkeep in a thread, one at a time, while the job goes on loading.

    A round that fails costs nothing but space.
    """

    def __init__(self, upkeep: Upkeep, events: Events, lock: threading.Lock) -> None:
        """A round holds the `lock`, which the feeds of a process share."""
        self._events = events
        self._upkeep = upkeep
        self._lock = lock
        self._settings = upkeep.settings
        self._engine = upkeep.engine
        self._destination = upkeep.destination
        self._round: Future[None] | None = None
        self._is_due = False
        self._is_closing = False
        self._was_overtaken = False
        """Whether the last round had to put off compacting a destination that is merged into."""
        self._fewest_files_seen = self._destination.file_count()
        """The fewest data files that the table has had since the last round began."""
        self._swept_at: dict[str, float] = {}

    def after_batches(self, first: int, last: int) -> None:
        """Starts a round if the batches from `first` to `last` have made one due.

        That goes by the batch's number, so that a job which runs once for each batch has it too.
        Merges can keep a compaction from landing. So this waits a while for a round if they have
        overtaken the last one, or if it is still running when the next falls due.
        """
        if self._settings.destination.maintenance.enabled is False:
            return
        files = self._destination.file_count()
        self._fewest_files_seen = min(self._fewest_files_seen, files)
        has_enough_batches = (first - 1) // BATCHES_A_ROUND < last // BATCHES_A_ROUND
        has_enough_files = files - self._fewest_files_seen >= _NEW_FILES_A_ROUND
        if has_enough_batches or has_enough_files:
            self._is_due = True
        earlier_round = self._round
        self._start_if_due()
        if self._round is earlier_round:
            needs_a_pause = has_enough_batches and self._settings.destination.is_keyed
        else:
            needs_a_pause = self._was_overtaken
        if self._round and needs_a_pause:
            wait([self._round], _LONGEST_WAIT_SECONDS)

    def finish(self, stop: threading.Event) -> None:
        """Waits for the round in hand, and for one that fell due meanwhile."""
        while not stop.is_set() and (self._round or self._is_due):
            if self._round is None or wait([self._round], _WATCH_SECONDS).done:
                self._start_if_due()

    def close(self) -> None:
        """Cancels the round in hand, and waits until it has ended."""
        self._is_closing = True
        while self._round and not self._round.done():
            self._engine.cancel_upkeep()
            wait([self._round], _WATCH_SECONDS)

    def _start_if_due(self) -> None:
        if self._round and self._round.done():
            ended = self._round
            self._round = None
            ended.result()  # It raises what the round has raised.
        if self._is_due and self._round is None:
            self._fewest_files_seen = self._destination.file_count()
            self._is_due = False
            self._round = Future()
            threading.Thread(
                target=copy_context().run, args=(self._run, self._round), daemon=True
            ).start()

    def _run(self, done: Future[None]) -> None:
        try:
            while not self._is_closing:
                if self._lock.acquire(timeout=_WATCH_SECONDS):
                    try:
                        self._tidy_all()
                    finally:
                        self._lock.release()
                    break
        except Exception as failure:  # noqa: BLE001
            done.set_exception(failure)  # The job's own thread raises it.
        else:
            done.set_result(None)

    def _tidy_all(self) -> None:
        try:
            catalog = self._engine.upkeep_catalog()
            maintenances = list(self._upkeep.maintenances(catalog))
        except (IcefeedError, NeedsSpark) as error:
            self._put_off(FailedStep(self._destination.name, "opened for upkeep", error))
            return
        for maintenance in maintenances:
            if not self._is_closing and is_maintained(self._settings, maintenance.table):
                self._tidy(catalog, maintenance)

    def _tidy(self, catalog: Catalog, maintenance: Maintenance) -> None:
        name = maintenance.table.name
        now = time.monotonic()
        sweeps = now - self._swept_at.get(name, -float("inf")) > _SWEEP_SECONDS
        try:
            result, failures = self._upkeep.tidy(
                catalog, maintenance, is_thorough=False, sweeps=sweeps, call=self._unless_closing
            )
        except (RolledBack, TableReplaced) as error:
            self._put_off(FailedStep(name, "tidied", error))
            return
        for failure in failures:
            self._put_off(failure)
        if name == self._destination.name and self._settings.destination.is_keyed:
            self._was_overtaken = any(
                failure.step == _COMPACTED and isinstance(failure.error, TransientError)
                for failure in failures
            )
        if sweeps and all(failure.step != _SWEPT for failure in failures):
            self._swept_at[name] = now
        if result:
            log.info("Upkeep of %s.", result)

    def _unless_closing(self, step: Callable[[], int]) -> int:
        return 0 if self._is_closing else step()

    def _put_off(self, failure: FailedStep) -> None:
        """Reports a step that has failed, and that a later round will try again."""
        if self._is_closing or isinstance(failure.error, TransientError):
            log.info("Upkeep is put off: %s", failure)
        else:
            self._events.upkeep_failed(IcefeedError(str(failure)))
