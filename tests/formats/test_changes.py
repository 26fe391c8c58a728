"""The files of DMS and Debezium as changes, seen through `preview`. No Spark is needed."""

import base64
import io
import json
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import icefeed
from tests.support.changes import PLACEHOLDER, column, event, lines, with_schema

LOAD, CHANGES = "LOAD00000001", "20260105-101700123"
ID_AND_NOTE = "source.schema = [{ name: id, type: int }, { name: note, type: string }]"


@pytest.fixture
def preview(tmp_path):
    def of(tool, format_, files, *settings):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = f"""
            source {{ changes = {tool}, file {{ format = {format_}, path = "{tmp_path}" }} }}
            destination {{ table = t, keys = [id] }}"""
        return icefeed.Feed.from_string("\n".join([config, *settings])).preview()

    return of


def in_order(found):
    """Each change as its operation and its values."""
    rows = sorted(found.rows.to_pylist(), key=lambda row: row.pop("_change_order"))
    return [tuple(row.values()) for row in rows]


def parquet(rows, schema=None, **metadata):
    table, out = pa.Table.from_pylist(rows, schema), io.BytesIO()
    pq.write_table(table.replace_schema_metadata(metadata), out)
    return out.getvalue()


@pytest.mark.parametrize("schema", [ID_AND_NOTE, "destination.keys = [_c0]"])
@pytest.mark.parametrize("load", ["1,I\n2,NULL\n", "I,1,I\nI,2,\n"])
def test_dms_csv_with_and_without_the_op_cell(preview, load, schema):
    files = {f"{CHANGES}.csv": 'U,1,"a\nD,b"\nD,2,\n', f"{LOAD}.csv": load}
    found = preview("dms", "csv", files | {"20260105-091700999.csv": "I,3,c\n"}, schema)
    assert in_order(found) == [
        *[("I", 1, "I"), ("I", 2, None)],
        *[("I", 3, "c"), ("U", 1, "a\nD,b"), ("D", 2, None)],
    ]


def test_a_first_column_of_the_tables_own_is_not_taken_for_the_op(preview):
    schema = "source.schema = [{ name: id, type: string }, { name: note, type: string }]"
    files = {f"{LOAD}.csv": "I,one\nX,ten\n", f"{CHANGES}.csv": "I,D,two\nX,V,five\nU,I\nI,U,six\n"}
    found = preview("dms", "csv", files, schema)
    assert in_order(found) == [
        *[("I", "I", "one"), ("I", "X", "ten")],
        *[("I", "D", "two"), ("I", "U", "six")],
    ]
    assert found.rejects["code"].to_pylist() == ["bad_value", "cell_count"]


def dms_fields(*types):
    fields = (f"{{ name: {name}, type: {type_} }}" for name, type_ in map(str.split, types))
    return f"source.schema = [{', '.join(fields)}]"


@pytest.mark.parametrize(
    ("fields", "load", "rows"),
    [
        (("id string", "name string"), "I,k1,Ann\nI,k2,Bo\n", [("k1", "Ann"), ("k2", "Bo")]),
        (("id int", "name string"), "I,1,Ann\n", [(1, "Ann")]),
        (("name string", "id int"), "I,Ann,1\n", [("Ann", 1)]),
    ],
)
def test_a_load_with_op_stays_in_place_after_the_table_gained_a_column(preview, fields, load, rows):
    schema = dms_fields(*fields, "more string")
    found = preview("dms", "csv", {f"{LOAD}.csv": load}, schema, "source.file.csv.ragged = allow")
    assert in_order(found) == [("I", *row, None) for row in rows]


def test_a_column_of_the_tables_own_may_be_all_i(preview):
    schema = dms_fields("state string", "id int", "day date")
    found = preview("dms", "csv", {f"{LOAD}.csv": "I,1,2026-01-05\nI,2,NULL\n"}, schema)
    assert in_order(found) == [("I", "I", 1, date(2026, 1, 5)), ("I", "I", 2, None)]


def test_a_load_whose_first_cell_may_be_either_fails_until_it_has_a_header(preview):
    schema = dms_fields("state string", "id string", "more string")
    rows = "I,new,k1\nI,old,k2\n"
    (file,) = preview("dms", "csv", {f"{LOAD}.csv": rows}, schema).files
    assert "give the file a header, with Op or without" in file.error
    found = preview("dms", "csv", {f"{LOAD}.csv": "Op,state,id\n" + rows}, schema)
    assert in_order(found) == [("I", "new", "k1", None), ("I", "old", "k2", None)]


def test_the_members_of_an_archive_of_dms_files_go_by_their_own_names(preview):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(f"t/{CHANGES}.csv", "U,1,last\n")
        archive.writestr("t/20260105-091700999.csv", "U,2,other\nU,1,second\n")
        archive.writestr(f"t/{LOAD}.csv", "I,1,first\n")
    found = preview("dms", "csv", {"a.zip": out.getvalue()}, "destination.keys = [_c0]")
    assert [note for _, _, note in in_order(found)] == ["first", "other", "second", "last"]


def test_dms_files_that_mix_tables_fail(preview):
    def record(table):
        about = {"record-type": "data", "operation": "insert", "table-name": table}
        return {"data": {"id": 1}, "metadata": about}

    (file,) = preview("dms", "json", {"a": lines(record("a"), record("b"))}, ID_AND_NOTE).files
    assert "events of two tables, 'a' and 'b'" in file.error
    found = preview("dms", "csv", {"CDC_TXN-20260105101700.csv": "1,a\n"}, ID_AND_NOTE)
    assert any("PreserveTransactions" in (file.error or "") for file in found.files)


def test_a_dms_table_of_text_only_keeps_its_first_row(preview):
    files = {f"{LOAD}.csv": "DE,Germany\nFR,France\n", f"{CHANGES}.csv": "U,FR,Gaul\n"}
    found = preview("dms", "csv", files, "destination.keys = [_c0]")
    assert in_order(found) == [("I", "DE", "Germany"), ("I", "FR", "France"), ("U", "FR", "Gaul")]


def test_a_column_without_a_name_or_a_value_keeps_its_place(preview):
    files = {f"{LOAD}.csv": "1,,c\n", f"{CHANGES}.csv": "U,1,b,c\n"}
    found = preview("dms", "csv", files, "destination.keys = [_c0]")
    assert in_order(found) == [("I", 1, None, "c"), ("U", 1, "b", "c")]


@pytest.mark.parametrize("format_", ["csv", "parquet", "json"])
def test_dms_files_with_names_for_their_columns(preview, format_):
    def written(*rows):
        if format_ == "csv":
            return "".join(",".join(map(str, r)) + "\n" for r in (rows[0], *map(dict.values, rows)))
        return parquet(list(rows)) if format_ == "parquet" else lines(*rows)

    changes = written(
        {"Op": "U", "id": 1, "op": "x", "new": 5}, {"Op": "D", "id": 2, "op": "y", "new": 6}
    )
    found = preview("dms", format_, {CHANGES: changes, LOAD: written({"id": 1, "op": "a"})})
    rows = sorted(found.rows.to_pylist(), key=lambda row: row.pop("_change_order"))
    assert rows == [
        {"_change_op": "I", "id": 1, "op": "a", "new": None},
        {"_change_op": "U", "id": 1, "op": "x", "new": 5},
        {"_change_op": "D", "id": 2, "op": None, "new": None},
    ]


def test_dms_records_from_a_stream(preview):
    def record(operation, second, kind="data", **data):
        time = f"2026-01-05T10:00:0{second}.250000Z"
        return {
            "data": data,
            "metadata": {"timestamp": time, "record-type": kind, "operation": operation},
        }

    records = [
        record("create-table", 0, "control"),
        record("delete", 3, id=1),
        record("load", 4, id=1),
    ]
    records += [record("update", 2, id=1), record("truncate-table", 5, "control")]
    found = preview("dms", "json", {"a": "".join(map(json.dumps, records))})
    assert in_order(found) == [("I", 1), ("U", 1), ("D", 1)]
    assert "'truncate-table' is no change of one row" in found.rejects["reason"][0].as_py()


@pytest.mark.parametrize(
    "shaped",
    [
        lambda one: one,
        lambda one: with_schema(one) if one else {"schema": None, "payload": None},
        lambda one: {"key": {"id": 1}, "value": one},
    ],
)
def test_debezium_events_are_ordered_by_their_sending_and_then_the_log(preview, shaped):
    events = [
        event("u", 2000, 100, id=1, note="third"),
        event("u", 2000, 99, id=1, note="second"),
        event("d", 10000, 5, id=1, note=None),  # After a failover.
        None,
        event("m", 10001),
        event("r", 999, 500, id=1, note="first"),
        event("t", 10002),
    ]
    found = preview("debezium", "json", {"a.json": lines(*map(shaped, events))})
    assert in_order(found) == [
        ("I", 1, "first"),
        ("U", 1, "second"),
        ("U", 1, "third"),
        ("D", 1, None),
    ]
    assert not found.rejects


naive = datetime.fromisoformat
TIME = "io.debezium.time."
DECIMAL = "org.apache.kafka.connect.data.Decimal"
VALUES = [
    (column("x", "int32", TIME + "Date"), -1, date(1969, 12, 31)),
    (
        column("x", "int64", TIME + "Timestamp"),
        1529507596945,
        naive("2018-06-20 15:13:16.945"),
    ),
    (
        column("x", "int64", TIME + "MicroTimestamp"),
        1529507596945104,
        naive("2018-06-20 15:13:16.945104"),
    ),
    (column("x", "int64", TIME + "NanoTimestamp"), 1000, naive("1970-01-01 00:00:00.000001")),
    (
        column("x", "string", TIME + "ZonedTimestamp"),
        "2018-06-20T13:13:16Z",
        datetime(2018, 6, 20, 13, 13, 16, tzinfo=UTC),
    ),
    (column("x", "int64", TIME + "MicroTime"), -90061000001, "-25:01:01.000001"),
    (
        column("x", "bytes", DECIMAL, scale="2", **{"connect.decimal.precision": "10"}),
        "+y4=",
        Decimal("-12.34"),
    ),
    (
        column("x", "struct", "io.debezium.data.VariableScaleDecimal"),
        {"scale": 3, "value": "BNI="},
        "1.234",
    ),
    (column("x", "bytes"), "AP8=", b"\x00\xff"),
    (
        column("x", "array") | {"items": {"type": "int32", "name": TIME + "Date"}},
        [1, None],
        [date(1970, 1, 2), None],
    ),
]


@pytest.mark.parametrize(("added", "written", "value"), VALUES)
def test_a_value_has_the_type_that_its_events_schema_names(preview, added, written, value):
    before = with_schema(event("c", 1, id=1))
    after = with_schema(event("c", 2, id=2, x=written), added)
    found = preview("debezium", "json", {"a.json": lines(before, after)})
    assert found.rows["x"].to_pylist() == [None, value]


def test_the_members_of_a_struct_are_decoded_too(preview):
    members = [column("day", "int32", TIME + "Date"), column("sum", "bytes", DECIMAL, scale="0")]
    sent = event("c", 1, id=1, x={"day": 1, "sum": "1500"})
    described = with_schema(sent, column("x", "struct") | {"fields": members})
    found = preview("debezium", "json", {"a.json": lines(described)})
    assert found.rows["x"].to_pylist() == [{"day": date(1970, 1, 2), "sum": -2646732}]


AMOUNT = 'source.fields = [{ name: x, type: "decimal(12,2)" %s }]'


@pytest.mark.parametrize("format_", ["json", "parquet"])
def test_a_decimal_that_the_file_calls_a_string_is_no_base64(preview, format_):
    events = [event("c", 1, 1, id=1, x="1500"), event("c", 2, 2, id=2, x="15.5")]
    if format_ == "json":
        content = lines(*(with_schema(one, column("x", "string")) for one in events))
    else:
        content = parquet(events)
    found = preview("debezium", format_, {"a": content}, AMOUNT % "")
    assert found.rows["x"].to_pylist() == [1500, Decimal("15.5")]


@pytest.mark.parametrize(
    ("field", "written", "values"),
    [
        (AMOUNT, "1500", {"digits": 1500, "base64": Decimal("-26467.32")}),
        (AMOUNT, "15E3", {"digits": 15000, "base64": Decimal("-26498.01")}),
        (
            "source.fields = [{ name: x, type: binary %s }]",
            "deadbeef",
            {"hex": bytes.fromhex("deadbeef"), "base64": base64.b64decode("deadbeef")},
        ),
    ],
)
def test_text_with_two_readings_is_rejected_until_a_format_tells(preview, field, written, values):
    files = {"a": lines(event("c", 1, id=1, x=written), event("c", 2, id=2, x=None))}
    (reject,) = preview("debezium", "json", files, field % "").rejects.to_pylist()
    assert (reject["code"], "`format" in reject["reason"]) == ("ambiguous", True)
    for format_, value in values.items():
        found = preview("debezium", "json", files, field % f", format: {format_}")
        assert found.rows["x"].to_pylist() == [value, None]


def test_a_decimal_has_a_format_only_in_debeziums_events(preview):
    with pytest.raises(icefeed.ConfigError, match=r"only goes with source\.changes = debezium"):
        preview("dms", "json", {}, AMOUNT % ", format: base64")


@pytest.mark.parametrize(
    ("kind", "written", "word"),
    [
        ("MicroTimestamp", 9223372036825200000, "infinity"),
        ("Timestamp", -9223372036832400, "-infinity"),
        ("NanoTimestamp", 2**63 - 1, "infinity"),
        ("Date", -2147472692, "infinity"),
        ("ZonedTimestamp", "-infinity", "-infinity"),
    ],
)
def test_infinity_leaves_the_column_its_type_and_may_be_called_null(preview, kind, written, word):
    added = column("x", "string" if kind == "ZonedTimestamp" else "int64", TIME + kind)
    events = (event("c", 1, id=1, x=written), event("c", 2, id=2, x=None))
    files = {"a": lines(*(with_schema(one, added) for one in events))}
    found = preview("debezium", "json", files)
    assert pa.types.is_temporal(found.rows["x"].type)
    assert f'null_values: ["{word}"]' in found.rejects["reason"][0].as_py()
    for null in (word, written):
        fields = f'source.fields = [{{ name: x, null_values: ["{null}"] }}]'
        assert preview("debezium", "json", files, fields).rows["x"].to_pylist() == [None, None]


BYTES = PLACEHOLDER.encode()


@pytest.mark.parametrize(
    ("type_", "written", "read"),
    [
        ("string", base64.b64encode(BYTES).decode(), PLACEHOLDER),
        ("string", BYTES.hex(), PLACEHOLDER),
        ("binary", BYTES.hex(), BYTES),
        ("array, items: string", ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"], [PLACEHOLDER]),
        ("array, items: string", [base64.b64encode(BYTES).decode()], [PLACEHOLDER]),
        ("array, items: int", list(BYTES), list(BYTES)),
    ],
)
def test_each_spelling_of_the_placeholder_becomes_that_of_the_merge(preview, type_, written, read):
    fields = f"source.fields = [{{ name: x, type: {type_} }}]"
    found = preview("debezium", "json", {"a": lines(event("u", 1, id=1, x=written))}, fields)
    (row,) = found.rows.to_pylist()
    assert (row["x"], row["_change_order"][-2:]) == (read, " +")


def of_table(table, op, **row):
    sent = event(op, 1, **row)
    return sent | {"source": sent["source"] | {"db": "shop", "table": table}}


@pytest.mark.parametrize(
    "other",
    [
        of_table("customers", "c", id=2, note="b"),
        of_table("orders_paid", "c", id=2, sum=5),
        of_table("orders_2", "c", id=1, note="b"),
    ],
)
def test_a_file_with_events_of_two_tables_fails(preview, other):
    events = lines(of_table("orders", "c", id=1, note="a"), other)
    (file,) = preview("debezium", "json", {"a": events}, ID_AND_NOTE).files
    assert "events of two tables, 'shop.orders' and" in file.error


def test_a_row_may_move_between_the_partitions_of_a_table(preview):
    moves = [("orders_eu", "c"), ("orders_eu", "d"), ("orders_us", "c")]
    events = lines(*(of_table(table, op, id=1, note="a") for table, op in moves))
    found = preview("debezium", "json", {"a": events}, ID_AND_NOTE)
    assert in_order(found) == [("I", 1, "a"), ("D", 1, None), ("I", 1, "a")]


def test_an_endless_time_is_rejected(preview):
    endless = with_schema(event("c", 1, id=1, x=9223372036825200000), VALUES[2][0])
    typed = "source.fields = [{ name: x, type: timestamp_ntz }]"
    good = with_schema(event("c", 1, id=2, x=0), VALUES[2][0])
    found = preview("debezium", "json", {"a.json": lines(endless, good)}, typed)
    assert found.rejects["code"].to_pylist() == ["out_of_range"]


def test_without_a_schema_the_fields_types_tell_how_to_decode(preview):
    fields = """source.fields = [
        { name: day, type: date }, { name: price, type: "decimal(10,2)" }
        { name: count, type: "decimal(10,0)" }, { name: at, type: timestamp, format: epoch_micros }
    ]"""
    events = [
        event("c", 1, id=1, day=1, price="BNI=", count="AQ==", at=1),
        event("c", 2, id=2, day="1970-01-03", price="12.30", count="123", at=None),
        event("c", 3, id=3, count="1234"),
    ]
    found = preview("debezium", "json", {"a.json": lines(*events)}, fields)
    assert in_order(found) == [
        ("I", 1, date(1970, 1, 2), Decimal("12.34"), 1, datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
        ("I", 2, date(1970, 1, 3), Decimal("12.30"), 123, None),
    ]
    assert found.rejects["code"].to_pylist() == ["ambiguous"]


def typed_events(format_, events):
    """As Kafka Connect's S3 sink writes them."""
    day = {"type": "int", "connect.name": TIME + "Date"}
    row = [{"name": "id", "type": "int"}, {"name": "day", "type": ["null", day]}]
    source = {
        "type": "record",
        "name": "Source",
        "fields": [{"name": "lsn", "type": ["null", "long"]}],
    }
    fields = {
        "before": ["null", {"type": "record", "name": "Value", "fields": row}],
        "after": ["null", "Value"],
        "source": source,
        "op": "string",
        "ts_ms": "long",
    }
    schema = {
        "type": "record",
        "name": "Envelope",
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }
    if format_ == "parquet":
        return parquet(events, **{"parquet.avro.schema": json.dumps(schema)})
    fastavro.writer(out := io.BytesIO(), schema, events)
    return out.getvalue()


@pytest.mark.parametrize("format_", ["parquet", "avro"])
def test_debezium_in_typed_files(preview, format_):
    events = [event("c", 1, 1, id=1, day=20458), event("d", 2, 2, id=1, day=None)]
    found = preview("debezium", format_, {"a": typed_events(format_, events)})
    assert in_order(found) == [("I", 1, date(2026, 1, 5)), ("D", 1, None)]


@pytest.mark.parametrize("format_", ["csv", "json", "parquet"])
def test_flattened_debezium(preview, format_):
    rows = [
        {"id": 1, "__own": "b", "__deleted": "true", "__source_ts_ms": 10},
        {"id": 1, "__own": "a", "__deleted": "false", "__source_ts_ms": 9},
    ]
    text = "id,__own,__deleted,__source_ts_ms\n1,b,true,10\n1,a,false,9\n"
    content = {"csv": text, "json": lines(*rows), "parquet": parquet(rows)}[format_]
    assert in_order(preview("debezium", format_, {"a": content})) == [("U", 1, "a"), ("D", 1, None)]


def test_the_folders_of_a_sink_fill_no_column(preview, tmp_path):
    (tmp_path / "partition=0/year=2026").mkdir(parents=True)
    events = lines(event("c", 1, id=1, year=None), event("c", 2, id=2, year=1999))
    found = preview("debezium", "json", {"partition=0/year=2026/a.json": events})
    assert in_order(found) == [("I", 1, None), ("I", 2, 1999)]


def test_other_records_fail_with_the_way_on(preview):
    (file,) = preview("debezium", "json", {"a": lines({"id": 1})}, ID_AND_NOTE).files
    assert "use destination.mode = upsert" in file.error


STRICT = """source.schema = [
  { name: id, type: int, min: 1 }
  { name: note, type: string, required: true, one_of: [a, b] }
  { name: n, type: int, min: 1 }
]"""


def faults(found):
    return [(reject["line"], reject["code"]) for reject in found.rejects.to_pylist()]


@pytest.mark.parametrize("bad_rows", ["reject", "rescue"])
@pytest.mark.parametrize("stray", ["", "X,9,a,1\n"])
def test_a_delete_of_dms_needs_only_its_key(preview, stray, bad_rows):
    text = "D,1,,\nD,2,z,0\nD,3,a,x\nU,4,,1\nU,5,a,1\nD,0,a,1\nD,,a,1\n" + stray
    found = preview("dms", "csv", {f"{CHANGES}.csv": text}, STRICT, f"source.bad_rows = {bad_rows}")
    assert [row[:4] for row in in_order(found) if row[0] == "D"] == [
        ("D", id_, None, None) for id_ in (1, 2, 3)
    ]
    assert [line for line, _ in faults(found)][:3] == [4, 6, 7]


def test_a_delete_of_debezium_needs_only_its_key_and_its_order(preview):
    events = lines(
        event("d", 1, key=1, note="", n=0, price="1500", at={"t": 7}, more=0),
        event("d", 2, key=2, note="", n="", at={"t": "soon"}),
        event("u", 3, key=3, note="", n=1, at={"t": 7}),
    )
    schema = """source.schema = [
      { name: id, type: int, from: key }
      { name: note, type: string, required: true, one_of: [a, b] }
      { name: n, type: int, min: 1 }
      { name: price, type: "decimal(9,2)" }
      { name: at, type: struct, properties: [{ name: t, type: int }] }
    ]"""
    settings = (schema, "source.new_fields = reject", "destination.order_by = at.t")
    found = preview("debezium", "json", {"a.json": events}, *settings)
    assert [(row["id"], row["at"]) for row in found.rows.to_pylist()] == [(1, {"t": 7})]
    assert faults(found) == [(2, "bad_value"), (3, "one_of")]


def with_computed_key(rows):
    return rows.set_column(0, "id", pc.add(rows["id"], rows["n"]))


def test_a_transform_gets_a_deletes_values_though_they_break_rules(preview):
    events = lines(event("d", 1, id=5, note=None, n=-2), event("u", 2, id=6, note="a", n=-2))
    function = f'transform.python = "{__name__}:with_computed_key"'
    found = preview("debezium", "json", {"a.json": events}, STRICT, function)
    assert [(row["id"], row["note"]) for row in found.rows.to_pylist()] == [(3, None)]
    assert faults(found) == [(2, "min")]


def test_a_soft_delete_of_dms_may_lack_values_and_stores_no_bad_one(preview):
    files = {f"{CHANGES}.csv": "D,1,,\nD,2,a,5\nD,3,z,5\n"}
    found = preview("dms", "csv", files, STRICT, "destination.soft_delete = true")
    assert [row[:4] for row in in_order(found)] == [("D", 1, None, None), ("D", 2, "a", 5)]
    assert faults(found) == [(3, "one_of")]


@pytest.mark.parametrize("format_", ["csv", "parquet"])
def test_a_loads_own_column_op_is_no_operation(preview, format_):
    rows = [{"id": 1, "Op": "D"}, {"id": 2, "Op": "x"}]
    load = parquet(rows) if format_ == "parquet" else "id,Op\n1,D\n2,x\n"
    found = preview("dms", format_, {f"{LOAD}.{format_}": load})
    assert in_order(found) == [("I", 1, "D"), ("I", 2, "x")]


def test_a_load_deletes_nothing_by_a_first_column_op(preview):
    found = preview("dms", "csv", {f"{LOAD}.csv": "Op,id\nD,1\nI,2\n"})
    assert in_order(found) == [("I", 2)]
    assert "IncludeOpForFullLoad" in found.rejects["reason"][0].as_py()
    found = preview("dms", "csv", {f"{LOAD}.csv": "Op,Op,id\nI,D,1\n"})
    assert in_order(found) == [("I", "D", 1)]


def test_the_side_files_of_kafka_connect_fail_until_they_are_excluded(preview):
    name = "shop.orders+0+0000000000"
    files = {
        f"{name}.json": lines(event("c", 1, id=1, note="a")),
        f"{name}.keys.json": '{"id": 1}\n',
        f"{name}.headers.json": "[]\n",
        f"{name}.keys.snappy.parquet": parquet([{"id": 1}]),
    }
    errors = [file.error for file in preview("debezium", "json", files).files if file.error]
    assert len(errors) == 3
    (advice,) = {error.partition("set ")[2] for error in errors}
    found = preview("debezium", "json", files, advice)
    assert in_order(found) == [("I", 1, "a")]
    assert [file.error for file in found.files] == [None]


def test_a_value_that_breaks_its_events_schema_is_rejected_in_an_inferred_table(preview):
    events = [with_schema(event("c", 1, id=id_, note="a")) for id_ in (1, "n/a")]
    found = preview("debezium", "json", {"a.json": lines(*events)})
    assert (in_order(found), found.rejects["line"].to_pylist()) == ([("I", 1, "a")], [2])
