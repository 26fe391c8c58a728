"""Fits a batch of Arrow columns to the table's schema. Every format passes this one step.

A value that cannot be stored without loss rejects its row. Nothing is nulled or cut to fit, but for
nanoseconds, which no table stores, in a field that is not `exact`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue, RejectCode, unknown_field_cause
from icefeed.schema.columns import convert_column
from icefeed.schema.json_text import CHECKED_JSON, UNPARSED_JSON
from icefeed.schema.names import match_members
from icefeed.schema.records import ABSENT, Shaper, mark_absent, shaped_arrow_type
from icefeed.schema.rules import rule_breaches
from icefeed.schema.text import Cell
from icefeed.schema.times import OUTSIDE_THE_YEARS
from icefeed.schema.typed import (
    as_text,
    is_bytes,
    nulling_words,
    outside_storable_years,
    plain_values,
    simplified,
)
from icefeed.schema.types import (
    BINARY,
    INSTANTS,
    STRING,
    TIMES,
    VARIANT,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    children,
    dotted_name,
    fold_name,
    scalar_to_arrow,
)
from icefeed.schema.values import HAS_NANOSECONDS, with_rebuild_advice
from icefeed.schema.variants import storable_variants

_Causes = dict[int, BadRow]
"""Why rows are rejected, by position. In `later | earlier`, a row keeps its earlier cause."""
_SAFE_CASTS = {(pa.float32(), pa.float64())}
_IS_SAME_KIND = {Struct: pa.types.is_struct, Array: pa.types.is_list, Map: pa.types.is_map}


class NeedsRows(Exception):
    """The batch must be shaped row by row before it can be conformed.

    Which column fills which field may differ from one row to the next.
    """


@dataclass(frozen=True)
class Conformed:
    rows: pa.RecordBatch
    """The rows that fit."""
    causes: dict[int, BadRow]
    """The first fault of each other row, by its position in the input."""


class Conformer:
    """Converts batches to a schema a column at a time, and finds the rows that do not fit.

    The `_conform_` methods take a field's dotted name as `path`. They keep the rows that do not fit
    in their places, and return the causes beside them.
    """

    def __init__(
        self,
        zone: tzinfo,
        unknown: set[str],
        *,
        refuses_unknown: bool,
        has_cells: bool = False,
        awaited: Collection[str] = (),
    ) -> None:
        """The names of columns outside the schema are added to `unknown`.

        A value in such a column is a cause if `refuses_unknown`, or if its name is `awaited`.
        `has_cells` says that the columns are text without a type, as CSV's are.
        """
        self.cut_times: dict[str, pa.Array | None] = {}
        """For each field that lost nanoseconds, in which rows; None inside an array or a map."""
        self._zone = zone
        self._unknown = unknown
        self._refuses_unknown = refuses_unknown
        self._has_cells = has_cells
        self._awaited = awaited

    def conform(
        self, batch: pa.RecordBatch, schema: Struct, given: Mapping[str, pa.Array]
    ) -> Conformed:
        """Fits the batch to the schema. Raises NeedsRows if that cannot be done by columns.

        `given` fills top-level fields by name, where the rows have no value.
        """
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        arrays, causes = self._conform_fields(columns, batch.num_rows, schema, "", given)
        rows = pa.RecordBatch.from_arrays(
            arrays, schema=pa.schema([f.arrow for f in schema.fields])
        )
        if causes:
            keep = np.ones(batch.num_rows, dtype=bool)
            keep[list(causes)] = False
            rows = rows.filter(keep)
        return Conformed(rows, causes)

    def pop_cut_fields(self) -> list[str]:
        """Returns the fields that have lost nanoseconds since this was last asked."""
        paths = list(reversed(self.cut_times))
        self.cut_times.clear()
        return paths

    def _conform_fields(
        self,
        columns: dict[str, pa.Array],
        length: int,
        struct: Struct,
        path: str,
        given: Mapping[str, pa.Array],
    ) -> tuple[list[pa.Array], _Causes]:
        sources = (source for field in struct.with_sources for source in field.sources)
        if any("." in source and source not in columns for source in sources):
            raise NeedsRows  # A path into a nested value is followed record by record.
        try:
            known, rest = match_members(columns, struct, path)
        except BadRow as two_spellings:
            raise NeedsRows from two_spellings
        causes = self._check_unknown(rest, path)
        known |= {name: _fill_nulls(known.get(name), values) for name, values in given.items()}
        arrays = []
        for field in struct.fields:
            column = known.get(field.name)
            if column is None:
                column = pa.nulls(length) if field.default is None else pa.repeat(ABSENT, length)
            array, field_causes = self._conform_field(column, field, dotted_name(path, field.name))
            arrays.append(array)
            causes = field_causes | causes
        return arrays, causes

    def _check_unknown(self, columns: dict[str, pa.Array], path: str) -> _Causes:
        """Notes columns outside the schema, and refuses their values where that is asked for."""
        causes: _Causes = {}
        for name, column in columns.items():
            dotted = dotted_name(path, name)
            self._unknown.add(dotted)
            if self._refuses_unknown or fold_name(dotted) in self._awaited:
                with_value = _positions(column.is_valid())
                causes = dict.fromkeys(with_value, unknown_field_cause(dotted)) | causes
        return causes

    def _conform_field(self, column: pa.Array, field: Field, path: str) -> tuple[pa.Array, _Causes]:
        """Converts a column, and applies its field's null values, rules, default and `required`."""
        causes: _Causes = {}
        is_absent = None
        if field.default is not None and column.type == pa.string():
            is_absent = pc.equal(column, ABSENT).fill_null(False)
            column = pc.if_else(is_absent, None, column)
        if field.null_values:
            column = nulling_words(column, field.null_values)
        if column.null_count == len(column):
            array = _all_nulls(field, len(column))
        else:
            if field.as_json and isinstance(column.type, pa.JsonType):
                array, causes = self._conform_by_rows(column, field, path)
            else:
                array, causes = self._conform_values(simplified(column), field, path)
            if field.rules and isinstance(field.type, Scalar):
                causes = rule_breaches(array, field, self._zone, path) | causes
        if is_absent is not None:
            array = pc.if_else(is_absent, pa.scalar(field.default, array.type), array)
        if (field.required or field.demanded) and array.null_count:
            missing = BadRow(path, "a value is required", RejectCode.REQUIRED)
            causes = dict.fromkeys(_positions(array.is_null()), missing) | causes
            array = _with_stand_ins(array, field)
        return array, causes

    def _conform_values(
        self, column: pa.Array, field: Field, path: str
    ) -> tuple[pa.Array, _Causes]:
        """Converts a simplified column to the field's type: whole if it can, else row by row."""
        type_ = field.type
        kind = column.type
        if type_ == VARIANT:
            texts, causes = self._conform_values(column, replace(field, type=STRING), path)
            texts, later = storable_variants(texts, path)
            return texts, later | causes
        if kind == CHECKED_JSON and field.as_json:
            return column.flatten()[0], {}
        if not isinstance(type_, Scalar):
            if _IS_SAME_KIND[type(type_)](kind) and kind != UNPARSED_JSON:
                try:
                    return self._conform_nested(column, field, path)
                except NeedsRows:
                    return self._conform_by_rows(column, field, path)
        elif not field.as_json and not pa.types.is_nested(kind):
            if (pa.types.is_timestamp(kind) or pa.types.is_date32(kind)) and type_.name in TIMES:
                column, causes = self._storable_times(column, type_, field.exact, path)
                array, later = self._conform_scalars(column, type_, None, field.exact, path)
                return array, later | causes
            if not is_bytes(column):
                return self._conform_scalars(column, type_, field.format, field.exact, path)
            if kind == pa.binary() and type_ == BINARY:
                return column, {}
        return self._conform_by_rows(column, field, path)

    def _conform_scalars(
        self, column: pa.Array, type_: Scalar, format_: str | None, exact: bool, path: str
    ) -> tuple[pa.Array, _Causes]:
        array = self._lossless_cast(column, type_)
        if array is not None:
            return array, {}
        if type_ == STRING:
            return as_text(column), {}
        converted = convert_column(as_text(column), type_, self._zone, format_, path, exact)
        if converted.is_cut is not None:
            self.cut_times[path] = converted.is_cut
        return converted.array, converted.causes

    def _storable_times(
        self, column: pa.Array, type_: Scalar, exact: bool, path: str
    ) -> tuple[pa.Array, _Causes]:
        """Refuses the dates and times that a table cannot hold, and cuts or refuses nanoseconds."""
        is_far = outside_storable_years(column)
        if is_far is not None:
            too_far = BadValue(OUTSIDE_THE_YEARS, RejectCode.OUT_OF_RANGE)
            return _refuse_where(column, is_far, too_far, path)
        if type_.name in INSTANTS and getattr(column.type, "unit", None) == "ns":
            micros, nanos = np.divmod(column.view(pa.int64()).fill_null(0).to_numpy(), 1000)
            if nanos.any() and exact:
                too_fine = with_rebuild_advice(BadValue(HAS_NANOSECONDS, RejectCode.INEXACT), type_)
                return _refuse_where(column, pa.array(nanos > 0), too_fine, path)
            if nanos.any():
                self.cut_times[path] = pa.array(nanos > 0)
            is_null = column.is_null().to_numpy(zero_copy_only=False)
            return pa.array(micros, pa.timestamp("us", column.type.tz), mask=is_null), {}
        return column, {}

    def _lossless_cast(self, column: pa.Array, scalar: Scalar) -> pa.Array | None:
        """Casts the column, where Arrow's cast is known to lose nothing or else to refuse.

        Returns None for any other column, which is then converted by way of its text.
        """
        kind = column.type
        target = scalar_to_arrow(scalar)
        if kind == target and not pa.types.is_decimal(kind):
            is_uuid = target == pa.string() and scalar != STRING  # Its text must be checked.
            return None if is_uuid else column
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

    def _conform_nested(
        self, column: pa.Array, field: Field, path: str
    ) -> tuple[pa.Array, _Causes]:
        mask = column.is_null() if column.null_count else None
        if isinstance(field.type, Struct):
            columns = dict(zip(column.type.names, column.flatten(), strict=True))
            arrays, causes = self._conform_fields(columns, len(column), field.type, path, {})
            array = pa.StructArray.from_arrays(arrays, type=field.arrow.type, mask=mask)
        else:
            array, causes = self._conform_list_or_map(column, field, path, mask)
        if mask is not None and causes:  # The members of a null are not required to have a value.
            for position in _positions(mask):
                causes.pop(position, None)
        return array, causes

    def _conform_list_or_map(
        self, column: pa.Array, field: Field, path: str, mask: pa.Array | None
    ) -> tuple[pa.Array, _Causes]:
        offsets = column.offsets.to_numpy()
        items = column.values[offsets[0] : offsets[-1]]
        offsets = offsets - offsets[0]
        sources = items.flatten() if isinstance(field.type, Map) else [items]
        arrays = []
        causes: _Causes = {}
        cut_outside = self.cut_times
        self.cut_times = {}
        for source, child in zip(sources, children(field.type), strict=True):
            array, item_causes = self._conform_field(source, child, path)
            arrays.append(array)
            for position in sorted(item_causes):
                row = int(np.searchsorted(offsets, position, side="right")) - 1
                causes.setdefault(row, item_causes[position])
        # What was cut in here is marked by item and not by row, so only the names are kept.
        self.cut_times = cut_outside | dict.fromkeys(self.cut_times)
        if isinstance(field.type, Map):
            twice = BadRow(path, "the map has one key twice", RejectCode.DUPLICATE_KEY)
            causes = dict.fromkeys(rows_with_duplicate_keys(arrays[0], offsets), twice) | causes
        kind = pa.ListArray if isinstance(field.type, Array) else pa.MapArray
        return kind.from_arrays(offsets, *arrays, type=field.arrow.type, mask=mask), causes

    def _conform_by_rows(
        self, column: pa.Array, field: Field, path: str
    ) -> tuple[pa.Array, _Causes]:
        """Shapes each value by itself, and then conforms the column of text that this gives."""
        shaper = Shaper(self._unknown, refuses_unknown=self._refuses_unknown or bool(self._awaited))
        values = []
        shaping_causes = {}
        for position, value in enumerate(plain_values(column)):
            try:
                is_cell = self._has_cells and value is not None
                values.append(shaper.shaped(Cell(value) if is_cell else value, field, path))
            except BadRow as cause:
                values.append(None)
                shaping_causes[position] = cause.with_traceback(None)
        if Struct((field,)).reads_defaults:
            values = [mark_absent(value, field.type) for value in values]
        array, causes = self._conform_values(
            pa.array(values, shaped_arrow_type(field.type)), field.after_shaping, path
        )
        return array, causes | shaping_causes


def _refuse_where(
    column: pa.Array, where: pa.Array, bad_value: BadValue, path: str
) -> tuple[pa.Array, _Causes]:
    """Returns the column with null for the marked values, and a cause for each of them."""
    causes = (
        bad_value.as_bad_row(text, path) for text in as_text(column.filter(where)).to_pylist()
    )
    return pc.if_else(where, None, column), dict(zip(_positions(where), causes, strict=True))


def _fill_nulls(column: pa.Array | None, given: pa.Array) -> pa.Array:
    """Returns the column, with the given value wherever it has none."""
    if column is None or column.null_count == len(column):
        return given
    if column.null_count and column.type != given.type:
        raise NeedsRows
    return pc.coalesce(column, given) if column.null_count else column


def rows_with_duplicate_keys(keys: pa.Array, offsets: np.ndarray) -> list[int]:
    """Returns the rows of a column of maps that have a key twice. Nested keys are not compared."""
    if pa.types.is_nested(keys.type):
        return []
    rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    codes = keys.dictionary_encode().indices.to_numpy()
    # With its row and its key in one number, a repeated entry is sorted next to its twin.
    pairs = np.sort(rows << 32 | codes)
    return list((pairs[1:][pairs[1:] == pairs[:-1]] >> 32).tolist())


def _positions(mask: pa.Array) -> list[int]:
    return list(pc.indices_nonzero(mask).to_pylist())


def _all_nulls(field: Field, length: int) -> pa.Array:
    """Returns a column of nulls, in which the required members of structs have stand-ins."""
    if not isinstance(field.type, Struct):
        return pa.nulls(length, field.arrow.type)
    arrays = [
        _with_stand_ins(_all_nulls(child, length), child)
        if child.required
        else _all_nulls(child, length)
        for child in field.type.fields
    ]
    return pa.StructArray.from_arrays(arrays, type=field.arrow.type, mask=pa.repeat(True, length))


def _with_stand_ins(array: pa.Array, field: Field) -> pa.Array:
    """Replaces the nulls of a required field by zeros and empty values.

    Parquet's writer refuses a null in a required column, even under a null parent. The stand-ins
    are never stored: their row is rejected, or their parent is null.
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
