"""Small files that are easy to load wrong, through `preview`."""

import base64
import json

import pyarrow as pa
import pytest

from tests.support.writing import avro, avro_record, written

UNQUOTED = ["header = false", "csv.delimiter = tab", "csv.quote = none", 'csv.escape = "\\\\"']


@pytest.fixture
def preview(icefeed, lone_feed):
    def run(format_, files, *settings, **fields):
        for name, content in (files if isinstance(files, dict) else {"f": files}).items():
            lone_feed.write(name, content)
        listed = ", ".join(f"{{ name: {name}, type: {type_} }}" for name, type_ in fields.items())
        lone_feed.set(f"source.schema = [{listed}]", f"source.file.format = {format_}")
        lone_feed.set(*(f"source.file.{line}" for line in settings))
        status, out, run.log = icefeed("preview", lone_feed.conf, "--json")
        return status, [tuple(json.loads(line).values()) for line in out.splitlines()]

    return run


def encoded(data):
    return base64.b64encode(data).decode()


def test_stray_bytes_do_not_garble_the_utf_8_beside_them(preview):
    data = "n,label\n1,5 €\n".encode() + b"2,a\xa0b\xa0c\xa0d\n"
    assert preview("csv", data, n="int", label="string") == (3, [(1, "5 €")])
    assert "source.file.encoding" in preview.log


def test_a_decimal_comma_far_down_settles_the_whole_column(preview):
    filler = f"0,{'y' * 300},9\n" * 20_000
    text = f'n,label,sum\n1,a,7.250\n{filler}2,b,3.100\n3,c,"0,25"\n'
    status, rows = preview("csv", text, n="int", label="string", sum="double")
    assert (status, [row[2] for row in rows if row[0]]) == (0, [7250, 3100, 0.25])


def test_a_reject_does_not_settle_the_decimal_mark(preview):
    text = 'n,sum\n1,7.250\n"2,5",8\n'
    assert preview("csv", text, n="int", sum="double") == (3, [(1, 7.25)])


@pytest.mark.parametrize("no_date", ["45/02/2026", "00/31/2026"])
def test_a_reject_does_not_settle_day_and_month(preview, no_date):
    text = f"n,day\n1,05/06/2026\n2,{no_date}\n3,2026-02-01\n"
    assert preview("csv", text, n="int", day="date") == (3, [(3, "2026-02-01")])


def test_a_second_header_with_other_columns_fails_the_file(preview):
    text = "from,to\nOslo,Rome\nto,from\nLima,Bern\n"
    assert preview("csv", text, "header = true", **{"from": "string", "to": "string"}) == (3, [])
    assert "line 3 is a second header" in preview.log


def test_what_mysql_writes_into_a_file(preview):
    data = b"1\tD:\\\\new\n2\tx\\\ty\n3\tup\\\ndown\n4\t\\N\n5\t\\\\N\n"
    values = ["D:\\new", "x\ty", "up\ndown", None, "\\N"]
    assert preview("csv", data, *UNQUOTED, n="int", v="string") == (0, [*enumerate(values, 1)])


def test_what_postgres_copies(preview):
    data = b"1\tx\\ty\\r\\nz\t\\\\x00ff\n2\ta\\\\tb\t\\N\n"
    rows = [(1, "x\ty\r\nz", encoded(b"\0\xff")), (2, "a\\tb", None)]
    assert preview("csv", data, *UNQUOTED, n="int", v="string", b="binary, format: hex") == (
        0,
        rows,
    )


def test_what_redshift_unloads(preview):
    data = b'"1"|"[\\"q\\"]"|"p\\|q"\n"2"|"c"|"up\\\ndown"\n'
    rows = [(1, '["q"]', "p|q"), (2, "c", "up\ndown")]
    assert preview("csv", data, *UNQUOTED[::3], n="int", a="string", b="string") == (0, rows)


def test_hex_is_not_taken_for_base64(preview):
    text = "n,key\n1,CAFEBABE\n2,0x0A0B0C\n3,aGk=\n"
    assert preview("csv", text, n="int", key="binary") == (3, [(3, "aGk=")])
    assert "`format`" in preview.log
    rows = [(1, encoded(b"\xca\xfe\xba\xbe")), (2, encoded(b"\n\v\f"))]
    assert preview("csv", text, n="int", key="binary, format: hex") == (3, rows)


@pytest.mark.parametrize("pattern", ["%d-%b-%y", "dd-MMM-yy"])
def test_two_digit_years_from_69_are_the_1900s(preview, pattern):
    rows = [("1969-03-01",), ("2068-03-01",)]
    assert preview("csv", "d\n01-MAR-69\n01-MAR-68\n", d=f'date, format: "{pattern}"') == (0, rows)


@pytest.mark.parametrize(("type_", "value"), [("bigint", 2500), ("decimal(20,0)", "2500")])
def test_digits_that_a_spreadsheet_lost_are_not_made_up(preview, type_, value):
    assert preview("csv", "ean\r\n4.00638E+12\r\n2.5e3\r\n", ean=type_) == (3, [(value,)])


@pytest.mark.parametrize("end", ["\x1a", "\r\n\x1a", "\r\n\x1a\r\n"])
def test_the_end_mark_of_dos_is_no_text(preview, end):
    assert preview("csv", f"n,v\r\n1,x{end}", n="int", v="string") == (0, [(1, "x")])


def test_a_footer_goes_with_the_trailer_above_it(preview):
    text = 'n,v\n7,x\n"Sum: 1",\nPrinted today,\n'
    assert preview("csv", text, 'csv.trailer = "\\"?Sum"', n="string", v="string") == (
        0,
        [("7", "x")],
    )
    assert "Printed today" in preview.log


def test_nanoseconds_are_cut_and_noted(preview):
    text = '{"at":"2026-02-03T04:05:06.999999999Z"}\n'
    assert preview("json", text, at="timestamp") == (0, [("2026-02-03T04:05:06.999999Z",)])
    assert "times cut to the microsecond: at" in preview.log


def test_from_goes_on_past_a_null_parent(preview):
    text = '{"old":null,"new":{"n":1}}\n{"old":{"n":2},"new":null}\n'
    assert preview("json", text, n='int, from: ["new.n", "old.n"]') == (0, [(1,), (2,)])


def test_from_goes_on_past_a_scalar(preview):
    text = '{"n":1}\n{"n":{"$numberInt":"2"}}\n'
    assert preview("json", text, n='int, from: ["n.$numberInt", "n"]') == (0, [(1,), (2,)])


@pytest.mark.parametrize("tiny", ["2e-60", '"2e-60"', "0." + "0" * 59 + "2", "3e-1999999999"])
def test_a_tiny_decimal_neither_becomes_zero_nor_ends_the_process(preview, tiny):
    text = f'{{"v":{tiny}}}\n{{"v":2.5}}\n'
    assert preview("json", text, v="decimal(9,2)") == (3, [("2.50",)])


def test_only_the_parts_that_a_stream_committed_load(preview):
    log = 'v1\n{"path":"s3a://elsewhere/out/dt=1/part-0-kept.json","size":8,"action":"add"}\n'
    files = {"dt=1/part-0-kept.json": '{"n":1}', "dt=1/part-0-lost.json": '{"n":2}'}
    assert preview("json", files | {"_spark_metadata/0": log}, n="int") == (0, [(1,)])


def test_only_the_parts_that_databricks_committed_load(preview):
    parts = ["tid-1-a", "tid-2-b", "tid-2-repeated", "tid-3-overwritten", "tid-4-vacuumed"]
    files = {f"part-0-{part}.json": json.dumps({"n": n}) for n, part in enumerate(parts)}
    commit = {"added": ["part-0-tid-2-b.json"], "removed": ["part-0-tid-3-overwritten.json"]}
    files |= {"_started_1": "", "_started_2": "", "_committed_2": json.dumps(commit)}
    status, rows = preview("json", files, n="int")
    assert (status, sorted(rows)) == (0, [(1,), (4,)])


@pytest.mark.parametrize("format_", ["parquet", "avro"])
def test_days_of_the_julian_calendar_keep_their_date(preview, format_):
    days = [-719164, -141428, -141427]
    legacy = {"org.apache.spark.version": "3.4.0", "org.apache.spark.legacyDateTime": ""}
    if format_ == "avro":
        schema = avro_record(d={"type": "int", "logicalType": "date"})
        data = avro(schema, [{"d": day} for day in days], metadata=legacy)
    else:
        data = written(pa.table({"d": pa.array(days, pa.date32())}, metadata=legacy), format_)
    assert preview(format_, data, d="date") == (
        0,
        [("0001-01-01",), ("1582-10-04",), ("1582-10-15",)],
    )


def test_a_union_of_like_records_keeps_the_name_of_its_branch(preview):
    schema = avro_record(change=[avro_record(name, key="string") for name in ("Put", "Drop")])
    data = avro(schema, [{"change": (name, {"key": "k"})} for name in ("Put", "Drop")])
    rows = [('{"Put":{"key":"k"}}',), ('{"Drop":{"key":"k"}}',)]
    assert preview("avro", data, change="string") == (0, rows)
    struct = "struct, properties: [{ name: key, type: string }]"
    assert preview("avro", data, change=struct) == (0, [({"key": "k"},)] * 2)
    assert preview("avro", data, put='string, from: "change.Put.key"') == (3, [("k",)])


@pytest.mark.parametrize("format_", ["csv", "parquet", "orc", "avro"])
def test_a_renamed_column_fails_its_file_until_the_config_says_what_it_is(
    preview, lone_feed, format_
):
    data, header = written([{"n": 1, "amt": 5}], format_), "header = true"
    assert preview(format_, data, header, n="int", amount="int") == (3, [])
    assert "lacks amount and has amt" in preview.log
    assert preview(format_, data, n="int", amount="int, from: amt") == (0, [(1, 5)])
    assert preview(format_, data, n="int", amount="int, optional: true") == (0, [(1, None)])
    assert preview(format_, data, n="int") == (0, [(1,)])
    assert preview(format_, data, n="int", amt="int", more="int") == (0, [(1, 5, None)])
    lone_feed.set("source.missing_fields = allow")
    assert preview(format_, data, n="int", amount="int") == (0, [(1, None)])


@pytest.mark.parametrize("format_", ["json", "csv", "parquet", "avro"])
def test_a_folder_fills_only_what_the_record_lacks(preview, format_):
    data = written([{"n": 1, "shop": 5}, {"n": 2, "shop": None}], format_)
    assert preview(format_, {"shop=9/f": data}, n="int", shop="int") == (0, [(1, 5), (2, 9)])


@pytest.mark.parametrize(
    ("marker", "path", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "", "Delta"),
        ("_delta_log/00000000000000000000.json", "/dt=1", "Delta"),
        (".hoodie/hoodie.properties", "", "Hudi"),
        ("metadata/00001-abc.metadata.json", "", "Iceberg"),
        ("metadata/v1.metadata.json", "/data", "Iceberg"),
    ],
)
def test_a_table_is_refused_as_a_source(preview, lone_feed, marker, path, kind):
    files = {f"t/{name}": '{"n":1}' for name in (marker, "dt=1/a", "data/a")} | {"b": '{"n":2}'}
    below = [f'path = "{lone_feed.source}/t{path}"'] if path else []
    assert preview("json", files, *below, n="int") == (2, [])
    assert f"is a table of {kind}" in preview.log
    assert preview("json", files, f'path = "{lone_feed.source}"', "exclude = t", n="int") == (
        0,
        [(2,)],
    )


def test_init_proposes_decimals_and_a_code_page_but_never_ragged_rows(icefeed, lone_feed):
    text = "miasto,price,net,lat\nGdańsk Główny,5.5,1.10,54.352\nŁódź,7,2.25,51.8\nx,y,1,2,3\n"
    lone_feed.write("a", text.encode("cp1250"))
    _, config, log = icefeed("init", lone_feed.source)
    for line in ("price, type: decimal(18,2)", "net, type: decimal(18,2)", "lat, type: double"):
        assert line in config
    assert ("encoding = " in config, "ragged" in config, "'Gda" in log) == (True, False, True)
