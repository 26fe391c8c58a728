"""Keeps the job's tables healthy: beside the running job, or now for `maintain`."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import chain

from icefeed.config.settings import DELETES, LEDGER, REJECTS, Settings
from icefeed.discovery.folder import is_in
from icefeed.discovery.places import Places
from icefeed.errors import AccessDenied, IcefeedError, TransientError
from icefeed.events import Events
from icefeed.feed.engine import Engine
from icefeed.feed.opening import find_existing, is_maintained
from icefeed.feed.source import Source
from icefeed.ledger.tables import Tables, retention_of, state_of
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import canonical
from icefeed.tables.table import Catalog, Maintenance, Table

BATCHES_A_ROUND = 20
_NEW_FILES_A_ROUND = 100
_FEWEST_FILES = 5
MOST_PARTITIONS = 20  # `--once` waits for each.
_SWEEP_SECONDS = 24 * 3600
_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class Tidied:
    """What upkeep did to one table."""

    table: str
    merged_files: int
    snapshots: int
    orphans: int

    def __bool__(self) -> bool:
        return bool(self.merged_files or self.snapshots or self.orphans)

    def __str__(self) -> str:
        return (
            f"{self.table}: {counted(self.merged_files, 'data file')} fewer, "
            f"{counted(self.snapshots, 'snapshot')} expired, "
            f"{counted(self.orphans, 'unused file')} deleted"
        )


class Upkeep:
    """One round over a feed's tables."""

    def __init__(self, settings: Settings, engine: Engine, tables: Tables, places: Places) -> None:
        self.settings = settings
        self.engine = engine
        self.destination = tables.destination
        self._deletes = tables.deletes.name if tables.deletes else None
        self._places = places

    def each(self, catalog: Catalog) -> Iterator[Maintenance]:
        to = self.settings.destination
        state, stem = state_of(catalog, to)
        suffixes = (LEDGER, REJECTS, *[DELETES] * bool(self._deletes))
        beside = (state.maintenance(stem + suffix) for suffix in suffixes)
        return filter(None, chain([catalog.maintenance(to.table)], beside))

    def tidy(self, maintenance: Maintenance, is_thorough: bool, sweeps: bool) -> Tidied:
        table = maintenance.table
        table.marker(self.settings.job)  # After a rollback, expiry would take the way back.
        if table.name == self._deletes and self.engine.sql:
            self.engine.sql.forget_old_deletes(table)
        merged = (
            maintenance.compact(2, None)
            if is_thorough
            else maintenance.compact(_FEWEST_FILES, MOST_PARTITIONS)
        )
        table.marker(self.settings.job)
        expired = maintenance.expire(retention_of(self.settings.destination))
        orphans = 0
        try:
            orphans = maintenance.sweep() if sweeps and self._holds_only_itself(table) else 0
        except AccessDenied as denial:  # Many catalogs hand out keys that neither list nor delete.
            log.warning("Unused files of %s are not deleted. %s", table.name, denial)
        return Tidied(table.name, merged, expired, orphans)

    def _holds_only_itself(self, table: Table) -> bool:
        own = {canonical(folder).rstrip("/") for folder in table.folders()}
        spared = self._places.sources.copy() | (self._places.written.copy() - own)
        for place in (place for place in spared if any(is_in(place, folder) for folder in own)):
            log.warning(
                "Unused files of %s are not deleted, as %s is among them.", table.name, place
            )
            return False
        return True


def maintain_now(
    settings: Settings, engine: Engine, source: Source, retry: Retry
) -> Iterator[Tidied]:
    """All the job's tables, whatever `maintenance.enabled` says: the command is the asking."""
    tables = retry.call(lambda: find_existing(settings, engine.catalog))
    upkeep = Upkeep(settings, engine, tables, source.selection.places)
    with tables.explaining(settings.job):
        for table in tables:
            table.marker(settings.job)
        for maintenance in upkeep.each(engine.catalog):
            yield retry.call(partial(upkeep.tidy, maintenance, is_thorough=True, sweeps=True))


class Background:
    """One round at a time, in a thread. A round that fails costs nothing but space."""

    def __init__(self, upkeep: Upkeep, events: Events, lock: threading.Lock) -> None:
        """The feeds of a process share the `lock`."""
        self._events = events
        self._upkeep = upkeep
        self._lock = lock
        self._settings = upkeep.settings
        self._engine = upkeep.engine
        self._destination = destination = upkeep.destination
        self._round: Future[None] | None = None
        self._is_due = self._is_closing = False
        self._fewest_seen = destination.file_count()
        self._swept_at: dict[str, float] = {}

    def after_batches(self, first: int, last: int) -> None:
        """Due by the batch's number, so that a job which runs once for each batch has it too."""
        if self._settings.destination.maintenance.enabled is False:
            return
        files = self._destination.file_count()
        self._fewest_seen = min(self._fewest_seen, files)
        self._is_due |= (first - 1) // BATCHES_A_ROUND < last // BATCHES_A_ROUND
        self._is_due |= files - self._fewest_seen >= _NEW_FILES_A_ROUND
        self._start_if_due()

    def finish(self, stop: threading.Event) -> None:
        """Waits for the round in hand, and for one that fell due meanwhile."""
        while not stop.is_set() and (self._round or self._is_due):
            if self._round is None or wait([self._round], _WATCH_SECONDS).done:
                self._start_if_due()

    def close(self) -> None:
        self._is_closing = True
        while self._round and not self._round.done():
            self._engine.cancel_upkeep()
            wait([self._round], _WATCH_SECONDS)

    def _start_if_due(self) -> None:
        if self._round and self._round.done():
            ended, self._round = self._round, None
            ended.result()
        if self._is_due and self._round is None:
            self._is_due, self._fewest_seen = False, self._destination.file_count()
            self._round = Future()
            threading.Thread(
                target=copy_context().run, args=(self._run, self._round), daemon=True
            ).start()

    def _run(self, done: Future[None]) -> None:
        try:
            while not self._is_closing:
                if self._lock.acquire(timeout=_WATCH_SECONDS):
                    with ExitStack() as until:
                        until.callback(self._lock.release)
                        self._tidy_all()
                    break
        except Exception as failure:  # noqa: BLE001
            done.set_exception(failure)  # The job's own thread raises it.
        else:
            done.set_result(None)

    def _tidy_all(self) -> None:
        try:
            tables = list(self._upkeep.each(self._engine.upkeep_catalog()))
        except IcefeedError as error:
            self._put_off(error)
            return
        for maintenance in tables:
            if not self._is_closing and is_maintained(self._settings, maintenance.table):
                self._tidy(maintenance)

    def _tidy(self, maintenance: Maintenance) -> None:
        name, now = maintenance.table.name, time.monotonic()
        sweeps = now - self._swept_at.get(name, -float("inf")) > _SWEEP_SECONDS
        try:
            tidied = self._upkeep.tidy(maintenance, is_thorough=False, sweeps=sweeps)
        except IcefeedError as error:
            self._put_off(error)
            return
        if sweeps:
            self._swept_at[name] = now
        if tidied:
            log.info("Upkeep of %s.", tidied)

    def _put_off(self, error: IcefeedError) -> None:
        if self._is_closing or isinstance(error, TransientError):
            log.info("Upkeep is put off: %s", error)
        else:
            self._events.upkeep_failed(error)
