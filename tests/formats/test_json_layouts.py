"""JSON that is not one object a line."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from tests.support.reading import read, schema_of

SCHEMA = schema_of(id="int", note="json")
LAYOUTS = {
    "lines": lambda rows: "\n".join(map(json.dumps, rows)),
    "lines that end in CR": lambda rows: "\r".join(map(json.dumps, rows)),
    "lines that end in a comma": lambda rows: ",\n".join(map(json.dumps, rows)),
    "array": json.dumps,
    "an array on each line": lambda rows: "\n".join(json.dumps([row]) for row in rows),
    "pretty array": lambda rows: json.dumps(rows, indent=2),
    "pretty objects": lambda rows: "\r\n".join(json.dumps(row, indent="\t") for row in rows),
    "run together": lambda rows: "".join(map(json.dumps, rows)),
    "Records": lambda rows: json.dumps({"a": [{"id": -1}], "b": {"Records": rows}, "c": "]"}),
    "pretty Records": lambda rows: json.dumps({"B": {"records": rows}}, indent=1),
    "Records on each line": lambda rows: "\n".join(
        json.dumps({"b": {"Records": [r]}}) for r in rows
    ),
}
NOTES = st.recursive(
    st.integers(0, 9) | st.text('x}]"\\,\n', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.fixed_dictionaries({"id": inner}),
    max_leaves=4,
)


@settings(max_examples=400)
@given(
    st.lists(st.fixed_dictionaries({"id": st.integers(0, 9) | st.just("bad"), "note": NOTES})),
    st.sampled_from(sorted(LAYOUTS)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(5, 99),
)
def test_every_layout_gives_each_row_once_however_it_is_cut(rows, layout, encoding, block_bytes):
    path = ("b", "Records") if "Records" in layout else ()
    with mock.patch.object(streams, "BLOCK_BYTES", block_bytes):
        result = read(LAYOUTS[layout](rows).encode(encoding), SCHEMA, "json", records_path=path)
    loaded = [{"id": row["id"], "note": json.loads(row["note"])} for row in result.rows]
    assert loaded == [row for row in rows if row["id"] != "bad"]
    assert [json.loads(r.record.text) for r in result.rejects] == [
        r for r in rows if r["id"] == "bad"
    ]


@pytest.mark.parametrize(
    ("text", "ids", "rejected"),
    [
        ('[\n {"id": 1},\n 5,\n {"id":\n tru},\n [{"id": 9}],\n {"id": 2}\n]', [1, 2], [3, 4, 6]),
        ('{"id":1}{"id":2}{"id":', [1, 2], [1]),
        ('{"id":0,"note":[\n{"id":1}\n{"id":2}', [1, 2], [1]),
        ('{"id":1}\n{"id":0,"note":\n  {"id":9}\n}\n{"id":2}', [1, 2], [2, 3, 4]),
        ('{"id":1}\n{\n "id":2,"note":\n{"id":9}\n}', [1, 2], []),
        ('// exported today\n[\n {\n  "id": 1\n }\n]', [1], [1]),
        ('{\n{"id":1}\n{"id":2}', [1, 2], [1]),
        ('{"id":1}\n\0\0\n{"id":2}', [1, 2], [2]),
        ('{\n "id":0,"note":[\n  {"id":9}\n{\n "id":1\n}\n{\n "id":"x"\n}', [1], [1, 7]),
        ('[INFO] starting\n{"id":1}', [1], [1]),
        ('[{"id":1,"note":"a\nb"},{"id":2}]', [2], [1]),
    ],
)
def test_a_bad_record_costs_itself_only_and_no_inner_object_becomes_a_row(text, ids, rejected):
    result = read(text, SCHEMA, "json")
    assert (result.column("id"), sorted(line for line, _ in result.rejected)) == (ids, rejected)


@pytest.mark.parametrize(("text", "message"), [('[{"id":1},{"id"', "cut off"), ("[{}}]", "line 1")])
def test_an_array_that_does_not_close_fails_the_file(text, message):
    with pytest.raises(BrokenFile, match=message):
        read(text, SCHEMA, "json")


def test_an_object_without_the_records_path_is_a_reject(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 7)
    digest = b'{"other": [1], "Records": null}'
    result = read(b'{"Records":[]}' + digest, SCHEMA, "json", records_path=("Records",))
    (reject,) = result.rejects
    assert (reject.record.text, reject.cause.code) == (digest, "no_array")


@pytest.mark.parametrize(("depth", "rejects"), [(99, 0), (100, 1)])
@pytest.mark.parametrize("key", ["note", "unknown"])
def test_the_deepest_nesting_is_the_same_on_both_paths(depth, rejects, key):
    line = f'{{"id":1,"{key}":{"[" * depth}{"]" * depth}}}'
    assert (
        len(read(line, SCHEMA if key == "note" else schema_of(id="int"), "json").rejects) == rejects
    )


def test_keys_that_are_data_do_not_become_a_column_each():
    lines = [json.dumps({"id": 1, "by": {f"{n}-{k}": 1 for k in range(30)}}) for n in range(3000)]
    result = read("\n".join(lines), schema_of(id="int"), "json")
    assert (result.table.num_rows, result.found.unknown_fields) == (3000, {"by"})
