"""What the messages of Pub/Sub and Event Grid say."""

import json
from types import SimpleNamespace

import pytest
from google.api_core.exceptions import Aborted

from icefeed.clouds.azure import notifications as azure_notifications
from icefeed.clouds.gcs import notifications as gcs_notifications
from icefeed.clouds.gcs.access import from_config
from icefeed.clouds.gcs.pubsub import PubSub
from icefeed.discovery.queue.announcement import spellings
from icefeed.errors import TransientError
from tests.support.azure import HOST, encoded, event

ATTRIBUTES = {
    "eventType": "OBJECT_FINALIZE",
    "bucketId": "lake",
    "objectId": "in/a b+%41.csv",
    "objectGeneration": "1767607200000001",
    "eventTime": "2026-01-05T10:00:00.000001Z",
}


def from_gcs(data='{"size": "12"}', **changes):
    return gcs_notifications.parse_notification(
        json.dumps({"attributes": ATTRIBUTES | changes, "data": data})
    )


def from_azure(content):
    return azure_notifications.parse_notification(encoded(content))


@pytest.mark.parametrize(
    ("data", "size"), [('{"size": "12"}', 12), ("", None), ("[]", None), ('{"size": "-1"}', None)]
)
def test_gcs_names_an_object_as_it_is_with_a_payload_or_without(data, size):
    (found,) = from_gcs(data).events
    assert spellings(found) == ["gs://lake/in/a b+%41.csv"]
    assert (found.kind, found.size, found.micros) == ("created", size, 1767607200000001)
    assert found.etag == found.version_id == "1767607200000001"


def test_only_a_finished_upload_to_gcs_is_a_file():
    names = ("OBJECT_DELETE", "OBJECT_ARCHIVE", "OBJECT_METADATA_UPDATE")
    assert "created" not in [from_gcs(eventType=name).events[0].kind for name in names]


def test_event_grid_is_read_in_each_of_its_forms():
    one = event("box", "in/a b.csv") | {"eventTime": "2026-01-05T10:00:00.0000019Z"}
    cloud_event = {"type": one["eventType"], "time": one["eventTime"]}
    cloud_event |= {key: one[key] for key in ("subject", "data")}
    on_dfs = event("box", "in/a b.csv", api="FlushWithClose", host=HOST)
    for content in (one, [one], cloud_event, on_dfs | {"eventTime": one["eventTime"]}):
        for body in (encoded(content), json.dumps(content)):
            (found,) = azure_notifications.parse_notification(body).events
            assert spellings(found) == [f"abfss://box@{HOST}/in/a b.csv"]
            assert (found.kind, found.micros) == ("created", 1767607200000001)
            assert (found.size, found.etag) == (None, None)


@pytest.mark.parametrize(
    ("name", "api", "kind"),
    [
        *(("BlobCreated", api, "created") for api in ("PutBlockList", "CopyBlob", "SftpCommit")),
        *(("BlobCreated", api, "other") for api in ("CreateFile", "SftpCreate", "SftpWrite")),
        ("BlobRenamed", "RenameFile", "created"),
        ("BlobDeleted", "DeleteBlob", "removed"),
        ("BlobTierChanged", "SetBlobTier", "other"),
        ("DirectoryCreated", "CreateDirectory", "other"),
    ],
)
def test_only_a_blob_that_is_whole_is_a_file(name, api, kind):
    assert [one.kind for one in from_azure(event("box", "a", name, api)).events] == [kind]


@pytest.mark.parametrize(
    ("notification", "words"),
    [
        (
            gcs_notifications.parse_notification('{"attributes": {}, "data": "hello"}'),
            "lacks the attributes",
        ),
        (from_gcs(bucketId="a/b"), "bucket's name"),
        (from_gcs(objectId=""), "its key"),
        (azure_notifications.parse_notification("hello"), "not JSON"),
        (azure_notifications.parse_notification("héllo"), "not JSON"),
        (from_azure([]), "not Event Grid's"),
        (from_azure({"subject": "x", "data": {}}), "not Event Grid's"),
        (from_azure(event("box", "in/day", "DirectoryRenamed")), "a backfill finds them"),
        (from_azure(event("box", "a", host="acct.blob.example.invalid")), "bucket's name"),
    ],
)
def test_what_is_not_understood_says_why(notification, words):
    assert notification.events == []
    assert words in notification.problem


def test_a_pull_that_is_aborted_is_tried_again():
    def pull(*_request, **_options):
        raise Aborted("try again")

    queue = PubSub("projects/p/subscriptions/s", from_config("http://127.0.0.1:1", {}))
    queue._client = SimpleNamespace(pull=pull)
    with pytest.raises(TransientError):
        queue.receive(0, 10)
