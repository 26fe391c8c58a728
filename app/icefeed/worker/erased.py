"""Keeps the records of erased values out of a load. `icefeed erase` judges by the same rules.

A record is erased only if its column has such a value. If the column is null or cannot be read, and
the text has a value, the record is kept as a reject without its text.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import pyarrow as pa

from icefeed.conditions.expressions import And, ColumnValue, Expression, Not, Or, Sources, Values
from icefeed.errors import BrokenFile
from icefeed.formats.plan import Detected, Findings, ReadPlan, Record
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.fitting import Part
from icefeed.formats.rows.stored_rejects import StoredRejects
from icefeed.schema.erased import ErasedValues, as_texts, have_hashes, values_at
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import Field, Scalar, Struct
from icefeed.storage.files import SourceFile
from icefeed.worker.conditions import BATCH, RowConditions
from icefeed.worker.positions import leave_out
from icefeed.worker.receipts import PieceReceipt


class Relation(Enum):
    """What a rejected record has to do with some erased values."""

    NONE = auto()
    ERASED = auto()
    MENTIONS = auto()
    """Its column has another value, but its text names an erased one."""
    UNPROVEN = auto()
    """It may be the erased person's or another's, so it stays without its text."""
    UNREAD = auto()
    """Its column cannot be read, and its text has a value that is too common to tell by."""


@dataclass(frozen=True)
class _IsErased(Expression):
    column: ColumnValue
    values: ErasedValues

    def evaluate(self, sources: Sources) -> Values:
        column = self.column.evaluate(sources)
        return pa.array(have_hashes(column, self.values.salt, self.values.hashes))


def filtering(
    conditions: RowConditions, values: ErasedValues, keeps_deletes: bool
) -> RowConditions:
    """Returns the conditions with a `where` that also leaves out the records of these values."""
    path = scalar_path(conditions.columns, values.column)
    if path is None:
        return conditions
    column = ColumnValue(BATCH, tuple(field.name for field in path))
    is_wanted: Expression = Not(_IsErased(column, values))
    if keeps_deletes and conditions.delete_when:
        is_wanted = Or((is_wanted, conditions.delete_when))
    where = And((conditions.where, is_wanted)) if conditions.where else is_wanted
    return replace(conditions, where=where)


def scalar_path(schema: Struct, column: str) -> tuple[Field, ...] | None:
    """Returns the fields that lead to a column of single values, if the schema has that."""
    path = schema.path_to(column)
    return path if path and isinstance(path[-1].type, Scalar) else None


def plan_for_column(plan: ReadPlan, values: ErasedValues) -> ReadPlan:
    """Returns a plan that rejects a record only if the column of these values cannot be read."""
    path = scalar_path(plan.read_schema, values.column)
    return replace(plan, transform=None).for_keys([path[0].name] if path else [])


def drop_erased_rescues(part: Part, plan: ReadPlan, receipt: PieceReceipt) -> None:
    """Filters out the rows that have an erased value in `_rescued_data`, in place of its column.

    A record that could not be read at all is rejected instead of rescued, if it may be of a value.
    """
    if not (plan.policy.erased and RESCUED.name in part.rows.column_names):
        return
    assert part.record
    erased = plan.policy.erased
    unproven = {
        reject.record: reject.cause
        for reject in part.unreadable
        if any(relation_of(v, reject.record.text, set()) == Relation.UNPROVEN for v in erased)
    }
    is_kept = np.ones(len(part.rows), bool)
    filtered = set()
    causes = {}
    for row, text in enumerate(part.rows[RESCUED.name].to_pylist()):
        if text and any(values.are_rescued_in(text) for values in erased):
            is_kept[row] = False
            filtered.add(part.record(row))
        elif text and unproven and part.record(row) in unproven:
            is_kept[row] = False
            causes[row] = unproven[part.record(row)]
    part.rescued = [record for record in part.rescued if record not in filtered]
    receipt.rows_filtered += int((~is_kept).sum()) - len(causes)
    leave_out(part, is_kept, causes)
    part.rows = part.rows.filter(is_kept)


def drop_erased_rejects(part: Part, plan: ReadPlan, receipt: PieceReceipt) -> None:
    """Takes the erased records out of a part's rejects, and marks those that lose their text."""
    if not (plan.policy.erased and part.rejects):
        return
    detected = _how_it_was_read(part, receipt)
    for values in plan.policy.erased:
        stored = StoredRejects(part.member, part.header, detected, part.rejects)
        relations = judge_rejects(values, plan, receipt.piece.file, stored)
        pairs = list(zip(part.rejects, relations, strict=True))
        part.textless |= {
            reject.record for reject, relation in pairs if relation == Relation.UNPROVEN
        }
        part.rejects = [reject for reject, relation in pairs if relation != Relation.ERASED]
        receipt.rows_filtered += relations.count(Relation.ERASED)


def _how_it_was_read(part: Part, receipt: PieceReceipt) -> Detected | None:
    """Returns what was detected of a part's file. In a retry, only the ledger knows that."""
    for stored in receipt.piece.stored:
        if stored.member == part.member:
            return stored.detected
    return receipt.findings.detected.get(part.member or "", {})


def judge_rejects(
    values: ErasedValues, plan: ReadPlan, file: SourceFile, stored: StoredRejects
) -> list[Relation]:
    """Reads rejects again for the one column, and returns how each relates to the values."""
    owners: dict[Record, set[str]] = {}
    for record, text in _column_texts(values, plan, Piece(file, stored=(stored,))):
        owners.setdefault(Record(record.line, record.text), set()).add(text)
    records = (Record(reject.record.line, reject.record.text) for reject in stored.rejects)
    return [relation_of(values, record.text, owners.get(record, set())) for record in records]


def relation_of(values: ErasedValues, record: bytes, owners: set[str]) -> Relation:
    """Judges a record by its column's values, if any could be read, and else by its text."""
    if any(map(values.has, owners)):
        return Relation.ERASED
    texts = {record.decode(encoding, errors="replace") for encoding in ("utf-8", "cp1252")}
    # A transform may make the value of one that differs from it in its case or its spaces.
    if any(map(values.fill_a_cell_of, owners)):
        return Relation.UNPROVEN
    if owners:
        return Relation.MENTIONS if any(map(values.are_named_in, texts)) else Relation.NONE
    if any(values.are_named_in(text) or values.fill_a_cell_of(text) for text in texts):
        return Relation.UNPROVEN
    if any(map(values.words_in, texts)):
        return Relation.UNREAD
    return Relation.NONE


def _column_texts(
    values: ErasedValues, plan: ReadPlan, piece: Piece
) -> Iterator[tuple[Record, str]]:
    """Yields those of a piece's stored rejects whose column can be read, each with its value."""
    plan = plan_for_column(plan, values)
    path = scalar_path(plan.schema, values.column)
    if path is None:
        return
    try:
        for part in Reader(plan).parts(piece, io.BytesIO(), Findings()):
            assert part.record
            for row, text in enumerate(as_texts(values_at(part.rows, path)).to_pylist()):
                if text:
                    yield part.record(row), text
    except BrokenFile:
        return  # The owners of the remaining ones stay unknown.
