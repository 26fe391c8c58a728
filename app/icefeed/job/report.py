"""What a batch did, in the log and in totals."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from icefeed.ledger.entries import READ
from icefeed.ledger.skips import is_set_aside, why_left_out
from icefeed.logs import counted, log
from icefeed.metrics import Metrics
from icefeed.schema.growth import MOST_ADDED_COLUMNS
from icefeed.schema.rescue import RESCUED
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.staging.rejects import BadMessage

_MOST_NAMED = 10
_MOST_REMEMBERED = 10_000
_LOSSES = ("not loaded", "microsecond")
_UNKNOWN_FATES = {
    "ignore": "ignored",
    "rescue": f"kept in {RESCUED.name}",
    "reject": "rows with a value there are rejected",
    "add": f"ignored, for lack of a value, a usable name or room ({MOST_ADDED_COLUMNS:,} columns)",
}


@dataclass
class Totals:
    files: int = 0
    rows: int = 0
    rejects: int = 0
    filtered: int = 0
    files_set_aside: int = 0

    def add(self, results: Iterable[FileResult]) -> None:
        for result in results:
            self.files += 1
            self.rows += result.rows_loaded
            self.rejects += result.rows_rejected
            self.filtered += result.rows_filtered
            self.files_set_aside += is_set_aside(result)

    @property
    def set_aside(self) -> bool:
        return bool(self.rejects or self.files_set_aside)


class Reporter:
    def __init__(self, new_fields: str, metrics: Metrics) -> None:
        self.totals = Totals()
        self._metrics = metrics
        self._unknown_fate = _UNKNOWN_FATES[new_fields]
        self._named_fields: set[tuple[str, str]] = set()
        self._gone: set[str] = set()

    def batch(
        self, number: int, results: Sequence[FileResult], seconds: float, backlog: int
    ) -> None:
        self.files(results)
        if not results:
            return
        totals = Totals()
        totals.add(results)
        self._measure(results, totals, seconds)
        notes = Counter(r.outcome.value for r in results if r.outcome != Outcome.LOADED)
        notes.update("with rescued rows" for result in results if result.rows_rescued)
        notes.update("lacking a field" for result in results if result.missing_fields)
        detail = ", ".join(f"{count:,} {note}" for note, count in sorted(notes.items()))
        log.info(
            "batch %d: %s%s, %s, %s, %.1f s, backlog %s",
            number,
            counted(totals.files, "file"),
            f" ({detail})" if detail else "",
            counted(totals.rows, "row")
            + (f" ({totals.filtered:,} more filtered out)" * bool(totals.filtered)),
            counted(totals.rejects, "reject"),
            seconds,
            counted(backlog, "file"),
        )

    def messages(self, number: int, messages: Sequence[BadMessage]) -> None:
        self.totals.rejects += len(messages)
        self._metrics.count_error("bad_message", len(messages))
        for message in messages[:_MOST_NAMED]:
            log.warning("Message %s is not understood: %s.", message.id, message.reason)
        log.info("batch %d: %s kept in the rejects", number, counted(len(messages), "message"))

    def files(self, results: Sequence[FileResult]) -> None:
        self.totals.add(results)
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
                if ("", kind := note.partition(":")[0]) not in self._named_fields:
                    self._named_fields.add(("", kind))
                    level = logging.WARNING if kind.endswith(_LOSSES) else logging.INFO
                    log.log(
                        level,
                        "%s: %s. The ledger has such notes for every file.",
                        result.file.url,
                        note,
                    )

    def _forgive_gone(self, results: Sequence[FileResult]) -> None:
        """A file that changed as it was read is no loss once its new content has been."""
        if len(self._gone) < _MOST_REMEMBERED:
            self._gone.update(r.file.url for r in results if r.outcome == Outcome.GONE)
        for url in self._gone.intersection(r.file.url for r in results if r.outcome in READ):
            self._gone.remove(url)
            self.totals.files_set_aside -= 1

    def _measure(self, results: Sequence[FileResult], totals: Totals, seconds: float) -> None:
        loaded = [result.file for result in results if result.outcome == Outcome.LOADED]
        self._metrics.count_batch(
            Counter(result.outcome.value for result in results),
            {"loaded": totals.rows, "rejected": totals.rejects, "filtered": totals.filtered},
            sum(file.size for file in loaded),
            max((file.modified_micros / 1e6 for file in loaded), default=0),
            seconds,
        )
        for result in (result for result in results if result.outcome == Outcome.FAILED):
            self._metrics.count_error(result.reason or "unreadable")

    def _fields(
        self, results: Sequence[FileResult], names: Callable[[FileResult], Sequence[str]], news: str
    ) -> None:
        """Each field is named once; the ledger has it for every file."""
        for result in results:
            new = [name for name in names(result) if (news, name) not in self._named_fields]
            if new and len(self._named_fields) < _MOST_REMEMBERED:
                self._named_fields.update((news, name) for name in new)
                log.warning(news, result.file.url, ", ".join(map(repr, new)))


def _warning(result: FileResult) -> str:
    fate = "failed" if result.outcome == Outcome.FAILED else f"is {result.outcome}"
    return f"{result.file.url} {fate}: {why_left_out(result)}."
