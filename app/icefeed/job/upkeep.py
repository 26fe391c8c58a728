"""Keeps the job's tables healthy: beside the running job, or now for `maintain`."""

import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, PassingFault
from icefeed.job.checkpoint import checkpoint_location
from icefeed.job.destination import is_kept
from icefeed.job.opening import find_existing
from icefeed.job.session import Session
from icefeed.ledger.tables import DELETES, LEDGER, REJECTS, Tables, retention_of
from icefeed.logs import counted, log
from icefeed.metrics import Metrics
from icefeed.retry import Patience
from icefeed.storage.files import canonical
from icefeed.tables.deletes import forget_old
from icefeed.tables.jvm import activate, translated
from icefeed.tables.table import Keeper, Table

BATCHES_A_ROUND = 20
_NEW_FILES_A_ROUND = 100
_FEWEST_FILES = 5
MOST_PARTITIONS = 20  # Each takes a Spark job, which `--once` waits for.
_SWEEP_SECONDS = 24 * 3600
_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class Tidied:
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
    def __init__(self, settings: Settings, session: Session, tables: Tables) -> None:
        self._settings = settings
        self._deletes = tables.deletes.name if tables.deletes else None
        source, queue = settings.source.file.path, settings.source.queue
        places = [source, checkpoint_location(settings, session)]
        places += [*queue.include, queue.backfill.path if queue.backfill else None] if queue else []
        self._spared = [canonical(place).rstrip("/") + "/" for place in places if place]
        # A catalog of its own, so that no handle or setting is shared with a batch in hand.
        self._catalog = session.catalog(settings)

    def keepers(self) -> Iterator[Keeper]:
        destination = self._settings.destination
        suffixes = ("", LEDGER, REJECTS, *[DELETES] * bool(self._deletes))
        return filter(None, (self._catalog.keeper(destination.table + s) for s in suffixes))

    def tidy(self, keeper: Keeper, is_thorough: bool, sweeps: bool) -> Tidied:
        table = keeper.table
        table.marker(self._settings.job)  # After a rollback, expiry would take the way back.
        if table.name == self._deletes:
            with translated(f"delete from {table.name}"):
                forget_old(self._catalog.sql, table, self._settings.destination)
        merged = (
            keeper.compact(2, None)
            if is_thorough
            else keeper.compact(_FEWEST_FILES, MOST_PARTITIONS)
        )
        table.marker(self._settings.job)
        expired = keeper.expire(retention_of(self._settings.destination))
        orphans = keeper.sweep() if sweeps and self._holds_only_itself(table) else 0
        return Tidied(table.name, merged, expired, orphans)

    def _holds_only_itself(self, table: Table) -> bool:
        folders = tuple(canonical(folder).rstrip("/") + "/" for folder in table.folders())
        for place in (place for place in self._spared if place.startswith(folders)):
            log.warning(
                "Unused files of %s are not deleted, as %s is among them.", table.name, place
            )
            return False
        return True


def maintain_now(settings: Settings, session: Session, patience: Patience) -> Iterator[Tidied]:
    """All the job's tables, whatever `maintenance.enabled` says: the command is the asking."""
    tables = patience.retry(lambda: find_existing(settings, session.catalog(settings)))
    upkeep = Upkeep(settings, session, tables)
    with tables.explaining(settings.job):
        for table in tables:
            table.marker(settings.job)
        for keeper in upkeep.keepers():
            yield patience.retry(partial(upkeep.tidy, keeper, is_thorough=True, sweeps=True))


class Background:
    """One round at a time, in a thread. A round that fails costs nothing but space."""

    def __init__(
        self, settings: Settings, session: Session, tables: Tables, metrics: Metrics
    ) -> None:
        self._metrics = metrics
        self._upkeep = Upkeep(settings, session, tables)
        self._settings = settings
        self._spark = session.spark
        self._destination = destination = tables.destination
        self._tag = f"icefeed-upkeep-{uuid.uuid4().hex}"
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
            self._spark.sparkContext.cancelJobsWithTag(self._tag)
            wait([self._round], _WATCH_SECONDS)

    def _start_if_due(self) -> None:
        if self._round and self._round.done():
            ended, self._round = self._round, None
            ended.result()
        if self._is_due and self._round is None:
            self._is_due, self._fewest_seen = False, self._destination.file_count()
            self._round = Future()
            threading.Thread(target=self._run, args=(self._round,), daemon=True).start()

    def _run(self, done: Future[None]) -> None:
        try:
            activate(self._spark)
            self._spark.sparkContext.addJobTag(self._tag)
            self._tidy_all()
        except Exception as failure:  # noqa: BLE001
            done.set_exception(failure)  # The job's own thread raises it.
        else:
            done.set_result(None)

    def _tidy_all(self) -> None:
        try:
            keepers = [k for k in self._upkeep.keepers() if is_kept(self._settings, k.table)]
        except IcefeedError as error:
            self._put_off(error)
            return
        for keeper in keepers:
            if not self._is_closing:
                self._tidy(keeper)

    def _tidy(self, keeper: Keeper) -> None:
        name, now = keeper.table.name, time.monotonic()
        sweeps = now - self._swept_at.get(name, -float("inf")) > _SWEEP_SECONDS
        try:
            tidied = self._upkeep.tidy(keeper, is_thorough=False, sweeps=sweeps)
        except IcefeedError as error:
            self._put_off(error)
            return
        if sweeps:
            self._swept_at[name] = now
        if tidied:
            log.info("Upkeep of %s.", tidied)

    def _put_off(self, error: IcefeedError) -> None:
        if self._is_closing or isinstance(error, PassingFault):
            log.info("Upkeep is put off: %s", error)
        else:
            self._metrics.count_error("upkeep")
            log.warning("Upkeep is put off: %s", error)
