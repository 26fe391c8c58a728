"""A feed whose tables are open, and the one way in which anything is written to them."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.feed.deliveries.planning import DeliveryPlanner
from icefeed.feed.denials import Denials
from icefeed.feed.engine import Engine
from icefeed.feed.file_filter import FileFilter
from icefeed.feed.growth import Growth
from icefeed.feed.originals import look_at
from icefeed.feed.plan import LOAD, LoadPlanner, Outcomes, Plan
from icefeed.feed.probes import Probes
from icefeed.feed.recorder import Recorder
from icefeed.feed.removal import RowGate
from icefeed.feed.report import Reporter, Result
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.opening import columns_for, find_existing, fit_tables_to_config
from icefeed.feed.schema.partitioning import PartitionWatch
from icefeed.feed.source import Source
from icefeed.feed.stage import Stager, present_read_plan
from icefeed.feed.trouble import Trouble
from icefeed.feed.uploads import UploadWatch
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.protocol import StagedRows
from icefeed.ledger.rejects import rejected_messages
from icefeed.ledger.tables import Tables
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.tables.merge_counts import MergeCounts
from icefeed.worker.receipts import FileResult
from icefeed.worker.rejects import BadMessage

_PARALLEL_LOOKS = 32


@dataclass(frozen=True)
class BatchResult:
    """A plan that has been carried out."""

    number: int | None
    """The batch's number, or None if there was nothing to record."""
    plan: Plan
    outcomes: Outcomes
    seconds: float = 0
    snapshot_id: int | None = None
    merge_counts: MergeCounts | None = None


class OpenFeed:
    """A feed's source, table and ledger, with the parts that plan and stage its batches.

    Every write is a `Plan` that is given to `commit`. Others may write to the same tables
    meanwhile.
    """

    def __init__(
        self,
        engine: Engine,
        source: Source,
        tables: Tables,
        columns: Columns,
        reporter: Reporter,
        retry: Retry,
    ) -> None:
        settings = columns.settings
        self.settings = settings
        self.engine = engine
        self.columns = columns
        self.source = source
        self.tables = tables
        self.reporter = reporter
        reporter.result.table = tables.destination.name
        self.retry = retry
        source.selection.places.add_written(*tables.folders())
        self.ledger = Ledger(
            tables, settings.job, source.selection.source, Index.of(settings), retry
        )
        self.recorder = Recorder(self.ledger, settings)
        self.gate = RowGate(tables, settings.job, self.recorder)
        probes = Probes(engine, source, partial(present_read_plan, source, tables, columns))
        growth = Growth(settings, tables, self.ledger, self.gate, probes)
        self.file_filter = FileFilter(
            settings, source, self.ledger, self.recorder, self.gate, probes, growth
        )
        clears_files = settings.source.after_load.action != "keep"
        denials = Denials(source.store, self.ledger, clears_files)
        self.planner = LoadPlanner(tables, self.ledger, self.recorder, self.file_filter, denials)
        self.deliveries = DeliveryPlanner(
            settings,
            source,
            tables.destination,
            self.gate,
            self.ledger,
            self.recorder,
            self.file_filter,
            denials,
        )
        self.originals = self.file_filter.originals
        self.archive = self.originals.archive
        self.trouble = Trouble(settings, source, self.ledger)
        self.uploads = UploadWatch(settings.source.file, source.selection.root, retry)
        self._stager = Stager(engine, source, tables, self.columns)
        self._partitions = PartitionWatch(tables.destination)
        self._tables_fit_config = True
        """False for a command, until its first batch has brought the tables up to the config."""

    @classmethod
    def existing(
        cls, settings: Settings, engine: Engine, source: Source, retry: Retry
    ) -> "OpenFeed":
        """Opens a feed for a command. It creates nothing, and raises if a table is missing."""
        tables = retry.call(lambda: find_existing(settings, engine.catalog))
        reporter = Reporter(settings.source.new_fields, retry.events)
        columns = columns_for(settings, engine, tables.destination)
        feed = cls(engine, source, tables, columns, reporter, retry)
        feed._tables_fit_config = False
        return feed

    def reopened(self) -> "OpenFeed":
        """Returns the feed as a new command would find it, which adds to the same result."""
        feed = OpenFeed.existing(self.settings, self.engine, self.source, self.retry)
        feed.reporter = self.reporter
        return feed

    def load(self, candidates: Candidates, backlog: int) -> None:
        """Loads the candidates, and returns once all are recorded, by this driver or another.

        `backlog` is the number of other files that wait, for the log.
        """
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
                    batch.snapshot_id,
                    batch.merge_counts,
                )
                self._partitions.after_batch(batch.outcomes.reported)
        if candidates.bad_messages:
            batch = self.commit(partial(self._plan_bad_messages, candidates.bad_messages))
            if batch.number:
                self.reporter.messages(batch.number, batch.plan.messages, batch.snapshot_id)

    def correct(self, make_plan: Callable[[], Plan]) -> Result:
        """Commits and reports a command's batch. Returns the totals of all its batches so far."""
        return self.reported(self.commit(make_plan))

    def reported(self, batch: BatchResult) -> Result:
        """Reports a command's batch. Returns the totals of all its batches so far."""
        is_reload = batch.plan.action == "reload"
        self.reporter.files(batch.outcomes.reported, needs_each_version=is_reload)
        if batch.number:
            self.reporter.result.add_batch(batch.number, batch.snapshot_id, batch.merge_counts)
        return self.reporter.result

    def commit(self, make_plan: Callable[[], Plan]) -> BatchResult:
        """Plans, stages and commits one batch. Nothing else writes a batch to the feed's tables.

        A race that is lost to another driver spends what was staged, so `make_plan` is asked again.
        """
        with self.tables.explaining_errors(self.ledger.job):
            while True:
                result = self.retry.call(partial(self._attempt, make_plan))
                if result is not None:
                    return result
                self.retry.pause(0)

    def look_up(
        self, known: Iterable[SourceFile], retimed: Collection[SourceFile] = ()
    ) -> tuple[list[SourceFile], list[FileResult]]:
        """Returns the files that are at these paths now, and the results of those that are not.

        A file whose content is the same keeps its known time, unless it is among the `retimed`.
        One that has changed is returned only once it holds still.
        """
        known = list(known)
        identities = {file.identity for file in known}

        def look_at_all() -> tuple[list[SourceFile], list[FileResult]]:
            with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
                looks = list(pool.map(lambda file: self._look_up_one(file, file in retimed), known))
            return (
                [look for look in looks if isinstance(look, SourceFile)],
                [look for look in looks if isinstance(look, FileResult)],
            )

        return self.uploads.settled(
            look_at_all, lambda found: [f for f in found[0] if f.identity not in identities]
        )

    def _attempt(self, make_plan: Callable[[], Plan]) -> BatchResult | None:
        """Makes one attempt at a batch. Returns None if it has lost a race."""
        started_micros = time.time_ns() // 1000
        ledger = self.ledger
        ledger.catch_up()
        self.recorder.note_lineage_column(self.tables.destination)
        plan = make_plan()
        # The tables change only after planning, so that a command which is refused changes nothing.
        if not (self._tables_fit_config or plan.custom_staging):
            fit_tables_to_config(self.columns, self.tables)
            self.recorder.note_lineage_column(self.tables.destination)
            self._tables_fit_config = True
        stage = plan.custom_staging or partial(self._stager.stage, plan)
        with stage(ledger.last_batch + 1, started_micros) as staged:
            return self._record_and_commit(plan, staged, started_micros)

    def _record_and_commit(
        self, plan: Plan, staged: StagedRows, started_micros: int
    ) -> BatchResult | None:
        """Commits what is staged with its rows in the ledger. Returns None if it loses a race."""
        try:
            outcomes = plan.outcomes(staged.results)
        except (IcefeedError, NeedsSpark):
            self._stager.discard(staged)
            raise
        if not (outcomes.rows or outcomes.must_record):
            self._stager.discard(staged)
            return BatchResult(None, plan, outcomes)
        if outcomes.discards_rows:
            self._stager.discard(staged)
            staged = self._stager.stage_without_rows()
        record = self.recorder.record(plan.action, outcomes.rows, outcomes.state, started_micros)
        batch, ledger_rows = self._stager.stage_record(staged, record)
        if not self.ledger.commit(batch, ledger_rows):
            return None
        seconds = time.time() - started_micros / 1e6
        snapshot_id = self.retry.call(partial(self._snapshot_of, record.batch))
        return BatchResult(record.batch, plan, outcomes, seconds, snapshot_id, staged.merge_counts)

    def _snapshot_of(self, batch: int) -> int | None:
        """Returns the snapshot, or Delta's version, in which a batch has just landed."""
        table = self.tables.destination
        wanted = (self.ledger.job, batch)
        head = next(table.commits(), None)
        if head and (head.job, head.batch) == wanted:
            return head.version
        table.refresh()
        return next(
            (one.version for one in table.commits() if (one.job, one.batch) == wanted), None
        )

    def _plan_bad_messages(self, messages: Sequence[BadMessage]) -> Plan:
        """Plans a batch that keeps these messages as rejects, except those that are kept already.

        A message comes again if the driver died between keeping it and deleting it.
        """
        ids = [message.id for message in messages]
        kept = rejected_messages(self.tables, self.ledger.job, self.ledger.last_batch, ids)
        new = [message for message in messages if message.id not in kept]
        return replace(Plan.recording(LOAD, [], must_record=bool(new)), messages=new)

    def _look_up_one(self, known: SourceFile, is_retimed: bool) -> SourceFile | FileResult:
        present = look_at(known, self.source.store)
        if isinstance(present, FileResult) or is_retimed or present.identity != known.identity:
            return present
        # An announced file has its event's time, which gave it its place in the load order.
        return replace(present, modified_micros=known.modified_micros)
