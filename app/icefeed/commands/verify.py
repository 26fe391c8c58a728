"""`verify`: compares the source, the ledger and the tables with each other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.losses import Losses
from icefeed.commands.status import Finding, OutcomeGroup, outcome_groups, set_aside_findings
from icefeed.commands.survey import Scope, StoredJob, Survey
from icefeed.commands.wording import format_time
from icefeed.errors import IcefeedError
from icefeed.feed.archive import Archive
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Plan
from icefeed.ledger.entries import (
    IS_LEFT_OUT,
    REBUILD,
    UNTRACED,
    is_one_of,
    latest,
    total,
    without_outdated,
)
from icefeed.ledger.keys import hash_key
from icefeed.ledger.lineage import row_groups, rows_of_job
from icefeed.ledger.reader import read
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.ledger.state import AcceptedDifference
from icefeed.logs import counted
from icefeed.schema.own_columns import SOURCE_FILE
from icefeed.schema.times import micros_to_datetime
from icefeed.tables.marker import CREATED_KEY
from icefeed.worker.receipts import Outcome
from icefeed.worker.rejects import REJECTS_SCHEMA


@dataclass
class Verification:
    """The answer of `verify`."""

    job: str
    differences: list[Finding] = field(default_factory=list)
    set_aside: list[Finding] = field(default_factory=list)
    """Files whose rows are not in the table, for a reason that the ledger gives."""
    outcomes: list[OutcomeGroup] = field(default_factory=list)
    unverified_files: int = 0
    """How many files were adopted from a job that did not record whether its writes succeeded."""
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


class Verifier:
    """Runs the comparisons for the files in `scope`, by the time that each was modified."""

    def __init__(self, survey: Survey, scope: Scope) -> None:
        self._survey = survey
        self._scope = scope
        self._report = Verification(survey.settings.job)

    def verify(self) -> Verification:
        report = self._report
        report.differences += (Finding("rolled_back", None, r) for r in self._survey.rollbacks)
        self._check_source()
        if stored := self._survey.stored:
            self._check_tables(stored)
        else:
            report.not_checked.append("the tables, which the job has not created yet")
        return report

    def _check_source(self) -> None:
        """Finds the files of the source that the ledger lacks."""
        survey = self._survey
        report = self._report
        if not survey.source_folders():
            report.not_checked.append("the source, as source.queue.include names no folder")
            return
        try:
            files = survey.retry.call(lambda: survey.unrecorded_files(self._scope))
        except IcefeedError as error:
            if not survey.source.selection.is_guessing:
                raise
            report.not_checked.append(
                f"the source, as source.file.path may be a placeholder: {error}"
            )
            return
        report.checked.append("that the ledger has each file of the source")
        report.differences += (
            Finding(
                "not_loaded",
                f.url,
                f"in the source since {format_time(micros_to_datetime(f.modified_micros))}",
            )
            for f in sorted(files, key=lambda file: (file.modified_micros, file.url))
        )

    def _check_tables(self, stored: StoredJob) -> None:
        report = self._report
        settings = self._survey.settings
        entries = stored.ledger.entries()
        urls = self._survey.recorded_urls(stored, self._scope)
        rows = entries.rows(urls)
        in_scope = without_outdated(rows).filter(self._scope.time_filter("modified_at"))
        report.outcomes = outcome_groups(in_scope)
        report.unverified_files = sum(
            group.files for group in report.outcomes if group.outcome == Outcome.ADOPTED
        )
        report.set_aside = set_aside_findings(entries.to_entries(in_scope.filter(IS_LEFT_OUT)))
        report.differences += self._compare_rejects(stored, in_scope)
        report.differences += Losses(self._survey, stored, urls).findings()
        if stored.ledger.state.archives or settings.source.after_load.action == "delete":
            self._check_cleared(stored, in_scope.filter(is_one_of("outcome", Outcome.LOADED)))
        if settings.destination.is_keyed or settings.transform.sql:
            report.not_checked.append(
                "the table's rows, as a merge or transform.sql changes their number"
            )
            return
        latest_rows = latest(rows)
        miscounts = list(self._compare_rows_by_file(stored, latest_rows))
        if not miscounts:
            miscounts = self._compare_total(stored, latest_rows)
        report.differences += miscounts

    def _check_cleared(self, stored: StoredJob, rows: pa.Table) -> None:
        """Looks in the archives for the loaded files that have left the source.

        A file that is gone for good is no difference, but it can never be reloaded.
        """
        source = self._survey.source
        report = self._report
        if source.selection.is_guessing:
            return
        in_source = {file.url for file in source.selection.files(source.store)}
        cleared = [
            e for e in stored.ledger.entries().to_entries(rows) if e.file.url not in in_source
        ]
        archive = Archive(source.store, stored.ledger)
        moved = archive.listed(cleared)
        if moved:
            places = " and ".join(archive.folders)
            report.checked.append(f"that {places} has the {counted(len(moved), 'moved file')}")
        if gone := [entry.file.url for entry in cleared if entry.file not in moved]:
            files = counted(len(gone), "loaded file")
            report.not_checked.append(f"{files} that no reload can find, such as {gone[0]}: gone")

    def _compare_rejects(self, stored: StoredJob, rows: pa.Table) -> Iterator[Finding]:
        """Finds files with more rejects than the ledger says. Fewer are fine: users delete them."""
        counts = _count_rejects(stored, rows)
        self._report.checked.append("that no file has more rejects than the ledger says")
        batches = pa.array({batch for batch, _ in counts}, pa.int64())
        rows = _with_paths(stored, rows.filter(pc.field("batch").isin(batches)))
        recorded = rows.group_by(["batch", "path"]).aggregate([("rows_rejected", "sum")])
        for row in recorded.sort_by("path").to_pylist():
            actual = counts[row["batch"], row["path"]]
            expected = row["rows_rejected_sum"]
            if actual > expected:
                detail = f"{counted(actual, 'reject')}; the ledger says {expected:,}"
                yield Finding("extra_rejects", row["path"], detail)

    def _compare_rows_by_file(self, stored: StoredJob, rows: pa.Table) -> Iterator[Finding]:
        """Counts each file's rows in the table, where all of them have lineage.

        Files that loaded rows before the last `verify --accept` are left out.
        """
        state = stored.ledger.state
        table = stored.tables.destination
        if state.lineage_since_batch is None or SOURCE_FILE.name not in table.info().schema.by_name:
            self._report.not_checked.append("each file's rows, which needs destination.lineage")
            return
        since = max(state.lineage_since_batch, state.accepted.batch + 1)
        is_older = (pc.field("batch") < since) | is_one_of("reason", UNTRACED)
        rows = _with_paths(stored, rows)
        paths = set(rows.filter(self._scope.time_filter("modified_at"))["path"].to_pylist())
        paths -= set(rows.filter(is_older & (pc.field("rows_loaded") > 0))["path"].to_pylist())
        self._report.checked.append("the number of rows of each file that loaded with lineage")
        counts = table.row_counts(SOURCE_FILE) | _own_rows_of_shared_files(stored, paths)
        loaded = rows.group_by("path").aggregate([("rows_loaded", "sum")])
        for row in loaded.sort_by("path").to_pylist():
            actual = counts.get(row["path"], 0)
            expected = row["rows_loaded_sum"]
            if row["path"] in paths and actual is not None and actual != expected:
                yield _miscount(row["path"], actual, expected)

    def _compare_total(self, stored: StoredJob, rows: pa.Table) -> list[Finding]:
        """Counts the table's rows. Too many are a difference only if this job alone writes it."""
        if not self._scope.is_whole:
            self._report.not_checked.append("the table's total, as only some files were named")
            return []
        table = stored.tables.destination
        actual = table.row_counts()[None]
        expected = total(rows, "rows_loaded") + stored.ledger.state.accepted.rows
        is_only_writer = (
            CREATED_KEY in table.properties()
            and set(table.marked_jobs()) <= {stored.ledger.job}
            and not self._report.unverified_files
        )
        if is_only_writer:
            self._report.checked.append("the table's number of rows")
        else:
            self._report.checked.append("that the table, which others fed too, has enough rows")
        is_wrong = actual < expected or (is_only_writer and actual > expected)
        return [_miscount(None, actual, expected)] if is_wrong else []


def accept_row_count(feed: OpenFeed) -> int:
    """Records by how many rows the table differs from the ledger, and returns that number.

    This is `verify --accept`, for a difference that is intended, as after a user's DELETE.
    """
    ledger = feed.ledger

    def plan() -> Plan:
        loaded = total(latest(ledger.entries().rows()), "rows_loaded")
        difference = feed.tables.destination.row_counts()[None] - loaded
        state = replace(
            feed.recorder.state(), accepted=AcceptedDifference(ledger.last_batch, difference)
        )
        return Plan.recording("accept", [], state, must_record=True)

    feed.commit(plan)
    return ledger.state.accepted.rows


def _count_rejects(stored: StoredJob, ledger_rows: pa.Table) -> Counter[tuple[int, str]]:
    """Counts the job's rows in the table of rejects, by batch and path."""
    # A history keeps the rejects of its older snapshots, and their entries count none.
    is_old_snapshot = is_one_of("outcome", Outcome.REPLACED) & is_one_of("action", REBUILD)
    uncounted = set(ledger_rows.filter(is_old_snapshot)["version_key"].to_pylist())
    columns = [REJECTS_SCHEMA.by_name[name] for name in ("batch", "path", "version")]
    counts = Counter[tuple[int, str]]()
    for page in stored.tables.rejects.scan(columns, {"job": [stored.ledger.job], "kind": ["row"]}):
        for row in page.group_by(page.column_names).aggregate([([], "count_all")]).to_pylist():
            if row["version"] is None or hash_key(row["version"]) not in uncounted:
                counts[row["batch"], row["path"]] += row["count_all"]
    return counts


def _own_rows_of_shared_files(stored: StoredJob, paths: set[str]) -> dict[str, int | None]:
    """Counts this job's rows of each file that other jobs have loaded too. None means unknown."""
    job = stored.ledger.job
    jobs = read(stored.tables.ledger, LEDGER_SCHEMA, ("job", "path"), {})
    shared = paths.intersection(jobs.filter(pc.field("job") != job)["path"].to_pylist())
    groups = row_groups(stored.tables, shared)
    return {path: rows_of_job(groups.get(path, ()), job) for path in shared}


def _with_paths(stored: StoredJob, rows: pa.Table) -> pa.Table:
    """Adds the column `path` to ledger rows, which are read with only its hash."""
    paths = stored.ledger.reader.rows(("path_key", "path"), batch=set(rows["batch"].to_pylist()))
    return rows.append_column(
        "path", paths["path"].take(pc.index_in(rows["path_key"], paths["path_key"]))
    )


def _miscount(path: str | None, actual: int, expected: int) -> Finding:
    kind = "missing_rows" if actual < expected else "extra_rows"
    return Finding(
        kind, path, f"{counted(actual, 'row')} in the table; the ledger says {expected:,}"
    )
