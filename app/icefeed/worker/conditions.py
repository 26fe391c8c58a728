"""Decides on the worker which records become rows: `where`, deletes, checks and limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from icefeed.conditions.expressions import Expression, Not
from icefeed.schema.causes import BadRow
from icefeed.schema.types import Struct, arrow_schema, plain_arrow
from icefeed.worker.positions import IS_DELETE
from icefeed.worker.receipts import PieceReceipt, add_counts

BATCH = "batch"
"""The qualifier of a record's columns."""
_Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Check:
    """Tests each row against a condition of `transform.checks`.

    A row breaks the check if the condition is false, but not if it is unknown.
    """

    name: str
    condition: Expression
    otherwise: str


@dataclass(frozen=True)
class RowLimit:
    """Something that the table or the merge cannot take, and the reject that it makes."""

    is_broken: Expression
    field: str
    reason: str
    code: str
    spares_deletes: bool = False


@dataclass(frozen=True)
class Verdict:
    """What becomes of each of some records: it is kept, filtered out or rejected."""

    is_kept: _Flags
    is_filtered: _Flags
    causes: Mapping[int, BadRow]
    """Why the others are rejected, by their indexes."""
    is_delete: _Flags
    warnings: Mapping[str, _Flags]
    """For each check that only warns, the kept records that break it."""
    stops: Mapping[str, _Flags]
    """For each check that stops the job, the records that break it."""

    def count(self, receipt: PieceReceipt, records: slice = slice(None)) -> None:
        """Adds to a piece's receipt what its rows and rejects do not show of these records."""
        receipt.rows_filtered += int(self.is_filtered[records].sum())
        add_counts(receipt.warnings, _breaches_by_check(self.warnings, records))
        add_counts(receipt.stops, _breaches_by_check(self.stops, records))


def _breaches_by_check(checks: Mapping[str, _Flags], records: slice) -> dict[str, int]:
    """Counts how many of these records break each check."""
    return {name: int(is_broken[records].sum()) for name, is_broken in checks.items()}


@dataclass(frozen=True)
class RowConditions:
    """All that stands between a batch's records and the direct writer, or the merge."""

    columns: Struct
    """The columns of the rows that come out."""
    is_keyed: bool = False
    """Whether the rows go to a merge, and so have IS_DELETE after those columns."""
    where: Expression | None = None
    delete_when: Expression | None = None
    checks: tuple[Check, ...] = ()
    limits: tuple[RowLimit, ...] = ()
    undecided: tuple[RowLimit, ...] = ()
    """They reject the records for which `where` or `delete_when` has no answer."""

    @cached_property
    def output_schema(self) -> pa.Schema:
        """The plain Arrow schema of the rows that come out."""
        schema = pa.schema(plain_arrow(self.columns))
        return schema.append(pa.field(IS_DELETE, pa.bool_())) if self.is_keyed else schema

    def judge(self, records: pa.RecordBatch) -> Verdict:
        """Applies `where`, `delete_when`, the checks and the limits, in that order.

        A record is rejected for the first check or limit that it breaks. A delete breaks no check.
        """
        sources = {BATCH: records}
        is_wanted = self.where.is_true(sources) if self.where else np.ones(len(records), bool)
        is_delete = np.zeros(len(records), bool)
        if self.delete_when:
            is_delete = self.delete_when.is_true(sources)
        is_kept = is_wanted.copy()
        causes: dict[int, BadRow] = {}

        def reject(is_broken: _Flags, cause: BadRow) -> None:
            indexes = np.flatnonzero(is_broken & is_kept)
            causes.update(dict.fromkeys(indexes.tolist(), cause))
            is_kept[indexes] = False

        for limit in self.undecided:
            reject(limit.is_broken.is_true(sources), BadRow(limit.field, limit.reason, limit.code))
        is_checked = is_kept & ~is_delete
        warnings = {}
        stops = {}
        for check in self.checks:
            is_broken = Not(check.condition).is_true(sources) & is_checked
            if check.otherwise == "warn":
                warnings[check.name] = is_broken
            elif check.otherwise == "fail":
                stops[check.name] = is_broken
            else:
                reject(is_broken, BadRow(None, f"it breaks the check {check.name}", check.name))
        for limit in self.limits:
            is_broken = limit.is_broken.is_true(sources)
            if limit.spares_deletes:
                is_broken &= ~is_delete
            reject(is_broken, BadRow(limit.field, limit.reason, limit.code))
        warnings = {name: is_broken & is_kept for name, is_broken in warnings.items()}
        return Verdict(is_kept, ~is_wanted, causes, is_delete, warnings, stops)

    def rows(self, records: pa.RecordBatch, verdict: Verdict) -> pa.RecordBatch:
        """Returns the rows of the records that are kept. An append's have the table's field ids."""
        rows = records.select([field.name for field in self.columns.fields])
        if self.is_keyed:
            rows = rows.append_column(IS_DELETE, pa.array(verdict.is_delete))
        if not verdict.is_kept.all():
            rows = rows.filter(verdict.is_kept)
        if self.is_keyed:
            return rows.cast(self.output_schema)
        return pa.RecordBatch.from_arrays(rows.columns, schema=arrow_schema(self.columns))
