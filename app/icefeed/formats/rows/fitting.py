"""Fits chunks to the schema, and deals with what is left as `new_fields` and `bad_rows` say.

A chunk is conformed a column at a time. Only rows that need rescuing, or that may ask for new
columns, are looked at again one by one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.formats.changes.deletes import ChangeConformer
from icefeed.formats.plan import CELL_FORMATS, Chunk, Findings, ReadPlan, Record, Reject
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.conform import Conformer, NeedsRows
from icefeed.schema.growth import wanted_by_records
from icefeed.schema.infer import merged_struct
from icefeed.schema.json_text import json_text
from icefeed.schema.records import Shaper, mark_absent, shaped_arrow_type
from icefeed.schema.rescue import RESCUED, WHOLE_RECORD_KEY, Rescuer
from icefeed.storage.files import storable

_NEVER_RESCUED = (RejectCode.UNKNOWN_FIELD, RejectCode.NOT_A_ROW)


@dataclass
class Part:
    rows: pa.RecordBatch
    rejects: list[Reject]
    record: Callable[[int], Record] | None
    """The original of one of the rows."""
    rescued: int = 0
    """Rows that are loaded in spite of a bad value."""
    unreadable: list[Reject] = field(default_factory=list)
    """Those of them of which nothing but the text could be kept."""
    member: str | None = None
    header: bytes | None = None
    positions: Sequence[int] = ()
    """Of the rows, in their batch's load order."""


@dataclass
class _Shaped:
    position: int
    """In the chunk; past its end for a record that was refused."""
    values: dict[str, Any]
    rest: Any = None
    is_bad: bool = False
    unreadable: Reject | None = None


class Fitter:
    def __init__(
        self, plan: ReadPlan, constants: Mapping[str, str | None], found: Findings
    ) -> None:
        self._schema = plan.read_schema
        self._policy = policy = plan.policy
        self._constants = constants
        self._found = found
        unknown = found.unknown_fields
        has_cells = plan.options.format in CELL_FORMATS
        self._grows = policy.new_fields == "add" or bool(policy.awaited)
        conformer: Callable[..., Conformer] = Conformer
        if plan.options.deletes:
            conformer = partial(ChangeConformer, plan.options.deletes)
        self._by_columns = conformer(
            plan.zone, unknown, policy.new_fields != "ignore", has_cells, policy.awaited
        )
        self._settled = conformer(plan.zone, unknown, refuses_unknown=False)
        self._shaper = Shaper(unknown, refuses_unknown=policy.new_fields == "reject")
        self._rescuer = Rescuer(
            self._shaper, plan.zone, policy.new_fields == "rescue", policy.bad_rows == "rescue"
        )

    def fitted(self, chunk: Chunk) -> Part:
        part = self._fitted(chunk)
        for conformer in (self._by_columns, self._settled):
            while conformer.cut:
                self._found.note_times_cut(conformer.cut.popitem()[0])
        return part

    def _fitted(self, chunk: Chunk) -> Part:
        if chunk.batch is None:
            return self._by_rows(chunk, range(chunk.length))[0]
        try:
            result = self._by_columns.conform(chunk.batch, self._schema, self._given(chunk.length))
        except NeedsRows:
            return self._by_rows(chunk, range(chunk.length))[0]
        causes = sorted(result.causes)
        fitting = cache(lambda: np.setdiff1d(np.arange(chunk.length), causes).tolist())
        is_final = not self._policy.rescues and not self._grows
        if is_final or not (causes or chunk.refused):
            rejects = [Reject(chunk.record(p), result.causes[p]) for p in causes]
            return Part(result.rows, chunk.refused + rejects, lambda r: chunk.record(fitting()[r]))
        part, redone = self._by_rows(chunk, causes)
        order = np.argsort([*fitting(), *redone], kind="stable")
        redone_record = part.record
        assert redone_record

        def record(row: int) -> Record:
            index, count = int(order[row]), len(fitting())
            return chunk.record(fitting()[index]) if index < count else redone_record(index - count)

        part.record = record
        part.rows = pa.concat_batches([result.rows, part.rows]).take(order)
        return part

    def _by_rows(self, chunk: Chunk, positions: Sequence[int]) -> tuple[Part, list[int]]:
        """Also returns the position of each row of the part."""
        shaped, refused = self._shaped(chunk, positions)
        rejects = []
        for position, reject in refused:
            if self._policy.bad_rows == "rescue" and reject.cause.code not in _NEVER_RESCUED:
                rest = {WHOLE_RECORD_KEY: reject.record.text.decode(errors="backslashreplace")}
                shaped.append(_Shaped(position, {}, rest, is_bad=True, unreadable=reject))
            else:
                rejects.append(reject)
        shaped.sort(key=lambda row: row.position)

        records = [row.values for row in shaped]
        if self._schema.reads_defaults:
            from_path = dict.fromkeys(self._constants)
            records = [mark_absent(from_path | record, self._schema) for record in records]
        values = pa.array(records, shaped_arrow_type(self._schema))
        given = self._given(len(shaped))
        if self._policy.rescues:
            rests = [row.rest and storable(json_text(row.rest)) for row in shaped]
            given[RESCUED.name] = pa.array(rests, pa.string())
        batch = pa.RecordBatch.from_struct_array(values)
        result = self._settled.conform(batch, self._schema.after_shaping, given)
        for index, cause in result.causes.items():
            row = shaped[index]
            rejects.append(row.unreadable or Reject(chunk.record(row.position), cause))
        kept = [row for index, row in enumerate(shaped) if index not in result.causes]
        unreadable = [row.unreadable for row in kept if row.unreadable]

        def record(index: int) -> Record:
            row = kept[index]
            return row.unreadable.record if row.unreadable else chunk.record(row.position)

        part = Part(result.rows, rejects, record, sum(row.is_bad for row in kept), unreadable)
        return part, [row.position for row in kept]

    def _shaped(
        self, chunk: Chunk, positions: Sequence[int]
    ) -> tuple[list[_Shaped], list[tuple[int, Reject]]]:
        shaped, records = [], []
        refused = [(chunk.length, reject) for reject in chunk.refused]
        for position in positions:
            try:
                records.append(chunk.values(position))
                shaped.append(self._row(position, records[-1]))
            except BadRow as cause:
                refused.append((position, Reject(chunk.record(position), cause)))
        if self._grows and records:
            found = self._found
            wanted = wanted_by_records(
                records, self._schema, found.own_schema is None, self._policy.names_zone
            )
            found.wanted = merged_struct(found.wanted, wanted) if found.wanted else wanted
        return shaped, refused

    def _row(self, position: int, record: dict[str, Any]) -> _Shaped:
        if self._policy.rescues:
            values, rest = self._rescuer.row(record, self._schema)
            if rest and values.get(RESCUED.name):  # The record's own must not hide ours.
                rest, values[RESCUED.name] = {RESCUED.name: values[RESCUED.name], **rest}, None
            row = _Shaped(position, values, rest, self._rescuer.found_unfit)
        else:
            row = _Shaped(position, self._shaper.row(record, self._schema, ""))
        if not row.values:
            raise BadRow(None, "the record has none of the schema's fields", RejectCode.NO_FIELDS)
        return row

    def _given(self, length: int) -> dict[str, pa.Array]:
        return {
            name: pa.repeat(pa.scalar(text, pa.string()), length)
            for name, text in self._constants.items()
        }
