"""What must be the same in every format."""

import json
import random
from datetime import UTC, date, datetime
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats.rows.fitting import Fitter
from icefeed.schema.growth import describe_changes, grown
from tests.support.reading import read, schema_of
from tests.support.seeds import seed_count
from tests.support.writing import FORMATS, written

ITEM = {"type": "struct", "properties": [{"name": "qty", "type": "int"}]}
ORDERS = schema_of(id="int", items={"type": "array", "items": ITEM}, note="string")
EVERY_FORMAT = pytest.mark.parametrize("format_", FORMATS)


def load(rows, schema, format_, **options):
    header = {"header": True} if format_ == "csv" else {}
    return read(
        written(rows, format_), schema, format_, missing_fields="allow", **header, **options
    )


@EVERY_FORMAT
def test_names_match_in_any_case_at_any_depth_and_the_rest_is_null_or_noted(format_):
    result = load([{"ID": "12", "Items": [{"QTY": 2.0, "more": 1}], "x": 1}], ORDERS, format_)
    assert result.rows == [{"id": 12, "items": [{"qty": 2}], "note": None}]
    assert (result.found.unknown_fields, result.found.present_fields) == (
        {"x", "items.more"},
        {"id", "items"},
    )


@EVERY_FORMAT
def test_two_spellings_are_never_merged_in_silence(format_):
    rows = [{"ID": 1, "Id": 1}, {"ID": 2, "Id": 3}, {"ID": None, "Id": 4}]
    result = load(rows, ORDERS, format_)
    assert (result.column("id"), [field for _, field in result.rejected]) == ([1, 4], ["id"])
    result = load([{"ID": 1, "id": 2}], ORDERS, format_)
    assert (result.column("id"), result.found.unknown_fields) == ([2], {"ID"})


@EVERY_FORMAT
def test_text_that_holds_json_becomes_nested_and_an_object_becomes_text(format_):
    schema = schema_of(
        counts={"type": "map", "values": "int"},
        item=ITEM,
        text="string",
        any={"type": "json", "lowercase_keys": "true"},
        word="json",
    )
    nested = {"A": [{"B": 1}]}
    given = {"counts": {"a": 1}, "item": '{"Qty": 1}', "text": nested, "any": nested, "word": "hi"}
    (row,) = load([given], schema, format_).rows
    assert json.loads(row.pop("text")) == nested
    assert row == {
        "counts": [("a", 1)],
        "item": {"qty": 1},
        "any": '{"a":[{"b":1}]}',
        "word": '"hi"',
    }


@EVERY_FORMAT
def test_from_takes_other_names_and_paths_and_format_reads_the_time(format_):
    schema = schema_of(
        id={"type": "int", "from": "user.id"},
        at={"type": "timestamp", "from": ["ts", "time"], "format": "epoch_millis"},
        day={"type": "date", "format": "dd/MM/yyyy"},
    )
    result = load(
        [{"id": 9, "User": {"id": 1}, "time": 1500, "day": "03/04/2026"}], schema, format_
    )
    at = datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC)
    assert result.rows == [{"id": 1, "at": at, "day": date(2026, 4, 3)}]
    assert result.found.unknown_fields == {"id"}


ROWS = [
    {"id": 1, "items": [{"qty": 1}]},
    {"id": 2**31, "items": [{"qty": 1}]},
    {"id": 3, "items": [{"qty": 1}, {"qty": 2**31}]},
    {"id": 4, "items": [{"qty": 1, "sku": "a"}], "extra": "b"},
    {"id": 5, "items": None},
]


@EVERY_FORMAT
@pytest.mark.parametrize(
    ("new_fields", "bad_rows", "ids"),
    [
        ("ignore", "reject", [1, 4, 5]),
        ("reject", "reject", [1, 5]),
        ("rescue", "reject", [1, 4, 5]),
        ("ignore", "rescue", [1, None, 3, 4, 5]),
        ("reject", "rescue", [1, None, 3, 5]),
        ("rescue", "rescue", [1, None, 3, 4, 5]),
    ],
)
def test_each_mode_keeps_or_sets_aside_what_it_says(format_, new_fields, bad_rows, ids):
    result = load(ROWS, ORDERS, format_, new_fields=new_fields, bad_rows=bad_rows)
    assert (result.column("id"), len(result.rejects)) == (ids, len(ROWS) - len(ids))
    if "rescue" in (new_fields, bad_rows):
        bad_id = str(2**31) if format_ == "csv" else 2**31
        expected = []
        if bad_rows == "rescue":
            expected += [{"id": bad_id}, {"items": [None, {"qty": 2**31}]}]
        if new_fields == "rescue":
            expected += [{"items": [{"sku": "a"}], "extra": "b"}]
        assert list(filter(None, result.rescued)) == expected


def test_a_record_that_cannot_be_parsed_is_rescued_whole_unless_a_field_is_required():
    text = '{"id": 1}\n{"id": \n{"other": 1}'
    result = read(text, ORDERS, "json", bad_rows="rescue")
    assert sorted(rest["_corrupt_record"] for rest in result.rescued[1:]) == text.split("\n")[1:]
    strict = schema_of(id={"type": "int", "required": "true"})
    assert read(text, strict, "json", bad_rows="rescue").rejected == [(2, None), (3, None)]


@EVERY_FORMAT
def test_add_asks_for_the_columns_and_widths_with_which_all_rows_fit(format_):
    wider = grown(ORDERS, load(ROWS, ORDERS, format_, new_fields="add").found.wanted)
    assert sorted(describe_changes(ORDERS, wider)) == [
        "add 'extra' (string)",
        "add 'items.sku' (string)",
        "widen 'id' from int to bigint",
        "widen 'items.qty' from int to bigint",
    ]
    result = load(ROWS, wider, format_, new_fields="add")
    assert (result.rejects, result.found.unknown_fields) == ([], set())


def test_text_in_a_typed_file_widens_a_column_too():
    wanted = load([{"id": str(2**31)}], ORDERS, "parquet", new_fields="add").found.wanted
    assert list(describe_changes(ORDERS, grown(ORDERS, wanted))) == [
        "widen 'id' from int to bigint"
    ]


def test_growth_stops_at_its_limit_and_skips_what_has_no_value_or_name():
    text = '{"id": 1, "none": null, "empty": [], "": 1, "a": 1, "b": {"c": 1, "d": 2}, "e": 1}'
    wanted = read(text, ORDERS, "json", new_fields="add").found.wanted
    assert list(describe_changes(ORDERS, grown(ORDERS, wanted, 5))) == [
        "add 'a' (bigint)",
        "add 'e' (bigint)",
    ]


@pytest.mark.parametrize(
    "pattern", [r"^orders_(?P<day>\d{8})", r"/in/x/orders_(?P<DAY>\d+)\.json$"]
)
def test_a_path_pattern_fills_fields_and_a_file_that_does_not_match_fails(pattern):
    schema = schema_of(id="int", day={"type": "date", "format": "ddMMyyyy"})
    result = read('{"id":1}', schema, "json", name="x/orders_03042026.json", path_pattern=pattern)
    assert result.rows == [{"id": 1, "day": date(2026, 4, 3)}]
    with pytest.raises(BrokenFile, match="path_pattern"):
        read('{"id":1}', schema, "json", name="x/other.json", path_pattern=pattern)


def column_of(*kinds):
    """Draws a column whose values are all of one kind, as a typed file needs."""
    return st.sampled_from(kinds).flatmap(
        lambda kind: st.lists(st.none() | kind, min_size=4, max_size=4)
    )


INTEGERS = st.sampled_from([0, -7, 2**31, 2**53 + 1, -(2**63)])
DOUBLES = st.sampled_from([0.5, 12.0, 1.255, 2.0**60, 1e300, float("inf")])
TEXTS = st.sampled_from(["7", "x", "2026-01-31", "true", '{"qty": 1}', "[1]", "é"])
SCALARS = (INTEGERS, DOUBLES, TEXTS, st.booleans())
STRUCTS = [st.fixed_dictionaries({"QTY": kind, "x": st.none() | TEXTS}) for kind in SCALARS]
COLUMNS = column_of(
    *SCALARS, *STRUCTS, *(st.lists(kind, max_size=2) for kind in (TEXTS, STRUCTS[0]))
)
TYPES = st.sampled_from(
    [
        *("int", "bigint", "float", "double", "decimal(20,2)", "boolean", "date", "string", "json"),
        *(
            ITEM,
            {"type": "array", "items": ITEM},
            {"type": "array"},
            {"type": "map", "values": "int"},
        ),
        {"type": "int", "required": "true"},
    ]
)


@settings(max_examples=seed_count(250))
@given(
    st.fixed_dictionaries({"a": COLUMNS, "B": COLUMNS, "other": COLUMNS}),
    st.fixed_dictionaries({"a": TYPES, "b": TYPES}),
    st.sampled_from(["json", "csv", "parquet"]),
    st.sampled_from(["ignore", "rescue", "reject", "add"]),
    st.sampled_from(["reject", "rescue"]),
)
def test_columns_and_rows_give_the_same_answers_and_every_row_is_accounted_for(
    columns, types, format_, new_fields, bad_rows
):
    rows = [{"id": n, **{name: values[n] for name, values in columns.items()}} for n in range(4)]
    options = (rows, schema_of(id="int", **types), format_)
    fast = load(*options, new_fields=new_fields, bad_rows=bad_rows)

    def by_rows(fitter, chunk):
        return fitter._fit_by_rows(chunk, range(chunk.length))[0]

    with mock.patch.object(Fitter, "fitted", by_rows):
        careful = load(*options, new_fields=new_fields, bad_rows=bad_rows)
    assert repr(fast.rows) == repr(careful.rows)
    first_line = 2 if format_ == "csv" else 1
    rejected = [line - first_line for line, _ in fast.rejected]
    assert sorted(fast.column("id") + rejected) == [0, 1, 2, 3]


@EVERY_FORMAT
def test_a_file_with_any_byte_damaged_fails_or_loads_but_never_stops_the_job(format_):
    whole = written([ROWS[0], ROWS[3]], format_)
    failures = 0
    dice = random.Random(0)
    for _ in range(300):
        data = bytearray(whole)
        data[dice.randrange(len(data))] = dice.choice([dice.randrange(256), *b'\0"\\,\n[{'])
        try:
            failures += bool(read(bytes(data), ORDERS, format_, new_fields="add").rejects)
        except BrokenFile:
            failures += 1
    assert failures > 0
