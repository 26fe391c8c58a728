"""Inference gives a key a type that keeps rows apart, and `order_by` one that sorts them."""

import pyarrow as pa
import pytest

from icefeed import ConfigError
from tests.support.writing import written


@pytest.fixture(autouse=True)
def upserting(feed):
    feed.set("source { schema = infer, file { format = csv, header = true } }")
    feed.set("destination { mode = upsert, keys = [id] }")


def test_keys_that_are_one_number_and_two_texts_stay_apart(feed):
    feed.write("1.csv", "id,note\n1.1,a\n1.2,b\n")
    feed.run()
    feed.write("2.csv", "id,note\n1.10,c\n")
    feed.run()
    assert feed.by_id("note") == {"1.1": "a", "1.2": "b", "1.10": "c"}


def test_a_rebuild_keeps_keys_apart_that_have_outgrown_whole_numbers(feed):
    feed.write("1.csv", "id,note\n1,a\n")
    feed.run()
    feed.write("2.csv", "id,note\n1.1,b\n1.10,c\n")
    feed.run()
    feed.rebuild()
    assert feed.by_id("note") == {"1": "a", "1.1": "b", "1.10": "c"}


def test_a_key_that_is_declared_a_number_is_compared_as_one(feed):
    feed.write("1.csv", "id,note\n1.1,a\n1.10,b\n")
    feed.run("source.fields = [{ name: id, type: double, exact: true }]")
    assert feed.by_id("note") == {1.1: "b"}


def refuse_and_declare(feed, options):
    with pytest.raises(ConfigError, match=r"order_by.*source\.fields"):
        feed.run()
    assert not feed.exists()
    feed.set(f"source.fields = [{{ name: at, {options} }}]").run()


@pytest.mark.parametrize(
    ("other", "old", "new", "options"),
    [
        ("n/a", "9", "10", 'type: bigint, null_values: ["n/a"]'),
        ("12/01/2025", "12/01/2025", "01/02/2026", 'type: date, format: "dd/MM/yyyy"'),
    ],
)
def test_an_order_that_would_sort_wrongly_as_text_needs_a_type(feed, other, old, new, options):
    feed.write("1.csv", f"id,note,at\n1,new,{new}\n1,old,{old}\n2,other,{other}\n")
    refuse_and_declare(feed.set("destination.order_by = at"), options)
    assert feed.by_id("note") == {1: "new", 2: "other"}


def test_an_order_without_a_value_needs_a_type(feed):
    feed.write("1.csv", "id,note,at\n1,first,\n")
    refuse_and_declare(feed.set("destination.order_by = at"), "type: bigint")
    feed.write("2.csv", "id,note,at\n1,new,10\n1,old,9\n")
    feed.run()
    assert feed.by_id("note") == {1: "new"}


def test_an_order_with_nanoseconds_needs_a_type(feed):
    times = pa.array([250_000_000, 0, 123_456_789], pa.timestamp("ns", "UTC"))
    rows = pa.table({"id": [1, 1, 2], "note": ["new", "old", "other"], "at": times})
    feed.write("1.parquet", written(rows, "parquet"))
    feed.set("source.file { format = parquet, header = null }", "destination.order_by = at")
    refuse_and_declare(feed, "type: timestamp")
    assert feed.by_id("note") == {1: "new", 2: "other"}


@pytest.mark.parametrize(
    ("old", "new"),
    [("0099", "0100"), ("2026-01-05T09:00:00.000000009Z", "2026-01-05T09:00:00.000000010Z")],
)
def test_text_of_one_width_orders_records(feed, old, new):
    feed.write("1.csv", f"id,note,at\n1,new,{new}\n1,old,{old}\n")
    feed.run("destination.order_by = at")
    assert feed.by_id("note") == {1: "new"}
