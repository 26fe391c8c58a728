"""Which catalog a job gets, and which jars Spark needs for it."""

import hashlib
import zipfile

import pytest

from icefeed.engines.catalogs import choose_catalog, needed_jars
from icefeed.engines.spark import jars
from icefeed.engines.spark.delta.one_writer import allows_one_writer
from icefeed.engines.spark.platforms import SQLITE, Jar, jars_for
from icefeed.errors import ConfigError, IcefeedError
from tests.support.configs import load_settings

A, B, SESSION = (f"spark.sql.catalog.{name}" for name in ("a", "b", "spark_catalog"))
HIVE, WAREHOUSE = "spark.sql.catalogImplementation", "spark.sql.warehouse.dir"
JARS = jars_for("4.1.4")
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
        ({}, ["source.file.path=s3://b/in"], [SQLITE]),
        ({}, ["destination.location=s3://b/t"], [SQLITE, JARS.iceberg_aws]),
        ({}, ["checkpoint_location=s3a://b/c"], [SQLITE, *JARS.hadoop_aws]),
        ({A: "", f"{A}.type": "hive"}, [], []),
        ({A: "", f"{A}.type": "glue"}, [], [JARS.iceberg_aws]),
        ({A: "", f"{A}.type": "hive", f"{A}.warehouse": "s3a://b/w"}, [], [*JARS.hadoop_aws]),
    ],
)
def test_only_the_jars_that_the_config_needs_are_fetched(lone_feed, conf, overrides, extra):
    settings = load_settings(lone_feed.conf, overrides)
    choice = choose_catalog(settings, conf)
    assert needed_jars(settings, choice, conf, JARS, lambda jar: False) == [JARS.iceberg, *extra]
    with_iceberg = needed_jars(settings, choice, conf, JARS, lambda jar: jar == JARS.iceberg)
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
    assert choice.delta_folder(settings.destination.namespace) == folder
    on_s3 = JARS.hadoop_aws if "s3" in str(folder) else ()
    assert needed_jars(settings, choice, conf, JARS, lambda jar: False) == [*JARS.delta, *on_s3]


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
    jar = Jar("org.example:lib:1", hashlib.sha256(published.read_bytes()).hexdigest(), "")

    with pytest.raises(IcefeedError, match="does not have its pinned checksum"):
        jars.fetch(Jar(jar.coordinates, "0", ""), str(mirror))
    with pytest.raises(IcefeedError, match=r"Cannot fetch org\.example:lib:2"):
        jars.fetch(Jar("org.example:lib:2", "0", ""), str(mirror))
    fetched = jars.fetch(jar, str(mirror))
    published.unlink()
    assert list((tmp_path / "jars").iterdir()) == [fetched] == [jars.fetch(jar, str(mirror))]


def test_icebergs_aws_bundle_is_fetched_although_spark_has_hadoops_sdk(lone_feed):
    settings, conf = lone_feed.settings(), {A: "", f"{A}.type": "glue"}
    hadoop_packages = (
        "awssdk.services.s3.",
        "awssdk.transfer.",
        "awssdk.http.apache.",
        "hadoop.fs.s3a.",
    )

    def spark_has(jar):
        return any(package in jar.probe_class for package in hadoop_packages)

    needed = needed_jars(settings, choose_catalog(settings, conf), conf, JARS, spark_has)
    assert needed == [JARS.iceberg, JARS.iceberg_aws]


@pytest.mark.parametrize(
    ("spark", "own_iceberg", "runtime", "bundle", "delta"),
    [
        ("3.5.6-amzn-1", None, "3.5_2.12-1.10.1", "1.10.1", "3.3.3"),
        ("3.5.7", "1.9.0-iomete", "3.5_2.12-1.10.1", "1.9.2", "3.3.3"),
        ("4.0.2", None, "4.0_2.13-1.12.0", "1.12.0", "4.0.1"),
        ("4.1.1", "1.11.0", "4.1_2.13-1.12.0", "1.11.0", "4.4.1"),
    ],
)
def test_the_jars_fit_the_platform(spark, own_iceberg, runtime, bundle, delta):
    chosen = jars_for(spark, own_iceberg)
    assert chosen.iceberg.file_name == f"iceberg-spark-runtime-{runtime}.jar"
    assert chosen.iceberg_aws.file_name == f"iceberg-aws-bundle-{bundle}.jar"
    assert {jar.coordinates.rpartition(":")[2] for jar in chosen.delta} == {delta}


@pytest.mark.parametrize(
    ("spark", "iceberg", "named"),
    [
        ("3.4.4", None, "Spark 3.4.4"),
        ("4.2.0", None, "Spark 4.2.0"),
        ("3.5.1", "1.8.1", "Iceberg 1.8.1"),
        ("4.1.1", "1.13.0", "Iceberg 1.13.0"),
    ],
)
def test_a_version_outside_the_range_is_named(spark, iceberg, named):
    with pytest.raises(
        IcefeedError, match=f"{named}, but .* Spark 3.5 to 4.1, Iceberg 1.9 to 1.12"
    ):
        jars_for(spark, iceberg)
