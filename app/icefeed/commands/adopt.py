"""`adopt`: records what an earlier job loaded, so that it never loads again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice

from icefeed.commands.spark_checkpoint import Committed
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import OUTSIDE
from icefeed.discovery.preexisting import after_adoption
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
    """Those that the ledger had already."""


class Adopter:
    """It creates the tables if need be, as the job's first start would."""

    def __init__(self, settings: Settings, engine: Engine, source: Source, retry: Retry) -> None:
        self._settings = settings
        self._engine = engine
        self._source = source
        self._retry = retry

    def adopt(self, what: datetime | Committed) -> Adopted:
        return self._before(what) if isinstance(what, datetime) else self._committed(what)

    def _before(self, moment: datetime) -> Adopted:
        feed, files = self._open(), self._retry.call(self._listed)
        return _record(feed, [f for f in files if f.modified_micros < moment.timestamp() * 1e6])

    def _committed(self, committed: Committed) -> Adopted:
        selection = self._source.selection
        as_read = [
            SourceFile(url, 0, micros)
            for url, micros in committed.modified_micros.items()
            if selection.skip_reason(url) != OUTSIDE
        ]
        if committed.modified_micros and not as_read:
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
        feed = self._open()
        present = self._retry.call(lambda: self._present(feed, as_read))
        return _record(feed, [_as_adopted(file, present.get(file.url)) for file in as_read])

    def _open(self) -> OpenFeed:
        settings, engine, source, retry = self._settings, self._engine, self._source, self._retry

        def sample() -> list[SourceFile]:
            return list(islice(source.selection.files(source.store), _SAMPLED_FILES))

        sampler = Sampler(source, sample, retry, None)
        try:
            opened = retry.call(lambda: open_tables(settings, engine, source, sampler))
        except NothingToInfer:
            raise IcefeedError(
                "There is neither a table nor a record to infer one from. Check the destination."
            ) from None
        return OpenFeed(
            engine, source, *opened, Reporter(settings.source.new_fields, retry.events), retry
        )

    def _listed(self) -> list[SourceFile]:
        return list(self._source.selection.files(self._source.store))

    def _present(self, feed: OpenFeed, files: list[SourceFile]) -> dict[str, SourceFile]:
        if self._source.selection.listed:
            return {file.url: file for file in self._listed()}
        found, missed = feed.look_up(files)  # A queue's config need not name their folders.
        for result in (result for result in missed if result.reason == DENIED):
            raise IcefeedError(f"{result.error}. Nothing was adopted.")
        return {file.url: file for file in found}


def _record(feed: OpenFeed, files: Sequence[SourceFile]) -> Adopted:
    def plan(start: int) -> Plan:
        new = feed.ledger.index.unsettled(files[start : start + FILES_A_BATCH])
        state = after_adoption(feed.recorder.state(), start + FILES_A_BATCH >= len(files))
        is_news = feed.ledger.is_new or state != feed.ledger.state
        return Plan.recording(
            "adopt", [FileResult(f, Outcome.ADOPTED) for f in new], state, is_news
        )

    starts = range(0, len(files) or 1, FILES_A_BATCH)
    adopted = sum(len(feed.commit(partial(plan, start)).outcomes.rows) for start in starts)
    return Adopted(adopted, len(files) - adopted)


def _as_adopted(as_read: SourceFile, present: SourceFile | None) -> SourceFile:
    """Of a file that has changed or gone since, the path is held: new content is an overwrite."""
    if present and present.modified_micros <= as_read.modified_micros + _SAME_TIME_MICROS:
        return present
    return as_read
