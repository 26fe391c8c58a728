"""Which engine runs, and that a job may change from one to the other."""

import json
from datetime import UTC, datetime

import pytest
from pyiceberg.transforms import IdentityTransform

from icefeed.errors import IcefeedError
from tests.support.processes import wait_for
from tests.support.submitting import own_catalog

pytestmark = pytest.mark.usefixtures("short_grace")


@pytest.fixture
def auto(feed):
    feed.upload("a", [1])
    return feed.set("engine = auto")


def test_a_plain_append_and_every_question_need_no_java(auto, icefeed):
    status, out, log = icefeed("run", auto.conf, "--once", "--json")
    assert (status, json.loads(out)["rows_loaded"], auto.ids()) == (0, 1, [1])
    assert log.splitlines()[0].endswith("The engine is local, because nothing needs Spark.")
    auto.set("engine = spark", "destination { mode = upsert, keys = id }")
    for command, *words in (["status"], ["explain", "a"], ["verify"]):
        assert icefeed(command, auto.conf, *words)[0] == 0
    status, out, log = icefeed("check", auto.conf, "--connect")
    assert (status, "fits the config" in out, "Spark needs Java" in log) == (1, True, True)


def test_simple_conditions_need_no_java_to_check_preview_or_load(auto, icefeed):
    auto.set('transform { where = "id > 1", checks.low { sql = "id < 3", otherwise = fail } }')
    auto.upload("b", [2])
    assert icefeed("check", auto.conf, "--connect")[0] == 0
    too_high = auto.upload("c", [3])
    preview = auto.api().preview()
    assert (preview.rows["id"].to_pylist(), preview.rejects["code"].to_pylist()) == ([2], ["low"])
    too_high.unlink()
    status, _, log = icefeed("run", auto.conf, "--once")
    assert (status, "The engine is local" in log, auto.ids()) == (0, True, [2])


@pytest.mark.parametrize("command", [["preview"], ["check", "--connect"]])
def test_a_condition_that_only_seems_simple_is_tried_on_spark(auto, icefeed, command):
    _, out, log = icefeed(command[0], auto.set('transform.where = "id = note"').conf, *command[1:])
    assert "Spark needs Java" in out + log


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ('transform.sql = "SELECT * FROM batch"', "transform.sql is set"),
        ('transform.where = "abs(id) > 0"', "transform.where calls abs()"),
        ('transform.checks.odd = "id % 2 = 1"', "transform.checks.odd has '%'"),
        (
            'transform.where = "id = note"',
            "transform.where compares id (int) with note (string)",
        ),
        (
            'destination { mode = upsert, keys = id, update_when = "new.id > old.note" }',
            "destination.update_when compares new.id (int) with old.note (string)",
        ),
        ("destination.format = delta", "destination.format is delta"),
        ("destination.properties.format-version = 3", "the table is to have format version 3"),
        ("destination.properties.write.format.default = orc", "the table's files are not Parquet"),
        (
            'destination.location = "hdfs://b/t"',
            "the table is not in a local folder, on S3, or on GCS with the extra gcs",
        ),
    ],
)
def test_what_needs_spark_is_named(auto, icefeed, setting, why):
    assert (
        f"The engine is Spark, because {why}."
        in icefeed("run", auto.set(setting).conf, "--once")[2]
    )
    status, _, log = icefeed("run", auto.conf, "--once", "--set", "engine=local")
    assert (status, f"Spark is needed, because {why}." in log, auto.exists()) == (2, True, False)


def test_a_table_that_needs_spark_is_named_in_the_first_line(auto, icefeed):
    auto.run()
    with auto.iceberg().update_sort_order() as order:
        order.asc("id", IdentityTransform())
    first_line = icefeed("run", auto.conf, "--once")[2].splitlines()[0]
    assert first_line.endswith(f"The engine is Spark, because {auto.name} has a sort order.")


@pytest.mark.parametrize("where", ["spark-defaults.conf", "PYSPARK_SUBMIT_ARGS", "`spark` section"])
def test_sparks_catalog_and_zone_hold_wherever_they_are_set(auto, icefeed, monkeypatch, where):
    conf = own_catalog(auto) | {"spark.sql.session.timeZone": "Asia/Tokyo"}
    if where == "spark-defaults.conf":
        (auto.folder / where).write_text("".join(f"{k}  {v}\n" for k, v in conf.items()))
        monkeypatch.setenv("SPARK_CONF_DIR", str(auto.folder))
    elif where == "PYSPARK_SUBMIT_ARGS":
        monkeypatch.setenv(
            where, "".join(f"--conf '{k}={v}' " for k, v in conf.items()) + "pyspark-shell"
        )
    else:
        auto.set(f"spark = {json.dumps(conf)}")
    auto.set("source.schema += { name: at, type: timestamp }")
    auto.send_records("a", {"id": 1, "at": "2026-01-05 09:00"})
    first_line = icefeed("run", auto.conf, "--once")[2].splitlines()[0]
    assert ("The engine is Spark" in first_line, where in first_line) == (True, True)

    auto.run("engine=local")
    assert auto.by_id("at") == {1: datetime(2026, 1, 5, tzinfo=UTC)}
    assert "mine.default" in icefeed("status", auto.conf)[1]
    assert not list(auto.folder.rglob("catalog.db"))


def test_a_catalog_that_pyiceberg_would_misread_is_left_to_spark(auto, icefeed):
    auto.set('catalog { type = glue, client.assume-role.arn = "arn:aws:iam::1:role/r" }')
    assert "sets client.assume-role.arn" in icefeed("run", auto.conf, "--once")[2].splitlines()[0]
    assert "Spark needs Java" in icefeed("status", auto.conf)[2]


@pytest.mark.parametrize("name", ["it's a `w` 100%20 $x", "é"])
def test_a_warehouse_may_have_any_name(auto, name):
    auto.set(f'destination.warehouse = """{auto.folder / name}"""').run()
    assert (auto.folder / name / "catalog.db").exists()
    assert (auto.run().file_count, auto.verify().differences) == (0, [])


@pytest.mark.with_sql
@pytest.mark.parametrize("point", ["after_ledger", "after_rejects", "after_rows"])
def test_the_engine_may_change_after_any_step(feed, crash_at, point):
    for id_, way in enumerate(["local", "spark", "local", "writer"]):
        feed.set("destination.writer = direct").in_way(way).upload(str(id_), [id_, f"bad {id_}"])
        crash_at(point, feed)
    feed.set("destination.writer = direct").in_way("local").run()
    assert (feed.ids(), feed.rejected_ids()) == ([0, 1, 2, 3], [f"bad {id_}" for id_ in range(4)])


@pytest.mark.with_sql
@pytest.mark.parametrize(("asleep", "awake"), [("local", "spark"), ("spark", "local")])
def test_a_driver_of_one_engine_shuts_out_one_of_the_other(feed, at, asleep, awake):
    feed.in_way(asleep).upload("a", [1, "a"])
    at("before_rows", lambda: feed.in_way(awake).run())
    assert feed.run().file_count == 0
    assert (feed.ids(), feed.rejected_ids()) == ([1], ["a"])


@pytest.mark.with_sql
def test_a_commit_to_a_branch_meanwhile_is_only_a_conflict(feed, at):
    feed.run()
    feed.sql("ALTER TABLE {t} CREATE BRANCH other")
    feed.upload("a", [1])
    at("before_rows", lambda: feed.sql("INSERT INTO {t}.branch_other VALUES (9, null)"))
    feed.run()
    assert (feed.ids(), feed.ledger("batch")) == ([1], [(2,)])


@pytest.mark.with_sql
def test_the_local_engine_keeps_a_deleted_row_out_of_what_it_writes_again(feed):
    feed.set("destination { lineage = true, properties.write.delete.mode = merge-on-read }")
    feed.upload("a", [1, 2])
    feed.upload("b", [3, 4])
    feed.run()
    feed.sql("DELETE FROM {t} WHERE id = 3")
    assert [one.kind for one in feed.verify().differences] == ["missing_rows"]
    feed.undo("a")
    assert feed.ids() == [row.id for row in feed.sql("SELECT id FROM {t}")] == [4]


@pytest.mark.with_sql
def test_a_running_job_moves_to_spark_when_its_table_comes_to_need_it(auto, caplog):
    with auto.api().start() as running:
        wait_for(lambda: running.result.rows_loaded, "the first row")
        auto.sql("ALTER TABLE {t} WRITE ORDERED BY id")
        auto.upload("b", [2])
        wait_for(lambda: running.result.rows_loaded == 2, "the second row")
    assert (auto.ids(), "The engine is Spark, because" in caplog.text) == ([1, 2], True)


def test_a_spark_outside_the_range_is_named_at_once(lone_feed, monkeypatch):
    monkeypatch.setattr("pyspark.version.__version__", "3.4.4")
    feed = lone_feed.set("engine = spark").api()
    (problem,) = feed.check(connect=True)
    assert (problem.key, "This is Spark 3.4.4" in problem.message) == ("engine", True)
    with pytest.raises(IcefeedError, match=r"runs on Spark 3\.5 to 4\.1"):
        feed.run_once()


@pytest.mark.spark
def test_a_scratch_branch_that_format_1_left_is_removed(feed):
    feed.upload("a", [1])
    feed.run()
    for name in (f"icefeed_{'a' * 32}", "icefeed_theirs"):
        feed.iceberg().manage_snapshots().create_branch(feed.version(), name).commit()
    feed.upload("b", [2])
    feed.run()
    assert (feed.ids(), feed.iceberg().refs().keys()) == ([1, 2], {"main", "icefeed_theirs"})
