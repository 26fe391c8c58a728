"""The one step that every format passes: Arrow in, Arrow of the table's schema out.

A value that cannot be stored without loss rejects its row. Nothing is nulled or cut to fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.columns import from_text
from icefeed.schema.records import Misfit, shaped, text_type
from icefeed.schema.types import STRING, Array, Field, Map, Scalar, Struct, children, joined

_Misfits = dict[int, Misfit]


@dataclass(frozen=True)
class Conformed:
    rows: pa.RecordBatch
    misfits: dict[int, Misfit]
    """By position in the input; the first fault of each row."""
    unknown_fields: set[str]


def conform(
    batch: pa.RecordBatch, schema: Struct, zone: tzinfo, constants: Mapping[str, str | None]
) -> Conformed:
    """`constants` fill top-level fields, in place of what the rows hold."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for name, text in constants.items():
        columns[name] = pa.repeat(pa.scalar(text, pa.string()), batch.num_rows)
    conformer = _Conformer(zone)
    arrays, misfits = conformer.fields(columns, batch.num_rows, schema, "")
    rows = pa.RecordBatch.from_arrays(arrays, schema=pa.schema([f.arrow for f in schema.fields]))
    if misfits:
        keep = np.ones(batch.num_rows, dtype=bool)
        keep[list(misfits)] = False
        rows = rows.filter(keep)
    return Conformed(rows, misfits, conformer.unknown)


class _Conformer:
    """Readers hand over columns under the schema's own spelling; any other name is unknown."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self.unknown: set[str] = set()

    def fields(
        self, columns: dict[str, pa.Array], length: int, struct: Struct, path: str
    ) -> tuple[list[pa.Array], _Misfits]:
        arrays = []
        misfits: _Misfits = {}
        for field in struct.fields:
            column = columns.pop(field.name, None) if field.fed else None
            array, found = self._field(
                pa.nulls(length) if column is None else column, field, joined(path, field.name)
            )
            arrays.append(array)
            misfits = found | misfits
        self.unknown.update(joined(path, name) for name in columns)
        return arrays, misfits

    def _field(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _Misfits]:
        misfits: _Misfits = {}
        if column.null_count == len(column):
            array = _nulls(field, len(column))
        elif isinstance(field.type, Scalar):
            array, misfits = self._scalars(column, field.type, field.arrow.type, path)
        else:
            array, misfits = self._nested(column, field, path)
        if (field.required or field.demanded) and array.null_count:
            missing = Misfit(path, "a value is required")
            misfits = dict.fromkeys(_positions(array.is_null()), missing) | misfits
            array = _without_nulls(array, field)
        return array, misfits

    def _scalars(
        self, column: pa.Array, scalar: Scalar, arrow_type: pa.DataType, path: str
    ) -> tuple[pa.Array, _Misfits]:
        if column.type == arrow_type and (scalar == STRING or arrow_type != pa.string()):
            return column, {}
        array, reasons = from_text(column.cast(pa.string()), scalar, self._zone)
        return array, {position: Misfit(path, reason) for position, reason in reasons.items()}

    def _nested(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _Misfits]:
        unparsed: _Misfits = {}
        if column.type == pa.string():
            column, unparsed = self._from_json_text(column, field, path)
        mask = column.is_null() if column.null_count else None
        if isinstance(field.type, Struct):
            columns = dict(zip(column.type.names, column.flatten(), strict=True))
            arrays, misfits = self.fields(columns, len(column), field.type, path)
            if mask is not None and misfits:  # A null struct owes no required field.
                for position in _positions(mask):
                    misfits.pop(position, None)
            array = pa.StructArray.from_arrays(arrays, type=field.arrow.type, mask=mask)
        else:
            array, misfits = self._repeated(column, field, path, mask)
        return array, misfits | unparsed

    def _repeated(
        self, column: pa.Array, field: Field, path: str, mask: pa.Array | None
    ) -> tuple[pa.Array, _Misfits]:
        offsets = column.offsets.to_numpy()
        items = column.values[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        sources = items.flatten() if isinstance(field.type, Map) else [items]
        arrays = []
        misfits: _Misfits = {}
        for source, child in zip(sources, children(field.type), strict=True):
            array, found = self._field(source, child, path)
            arrays.append(array)
            for position in sorted(found):
                row = int(np.searchsorted(offsets, position, side="right")) - 1
                misfits.setdefault(row, found[position])
        kind = pa.ListArray if isinstance(field.type, Array) else pa.MapArray
        return kind.from_arrays(offsets, *arrays, type=field.arrow.type, mask=mask), misfits

    def _from_json_text(
        self, column: pa.Array, field: Field, path: str
    ) -> tuple[pa.Array, _Misfits]:
        values = []
        misfits = {}
        for position, text in enumerate(column.to_pylist()):
            try:
                values.append(shaped(text, field.type, path, self.unknown))
            except Misfit as misfit:
                values.append(None)
                misfits[position] = misfit
        return pa.array(values, text_type(field.type)), misfits


def _positions(mask: pa.Array) -> list[int]:
    return list(pc.indices_nonzero(mask).to_pylist())


def _nulls(field: Field, length: int) -> pa.Array:
    if not isinstance(field.type, Struct):
        return pa.nulls(length, field.arrow.type)
    arrays = [
        _without_nulls(_nulls(child, length), child) if child.required else _nulls(child, length)
        for child in field.type.fields
    ]
    return pa.StructArray.from_arrays(arrays, type=field.arrow.type, mask=pa.repeat(True, length))


def _without_nulls(array: pa.Array, field: Field) -> pa.Array:
    """Parquet's writer refuses a null in a required column, even under a null parent.

    The stand-ins are never stored: their row is rejected, or their parent is null.
    """
    if isinstance(field.type, Struct):
        arrays = [array.field(index) for index in range(len(field.type.fields))]
        return pa.StructArray.from_arrays(arrays, type=field.arrow.type)
    # Without its validity bitmap, an array of nulls is one of zeros and empty values.
    zeros = pa.nulls(len(array), array.type)
    blank = pa.Array.from_buffers(
        array.type,
        len(array),
        [None, *zeros.buffers()[1 : array.type.num_buffers]],
        children=None if isinstance(field.type, Scalar) else [zeros.values],
    )
    return pc.if_else(array.is_valid(), array, blank)
