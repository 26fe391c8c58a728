"""The same value into the same field gives the same result, whichever way it takes."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.support.reading import read, schema_of
from tests.support.writing import avro, avro_record, written

pytestmark = pytest.mark.both_formats
REJECTED = object()
NANOS = 1_767_607_200_123_456_789
AT = datetime(2026, 1, 5, 10, 0, 0, 123456, UTC)
INSTANT = {"type": "long", "logicalType": "timestamp-nanos"}
DAY = {"type": "int", "logicalType": "date"}
DOUBLE, LONG = (pa.float64(), "double"), (pa.int64(), "long")


def decimal(precision, scale):
    logical = {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}
    return pa.decimal128(precision, scale), logical


# As JSON writes it; as a typed file holds it, in Arrow's and Avro's type; the field; the result.
MATRIX = [
    ("9007199254740993", 2**53 + 1, LONG, "double", REJECTED),
    ("9007199254740993", 2**53 + 1, LONG, "bigint", 2**53 + 1),
    ("2147483648", 2**31, LONG, "int", REJECTED),
    ("12", 12, LONG, "decimal(12,2)", Decimal(12)),
    ("1.239", 1.239, DOUBLE, "decimal(12,2)", REJECTED),
    ("1.1", 1.1, DOUBLE, "decimal(12,2)", Decimal("1.1")),
    ("0.5", 0.5, DOUBLE, "float", 0.5),
    ("16777217", 16777217.0, DOUBLE, "float", REJECTED),
    ("1234567890123456", 1234567890123456.0, DOUBLE, "float", REJECTED),
    ("1e39", 1e39, DOUBLE, "float", REJECTED),
    ("1e-50", 1e-50, DOUBLE, "float", REJECTED),
    ("123456789012345679.00", Decimal(123456789012345679), decimal(30, 2), "double", REJECTED),
    ("1.50", Decimal("1.50"), decimal(30, 2), "double", 1.5),
    ("0.00000000", Decimal(0), decimal(18, 8), "string", "0.00000000"),
    ("12345678901", 12345678901.0, DOUBLE, "string", "12345678901"),
    (
        '"2026-01-05T10:00:00.123456789Z"',
        NANOS,
        (pa.timestamp("ns", "UTC"), INSTANT),
        "timestamp",
        AT,
    ),
    ('"0001-01-01"', -719162, (pa.date32(), DAY), "date", date(1, 1, 1)),
    ('"infinity"', 2**31 - 1, (pa.date32(), DAY), "date", REJECTED),
    ('"infinity"', 2**31 - 1, (pa.date32(), DAY), "string", "infinity"),
]
FORMATS = ["json", "csv", "parquet", "orc", "avro"]


def file_of(format_, matrix=MATRIX):
    """Row n has a value in the column cn alone."""
    if format_ == "json":
        return "".join(f'{{"id":{n},"c{n}":{case[0]}}}\n' for n, case in enumerate(matrix))
    if format_ == "csv":
        return written(
            [{"id": n, f"c{n}": case[0].strip('"')} for n, case in enumerate(matrix)], "csv"
        )
    rows = [{"id": n, f"c{n}": case[1]} for n, case in enumerate(matrix)]
    if format_ == "avro":
        types = {f"c{n}": ["null", case[2][1]] for n, case in enumerate(matrix)}
        return avro(avro_record(id="int", **types), rows)
    types = {f"c{n}": case[2][0] for n, case in enumerate(matrix)}
    return written(pa.Table.from_pylist(rows, pa.schema({"id": pa.int32(), **types})), format_)


def results(rows, matrix=MATRIX, prefix="c"):
    loaded = {row["id"]: row[f"{prefix}{row['id']}"] for row in rows}
    return [loaded.get(n, REJECTED) for n in range(len(matrix))]


def fields(types):
    listed = (f'{{ name: c{n}, type: "{type_}" }}' for n, type_ in enumerate(types))
    return f"source.schema = [{{ name: id, type: int }}, {', '.join(listed)}]"


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("route", ["by columns", "by rows", "retried"])
def test_every_format_gives_the_same(format_, route):
    types = {f"c{n}": case[3] for n, case in enumerate(MATRIX)}
    # A path in `from` takes each row by itself.
    id_ = {"type": "int", "from": ["no.such", "id"]} if route == "by rows" else "int"
    data, kept = file_of(format_), ()
    if route == "retried":
        kept = read(data, schema_of(id="date", **types), format_).kept()
    found = read(data, schema_of(id=id_, **types), format_, kept=kept)
    assert results(found.rows) == [case[4] for case in MATRIX]


@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
def test_every_writer_stores_the_same(either_way):
    feed = either_way.set("source.file.format = parquet", fields(case[3] for case in MATRIX))
    feed.write("a", file_of("parquet"))
    feed.run()
    assert results(feed.rows()) == [case[4] for case in MATRIX]


@pytest.mark.spark
def test_a_querys_result_is_held_to_the_same(feed):
    own_types = {"double": "double", "long": "bigint"}
    matrix = [case for case in MATRIX if case[3] not in ("string", "date", "timestamp")]
    columns = ", ".join(f"to{n} {case[3]}" for n, case in enumerate(matrix))
    feed.sql(
        f"CREATE TABLE {{t}} (id INT, {columns}, deep ARRAY<STRUCT<x: FLOAT>>) USING {{format}}"
    )
    given = fields(own_types.get(str(case[2][1]), "decimal(30,2)") for case in matrix)
    feed.set(given.replace("schema", "fields"), "source { schema = table, file.format = parquet }")
    copies = ", ".join(f"c{n} AS to{n}" for n in range(len(matrix)))
    deep = "array(named_struct('x', IF(id = 1, 16777217L, 1L))) AS deep"
    feed.set(f'transform.sql = "SELECT id, {copies}, {deep} FROM batch"')
    feed.write("a", file_of("parquet", matrix))
    feed.run()
    expected = [REJECTED if n == 1 else case[4] for n, case in enumerate(matrix)]
    assert results(feed.rows(), matrix, "to") == expected
    assert len(feed.rows("_rejects")) == expected.count(REJECTED)


@pytest.mark.with_sql
@pytest.mark.repeats_in_ci
@pytest.mark.parametrize(
    ("way", "mode"),
    [
        *((way, "append") for way in ("local", "writer", "delta")),
        *(pytest.param(way, "upsert", marks=pytest.mark.long) for way in ("spark", "delta")),
    ],
)
def test_a_partitions_value_is_stored_as_it_is_or_rejected(either_way, mode):
    feed = either_way.set(f"destination {{ partitions = [note], mode = {mode} }}")
    if mode == "upsert":
        feed.set("destination.keys = [id, note]")
    values = ["a/b c%20", "null", "東京", "", "__HIVE_DEFAULT_PARTITION__", "東" * 90, "x" * 300]
    feed.send_records("a", *({"id": id_, "note": note} for id_, note in enumerate(values)))
    feed.run()
    count = 3 if feed.format == "delta" else 7 if (feed.way, mode) == ("local", "append") else 5
    stored = {row.id: row.note for row in feed.sql("SELECT * FROM {t}")}
    assert (stored, feed.rejected_ids()) == (dict(enumerate(values[:count])), [*range(count, 7)])


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_an_hour_that_occurs_twice_stays_two_partitions(feed, mode):
    feed.set("source.schema = [{ name: id, type: int }, { name: at, type: timestamp }]")
    feed.set(
        f"destination {{ partitions = [at], mode = {mode} }}",
        "destination.keys = id" if mode == "upsert" else "",
    )
    times = {hour: datetime(2026, 10, 25, hour, 30, tzinfo=UTC) for hour in (0, 1)}
    feed.spark.conf.set("spark.sql.session.timeZone", "Europe/Berlin")
    try:
        for name in (0, 2):
            feed.send_records(
                str(name), *({"id": name + n, "at": at.isoformat()} for n, at in times.items())
            )
            feed.run()
        feed.maintain()
    finally:
        feed.spark.conf.set("spark.sql.session.timeZone", "UTC")
    assert feed.by_id("at") == {id_: times[id_ % 2] for id_ in range(4)}
