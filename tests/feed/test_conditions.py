"""Simple conditions in a load: they need no Spark, and count as Spark's do."""

import re

import pyarrow.compute as pc
import pytest
from pyiceberg.schema import Schema
from pyiceberg.types import IntegerType, NestedField, StringType

from icefeed import ConfigError, IcefeedError

pytestmark = [pytest.mark.both_engines, pytest.mark.repeats_in_ci]

COUNTS = ("file", "outcome", "rows_loaded", "rows_filtered", "rows_rejected")


def simple(text):
    return f'"{text}"'


def for_spark(text):
    return f'"coalesce({text})"'


on_arrow_and_in_sql = pytest.mark.parametrize(
    ("way", "condition"), [("local", simple), ("spark", simple), ("spark", for_spark)]
)


@on_arrow_and_in_sql
def test_where_and_checks_count_each_small_file_apart(feed, condition):
    feed.set(
        "destination.lineage = true",
        "transform.where = " + condition("id NOT IN (2, 4, 5) AND _source_file NOT LIKE '%/e'"),
        f"transform.checks.small {{ sql = {condition('id < 6')}, otherwise = warn }}",
    )
    for name, ids in {"a": [1, 2, 3], "b": [4], "c": [5, 6, 7], "d": [8], "e": [9]}.items():
        feed.upload(name, ids)
    feed.run()
    files = {id_: url[-1] for id_, url in feed.by_id("_source_file").items()}
    assert files == {1: "a", 3: "a", 6: "c", 7: "c", 8: "d"}
    assert feed.ledger(*COUNTS) == [
        ("a", "loaded", 2, 1, 0),
        ("b", "loaded", 0, 1, 0),
        ("c", "loaded", 2, 1, 0),
        ("d", "loaded", 1, 0, 0),
        ("e", "loaded", 0, 1, 0),
    ]
    assert {file: notes for file, notes in feed.ledger("file", "notes") if notes} == {
        "c": ["rows that break the check small: 2 rows"],
        "d": ["rows that break the check small: 1 row"],
    }


@on_arrow_and_in_sql
def test_a_filtered_record_counts_as_good_and_a_broken_check_as_bad(feed, condition):
    feed.set(
        "source.max_bad_ratio = 0.4",
        f"transform {{ where = {condition('id < 10')}, checks.positive = {condition('id > 0')} }}",
    )
    feed.upload("a", [10, 11, -1])
    feed.upload("b", [1, -2])
    feed.upload("c", [2])
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([2], [-1])
    assert [row[:2] for row in feed.ledger(*COUNTS)] == [
        ("a", "loaded"),
        ("b", "failed"),
        ("c", "loaded"),
    ]


@on_arrow_and_in_sql
def test_a_required_value_is_asked_only_of_the_records_that_where_keeps(feed, condition):
    feed.run()
    table = feed.iceberg()
    columns = (NestedField(1, "id", IntegerType()), NestedField(2, "note", StringType(), True))
    table.catalog.create_table(("default", "strict"), Schema(*columns), str(feed.folder / "strict"))
    feed.table = "strict"
    feed.set("destination.table = strict", f"transform.where = {condition('id > 0')}")
    feed.set("source { schema = table, fields = [{ name: unstored, type: int }] }")
    feed.send_records("a", {"id": 0}, {"id": 1, "note": "a", "unstored": 1}, {"id": 2})
    feed.run()
    assert (feed.ids(), feed.rejects("line", "field", "code")) == ([1], [(3, "note", "required")])


@on_arrow_and_in_sql
def test_a_check_stops_the_job_unless_its_file_is_set_aside_as_it_is_read(feed, condition):
    feed.set(
        "source.bad_rows = skip_file",
        f"transform.checks.positive = {condition('id > 0')}",
        f"transform.checks.low {{ sql = {condition('id < 10')}, otherwise = fail }}",
    )
    feed.upload("a", [10, "x"])
    feed.upload("b", [1])
    feed.run()
    feed.upload("c", [2])
    feed.upload("d", [-1, 10])
    with pytest.raises(IcefeedError, match="/d stops the job: a row breaks the check low"):
        feed.run()
    assert feed.ids() == [1]


def test_conditions_see_what_a_python_function_gives(feed):
    def with_twice(rows):
        return rows.append_column("twice", pc.multiply(rows["id"], 2))

    feed.set('transform { where = "twice > 2", checks.low = "twice < 8" }')
    feed.set("destination.rejects.keep_text = true")
    feed.upload("a", [1, 2])
    feed.upload("b", [1, 4, 3])
    api = feed.api(transform=with_twice)
    assert api.preview().rows["twice"].to_pylist() == [4, 6]
    api.run_once(feed.spark)
    assert (feed.by_id("twice"), feed.rejected_ids()) == ({2: 4, 3: 6}, [4])


def test_simple_conditions_keep_the_direct_writer(feed, monkeypatch):
    for engine in ("local.engine.LocalEngine", "spark.engine.SparkEngine"):
        monkeypatch.delattr(f"icefeed.engines.{engine}.writer")
    feed.set('transform { where = "id > 1", checks.low = "id < 3" }').upload("a", [1, 2, 3])
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([2], [3])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("transform.where=idd > 1", r"transform\.where: `idd` cannot be resolved.*`id`"),
        ("transform.checks.named=note", r"transform\.checks\.named: .*not boolean"),
        ("destination.delete_when=op = 'D'", r"delete_when: `op` cannot be resolved"),
        ("destination.update_when=note > 'a'", r"update_when: .*Write old\.note or new\.note"),
    ],
)
def test_a_mistake_is_reported_at_the_start_and_nothing_is_created(feed, setting, message):
    feed.set("destination { mode = upsert, keys = id }")
    (problem,) = feed.api(setting).check(connect=True, spark=feed.spark)
    assert re.search(message, problem.message)
    with pytest.raises(ConfigError, match=message):
        feed.run(setting)
    assert not feed.exists()


def test_conditions_wait_for_the_first_row_of_a_python_function(feed):
    def unchanged(rows):
        return rows

    feed.set('destination { mode = upsert, keys = id, update_when = "new.note > old.note" }')
    feed.set('transform.where = "id > 0"').send_records("a", {"id": 1, "note": "b"})
    feed.api(transform=unchanged).run_once(feed.spark)
    feed.upload("b", ["x"])
    feed.api(transform=unchanged).run_once(feed.spark)
    feed.send_records("c", {"id": 0}, {"id": 1, "note": "a"})
    feed.api(transform=unchanged).run_once(feed.spark)
    assert feed.by_id("note") == {1: "b"}
