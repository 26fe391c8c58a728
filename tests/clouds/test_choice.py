"""Which cloud a config means."""

import pytest

from icefeed.engines.catalogs import choose_catalog, needed_jars
from icefeed.engines.spark.platforms import ICEBERG_GCP, jars_for
from icefeed.errors import ConfigError

ON_AZURE = "abfss://box@acct.dfs.core.windows.net/in"
SQS = "https://sqs.eu-central-1.amazonaws.com/123456789012/q"


@pytest.mark.parametrize(
    ("url", "path", "cloud", "is_path_kept"),
    [
        (SQS, "gs://left/over", "s3", False),
        ("http://127.0.0.1:9324/queue/q", "gs://left/over", "s3", False),
        ("http://127.0.0.1:10001/acct/q", ON_AZURE, "azure", True),
        ("https://acct.queue.core.windows.net/q", "s3://left/over", "azure", False),
        ("projects/p/subscriptions/s", "gs://lake/in", "gcs", True),
    ],
)
def test_the_queue_decides_the_cloud_and_a_path_on_another_is_dropped(
    lone_feed, url, path, cloud, is_path_kept
):
    source = lone_feed.settings(
        f'source.queue.URL = "{url}"', f'source.file.path = "{path}"'
    ).source
    assert (source.cloud, bool(source.file.path)) == (cloud, is_path_kept)


@pytest.mark.parametrize(("path", "extra"), [("gs://lake/in", "gcs"), (ON_AZURE, "azure")])
def test_a_missing_extra_is_named(lone_feed, monkeypatch, path, extra):
    monkeypatch.setattr("icefeed.extras.find_spec", lambda _module: None)
    with pytest.raises(ConfigError, match=rf"pip install .*\[{extra}\]"):
        lone_feed.api(f'source.file.path = "{path}"').preview()


def test_the_commands_for_aws_refuse_another_queue(icefeed, lone_feed):
    lone_feed.set("source.queue.URL = projects/p/subscriptions/s")
    for command in ("setup", "policy"):
        status, _, log = icefeed("aws", command, lone_feed.conf)
        assert (status, "is for S3 and SQS" in log) == (2, True)


def test_a_warehouse_on_azure_is_left_to_spark_and_one_on_gcs_gets_its_jar(lone_feed):
    with pytest.raises(ConfigError, match="Spark is needed, because the table is not in"):
        lone_feed.run("engine = local", f'destination.location = "{ON_AZURE}"')
    settings = lone_feed.settings('destination.location = "gs://lake/t"')
    choice = choose_catalog(settings, {})
    assert ICEBERG_GCP in needed_jars(settings, choice, {}, jars_for("4.1.4"), lambda _jar: False)
