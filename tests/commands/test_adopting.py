"""Moving from a plain Spark file stream, whose checkpoint Spark itself writes here."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.s3 import S3Store
from icefeed.commands import adopt as adopting
from icefeed.commands.spark_checkpoint import SparkCheckpoint
from icefeed.errors import ConfigError, IcefeedError
from icefeed.storage.local import LocalStore
from tests.support import faults
from tests.support.processes import wait_for

pytestmark = pytest.mark.usefixtures("short_grace")


def run_plain_stream(feed):
    feed.sql("CREATE TABLE IF NOT EXISTS {t} (id int, note string) USING iceberg")
    spark = feed.session.newSession()
    spark.conf.set("spark.sql.streaming.fileSource.log.compactInterval", 3)
    spark.conf.set("spark.sql.streaming.fileSource.log.cleanupDelay", 0)
    spark.conf.set("spark.sql.streaming.minBatchesToRetain", 1)
    reader = spark.readStream.schema("id int, note string").option("maxFilesPerTrigger", 1)
    writer = reader.json(str(feed.source)).writeStream.trigger(availableNow=True)
    checkpoint = feed.folder / "old checkpoint"
    writer.option("checkpointLocation", str(checkpoint)).toTable(feed.name).awaitTermination()
    return checkpoint


def committed(checkpoint):
    return SparkCheckpoint(str(checkpoint), LocalStore()).committed()


@pytest.mark.with_sql
@pytest.mark.long
def test_moving_from_a_plain_stream_neither_reloads_nor_misses_a_file(feed, s3, moto, bucket):
    names = ["a b", "é+1", "100%25", "x=1&y#z", "plain", "changed", "deleted"]
    for id_, name in enumerate(names):
        feed.upload(name, [id_], modified=1000 + id_)
    checkpoint = run_plain_stream(feed)
    logs = {path.name for path in (checkpoint / "sources" / "0").glob("[0-9]*")}
    assert {"5.compact", "6"} <= logs
    assert "0" not in logs

    feed.upload("late but old", [10], modified=1)
    feed.upload("changed", [5, 11])
    (feed.source / "deleted").unlink()
    with pytest.raises(ConfigError, match="icefeed adopt"):
        feed.run()
    assert feed.adopt(checkpoint).files == 7
    assert feed.adopt(checkpoint).known_files == 7
    feed.upload("deleted", [6])
    feed.run()
    assert feed.ids() == [*range(7), 10]
    assert feed.ledger("file", "outcome")[7:] == [
        ("changed", "skipped"),
        ("deleted", "skipped"),
        ("late but old", "loaded"),
    ]
    verification = feed.verify()
    assert (verification.differences, verification.unverified_files) == ([], 7)

    for path in (path for path in checkpoint.rglob("*") if path.is_file()):
        s3.upload_file(path, bucket, f"query/{path.relative_to(checkpoint)}")
    on_s3 = SparkCheckpoint(f"s3a://{bucket}/query/", S3Store(AwsAccess(moto)))
    assert on_s3.committed() == committed(checkpoint)


@pytest.mark.with_sql
def test_only_what_was_committed_counts_and_a_damaged_checkpoint_is_refused(feed, caplog):
    for id_ in range(3):
        feed.upload(str(id_), [id_], modified=1000 + id_)
        checkpoint = run_plain_stream(feed) if id_ else None
        if id_ == 1:
            earlier = shutil.copytree(checkpoint, feed.folder / "copies" / "earlier")
    # As a crash leaves it: batch 2 is planned, in a compacted log, and never written.
    for name in ("offsets/2", "sources/0/2.compact"):
        shutil.copy(checkpoint / name, earlier / name)
    feed.sql("DELETE FROM {t} WHERE id = 2")

    elsewhere = feed.folder / "elsewhere"
    elsewhere.mkdir()
    with pytest.raises(IcefeedError, match="None of the checkpoint's files"):
        feed.adopt(earlier, f"source.file.path={elsewhere}")
    with pytest.raises(IcefeedError, match="one of the folders in it: earlier"):
        committed(earlier.parent)

    assert feed.adopt(earlier).files == 2
    assert "had begun on 1 file more" in caplog.text
    feed.run()
    assert feed.ids() == [0, 1, 2]

    (earlier / "sources/0/0").unlink()
    with pytest.raises(IcefeedError, match="sources/0/0 is missing"):
        committed(earlier)
    (earlier / "offsets/2").write_text('v1\n{}\n{"orders": 5}')
    with pytest.raises(IcefeedError, match="not the checkpoint of a Spark file stream"):
        committed(earlier)


@pytest.mark.both_formats
def test_before_a_time_creates_the_tables_and_leaves_later_files_to_load(feed):
    feed.set("source.schema = infer").upload("old", [1], modified=100)
    feed.upload("new", [2], modified=200)
    assert feed.adopt(datetime.fromtimestamp(200, UTC)).files == 1
    feed.run()
    assert feed.ids() == [2]


@pytest.mark.with_sql
def test_nothing_loads_until_an_interrupted_adoption_is_finished(feed, at, monkeypatch):
    monkeypatch.setattr(adopting, "FILES_A_BATCH", 1)
    feed.sql("CREATE TABLE {t} (id int, note string) USING iceberg")
    feed.sql("INSERT INTO {t} VALUES (1, null), (2, null)")
    for id_ in (1, 2, 3):
        feed.upload(str(id_), [id_], modified=id_)

    def adopt():
        feed.adopt(datetime.fromtimestamp(3, UTC))

    at("after_ledger", faults.crash)
    with pytest.raises(faults.Crash):
        adopt()
    with pytest.raises(ConfigError, match="icefeed adopt"):
        feed.run()
    at("after_rows", faults.crash)
    with pytest.raises(faults.Crash):
        adopt()
    with faults.on_log("has recorded only some of its files", adopt):
        feed.run()
    assert feed.ids() == [1, 2, 3]


@pytest.mark.with_sql
def test_a_backfill_that_stopped_over_old_files_goes_on_after_adoption(queue_feed):
    feed = queue_feed.set(f'source.queue.include = "s3://{queue_feed.bucket}/in"')
    feed.sql("CREATE TABLE {t} (id int, note string) USING iceberg")
    feed.sql("INSERT INTO {t} VALUES (1, null)")
    feed.upload_unannounced("old", [1])
    stamp = feed.s3.head_object(Bucket=feed.bucket, Key="in/old")["LastModified"]
    wait_for(lambda: datetime.now(UTC) > stamp + timedelta(seconds=1), "the next second")
    feed.run()
    with pytest.raises(ConfigError, match="icefeed adopt"):
        feed.with_backfill().run()
    feed.adopt(datetime.now(UTC))
    feed.upload_unannounced("new", [2])
    feed.run()
    assert feed.ids() == [1, 2]
