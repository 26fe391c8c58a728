"""The Dockerfile's steps and the manifests' configs, with a folder in the place of the image."""

import json
import re
import shutil
from pathlib import Path

import boto3
import psutil
import pyspark
import pytest

from tests.support import catalogs, notifications, scraping
from tests.support.manifests import Image, manifest
from tests.support.processes import Processes, free_port, wait_until_gone

pytestmark = pytest.mark.long
SPARK_HOME = Path(pyspark.__file__).parent


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"), "Dockerfile", {"SPARK_HOME": str(SPARK_HOME)})
    with Processes(image.root) as processes:
        image.build(processes)
    yield image
    shutil.rmtree(image.root)


@pytest.mark.jvm
@pytest.mark.parametrize(
    ("name", "master"), [("listing", "local[2]"), ("sqs", "local-cluster[1,1,1024]")]
)
def test_a_manifests_job_loads_answers_its_probe_and_stops_by_its_hook(
    image, processes, tmp_path, moto, s3, bucket, name, master
):
    spec, port, glue = manifest(name)["SparkApplication"]["spec"], free_port(), catalogs.glue(moto)
    sqs = boto3.client("sqs", endpoint_url=moto)
    queue = sqs.create_queue(QueueName=bucket)["QueueUrl"]
    text = manifest(name)["ConfigMap"]["data"]["application.conf"]
    text = re.sub(r"https://sqs[^\"]+", queue, text).replace("my-bucket", bucket)
    text = text.replace("my-lake", "glue").replace("= sales", f"= {name}")
    conf = tmp_path / "application.conf"
    conf.write_text(f"{text}\nmetrics {{ port = {port}, host = 127.0.0.1 }}\nprocessing_time = 0s")

    def upload(id_):
        body = f"order_id,amount,ordered_at\n{id_},1.50,2026-01-05 10:00:00\n"
        etag = s3.put_object(Bucket=bucket, Key=f"orders/{id_}.csv", Body=body)["ETag"].strip('"')
        message = notifications.direct(f"orders/{id_}.csv", bucket, size=len(body), eTag=etag)
        sqs.send_message(QueueUrl=queue, MessageBody=message)

    upload(1)
    env = image.env | {one["name"]: one["value"] for one in spec["driver"]["env"]}
    env |= {"ICEFEED_CONFIG": str(conf), "AWS_ENDPOINT_URL": moto, "SPARK_SCALA_VERSION": "2.13"}
    loopback = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
    flags = [f"--conf={key}={value}" for key, value in (spec["sparkConf"] | loopback).items()]
    main = image.placed(spec["mainApplicationFile"].removeprefix("local://"))
    submit = SPARK_HOME / "bin" / "spark-submit"
    driver = processes.start(submit, "--master", master, *flags, main, env=env)
    driver.wait_for_log("1 row")
    upload(2)
    driver.wait_for(lambda: scraping.scrape(port)["rows_total loaded"] == 2, "the second row")
    assert scraping.get(port, "/healthz") == (200, "ok\n")

    family = psutil.Process(driver.pid).children(recursive=True)
    (hook,) = spec["driver"]["lifecycle"]["preStop"]["exec"]["command"]
    processes.start(image.placed(hook), env=env).succeed()
    assert '"message": "Stopped."' in driver.succeed().log
    wait_until_gone(family)
    assert "Fetching" not in driver.log
    rows = glue.reader().load_table(f"{name}.orders").scan().to_arrow()
    assert sorted(rows["order_id"].to_pylist()) == [1, 2]

    if name == "listing":
        icefeed = image.placed("/app/venv/bin/icefeed")
        status = json.loads(processes.start(icefeed, "status", "--json", env=env).succeed().out)
        assert [(one["outcome"], one["files"]) for one in status["outcomes"]] == [("loaded", 2)]
