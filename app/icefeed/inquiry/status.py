"""What a job has done, and what waits for it."""

from dataclasses import dataclass, field
from datetime import datetime

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.functions import col

from icefeed.errors import IcefeedError
from icefeed.inquiry.survey import Records, Scope, Survey, moment
from icefeed.ledger import rejects
from icefeed.ledger.entries import COUNTS, Entry, left_out, with_trouble
from icefeed.ledger.skips import why_left_out
from icefeed.logs import counted
from icefeed.staging.receipts import Outcome, described
from icefeed.tables.jvm import translated

_MOST_LISTED = 20


@dataclass(frozen=True)
class Group:
    outcome: str
    reason: str | None
    files: int
    bytes: int
    rows_loaded: int
    rows_rejected: int
    rows_filtered: int


@dataclass(frozen=True)
class LastBatch:
    number: int
    action: str
    recorded_at: datetime
    files: int
    rows_loaded: int
    rows_rejected: int


@dataclass(frozen=True)
class LastError:
    path: str
    batch: int
    recorded_at: datetime
    error: str


@dataclass(frozen=True)
class Finding:
    kind: str
    path: str | None
    detail: str


@dataclass(frozen=True)
class Backlog:
    files: int | None = None
    bytes: int | None = None
    messages: int | None = None


@dataclass
class Status:
    job: str
    source: str
    table: str | None = None
    outcomes: list[Group] = field(default_factory=list)
    last_batch: LastBatch | None = None
    batch_in_doubt: int | None = None
    last_error: LastError | None = None
    set_aside: list[Finding] = field(default_factory=list)
    """The latest files that failed, were skipped or are gone."""
    backlog: Backlog | None = None
    warnings: list[str] = field(default_factory=list)


def status_of(survey: Survey, scope: Scope) -> Status:
    """`scope` is about when a file was recorded. The backlog has no such time."""
    status = Status(survey.settings.job, survey.source.selection.source)
    status.warnings += survey.rollbacks
    try:
        status.backlog = _backlog(survey, Scope(scope.globs))
    except IcefeedError as error:
        status.warnings.append(f"The backlog is not known. {error}")
    if records := survey.records:
        status.table, status.batch_in_doubt = records.tables.destination.name, survey.batch_in_doubt
        narrowed = survey.narrowing(records, scope)
        with translated(f"read {records.tables.ledger.name}"):
            entries = records.ledger.entries().present(narrowed)
            entries = entries.where(scope.spanning(col("recorded_at")))
            status.outcomes = outcomes_of(entries)
            status.last_batch = _last_batch(records)
            status.last_error = _last_error(records, entries)
            latest = left_out(entries).orderBy(col("batch").desc(), "path").limit(_MOST_LISTED)
            status.set_aside = set_aside(records, latest)
    return status


def set_aside(records: Records, entries: DataFrame) -> list[Finding]:
    found = records.ledger.entries().collected(lambda: entries)
    return [Finding(e.result.outcome.value, e.file.url, why_left_out(e.result)) for e in found]


def outcomes_of(entries: DataFrame) -> list[Group]:
    sums = (sql.sum(name) for name in ("size", *COUNTS))
    groups = [
        Group(*row)
        for row in entries.groupBy("outcome", "reason").agg(sql.count("*"), *sums).collect()
    ]
    order = [outcome.value for outcome in Outcome]
    return sorted(groups, key=lambda group: (order.index(group.outcome), group.reason or ""))


def _backlog(survey: Survey, scope: Scope) -> Backlog:
    if survey.settings.source.queue:
        return Backlog(messages=survey.source.sqs().depth().total)
    files = survey.unrecorded(scope)
    return Backlog(len(files), sum(file.size for file in files))


def _last_batch(records: Records) -> LastBatch | None:
    entries = records.ledger.entries()
    number = next((n for n in range(entries.last, 0, -1) if n not in entries.void), None)
    if number is None:
        return None
    rows = records.tables.ledger.rows().where(entries.landed & (col("batch") == number))
    ((action, micros, *counts),) = rows.agg(
        sql.max("action"),
        sql.max(sql.unix_micros("recorded_at")),
        sql.count("path"),
        *(sql.coalesce(sql.sum(name), sql.lit(0)) for name in ("rows_loaded", "rows_rejected")),
    ).collect()
    return LastBatch(number, action, moment(micros), *counts)


def _last_error(records: Records, entries: DataFrame) -> LastError | None:
    """The latest file that failed or has rejects, and still does."""
    wrong = with_trouble(entries)
    newest = wrong.orderBy(col("batch").desc(), col("error").isNull(), "path").limit(1)
    for entry in records.ledger.entries().collected(lambda: newest):
        error = entry.result.error or _rejects_in_words(records, entry)
        return LastError(entry.file.url, entry.batch, moment(entry.recorded_micros), error)
    return None


def _rejects_in_words(records: Records, entry: Entry) -> str:
    first = rejects.first_of(records.tables, records.ledger.job, entry, 1)
    return "; ".join(
        [
            counted(entry.result.rows_rejected, "reject"),
            *(described(one, member) for member, one in first),
        ]
    )
