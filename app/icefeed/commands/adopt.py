"""`adopt`: records what an earlier job loaded, so that it never loads again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice

from icefeed.commands.spark_checkpoint import Committed
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import OUTSIDE
from icefeed.discovery.preexisting import state_after_adoption
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Engine
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Plan
from icefeed.feed.report import Reporter
from icefeed.feed.schema.opening import open_tables
from icefeed.feed.schema.sampling import NothingToInfer, Sampler
from icefeed.feed.source import Source
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import DENIED, FileResult, Outcome

FILES_A_BATCH = 100_000

_SAMPLED_FILES = 1000
# Hadoop and S3 round a file's time in their own ways.
_SAME_TIME_MICROS = 10**6


@dataclass(frozen=True)
class Adopted:
    """How many files `adopt` has recorded."""

    files: int
    known_files: int
    """How many more the ledger had already."""


class Adopter:
    """Records files as adopted. It creates the tables if need be, as a first start would."""

    def __init__(self, settings: Settings, engine: Engine, source: Source, retry: Retry) -> None:
        self._settings = settings
        self._engine = engine
        self._source = source
        self._retry = retry

    def adopt(self, what: datetime | Committed) -> Adopted:
        """Adopts the files that were modified before a time, or those of a Spark checkpoint."""
        if isinstance(what, datetime):
            return self._adopt_before(what)
        return self._adopt_committed(what)

    def _adopt_before(self, moment: datetime) -> Adopted:
        feed = self._open_feed()
        files = self._retry.call(self._list_source)
        return _record(feed, [f for f in files if f.modified_micros < moment.timestamp() * 1e6])

    def _adopt_committed(self, committed: Committed) -> Adopted:
        selection = self._source.selection
        read_by_spark = [
            SourceFile(url, 0, micros)
            for url, micros in committed.modified_micros.items()
            if selection.skip_reason(url) != OUTSIDE
        ]
        if committed.modified_micros and not read_by_spark:
            raise IcefeedError(
                f"None of the checkpoint's files, such as {next(iter(committed.modified_micros))}, "
                f"is in {selection.source}. Nothing was changed. Check both paths."
            )
        if committed.unfinished:
            log.warning(
                "The old job had begun on %s more without committing. They will load; if it wrote "
                "their rows, let it finish that batch and adopt again before this job starts.",
                counted(committed.unfinished, "file"),
            )
        feed = self._open_feed()
        present = self._retry.call(lambda: self._present_by_url(feed, read_by_spark))
        return _record(
            feed, [_version_to_adopt(file, present.get(file.url)) for file in read_by_spark]
        )

    def _open_feed(self) -> OpenFeed:
        settings, engine, source, retry = self._settings, self._engine, self._source, self._retry

        def sample() -> list[SourceFile]:
            return list(islice(source.selection.files(source.store), _SAMPLED_FILES))

        sampler = Sampler(source, sample, retry, poll_seconds=None)
        try:
            tables, columns = retry.call(lambda: open_tables(settings, engine, source, sampler))
        except NothingToInfer:
            raise IcefeedError(
                "There is neither a table nor a record to infer one from. Check the destination."
            ) from None
        reporter = Reporter(settings.source.new_fields, retry.events)
        return OpenFeed(engine, source, tables, columns, reporter, retry)

    def _list_source(self) -> list[SourceFile]:
        return list(self._source.selection.files(self._source.store))

    def _present_by_url(self, feed: OpenFeed, files: list[SourceFile]) -> dict[str, SourceFile]:
        """Returns what the source holds now, at least at the paths of these files."""
        if self._source.selection.listed:
            return {file.url: file for file in self._list_source()}
        present, failures = feed.look_up(files)  # A queue's config need not name their folders.
        for failure in failures:
            if failure.reason == DENIED:
                raise IcefeedError(f"{failure.error}. Nothing was adopted.")
        return {file.url: file for file in present}


def _record(feed: OpenFeed, files: Sequence[SourceFile]) -> Adopted:
    """Records the files in batches. Even without a file, one batch says that adoption is done."""

    def plan(start: int) -> Plan:
        end = start + FILES_A_BATCH
        new = feed.ledger.index.new_if_announced(files[start:end])
        state = state_after_adoption(feed.recorder.state(), is_finished=end >= len(files))
        must_record = feed.ledger.is_new or state != feed.ledger.state
        rows = [FileResult(file, Outcome.ADOPTED) for file in new]
        return Plan.recording("adopt", rows, state, must_record)

    adopted = 0
    for start in range(0, max(len(files), 1), FILES_A_BATCH):
        batch = feed.commit(partial(plan, start))
        adopted += len(batch.outcomes.rows)
    return Adopted(adopted, known_files=len(files) - adopted)


def _version_to_adopt(read_by_spark: SourceFile, present: SourceFile | None) -> SourceFile:
    """Returns the file that is there now, unless it has changed or gone since Spark read it.

    In that case the ledger only holds its path, so that new content there counts as an overwrite.
    """
    if present and present.modified_micros <= read_by_spark.modified_micros + _SAME_TIME_MICROS:
        return present
    return read_by_spark
