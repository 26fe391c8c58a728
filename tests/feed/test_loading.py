"""What a user sees after a run: rows, rejects, ledger and log."""

import gzip
import os
import time
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from pyspark import cloudpickle

from icefeed.errors import ConfigError, IcefeedError
from icefeed.worker import tasks
from tests.support import deadly
from tests.support.feed import lines_of

DAY = 86400
ODD_NAMES = ["a b+c.csv", "x[1].csv", "10:47.csv", "100%.csv", "é.csv", "dt=1/f.csv"]
CSV = ("source.file.format = csv", "source.file.header = true")


@pytest.mark.repeats_in_ci
@pytest.mark.both_engines
@pytest.mark.both_formats
def test_each_file_loads_once_whatever_its_name_or_age(either_way):
    feed = either_way.set(*CSV, "source.schema += { name: dt, type: int }")
    for id_, name in enumerate(ODD_NAMES):
        feed.write(name, f"note,id\n{name},{id_}\n")
    feed.write("empty.csv", "")
    feed.write("_SUCCESS", "")
    feed.run()
    feed.write(os.fsdecode(b"latin-\xe9.csv"), gzip.compress(b"id\n6\n"), modified=1)

    assert (feed.run().file_count, feed.run().file_count) == (1, 0)
    assert feed.ids() == list(range(7))
    assert {row["note"]: row["dt"] for row in feed.rows() if row["dt"]} == {"dt=1/f.csv": 1}
    assert ("empty.csv", "empty") in feed.ledger("file", "outcome")


@pytest.mark.both_formats
def test_a_row_that_does_not_fit_is_kept_with_file_line_field_and_reason(either_way, caplog):
    feed = either_way.set(*CSV)
    path = feed.write("a.csv", b"id,note,extra\n1,ok,\n3000000000,big,\n2,\xff,\n")
    feed.write("b.csv", "id\n3\n")

    assert feed.run().set_aside
    assert feed.ids() == [1, 3]
    wrapped, mangled = sorted(feed.rows("_rejects"), key=lambda row: row["line"])
    assert (wrapped["path"], wrapped["line"], wrapped["field"]) == (f"file://{path}", 3, "id")
    assert wrapped["reason"] == "'3000000000' is out of range for int"
    assert (wrapped["header"], wrapped["record"]) == ("id,note,extra", "3000000000,big,")
    assert (mangled["field"], mangled["record_bytes"]) == ("note", b"2,\xff,")
    columns = ("rows_loaded", "rows_rejected", "unknown_fields", "missing_fields")
    assert feed.ledger(*columns) == [(1, 2, ["extra"], []), (1, 0, [], ["note"])]
    assert "b.csv lacks 'note'" in caplog.text
    (line,) = (message for message in caplog.messages if message.startswith("batch"))
    assert line.startswith("batch 1: 2 files (1 lacking a field), 2 rows, 2 rejects, ")
    assert line.endswith(" s, backlog 0 files")


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_broken_file_fails_alone_and_its_corrected_upload_loads(either_way):
    feed = either_way
    feed.upload("a.json", [1, "x"])
    # Long enough that its first rows are staged before the cut shows.
    long = "".join(f'{{"id": {n}, "note": "{"x" * 2000}"}}\n' for n in range(10, 15_000))
    whole = gzip.compress((lines_of(["y"]) + long).encode(), 1)
    feed.write("b.json.gz", whole[:-100])
    feed.upload("c.json", ["only", "bad"])

    assert feed.run().files_set_aside == 2
    assert (feed.ids(), feed.rejected_ids()) == ([1], ["x"])
    assert "cut off" in dict(feed.ledger("file", "error"))["b.json.gz"]
    assert len(list(feed.place().rglob("*.parquet"))) == 1
    assert feed.run().file_count == 0

    feed.write("b.json.gz", whole)
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([1, *range(10, 15_000)], ["x", "y"])


@pytest.mark.both_formats
def test_a_large_file_is_split_over_tasks(either_way, monkeypatch):
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 2000)
    monkeypatch.setattr(tasks, "_SMALLEST_TASK_BYTES", 1)
    either_way.upload("a.json", [*range(1, 900), "x", *range(901, 1000)])
    either_way.run()
    assert len(either_way.data_files()) > 1
    assert either_way.ids() == [n for n in range(1, 1000) if n != 900]
    assert [row["line"] for row in either_way.rows("_rejects")] == [900]


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_file_that_kills_its_worker_is_found_and_fails_alone(either_way, monkeypatch):
    cloudpickle.register_pickle_by_value(deadly)  # The tests are not on the executors' path.
    monkeypatch.setattr("icefeed.feed.stage.Work", deadly.DeadlyWork)
    for id_, name in enumerate(["a", "deadly", "c"]):
        either_way.upload(name, [id_])
    either_way.run()
    assert either_way.ids() == [0, 2]
    assert ("deadly", "failed", "killed_worker") in either_way.ledger("file", "outcome", "reason")


@pytest.mark.parametrize(
    ("mode", "ids", "second"),
    [("skip", [1], ("skipped", "overwritten")), ("append", [1, 2, 3], ("loaded", None))],
)
def test_an_overwritten_file(feed, caplog, mode, ids, second):
    feed.set(f"source.file.on_overwrite = {mode}").upload("a.json", [1])
    feed.run()
    feed.upload("a.json", [2, 3])
    assert feed.run().set_aside == (mode == "skip") == ("a.json is skipped" in caplog.text)
    assert feed.run().file_count == 0
    assert (feed.ids(), feed.ledger("outcome", "reason")) == (ids, [("loaded", None), second])


def test_with_filename_only_the_first_good_file_of_a_name_loads(feed):
    feed.set("source.file.filename_only = true")
    for order, ids in enumerate([["bad"], [1], [2]]):
        feed.upload(f"{order}/a.json", ids, modified=order + 1)
    feed.run()
    assert feed.ids() == [1]
    assert feed.ledger("reason") == [("all_rows_bad",), (None,), ("same_name",)]


def test_once_takes_as_many_batches_as_it_needs_and_waits_for_young_files(feed):
    feed.set("source.file { max_files_per_trigger = 2, latest_first = true, min_file_age = 2s }")
    for id_ in range(3):
        feed.upload(str(id_), [id_], modified=id_ + 1)
    job = feed.job()
    feed.upload("young", [3], modified=time.time() + DAY)
    job.drain()
    assert feed.ledger("batch", "file") == [(1, "1"), (1, "2"), (2, "0"), (3, "young")]


@pytest.mark.spark
def test_on_spark_a_batch_grows_with_the_cores_unless_its_size_is_set(feed, monkeypatch):
    size = len(lines_of([1]))
    monkeypatch.setattr("icefeed.engines.spark.engine.DEFAULT_BATCH_BYTES", 1)
    monkeypatch.setattr("icefeed.engines.spark.engine._BATCH_BYTES_PER_CORE", size)
    monkeypatch.setattr("icefeed.engines.spark.engine.SparkEngine.cores", 3)
    for id_ in range(1, 5):
        feed.upload(str(id_), [id_], modified=id_)
    feed.run()
    for id_ in (5, 6):
        feed.upload(str(id_), [id_], modified=id_)
    feed.run(f"source.file.max_bytes_per_trigger={size}")
    assert [batch for batch, _ in feed.ledger("batch", "file")] == [1, 1, 1, 2, 3, 4]
    assert feed.ids() == [1, 2, 3, 4, 5, 6]


def test_max_file_age_counts_back_from_the_newest_file_and_spares_the_first_listing(feed):
    feed.set("source.file { max_file_age = 7d, max_files_per_trigger = 1, latest_first = true }")
    newest = time.time() - 100 * DAY
    feed.upload("newest", [1], newest)
    feed.upload("ancient", [2], newest - 50 * DAY)
    interrupted = feed.job()
    interrupted.load(interrupted.next_candidates())
    feed.upload("future", [3], time.time() + 50 * DAY)
    feed.run()
    feed.upload("recent", [4], newest - 6 * DAY)
    feed.upload("stale", [5], newest - 8 * DAY)
    feed.run()
    assert feed.ids() == [1, 2, 3, 4]
    assert ("stale", "skipped", "too_old") in feed.ledger("file", "outcome", "reason")


@pytest.mark.parametrize("existing", [[], ["old"]])
def test_include_existing_false_loads_only_what_comes_after_the_first_start(feed, existing):
    feed.set("source.file.include_existing = false")
    for name in existing:
        feed.upload(name, [1])
    assert not feed.run().set_aside
    feed.upload("new", [2], modified=1)
    feed.run()
    assert feed.ids() == [2]
    assert feed.ledger("file", "reason") == [(n, "existing") for n in existing] + [("new", None)]


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_a_job_that_is_new_to_a_table_with_rows_must_say_what_to_do_with_old_files(feed):
    feed.sql("CREATE TABLE {t} USING {format} AS SELECT 1 AS id, 'x' AS note")
    feed.upload("a", [2])
    for _ in range(2):
        with pytest.raises(
            ConfigError, match=r"would load twice\..*icefeed adopt.*source.file.include_existing"
        ):
            feed.run()
    feed.run("source.file.include_existing=true")
    feed.upload("b", [3])
    feed.run()
    assert feed.ids() == [1, 2, 3]


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_an_existing_table_is_appended_to_by_name_in_its_own_types(either_way):
    feed = either_way.set("""source.schema = [
        { name: s, type: struct, properties: [{ name: b, type: int }] }
        { name: amount, type: double }
        { name: id, type: int }
    ]""")
    feed.sql("""CREATE TABLE {t} (other DATE, ID INT NOT NULL, amount DECIMAL(5,2),
        s STRUCT<a: STRING, b: BIGINT NOT NULL>) USING {format}""")
    feed.write(
        "a.json",
        '{"id": 1, "amount": 1.5, "s": {"b": 2, "a": "undeclared"}}\n{"id": 2}\n'
        '{"id": 3, "amount": 1.555}\n{"id": 4, "s": {}}\n{"amount": 1}\n{"id": 3000000000}\n',
    )
    feed.run()
    takes_null_struct = feed.format == "iceberg"
    assert sorted(feed.rows(), key=lambda row: row["ID"]) == [
        {"other": None, "ID": 1, "amount": Decimal("1.50"), "s": {"a": None, "b": 2}},
        *[{"other": None, "ID": 2, "amount": None, "s": None}] * takes_null_struct,
    ]
    rejects = sorted((row["line"], row["field"]) for row in feed.rows("_rejects"))
    others = [(3, "amount"), (4, "s.b"), (5, "ID"), (6, "ID")]
    assert rejects == (others if takes_null_struct else [(2, "s"), *others])


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_a_schema_that_the_table_cannot_take_is_refused_at_the_start(feed):
    feed.sql("CREATE TABLE {t} (id DATE, must INT NOT NULL) USING {format}")
    with pytest.raises(ConfigError) as raised:
        feed.job()
    for problem in ("'id' is int in the config but date", "'must' is NOT NULL"):
        assert problem in str(raised.value)
    assert feed.arrow().column_names == ["id", "must"]


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_schema_table_follows_the_tables_owner(feed):
    feed.set("source.schema = table")
    with pytest.raises(ConfigError, match="does not exist"):
        feed.job()
    feed.sql("CREATE TABLE {t} (id INT) USING {format}")
    job = feed.job()
    feed.write("a", '{"id": 1, "day": "2026-01-05"}')
    job.drain()
    feed.sql("ALTER TABLE {t} ADD COLUMN day DATE")
    feed.write("b", '{"id": 2, "day": "2026-01-06"}')
    job.drain()
    assert {row["id"]: row["day"] for row in feed.rows()} == {1: None, 2: date(2026, 1, 6)}


@pytest.mark.both_formats
def test_an_inferred_schema_is_sampled_once_and_then_only_gains_columns(feed):
    feed.set(*CSV, "source.schema = infer", "destination.partitions = [dt]")
    assert (feed.run().batch, feed.exists()) == (None, False)
    feed.write("dt=2026-01-05/a.csv", "id,zip,price\n1,00123,1.5\n")
    feed.run()
    feed.write("dt=2026-01-06/b.csv", "id,zip,price,more\n2,9,2,x\nthree,9,2,x\n")
    assert feed.run().rows_rejected == 1
    assert sorted(feed.rows(), key=lambda row: row["id"]) == [
        {"id": 1, "zip": "00123", "price": 1.5, "dt": date(2026, 1, 5), "more": None},
        {"id": 2, "zip": "9", "price": 2.0, "dt": date(2026, 1, 6), "more": "x"},
    ]


@pytest.mark.with_sql
@pytest.mark.parametrize(
    ("spark_zone", "override", "hour"),
    [(None, [], 12), ("+02:00", [], 10), ("+02:00", ["source.timezone=America/New_York"], 17)],
)
def test_times_without_a_zone(feed, spark_zone, override, hour):
    if spark_zone:
        feed.set(f'spark.sql.session.timeZone = "{spark_zone}"')
    feed.set("source.schema = [{ name: at, type: timestamp }]")
    feed.write("a", '{"at": "2026-01-05 12:00:00"}')
    feed.run(*override)
    assert feed.rows() == [{"at": datetime(2026, 1, 5, hour, tzinfo=UTC)}]


@pytest.mark.both_formats
def test_names_stay_text(either_way):
    feed = either_way.set("""
        name = "it's a `job`"
        source.schema = [{ name: "Order ID", type: int }, { name: "a.b`c${d}", type: string }]
        destination.partitions = ["Order ID"]
    """)
    feed.write("a", '{"Order ID": 1, "a.b`c${d}": "x"}')
    feed.run()
    assert feed.rows() == [{"Order ID": 1, "a.b`c${d}": "x"}]


def test_jobs_with_different_names_can_feed_one_table(feed):
    feed.upload("x/a", [1])
    feed.upload("y/a", [2])
    for name in "xyxy":
        path = f"source.file.path={feed.source}/{name}"
        feed.run(f"name={name}", path, "source.file.include_existing=true")
    assert (feed.ids(), feed.ledger("job", "batch")) == ([1, 2], [("x", 1), ("y", 1)])


def test_two_live_jobs_with_one_name_and_different_sources_are_told_so(feed, caplog):
    feed.upload("x/a", [1])
    feed.upload("y/a", [2])
    first, second = (feed.job(f"source.file.path={feed.source}/{name}") for name in "xy")
    for job in (first, second):
        job.drain()
    feed.upload("x/b", [3])
    first.drain()
    assert f"Another live job with this name loads from file://{feed.source}/y" in caplog.text
    assert f"Its last batch came from file://{feed.source}/x" in caplog.text
    assert feed.ids() == [1, 2, 3]


def test_the_jobs_own_tables_are_never_a_source(feed):
    feed.set(f'destination.location = "{feed.source}/table"').upload("a", ["x", 1])
    feed.run()
    assert list(feed.source.glob("table/**/*.parquet"))
    assert feed.run().file_count == 0


def test_a_missing_source_creates_nothing(feed):
    with pytest.raises(IcefeedError, match="/typo does not exist"):
        feed.run(f"source.file.path={feed.source}/typo")
    assert not feed.exists()


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_an_existing_tables_partitioning_stands_and_its_properties_follow_the_config(feed, caplog):
    feed.sql("CREATE TABLE {t} (id INT, note STRING) USING {format}")
    feed.run("destination.partitions=[id]", "destination.properties.owner.team=data")
    assert "is not partitioned as destination.partitions says" in caplog.text
    assert feed.properties()["owner.team"] == "data"


@pytest.mark.parametrize("table_exists", [False, True])
def test_a_partition_outside_a_schema_that_was_not_declared_is_refused(feed, table_exists):
    feed.set("source.schema = infer").upload("a", [1])
    if table_exists:
        feed.run()
    with pytest.raises(ConfigError, match=r"destination\.partitions: 'nope' is not in the schema"):
        feed.run("destination.partitions=[nope]")


def test_a_partition_may_lie_beyond_the_year_9999(feed):
    feed.set("source.schema += { name: at, type: timestamp }", "destination.partitions = [day(at)]")
    for id_ in (1, 2):
        feed.send_records(str(id_), {"id": id_, "at": "9999-12-31T23:00:00-05:00"})
        feed.run()
    feed.maintain()
    (file,) = feed.iceberg().scan().plan_files()
    assert (file.file.partition[0], file.file.record_count) == (2_932_897, 2)
    assert feed.verify().differences == []
