"""What only Delta has. All else about it is tested by the modules marked `both_formats`."""

from datetime import UTC, datetime
from functools import partial

import pytest

from icefeed.engines.spark.platforms import installed_spark_version
from icefeed.errors import ConfigError, IcefeedError
from tests.support import faults

pytestmark = [pytest.mark.usefixtures("short_grace"), pytest.mark.parametrize("way", ["delta"])]


@pytest.mark.long
@pytest.mark.parametrize(
    ("record", "allowing"),
    [
        ({"id": 3000000000}, "delta.enableTypeWidening"),
        ({"id": 1, "a b": 1}, "delta.columnMapping.mode"),
    ],
)
def test_a_users_table_gains_a_feature_only_when_the_config_allows_it(feed, record, allowing):
    feed.sql("CREATE TABLE {t} (id INT, note STRING) USING delta")
    feed.set("source.new_fields = add").send_records("a", record)
    with pytest.raises(ConfigError, match=allowing) as raised:
        feed.run()
    advised_property = str(raised.value).rpartition(": ")[2].removesuffix(".")
    feed.set(f"destination.properties {{ {advised_property} }}").run()
    assert feed.rows() == [record | {"note": None}]


def test_a_time_without_a_zone_can_be_added(feed):
    feed.run()
    feed.set("source.schema += { name: at, type: timestamp_ntz }")
    feed.send_records("a", {"id": 1, "at": "2026-01-05 10:00"})
    feed.run()
    assert feed.by_id("at")[1].isoformat() == "2026-01-05T10:00:00"


def test_markers_that_would_expire_are_refused(feed):
    feed.set('destination.properties."delta.setTransactionRetentionDuration" = "interval 1 day"')
    with pytest.raises(IcefeedError, match="would erase the record of what was loaded"):
        feed.run()


@pytest.mark.long
def test_a_void_outlives_the_log(feed, crash_at):
    feed.upload("a", [1, "a"])
    crash_at("after_rejects", feed)
    crash_at("after_void", feed)
    faults.compact_and_expire(feed)
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([1], ["a"])


@pytest.mark.long
def test_a_restore_by_time_is_noticed(feed):
    job = feed.job()
    feed.upload("a", [1])
    job.drain()
    between = datetime.now(UTC).isoformat()
    feed.upload("b", [2])
    job.drain()
    feed.sql(f"RESTORE TABLE {{t}} TO TIMESTAMP AS OF '{between}'")
    feed.upload("c", [3])
    with pytest.raises(IcefeedError, match="was rolled back to before batch 2"):
        job.drain()
    feed.reload()
    job.drain()
    assert feed.ids() == [1, 2, 3]


def test_a_folder_with_other_files_is_not_taken_over(feed):
    feed.place().mkdir(parents=True)
    (feed.place() / "precious").touch()
    with pytest.raises(IcefeedError, match="holds other files"):
        feed.run()


@pytest.mark.long
def test_upkeep_lists_a_small_table_in_few_tasks_whatever_the_session_says(feed, request):
    key = "spark.sql.sources.parallelPartitionDiscovery.parallelism"
    request.addfinalizer(partial(feed.spark.conf.set, key, feed.spark.conf.get(key)))
    feed.spark.conf.set(key, "200")
    feed.upload("a", [1])
    feed.run()
    tracker = feed.spark.sparkContext.statusTracker()
    earlier_jobs = set(tracker.getJobIdsForGroup())
    feed.maintain()
    jobs = map(tracker.getJobInfo, set(tracker.getJobIdsForGroup()) - earlier_jobs)
    stages = (tracker.getStageInfo(id_) for job in jobs for id_ in job.stageIds)
    assert max(stage.numTasks for stage in stages if stage) < 100


@pytest.mark.long
def test_a_warehouse_may_have_any_name(feed):
    warehouse = feed.folder / "it's a `w` 100%20 $x"
    feed.warehouse = warehouse
    feed.set(f'destination.warehouse = """{warehouse}"""')
    feed.set("destination { mode = upsert, keys = id }", 'transform.where = "id > 0"')
    feed.upload("a", [1])
    feed.run()
    feed.maintain()
    assert [path.name for path in feed.folder.glob("it*")] == [warehouse.name]
    assert feed.run().file_count == 0
    assert len(list(feed.place().glob("*.parquet"))) == 1


def test_a_row_that_breaks_a_length_or_a_constraint_is_rejected_alone(feed):
    feed.sql("CREATE TABLE {t} (id INT, note VARCHAR(3), tags ARRAY<CHAR(1)>) USING delta")
    feed.sql("ALTER TABLE {t} ADD CONSTRAINT positive CHECK (id > 0)")
    records = [{"id": 1, "note": "äbc"}, {"id": 2, "note": "long"}, {"id": 3, "tags": ["ab"]}]
    feed.set("source.schema = table").send_records("a", *records, {"id": 0})
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([1], [0, 2, 3])


def test_widening_says_beforehand_which_readers_it_shuts_out(feed, caplog):
    feed.upload("a", [1])
    feed.run()
    feed.set("source.schema = [{ name: id, type: bigint }]")
    assert "the deltalake package" in feed.check()
    feed.run()
    assert caplog.text.index("the deltalake package") < caplog.text.index("widen 'id'")


@pytest.mark.long
@pytest.mark.platform
def test_a_value_that_needs_a_wider_column_never_stops_the_job(feed):
    feed.set("source.new_fields = add").upload("a", [1, 2**40])
    feed.run()
    expected = ([1], [2**40]) if installed_spark_version() < "4" else ([1, 2**40], [])
    assert (feed.ids(), feed.rejected_ids()) == expected
