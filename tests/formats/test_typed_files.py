import gzip
import io
import json
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import fastavro
import pyarrow as pa
import pytest

from icefeed.errors import BrokenFile
from tests.support.reading import read, schema_of
from tests.support.writing import written

NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)
NOON_NANOS = int(NOON.timestamp()) * 10**9
ID = uuid.UUID(int=1)
UNFIT = object()
TYPED = pytest.mark.parametrize("format_", ["parquet", "orc", "avro"])


@pytest.mark.parametrize(
    ("column", "type_", "value"),
    [
        (pa.array([2**63], pa.uint64()), "decimal(20,0)", Decimal(2**63)),
        (pa.array([2**63], pa.uint64()), "bigint", UNFIT),
        (pa.array([2**53 + 1]), "double", UNFIT),
        (pa.array([2.0**60]), "bigint", 2**60),
        (pa.array([1.5], pa.float16()), "decimal(3,1)", Decimal("1.5")),
        (pa.array([Decimal("1.50")]), "double", 1.5),
        (pa.array([Decimal("12.5")]).view(pa.decimal128(2, 1)), "decimal(2,1)", UNFIT),
        (pa.array([Decimal("1.55")]), "decimal(3,1)", UNFIT),
        (pa.array(["12"], pa.large_string()).dictionary_encode(), "int", 12),
        (pa.array([b"12"]), "int", 12),
        (pa.array([b"\xff"]), "string", UNFIT),
        (pa.array([b"\xff"]).view(pa.string()), "string", UNFIT),
        (pa.array([b"\xff"], pa.binary(1)), "binary", b"\xff"),
        (pa.array([ID.bytes], pa.uuid()), "string", str(ID)),
        (pa.array([time(1, 2)]), "string", "01:02:00"),
        (pa.array([NOON_NANOS], pa.timestamp("ns", "Asia/Tokyo")), "timestamp", NOON),
        (pa.array([NOON_NANOS + 1], pa.timestamp("ns", "UTC")), "timestamp", NOON),
        (pa.array([NOON_NANOS + 1], pa.timestamp("ns")), "string", "2026-01-05T12:00:00.000000001"),
        (pa.array([datetime(2026, 1, 5, 13)]), "timestamp", NOON),  # noqa: DTZ001
        (pa.array([NOON]), "timestamp_ntz", UNFIT),
        (pa.array([12345678901.0]), "string", "12345678901"),
        (pa.array([12345678901.5]), "string", "12345678901.5"),
        (pa.array([Decimal(0)], pa.decimal128(18, 8)), "string", "0.00000000"),
        (pa.array([2**31 - 1], pa.date32()), "string", "infinity"),
        (pa.array([2**31 - 1], pa.date32()), "date", UNFIT),
        (pa.array([1 - 2**63], pa.timestamp("us", "UTC")), "string", "-infinity"),
        (pa.array([2**63 - 1], pa.timestamp("us", "UTC")), "timestamp", UNFIT),
        (pa.array(["test"]), "binary", b"test"),
        (pa.array(["dGVzdA=="]), {"type": "binary", "format": "base64"}, b"test"),
        (pa.array([b"00"]), {"type": "binary", "format": "hex"}, b"00"),
        (pa.array([Decimal(123456789012345679)], pa.decimal128(38, 10)), "double", UNFIT),
        (pa.array([1234567890123456.0]), "float", UNFIT),
        (pa.array([1e-50]), "float", UNFIT),
        (pa.array([1e15]), "bigint", 10**15),
        (pa.array([[("k", 1), ("k", 2)]], pa.map_(pa.string(), pa.int8())), {"type": "map"}, UNFIT),
        (pa.array([NOON]), "date", UNFIT),
        (pa.array([NOON.replace(hour=0)]), "date", date(2026, 1, 5)),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), {"type": "array"}, ["1", "2"]),
        (pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), {"type": "map"}, [("1", "2")]),
    ],
)
def test_a_column_of_another_type_is_converted_only_if_nothing_is_lost(column, type_, value):
    data = written(pa.table({"a": column}), "parquet")
    result = read(data, schema_of(a=type_), "parquet", zone=ZoneInfo("Europe/Berlin"))
    assert (result.column("a"), result.rejected) == (
        ([], [(1, "a")]) if value is UNFIT else ([value], [])
    )


@pytest.mark.parametrize("wrap", [lambda values: values, lambda values: [[v] for v in values]])
def test_int96_is_an_instant_that_is_not_wrapped(wrap):
    def load(values, unit):
        kind = pa.timestamp(unit) if wrap([0]) == [0] else pa.list_(pa.timestamp(unit))
        table = pa.table({"a": pa.array(wrap(values), kind)})
        data = written(table, "parquet", use_deprecated_int96_timestamps=True, store_schema=False)
        type_ = "timestamp" if wrap([0]) == [0] else {"type": "array", "items": "timestamp"}
        return read(data, schema_of(a=type_), "parquet", zone=ZoneInfo("Asia/Tokyo"))

    far = datetime(9999, 12, 31, tzinfo=UTC)
    assert load([far, NOON], "us").column("a") == wrap([far, NOON])
    result = load([NOON_NANOS, NOON_NANOS + 1], "ns")
    assert result.column("a") == wrap([NOON, NOON])
    assert result.notes == ["times cut to the microsecond: a"]


@TYPED
def test_a_reject_has_its_row_number_and_the_whole_row(format_):
    rows = [{"id": 2**31 if n == 4999 else n, "other": "x"} for n in range(5000)]
    result = read(gzip.compress(written(rows, format_)), schema_of(id="int"), format_)
    (reject,) = result.rejects
    assert (reject.record.line, json.loads(reject.record.text)) == (5000, rows[-1])
    assert result.column("id") == list(range(4999))


@TYPED
def test_a_file_that_is_cut_off_foreign_or_of_another_format_fails(format_):
    whole = written([{"id": n} for n in range(999)], format_)
    other = written([{"id": 1}], "avro" if format_ == "orc" else "orc")
    for data, message in (
        (whole[:-1], "cannot be read as"),
        (whole[: len(whole) // 2], "cannot be read as"),
        (b"id\n1\n", "cannot be read as"),
        (other, f"not {format_}; set source.file.format"),
        (written([{"x": 1}], format_), r"none of its columns \('x'\)"),
    ):
        with pytest.raises(BrokenFile, match=message):
            read(data, schema_of(id="int"), format_)


def test_two_columns_of_one_name_fail_the_file():
    with pytest.raises(BrokenFile, match="two columns named 'id'"):
        read(written(pa.table([[1], [2]], ["id", "id"]), "parquet"), schema_of(id="int"), "parquet")


def test_one_far_date_in_avro_costs_its_row_only():
    at = {"type": "long", "logicalType": "timestamp-millis"}
    data = io.BytesIO()
    schema = {"type": "record", "name": "row", "fields": [{"name": "at", "type": at}]}
    fastavro.writer(data, schema, [{"at": 10**15}, {"at": NOON}])
    result = read(data.getvalue(), schema_of(at="timestamp"), "avro")
    assert (result.column("at"), result.rejected) == ([NOON], [(1, "at")])


@pytest.mark.parametrize("type_", ["json", "string"])
def test_json_inside_a_nested_column_keeps_its_kind_also_through_a_retry(tmp_path, type_):
    path = tmp_path / "nested.parquet"
    values = """['5'::JSON, '"5"'::JSON, '{"a": 1.50}'::JSON, 'null'::JSON]"""
    note = f"{{items: {values}, by_key: MAP {{'k': 'true'::JSON}}, text: '5'}}"
    duckdb.sql(f"COPY (SELECT 'x' AS id, {note} AS note) TO '{path}'")
    wanted = ['{"items":[5,"5",{"a":1.50},null],"by_key":{"k":true},"text":"5"}']
    fitting = schema_of(id="string", note=type_)
    assert read(path.read_bytes(), fitting, "parquet").column("note") == wanted
    rejected = read(path.read_bytes(), schema_of(id="int", note=type_), "parquet")
    assert read(b"", fitting, "parquet", kept=rejected.kept()).column("note") == wanted
