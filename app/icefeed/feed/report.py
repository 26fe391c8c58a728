"""What a batch did, in the log and in totals."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from icefeed.events import Events
from icefeed.formats.notes import WARNINGS, Note, NoteKind
from icefeed.ledger.entries import READ
from icefeed.ledger.skips import is_set_aside, why_left_out
from icefeed.logs import counted, log
from icefeed.schema.growth import MOST_ADDED_COLUMNS
from icefeed.schema.rescue import RESCUED
from icefeed.tables.merge_counts import MergeCounts
from icefeed.worker.receipts import FileResult, Outcome
from icefeed.worker.rejects import BadMessage

_MOST_NAMED = 10
_MOST_REMEMBERED = 10_000
# What becomes of a field outside the schema, for each value of `source.new_fields`.
_UNKNOWN_FATES = {
    "ignore": "ignored",
    "rescue": f"kept in {RESCUED.name}",
    "reject": "rows with a value there are rejected",
    "add": f"ignored, for lack of a value, a usable name or room ({MOST_ADDED_COLUMNS:,} columns)",
}


@dataclass(frozen=True, slots=True)
class FileReport:
    """What became of one file."""

    path: str
    outcome: str
    reason: str | None
    error: str | None
    rows_loaded: int
    rows_rejected: int
    rows_filtered: int


@dataclass
class Result:
    """What a run, one of its batches, or a correction did."""

    file_count: int = 0
    rows_loaded: int = 0
    rows_rejected: int = 0
    rows_filtered: int = 0
    files_set_aside: int = 0
    """How many files have failed, are gone, or were skipped for a reason that needs a decision."""
    files: list[FileReport] = field(default_factory=list)
    """What became of each file. A job that keeps running hands these to `on_batch` instead."""
    batch: int | None = None
    """The number of the last batch that landed."""
    job: str = ""
    error: str | None = None
    """Why this feed has failed, where it is one of several."""
    table: str | None = None
    """The table's full name. It is None if no table was opened."""
    snapshot_id: int | None = None
    """The snapshot in which the last batch landed or, on Delta, its version."""
    seconds: float = 0
    new_fields: list[str] = field(default_factory=list)
    """The fields that files had and the schema lacked, whether or not they were then added."""
    missing_fields: list[str] = field(default_factory=list)
    """The schema's fields that a loaded file lacked."""
    rows_inserted: int | None = None
    """This and the next two are None unless a batch was merged."""
    rows_updated: int | None = None
    rows_deleted: int | None = None

    @property
    def set_aside(self) -> bool:
        """Whether any row was rejected, or any file set aside."""
        return bool(self.rows_rejected or self.files_set_aside)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def add(self, results: Sequence[FileResult], keeps_files: bool = True) -> None:
        """Adds these files to the totals and, with `keeps_files`, to `files`."""
        for result in results:
            self.file_count += 1
            self.rows_loaded += result.rows_loaded
            self.rows_rejected += result.rows_rejected
            self.rows_filtered += result.rows_filtered
            if is_set_aside(result):
                self.files_set_aside += 1
            if keeps_files:
                self.files.append(_file_report(result))
        new = {name for result in results for name in _new_fields(result)}
        # A field that one file has just brought has not gone missing from those beside it.
        missing = {name for result in results for name in result.missing_fields} - new
        self.new_fields = sorted(new.union(self.new_fields))[:_MOST_REMEMBERED]
        self.missing_fields = sorted(missing.union(self.missing_fields))

    def add_batch(
        self, number: int, snapshot_id: int | None, merge_counts: MergeCounts | None = None
    ) -> None:
        """Notes a batch that has landed, and adds what its merge did to the totals."""
        self.batch = number
        self.snapshot_id = snapshot_id
        if merge_counts:
            self.rows_inserted = (self.rows_inserted or 0) + merge_counts.inserted
            self.rows_updated = (self.rows_updated or 0) + merge_counts.updated
            self.rows_deleted = (self.rows_deleted or 0) + merge_counts.deleted


class Reporter:
    """Adds up the batches, and says each thing that is worth a warning once."""

    def __init__(
        self,
        new_fields: str,
        events: Events,
        keeps_files: bool = True,
        on_batch: Callable[[Result], object] | None = None,
    ) -> None:
        self.result = Result(job=events.feed)
        self._began = time.monotonic()
        self._events = events
        self._keeps_files = keeps_files
        self._on_batch = on_batch
        self._unknown_fate = _UNKNOWN_FATES[new_fields]
        self._warned_fields: set[tuple[str, str]] = set()
        self._logged_kinds: set[str] = set()
        self._gone_urls: set[str] = set()

    def batch(
        self,
        number: int,
        results: Sequence[FileResult],
        seconds: float,
        backlog: int,
        snapshot_id: int | None,
        merge_counts: MergeCounts | None = None,
    ) -> None:
        """Reports a batch of a load: in the totals, the log and the metrics, and to `on_batch`."""
        self.files(results)
        self.result.add_batch(number, snapshot_id, merge_counts)
        if not results:
            return
        totals = Result(job=self.result.job, table=self.result.table, seconds=round(seconds, 3))
        totals.add_batch(number, snapshot_id, merge_counts)
        totals.add(results, keeps_files=bool(self._on_batch))
        if loaded := [result.file for result in results if result.outcome == Outcome.LOADED]:
            newest_micros = max(file.modified_micros for file in loaded)
            self._events.files_loaded(sum(file.size for file in loaded), newest_micros / 1e6)
        for result in results:
            if result.outcome == Outcome.FAILED:
                self._events.file_failed(result.reason or "unreadable")
        if totals.rows_loaded:
            counts = {"missing": len(totals.missing_fields), "new": len(totals.new_fields)}
            self._events.fields_seen(counts)
        self._events.batch_landed(
            f"batch {number}: {_summary(results, totals)}, {seconds:.1f} s, "
            f"backlog {counted(backlog, 'file')}",
            Counter(result.outcome.value for result in results),
            {
                "loaded": totals.rows_loaded,
                "rejected": totals.rows_rejected,
                "filtered": totals.rows_filtered,
            },
            seconds,
        )
        if self._on_batch:
            self._on_batch(totals)

    def messages(
        self, number: int, messages: Sequence[BadMessage], snapshot_id: int | None
    ) -> None:
        """Reports a batch that has kept a queue's bad messages as rejects."""
        self.result.rows_rejected += len(messages)
        self.result.add_batch(number, snapshot_id)
        self._events.messages_rejected(number, {message.id: message.reason for message in messages})

    def files(self, results: Sequence[FileResult], needs_each_version: bool = False) -> None:
        """Adds the files to the totals, and logs their warnings and notes.

        With `needs_each_version`, a version that is gone is a loss even if another one was read.
        """
        self.result.add(results, self._keeps_files)
        self.note_time()
        if not needs_each_version:
            self._forgive_gone(results)
        warnings = [_warning(result) for result in results if is_set_aside(result)]
        for warning in warnings[:_MOST_NAMED]:
            log.warning("%s", warning)
        if len(warnings) > _MOST_NAMED:
            log.warning("%s more are in the ledger.", f"{len(warnings) - _MOST_NAMED:,}")
        missing_warning = "%s lacks %s, so its rows hold null there."
        for result in results:
            self._warn_of_fields(missing_warning, result.file.url, result.missing_fields)
        unknown_warning = f"%s has %s, outside the schema: {self._unknown_fate}."
        for result in results:
            self._warn_of_fields(unknown_warning, result.file.url, result.unknown_fields)
        for result in results:
            for note in result.notes:
                self._log_note(result.file.url, note)

    def note_time(self) -> None:
        """Brings the result's `seconds` up to now."""
        self.result.seconds = round(time.monotonic() - self._began, 3)

    def _log_note(self, url: str, note: Note) -> None:
        """Logs a broken check each time, and any other kind of note once."""
        if note.kind == NoteKind.ADDED_FIELD:
            return  # The change of the table has been logged.
        if note.kind in (NoteKind.BROKEN_CHECK, NoteKind.KEPT_MISSING_KEYS):
            self._events.check_broken(url, str(note))
        elif note.kind not in self._logged_kinds:
            self._logged_kinds.add(note.kind)
            level = logging.WARNING if note.kind in WARNINGS else logging.INFO
            log.log(level, "%s: %s. The ledger has such notes for every file.", url, note)

    def _forgive_gone(self, results: Sequence[FileResult]) -> None:
        """Stops counting as set aside a file that changed as it was read, once it has loaded."""
        if len(self._gone_urls) < _MOST_REMEMBERED:
            self._gone_urls.update(r.file.url for r in results if r.outcome == Outcome.GONE)
        for url in self._gone_urls.intersection(r.file.url for r in results if r.outcome in READ):
            self._gone_urls.remove(url)
            self.result.files_set_aside -= 1

    def _warn_of_fields(self, warning: str, url: str, names: Sequence[str]) -> None:
        """Logs the warning once for each field. The ledger has it for every file."""
        new = [name for name in names if (warning, name) not in self._warned_fields]
        if new and len(self._warned_fields) < _MOST_REMEMBERED:
            self._warned_fields.update((warning, name) for name in new)
            log.warning(warning, url, ", ".join(map(repr, new)))


def _file_report(result: FileResult) -> FileReport:
    error = None
    if result.outcome != Outcome.LOADED:
        error = why_left_out(result) or None
    return FileReport(
        path=result.file.url,
        outcome=result.outcome.value,
        reason=result.reason,
        error=error,
        rows_loaded=result.rows_loaded,
        rows_rejected=result.rows_rejected,
        rows_filtered=result.rows_filtered,
    )


def _new_fields(result: FileResult) -> list[str]:
    added = [note.detail for note in result.notes if note.kind == NoteKind.ADDED_FIELD]
    return [*result.unknown_fields, *added]


def _summary(results: Sequence[FileResult], totals: Result) -> str:
    """Returns a batch's counts for the log, such as "3 files (1 failed), 20 rows, 0 rejects"."""
    remarks = Counter(r.outcome.value for r in results if r.outcome != Outcome.LOADED)
    remarks.update("with rescued rows" for result in results if result.rows_rescued)
    remarks.update("lacking a field" for result in results if result.missing_fields)
    files = counted(totals.file_count, "file")
    if remarks:
        details = ", ".join(f"{count:,} {remark}" for remark, count in sorted(remarks.items()))
        files += f" ({details})"
    rows = counted(totals.rows_loaded, "row")
    if totals.rows_filtered:
        rows += f" ({totals.rows_filtered:,} more filtered out)"
    return f"{files}, {rows}, {counted(totals.rows_rejected, 'reject')}"


def _warning(result: FileResult) -> str:
    fate = "failed" if result.outcome == Outcome.FAILED else f"is {result.outcome}"
    return f"{result.file.url} {fate}: {why_left_out(result)}."
