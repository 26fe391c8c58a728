"""The files that were there before the job's first start, which an earlier job may have loaded."""

from collections.abc import Sequence
from dataclasses import replace

from icefeed.config.schemes import cloud_of
from icefeed.config.settings import Settings
from icefeed.discovery.candidates import FilePicker
from icefeed.errors import ConfigError, TransientError
from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import KeySet
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING
from icefeed.ledger.state import QueueStart, State
from icefeed.ledger.tables import Tables
from icefeed.logs import counted
from icefeed.storage.files import SourceFile


def state_after_adoption(state: State, is_finished: bool) -> State:
    """Returns the state after a batch of `icefeed adopt`.

    Once it is known what the earlier job loaded, all other files are to load.
    """
    start = replace(state.queue_start, had_rows=False) if state.queue_start else None
    return replace(state, adopting=not is_finished, queue_start=start)


def check_adoption(ledger: Ledger) -> None:
    """Raises if `icefeed adopt` has begun and not finished."""
    if ledger.state.adopting:
        raise TransientError(
            "`icefeed adopt` has recorded only some of its files, so nothing loads yet. If it has "
            "stopped, run it again."
        )


class PreexistingFiles:
    """Decides whether the files from before the job's first start load, by `include_existing`.

    If that is not set and the table has rows already, it refuses to guess.
    """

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
        """The state that the job's first batch starts from."""

    def skip_picker(self, first_files: Sequence[SourceFile] | None = None) -> FilePicker:
        """Returns a function that picks, of a listing's new files, those to skip as preexisting.

        `first_files` are those of an earlier listing in this very start.
        """
        until = self._ledger.state.existing_until_micros
        if self._ledger.is_new and self._include is False:
            return self._picker_of_first_files(first_files)
        if until is not None and self._include is False:
            return lambda files: [file for file in files if file.modified_micros <= until]
        return self.before_queue_start

    def check_first_listing(self, waiting: int) -> None:
        """Raises if the job's first files would load into a table with rows, on a guess."""
        if self._ledger.is_new and self._include is None and self._table_had_rows and waiting:
            raise self._undecided_error(f"the {counted(waiting, 'file')} in the source")

    def before_queue_start(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns the files to skip because they are older than the job's first start on a queue.

        `files` are those that a listing found and the ledger lacks. Raises rather than guess.
        """
        state = self.first_state if self._ledger.is_new else self._ledger.state
        start = state.queue_start
        if start is None or self._include:
            return []
        older = [f for f in files if cloud_of(f.url) and f.modified_micros < start.micros]
        if self._include is False:
            return older
        undecided = self._ledger.index.not_denied_before(older) if start.had_rows else []
        if undecided:
            raise self._undecided_error(
                f"the files from before its first start, such as {undecided[0].url},"
            )
        return []

    def _picker_of_first_files(self, first_files: Sequence[SourceFile] | None) -> FilePicker:
        """Returns a function that picks the files that were there at the very first start.

        That start counts even if it got no further than a batch that was voided.
        """
        until = None
        if self._ledger.last_batch:
            first_keys = self._ledger.skipped_at_first(EXISTING)
            until = self._ledger.state_at_first().existing_until_micros
        elif first_files is not None:
            first_keys = KeySet()
            first_keys.add(FileKeys.of(first_files).file)
        else:
            return list  # This is the first listing, so it picks them all.

        def pick(files: Sequence[SourceFile]) -> list[SourceFile]:
            answers = first_keys.contains(FileKeys.of(files).file)
            return [
                file
                for file, was_there in zip(files, answers, strict=True)
                if was_there or (until is not None and file.modified_micros <= until)
            ]

        return pick

    def _undecided_error(self, files: str) -> ConfigError:
        return ConfigError(
            f"{self._table} already has rows that the job {self._job!r} did not load. If {files} "
            "were loaded by an earlier job, they would load twice. Run `icefeed adopt` with that "
            "job's checkpoint; or set source.file.include_existing to false to skip them, or to "
            "true to load them."
        )
