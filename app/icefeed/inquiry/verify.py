"""Holds the source, the ledger and the tables against each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.functions import col

from icefeed.discovery.inclusion import Inclusion
from icefeed.errors import IcefeedError
from icefeed.inquiry.status import Finding, Group, outcomes_of, set_aside
from icefeed.inquiry.survey import Records, Scope, Survey, moment
from icefeed.inquiry.wording import shown
from icefeed.job.recording import ACCEPTED_KEY, LINEAGE_KEY
from icefeed.ledger.entries import UNTRACED, everything, left_out
from icefeed.logs import counted
from icefeed.schema.own_columns import SOURCE_FILE
from icefeed.staging.receipts import Outcome
from icefeed.tables.jvm import translated
from icefeed.tables.marker import CREATED_KEY


@dataclass
class Verification:
    job: str
    differences: list[Finding] = field(default_factory=list)
    set_aside: list[Finding] = field(default_factory=list)
    """Files whose rows are not in the table, for a reason that the ledger gives."""
    outcomes: list[Group] = field(default_factory=list)
    unverified_files: int = 0
    """Adopted from a job that did not record whether its writes succeeded."""
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


class Verifier:
    """`scope` is about when a file was modified."""

    def __init__(self, survey: Survey, scope: Scope) -> None:
        self._survey = survey
        self._scope = scope
        self._found = Verification(survey.settings.job)

    def verify(self) -> Verification:
        found = self._found
        found.differences += (Finding("rolled_back", None, r) for r in self._survey.rollbacks)
        self._check_source()
        if records := self._survey.records:
            with translated(f"compare {records.tables.destination.name} with its ledger"):
                self._check_tables(records)
        else:
            found.not_checked.append("the tables, which the job has not created yet")
        return found

    def _check_source(self) -> None:
        survey, found = self._survey, self._found
        if not survey.folders():
            found.not_checked.append("the source, as source.queue.include names no folder")
            return
        try:
            files = survey.patience.retry(lambda: survey.unrecorded(self._scope))
        except IcefeedError as error:
            selection = survey.source.selection
            if not (isinstance(selection, Inclusion) and selection.is_guessing):
                raise
            found.not_checked.append(
                f"the source, as source.file.path may be a placeholder: {error}"
            )
            return
        found.checked.append("that the ledger has each file of the source")
        found.differences += (
            Finding("not_loaded", f.url, f"in the source since {shown(moment(f.modified_micros))}")
            for f in sorted(files, key=lambda file: (file.modified_micros, file.url))
        )

    def _check_tables(self, records: Records) -> None:
        found, entries = self._found, records.ledger.entries()
        narrowed = self._survey.narrowing(records, self._scope)
        present = entries.present(narrowed).where(self._scope.spanning(col("modified_at")))
        found.outcomes = outcomes_of(present)
        found.unverified_files = sum(
            g.files for g in found.outcomes if g.outcome == Outcome.ADOPTED
        )
        found.set_aside = set_aside(records, left_out(present))
        found.differences += self._of_rejects(records, present)
        settings = self._survey.settings
        if settings.destination.mode != "append" or settings.transform.sql:
            found.not_checked.append(
                "the table's rows, as a merge or transform.sql changes their number"
            )
            return
        rows = records.tables.destination.rows_as_refreshed()
        of_files = list(self._of_files(records, entries.latest(narrowed), rows))
        found.differences += of_files or self._of_total(records, rows)

    def _of_rejects(self, records: Records, present: DataFrame) -> Iterator[Finding]:
        """Only too many are a difference: rejects may be deleted."""
        rejects = records.tables.rejects.rows().where(records.ledger.entries().landed)
        kept = rejects.groupBy("batch", "path").agg(sql.count("*").alias("kept"))
        both = present.join(kept, ["batch", "path"]).where(col("kept") > col("rows_rejected"))
        self._found.checked.append("that no file has more rejects than the ledger says")
        for path, has, wanted in (
            both.select("path", "kept", "rows_rejected").orderBy("path").collect()
        ):
            yield Finding(
                "extra_rejects", path, f"{counted(has, 'reject')}; the ledger says {wanted:,}"
            )

    def _of_files(self, records: Records, latest: DataFrame, rows: DataFrame) -> Iterator[Finding]:
        since = (records.ledger.job_state or {}).get(LINEAGE_KEY)
        if since is None or SOURCE_FILE.name not in rows.columns:
            self._found.not_checked.append("each file's rows, which needs destination.lineage")
            return
        since = max(since, _accepted(records)["batch"] + 1)
        is_older = (col("batch") < since) | col("reason").eqNullSafe(UNTRACED)
        paths = latest.groupBy("path").agg(
            sql.sum("rows_loaded").alias("wanted"),
            sql.max(is_older & (col("rows_loaded") > 0)).alias("is_untraced"),
            sql.max(self._scope.spanning(col("modified_at"))).alias("is_in_scope"),
        )
        others = records.tables.ledger.rows().where(col("job") != records.ledger.job)
        paths = paths.where(col("is_in_scope") & ~col("is_untraced"))
        paths = paths.join(others.select("path"), "path", "left_anti")
        counts = rows.groupBy(col(SOURCE_FILE.name).alias("path")).agg(sql.count("*").alias("has"))
        both = (
            paths.join(counts, "path", "left").fillna(0, "has").where(col("has") != col("wanted"))
        )
        self._found.checked.append("the number of rows of each file that loaded with lineage")
        for path, has, wanted in both.select("path", "has", "wanted").orderBy("path").collect():
            yield _miscount(path, has, wanted)

    def _of_total(self, records: Records, rows: DataFrame) -> list[Finding]:
        if not self._scope.is_whole:
            self._found.not_checked.append("the table's total, as only some files were named")
            return []
        table, latest = records.tables.destination, records.ledger.entries().latest(everything)
        loaded, has = latest.agg(sql.sum("rows_loaded")).collect()[0][0] or 0, rows.count()
        wanted = loaded + _accepted(records)["rows"]
        is_only_writer = (
            CREATED_KEY in table.properties()
            and set(table.marked_jobs()) <= {records.ledger.job}
            and not self._found.unverified_files
        )
        if is_only_writer:
            self._found.checked.append("the table's number of rows")
        else:
            self._found.checked.append("that the table, which others fed too, has enough rows")
        is_wrong = has < wanted or (is_only_writer and has > wanted)
        return [_miscount(None, has, wanted)] if is_wrong else []


def _accepted(records: Records) -> dict[str, int]:
    return dict((records.ledger.job_state or {}).get(ACCEPTED_KEY, {"batch": 0, "rows": 0}))


def _miscount(path: str | None, has: int, wanted: int) -> Finding:
    kind = "missing_rows" if has < wanted else "extra_rows"
    return Finding(kind, path, f"{counted(has, 'row')} in the table; the ledger says {wanted:,}")
