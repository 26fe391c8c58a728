"""Plans and stages a rebuild: one batch that replaces a table's rows, schema and partitioning."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from icefeed.commands.rebuild.drafts import Drafts, Shape
from icefeed.commands.rebuild.files import RebuildFiles, RebuildInput
from icefeed.commands.rebuild.shape import Reshaper, describe_changes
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
    """The changes to the schema and the partitioning, in words."""


class Rebuilder:
    """Plans and stages a rebuild. With `is_whole`, it also removes rows that no file brings."""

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
        with feed.tables.explaining_errors(self._ledger.job):
            feed.retry.call(self._ledger.catch_up_read_only)
        feed.recorder.note_lineage_column(feed.tables.destination)
        inputs, shape = feed.retry.call(self._prepare)
        changes = describe_changes(feed.tables.destination.info(), shape.schema, shape.partitions)
        return Rebuilt(len(inputs.files), job=self._ledger.job, changes=changes)

    def plan(self) -> Plan:
        """Returns the rebuild's plan. It is called again if another writer's commit came first."""
        if self._tries == _MOST_TRIES:
            raise IcefeedError(
                f"{self._feed.tables.destination.name} or its ledger changed during each of "
                f"{_MOST_TRIES} tries to rebuild it. Nothing was changed. Stop the job and the "
                "table's other writers, and run `icefeed rebuild` again."
            )
        inputs, shape = self._prepare()
        return Plan(REBUILD, inputs.outcomes, custom_staging=partial(self._stage, inputs, shape))

    def _prepare(self) -> tuple[RebuildInput, Shape]:
        """Finds the files and the new shape. Raises if a rebuild would lose others' rows."""
        check_adoption(self._ledger)
        self._ownership.check_other_jobs()
        inputs = self._files.find()
        if not self._is_whole:
            self._ownership.check_other_writers(inputs.replay.loads)
        reshaper = Reshaper(self._feed, inputs.files, self._files.not_yet_loaded(), inputs.copies)
        return inputs, reshaper.shape()

    @contextmanager
    def _stage(
        self, inputs: RebuildInput, shape: Shape, batch: int, now_micros: int
    ) -> Iterator[StagedRows]:
        """Loads the files into drafts, step by step, and stages the drafts as one batch."""
        feed = self._feed
        feed.tables.migrate()
        before = feed.tables.destination.info()
        with ExitStack() as until:
            drafts = Drafts(feed.engine, feed.source, feed.tables, shape, until)
            results: list[FileResult] = []
            for number, step in enumerate(inputs.steps, 1):
                step_results = drafts.load(step, inputs.copies, batch, now_micros)
                self._files.check_read(inputs.replay, step_results)
                _check_in_time(now_micros)
                results += step_results
                if len(inputs.steps) > 1:
                    log.info("Rebuilding: step %d of %d is done.", number, len(inputs.steps))
            draft = drafts.destination.table
            if not self._is_whole:
                keys_left_out = partial(self._keys_not_in, draft)
                self._ownership.check_other_writers(inputs.replay.loads, keys_left_out)
                self._check_rejected_keys_keep_rows(inputs, results, draft)
            feed.recorder.note_lineage_column(draft)
            self._changes = describe_changes(before, draft.info().schema, shape.partitions)
            staged = drafts.staged(results, batch)
        self._tries += 1
        yield staged

    def _check_rejected_keys_keep_rows(
        self, inputs: RebuildInput, results: Sequence[FileResult], draft: Table
    ) -> None:
        """Raises if keys may lose their rows only because their newest records are rejected.

        Under `delete_missing`, a load lets such a key keep its row.
        """
        has_rejects = any(result.rows_rejected for result in results)
        is_at_risk = self._settings.destination.delete_missing and inputs.replay.keeps_only_newest
        if is_at_risk and has_rejects and (keys := self._keys_not_in(draft)):
            raise IcefeedError(
                f"The newest snapshot has rejects, and keys such as {', '.join(keys)} would lose "
                "their rows. Nothing was changed. Mend the config so that their records load, or "
                "run `icefeed rebuild` with --whole."
            )

    def _keys_not_in(self, draft: Table) -> list[str]:
        """Returns a few of the table's keys that the draft lacks."""
        return self._feed.engine.some_keys_not_in(self._feed.tables.destination, draft)


def _check_in_time(started_micros: int) -> None:
    if time.time() - started_micros / 1e6 > OLDEST_STAGING_SECONDS:
        raise IcefeedError(
            "The rebuild has taken over 12 hours, after which a clean-up may take its files for "
            "unused. Nothing was changed. Run it on more cores, or load the files into a new "
            "destination.table."
        )
