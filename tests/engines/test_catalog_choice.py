import hashlib
import zipfile

import pytest

from icefeed.config.load import load_settings
from icefeed.engines.catalogs import choose_catalog, needed_jars
from icefeed.engines.spark.delta.log_store import allows_one_writer
from icefeed.errors import ConfigError, IcefeedError
from icefeed.job import jars

A, B, SESSION = (f"spark.sql.catalog.{name}" for name in ("a", "b", "spark_catalog"))
HIVE, WAREHOUSE = "spark.sql.catalogImplementation", "spark.sql.warehouse.dir"
DELTA = "destination.format=delta"


@pytest.mark.parametrize(
    ("conf", "overrides", "name"),
    [
        ({}, [], "icefeed"),
        ({"spark.master": "local[*]"}, [], "icefeed"),
        ({A: "", f"{A}.type": "rest"}, [], "a"),
        ({A: "", SESSION: ""}, [], "spark_catalog"),
        ({A: "", B: "", "spark.sql.defaultCatalog": "b", "spark.master": "yarn"}, [], "b"),
        ({A: "", SESSION: ""}, ["destination.catalog=a"], "a"),
        ({A: ""}, ["destination.catalog=icefeed"], "icefeed"),
    ],
)
def test_sparks_own_catalog_comes_first(lone_feed, conf, overrides, name):
    assert choose_catalog(load_settings(lone_feed.conf, overrides), conf).name == name


@pytest.mark.parametrize(
    ("conf", "overrides", "message"),
    [
        ({"spark.master": "k8s://x"}, [], "cannot be used on k8s://x: it is a SQLite file"),
        ({"spark.master": "local-cluster[2,1,1024]"}, [], "cannot be used"),
        ({A: "", B: ""}, [], "Set it to one of: a, b, icefeed"),
        ({A: ""}, ["destination.catalog=c"], "Spark has no catalog 'c'"),
        ({A: ""}, [DELTA, "destination.catalog=a"], "Delta tables are kept in spark_catalog"),
        ({"spark.sql.extensions": "other"}, [DELTA], "Delta needs its extension"),
        ({SESSION: "org.apache.iceberg.spark.SparkSessionCatalog"}, [DELTA], "another name"),
        ({"spark.master": "yarn"}, [DELTA], "executors on yarn cannot reach"),
    ],
)
def test_a_catalog_that_cannot_be_used_is_refused(lone_feed, conf, overrides, message):
    with pytest.raises(ConfigError, match=message):
        choose_catalog(load_settings(lone_feed.conf, overrides), conf)


@pytest.mark.parametrize(
    ("conf", "overrides", "extra"),
    [
        ({}, ["source.file.path=s3://b/in"], [jars.SQLITE]),
        ({}, ["destination.location=s3://b/t"], [jars.SQLITE, jars.ICEBERG_AWS]),
        ({}, ["checkpoint_location=s3a://b/c"], [jars.SQLITE, *jars.HADOOP_AWS]),
        ({A: "", f"{A}.type": "hive"}, [], []),
        ({A: "", f"{A}.type": "glue"}, [], [jars.ICEBERG_AWS]),
        ({A: "", f"{A}.type": "hive", f"{A}.warehouse": "s3a://b/w"}, [], [*jars.HADOOP_AWS]),
    ],
)
def test_only_the_jars_that_the_config_needs_are_fetched(lone_feed, conf, overrides, extra):
    settings = load_settings(lone_feed.conf, overrides)
    choice = choose_catalog(settings, conf)
    assert needed_jars(settings, choice, conf, lambda jar: False) == [jars.ICEBERG, *extra]
    with_iceberg = needed_jars(settings, choice, conf, lambda jar: jar == jars.ICEBERG)
    assert with_iceberg == (extra if choice.embedded_database else [])


@pytest.mark.parametrize(
    ("conf", "folder"),
    [
        ({HIVE: "hive", WAREHOUSE: "/w"}, None),
        ({WAREHOUSE: "s3a://b/w/"}, "s3://b/w/sales.db"),
        ({}, "file:///mine/sales"),
    ],
)
def test_delta_tables_are_in_the_metastore_or_else_in_folders(lone_feed, conf, folder):
    settings = lone_feed.settings(DELTA, "destination.schema=sales", "destination.warehouse=/mine")
    choice = choose_catalog(settings, conf)
    assert choice.delta_folder == folder
    on_s3 = jars.HADOOP_AWS if "s3" in str(folder) else ()
    assert needed_jars(settings, choice, conf, lambda jar: False) == [*jars.DELTA, *on_s3]


@pytest.mark.parametrize(
    ("store", "is_single"),
    [
        (None, True),
        ("io.delta.storage.S3SingleDriverLogStore", True),
        ("io.delta.storage.S3DynamoDBLogStore", False),
    ],
)
def test_delta_on_s3_allows_one_writer_unless_its_log_store_says_otherwise(store, is_single):
    conf = {"spark.delta.logStore.s3a.impl": store} if store else {}
    assert allows_one_writer("s3a://b/t", conf) == is_single
    assert not allows_one_writer("file:/t", conf)


def test_a_jar_comes_from_the_named_mirror_once_and_must_match_its_pin(tmp_path, monkeypatch):
    monkeypatch.setenv("ICEFEED_JARS", str(tmp_path / "jars"))
    published = tmp_path / "mirror" / "org" / "example" / "lib" / "1" / "lib-1.jar"
    published.parent.mkdir(parents=True)
    zipfile.ZipFile(published, "w").close()
    mirror = tmp_path / "ivy.xml"
    root = f'root="file://{tmp_path}/mirror" m2compatible'
    mirror.write_text(jars._MAVEN_CENTRAL.replace("m2compatible", root))
    jar = jars.Jar("org.example:lib:1", hashlib.sha256(published.read_bytes()).hexdigest(), "")

    with pytest.raises(IcefeedError, match="does not have its pinned checksum"):
        jars.fetch(jars.Jar(jar.coordinates, "0", ""), str(mirror))
    with pytest.raises(IcefeedError, match=r"Cannot fetch org\.example:lib:2"):
        jars.fetch(jars.Jar("org.example:lib:2", "0", ""), str(mirror))
    fetched = jars.fetch(jar, str(mirror))
    published.unlink()
    assert list((tmp_path / "jars").iterdir()) == [fetched] == [jars.fetch(jar, str(mirror))]
