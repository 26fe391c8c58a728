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
        (["9007199254740993", "0.5"], "decimal(38,11)"),
        (["17934876136.64876512", "0.00000001"], "decimal(38,8)"),
        (["12.50000000"], "decimal(38,8)"),
        (["19.90", "0.30000000000000004", "NaN"], "double"),
        (["17934876136.64876512", "NaN"], "string"),
        (["t", "f"], "boolean"),
        (["M", "F"], "string"),
        (["true", "FALSE"], "boolean"),
        (["2026-01-05"], "date"),
        (["2026-01-05", "2026-01-05 10:00:00"], "timestamp_ntz"),
        (["2026-01-05 10:00:00+01"], "timestamp"),
        (["2026-01-05 10:00:00+01", "2026-01-05 10:00:00"], "string"),
        (["2026-01-05T10:00:00.123456789Z"], "string"),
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
