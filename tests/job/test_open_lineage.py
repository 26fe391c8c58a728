"""What OpenLineage is told of a run, held against its published schemas."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import pytest
from jsonschema import Draft202012Validator
from referencing import Registry, Resource

import icefeed
from icefeed.job.open_lineage.datasets import location_name, source_names
from tests.support.processes import wait_for
from tests.support.receiver import Receiver, closed_endpoint

SPEC = [
    json.loads(path.read_text())
    for path in Path(__file__).with_name("openlineage_spec").glob("*.json")
]
# It has no way to fetch a schema, so a facet of which there is no copy fails the test.
SCHEMAS = Registry().with_resources((one["$id"], Resource.from_contents(one)) for one in SPEC)
VALUE = "ada@example.com"


def validate(instance, schema_url):
    checker = Draft202012Validator.FORMAT_CHECKER
    validator = Draft202012Validator({"$ref": schema_url}, registry=SCHEMAS, format_checker=checker)
    validator.validate(instance)


def validate_event(event):
    """Checks the event, and each facet against its own schema, which also gives its key."""
    validate(event, event["schemaURL"])
    for part in (event["run"], event["job"], *event["inputs"], *event["outputs"]):
        for place in ("facets", "inputFacets", "outputFacets"):
            for key, facet in part.get(place, {}).items():
                validate(facet, facet["_schemaURL"])
                assert key in SCHEMAS.contents(facet["_schemaURL"].partition("#")[0])["properties"]


class Service(Receiver):
    def events(self):
        for event in self.taken:
            validate_event(event)
        assert VALUE not in json.dumps(self.taken)
        return self.taken

    def states(self):
        return [event["eventType"] for event in self.events()]


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with Service() as started, patch.dict(os.environ):
        del os.environ["OPENLINEAGE_DISABLED"]
        os.environ["OPENLINEAGE_URL"] = started.endpoint
        yield started


def rows_of(event):
    (source,), (table,) = event["inputs"], event["outputs"]
    read = source["inputFacets"]["inputStatistics"]
    return (
        read["fileCount"],
        read["rowCount"],
        table["outputFacets"]["outputStatistics"]["rowCount"],
    )


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_run_reports_its_source_table_schema_and_counts(feed, service):
    os.environ["OPENLINEAGE_NAMESPACE"] = "nightly"
    feed.send_records("a", {"id": 1, "user": {"tags": ["x"]}}, {"id": VALUE})
    feed.run("source.new_fields=add")
    assert service.states() == ["START", "COMPLETE"]
    start, end = service.events()
    assert start["run"]["runId"] == end["run"]["runId"]
    assert (end["job"]["namespace"], end["job"]["name"]) == ("nightly", f"default.{feed.table}")
    assert [(one["namespace"], one["name"]) for one in start["inputs"] + end["outputs"]] == [
        ("file", str(feed.source)),
        ("file", str(feed.place())),
    ]
    assert rows_of(end) == (1, 2, 1)
    facets = end["outputs"][0]["facets"]
    fields = facets["schema"]["fields"]
    assert [(one["name"], one["type"]) for one in fields] == [
        ("id", "int"),
        ("note", "string"),
        ("user", "struct"),
    ]
    assert [(one["name"], one["type"]) for one in fields[2]["fields"]] == [("tags", "array")]
    assert facets["version"]["datasetVersion"] == str(feed.version())
    assert facets["storage"]["storageLayer"] == feed.format


@pytest.mark.parametrize("fault", ["source.bad_rows=fail", "transform.python=absent:function"])
def test_a_run_that_fails_reports_that_without_a_value(feed, service, fault):
    feed.upload("a", [1, VALUE])
    with pytest.raises(icefeed.IcefeedError):
        feed.run(fault)
    assert service.states() == ["START", "FAIL"]
    assert service.events()[1]["run"]["facets"]["errorMessage"]["message"]


def test_a_job_that_keeps_running_reports_its_progress(feed, service):
    feed.upload("a", [1, 2])
    with feed.api().start():
        wait_for(lambda: len(service.taken) == 2, "the progress")
    assert service.states() == ["START", "RUNNING", "COMPLETE"]
    assert [rows_of(event) for event in service.events()[1:]] == [(1, 2, 2)] * 2


@pytest.mark.parametrize("given_as", ["context", "ids"])
def test_the_orchestrators_run_is_the_parent(feed, service, given_as):
    task = {"run": {"runId": str(uuid4())}, "job": {"namespace": "http://af", "name": "dag.load"}}
    dag = {"run": {"runId": str(uuid4())}, "job": {"namespace": "http://af", "name": "dag"}}
    if given_as == "context":
        os.environ["OPENLINEAGE_CONTEXT"] = json.dumps({"parent": task | {"root": dag}})
    else:
        os.environ["OPENLINEAGE_PARENT_ID"] = f"http://af/dag.load/{task['run']['runId']}"
        os.environ["OPENLINEAGE_ROOT_PARENT_ID"] = f"http://af/dag/{dag['run']['runId']}"
    feed.run()
    assert service.states() == ["START", "COMPLETE"]
    for event in service.events():
        parent = event["run"]["facets"]["parent"]
        for told, given in ((parent, task), (parent["root"], dag)):
            assert told["run"]["runId"] == given["run"]["runId"]
            assert told["job"].items() >= given["job"].items()


def test_a_parent_that_cannot_be_read_is_left_out(feed, service, caplog):
    os.environ["OPENLINEAGE_PARENT_ID"] = "airflow/dag.load/not-an-id"
    feed.run()
    assert ["parent" in event["run"]["facets"] for event in service.events()] == [False, False]
    assert "NAMESPACE/JOB/UUID" in caplog.text


@pytest.mark.parametrize("fault", ["down", "refusing", "slow", "unknown transport"])
def test_a_failing_transport_stops_no_load(feed, service, fault, caplog, monkeypatch):
    transport = {"type": "http", "url": service.endpoint, "retry": {"total": 0}}
    if fault == "down":
        transport["url"] = closed_endpoint()
    elif fault == "refusing":
        service.status = 403
    elif fault == "slow":
        service.status = None
        monkeypatch.setattr("icefeed.job.open_lineage.sender.LAST_WAIT_SECONDS", 0.05)
    else:
        transport["type"] = "absent"
    del os.environ["OPENLINEAGE_URL"]
    os.environ["OPENLINEAGE__TRANSPORT"] = json.dumps(transport)
    feed.upload("a", [1])
    assert (feed.run().rows_loaded, feed.ids()) == (1, [1])
    assert ("may miss this run" if fault == "slow" else "OpenLineage has failed") in caplog.text


def test_settings_may_be_in_a_file(feed, service, tmp_path, monkeypatch):
    del os.environ["OPENLINEAGE_URL"]
    monkeypatch.chdir(tmp_path)
    Path("openlineage.yml").write_text(f"transport: {{type: http, url: '{service.endpoint}'}}")
    feed.run()
    assert service.states() == ["START", "COMPLETE"]


def test_without_settings_the_client_is_not_imported(feed, service, monkeypatch, caplog):
    del os.environ["OPENLINEAGE_URL"]
    for name in [
        name
        for name in sys.modules
        if name.startswith(("openlineage", "icefeed.job.open_lineage.r"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    feed.run()
    assert ("openlineage" in sys.modules, "OpenLineage" in caplog.text) == (False, False)


def test_without_the_extra_a_run_loads_and_says_what_is_missing(feed, service, monkeypatch, caplog):
    monkeypatch.setattr("icefeed.extras._is_installed", lambda _module: False)
    feed.upload("a", [1])
    assert (feed.run().rows_loaded, service.taken) == (1, [])
    assert '".[openlineage]"' in caplog.text


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("s3a://lake/in/orders/", ("s3://lake", "in/orders")),
        ("s3://lake/", ("s3://lake", "/")),
        ("gs://lake/in", ("gs://lake", "in")),
        ("wasbs://in@acme.blob.core.windows.net/a", ("abfss://in@acme.dfs.core.windows.net", "a")),
        ("file:/data/in/", ("file", "/data/in")),
    ],
)
def test_locations_are_named_by_openlineages_conventions(location, name):
    assert location_name(location) == name


def test_a_queue_is_named_by_its_folders_or_else_by_itself(feed):
    feed.set('source.file.path = null, source.queue.URL = "projects/p/subscriptions/orders"')
    assert source_names(feed.settings()) == [("pubsub", "subscription:p:orders")]
    included = feed.settings("source.queue.include=gs://lake/in/*.json")
    assert source_names(included) == [("gs://lake", "in")]
