"""The one step that every format passes: Arrow in, Arrow of the table's schema out.

A value that cannot be stored without loss rejects its row. Nothing is nulled or cut to fit, but
for nanoseconds, which no table stores, in a field that is not `exact`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue, RejectCode, unknown_field_cause
from icefeed.schema.columns import convert_column
from icefeed.schema.json_text import CHECKED_JSON
from icefeed.schema.names import matched
from icefeed.schema.records import ABSENT, Shaper, mark_absent, shaped_arrow_type
from icefeed.schema.rules import rule_breaches
from icefeed.schema.text import Cell
from icefeed.schema.times import OUTSIDE_THE_YEARS
from icefeed.schema.typed import (
    as_text,
    is_bytes,
    outside_storable_years,
    plain_values,
    simplified,
    without,
)
from icefeed.schema.types import (
    BINARY,
    INSTANTS,
    STRING,
    TIMES,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    children,
    folded,
    joined,
    scalar_to_arrow,
)
from icefeed.schema.values import HAS_NANOSECONDS, with_rebuild_advice

_BadRows = dict[int, BadRow]
_SAFE_CASTS = {(pa.float32(), pa.float64())}
_KINDS = {Struct: pa.types.is_struct, Array: pa.types.is_list, Map: pa.types.is_map}


class NeedsRows(Exception):
    """Which column fills which field differs from row to row."""


@dataclass(frozen=True)
class Conformed:
    rows: pa.RecordBatch
    causes: dict[int, BadRow]
    """By position in the input; the first fault of each row."""


class Conformer:
    def __init__(
        self,
        zone: tzinfo,
        unknown: set[str],
        refuses_unknown: bool,
        has_cells: bool = False,
        awaited: Collection[str] = (),
    ) -> None:
        """The names of columns outside the schema are added to `unknown`.

        A value in such a column is a cause if `refuses_unknown`, or if its name is `awaited`.
        """
        self.cut: dict[str, pa.Array | None] = {}
        """The fields that lost nanoseconds, and in which rows; None inside an array or map."""
        self._zone = zone
        self._unknown = unknown
        self._refuses_unknown = refuses_unknown
        self._has_cells = has_cells
        self._awaited = awaited

    def conform(
        self, batch: pa.RecordBatch, schema: Struct, given: Mapping[str, pa.Array]
    ) -> Conformed:
        """`given` fill top-level fields by name, where the rows have no value."""
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        arrays, causes = self._fields(columns, batch.num_rows, schema, "", given)
        rows = pa.RecordBatch.from_arrays(
            arrays, schema=pa.schema([f.arrow for f in schema.fields])
        )
        if causes:
            keep = np.ones(batch.num_rows, dtype=bool)
            keep[list(causes)] = False
            rows = rows.filter(keep)
        return Conformed(rows, causes)

    def _fields(
        self,
        columns: dict[str, pa.Array],
        length: int,
        struct: Struct,
        path: str,
        given: Mapping[str, pa.Array],
    ) -> tuple[list[pa.Array], _BadRows]:
        if any("." in s and s not in columns for f in struct.with_sources for s in f.sources):
            raise NeedsRows
        try:
            known, rest = matched(columns, struct, path)
        except BadRow as two_spellings:
            raise NeedsRows from two_spellings
        causes: _BadRows = {}
        for name, column in rest.items():
            self._unknown.add(joined(path, name))
            if self._refuses_unknown or folded(joined(path, name)) in self._awaited:
                strays = dict.fromkeys(
                    _positions(column.is_valid()), unknown_field_cause(joined(path, name))
                )
                causes = strays | causes
        known |= {name: _filled(known.get(name), values) for name, values in given.items()}
        arrays = []
        for field in struct.fields:
            if (column := known.get(field.name)) is None:
                column = pa.nulls(length) if field.default is None else pa.repeat(ABSENT, length)
            array, found = self._field(column, field, joined(path, field.name))
            arrays.append(array)
            causes = found | causes
        return arrays, causes

    def _field(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _BadRows]:
        causes: _BadRows = {}
        is_absent = None
        if field.default is not None and column.type == pa.string():
            is_absent = pc.equal(column, ABSENT).fill_null(False)
            column = pc.if_else(is_absent, None, column)
        column = without(column, field.null_values) if field.null_values else column
        if column.null_count == len(column):
            array = _nulls(field, len(column))
        else:
            array, causes = self._values(simplified(column), field, path)
            if field.rules and isinstance(field.type, Scalar):
                causes = rule_breaches(array, field, self._zone, path) | causes
        if is_absent is not None:
            array = pc.if_else(is_absent, pa.scalar(field.default, array.type), array)
        if (field.required or field.demanded) and array.null_count:
            missing = BadRow(path, "a value is required", RejectCode.REQUIRED)
            causes = dict.fromkeys(_positions(array.is_null()), missing) | causes
            array = _without_nulls(array, field)
        return array, causes

    def _values(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _BadRows]:
        type_, kind = field.type, column.type
        if kind == CHECKED_JSON and field.as_json:
            return column.flatten()[0], {}
        if not isinstance(type_, Scalar):
            if _KINDS[type(type_)](kind):
                try:
                    return self._nested(column, field, path)
                except NeedsRows:
                    return self._by_rows(column, field, path)
        elif not field.as_json and not pa.types.is_nested(kind):
            if (pa.types.is_timestamp(kind) or pa.types.is_date32(kind)) and type_.name in TIMES:
                column, causes = self._storable_moments(column, type_, field.exact, path)
                array, others = self._scalars(column, type_, None, field.exact, path)
                return array, others | causes
            if not is_bytes(column):
                return self._scalars(column, type_, field.format, field.exact, path)
            if kind == pa.binary() and type_ == BINARY:
                return column, {}
        return self._by_rows(column, field, path)

    def _scalars(
        self, column: pa.Array, type_: Scalar, format_: str | None, exact: bool, path: str
    ) -> tuple[pa.Array, _BadRows]:
        if (array := self._cast(column, type_)) is not None:
            return array, {}
        if type_ == STRING:
            return as_text(column), {}
        converted = convert_column(as_text(column), type_, self._zone, format_, path, exact)
        if converted.cut is not None:
            self.cut[path] = converted.cut
        return converted.array, converted.causes

    def _storable_moments(
        self, column: pa.Array, type_: Scalar, exact: bool, path: str
    ) -> tuple[pa.Array, _BadRows]:
        if (is_far := outside_storable_years(column)) is not None:
            return _refused(
                column, is_far, BadValue(OUTSIDE_THE_YEARS, RejectCode.OUT_OF_RANGE), path
            )
        if type_.name in INSTANTS and getattr(column.type, "unit", None) == "ns":
            micros, rest = np.divmod(column.view(pa.int64()).fill_null(0).to_numpy(), 1000)
            if rest.any() and exact:
                too_fine = with_rebuild_advice(BadValue(HAS_NANOSECONDS, RejectCode.INEXACT), type_)
                return _refused(column, pa.array(rest > 0), too_fine, path)
            if rest.any():
                self.cut[path] = pa.array(rest > 0)
            is_null = column.is_null().to_numpy(zero_copy_only=False)
            return pa.array(micros, pa.timestamp("us", column.type.tz), mask=is_null), {}
        return column, {}

    def _cast(self, column: pa.Array, scalar: Scalar) -> pa.Array | None:
        """Where Arrow's cast is known to lose nothing or to refuse. The rest goes by its text."""
        kind, target = column.type, scalar_to_arrow(scalar)
        if kind == target and not pa.types.is_decimal(kind):
            return column if scalar == STRING or target != pa.string() else None
        if pa.types.is_timestamp(kind) and pa.types.is_timestamp(target):
            is_safe = bool(kind.tz) == bool(target.tz) or (target.tz and self._zone is UTC)
        else:
            is_safe = (kind, target) in _SAFE_CASTS or (
                pa.types.is_integer(kind) and pa.types.is_integer(target)
            )
        try:
            if kind == target:
                column.validate(full=True)  # A file may hold more digits than its type says.
            return column.cast(target) if is_safe or kind == target else None
        except pa.ArrowInvalid:
            return None

    def _nested(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _BadRows]:
        mask = column.is_null() if column.null_count else None
        if isinstance(field.type, Struct):
            columns = dict(zip(column.type.names, column.flatten(), strict=True))
            arrays, causes = self._fields(columns, len(column), field.type, path, {})
            array = pa.StructArray.from_arrays(arrays, type=field.arrow.type, mask=mask)
        else:
            array, causes = self._repeated(column, field, path, mask)
        if mask is not None and causes:  # A null owes no required field.
            for position in _positions(mask):
                causes.pop(position, None)
        return array, causes

    def _repeated(
        self, column: pa.Array, field: Field, path: str, mask: pa.Array | None
    ) -> tuple[pa.Array, _BadRows]:
        offsets = column.offsets.to_numpy()
        items = column.values[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        sources = items.flatten() if isinstance(field.type, Map) else [items]
        arrays = []
        causes: _BadRows = {}
        outer, self.cut = self.cut, {}
        for source, child in zip(sources, children(field.type), strict=True):
            array, found = self._field(source, child, path)
            arrays.append(array)
            for position in sorted(found):
                row = int(np.searchsorted(offsets, position, side="right")) - 1
                causes.setdefault(row, found[position])
        self.cut = outer | dict.fromkeys(self.cut)
        if isinstance(field.type, Map):
            twice = BadRow(path, "the map has one key twice", RejectCode.DUPLICATE_KEY)
            causes = dict.fromkeys(rows_with_duplicate_keys(arrays[0], offsets), twice) | causes
        kind = pa.ListArray if isinstance(field.type, Array) else pa.MapArray
        return kind.from_arrays(offsets, *arrays, type=field.arrow.type, mask=mask), causes

    def _by_rows(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _BadRows]:
        shaper = Shaper(self._unknown, self._refuses_unknown or bool(self._awaited))
        values, unshaped = [], {}
        for position, value in enumerate(plain_values(column)):
            try:
                is_cell = self._has_cells and value is not None
                values.append(shaper.shaped(Cell(value) if is_cell else value, field, path))
            except BadRow as cause:
                values.append(None)
                unshaped[position] = cause.with_traceback(None)
        if Struct((field,)).reads_defaults:
            values = [mark_absent(value, field.type) for value in values]
        array, causes = self._values(
            pa.array(values, shaped_arrow_type(field.type)), field.after_shaping, path
        )
        return array, causes | unshaped


def _refused(
    column: pa.Array, where: pa.Array, bad_value: BadValue, path: str
) -> tuple[pa.Array, _BadRows]:
    """Returns the column with null for the marked values, and a cause for each of them."""
    found = (bad_value.of(text, path) for text in as_text(column.filter(where)).to_pylist())
    return pc.if_else(where, None, column), dict(zip(_positions(where), found, strict=True))


def _filled(own: pa.Array | None, given: pa.Array) -> pa.Array:
    if own is None or own.null_count == len(own):
        return given
    if own.null_count and own.type != given.type:
        raise NeedsRows
    return pc.coalesce(own, given) if own.null_count else own


def rows_with_duplicate_keys(keys: pa.Array, offsets: np.ndarray) -> list[int]:
    if pa.types.is_nested(keys.type):
        return []
    rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    codes = keys.dictionary_encode().indices.to_numpy()
    pairs = np.sort(rows << 32 | codes)
    return list((pairs[1:][pairs[1:] == pairs[:-1]] >> 32).tolist())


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
