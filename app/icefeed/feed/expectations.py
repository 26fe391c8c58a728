"""Whether files come as often, and are as large, as the config's `expect` says."""

import time

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.config.settings import ExpectSettings, Settings
from icefeed.events import Events
from icefeed.ledger.entries import COUNTS, READ, Entries, is_one_of, newest_micros
from icefeed.logs import counted, lasting

IS_ARRIVAL = is_one_of("outcome", *READ) & is_one_of("action", "load")
"""A correction brings no new file."""
_MOST_NAMED = 10


def of_last_batch(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.field("batch") == pc.max(rows["batch"])) if rows else rows


def overdue(settings: Settings, newest: int | None) -> list[str]:
    """`newest` is the time of the newest file, in microseconds."""
    if (every := settings.expect.file_every_seconds) is None:
        return []
    if newest is None:
        return ["no file has loaded yet"]
    age = time.time() - newest / 1e6
    return [f"the newest loaded file is {lasting(age)} old"] * (age > every)


def too_small(settings: Settings, entries: Entries, rows: pa.Table) -> list[str]:
    """A delivery's parts may be of any size, so they count together."""
    if (fewest := settings.expect.min_rows) is None:
        return []
    read = sum((pc.field(name) for name in COUNTS), pc.scalar(0))
    if settings.source.delivery.is_of_folders:
        sums = rows.group_by("batch").aggregate([(name, "sum") for name in COUNTS])
        few = sums.rename_columns(["batch", *COUNTS]).filter(read < fewest)[:_MOST_NAMED]
        found = {
            f"the delivery of batch {r.pop('batch')}": sum(r.values()) for r in few.to_pylist()
        }
    else:
        results = (e.result for e in entries.collected(rows.filter(read < fewest)[:_MOST_NAMED]))
        found = {r.file.url: sum(getattr(r, name) for name in COUNTS) for r in results}
    return [f"{what} has {counted(n, 'row')}, not {fewest:,} or more" for what, n in found.items()]


class Expectations:
    """Follows a running job's ledger, for the log and the metrics."""

    def __init__(self, settings: Settings, events: Events) -> None:
        self.are_set = settings.expect != ExpectSettings()
        self._settings = settings
        self._events = events
        self._seen: int | None = None
        self._began = time.time_ns() // 1000
        self._newest: int | None = None
        self._was_too_small = False

    def unmet(self) -> dict[str, bool]:
        """For each that is set. For any thread."""
        expect, found = self._settings.expect, {}
        if expect.file_every_seconds is not None:
            found["file_every"] = bool(overdue(self._settings, self._newest or self._began))
        if expect.min_rows:
            found["min_rows"] = self._was_too_small
        return found

    def look(self, entries: Entries) -> None:
        if entries.last == self._seen or not self.are_set:
            return
        if self._seen is None:
            rows = _latest_arrivals(entries)
        else:
            rows = entries.rows(after=self._seen).filter(IS_ARRIVAL)
        if rows:
            self._newest = max(self._newest or 0, newest_micros(rows) or 0)
            causes = too_small(self._settings, entries, of_last_batch(rows))
            self._was_too_small = bool(causes)
            for cause in () if self._seen is None else causes:
                self._events.too_few_rows(cause)
        self._seen = entries.last


def _latest_arrivals(entries: Entries) -> pa.Table:
    """Without reading all of a long ledger."""
    after, step = entries.last, 16
    while True:
        after, step = max(after - step, 0), step * 16
        if (rows := entries.rows(after=after).filter(IS_ARRIVAL)) or not after:
            return rows
