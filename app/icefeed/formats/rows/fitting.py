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
from icefeed.schema.conform import Conformed, Conformer, NeedsRows
from icefeed.schema.growth import wanted_by_records
from icefeed.schema.json_text import json_text
from icefeed.schema.own_columns import CHANGE_OP
from icefeed.schema.records import Shaper, mark_absent, shaped_arrow_type
from icefeed.schema.rescue import RESCUED, WHOLE_RECORD_KEY, Rescuer
from icefeed.storage.files import escape_surrogates

_NEVER_RESCUED = (RejectCode.UNKNOWN_FIELD, RejectCode.NOT_A_ROW)


@dataclass
class Part:
    """What became of one chunk: its rows, in the table's schema, and its rejects."""

    rows: pa.RecordBatch
    rejects: list[Reject]
    record: Callable[[int], Record] | None
    """Returns the original of the row at an index."""
    rescued: list[Record] = field(default_factory=list)
    """The records that gave a row in spite of a bad value. A later step may still reject them."""
    unreadable: list[Reject] = field(default_factory=list)
    """The rescued rows of which nothing but the text could be kept."""
    textless: set[Record] = field(default_factory=set)
    """The rejected records whose text must not be stored, as it has an erased value."""
    member: str | None = None
    header: bytes | None = None
    positions: Sequence[int] = ()
    """Each row's place in the order in which its batch loads."""


@dataclass
class _ShapedRow:
    position: int
    """Its place in the chunk. A record that the chunk had refused is past the end."""
    values: dict[str, Any]
    rest: Any = None
    """What goes into `_rescued_data`."""
    has_bad_value: bool = False
    unreadable: Reject | None = None
    """The reject that it would be, if only its text is rescued."""


class Fitter:
    """Fits the chunks of one member of a file. `constants` are the values that its path gives."""

    def __init__(
        self, plan: ReadPlan, constants: Mapping[str, str | None], findings: Findings
    ) -> None:
        self._schema = plan.read_schema
        self._policy = policy = plan.policy
        self._constants = constants
        self._findings = findings
        unknown = findings.unknown_fields
        new_conformer: Callable[..., Conformer] = Conformer
        # A schema that is still being inferred lacks the operation.
        if plan.options.deletes and self._schema.find(CHANGE_OP.name):
            new_conformer = partial(ChangeConformer, plan.options.deletes)
        self._conformer = new_conformer(
            plan.zone,
            unknown,
            refuses_unknown=policy.new_fields != "ignore",
            has_cells=plan.options.format in CELL_FORMATS,
            awaited=policy.awaited,
        )
        self._shaped_conformer = new_conformer(plan.zone, unknown, refuses_unknown=False)
        self._shaper = Shaper(unknown, refuses_unknown=policy.new_fields == "reject")
        self._rescuer = Rescuer(
            self._shaper,
            plan.zone,
            rescues_unknown=policy.new_fields == "rescue",
            rescues_bad_values=policy.bad_rows == "rescue",
        )

    def fitted(self, chunk: Chunk) -> Part:
        part = self._fit(chunk)
        for conformer in (self._conformer, self._shaped_conformer):
            for path in conformer.pop_cut_fields():
                self._findings.note_times_cut(path)
        return part

    def _fit(self, chunk: Chunk) -> Part:
        result = self._conform_columns(chunk)
        if result is None:
            part, _ = self._fit_by_rows(chunk, range(chunk.length))
            return part
        failed = sorted(result.causes)

        @cache
        def passed() -> Any:
            return np.setdiff1d(np.arange(chunk.length), failed).tolist()

        may_recover = self._policy.rescues or self._policy.adds_fields
        if not (may_recover and (failed or chunk.refused)):
            rejects = [Reject(chunk.record(at), result.causes[at]) for at in failed]
            return Part(result.rows, chunk.refused + rejects, lambda at: chunk.record(passed()[at]))

        # The rows that failed are tried again one by one, and put back in their places.
        part, recovered = self._fit_by_rows(chunk, failed)
        order = np.argsort([*passed(), *recovered], kind="stable")
        recovered_record = part.record
        assert recovered_record

        def record(row: int) -> Record:
            index = int(order[row])
            if index < len(passed()):
                return chunk.record(passed()[index])
            return recovered_record(index - len(passed()))

        part.record = record
        part.rows = pa.concat_batches([result.rows, part.rows]).take(order)
        return part

    def _conform_columns(self, chunk: Chunk) -> Conformed | None:
        """Conforms the chunk's batch. Returns None if the rows must be taken one at a time."""
        if chunk.batch is None:
            return None
        given = self._constant_columns(chunk.length)
        try:
            return self._conformer.conform(chunk.batch, self._schema, given)
        except NeedsRows:
            return None

    def _fit_by_rows(self, chunk: Chunk, positions: Sequence[int]) -> tuple[Part, list[int]]:
        """Fits the rows at these positions one by one, and deals with the chunk's refused records.

        Returns the part, and the position in the chunk of each of its rows.
        """
        shaped, refused = self._shape_rows(chunk, positions)
        rejects = []
        for position, reject in refused:
            if self._policy.bad_rows == "rescue" and reject.cause.code not in _NEVER_RESCUED:
                rest = {WHOLE_RECORD_KEY: reject.record.text.decode(errors="backslashreplace")}
                shaped.append(_ShapedRow(position, {}, rest, has_bad_value=True, unreadable=reject))
            else:
                rejects.append(reject)
        shaped.sort(key=lambda row: row.position)

        result = self._conform_shaped(shaped)
        for index, cause in result.causes.items():
            row = shaped[index]
            rejects.append(row.unreadable or Reject(chunk.record(row.position), cause))
        kept = [row for index, row in enumerate(shaped) if index not in result.causes]
        unreadable = [row.unreadable for row in kept if row.unreadable]

        def record(index: int) -> Record:
            row = kept[index]
            return row.unreadable.record if row.unreadable else chunk.record(row.position)

        rescued = [record(index) for index, row in enumerate(kept) if row.has_bad_value]
        part = Part(result.rows, rejects, record, rescued=rescued, unreadable=unreadable)
        return part, [row.position for row in kept]

    def _conform_shaped(self, shaped: list[_ShapedRow]) -> Conformed:
        records = [row.values for row in shaped]
        if self._schema.reads_defaults:
            from_path = dict.fromkeys(self._constants)
            records = [mark_absent(from_path | record, self._schema) for record in records]
        values = pa.array(records, shaped_arrow_type(self._schema))
        given = self._constant_columns(len(shaped))
        if self._policy.rescues:
            rests = [row.rest and escape_surrogates(json_text(row.rest)) for row in shaped]
            given[RESCUED.name] = pa.array(rests, pa.string())
        batch = pa.RecordBatch.from_struct_array(values)
        return self._shaped_conformer.conform(batch, self._schema.after_shaping, given)

    def _shape_rows(
        self, chunk: Chunk, positions: Sequence[int]
    ) -> tuple[list[_ShapedRow], list[tuple[int, Reject]]]:
        """Returns the rows that could be shaped, and the other records with their positions.

        If the policy adds fields, it also notes which ones these rows ask for.
        """
        shaped = []
        records = []
        refused = [(chunk.length, reject) for reject in chunk.refused]
        for position in positions:
            try:
                records.append(chunk.values(position))
                shaped.append(self._shape_row(position, records[-1]))
            except BadRow as cause:
                refused.append((position, Reject(chunk.record(position), cause)))
        if self._policy.adds_fields and records:
            wanted = wanted_by_records(
                records,
                self._schema,
                with_new=self._findings.stated_schema is None,  # Else its schema has named them.
                names_zone=self._policy.names_zone,
            )
            self._findings.add_wanted(wanted)
        return shaped, refused

    def _shape_row(self, position: int, record: dict[str, Any]) -> _ShapedRow:
        if self._policy.rescues:
            values, rest = self._rescuer.row(record, self._schema)
            if rest and values.get(RESCUED.name):  # The record's own must not hide this.
                rest = {RESCUED.name: values[RESCUED.name], **rest}
                values[RESCUED.name] = None
            row = _ShapedRow(position, values, rest, has_bad_value=self._rescuer.found_bad_value)
        else:
            row = _ShapedRow(position, self._shaper.row(record, self._schema, ""))
        if not row.values:
            raise BadRow(None, "the record has none of the schema's fields", RejectCode.NO_FIELDS)
        return row

    def _constant_columns(self, length: int) -> dict[str, pa.Array]:
        return {
            name: pa.repeat(pa.scalar(text, pa.string()), length)
            for name, text in self._constants.items()
        }
