import logging
import os
import uuid

import boto3
import pytest
from hypothesis import HealthCheck, settings

from icefeed.config.load import load_settings
from icefeed.logs import log
from tests.support.feed import Feed
from tests.support.gateway import Gateway
from tests.support.processes import Processes, free_port, wait_for_port
from tests.support.queue_feed import QueueFeed
from tests.support.strict_queue import StrictQueue

for name in [name for name in os.environ if name.startswith(("AWS_", "SPARK_", "PYSPARK_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_REGION="us-east-1",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    # Nothing listens here, so a client that a test forgot to point at moto stays on loopback.
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    SPARK_LOCAL_IP="127.0.0.1",
    # These JVMs live for seconds, too briefly for the optimising compiler to pay.
    JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"session", "processes"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _logs_reach_caplog(monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    log.setLevel(logging.INFO)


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
    """One Spark for all tests: the embedded catalog, and `lake`, whose warehouse is on S3."""
    from icefeed.job.session import open_session

    folder = tmp_path_factory.mktemp("spark")
    s3.create_bucket(Bucket="lake")
    conf = folder / "session.conf"
    conf.write_text(f"""
        source {{ file {{ format = csv, path = "{folder}" }}, schema = infer }}
        destination {{ table = unused, catalog = icefeed, warehouse = "{folder}/warehouse" }}
        spark {{
          master = "local[2]"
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
        }}""")
    with open_session(load_settings(conf), creates=True) as opened:
        yield opened


@pytest.fixture
def feed(session, tmp_path):
    return Feed(tmp_path, session.choice.embedded_database.parent, session)


@pytest.fixture(params=["direct", "spark"])
def either_way(request, feed):
    """A feed, once for each way of writing."""
    feed.set(f"destination.writer = {request.param}")
    return feed


@pytest.fixture
def lone_feed(tmp_path):
    """A feed with a warehouse of its own, for tests that only run processes."""
    return Feed(tmp_path, tmp_path / "warehouse")


@pytest.fixture
def queue_feed(session, tmp_path, moto, bucket, brief_polls):
    return QueueFeed(tmp_path, session.choice.embedded_database.parent, moto, bucket, session)


@pytest.fixture
def brief_polls(monkeypatch):
    """moto has no false empties, so a drain need not spend three long polls on them."""
    monkeypatch.setattr("icefeed.discovery.inbox.DRAINING_WAIT_SECONDS", 0)


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr("icefeed.ledger.protocol.GRACE_SECONDS", 0)
