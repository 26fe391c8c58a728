import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from icefeed.clouds.aws.notifications import parse_notification
from tests.support import notifications as n

KEYS = ["a b+c.csv", "dt=1/10:47.csv", "100%.csv", "%41", "é/売上.csv", "a//b?#"]
SHAPES = {
    "direct": n.direct,
    "sns": lambda key: n.sns(n.direct(key)),
    "minio": n.minio,
    "eventbridge": n.eventbridge,
    "eventbridge in sns": lambda key: n.sns(n.eventbridge(key)),
    "cloudtrail": n.cloudtrail,
    "cloudtrail in sns": lambda key: n.sns(n.cloudtrail(key)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_key_as_it_is(shape):
    for key in KEYS:
        found = parse_notification(SHAPES[shape](key))
        assert [(e.kind, e.bucket, e.key) for e in found.events] == [("created", "b", key)]
        assert found.problem is None


@pytest.mark.skipif("ICEFEED_CORPUS" not in os.environ, reason="ICEFEED_CORPUS names no folder")
def test_every_body_of_the_corpus_gives_its_events():
    answers = list(Path(os.environ["ICEFEED_CORPUS"], "s3-notifications").glob("*.expected.json"))
    assert len(answers) >= 43
    for answer in answers:
        body = answer.with_name(answer.name.removesuffix(".expected.json")).read_text("utf-8")
        expected = json.loads(answer.read_text("utf-8"))["events"]
        found = parse_notification(body)
        assert (found.problem, found.is_test) == (None, not expected), answer.name
        assert [(e.kind, e.bucket, e.key, e.size) for e in found.events] == [
            (e["kind"], e["bucket"], e["key"], e["size"]) for e in expected
        ], answer.name


def test_details_are_read_in_every_spelling():
    body = n.direct("k", size=7, eTag='"abc"', versionId="v1", time="1970-01-01T00:00:01.500Z")
    (event,) = parse_notification(body).events
    assert (event.size, event.etag, event.version_id, event.micros) == (7, "abc", "v1", 1_500_000)
    motos = n.eventbridge("a+b").replace('"etag"', '"version-id": "null", "eTag"')
    (event,) = parse_notification(motos).events
    assert (event.etag, event.version_id, event.decoded_key) == ("e", None, "a b")


@pytest.mark.parametrize(
    "details", [{"size": -1}, {"size": "7"}, {"size": 2**70}, {"eTag": "a\nb"}]
)
def test_a_detail_that_makes_no_sense_is_left_out(details):
    (event,) = parse_notification(n.direct("k", time="soon", **details)).events
    assert None in (event.size, event.etag)
    assert event.micros is None


@pytest.mark.parametrize(
    "body", [n.TEST_EVENT, n.sns(n.TEST_EVENT), n.sns("CloudTrail validation message.")]
)
def test_a_test_message_is_known_for_one(body):
    found = parse_notification(body)
    assert (found.is_test, found.events, found.problem) == (True, [], None)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("hello", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (n.sns("hello"), "not JSON"),
        ('{"Records": []}', "not a notification"),
        ('{"Type": "SubscriptionConfirmation"}', "open its SubscribeURL"),
        ('{"Records": [{"eventSource": "aws:dynamodb"}]}', "record 1: it lacks eventName"),
        (n.direct("k").replace('"k"', '"%ff"'), "bytes of UTF-8"),
        (n.direct("k" * 1025), "1,024 bytes"),
        (n.cloudtrail("\ud800"), "bytes of UTF-8"),
        (n.direct("k", bucket="a/b"), "bucket's name"),
    ],
    ids=range(10),
)
def test_what_is_not_understood_says_why(body, problem):
    found = parse_notification(body)
    assert found.events == []
    assert problem in found.problem


def test_a_bad_record_does_not_cost_the_others():
    found = parse_notification(n.records(n.record("a"), {}, n.record("c", name="ObjectAcl:Put")))
    assert [(event.key, event.kind) for event in found.events] == [("a", "created"), ("c", "other")]
    assert found.problem.startswith("record 2")


@given(
    shape=st.sampled_from(sorted(SHAPES)),
    place=st.integers(0, 20),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
        max_leaves=3,
    ),
)
def test_a_body_with_any_part_replaced_is_never_dropped_in_silence(shape, place, value):
    def places(node):
        keys = node if isinstance(node, dict) else range(len(node))
        for key in keys:
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    content = json.loads(SHAPES[shape]("k"))
    found = list(places(content))
    parent, key = found[place % len(found)]
    parent[key] = value
    result = parse_notification(json.dumps(content))
    assert result.events or result.problem
