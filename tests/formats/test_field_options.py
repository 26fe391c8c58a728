"""Options of a field and of CSV that hold in every way of reading."""

import gzip
import io
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from icefeed.errors import BrokenFile
from tests.support.reading import read, schema_of


def load_values(format_, texts, bad_rows="reject", zone=UTC, **options):
    """Returns what a field with these options makes of the texts: values, then rejects' codes."""
    if format_ == "csv":
        data = "id,v\n" + "".join(f"{at},{text}\n" for at, text in enumerate(texts))
    elif format_ == "json":
        quoted = (
            t if t.strip("-0123456789.") == "" and t[:2] not in ("00", "-") else f'"{t}"'
            for t in texts
        )
        data = "".join(f'{{"id":{at},"v":{text}}}\n' for at, text in enumerate(quoted))
    else:
        out = io.BytesIO()
        pq.write_table(pa.table({"id": range(len(texts)), "v": texts}), out)
        data = out.getvalue()
    result = read(data, schema_of(id="int", v=options), format_, zone=zone, bad_rows=bad_rows)
    return [*result.column("v"), *(reject.cause.code for reject in result.rejects)]


@pytest.mark.parametrize("bad_rows", ["reject", "rescue"])
@pytest.mark.parametrize("format_", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    ("options", "texts", "expected"),
    [
        (
            {"type": "date", "null_values": "00000000"},
            ["00000000", "20260105"],
            [None, date(2026, 1, 5)],
        ),
        ({"type": "int", "null_values": ["-", "-999"]}, ["-", "-999", "0"], [None, None, 0]),
        ({"type": "double", "null_values": ["-9.0"]}, ["-9.0", "-9"], [None, -9]),
        ({"type": "string", "null_values": ["n/a"]}, ["n/a", "N/A"], [None, "N/A"]),
        ({"type": "array", "null_values": ["-"]}, ["-"], [None]),
        (
            {"type": "decimal(4,2)", "round": "true"},
            ["0.125", "-0.125", "19.989999999999998"],
            [Decimal("0.13"), Decimal("-0.13"), Decimal("19.99")],
        ),
        (
            {"type": "date", "format": "epoch_days"},
            ["20458", "-1"],
            [date(2026, 1, 5), date(1969, 12, 31)],
        ),
        ({"type": "date", "format": "excel"}, ["46027"], [date(2026, 1, 5)]),
        (
            {"type": "timestamp", "format": "epoch_nanos"},
            ["1767571200000001999"],
            [datetime(2026, 1, 5, 0, 0, 0, 1, UTC)],
        ),
        (
            {"type": "timestamp", "format": "epoch_days"},
            ["20458"],
            [datetime(2026, 1, 5, tzinfo=UTC)],
        ),
    ],
)
def test_an_option_holds_in_every_format(format_, bad_rows, options, texts, expected):
    assert load_values(format_, texts, bad_rows, **options) == expected


def test_round_excel_days_and_null_values_at_their_limits():
    assert load_values("csv", ["99.995"], type="decimal(4,2)", round="true") == ["out_of_range"]
    assert load_values("csv", ["59", "46027.5"], type="date", format="excel") == [
        "out_of_range",
        "inexact",
    ]
    assert load_values("parquet", [-999.0, 1.5], type="double", null_values="-999") == [None, 1.5]
    local = load_values(
        "csv",
        ["46027.3333333333"],
        zone=ZoneInfo("Europe/Berlin"),
        type="timestamp",
        format="excel",
    )
    assert local == [datetime(2026, 1, 5, 7, tzinfo=UTC)]


@pytest.mark.parametrize("with_text", [True, False])
@pytest.mark.parametrize("mark", ["||", "¦", "~|~", ", "])
def test_a_delimiter_may_be_any_text(mark, with_text):
    text = f'id{mark}name\n1{mark}"a{mark}b"\n2{mark}c|d,\nx{mark}"e{mark}"\n'
    result = read(text, schema_of(id="int", name="string"), "csv", delimiter=mark)
    assert result.column("name") == [f"a{mark}b", "c|d,"]
    assert (result.found.header.decode(), result.rejects[0].record.text.decode()) == (
        f"id{mark}name",
        f'x{mark}"e{mark}"',
    )
    strings = schema_of(id="string", name="string")
    again = read(text, strings, "csv", delimiter=mark, header=True, kept=result.kept(with_text))
    assert again.rows == [{"id": "x", "name": f"e{mark}"}]


@pytest.mark.parametrize("between", ["", "\n", "\n\n "])
@pytest.mark.parametrize("space", ["", "\n  "])
def test_a_field_from_around_the_rows_comes_along_even_into_a_reject(between, space):
    wrappers = [
        f'{{{space}"meta":{{"group":"a"}},"rows":[{{"id":1,"group":"own"}},{{"id":"x"}}]}}',
        f'{{{space}"rows":[{{"id":2}}],"meta":{{"group":"b"}}}}',
        f'{{{space}"rows":[{{"id":3}}]}}',
    ]
    outer = {"type": "string", "from": "$.meta.group"}
    path = {"records_path": ("rows",)}
    result = read(
        gzip.compress(between.join(wrappers).encode()), schema_of(id="int", g=outer), "json", **path
    )
    assert result.rows == [{"id": 1, "g": "a"}, {"id": 2, "g": "b"}, {"id": 3, "g": None}]
    assert result.found.unknown_fields == {"group"}
    again = read("", schema_of(id="string", g=outer), "json", kept=result.kept(), **path)
    assert again.rows == [{"id": "x", "g": "a"}]


def test_json_in_bytes_fills_a_struct_or_a_path():
    out = io.BytesIO()
    pq.write_table(pa.table({"a": [b'{"n":1}', b"\xff"], "b": [b'{"n":2}'] * 2}), out)
    struct = {"type": "struct", "properties": [{"name": "n", "type": "int"}]}
    result = read(out.getvalue(), schema_of(a=struct, n={"type": "int", "from": "b.n"}), "parquet")
    assert (result.rows, result.rejected) == ([{"a": {"n": 1}, "n": 2}], [(2, "a")])


def test_orc_holds_the_end_of_time(monkeypatch):
    times = [*[datetime.fromisoformat("2026-01-05T01:02:03.000004")] * 3000, datetime.max, None]  # noqa: DTZ901
    columns = {
        "id": range(len(times)),
        "t": times,
        "all": [[time] for time in times],
        "other": [1] * len(times),
    }
    out = io.BytesIO()
    orc.write_table(pa.table(columns), out)
    schema = schema_of(id="int", t="timestamp_ntz", all={"type": "array", "items": "timestamp_ntz"})
    result = read(out.getvalue(), schema, "orc")
    assert (result.column("id"), result.column("t"), result.column("all")) == (
        list(columns["id"]),
        times,
        columns["all"],
    )
    monkeypatch.setattr("icefeed.extras.find_spec", lambda _name: None)
    with pytest.raises(BrokenFile, match=r"needs the library pyorc.*\[orc\]"):
        read(out.getvalue(), schema, "orc")
