import pytest

from icefeed.schema.infer import decided_struct, infer_type, observed_struct
from icefeed.schema.json_text import parse_json
from icefeed.schema.text import Cell
from icefeed.schema.types import plain_arrow


@pytest.mark.parametrize(
    ("cells", "type_"),
    [
        (["1", "-20"], "bigint"),
        (["1", "2.5", "1e3"], "double"),
        (["00123", "456"], "string"),
        (["+4930123"], "string"),
        (["12345678901234567890123"], "string"),
        (["9007199254740993", "0.5"], "string"),
        (["true", "FALSE"], "boolean"),
        (["2026-01-05"], "date"),
        (["2026-01-05", "2026-01-05 10:00:00"], "timestamp"),
        (["2026-01-05T10:00:00.123456789Z"], "timestamp"),
        (["1", "x"], "string"),
        ([], "string"),
    ],
)
def test_cells_get_the_narrowest_type_that_loses_nothing(cells, type_):
    assert str(infer_type(map(Cell, cells))) == type_


def test_json_keeps_its_own_types_at_every_depth():
    lines = [
        '{"a": "12", "b": {"c": [1, 2.5]}, "mixed": 1, "empty": {}}',
        '{"A": "13", "b": {"d": true}, "mixed": {"x": 1}, "at": "2026-01-05T10:00:00Z"}',
    ]
    assert str(plain_arrow(decided_struct(observed_struct(map(parse_json, lines))))) == (
        "struct<a: string, b: struct<c: list<element: double>, d: bool>, mixed: string, "
        "empty: string, at: timestamp[us, tz=UTC]>"
    )
