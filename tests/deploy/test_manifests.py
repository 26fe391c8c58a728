import json
import os
from pathlib import Path

import pyspark
import pytest
from jsonschema import Draft4Validator

import icefeed
from tests.support.configs import load_settings
from tests.support.manifests import instructions, manifest

pytestmark = pytest.mark.parametrize("name", ["listing", "sqs"])


@pytest.fixture
def schema():
    """The operator's own, with `additionalProperties: false` wherever it lists the fields."""
    path = Path(os.environ.get("ICEFEED_OPERATOR_SCHEMA", ""))
    if not path.is_file():
        pytest.skip("ICEFEED_OPERATOR_SCHEMA names no JSON schema of a SparkApplication")
    return json.loads(path.read_text())


def mistakes(value, schema):
    return [error.message for error in Draft4Validator(schema).iter_errors(value)]


def test_the_application_fits_the_operators_schema_strictly(name, schema):
    application = manifest(name)["SparkApplication"]
    assert mistakes(application, schema) == []
    # The schema leaves a template open, but describes a container for sidecars.
    driver, fields = application["spec"]["driver"], schema["properties"]["spec"]["properties"]
    pods = (application["spec"][role]["template"] for role in ("driver", "executor"))
    containers = [container for pod in pods for container in pod["spec"]["containers"]]
    assert mistakes(containers, fields["driver"]["properties"]["sidecars"]) == []

    driver["lifecycle"]["preStopp"] = {}
    assert "preStopp" in mistakes(application, schema)[0]


def test_the_parts_agree(name, tmp_path):
    config, spec = manifest(name)["ConfigMap"], manifest(name)["SparkApplication"]["spec"]
    (tmp_path / "conf").write_text(config["data"]["application.conf"])
    settings, driver = load_settings(tmp_path / "conf"), spec["driver"]
    assert bool(settings.source.queue) == (name == "sqs")
    assert driver["configMaps"] == [{"name": config["metadata"]["name"], "path": "/etc/configs"}]

    (container,) = driver["template"]["spec"]["containers"]
    ports = [container[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "liveness")]
    ports += [driver["ports"][0]["containerPort"], int(driver["annotations"]["prometheus.io/port"])]
    assert set(ports) == {settings.metrics.port}

    (executor,) = spec["executor"]["template"]["spec"]["containers"]
    assert executor["resources"]["requests"]["ephemeral-storage"]

    account = manifest("service-account")["ServiceAccount"]["metadata"]["name"]
    assert driver["serviceAccount"] == spec["executor"]["serviceAccount"] == account
    assert spec["sparkVersion"] == pyspark.__version__
    assert f"spark:{pyspark.__version__}-" in instructions("ARG")[0]
    assert spec["image"] == f"icefeed:{icefeed.__version__}"
    assert int(instructions("USER")[-1]) > 0
