"""What a worker makes of a `variant` field, and of a Parquet file's variant column."""

import json
import random
from decimal import Decimal, localcontext

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.errors import BrokenFile
from icefeed.schema.json_text import json_text
from icefeed.schema.variant_encoding import decode_variant
from tests.support.platforms import needs_variant
from tests.support.reading import read, schema_of

VARIANT = schema_of(id="int", note="variant")
JSON = schema_of(id="int", note="json")


def exact(text):
    return text and json.loads(text, parse_float=Decimal)


def lines(notes):
    return "".join(f'{{"id": {id_}, "note": {note}}}\n' for id_, note in enumerate(notes))


def drawn_number(draw):
    def digits(most):
        return "".join(draw.choices("0123456789", k=draw.randint(1, most)))

    most = draw.choice([2, 10, 20, 40])
    fraction = draw.choice(["", f".{digits(most)}"])
    exponent = draw.choice(["", "", f"e{draw.randint(-40, 40)}", f"E{draw.randint(-400, 400):+}"])
    return f"{draw.choice(['', '-'])}{int(digits(most))}{fraction}{exponent}"


def drawn_json(draw, depth=2):
    kind = draw.randrange(6 if depth else 4)
    if kind < 2:
        return drawn_number(draw)
    if kind < 4:
        texts = ["", "5", 'a":1e400,"', "é\U0001f600\0\\", "x" * 70]
        return json.dumps(draw.choice([*texts, True, False, None]))
    values = [drawn_json(draw, depth - 1) for _ in range(draw.randrange(4))]
    if kind == 4:
        return f"[{', '.join(values)}]"
    keys = draw.sample(["a", "A", "b", "", "é", "1e400"], len(values))
    return "{" + ", ".join(f'"{k}": {v}' for k, v in zip(keys, values, strict=True)) + "}"


@pytest.mark.parametrize(
    ("format_", "text", "options"),
    [
        ("json", lines(['{"a": [1.50, NaN]}', '"text"', '"[1]"', "null"]), {}),
        ("csv", 'id,note\n1,"{""a"": 1}"\n2,text\n3,05\n4,5\n5,\n', {}),
        ("csv", "1,text\n2,more\n", {"header": False}),
        ("xml", "<r><row><id>1</id><note a='1'><b>2</b></note></row></r>", {"row_tag": "row"}),
    ],
)
def test_a_variant_is_read_like_json(format_, text, options):
    as_variant = read(text, VARIANT, format_, **options)
    assert as_variant.rows
    assert not as_variant.rejects
    assert as_variant.rows == read(text, JSON, format_, **options).rows


@pytest.mark.parametrize(
    ("note", "code"),
    [
        ("1e400", "inexact"),
        ("[1e-400]", "inexact"),
        ('{"a": -' + "1" * 39 + "}", "inexact"),
        ("1e" + "9" * 30, "inexact"),
        ('{"' + "k" * 50_001 + '": 1}', "too_large"),
        ('"' + "x" * 2**24 + '"', "too_large"),
    ],
    ids=lambda value: value[:12],
)
def test_a_value_that_no_variant_keeps_is_rejected_and_loads_as_json(note, code):
    result = read(lines(["1", note, "3"]), VARIANT, "json")
    (reject,) = result.rejects
    assert (result.column("id"), reject.cause.field, reject.cause.code) == ([0, 2], "note", code)
    assert "a json field" in reject.cause.reason
    assert read(b"", JSON, "json", kept=result.kept()).column("id") == [1]


def with_shortest_digits(value):
    """Returns the value with a decimal for each double, as a reader would print that."""
    if isinstance(value, dict):
        return {key: with_shortest_digits(member) for key, member in value.items()}
    if isinstance(value, list):
        return [with_shortest_digits(item) for item in value]
    return Decimal(repr(value)) if isinstance(value, float) else value


@needs_variant
@pytest.mark.platform
def test_spark_keeps_each_value_that_a_worker_lets_pass(spark):
    draw = random.Random(1)
    notes = [drawn_json(draw) for _ in range(3000)]
    result = read(lines(notes), VARIANT, "json")
    assert 2000 < len(result.rows) < len(notes)

    parsed = spark.createDataFrame(pa.table(result.table)).selectExpr("id", "parse_json(note) v")
    for id_, variant in parsed.dropna().collect():
        with localcontext(prec=38):
            by_pyspark = variant.toPython()
        assert with_shortest_digits(by_pyspark) == exact(notes[id_])
        by_icefeed = json_text(decode_variant(bytes(variant.metadata), bytes(variant.value)))
        assert json.loads(by_icefeed, parse_int=float) == json.loads(notes[id_], parse_int=float)


def written_by_duckdb(folder, values):
    """Returns a Parquet file with these SQL values as variants. DuckDB shreds the commonest."""
    rows = " UNION ALL ".join(
        f"SELECT {id_} AS id, ({value})::VARIANT AS note" for id_, value in enumerate(values)
    )
    duckdb.sql(f"COPY ({rows} ORDER BY id) TO '{folder}/variants.parquet'")
    return (folder / "variants.parquet").read_bytes()


@pytest.mark.parametrize("schema", [VARIANT, JSON], ids=["variant", "json"])
def test_a_shredded_parquet_variant_loads_whole(tmp_path, schema):
    values = {
        "{a: 1, b: ['x', NULL]}": '{"a":1,"b":["x",null]}',
        "{a: 2, b: ['y']}": '{"a":2,"b":["y"]}',
        "{a: '3', rare: {c: true}}": '{"a":"3","rare":{"c":true}}',
        "{a: NULL}": '{"a":null}',
        "12345678901234567890.10::DECIMAL(30, 2)": "12345678901234567890.10",
        "'5'": '"5"',
        "TIMESTAMP '2026-01-05 10:00:00'": '"2026-01-05T10:00:00"',
        "'NaN'::DOUBLE": '"NaN"',
        "1e300::DOUBLE": "1e+300",
        "NULL": None,
    }
    data = written_by_duckdb(tmp_path, values)
    assert "typed_value" in pq.read_schema(pa.BufferReader(data)).field("note").type.names
    assert read(data, schema, "parquet").column("note") == [*values.values()]


def loaded_and_retried(data, schema):
    """Returns the file's notes, having checked that its rows give the same as rejects."""
    notes = read(data, schema, "parquet").column("note")
    all_rejected = read(data, schema_of(id="date", note="json"), "parquet")
    assert read(b"", schema, "parquet", kept=all_rejected.kept()).column("note") == notes
    return notes


@pytest.mark.parametrize("schema", [VARIANT, JSON], ids=["variant", "json"])
def test_a_variants_string_stays_one_whatever_it_looks_like(tmp_path, schema):
    data = written_by_duckdb(tmp_path, ["'[1]'", "'{}'", "[1]"])
    assert loaded_and_retried(data, schema) == ['"[1]"', '"{}"', "[1]"]


@pytest.mark.parametrize("type_", ["variant", "json", "string"])
def test_a_parquet_column_of_json_gives_its_values(tmp_path, type_):
    texts = ["5", '"5"', "true", "null", '"[1]"', '{"a":1}', None]
    rows = pa.table({"id": range(len(texts)), "text": texts})  # noqa: F841 - DuckDB finds it
    duckdb.sql(f"COPY (SELECT id, text::JSON AS note FROM rows) TO '{tmp_path}/a.parquet'")
    data = (tmp_path / "a.parquet").read_bytes()
    assert loaded_and_retried(data, schema_of(id="int", note=type_)) == texts

    with_null_word = schema_of(id="int", note={"type": type_, "null_values": ["true"]})
    assert loaded_and_retried(data, with_null_word) == ["5", '"5"', None, *texts[3:]]


def test_a_zero_keeps_its_sign_by_becoming_a_double():
    result = read(lines(["-0.0", "[-0, 0.0, -0.05]", '{"a": -0.00}']), VARIANT, "json")
    assert result.column("note") == ["-0e0", "[-0e0,0.0,-0.05]", '{"a":-0e0}']


@pytest.mark.parametrize("note", ['{"a": "1", "a": 1}', '{"a": [1.5], "a": ["1.5"]}'])
def test_one_key_for_a_number_and_for_its_text_is_rejected(note):
    result = read(lines(['{"a": 1, "a": 1}', note]), VARIANT, "json")
    assert result.column("note") == ['{"a":1}']
    assert [reject.cause.code for reject in result.rejects] == ["duplicate_key"]


def test_a_parquet_variant_fills_other_types_and_survives_a_retry(tmp_path):
    data = written_by_duckdb(tmp_path, ["{a: 1}", "{a: 'x'}"])
    typed = schema_of(
        id="int",
        note={"type": "struct", "properties": [{"name": "a", "type": "int"}]},
    )
    result = read(data, typed, "parquet")
    assert (result.column("note"), result.rejected) == ([{"a": 1}], [(2, "note.a")])
    assert read(b"", VARIANT, "parquet", kept=result.kept()).column("note") == ['{"a":"x"}']
    by_path = schema_of(id="int", a={"type": "string", "from": "note.a"})
    assert read(data, by_path, "parquet").column("a") == ["1", "x"]


def with_parts(metadata, value, is_variant):
    """Returns a Parquet file as Spark 4.0 writes it, which names a variant only in its schema."""
    table = pa.table({"id": [1], "note": [{"value": value, "metadata": metadata}]})
    fields = [{"name": "note", "type": "variant"}] if is_variant else []
    spark_schema = json.dumps({"type": "struct", "fields": fields})
    table = table.replace_schema_metadata(
        {"org.apache.spark.sql.parquet.row.metadata": spark_schema}
    )
    file = pa.BufferOutputStream()
    pq.write_table(table, file)
    return file.getvalue().to_pybytes()


def test_a_struct_that_only_looks_like_a_variant_stays_a_struct():
    parts = b"\x01\x00\x00", b"\x0c\x07"
    assert read(with_parts(*parts, is_variant=True), JSON, "parquet").column("note") == ["7"]
    (note,) = read(with_parts(*parts, is_variant=False), JSON, "parquet").column("note")
    assert json.loads(note).keys() == {"value", "metadata"}


@pytest.mark.parametrize(
    "value",
    [
        b"",
        b"\x0c",
        b"\xfc",
        b"\x03\x02\x00\x00\x02\x0c\x01",
        b"\x02\x01\x00\x00\x01\x00",
        b"\x05\xff",
    ],
    ids=["empty", "cut", "unknown type", "overlapping", "unknown key", "not UTF-8"],
)
def test_a_damaged_variant_fails_its_file(value):
    with pytest.raises(BrokenFile):
        read(with_parts(b"\x01\x00\x00", value, is_variant=True), JSON, "parquet")


def test_a_variant_that_is_nested_without_end_fails_its_file():
    value = b"\x00"
    for _ in range(2000):
        value = b"\x0f\x01" + bytes(4) + len(value).to_bytes(4, "little") + value
    with pytest.raises(BrokenFile, match="depth"):
        read(with_parts(b"\x01\x00\x00", value, is_variant=True), JSON, "parquet")
