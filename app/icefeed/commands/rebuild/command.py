"""`rebuild`: one batch that replaces a table's rows, schema and partitioning from its files."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from icefeed.commands.rebuild.drafts import Drafts, Shape
from icefeed.commands.rebuild.files import RebuildFiles, Rereading
from icefeed.commands.rebuild.shape import Reshaper, changes_to
from icefeed.commands.retry import Retrier
from icefeed.discovery.preexisting import check_adoption
from icefeed.errors import IcefeedError
from icefeed.feed.feed import OpenFeed
from icefeed.feed.ownership import Ownership
from icefeed.feed.plan import Plan
from icefeed.feed.report import Result
from icefeed.ledger.entries import REBUILD
from icefeed.ledger.protocol import StagedRows
from icefeed.logs import log
from icefeed.tables.staged import OLDEST_STAGING_SECONDS
from icefeed.tables.table import Table
from icefeed.worker.receipts import FileResult, Outcome

_MOST_TRIES = 3


@dataclass
class Rebuilt(Result):
    """What a rebuild did. After a dry run it has only `file_count` and `changes`."""

    changes: list[str] = field(default_factory=list)
    """To the schema and the partitioning, in words."""


class Rebuilder:
    """Plans and stages a rebuild. With `is_whole`, the rows that no file brings are to go."""

    def __init__(self, feed: OpenFeed, is_whole: bool = False) -> None:
        self._feed = feed
        self._settings = feed.settings
        self._ledger = feed.ledger
        self._is_whole = is_whole
        self._ownership = Ownership(feed.settings, feed.tables, feed.ledger, feed.recorder)
        self._files = RebuildFiles(feed, is_whole)
        self._tries = 0
        self._changes: list[str] = []

    def rebuild(self) -> Rebuilt:
        """Rebuilds the table, and then tries the files that had failed."""
        feed = self._feed
        result = feed.correct(self.plan)
        if any(entry.result.outcome == Outcome.FAILED for entry in feed.trouble.unresolved()):
            result = Retrier(feed.reopened()).retry_failed()
        return Rebuilt(**vars(result), changes=self._changes)

    def dry_run(self) -> Rebuilt:
        """Says what would change, or why nothing can. It writes nothing."""
        feed = self._feed
        with feed.tables.explaining(self._ledger.job):
            feed.retry.call(self._ledger.look)
        feed.recorder.look_at(feed.tables.destination)
        reading, shape = feed.retry.call(self._prepared)
        changes = changes_to(feed.tables.destination.info(), shape.schema, shape.partitions)
        return Rebuilt(len(reading.files), job=self._ledger.job, changes=changes)

    def plan(self) -> Plan:
        """Is asked again whenever another writer's commit has spent what was staged."""
        if self._tries == _MOST_TRIES:
            raise IcefeedError(
                f"{self._feed.tables.destination.name} or its ledger changed during each of "
                f"{_MOST_TRIES} tries to rebuild it. Nothing was changed. Stop the job and the "
                "table's other writers, and run `icefeed rebuild` again."
            )
        reading, shape = self._prepared()
        return Plan(REBUILD, reading.outcomes, stage=partial(self._stage, reading, shape))

    def _prepared(self) -> tuple[Rereading, Shape]:
        check_adoption(self._ledger)
        self._ownership.check_other_jobs()
        reading = self._files.reading()
        if not self._is_whole:
            self._ownership.check_other_writers(reading.replay.loads)
        reshaper = Reshaper(self._feed, reading.files, self._files.held_up(), reading.copies)
        return reading, reshaper.shape()

    @contextmanager
    def _stage(
        self, reading: Rereading, shape: Shape, batch: int, now_micros: int
    ) -> Iterator[StagedRows]:
        feed = self._feed
        feed.tables.migrate()
        before = feed.tables.destination.info()
        with ExitStack() as until:
            drafts = Drafts(feed.engine, feed.source, feed.tables, shape, until)
            results: list[FileResult] = []
            for number, step in enumerate(reading.steps, 1):
                read = drafts.load(step, reading.copies, batch, now_micros)
                self._files.check_read(reading.replay, read)
                _check_in_time(now_micros)
                results += read
                if len(reading.steps) > 1:
                    log.info("Rebuilding: step %d of %d is done.", number, len(reading.steps))
            table = drafts.destination.table
            if not self._is_whole:
                keys_left_out = partial(self._keys_not_in, table)
                self._ownership.check_other_writers(reading.replay.loads, keys_left_out)
                self._check_no_kept_row_goes(reading, results, table)
            feed.recorder.look_at(table)
            self._changes = changes_to(before, table.info().schema, shape.partitions)
            staged = drafts.staged(results, batch)
        self._tries += 1
        yield staged

    def _check_no_kept_row_goes(
        self, reading: Rereading, results: Sequence[FileResult], draft: Table
    ) -> None:
        """Under `delete_missing`, a key whose record is rejected keeps its row."""
        has_rejects = any(result.rows_rejected for result in results)
        is_at_risk = self._settings.destination.delete_missing and reading.replay.keeps_only_newest
        if is_at_risk and has_rejects and (keys := self._keys_not_in(draft)):
            raise IcefeedError(
                f"The newest snapshot has rejects, and keys such as {', '.join(keys)} would lose "
                "their rows. Nothing was changed. Mend the config so that their records load, or "
                "run `icefeed rebuild` with --whole."
            )

    def _keys_not_in(self, draft: Table) -> list[str]:
        assert self._feed.engine.sql
        return self._feed.engine.sql.keys_not_in(self._feed.tables.destination, draft)


def _check_in_time(started_micros: int) -> None:
    if time.time() - started_micros / 1e6 > OLDEST_STAGING_SECONDS:
        raise IcefeedError(
            "The rebuild has taken over 12 hours, after which a clean-up may take its files for "
            "unused. Nothing was changed. Run it on more cores, or load the files into a new "
            "destination.table."
        )
