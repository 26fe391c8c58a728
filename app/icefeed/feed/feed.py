"""A feed whose tables are open, and the one way in which anything is written to them."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.feed.archive import Archive
from icefeed.feed.batch import Recorder
from icefeed.feed.deliveries.planning import DeliveryPlanner
from icefeed.feed.denials import Denials
from icefeed.feed.engine import Engine
from icefeed.feed.file_filter import FileFilter
from icefeed.feed.originals import Originals, look_at
from icefeed.feed.plan import LOAD, LoadPlanner, Outcomes, Plan
from icefeed.feed.removal import RowGate
from icefeed.feed.report import Reporter, Result
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.opening import columns_for, find_existing, ready_to_load
from icefeed.feed.schema.partitioning import PartitionWatch
from icefeed.feed.source import Source
from icefeed.feed.stage import Stager
from icefeed.feed.trouble import Trouble
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.rejects import rejected_messages
from icefeed.ledger.tables import Tables
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult
from icefeed.worker.rejects import BadMessage

_PARALLEL_LOOKS = 32


@dataclass(frozen=True)
class BatchResult:
    """A plan that has been carried out."""

    number: int | None
    """None if there was nothing to record."""
    plan: Plan
    outcomes: Outcomes
    seconds: float = 0


class OpenFeed:
    """One source, one table and one ledger. Others may write to the same tables meanwhile."""

    def __init__(
        self,
        engine: Engine,
        source: Source,
        tables: Tables,
        columns: Columns,
        reporter: Reporter,
        retry: Retry,
    ) -> None:
        self.settings = settings = columns.settings
        self.engine = engine
        self.columns = columns
        self.source = source
        self.tables = tables
        self.reporter = reporter
        self.retry = retry
        source.selection.places.add_written(*tables.folders())
        self.ledger = Ledger(
            tables, settings.job, source.selection.source, Index.of(settings), retry
        )
        self.recorder = Recorder(self.ledger, settings)
        self.gate = RowGate(tables, settings.job, self.recorder)
        self.file_filter = FileFilter(settings, source, self.ledger, self.recorder, self.gate)
        denials = Denials(source.store, self.ledger, settings.source.after_load.action != "keep")
        rules = self.ledger, self.recorder, self.file_filter, denials
        self.planner = LoadPlanner(*rules)
        self.deliveries = DeliveryPlanner(settings, source, tables.destination, self.gate, *rules)
        self.archive = Archive(source.store, self.ledger)
        self.originals = Originals(source.store, self.archive, self.file_filter.moved_to)
        self.trouble = Trouble(settings, source, self.ledger)
        self._stager = Stager(engine, source, tables, self.columns)
        self._partitions = PartitionWatch(tables.destination)
        self._is_ready = True

    @classmethod
    def existing(
        cls, settings: Settings, engine: Engine, source: Source, retry: Retry
    ) -> "OpenFeed":
        """For a command, which creates nothing."""
        tables = retry.call(lambda: find_existing(settings, engine.catalog))
        reporter = Reporter(settings.source.new_fields, retry.events)
        columns = columns_for(settings, engine, tables.destination)
        feed = cls(engine, source, tables, columns, reporter, retry)
        feed._is_ready = False
        return feed

    def reopened(self) -> "OpenFeed":
        """Returns the feed as a new command would find it, which adds to the same result."""
        feed = OpenFeed.existing(self.settings, self.engine, self.source, self.retry)
        feed.reporter = self.reporter
        return feed

    def load(self, candidates: Candidates, backlog: int) -> None:
        """Returns once all of them are recorded, by this driver or another."""
        messages = candidates.bad_messages
        planner = self.deliveries if candidates.deliveries else self.planner
        rest: Candidates | None = candidates
        while rest is not None:
            self.retry.pause(0)
            batch = self.commit(partial(planner.plan, rest))
            rest = batch.plan.rest
            if batch.number:
                self.reporter.batch(
                    batch.number,
                    batch.outcomes.reported,
                    batch.seconds,
                    backlog + (len(rest.to_read) if rest else 0),
                )
                self._partitions.after_batch(batch.outcomes.reported)
        if messages and (batch := self.commit(partial(self._keeping, messages))).number:
            self.reporter.messages(batch.number, batch.plan.messages)

    def correct(self, make_plan: Callable[[], Plan]) -> Result:
        """A command's batch. The result is that of all of them so far."""
        return self.reported(self.commit(make_plan))

    def reported(self, batch: BatchResult) -> Result:
        self.reporter.files(batch.outcomes.reported, batch.plan.action == "reload")
        self.reporter.result.batch = batch.number or self.reporter.result.batch
        return self.reporter.result

    def commit(self, make_plan: Callable[[], Plan]) -> BatchResult:
        """A lost race spends what was staged, so `make_plan` is asked again."""
        with self.tables.explaining(self.ledger.job):
            while (result := self.retry.call(partial(self._attempt, make_plan))) is None:
                self.retry.pause(0)
        return result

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

    def _attempt(self, make_plan: Callable[[], Plan]) -> BatchResult | None:
        started, ledger = time.time_ns() // 1000, self.ledger
        ledger.catch_up()
        self.recorder.look_at(self.tables.destination)
        plan = make_plan()
        # Only now, so that a command which is refused changes nothing.
        if not (self._is_ready or plan.stage):
            ready_to_load(self.columns, self.tables)
            self.recorder.look_at(self.tables.destination)
            self._is_ready = True
        stage = plan.stage or partial(self._stager.stage, plan)
        with stage(ledger.last_batch + 1, started) as staged:
            try:
                outcomes = plan.outcomes(staged.results)
            except (IcefeedError, NeedsSpark):
                self._stager.discard(staged)
                raise
            is_recorded = bool(outcomes.rows or outcomes.is_owed)
            if outcomes.is_withdrawn or not is_recorded:
                self._stager.discard(staged)
            if not is_recorded:
                return BatchResult(None, plan, outcomes)
            kept = self._stager.without_rows() if outcomes.is_withdrawn else staged
            record = self.recorder.record(plan.action, outcomes.rows, outcomes.state, started)
            if not ledger.commit(*self._stager.with_record(kept, record)):
                return None
        return BatchResult(record.batch, plan, outcomes, time.time() - started / 1e6)

    def _keeping(self, messages: Sequence[BadMessage]) -> Plan:
        """One comes again if the driver died between keeping it and deleting it."""
        ids = [message.id for message in messages]
        kept = rejected_messages(self.tables, self.ledger.job, self.ledger.last_batch, ids)
        new = [message for message in messages if message.id not in kept]
        return replace(Plan.recording(LOAD, [], is_owed=bool(new)), messages=new)

    def _present(self, known: SourceFile, is_anew: bool) -> SourceFile | FileResult:
        if isinstance(found := look_at(known, self.source.store), FileResult):
            return found
        # An announced file has its event's time, which gave it its place in the load order.
        is_same = found.identity == known.identity and not is_anew
        return replace(found, modified_micros=known.modified_micros) if is_same else found
