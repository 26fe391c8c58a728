"""Typed files, growing tables and the modes for bad rows, on real tables."""

import gzip
import json
from datetime import date

import pytest

from icefeed.errors import ConfigError, IcefeedError
from icefeed.schema.types import Scalar, walk
from tests.support.processes import ROOT
from tests.support.writing import written


def columns(feed):
    table = feed.engine().catalog.find(feed.table)
    leaves = (path for path in walk(table.info().schema) if isinstance(path[-1].type, Scalar))
    return {".".join(field.name for field in path): str(path[-1].type) for path in leaves}


@pytest.mark.parametrize("format_", ["parquet", "orc", "avro"])
def test_typed_files_that_differ_load_into_the_schema_of_the_first(feed, format_):
    feed.set(f"source.file.format = {format_}", "source { schema = null, new_fields = ignore }")
    feed.write("a", written([{"id": 1, "EventUid": "a"}], format_))
    feed.run()
    feed.write("b", written([{"eventuid": 7, "ID": 2.0, "more": 1}, {"ID": 2.5}], format_))
    feed.write("cut off", written([{"id": 3}], format_)[:-5])
    feed.run()
    assert sorted(map(tuple, map(dict.values, feed.rows()))) == [(1, "a"), (2, "7")]
    assert [(row["line"], row["field"]) for row in feed.rows("_rejects")] == [(2, "id")]
    assert feed.ledger("outcome", "unknown_fields")[1:] == [("loaded", ["more"]), ("failed", [])]


def test_parquet_on_s3_is_read_through_a_queue(queue_feed):
    queue_feed.set("source.file.format = parquet").write("a", written([{"id": 1}], "parquet"))
    queue_feed.run()
    assert queue_feed.ids() == [1]


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_add_grows_and_widens_the_table_of_a_running_job(either_way):
    partition = "note" if either_way.format == "delta" else "bucket(4, id)"
    feed = either_way.set("source.new_fields = add", f'destination.partitions = ["{partition}"]')
    job = feed.job()
    feed.write("a", '{"id": 1, "user": {"name": "a"}, "a.b": 1}')
    job.drain()
    feed.write("b", '{"id": 3000000000, "User": {"age": 7, "tags": [{"k": 1}]}}')
    feed.write("c", '{"id": 2, "user": {"age": 7.5}}\n{"id": "x", "never": null}')
    feed.write("d", gzip.compress(b'{"id": 4, "from a broken file": 1}\n' * 99)[:-9])
    job.drain()
    assert columns(feed) == {
        "id": "bigint",
        "note": "string",
        "a.b": "bigint",
        "user.name": "string",
        "user.age": "double",
        "user.tags.element.k": "bigint",
    }
    assert {id_: user["age"] for id_, user in feed.by_id("user").items()} == {
        1: None,
        2: 7.5,
        3000000000: 7,
    }
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2, 3000000000], ["x"])
    assert feed.ledger("batch") == [(1,), (2,), (2,), (2,)]


@pytest.mark.both_formats
def test_the_table_follows_the_config_as_far_as_it_can(feed):
    feed.upload("a", [1])
    feed.run()
    feed.set("source.schema = [{ name: id, type: long }, { name: n, type: int, required: true }]")
    feed.write("b", '{"id": 3000000000, "n": 1}\n{"id": 2}')
    feed.run()
    assert columns(feed) == {"id": "bigint", "note": "string", "n": "int"}
    assert (feed.ids(), feed.rejected_ids()) == ([1, 3000000000], [2])
    with pytest.raises(ConfigError, match="'id' is double in the config but bigint in the table"):
        feed.job("source.schema=[{ name: id, type: double }]")


@pytest.mark.both_formats
def test_rescued_values_are_stored_beside_their_row(either_way):
    feed = either_way.set("source { new_fields = rescue, bad_rows = rescue }")
    feed.write("a", '{"id": "x", "note": "kept", "more": [1]}')
    feed.write("garbage", "hello")
    feed.run()
    (row,) = feed.rows()
    assert (row["note"], json.loads(row["_rescued_data"])) == ("kept", {"id": "x", "more": [1]})
    assert feed.ledger("reason") == [(None,), ("all_rows_bad",)]


@pytest.mark.parametrize(
    ("setting", "ids"),
    [("bad_rows = skip_file", [1]), ("max_bad_ratio = 0.25", [1, 2, 3, 4])],
)
def test_a_file_with_too_many_bad_rows_fails_whole(feed, setting, ids):
    feed.set(f"source.{setting}").upload("a", [1])
    feed.upload("b", [2, 3, 4, "x"])
    feed.upload("c", [5, "y"])
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == (ids, ["x"] if len(ids) > 1 else [])
    assert "1 of its 2 rows are bad" in dict(feed.ledger("file", "error"))["c"]


def test_fail_stops_the_job_and_loads_nothing_until_the_file_is_corrected(feed):
    feed.set("source.bad_rows = fail").upload("a", [1])
    feed.upload("b", [2, "x"])
    with pytest.raises(IcefeedError, match=r"/b stops the job: .* line 2, field id"):
        feed.run()
    assert (feed.ids(), list(feed.place().rglob("*.parquet"))) == ([], [])
    feed.upload("b", [2, 3])
    feed.run()
    assert feed.ids() == [1, 2, 3]


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_fields_lay_options_over_the_tables_own_columns(feed):
    feed.sql("CREATE TABLE {t} (id INT, day DATE, raw STRING) USING {format}")
    feed.set("""source { schema = table, new_fields = reject, fields = [
        { name: day, from: when, format: "dd/MM/yyyy" }
        { name: raw, type: json, lowercase_keys: true }
        { name: Op, type: string, required: true }
    ] }""")
    feed.write("a", '{"id": 1, "when": "03/04/2026", "raw": {"A": 1}, "Op": "I"}\n{"id": 2}')
    feed.run()
    assert feed.rows() == [{"id": 1, "day": date(2026, 4, 3), "raw": '{"a":1}'}]
    assert feed.rejected_ids() == [2]


def test_fields_lay_types_and_names_over_an_inferred_schema(feed):
    fields = '[{ name: price, type: "decimal(5,2)" }, { name: id, from: Key }]'
    feed.set(f"source {{ schema = infer, fields = {fields} }}")
    feed.write("a", '{"Key": 1, "price": 1.5, "note": "x"}')
    feed.run()
    assert (columns(feed), feed.ids()) == (
        {"price": "decimal(5,2)", "note": "string", "id": "bigint"},
        [1],
    )


@pytest.mark.parametrize(
    "name", ["cloudtrail", "load-balancer", "flow-logs", "firehose", "partner"]
)
def test_each_example_feed_loads(feed, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    feed.conf.write_text((ROOT / "conf" / f"{name}.conf").read_text())
    feed.set(f'destination {{ table = {feed.table}, warehouse = "{feed.warehouse}" }}')
    assert not feed.run("source.file.min_file_age=0").set_aside
    assert len(feed.rows()) == 3


@pytest.mark.parametrize("transform", ["", 'transform.python = "copy:copy"'])
def test_a_column_dropped_under_a_running_job_stops_it(feed, transform):
    feed.set(transform).send_records("a", {"id": 1, "note": "a"})
    job = feed.job()
    job.drain()
    feed.iceberg().update_schema().delete_column("note").commit()
    feed.send_records("b", {"id": 2, "note": "b"})
    with pytest.raises(ConfigError, match="has no column 'note'"):
        job.load(job.next_candidates())
    assert feed.ledger("file") == [("a",)]
