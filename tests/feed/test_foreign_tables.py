"""Tables that others have made, with defaults or with types that icefeed lacks."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types
from pyiceberg.schema import Schema

from icefeed.errors import ConfigError, IcefeedError

DEFAULTS = {
    "note": (types.StringType(), "it's"),
    "day": (types.DateType(), date(2026, 1, 5)),
    "at": (types.TimestamptzType(), datetime(2026, 1, 5, 6, 7, 8, 9, UTC)),
    "price": (types.DecimalType(5, 2), Decimal("1.50")),
    "raw": (types.BinaryType(), b"\xff"),
    "open": (types.BooleanType(), False),
}
VALUES = tuple(value for _, value in DEFAULTS.values())


def create(feed, *fields):
    feed.warehouse.mkdir()
    catalog = feed.reader()
    catalog.create_namespace("default")
    schema = Schema(types.NestedField(1, "id", types.IntegerType()), *fields)
    table = catalog.create_table(f"default.{feed.table}", schema, f"file://{feed.place()}")
    # pyiceberg drops the defaults, and cannot write version 3.
    file = Path(table.metadata_location.removeprefix("file://"))
    metadata = json.loads(file.read_text())
    metadata["schemas"] = [json.loads(schema.model_dump_json())]
    if feed.way != "local" and "write-default" in schema.model_dump_json():
        metadata |= {"format-version": 3, "next-row-id": 0}
    file.write_text(json.dumps(metadata))
    return table


@pytest.fixture
def with_defaults(feed):
    if feed.format == "delta":
        feed.sql("""
            CREATE TABLE {t} (
              id int, note string DEFAULT "it's", day date DEFAULT '2026-01-05',
              at timestamp DEFAULT '2026-01-05 06:07:08.000009Z', price decimal(5,2) DEFAULT 1.5,
              raw binary DEFAULT X'FF', open boolean NOT NULL DEFAULT false
            ) USING delta TBLPROPERTIES ('delta.feature.allowColumnDefaults' = 'supported')""")
        return feed
    fields = (
        types.NestedField(id_, name, kind, name == "open", write_default=value)
        for id_, (name, (kind, value)) in enumerate(DEFAULTS.items(), 2)
    )
    create(feed, *fields)
    return feed


@pytest.mark.both_formats
@pytest.mark.parametrize("schema", ["[{name: id, type: int}, {name: note, type: string}]", "table"])
def test_a_field_that_a_record_lacks_gets_its_default_and_a_null_stays(
    with_defaults, either_way, schema
):
    feed = with_defaults.set(f"source.schema = {schema}")
    feed.send_records("a", {"id": 1}, {"id": 2, "note": None}, {"id": 3, "note": "own"})
    feed.run()
    pq.write_table(pa.table({"id": [4]}), feed.source / "b")
    feed.run("source.file.format=parquet")
    rest = VALUES[1:]
    assert feed.by_id(*DEFAULTS) == {1: VALUES, 2: (None, *rest), 3: ("own", *rest), 4: VALUES}


@pytest.mark.spark
@pytest.mark.both_formats
@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_a_column_that_a_query_leaves_out_gets_its_default(with_defaults, mode):
    feed = with_defaults.set('transform.sql = "SELECT id FROM batch"')
    feed.upload("a", [1])
    overrides = ["destination.mode=upsert", "destination.keys=id"] if mode == "upsert" else []
    feed.run(*overrides)
    assert feed.by_id(*DEFAULTS) == {1: VALUES}


def test_a_member_of_a_struct_gets_its_default(feed):
    unit = types.NestedField(4, "unit", types.StringType(), write_default="kg")
    member = types.StructType(types.NestedField(3, "n", types.IntegerType()), unit)
    create(feed, types.NestedField(2, "size", member))
    records = [{"id": 1, "size": {"n": 5}}, {"id": 2, "size": {"unit": None}}, {"id": 3}]
    feed.set("source.schema = table").send_records("a", *records)
    feed.run()
    assert feed.by_id("size") == {1: {"n": 5, "unit": "kg"}, 2: {"n": None, "unit": None}, 3: None}


@pytest.mark.both_engines
def test_an_optional_column_of_another_type_is_left_alone(feed):
    table = create(
        feed,
        types.NestedField(2, "opens", types.TimeType()),
        types.NestedField(3, "hash", types.FixedType(2)),
    )
    theirs = {"id": 0, "opens": time(9), "hash": b"ab"}
    table.append(pa.Table.from_pylist([theirs], table.schema().as_arrow()))
    feed.set("source.file.include_existing = true").upload("a", [1])
    for mistake in ("source.schema=table", "source.new_fields=add"):
        with pytest.raises(ConfigError, match="'opens' has the type time"):
            feed.run(mistake)
    feed.run()
    if feed.way == "local":
        feed.maintain()
    assert feed.by_id("opens", "hash") == {0: (time(9), b"ab"), 1: (None, None)}


def test_a_required_column_of_another_type_is_refused(feed):
    create(feed, types.NestedField(2, "opens", types.TimeType(), required=True))
    feed.upload("a", [1])
    with pytest.raises(IcefeedError, match=r"'opens' has the type time, .* NOT NULL"):
        feed.run()
