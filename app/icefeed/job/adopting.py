"""`adopt`: records what an earlier job loaded, so that it never loads again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice

from icefeed.config.settings import Settings
from icefeed.discovery.selection import OUTSIDE, Selection
from icefeed.discovery.spark_checkpoint import Committed
from icefeed.errors import ConfigError, IcefeedError
from icefeed.job.command_batches import CommandBatches, Plan
from icefeed.job.existing import after_adoption
from icefeed.job.opening import NothingToInfer, Sampler, find_existing, open_tables, own_places
from icefeed.job.session import Session
from icefeed.job.source import Source
from icefeed.ledger.tables import SUFFIXES, locations_of
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.staging.receipts import DENIED, FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.iceberg.embedded import EmbeddedCatalog

FILES_A_BATCH = 100_000

_SAMPLED_FILES = 1000
# Hadoop and S3 round a file's time in their own ways.
_SAME_TIME_MICROS = 10**6


@dataclass(frozen=True)
class Adopted:
    files: int
    known_files: int
    """Those that the ledger had already."""


def adopt_tables(settings: Settings, session: Session) -> list[str]:
    """Registers the job's tables in an embedded catalog that has lost them."""
    catalog, destination = session.catalog(settings), settings.destination
    if not isinstance(catalog, EmbeddedCatalog):
        raise ConfigError(
            "--tables is for the embedded catalog. Register tables in yours with its own tools."
        )
    names, places = [destination.table + suffix for suffix in SUFFIXES], locations_of(destination)
    registered = [
        catalog.full_name(name) for name in names if catalog.register(name, places.get(name))
    ]
    find_existing(settings, catalog)
    return registered


class Adopter:
    def __init__(self, settings: Settings, session: Session, patience: Patience) -> None:
        self._settings = settings
        self._session = session
        self._patience = patience
        self._source = Source(settings, session.conf)
        self._source.selection.leave_out(*own_places(settings, session))

    def adopt_before(self, moment: datetime) -> Adopted:
        batches = self._open()
        files = self._patience.retry(self._listed)
        return self._record(
            batches, [f for f in files if f.modified_micros < moment.timestamp() * 1e6]
        )

    def adopt_committed(self, committed: Committed) -> Adopted:
        selection = self._source.selection
        as_read = [
            SourceFile(url, 0, micros)
            for url, micros in committed.modified_micros.items()
            if selection.objection(url) != OUTSIDE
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
        batches = self._open()
        present = self._patience.retry(lambda: self._present(batches, as_read))
        return self._record(batches, [_as_adopted(file, present.get(file.url)) for file in as_read])

    def _open(self) -> CommandBatches:
        settings, session, source = self._settings, self._session, self._source

        def sample() -> list[SourceFile]:
            return list(islice(source.selection.files(source.store), _SAMPLED_FILES))

        sampler = Sampler(source, sample, self._patience, None)
        try:
            tables = self._patience.retry(
                lambda: open_tables(settings, session.catalog(settings), source, sampler)
            )
        except NothingToInfer:
            raise IcefeedError(
                "There is neither a table nor a record to infer one from. Check the destination."
            ) from None
        source.selection.leave_out(*tables.folders())
        return CommandBatches(settings, session, source, tables, self._patience)

    def _listed(self) -> list[SourceFile]:
        return list(self._source.selection.files(self._source.store))

    def _present(self, batches: CommandBatches, files: list[SourceFile]) -> dict[str, SourceFile]:
        if isinstance(self._source.selection, Selection):
            return {file.url: file for file in self._listed()}
        found, missed = batches.look_up(files)  # A queue's config need not name their folders.
        for result in (result for result in missed if result.reason == DENIED):
            raise IcefeedError(f"{result.error}. Nothing was adopted.")
        return {file.url: file for file in found}

    def _record(self, batches: CommandBatches, files: Sequence[SourceFile]) -> Adopted:
        adopted = 0
        for start in range(0, len(files) or 1, FILES_A_BATCH):
            some, is_last = (
                files[start : start + FILES_A_BATCH],
                start + FILES_A_BATCH >= len(files),
            )
            adopted += len(batches.commit("adopt", partial(_plan, batches, some, is_last)).rows)
        return Adopted(adopted, len(files) - adopted)


def _plan(batches: CommandBatches, files: Sequence[SourceFile], is_last: bool) -> Plan:
    rows = [FileResult(file, Outcome.ADOPTED) for file in batches.ledger.index.unsettled(files)]
    state = after_adoption(batches.recorder.state(), is_last)
    is_news = state != batches.ledger.job_state
    return Plan(batches.order([]), lambda _: rows, is_owed=is_news, state=state)


def _as_adopted(as_read: SourceFile, present: SourceFile | None) -> SourceFile:
    """Of a file that has changed or gone since, the path is held: new content is an overwrite."""
    if present and present.modified_micros <= as_read.modified_micros + _SAME_TIME_MICROS:
        return present
    return as_read
