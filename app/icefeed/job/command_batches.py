"""Batches that a command writes. They follow the job's protocol, so the job may keep running."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from icefeed.config.settings import Settings
from icefeed.job.opening import find_existing, ready_to_load
from icefeed.job.recording import Recorder
from icefeed.job.report import Reporter, Totals
from icefeed.job.session import Session
from icefeed.job.source import Source
from icefeed.job.stager import Order, Stager
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.tables import Tables
from icefeed.retry import Patience
from icefeed.staging.receipts import FILE_FAULTS, FileResult, Outcome, result_of
from icefeed.storage.files import SourceFile

_PARALLEL_LOOKS = 32


@dataclass
class Plan:
    order: Order
    recorded: Callable[[list[FileResult]], list[FileResult]]
    """The ledger's rows, given what became of the files that were read."""
    missed: list[FileResult] = field(default_factory=list)
    is_owed: bool = False
    """Whether the batch must land even with nothing to record."""
    state: Mapping[str, Any] | None = None
    """The job's state after it, if that changes."""


@dataclass(frozen=True)
class Done:
    totals: Totals
    """Of the files that this command has read so far."""
    rows: list[FileResult]
    """What the batch added to the ledger."""

    @property
    def undone(self) -> list[str]:
        return [row.file.url for row in self.rows if row.outcome == Outcome.UNDONE]


class CommandBatches:
    def __init__(
        self,
        settings: Settings,
        session: Session,
        source: Source,
        tables: Tables,
        patience: Patience,
    ) -> None:
        self.source = source
        self.tables = tables
        self._stager = stager = Stager(settings, session, source, tables)
        name, index = source.selection.source, Index.of(settings)
        self.ledger = Ledger(tables, settings.job, name, index, patience, stager.ledger_access)
        self.recorder = Recorder(self.ledger, stager, {})
        self._settings = settings
        self._is_ready = False
        self._patience = patience
        self._reporter = Reporter(settings.source.new_fields, patience.metrics)

    @classmethod
    def on_existing(
        cls, settings: Settings, session: Session, patience: Patience
    ) -> "CommandBatches":
        source = Source(settings, session.conf)
        tables = patience.retry(lambda: find_existing(settings, session.catalog(settings)))
        return cls(settings, session, source, tables, patience)

    def commit(self, action: str, plan: Callable[[], Plan]) -> Done:
        """`plan` is asked again whenever another writer has taken the batch's number."""
        with self.tables.explaining(self.ledger.job):
            while (done := self._patience.retry(lambda: self._try(action, plan))) is None:
                self._patience.pause(0)
        return done

    def order(
        self,
        files: Sequence[SourceFile],
        replaces: Collection[str] = (),
        removes: Collection[str] = (),
    ) -> Order:
        return Order(self.ledger.last_batch + 1, files, replaces, removes)

    def look_up(
        self, known: Iterable[SourceFile], anew: Collection[SourceFile] = ()
    ) -> tuple[list[SourceFile], list[FileResult]]:
        """What is at these paths now, and what became of those that have nothing to read.

        Those of `anew` take their present time even if their content is the same.
        """
        with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
            looks = list(pool.map(lambda file: self._present(file, file in anew), known))
        return (
            [look for look in looks if isinstance(look, SourceFile)],
            [look for look in looks if isinstance(look, FileResult)],
        )

    def _present(self, known: SourceFile, is_anew: bool) -> SourceFile | FileResult:
        try:
            found = self.source.store.describe(known.url)
        except FILE_FAULTS as fault:
            return result_of(known, fault)
        # An announced file has its event's time, which gave it its place in the load order.
        is_same = found.identity == known.identity and not is_anew
        return replace(found, modified_micros=known.modified_micros) if is_same else found

    def _try(self, action: str, make_plan: Callable[[], Plan]) -> Done | None:
        started = time.time()
        self.ledger.catch_up()
        plan = make_plan()
        if not self._is_ready:  # Only now, so that a command which is refused changes nothing.
            ready_to_load(self._settings, self.tables)
            self._is_ready = True
        state = self.recorder.state() if plan.state is None else plan.state
        with self._stager.stage_files(plan.order) as staged:
            rows = plan.recorded(staged.results)
            if not (rows or plan.is_owed):
                self._stager.discard(staged)
            elif not self.recorder.commit(staged, rows, state, started, action):
                return None
        self._reporter.files(staged.results + plan.missed)
        return Done(self._reporter.totals, rows)
