"""The files that were there before the job's first start, which an earlier job may have loaded."""

from collections.abc import Sequence
from dataclasses import replace

from icefeed.config.schemes import cloud_of
from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Sieve
from icefeed.errors import ConfigError, TransientError
from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import KeySet
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING
from icefeed.ledger.state import QueueStart, State
from icefeed.ledger.tables import Tables
from icefeed.logs import counted
from icefeed.storage.files import SourceFile


def after_adoption(state: State, is_finished: bool) -> State:
    """Once it is known what the earlier job loaded, all other files are to load."""
    start = state.queue_start and replace(state.queue_start, had_rows=False)
    return replace(state, adopting=not is_finished, queue_start=start)


def check_adoption(ledger: Ledger) -> None:
    if ledger.state.adopting:
        raise TransientError(
            "`icefeed adopt` has recorded only some of its files, so nothing loads yet. If it has "
            "stopped, run it again."
        )


class PreexistingFiles:
    """Decides on them as `include_existing` says, or refuses to guess."""

    def __init__(self, settings: Settings, tables: Tables, ledger: Ledger, started: float) -> None:
        self._job = settings.job
        self._include = settings.source.file.include_existing
        self._table = tables.destination.name
        self._ledger = ledger
        # Read before the ledger, so that another driver's first batch is not taken for old rows.
        self._table_had_rows = tables.destination.has_rows()
        # S3's times are whole seconds. Rounded down, no later file is taken for an older one.
        start = QueueStart(int(started) * 10**6, self._table_had_rows)
        self.first_state = State(queue_start=start if settings.source.queue else None)

    def to_skip(self, first_files: Sequence[SourceFile] | None = None) -> Sieve:
        """For a listing. `first_files` are those of an earlier look in this very start."""
        until = self._ledger.state.existing_until_micros
        if self._ledger.is_new and self._include is False:
            return self._of_first_listing(first_files)
        if until is not None and self._include is False:
            return lambda files: [file for file in files if file.modified_micros <= until]
        return self.before_queue_start

    def check_first_listing(self, waiting: int) -> None:
        if self._ledger.is_new and self._include is None and self._table_had_rows and waiting:
            raise self._undecided(f"the {counted(waiting, 'file')} in the source")

    def before_queue_start(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Those to skip, of files that a listing found and the ledger lacks."""
        start = (self.first_state if self._ledger.is_new else self._ledger.state).queue_start
        if start is None or self._include:
            return []
        older = [f for f in files if cloud_of(f.url) and f.modified_micros < start.micros]
        if self._include is False:
            return older
        if start.had_rows and (older := self._ledger.index.not_denied_before(older)):
            raise self._undecided(f"the files from before its first start, such as {older[0].url},")
        return []

    def _of_first_listing(self, first_files: Sequence[SourceFile] | None) -> Sieve:
        """The files that were there at the very first start, even if that start got no further."""
        until = None
        if self._ledger.last_batch:
            existing = self._ledger.skipped_at_first(EXISTING)
            until = self._ledger.state_at_first().existing_until_micros
        elif first_files is not None:
            existing = KeySet()
            existing.add(FileKeys.of(first_files).file)
        else:
            return list

        def among_them(files: Sequence[SourceFile]) -> list[SourceFile]:
            answers = existing.contains(FileKeys.of(files).file)
            return [
                file
                for file, found in zip(files, answers, strict=True)
                if found or (until is not None and file.modified_micros <= until)
            ]

        return among_them

    def _undecided(self, files: str) -> ConfigError:
        return ConfigError(
            f"{self._table} already has rows that the job {self._job!r} did not load. If {files} "
            "were loaded by an earlier job, they would load twice. Run `icefeed adopt` with that "
            "job's checkpoint; or set source.file.include_existing to false to skip them, or to "
            "true to load them."
        )
