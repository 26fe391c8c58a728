"""Holds the source, the ledger and the tables against each other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.losses import Losses
from icefeed.commands.status import Finding, OutcomeGroup, outcomes_of, set_aside
from icefeed.commands.survey import Records, Scope, Survey
from icefeed.commands.wording import shown
from icefeed.errors import IcefeedError
from icefeed.feed.archive import Archive
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Plan
from icefeed.ledger.entries import IS_LEFT_OUT, REBUILD, UNTRACED, is_one_of, latest, present, total
from icefeed.ledger.keys import key_of
from icefeed.ledger.lineage import row_groups, rows_of_job
from icefeed.ledger.reader import read
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.ledger.state import Accepted
from icefeed.logs import counted
from icefeed.schema.own_columns import SOURCE_FILE
from icefeed.schema.text import moment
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
            files = survey.retry.call(lambda: survey.unrecorded(self._scope))
        except IcefeedError as error:
            if not survey.source.selection.is_guessing:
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
        named = self._survey.named(records, self._scope)
        rows = entries.rows(named)
        in_scope = present(rows).filter(self._scope.spanning("modified_at"))
        found.outcomes = outcomes_of(in_scope)
        found.unverified_files = sum(
            g.files for g in found.outcomes if g.outcome == Outcome.ADOPTED
        )
        found.set_aside = set_aside(entries.collected(in_scope.filter(IS_LEFT_OUT)))
        found.differences += self._of_rejects(records, in_scope)
        found.differences += Losses(self._survey, records, named).findings()
        settings = self._survey.settings
        if records.ledger.state.archives or settings.source.after_load.action == "delete":
            self._check_cleared(records, in_scope.filter(is_one_of("outcome", Outcome.LOADED)))
        if settings.destination.is_keyed or settings.transform.sql:
            found.not_checked.append(
                "the table's rows, as a merge or transform.sql changes their number"
            )
            return
        rows = latest(rows)
        found.differences += list(self._of_files(records, rows)) or self._of_total(records, rows)

    def _check_cleared(self, records: Records, rows: pa.Table) -> None:
        """A file that is gone is no difference, but it can never be reloaded."""
        source, found = self._survey.source, self._found
        if source.selection.is_guessing:
            return
        there = {file.url for file in source.selection.files(source.store)}
        left = [e for e in records.ledger.entries().collected(rows) if e.file.url not in there]
        archive = Archive(source.store, records.ledger)
        moved = archive.listed(left)
        if moved:
            places = " and ".join(archive.folders)
            found.checked.append(f"that {places} has the {counted(len(moved), 'moved file')}")
        if gone := [entry.file.url for entry in left if entry.file not in moved]:
            files = counted(len(gone), "loaded file")
            found.not_checked.append(f"{files} that no reload can find, such as {gone[0]}: gone")

    def _of_rejects(self, records: Records, rows: pa.Table) -> Iterator[Finding]:
        """Only too many are a difference: rejects may be deleted."""
        kept = Counter[tuple[int, str]]()
        columns = [REJECTS_SCHEMA.by_name[name] for name in ("batch", "path", "version")]
        # A history keeps the rejects of its older snapshots, and their entries count none.
        replaced = rows.filter(
            is_one_of("outcome", Outcome.REPLACED) & is_one_of("action", REBUILD)
        )
        uncounted = set(replaced["version_key"].to_pylist())
        for page in records.tables.rejects.scan(
            columns, {"job": [records.ledger.job], "kind": ["row"]}
        ):
            for row in page.group_by(page.column_names).aggregate([([], "count_all")]).to_pylist():
                if row["version"] is None or key_of(row["version"]) not in uncounted:
                    kept[row["batch"], row["path"]] += row["count_all"]
        self._found.checked.append("that no file has more rejects than the ledger says")
        batches = pa.array({batch for batch, _ in kept}, pa.int64())
        both = _with_paths(records, rows.filter(pc.field("batch").isin(batches)))
        allowed = both.group_by(["batch", "path"]).aggregate([("rows_rejected", "sum")])
        for batch, path, wanted in (row.values() for row in allowed.sort_by("path").to_pylist()):
            if (has := kept[batch, path]) > wanted:
                yield Finding(
                    "extra_rejects", path, f"{counted(has, 'reject')}; the ledger says {wanted:,}"
                )

    def _of_files(self, records: Records, rows: pa.Table) -> Iterator[Finding]:
        state, table = records.ledger.state, records.tables.destination
        if state.lineage_since_batch is None or SOURCE_FILE.name not in table.info().schema.by_name:
            self._found.not_checked.append("each file's rows, which needs destination.lineage")
            return
        since = max(state.lineage_since_batch, state.accepted.batch + 1)
        is_older = (pc.field("batch") < since) | is_one_of("reason", UNTRACED)
        rows = _with_paths(records, rows)
        paths = set(rows.filter(self._scope.spanning("modified_at"))["path"].to_pylist())
        paths -= set(rows.filter(is_older & (pc.field("rows_loaded") > 0))["path"].to_pylist())
        self._found.checked.append("the number of rows of each file that loaded with lineage")
        counts = table.row_counts(SOURCE_FILE) | _own_rows_of_shared_files(records, paths)
        loaded = rows.group_by("path").aggregate([("rows_loaded", "sum")])
        for path, wanted in (row.values() for row in loaded.sort_by("path").to_pylist()):
            if path in paths and (has := counts.get(path, 0)) not in (wanted, None):
                yield _miscount(path, has, wanted)

    def _of_total(self, records: Records, rows: pa.Table) -> list[Finding]:
        if not self._scope.is_whole:
            self._found.not_checked.append("the table's total, as only some files were named")
            return []
        table = records.tables.destination
        has = table.row_counts()[None]
        wanted = total(rows, "rows_loaded") + records.ledger.state.accepted.rows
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


def accept_row_count(feed: OpenFeed) -> int:
    """Records by how many rows the table differs from the ledger, and returns that number.

    This is `verify --accept`, for a difference that is intended, as after a user's DELETE.
    """
    ledger = feed.ledger

    def plan() -> Plan:
        loaded = total(latest(ledger.entries().rows()), "rows_loaded")
        difference = feed.tables.destination.row_counts()[None] - loaded
        state = replace(feed.recorder.state(), accepted=Accepted(ledger.last_batch, difference))
        return Plan.recording("accept", [], state, is_owed=True)

    feed.commit(plan)
    return ledger.state.accepted.rows


def _own_rows_of_shared_files(records: Records, paths: set[str]) -> dict[str, int | None]:
    """This job's rows of the files that other jobs have loaded too; None where that is unknown."""
    job = records.ledger.job
    jobs = read(records.tables.ledger, LEDGER_SCHEMA, ("job", "path"), {})
    shared = paths.intersection(jobs.filter(pc.field("job") != job)["path"].to_pylist())
    groups = row_groups(records.tables, shared)
    return {path: rows_of_job(groups.get(path, ()), job) for path in shared}


def _with_paths(records: Records, rows: pa.Table) -> pa.Table:
    paths = records.ledger.reader.rows(("path_key", "path"), batch=set(rows["batch"].to_pylist()))
    return rows.append_column(
        "path", paths["path"].take(pc.index_in(rows["path_key"], paths["path_key"]))
    )


def _miscount(path: str | None, has: int, wanted: int) -> Finding:
    kind = "missing_rows" if has < wanted else "extra_rows"
    return Finding(kind, path, f"{counted(has, 'row')} in the table; the ledger says {wanted:,}")
