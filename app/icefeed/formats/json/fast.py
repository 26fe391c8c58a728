"""Arrow's JSON parser, fenced in so that it gives the careful path's answer or none."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from icefeed.formats.json.digits import may_have_lost_digits
from icefeed.formats.json.spellings import as_spelled_in, has_distinct_spellings, reader_of
from icefeed.formats.json.split import brackets
from icefeed.formats.plan import MOST_COLUMNS
from icefeed.schema.json_text import DEEPEST
from icefeed.schema.times import EPOCH_NANOS
from icefeed.schema.types import (
    BIGINT,
    BOOLEAN,
    DOUBLE,
    FLOAT,
    INT,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    only_fed,
    scalar_to_arrow,
    walk,
)

# Arrow gives each undeclared key a column as long as its input, so keys that are really data
# (ids, say) take memory by the square of the line count.
_FIRST_LINES_WITH_UNKNOWN_FIELDS, _MOST_LINES, _MOST_CELLS = 512, 4096, 2_000_000
# From here up an integer may have been rounded, and only its text can tell.
_EXACT_BELOW = {DOUBLE: 2.0**53, FLOAT: 2.0**24}
_NUMBER = r"(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)"


class FastParser:
    def __init__(self, schema: Struct) -> None:
        self._most_lines = _FIRST_LINES_WITH_UNKNOWN_FIELDS
        self.is_usable = has_distinct_spellings(schema) and not schema.reads_defaults
        # Arrow does not keep how a fraction was written.
        fields = (path[-1] for path in walk(schema))
        self.is_usable &= not any(f.null_values and f.type in _EXACT_BELOW for f in fields)
        self._expect(Field("", schema))

    def parse(self, text: memoryview, lines: int) -> pa.RecordBatch | None:
        """The columns have the names that the file gives them."""
        batch = self._read(text, lines)
        if batch is not None and self._expects_unknown_fields:
            spelled = as_spelled_in(batch.to_struct_array(), self._record)
            if spelled != self._record:
                self._expect(spelled)
                batch = self._read(text, lines)
        if batch is None or not self.is_usable or self._has_blank_row(batch):
            return None
        rows = batch.to_struct_array()
        if not _is_exact(rows, self._record):
            return None
        fractions = list(_exact_fractions(rows, self._record))
        return None if fractions and may_have_lost_digits(fractions, text) else batch

    def _expect(self, record: Field) -> None:
        self._record = record
        self._wire = pa.schema(_wire_type(record) or [])
        self._expects_unknown_fields = False
        paths = (path for path in walk(only_fed(record.type)) if _is_decimal(path[-1]))
        keys = "|".join(map(re.escape, sorted({path[-1].name for path in paths})))
        self._decimals = keys and rf'("(?:{keys})"\s*:\s*){_NUMBER}(\s*[,}}])'

    def _read(self, text: memoryview, lines: int) -> pa.RecordBatch | None:
        if self._expects_unknown_fields and (lines > self._most_lines or _is_too_deep(text)):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(quoted := self._with_decimals_quoted(text)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(quoted) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=self._wire,
                    unexpected_field_behavior="infer" if self._expects_unknown_fields else "error",
                ),
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError) as error:
            if "unexpected field" in str(error) and not self._expects_unknown_fields:
                self._expects_unknown_fields = True
                return self._read(text, lines)
            return None
        if table.num_rows != lines:
            return None
        batch = table.combine_chunks().to_batches()[0]
        if self._expects_unknown_fields:
            columns = _columns(pa.struct(batch.schema))
            self.is_usable = columns <= MOST_COLUMNS
            self._most_lines = min(_MOST_CELLS // columns, 8 * self._most_lines, _MOST_LINES)
        return batch

    def _with_decimals_quoted(self, text: memoryview) -> pa.Buffer:
        """Arrow's own reading of a decimal rounds a tiny one to 0, or crashes on it."""
        data = pa.py_buffer(text)
        if not self._decimals:
            return data
        ends = pa.py_buffer(np.array([0, len(data)], np.int32))
        whole = pa.Array.from_buffers(pa.binary(), 1, [None, ends, data])
        return pc.replace_substring_regex(whole, self._decimals, r'\1"\2"\3')[0].as_buffer()

    def _has_blank_row(self, batch: pa.RecordBatch) -> bool:
        """Arrow cannot tell a row of nulls from one that has none of the schema's fields."""
        blank = None
        for column in batch.columns[: len(self._wire)]:
            if column.null_count == 0:
                return False
            blank = column.is_null() if blank is None else pc.and_(blank, column.is_null())
        return blank is None or bool(blank.true_count)


def _is_decimal(field: Field) -> bool:
    return isinstance(field.type, Scalar) and field.type.name == "decimal"


def _is_too_deep(text: memoryview) -> bool:
    data = np.frombuffer(text, np.uint8)
    opening = np.flatnonzero(data | 0x20 == ord("{"))  # It turns [ into {.
    so_far = np.searchsorted(opening, np.flatnonzero(data == ord("\n")))
    if np.diff(so_far, prepend=0).max() < DEEPEST:  # No line has enough brackets for it.
        return False
    return bool(brackets(text)[2].max(initial=0) >= DEEPEST)


def _columns(kind: pa.DataType) -> int:
    return 1 + sum(_columns(kind.field(index).type) for index in range(kind.num_fields))


def _wire_type(field: Field) -> pa.DataType | None:
    """What Arrow is asked to read. It has no maps, and takes every time for UTC."""
    type_ = field.type
    if field.as_json or field.format in EPOCH_NANOS:
        return None if field.as_json else pa.int64()
    match type_:
        case Struct():
            wires = ((child.name, _wire_type(child)) for child in type_.fed)
            return pa.struct([(name, wire) for name, wire in wires if wire is not None])
        case Array(item):
            wire = _wire_type(item)
            return None if wire is None else pa.list_(wire)
        case Map():
            return None
    if type_ in (INT, BIGINT, BOOLEAN):
        return scalar_to_arrow(type_)
    return pa.float64() if type_ in _EXACT_BELOW else pa.string()


def _exact_fractions(column: pa.Array, field: Field) -> Iterator[pa.Array]:
    """The columns of the exact fields that Arrow has read as doubles."""
    match field.type:
        case Struct():
            for name, child in zip(column.type.names, column.flatten(), strict=True):
                if inner := reader_of(name, field.type):
                    yield from _exact_fractions(child, inner)
        case Array(item):
            yield from _exact_fractions(column.values, item)
        case type_ if field.exact and type_ in _EXACT_BELOW:
            yield column


def _is_exact(column: pa.Array, field: Field) -> bool:
    type_ = field.type
    match type_:
        case Struct():
            for name, child in zip(column.type.names, column.flatten(), strict=True):
                inner = reader_of(name, type_)
                # Another spelling, or a map, was read with a type that Arrow guessed.
                if inner and (inner.name != name or not _is_exact(child, inner)):
                    return False
            return True
        case Array(item):
            return _wire_type(item) is not None and _is_exact(column.values, item)
        case Map():
            return False
    if type_ in _EXACT_BELOW:
        return bool(pc.less(pc.abs(column), _EXACT_BELOW[type_]).false_count == 0)
    return not field.as_json
