import logging
import os
import uuid

import boto3
import pytest
from hypothesis import HealthCheck, settings

from icefeed.cli.main import main
from icefeed.logs import log
from tests.support.class_archive import share_classes
from tests.support.feed import Feed
from tests.support.gateway import Gateway
from tests.support.loopback import stay_on_loopback
from tests.support.processes import Processes, free_port, wait_for_port
from tests.support.queue_feed import QueueFeed
from tests.support.spark_session import open_for_both_formats
from tests.support.strict_queue import StrictQueue

PROCESS_TESTS_WORTH_AN_ARCHIVE = 10

stay_on_loopback()
os.environ.update(
    # A driver's JVM lives for seconds, too briefly for the optimising compiler to pay.
    # The code cache has room for the shared session's queries.
    JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=512m -XX:+UseSerialGC",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every driver and worker compiles icefeed anew.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    """In a module marked `both_formats`, each test with a feed runs on Iceberg and on Delta."""
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    on_delta = "both_formats" in marks and "iceberg_only" not in marks
    if "either_way" in metafunc.fixturenames:
        ways = [("iceberg", "direct"), ("iceberg", "spark"), *[("delta", "spark")] * on_delta]
        ids = ["direct", "spark", "delta"][: len(ways)]
        metafunc.parametrize(("table_format", "writer"), ways, ids=ids)
    elif on_delta and "table_format" in metafunc.fixturenames:
        metafunc.parametrize("table_format", ["iceberg", "delta"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_repeat = "both_formats" in marks and params.get("table_format") == "delta"
        is_repeat |= "either_way" in item.fixturenames and params["writer"] == "spark"
        if is_repeat and "repeats_in_ci" not in marks:
            item.add_marker(pytest.mark.long)
        if {"session", "processes"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _logs_reach_caplog(monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    log.setLevel(logging.INFO)


@pytest.fixture(scope="session", autouse=True)
def _drivers_share_classes(request, tmp_path_factory):
    starting = sum("processes" in item.fixturenames for item in request.session.items)
    if starting >= PROCESS_TESTS_WORTH_AN_ARCHIVE:
        share_classes(tmp_path_factory.mktemp("classes"))


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    port = free_port()
    with Processes(tmp_path_factory.mktemp("moto")) as started:
        started.python("-m", "moto.server", "-H", "127.0.0.1", "-p", port)
        wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def s3(moto):
    return boto3.client("s3", endpoint_url=moto)


@pytest.fixture
def bucket(s3):
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    s3.create_bucket(Bucket=name)
    return name


@pytest.fixture
def gateway(moto):
    with Gateway(moto) as started:
        yield started


@pytest.fixture
def strict_queue():
    with StrictQueue() as started:
        yield started
    assert started.violations == []


@pytest.fixture(scope="session")
def session(tmp_path_factory, moto, s3):
    """One Spark for all tests: the embedded catalog, Delta, and `lake`, a warehouse on S3."""
    folder = tmp_path_factory.mktemp("spark")
    s3.create_bucket(Bucket="lake")
    more_config = f"""
        spark {{
          # This JVM lives long enough for the optimising compiler.
          driver.extraJavaOptions = "-XX:TieredStopAtLevel=4"
          sql.catalog.lake = org.apache.iceberg.spark.SparkCatalog
          sql.catalog.lake {{
            type = jdbc
            uri = "jdbc:sqlite:{folder}/lake.db?busy_timeout=500"
            jdbc.schema-version = V1
            warehouse = "s3://lake/warehouse"
            io-impl = org.apache.iceberg.aws.s3.S3FileIO
            s3.endpoint = "{moto}"
            s3.path-style-access = true
          }}
        }}"""
    with open_for_both_formats(folder, more_config) as opened:
        yield opened


@pytest.fixture
def table_format():
    return "iceberg"


@pytest.fixture
def feed(session, tmp_path, table_format):
    session.spark.catalog.setCurrentCatalog("spark_catalog")  # `icefeed sql` leaves its own.
    return Feed(tmp_path, session.choice.warehouse, session).in_format(table_format)


@pytest.fixture
def either_way(feed, writer):
    """A feed, once for each way of writing."""
    return feed.set(f"destination.writer = {writer}")


@pytest.fixture
def lone_feed(tmp_path):
    """A feed with a warehouse of its own, for tests that only run processes."""
    return Feed(tmp_path, tmp_path / "warehouse")


@pytest.fixture
def queue_feed(session, tmp_path, moto, bucket, brief_polls, table_format):
    feed = QueueFeed(tmp_path, session.choice.warehouse, moto, bucket, session)
    return feed.in_format(table_format)


@pytest.fixture
def brief_polls(monkeypatch):
    """moto has no false empties, so a drain need not spend three long polls on them."""
    monkeypatch.setattr("icefeed.discovery.inbox.DRAINING_WAIT_SECONDS", 0)


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr("icefeed.ledger.protocol.GRACE_SECONDS", 0)


@pytest.fixture
def at(monkeypatch):
    """Each point that a test names must be reached, or its story was not told."""
    from tests.support import faults

    points = {}

    def arm(point, action):
        points[point, len(points)] = faults.at(point, action, monkeypatch.setattr)

    yield arm
    assert all(points.values()), points


@pytest.fixture
def crash_at(at):
    from tests.support import faults

    def run_until(point, feed, action=None):
        at(point, faults.crash)
        with pytest.raises(faults.Crash):
            (action or feed.run)()

    return run_until


@pytest.fixture
def icefeed(capsys, monkeypatch, tmp_path):
    """With no Java to be found, a command that reached for Spark would say so."""
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    def run(*arguments, entry=main):
        with pytest.raises(SystemExit) as exit_:
            entry(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run
