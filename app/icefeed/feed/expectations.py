"""Whether files come as often, and are as large, as the config's `expect` says."""

import time

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.config.settings import ExpectSettings, Settings
from icefeed.events import Events
from icefeed.ledger.entries import COUNTS, READ, Entries, is_one_of, newest_micros
from icefeed.logs import counted, format_duration

IS_ARRIVAL = is_one_of("outcome", *READ) & is_one_of("action", "load")
"""Picks the ledger's rows of files that have arrived and loaded. A correction brings no file."""
_MOST_NAMED = 10


def last_batch_rows(rows: pa.Table) -> pa.Table:
    """Returns those of the ledger's rows that belong to the last batch among them."""
    return rows.filter(pc.field("batch") == pc.max(rows["batch"])) if rows else rows


def overdue_reasons(settings: Settings, newest: int | None) -> list[str]:
    """Returns why `expect.file_every` is not met, as one sentence, or none if it is met.

    `newest` is the time of the newest loaded file, in microseconds.
    """
    every_seconds = settings.expect.file_every_seconds
    if every_seconds is None:
        return []
    if newest is None:
        return ["no file has loaded yet"]
    age_seconds = time.time() - newest / 1e6
    if age_seconds > every_seconds:
        return [f"the newest loaded file is {format_duration(age_seconds)} old"]
    return []


def too_small_reasons(settings: Settings, entries: Entries, rows: pa.Table) -> list[str]:
    """Returns a sentence for each of the first few files of `rows` below `expect.min_rows`.

    A delivery's parts may be of any size, so they count together.
    """
    min_rows = settings.expect.min_rows
    if min_rows is None:
        return []
    is_too_small = sum((pc.field(name) for name in COUNTS), pc.scalar(0)) < min_rows
    row_counts = {}
    if settings.source.delivery.has_folders:
        sums = rows.group_by("batch").aggregate([(name, "sum") for name in COUNTS])
        batches = sums.rename_columns(["batch", *COUNTS]).filter(is_too_small)
        for row in batches[:_MOST_NAMED].to_pylist():
            row_counts[f"the delivery of batch {row['batch']}"] = sum(row[name] for name in COUNTS)
    else:
        for entry in entries.to_entries(rows.filter(is_too_small)[:_MOST_NAMED]):
            row_counts[entry.file.url] = sum(getattr(entry.result, name) for name in COUNTS)
    return [
        f"{what} has {counted(count, 'row')}, not {min_rows:,} or more"
        for what, count in row_counts.items()
    ]


class Expectations:
    """Follows a running job's ledger, and tells the log and the metrics what `expect` misses."""

    def __init__(self, settings: Settings, events: Events) -> None:
        self.are_set = settings.expect != ExpectSettings()
        self.newest_micros: int | None = None
        """The time of the newest loaded file, as of the last `look`."""
        self._settings = settings
        self._events = events
        self._seen_batch: int | None = None
        self._began_micros = time.time_ns() // 1000
        self._was_too_small = False

    def unmet(self) -> dict[str, bool]:
        """Returns, for each expectation that is set, whether it is unmet. Any thread may ask."""
        expect = self._settings.expect
        unmet = {}
        if expect.file_every_seconds is not None:
            newest_micros = self.newest_micros or self._began_micros
            unmet["file_every"] = bool(overdue_reasons(self._settings, newest_micros))
        if expect.min_rows:
            unmet["min_rows"] = self._was_too_small
        return unmet

    def look(self, entries: Entries) -> None:
        """Takes in the batches since the last look. The first look warns of nothing."""
        if entries.last == self._seen_batch or not self.are_set:
            return
        if self._seen_batch is None:
            rows = _latest_arrivals(entries)
        else:
            rows = entries.rows(after=self._seen_batch).filter(IS_ARRIVAL)
        if rows:
            self.newest_micros = max(self.newest_micros or 0, newest_micros(rows) or 0)
            causes = too_small_reasons(self._settings, entries, last_batch_rows(rows))
            self._was_too_small = bool(causes)
            if self._seen_batch is not None:
                for cause in causes:
                    self._events.too_few_rows(cause)
        self._seen_batch = entries.last


def _latest_arrivals(entries: Entries) -> pa.Table:
    """Returns the rows of the files that arrived last, without reading all of a long ledger."""
    after = entries.last
    step = 16
    while True:
        after = max(after - step, 0)
        rows = entries.rows(after=after).filter(IS_ARRIVAL)
        if rows or after == 0:
            return rows
        step *= 16
