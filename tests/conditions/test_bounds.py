"""Statistics rule out rows only if none of them meets the condition."""

import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from icefeed.conditions.bounds import ColumnBounds, may_match
from tests.support.conditions import compiled, drawn_rows
from tests.support.drawn_conditions import simple_conditions

BOUNDED = ["i", "l", "price", "wide", "s", "b", "date", "at", "local"]


def bounds_of(rows):
    bounds = {}
    for name in BOUNDED:
        ends = pc.min_max(rows[name])
        bounds[name] = ColumnBounds(ends["min"], ends["max"], rows[name].null_count > 0)
    return bounds


def test_no_part_with_a_matching_row_is_ruled_out():
    draw = random.Random(1)
    parts = [drawn_rows(draw, count) for count in (1, 2, 3) * 5]
    columns = parts[0].select(BOUNDED).schema
    bounds = list(map(bounds_of, parts))
    for text, condition in simple_conditions(draw, 300, "UTC").items():
        for rows, is_kept in zip(parts, may_match(condition, columns, bounds), strict=True):
            assert is_kept or not condition.is_true({"batch": rows}).any(), text


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        *((text, False) for text in ("i = 9", "i > 20", "10 > i", "NOT i <= 20", "i IN (1, 21)")),
        *((text, False) for text in ("i < 9.5", "i IS NULL", "i = 9 AND s = 'a'", "l != 5")),
        *((text, True) for text in ("i = 10", "i >= 20", "i != 10", "i = 9 OR s = 'a'", "i < l")),
    ],
)
def test_bounds_rule_out_what_lies_beyond_them(text, is_kept):
    columns = pa.schema({"i": pa.int32(), "l": pa.int64(), "s": pa.string()})
    part = {"i": ColumnBounds(10, 20, has_nulls=False), "l": ColumnBounds(5, 5)}
    assert may_match(compiled(text), columns, [part]).tolist() == [is_kept]
