"""The gate for removing all of a table's rows in a rebuild: they must be this job's own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.feed.batch import Recorder
from icefeed.ledger.entries import REBUILD, Entry
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.lineage import other_jobs_with_rows
from icefeed.ledger.tables import Tables
from icefeed.logs import counted
from icefeed.schema.own_columns import SOURCE_FILE
from icefeed.schema.text import moment
from icefeed.storage.files import storable
from icefeed.tables.commits import Commit, Effect
from icefeed.worker.receipts import Outcome

KeysLeftOut = Callable[[], list[str]]
"""Gives some of the table's keys that the rebuilt table lacks, as text."""


@dataclass(frozen=True)
class _History:
    """What the table's commits show since this job last gave it all its rows."""

    foreign: list[Commit]
    is_whole: bool
    """Whether none of those commits has expired."""


class Ownership:
    """Looks at the table's commits and, where those have expired, at its rows."""

    def __init__(
        self, settings: Settings, tables: Tables, ledger: Ledger, recorder: Recorder
    ) -> None:
        self._settings = settings
        self._tables = tables
        self._table = tables.destination
        self._ledger = ledger
        self._recorder = recorder

    def check_other_jobs(self) -> None:
        """Raises if another job has rows in the table. Its ledger would go on saying so."""
        if jobs := sorted(other_jobs_with_rows(self._tables, self._ledger.job)):
            raise IcefeedError(
                f"{self._table.name} also holds rows of the job {', '.join(map(repr, jobs))}, "
                "which a rebuild would remove. Nothing was changed. Remove them with that job's "
                "`icefeed undo`, or load this job's files into a new destination.table."
            )

    def check_other_writers(
        self, loads: Collection[Entry], keys_left_out: KeysLeftOut | None = None
    ) -> None:
        """Raises unless all the table's rows have come from these loads."""
        self._table.refresh()
        if doubt := self._doubt(loads, keys_left_out):
            raise IcefeedError(
                f"{self._table.name} may hold rows of another writer, which a rebuild would "
                f"remove: {doubt}. Nothing was changed. Copy any such rows elsewhere, and run "
                "`icefeed rebuild` with --whole."
            )

    def _doubt(self, loads: Collection[Entry], keys_left_out: KeysLeftOut | None) -> str | None:
        history = self._history(loads)
        if history.is_whole and not history.foreign:
            return None
        standing = [entry for entry in self._ledger.entries().standing() if _has_rows(entry)]
        has_lineage = self._has_lineage(standing)
        if has_lineage and (untraced := self._untraced_rows(loads)):
            return f"it has {counted(untraced, 'row')} whose _source_file this job has not loaded"
        for commit in history.foreign:
            if commit.effect == Effect.WRITES or not has_lineage:
                when = f"{moment(commit.millis * 1000):%Y-%m-%dT%H:%M:%SZ}"
                return f"its version {commit.version}, of {when}, was not written by icefeed"
        if not self._settings.destination.is_keyed:
            return self._surplus(standing)
        if keys_left_out and not has_lineage and (keys := keys_left_out()):
            return f"its history has expired, and no file brings keys such as {', '.join(keys)}"
        return None

    def _history(self, loads: Collection[Entry]) -> _History:
        job, foreign = self._ledger.job, []
        restarts = self._ledger.entries().batches_of(REBUILD)
        if self._settings.destination.mode == "replace" and loads:
            restarts.add(min(load.batch for load in loads))
        is_whole = not self._table.has_rows()
        for commit in () if is_whole else self._table.commits():
            if commit.job is None and commit.effect in (Effect.WRITES, Effect.SHRINKS):
                foreign.append(commit)
            if commit.is_first or (commit.job == job and commit.batch in restarts):
                is_whole = True
                break
        return _History(foreign, is_whole)

    def _has_lineage(self, standing: Collection[Entry]) -> bool:
        has_column = SOURCE_FILE.name in self._table.info().schema.by_name
        return has_column and all(map(self._recorder.is_traceable, standing))

    def _untraced_rows(self, loads: Collection[Entry]) -> int:
        paths = {storable(load.file.url) for load in loads}
        counts = self._table.row_counts(SOURCE_FILE)
        return sum(rows for path, rows in counts.items() if path not in paths)

    def _surplus(self, standing: Collection[Entry]) -> str | None:
        has = self._table.row_counts()[None]
        loaded = sum(entry.result.rows_loaded for entry in standing)
        if has <= loaded:
            return None
        return f"it has {counted(has, 'row')}, and this job has loaded {loaded:,}"


def _has_rows(entry: Entry) -> bool:
    return entry.result.outcome in (Outcome.LOADED, Outcome.ADOPTED)
