"""What other programs leave beside data does not load, and data with a similar name does."""

import pytest

from icefeed.discovery.paths.folder import Folder
from icefeed.errors import ConfigError
from icefeed.formats.litter import describe_litter
from tests.support.deliveries import deliver, in_folders, put
from tests.support.feed import lines_of

UUID = "3f2b9c01-d4e7-4a55-9b1c-0123456789ab"
SHARD = "beam-temp-orders-5f0e11ee8c9a0242ac120002aabbccdd/5f0e.orders.json"


@pytest.mark.parametrize(
    ("path", "program"),
    [
        (SHARD, "Beam"),
        (f"dt=1/{SHARD}", "Beam"),
        ("gcloud/tmp/parallel_composite_uploads/see_gcloud_storage_cp_help/1_ab_0", "gcloud"),
        ("42/gsutil/tmp/parallel_composite_uploads/for_details_see/gsutil_help_cp/ab_0", "gsutil"),
        ("a.csv_.gstmp", "gsutil"),
        ("a.csv.6F3bA1c9", "AWS CLI"),
        ("a.csv.9d2c41fe.partial", "rclone"),
        ("a.csv.crdownload", "browser"),
        (f"+tmp/orders/partition=0/{UUID}_tmp.avro", "Kafka Connect"),
        (f"_part-0-1_tmp_{UUID}", "Flink"),
        (f"{UUID}.csv.metadata", "Athena"),
        ("AWSLogs/1/ELBAccessLogTestFile", "AWS"),
        ("a/Thumbs.db", "Windows"),
        ("a.csv:Zone.Identifier", "Windows"),
        ("$RECYCLE.BIN/S-1-5/$R1.csv", "Windows"),
        ("@eaDir/a.csv@SynoEAStream", "NAS"),
        ("a.csv~", "editor"),
        ("~$a.xlsx", "Office"),
    ],
)
def test_litter_is_known_by_its_path(path, program):
    assert program in describe_litter(path, 165)
    assert Folder("gs://b/", ()).skip_reason(f"gs://b/{path}", 165) in ("litter", "not_data")


@pytest.mark.parametrize(
    "path",
    [
        "beam-temp-readings-20260105/a.csv",
        "beam-temp-sensor-0123abcd.csv",
        "gcloud/tmp/a.csv",
        "tmp/a.csv",
        "a.csv.20260105",
        "a.csv.3f2b9c01",
        "a~3f2b9c01d4e7.csv",
        "orders.partial",
        "orders.metadata",
        "~$a.xlsx",
        "~$a.csv",
    ],
)
def test_data_with_a_similar_name_is_taken(path):
    assert Folder("gs://b/", ()).skip_reason(f"gs://b/{path}", 4000) is None


@pytest.mark.slow
@pytest.mark.usefixtures("brief_polls")
@pytest.mark.parametrize("mode", ["listing", "queue"])
def test_litter_does_not_load_and_is_explained(request, way, mode, caplog):
    feed = request.getfixturevalue("feed" if mode == "listing" else "queue_feed")
    if mode == "queue":
        feed.set(f'source.queue.include = "s3://{feed.bucket}/in"')
    feed.upload(SHARD, [1])
    feed.write("~$a.xlsx", b"\3Ann".ljust(165))
    feed.upload("~$data.json", [2])
    assert not feed.run().set_aside
    feed.upload("orders-00000-of-00001.json", [1])
    feed.run()
    assert (feed.ids(), feed.is_done(), feed.verify().differences) == ([1, 2], True, [])
    assert "temporary shard of Apache Beam" in feed.explain(SHARD).summary
    assert "lock file of Microsoft Office" in feed.explain("~$a.xlsx").summary
    assert "beam-temp-orders" in caplog.text or mode == "queue"


@pytest.mark.slow
def test_litter_is_no_part_of_a_delivery(feed):
    put(in_folders(feed, "append"), f"dt=1/{SHARD}", [1])
    put(feed, "dt=1/Thumbs.db", "\0")
    deliver(feed, 1, a=[1])
    assert (feed.run().set_aside, feed.ids()) == (False, [1])


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["out", "source=web", "env=1/source=web"])
def test_a_streams_log_is_found_whatever_its_folder_is_called(feed, stream):
    feed.write(f"{stream}/_spark_metadata/0", 'v1\n{"path":"file:///x/dt=1/part-0"}')
    for name in ("part-0", "part-1"):
        feed.write(f"{stream}/dt=1/{name}", lines_of([1]))
    feed.upload("source=shop/dt=1/part-2", [2])
    feed.run()
    assert feed.ids() == [1, 2]


@pytest.mark.slow
def test_a_partition_of_a_table_is_refused_whatever_the_tables_folder_is_called(feed):
    feed.write("env=prod/_delta_log/0.json", "{}")
    feed.upload("env=prod/dt=1/part-0", [1])
    with pytest.raises(ConfigError, match="table of Delta"):
        feed.run(f'source.file.path="{feed.source}/env=prod/dt=1"')
