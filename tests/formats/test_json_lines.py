import json
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.json import lines as json_lines
from icefeed.formats.json.fast import FastParser
from tests.support.feed import lines_of
from tests.support.reading import read, schema_of
from tests.support.seeds import seed_count

IDS = schema_of(id="int")
INNER = [{"name": "n", "type": "int", "required": "true"}, {"name": "at", "type": "timestamp"}]
NESTED = schema_of(
    id="int",
    text="string",
    ratio="double",
    small="float",
    price="decimal(38,2)",
    ok="boolean",
    inner={"type": "struct", "properties": INNER},
    items={"type": "array", "items": {"type": "struct", "properties": INNER}},
    counts={"type": "map", "values": "int"},
)


def test_nested_values_load():
    (row,) = read(
        '{"id":1,"price":0.10,"inner":{"n":2,"at":"2026-01-05T10:00:00Z"},'
        '"items":[{"n":3},null],"counts":{"a":1,"b":null}}',
        NESTED,
        "json",
    ).rows
    assert row["price"] == Decimal("0.10")
    assert row["inner"] == {"n": 2, "at": datetime(2026, 1, 5, 10, tzinfo=UTC)}
    assert row["items"] == [{"n": 3, "at": None}, None]
    assert row["counts"] == [("a", 1), ("b", None)]


@pytest.mark.parametrize(
    ("line", "field", "reason"),
    [
        (b'{"id": 2147483648}', "id", "out of range"),
        (b'{"id": 1.5}', "id", "has a fraction"),
        (b'{"id": {"a": 1}}', "id", "is not a number"),
        (b'{"ratio": 9007199254740993}', "ratio", "more digits"),
        (b'{"price": 1e37}', "price", "out of range"),
        (b'{"inner": 5}', "inner", "is not an object"),
        (b'{"inner": {}}', "inner.n", "a value is required"),
        (b'{"items": [{"n": 1}, {"n": 1, "at": "soon"}]}', "items.at", "is not a time"),
        (b'{"items": {"n": 1}}', "items", "is not an array"),
        (b'{"counts": {"a": "x"}}', "counts", "is not a number"),
        (b'{"text": "\\ud800"}', "text", "surrogate"),
        (b'{"ID": 1, "Id": 2}', "id", "two spellings"),
        (b'{"id": 1, "id": 2}', None, "appears twice"),
        (b'{"other": 1}', None, "none of the schema's fields"),
        (b"{}", None, "none of the schema's fields"),
        (b'{"id": 1', None, "not valid JSON"),
        (b'{"id": 1} and more', None, "not valid JSON"),
        (b'{"id": 1}}', None, "not valid JSON"),
        (b"[1, 2]", None, "not a JSON object"),
        (b"null", None, "not a JSON object"),
        (b'{"text": "\xff"}', None, "not UTF-8"),
        pytest.param(
            b'{"id":1,"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", None, "too deeply", id="deep"
        ),
    ],
)
def test_a_bad_line_costs_that_line_only(line, field, reason):
    result = read(lines_of(range(50)).encode() + line + b"\n" + b'{"id":50}', NESTED, "json")
    assert result.column("id") == list(range(51))
    (reject,) = result.rejects
    assert (reject.record.line, reject.record.text, reject.cause.field) == (51, line, field)
    assert reason in reject.cause.reason


def test_any_value_goes_into_a_string_as_it_was_written():
    result = read('{"text": 1.10}\n{"text": {"a": [1e3, "é", null]}}', NESTED, "json")
    assert result.column("text") == ["1.10", '{"a":[1e3,"é",null]}']


def test_names_match_in_any_case_and_an_exact_match_wins():
    result = read(
        '{"ID": 1}\n{"id": 2, "ID": 3}\n{"id": 4, "Inner": {"N": 5, "x": 0}}', NESTED, "json"
    )
    assert result.column("id") == [1, 2, 4]
    assert result.rows[2]["inner"]["n"] == 5
    assert result.found.unknown_fields == {"ID", "inner.x"}


def test_a_row_of_nulls_is_a_row():
    assert read('{"id": null}', IDS, "json").rows == [{"id": None}]


def test_blank_lines_and_windows_files_keep_their_line_numbers():
    result = read(b'\xef\xbb\xbf{"id":1}\r\n\r\n  \r\n{"id":"x"}\r\n {"id":2} \r\n', IDS, "json")
    assert (result.column("id"), result.rejected) == ([1, 2], [(4, "id")])
    assert result.rejects[0].record.text == b'{"id":"x"}'


def test_ordinary_lines_never_take_the_careful_path():
    line = (
        '{"id":1,"ratio":0.5,"price":1.25,"inner":{"n":1,"at":"2026-01-05","more":[1]},"x":"y"}\n'
    )
    with mock.patch.object(json_lines, "parse_record", side_effect=AssertionError):
        result = read(line * 10_000, NESTED, "json")
    assert result.table.num_rows == 10_000
    assert result.found.unknown_fields == {"x", "inner.more"}


def test_a_line_without_end_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 16)
    monkeypatch.setattr(streams, "LONGEST_RECORD_BYTES", 64)
    with pytest.raises(BrokenFile, match="a record is longer than"):
        read("x" * 200, IDS, "json")


def test_an_overlong_object_of_rows_is_refused_until_records_path_names_them(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(streams, "LONGEST_RECORD_BYTES", 5000)
    data = json.dumps({"rows": [{"id": id_} for id_ in range(30_000)]})
    with pytest.raises(BrokenFile, match=r"a record is longer.*json\.records_path"):
        read(data, IDS, "json")
    assert read(data, IDS, "json", records_path=("rows",)).column("id") == list(range(30_000))


def test_folders_fill_fields_as_in_spark():
    schema = schema_of(id="int", at="timestamp", shop="string", n="int")
    name = "AT=2026-01-05 10%3A00%3A00/shop=__HIVE_DEFAULT_PARTITION__/n=7/x=1/id=9.json"
    assert read('{"id":1,"n":null}', schema, "json", name=name).rows == [
        {"id": 1, "at": datetime(2026, 1, 5, 10, tzinfo=UTC), "shop": None, "n": 7}
    ]


@given(
    st.lists(st.integers(0, 10**6), min_size=1, max_size=20),
    st.sets(st.integers(1, 300), max_size=6),
    st.integers(4, 64),
    st.sampled_from(["", "\ufeff"]),
)
def test_the_pieces_of_a_file_hold_each_line_once(ids, cuts, block_bytes, bom):
    data = (bom + lines_of(ids).removesuffix("\n")).encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    with mock.patch.object(streams, "BLOCK_BYTES", block_bytes):
        pieces = [read(data, IDS, "json", span=span) for span in pairwise(edges)]
    assert [id_ for piece in pieces for id_ in piece.column("id")] == ids
    assert sum(piece.found.lines for piece in pieces) == len(ids)


def objects(keys, values):
    pairs = st.lists(st.tuples(st.sampled_from(keys), values), max_size=3)
    return pairs.map(lambda items: "{" + ",".join(f'"{k}":{v}' for k, v in items) + "}")


def arrays(values):
    return st.lists(values, max_size=3).map(lambda items: "[" + ",".join(items) + "]")


ATOMS = st.sampled_from(
    [
        *("null", "true", "0", "-0", "7", "7.0", "1.25", "1.255", "0.1", "2147483648", "16777217"),
        *("9007199254740993", "1e2", "1e37", "1e999", "1e-999", "NaN", "01", "1.", "tru", "+1"),
        *('"7"', '"1.5"', '""', '"x"', '"\\ud800"', '"\\q"', '"\t"', '"2026-01-05T10:00:00Z"'),
        *('"99999999999999999999999999999999999999"', '"1e-2"', json.dumps('{"n":1}')),
    ]
)
STRUCTS = objects(["n", "n", "at", "N", "x"], ATOMS | st.just("1"))
VALUES = ATOMS | STRUCTS | arrays(STRUCTS | ATOMS)
GOOD = st.sampled_from(['{"id":1,"inner":{"n":1}}', '{"items":[{"n":1}],"x":1}', '{"ratio":1}'])
LINES = st.one_of(
    GOOD,
    objects([field.name for field in NESTED.fields] + ["ID", "x"], VALUES),
    objects(["id", "text", "ratio", "small", "price", "ok"], ATOMS),
    st.sampled_from(["", "null", '{"id":1} x', '{"id":1}}', '{"inner":{"n":1}', "{]}"]),
)


@settings(max_examples=seed_count(500))
@given(st.lists(LINES, max_size=5))
def test_the_fast_and_the_careful_path_agree_and_lose_no_line(lines):
    data = "\n".join(['{"id":0}', *lines])
    with mock.patch.object(json_lines, "_CAREFUL_LINES", 1):
        fast = read(data, NESTED, "json")
    with mock.patch.object(FastParser, "parse", return_value=None):
        careful = read(data, NESTED, "json")
    assert repr(fast.rows).replace("-0.0", "0.0") == repr(careful.rows).replace("-0.0", "0.0")
    assert fast.rejected == careful.rejected
    assert len(fast.rows) + len(fast.rejects) == 1 + sum(map(bool, lines))


RENAMED = schema_of(
    id="int",
    text={"type": "string", "from": ["label", "title"]},
    items={"type": "array", "items": {"type": "struct", "properties": INNER}},
)


@pytest.mark.parametrize(
    "line", ['{"ID":1,"Text":"x","ITEMS":[{"N":2}]}', '{"id":1,"Title":"x","items":[{"n":2}]}']
)
def test_other_spellings_never_take_the_careful_path(line):
    with mock.patch.object(json_lines, "parse_record", side_effect=AssertionError):
        result = read(f"{line}\n" * 10_000, RENAMED, "json")
    assert result.rows == [{"id": 1, "text": "x", "items": [{"n": 2, "at": None}]}] * 10_000
    assert result.found.unknown_fields == set()


SPELLED = objects(
    ["id", "ID", "Id", "text", "label", "LABEL", "title", "items", "Items"],
    st.sampled_from(["null", "1", "2", '"x"', '"2026-01-05"', '[{"N":1}]', '[{"n":1,"N":2}]']),
)


@settings(max_examples=seed_count(300))
@given(st.lists(SPELLED, min_size=1, max_size=5))
def test_a_learnt_spelling_changes_no_answer(lines):
    with mock.patch.object(json_lines, "_CAREFUL_LINES", 1):
        fast = read("\n".join(lines), RENAMED, "json")
    with mock.patch.object(FastParser, "parse", return_value=None):
        careful = read("\n".join(lines), RENAMED, "json")
    assert (fast.rows, fast.rejected) == (careful.rows, careful.rejected)
    assert fast.rejects or fast.found.unknown_fields == careful.found.unknown_fields


RESHAPED = schema_of(
    id="int",
    n={"type": "int", "from": "a.n"},
    deep={"type": "string", "from": "a.b.t"},
    labels={"type": "map", "values": "string"},
    counts={"type": "map", "values": "int"},
    raw="json",
    inner_raw={"type": "json", "from": "a.j"},
)


@pytest.mark.parametrize("spacing", [(",", ":"), (", ", ": ")])
def test_paths_maps_and_json_fields_never_take_the_careful_path(spacing):
    raw = {"k": [1.5, {"k": None}, {"k": 'é " }'}]}
    records = [
        {"id": 1, "a": {"n": 2, "b": {"t": "x"}, "j": [1], "z": 0}, "raw": raw},
        {"labels": {"z": "1", "a": 2.5, "q": None}, "counts": {}},
    ]
    lines = "".join(json.dumps(one, separators=spacing) + "\n" for one in records)
    with mock.patch.object(json_lines, "parse_record", side_effect=AssertionError):
        result = read(lines * 3000, RESHAPED, "json")
    none = dict.fromkeys(field.name for field in RESHAPED.fields)
    text = json.dumps(raw, separators=(",", ":"), ensure_ascii=False)
    assert result.rows == 3000 * [
        none | {"id": 1, "n": 2, "deep": "x", "inner_raw": "[1]", "raw": text},
        none | {"labels": [("z", "1"), ("a", "2.5"), ("q", None)], "counts": []},
    ]
    assert result.found.unknown_fields == {"a"}


PLAIN = st.sampled_from(["null", "1", "1", "1.50", '"x"', '"7"', '"\\u00e9"', '": {"', "true"])
LOOSE = st.recursive(
    PLAIN | PLAIN | ATOMS | st.sampled_from(["{ }", '{"k":1,}', "[1}", '{"k" :\t1}']),
    lambda inner: objects(["k", "l", "raw", "labels"], inner) | arrays(inner),
    max_leaves=4,
)
UNDER_A = objects(["n", "N", "b", "j", "z", "b.t"], PLAIN | objects(["t", "t", "z"], PLAIN) | LOOSE)
MEMBERS = st.one_of(
    st.tuples(st.sampled_from(["a", "a", "a", "A", "a.n", "n"]), UNDER_A | PLAIN),
    st.tuples(st.sampled_from(["labels", "counts", "raw", "Raw", "x"]), LOOSE),
    st.tuples(st.sampled_from(["labels", "counts"]), objects(["k", "l", "m"], PLAIN)),
    st.just(("id", "1")),
)
RESHAPED_LINES = st.lists(MEMBERS, max_size=3).map(
    lambda members: "{" + ",".join(f'"{key}":{value}' for key, value in members) + "}"
)


@settings(max_examples=seed_count(300))
@given(
    st.lists(RESHAPED_LINES, min_size=1, max_size=3),
    st.sampled_from(["ignore", "reject", "rescue"]),
)
@example(['{"a":{"z":null}}'], "ignore")
@example(['{"id":1}', '{"x":1,"a":{"z":1}}'], "rescue")
def test_reshaping_changes_no_answer(lines, new_fields):
    with mock.patch.object(json_lines, "_CAREFUL_LINES", 1):
        fast = read("\n".join(lines), RESHAPED, "json", new_fields=new_fields)
    with mock.patch.object(FastParser, "parse", return_value=None):
        careful = read("\n".join(lines), RESHAPED, "json", new_fields=new_fields)
    assert fast.rows == careful.rows
    assert [line for line, _ in fast.rejected] == [line for line, _ in careful.rejected]
    assert fast.rejects or fast.found.unknown_fields == careful.found.unknown_fields
