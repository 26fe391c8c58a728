"""What a job has done, and what waits for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.drift import FieldChange, field_changes
from icefeed.commands.survey import Records, Scope, Survey
from icefeed.commands.wording import remedy
from icefeed.discovery.finder import Backlog
from icefeed.errors import IcefeedError
from icefeed.feed.expectations import IS_ARRIVAL, of_last_batch, overdue, too_small
from icefeed.feed.trouble import Trouble
from icefeed.ledger import rejects
from icefeed.ledger.entries import (
    COUNTS,
    HAS_TROUBLE,
    IS_LEFT_OUT,
    READ,
    UNREAD,
    Entry,
    arrivals,
    is_one_of,
    newest_micros,
    present,
    total,
    unreplaced,
)
from icefeed.ledger.runs import Failure, Stop, runs_of
from icefeed.ledger.skips import NOTHING_LEFT_OUT, SUPERSEDED, why_left_out
from icefeed.logs import counted
from icefeed.schema.text import micros_of, moment
from icefeed.worker.receipts import Outcome, describe_reject

DAYS = 30
STATES = ("failing", "unresolved", "unmet", "warning", "new", "ok")
"""Worst first."""
_MOST_LISTED = 20


@dataclass(frozen=True)
class OutcomeGroup:
    """The files of one outcome and reason."""

    outcome: str
    reason: str | None
    files: int
    bytes: int
    rows_loaded: int
    rows_rejected: int
    rows_filtered: int

    @property
    def is_left_out(self) -> bool:
        """Whether the table lacks rows of these files that may belong there."""
        return self.outcome in UNREAD and self.reason not in NOTHING_LEFT_OUT


@dataclass(frozen=True)
class LastBatch:
    """The last that landed."""

    number: int
    action: str
    recorded_at: datetime
    files: int
    rows_loaded: int
    rows_rejected: int


@dataclass(frozen=True)
class LastError:
    """The latest file that failed or has rejects."""

    path: str
    batch: int
    recorded_at: datetime
    error: str


@dataclass(frozen=True)
class Finding:
    """A file that was left out, or a difference."""

    kind: str
    path: str | None
    detail: str
    remedy: str | None = None
    """Where the detail does not end with one."""


@dataclass(frozen=True)
class Day:
    """What the files of one day, in UTC, have given."""

    day: date
    files: int
    rows_loaded: int
    rows_rejected: int


@dataclass
class Status:
    """The answer of `status`."""

    job: str
    source: str
    table: str | None = None
    outcomes: list[OutcomeGroup] = field(default_factory=list)
    last_batch: LastBatch | None = None
    batch_in_doubt: int | None = None
    last_error: LastError | None = None
    set_aside: list[Finding] = field(default_factory=list)
    """The latest files that failed, were skipped or are gone."""
    backlog: Backlog | None = None
    waiting: list[Finding] = field(default_factory=list)
    """Deliveries that are not complete, and files that are in none."""
    warnings: list[str] = field(default_factory=list)
    failure: Failure | None = None
    """What keeps the feed from loading."""
    started: datetime | None = None
    """Of a job that keeps running, if no stop has been recorded since."""
    last_stop: Stop | None = None
    newest_file: datetime | None = None
    fields: list[FieldChange] = field(default_factory=list)
    days: list[Day] = field(default_factory=list)
    """Those of the last DAYS that had files."""
    rolls_back_to: datetime | None = None
    metadata: str | None = None
    unmet: list[str] = field(default_factory=list)
    """Of `expect`."""
    unresolved: list[Finding] = field(default_factory=list)
    """The latest files and deliveries that have not loaded, and that nobody has dealt with."""
    unresolved_files: int = 0
    """The number of all of those."""

    @property
    def state(self) -> str:
        """The first of STATES that holds."""
        signs = (self.failure, self.unresolved, self.unmet, self.warnings, not self.table, True)
        return next(compress(STATES, signs))

    @property
    def is_well(self) -> bool:
        return self.state in ("ok", "new")


def status_of(survey: Survey, scope: Scope) -> Status:
    """`scope` is about when a file was recorded. The backlog has no such time."""
    status = Status(survey.settings.job, survey.source.selection.source)
    status.warnings += survey.rollbacks
    try:
        status.backlog = _backlog(survey, Scope(scope.globs))
        status.waiting = _waiting(survey, survey.names(scope))
    except IcefeedError as error:
        status.warnings.append(f"The backlog is not known. {error}")
    if records := survey.records:
        _add_tables(status, records)
        status.batch_in_doubt = survey.batch_in_doubt
        _add_files(status, survey, records, scope)
    newest = micros_of(status.newest_file) if status.newest_file else None
    status.unmet += [f"expect.file_every: {why}" for why in overdue(survey.settings, newest)]
    return status


def _add_tables(status: Status, records: Records) -> None:
    table, runs = records.tables.destination, runs_of(records.tables.ledger, status.job)
    status.table, status.metadata = table.name, table.metadata_url()
    if millis := table.oldest_version_millis():
        status.rolls_back_to = moment(millis * 1000)
    status.failure, status.started, status.last_stop = runs.failure, runs.started, runs.last_stop
    status.last_batch = _last_batch(records)


def _add_files(status: Status, survey: Survey, records: Records, scope: Scope) -> None:
    entries, in_span = records.ledger.entries(), scope.spanning("recorded_at")
    named = survey.named(records, scope)
    # However long ago it was recorded.
    unresolved = Trouble(survey.settings, survey.source, records.ledger).unresolved(named)
    status.unresolved = set_aside(unresolved[-_MOST_LISTED:])
    status.unresolved_files = len(unresolved)
    rows = entries.rows(named, with_lists=True)
    # Yesterday's snapshot has been replaced, and still tells what came yesterday.
    read = unreplaced(rows).filter(is_one_of("outcome", *READ))
    if newest := newest_micros(read):
        status.newest_file = moment(newest)
    status.fields = field_changes(survey.settings, records, read)
    status.days = _days(read.filter(in_span))
    arrived = rows.filter(IS_ARRIVAL & in_span)
    short = too_small(survey.settings, entries, arrived if scope.since else of_last_batch(arrived))
    status.unmet = [f"expect.min_rows: {why}" for why in short]
    rows = present(rows).filter(in_span)
    status.outcomes, status.last_error = outcomes_of(rows), _last_error(records, rows)
    latest = entries.collected(_of_last_batches(rows.filter(IS_LEFT_OUT), _MOST_LISTED))
    status.set_aside = set_aside(sorted(latest, key=lambda entry: -entry.batch)[:_MOST_LISTED])


def set_aside(entries: Sequence[Entry]) -> list[Finding]:
    return [
        Finding(e.result.outcome.value, e.file.url, why_left_out(e.result), remedy(e.result))
        for e in sorted(entries, key=lambda entry: (entry.batch, entry.file.url))
    ]


def outcomes_of(rows: pa.Table) -> list[OutcomeGroup]:
    sums = [(name, "sum") for name in ("size", *COUNTS)]
    found = rows.group_by(["outcome", "reason"]).aggregate([([], "count_all"), *sums])
    groups = [OutcomeGroup(*row.values()) for row in found.to_pylist()]
    order = [outcome.value for outcome in Outcome]
    return sorted(groups, key=lambda group: (order.index(group.outcome), group.reason or ""))


def _days(rows: pa.Table) -> list[Day]:
    rows = rows.append_column("day", arrivals(rows).cast(pa.timestamp("us")).cast(pa.date32()))
    recent = rows.filter(pc.field("day") > datetime.now(UTC).date() - timedelta(DAYS))
    sums = [([], "count_all"), ("rows_loaded", "sum"), ("rows_rejected", "sum")]
    found = recent.group_by("day").aggregate(sums).sort_by("day")
    return [Day(*row.values()) for row in found.to_pylist()]


def _of_last_batches(rows: pa.Table, count: int) -> pa.Table:
    """As many as it takes to have so many rows."""
    batches = np.sort(rows["batch"].to_numpy())[-count:]
    return rows.filter(pc.field("batch") >= int(batches[0])) if rows else rows


def _backlog(survey: Survey, scope: Scope) -> Backlog | None:
    if not survey.source.selection.listed:
        depth = survey.source.open_queue().depth()
        return Backlog(messages=depth.total) if depth else None
    files = survey.unrecorded(scope)
    return Backlog.of(files, len(files))


def _waiting(survey: Survey, names: Callable[[str], bool]) -> list[Finding]:
    if (found := survey.deliveries) is None:
        return []
    return [
        *(
            Finding("delivery", one.url, f"it waits for {one.waits_for}")
            for one in found.deliveries
            if one.waits_for and not one.is_settled and names(one.url.rstrip("/"))
        ),
        *(
            Finding("file", file.url, "it is in no delivery")
            for file in survey.index.unrecorded(found.strays)[:_MOST_LISTED]
            if names(file.url)
        ),
    ]


def _last_batch(records: Records) -> LastBatch | None:
    if not (number := records.ledger.entries().last_landed()):
        return None
    columns = ("action", "recorded_at", "outcome", "reason", "rows_loaded", "rows_rejected")
    rows = records.ledger.reader.rows(columns, batch=[number])
    at = moment(rows["recorded_at"][0].value)
    # A batch also has rows for a delivery as a whole, and for what its files take the place of.
    is_other = is_one_of("outcome", Outcome.DELIVERED, Outcome.REPLACED)
    is_other |= is_one_of("reason", SUPERSEDED)
    files = len(rows.filter(pc.field("outcome").is_valid() & ~is_other))
    counts = total(rows, "rows_loaded"), total(rows, "rows_rejected")
    return LastBatch(number, rows["action"][0].as_py(), at, files, *counts)


def _last_error(records: Records, rows: pa.Table) -> LastError | None:
    """The latest file that failed or has rejects, and still does."""
    newest = records.ledger.entries().collected(_of_last_batches(rows.filter(HAS_TROUBLE), 1))
    if not newest:
        return None
    entry = max(newest, key=lambda one: (bool(one.result.error), one.file.modified_micros))
    error = entry.result.error or _rejects_in_words(records, entry)
    return LastError(entry.file.url, entry.batch, moment(entry.recorded_micros), error)


def _rejects_in_words(records: Records, entry: Entry) -> str:
    first = rejects.first_of(records.tables, records.ledger.job, entry, 1)
    return "; ".join(
        [
            counted(entry.result.rows_rejected, "reject"),
            *(describe_reject(one, member) for member, one in first),
        ]
    )
