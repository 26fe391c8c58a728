"""What a batch did, in the log and in totals."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from icefeed.events import Events
from icefeed.formats.notes import LOSSES, Note, NoteKind
from icefeed.ledger.entries import READ
from icefeed.ledger.skips import is_set_aside, why_left_out
from icefeed.logs import counted, log
from icefeed.schema.growth import MOST_ADDED_COLUMNS
from icefeed.schema.rescue import RESCUED
from icefeed.worker.receipts import FileResult, Outcome
from icefeed.worker.rejects import BadMessage

_MOST_NAMED = 10
_MOST_REMEMBERED = 10_000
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
    """Failed, gone, or skipped for a reason that someone must decide on."""
    files: list[FileReport] = field(default_factory=list)
    """A job that keeps running hands these to `on_batch`, and keeps none."""
    batch: int | None = None
    """The last that landed."""
    job: str = ""
    error: str | None = None
    """What has failed one of several feeds."""

    @property
    def set_aside(self) -> bool:
        return bool(self.rows_rejected or self.files_set_aside)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def add(self, results: Iterable[FileResult], keeps_files: bool = True) -> None:
        for one in results:
            self.file_count += 1
            self.rows_loaded += one.rows_loaded
            self.rows_rejected += one.rows_rejected
            self.rows_filtered += one.rows_filtered
            self.files_set_aside += is_set_aside(one)
            if keeps_files:
                error = why_left_out(one) or None if one.outcome != Outcome.LOADED else None
                counts = one.rows_loaded, one.rows_rejected, one.rows_filtered
                self.files.append(
                    FileReport(one.file.url, one.outcome.value, one.reason, error, *counts)
                )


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
        self._events = events
        self._keeps_files = keeps_files
        self._on_batch = on_batch
        self._unknown_fate = _UNKNOWN_FATES[new_fields]
        self._named_fields: set[tuple[str, str]] = set()
        self._logged_kinds: set[str] = set()
        self._gone: set[str] = set()

    def batch(
        self, number: int, results: Sequence[FileResult], seconds: float, backlog: int
    ) -> None:
        self.files(results)
        self.result.batch = number
        if not results:
            return
        own = Result(batch=number, job=self.result.job)
        own.add(results, keeps_files=bool(self._on_batch))
        for result in results:
            if result.outcome == Outcome.LOADED:
                self._events.file_loaded(result.file.size, result.file.modified_micros / 1e6)
            elif result.outcome == Outcome.FAILED:
                self._events.file_failed(result.reason or "unreadable")
        if own.rows_loaded:
            missing = {name for result in results for name in result.missing_fields}
            unknown = {name for result in results for name in result.unknown_fields}
            added = sum(
                note.kind == NoteKind.ADDED_FIELD for result in results for note in result.notes
            )
            self._events.fields_seen({"missing": len(missing), "new": len(unknown) + added})
        self._events.batch_landed(
            f"batch {number}: {_summary(results, own)}, {seconds:.1f} s, "
            f"backlog {counted(backlog, 'file')}",
            Counter(result.outcome.value for result in results),
            {
                "loaded": own.rows_loaded,
                "rejected": own.rows_rejected,
                "filtered": own.rows_filtered,
            },
            seconds,
        )
        if self._on_batch:
            self._on_batch(own)

    def messages(self, number: int, messages: Sequence[BadMessage]) -> None:
        self.result.rows_rejected += len(messages)
        self.result.batch = number
        self._events.messages_rejected(number, {message.id: message.reason for message in messages})

    def files(self, results: Sequence[FileResult], needs_each_version: bool = False) -> None:
        self.result.add(results, self._keeps_files)
        if not needs_each_version:
            self._forgive_gone(results)
        warnings = [_warning(result) for result in results if is_set_aside(result)]
        for warning in warnings[:_MOST_NAMED]:
            log.warning("%s", warning)
        if len(warnings) > _MOST_NAMED:
            log.warning("%s more are in the ledger.", f"{len(warnings) - _MOST_NAMED:,}")
        self._fields(
            results, lambda r: r.missing_fields, "%s lacks %s, so its rows hold null there."
        )
        self._fields(
            results,
            lambda r: r.unknown_fields,
            f"%s has %s, outside the schema: {self._unknown_fate}.",
        )
        for result in results:
            for note in result.notes:
                self._log_note(result.file.url, note)

    def _log_note(self, url: str, note: Note) -> None:
        """Logs a broken check each time, and any other kind of note once."""
        if note.kind == NoteKind.ADDED_FIELD:
            return  # The change of the table has been logged.
        if note.kind in (NoteKind.BROKEN_CHECK, NoteKind.KEPT_MISSING_KEYS):
            self._events.check_broken(url, str(note))
        elif note.kind not in self._logged_kinds:
            self._logged_kinds.add(note.kind)
            level = logging.WARNING if note.kind in LOSSES else logging.INFO
            log.log(level, "%s: %s. The ledger has such notes for every file.", url, note)

    def _forgive_gone(self, results: Sequence[FileResult]) -> None:
        """A file that changed as it was read is no loss once its new content has been."""
        if len(self._gone) < _MOST_REMEMBERED:
            self._gone.update(r.file.url for r in results if r.outcome == Outcome.GONE)
        for url in self._gone.intersection(r.file.url for r in results if r.outcome in READ):
            self._gone.remove(url)
            self.result.files_set_aside -= 1

    def _fields(
        self, results: Sequence[FileResult], names: Callable[[FileResult], Sequence[str]], news: str
    ) -> None:
        """Each field is named once; the ledger has it for every file."""
        for result in results:
            new = [name for name in names(result) if (news, name) not in self._named_fields]
            if new and len(self._named_fields) < _MOST_REMEMBERED:
                self._named_fields.update((news, name) for name in new)
                log.warning(news, result.file.url, ", ".join(map(repr, new)))


def _summary(results: Sequence[FileResult], own: Result) -> str:
    notes = Counter(r.outcome.value for r in results if r.outcome != Outcome.LOADED)
    notes.update("with rescued rows" for result in results if result.rows_rescued)
    notes.update("lacking a field" for result in results if result.missing_fields)
    detail = ", ".join(f"{count:,} {note}" for note, count in sorted(notes.items()))
    files = counted(own.file_count, "file") + f" ({detail})" * bool(detail)
    filtered = f" ({own.rows_filtered:,} more filtered out)" * bool(own.rows_filtered)
    rows, rejects = counted(own.rows_loaded, "row"), counted(own.rows_rejected, "reject")
    return f"{files}, {rows}{filtered}, {rejects}"


def _warning(result: FileResult) -> str:
    fate = "failed" if result.outcome == Outcome.FAILED else f"is {result.outcome}"
    return f"{result.file.url} {fate}: {why_left_out(result)}."
