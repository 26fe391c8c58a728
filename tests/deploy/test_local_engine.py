"""The systemd unit, the image and the Deployment in docker/local/."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from pyiceberg.catalog.sql import SqlCatalog

import icefeed
from icefeed.errors import ConfigError
from tests.support import pausing, scraping
from tests.support.configs import load_settings
from tests.support.manifests import DOCKER, UNIT, Image, instructions, manifest, unit_settings
from tests.support.processes import ROOT, free_port, wait_until_gone
from tests.support.tools import find_in_environment, find_systemd_analyze

DOCKERFILE = "local/Dockerfile"
MANIFEST = manifest("local/deployment")
POD = MANIFEST["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
CONFIG = MANIFEST["ConfigMap"]["data"]["application.conf"]


def ids(warehouse, table, **properties):
    catalog = SqlCatalog("icefeed", uri=f"sqlite:///{warehouse}/catalog.db", **properties)
    return sorted(catalog.load_table(table).scan().to_arrow()["order_id"].to_pylist())


@pytest.fixture
def unit(tmp_path):
    """Returns the unit's file as icefeed@orders, with its folders below the test's."""
    text = UNIT.read_text().replace("%i", "orders")
    for folder in ("/etc/", "/var/", "/opt/"):
        text = text.replace(folder, f"{tmp_path}{folder}")
    for folder in ("etc/icefeed", "var/lib/icefeed/orders", "var/cache/icefeed", "var/tmp", "opt"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "opt" / "icefeed").symlink_to(sys.prefix)
    (file := tmp_path / "icefeed@orders.service").write_text(text)
    return file


@pytest.mark.long
def test_systemd_finds_no_mistake_in_the_unit(unit, processes):
    verify = (find_systemd_analyze(), "verify", unit)
    assert unit.name not in processes.start(*verify).succeed().log

    unit.write_text(unit.read_text().replace("KillMode=mixed", "KillMode=mixt"))
    assert "mixt" in processes.start(*verify).succeed().log


def test_the_units_job_finishes_its_batch_when_systemd_stops_it(unit, processes, tmp_path):
    settings = unit_settings(unit.read_text())
    command = shlex.split(*settings["ExecStart"])
    folder = Path(*settings["WorkingDirectory"])
    Path(command[-1]).write_text("""
        source.file { format = json, path = landing, min_file_age = 0s }
        source.schema = [{ name: order_id, type: int }]
        transform.python = "tests.support.pausing:pause"
        destination.table = orders
        processing_time = 0s
    """)
    (folder / "landing").mkdir()
    (folder / "landing" / "1.json").write_text('{"order_id": 1}\n')
    env = dict(variable.split("=") for variable in settings["Environment"])
    env["HOME"] = str(tmp_path / "home")
    env["PYTHONPATH"] = f"{ROOT}{os.pathsep}{ROOT}/app"
    env[pausing.FOLDER] = str(tmp_path)

    driver = processes.start(*command, cwd=folder, env=env)
    driver.wait_for_log("batch 1")
    (tmp_path / "pause").touch()
    (tmp_path / "2.json").write_text('{"order_id": 2}\n')
    (tmp_path / "2.json").rename(folder / "landing" / "2.json")
    driver.wait_for((tmp_path / "paused").exists, "the second batch")
    main = psutil.Process(driver.pid)
    workers = main.children()
    for process in [main] if settings["KillMode"] == ["mixed"] else [main, *workers]:
        process.send_signal(signal.SIGTERM)
    (tmp_path / "pause").unlink()

    assert "WARNING" not in driver.succeed().log
    wait_until_gone(workers)
    assert ids(folder / "warehouse", "default.orders") == [1, 2]
    assert not (tmp_path / "home").exists()
    assert settings["RestartPreventExitStatus"] == [str(ConfigError.exit_status)]


def test_the_parts_of_the_deployment_agree(tmp_path):
    (tmp_path / "conf").write_text(CONFIG)
    settings = load_settings(tmp_path / "conf")
    spec = MANIFEST["Deployment"]["spec"]
    assert (spec["replicas"], spec["strategy"]["type"]) == (1, "Recreate")
    assert spec["selector"]["matchLabels"] == POD["metadata"]["labels"]
    assert POD["spec"]["serviceAccountName"] == MANIFEST["ServiceAccount"]["metadata"]["name"]

    (port,) = CONTAINER["ports"]
    scraped = int(POD["metadata"]["annotations"]["prometheus.io/port"])
    assert port["containerPort"] == scraped == settings.metrics.port
    for probe in ("startupProbe", "livenessProbe"):
        assert CONTAINER[probe]["httpGet"]["port"] == port["name"]

    volumes = {volume["name"]: volume for volume in POD["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    claim = mounted[str(Path(settings.destination.warehouse).parent)]["persistentVolumeClaim"]
    assert claim["claimName"] == MANIFEST["PersistentVolumeClaim"]["metadata"]["name"]
    assert mounted["/etc/configs"]["configMap"] == MANIFEST["ConfigMap"]["metadata"]
    assert "emptyDir" in mounted["/tmp"]

    assert CONTAINER["image"] == f"icefeed-local:{icefeed.__version__}"
    user, group = map(int, instructions("USER", DOCKERFILE)[-1].split(":"))
    assert user > 0
    assert group == POD["spec"]["securityContext"]["fsGroup"]


@pytest.mark.long
def test_the_deployment_fits_the_schemas_of_kubernetes_strictly(processes, tmp_path):
    validate = (find_in_environment("kubernetes", "kubernetes-validate", "kubernetes"), "--strict")
    file = DOCKER / "local" / "deployment.yaml"
    log = processes.start(*validate, file).succeed().log
    assert log.count(" passed for ") == len(MANIFEST)

    (mistyped := tmp_path / file.name).write_text(file.read_text().replace("fsGroup", "fsGrop"))
    assert "fsGrop" in processes.start(*validate, mistyped).succeed(1).log


@pytest.mark.long
def test_the_pods_job_loads_answers_its_probes_and_goes_on_in_a_new_pod(
    processes, tmp_path, moto, s3, bucket
):
    (root := tmp_path / "image").mkdir()
    image = Image(root, DOCKERFILE, {"JAVA_HOME": str(tmp_path)})
    image.build(processes)
    installed = {path.name for path in root.glob("app/venv/lib/*/site-packages/*")}
    assert installed & {"icefeed", "pyspark", "pandas"} == {"icefeed"}

    for mount in CONTAINER["volumeMounts"]:
        Path(image.placed(mount["mountPath"])).mkdir(parents=True, exist_ok=True)
    port = free_port()
    conf = root / "etc" / "configs" / "application.conf"
    text = image.placed(CONFIG).replace("my-bucket", bucket).replace("my-lake", f"{bucket}/lake")
    conf.write_text(f"{text}\nmetrics {{ port = {port}, host = 127.0.0.1 }}\nprocessing_time = 0s")
    env = image.env | {one["name"]: one["value"] for one in CONTAINER["env"]}
    env |= {"ICEFEED_CONFIG": str(conf), "AWS_ENDPOINT_URL": moto}
    env |= {"TMPDIR": str(root / "tmp"), "HOME": str(root / "read-only")}
    (root / "read-only").mkdir()
    entry, arguments = (json.loads(*image.instructions(word)) for word in ("ENTRYPOINT", "CMD"))

    for id_ in (1, 2):
        body = f"order_id,amount,ordered_at\n{id_},1.50,2026-01-05 10:00:00\n"
        s3.put_object(Bucket=bucket, Key=f"orders/{id_}.csv", Body=body)
        driver = processes.start(*entry, *arguments, env=env, cwd=root / "read-only")
        driver.wait_for_log(f"batch {id_}: 1 file, 1 row")
        for probe in ("startupProbe", "livenessProbe"):
            assert scraping.get(port, CONTAINER[probe]["httpGet"]["path"]) == (200, "ok\n")
        processes.start(*entry, "status", "--check", env=env).succeed()
        assert '"message": "Stopped."' in driver.stop().log
        shutil.rmtree(root / "tmp")
        (root / "tmp").mkdir()

    assert ids(root / "data" / "warehouse", "sales.orders", **{"s3.endpoint": moto}) == [1, 2]
    assert not list((root / "read-only").iterdir())
    shutil.rmtree(root)
