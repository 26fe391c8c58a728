"""Arrow's JSON parser, fenced in so that it gives the careful path's answer or none."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from icefeed.formats.json_split import brackets
from icefeed.formats.plan import MOST_COLUMNS
from icefeed.schema.json_text import DEEPEST
from icefeed.schema.times import EPOCH_MICROS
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


class FastParser:
    def __init__(self, schema: Struct) -> None:
        self._schema = schema
        self._wire = pa.schema(_wire_type(Field("", schema)) or [])
        self._expects_unknown_fields = False
        self._most_lines = _FIRST_LINES_WITH_UNKNOWN_FIELDS
        # Arrow cannot tell null from absent, which decides between the sources of a field.
        self.is_usable = not any(path[-1].sources for path in walk(only_fed(schema)))

    def parse(self, text: memoryview, lines: int) -> pa.RecordBatch | None:
        if self._expects_unknown_fields and (lines > self._most_lines or _is_too_deep(text)):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(text),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=self._wire,
                    unexpected_field_behavior="infer" if self._expects_unknown_fields else "error",
                ),
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError) as error:
            if "unexpected field" in str(error) and not self._expects_unknown_fields:
                self._expects_unknown_fields = True
                return self.parse(text, lines)
            return None
        if table.num_rows != lines:
            return None
        batch = table.combine_chunks().to_batches()[0]
        if self._expects_unknown_fields:
            columns = _columns(pa.struct(batch.schema))
            self.is_usable = columns <= MOST_COLUMNS
            self._most_lines = min(_MOST_CELLS // columns, 8 * self._most_lines, _MOST_LINES)
        is_exact = _is_exact(batch.to_struct_array(), Field("", self._schema))
        return batch if self.is_usable and is_exact and not self._has_blank_row(batch) else None

    def _has_blank_row(self, batch: pa.RecordBatch) -> bool:
        """Arrow cannot tell a row of nulls from one that has none of the schema's fields."""
        blank = None
        for column in batch.columns[: len(self._wire)]:
            if column.null_count == 0:
                return False
            blank = column.is_null() if blank is None else pc.and_(blank, column.is_null())
        return blank is None or bool(blank.true_count)


def _is_too_deep(text: memoryview) -> bool:
    return bool(brackets(text)[2].max(initial=0) >= DEEPEST)


def _columns(kind: pa.DataType) -> int:
    return 1 + sum(_columns(kind.field(index).type) for index in range(kind.num_fields))


def _wire_type(field: Field) -> pa.DataType | None:
    """What Arrow is asked to read. It has no maps, and takes every time for UTC."""
    type_ = field.type
    if field.as_json or field.format in EPOCH_MICROS:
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
    if type_ in (INT, BIGINT, BOOLEAN) or type_.name == "decimal":
        return scalar_to_arrow(type_)
    return pa.float64() if type_ in _EXACT_BELOW else pa.string()


def _is_exact(column: pa.Array, field: Field) -> bool:
    type_ = field.type
    match type_:
        case Struct():
            for name, child in zip(column.type.names, column.flatten(), strict=True):
                inner = type_.find(name)
                # Another spelling, or a map, was read with a type that Arrow guessed.
                if inner and (inner.name != name or not _is_exact(child, inner)):
                    return False
            return True
        case Array(item):
            return _wire_type(item) is not None and _is_exact(column.values, item)
        case Map():
            return False
        case Scalar("decimal", precision, scale):
            largest = pc.max(pc.abs(column)).as_py()
            return largest is None or bool(largest < 10 ** (precision - scale))
    if type_ in _EXACT_BELOW:
        return bool(pc.less(pc.abs(column), _EXACT_BELOW[type_]).false_count == 0)
    return not field.as_json
