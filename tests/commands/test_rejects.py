import json
import shlex
from datetime import UTC, datetime

import pytest

pytestmark = pytest.mark.usefixtures("short_grace")


def kinds(feed, **options):
    found = feed.api().rejects(spark=feed._given, **options)
    return [(one.field, one.code, one.count) for one in found]


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_rejects_with_different_values_are_one_kind_and_the_commonest_is_first(feed):
    assert kinds(feed) == []
    feed.upload("a", [1, 2**40, "first"])
    feed.run()
    between = datetime.now(UTC)
    feed.upload("b", [2, *(f"word {n}" for n in range(300))])
    feed.run()
    assert kinds(feed) == [("id", "bad_value", 301), ("id", "out_of_range", 1)]
    assert kinds(feed, since=between) == [("id", "bad_value", 300)]
    kind = feed.api().rejects(spark=feed._given)[0]
    sample = kind.sample
    assert (sample.path[-2:], sample.line, sample.record) == ("/a", 3, '{"id": "first"}')
    assert kind.first_seen < between


def test_what_a_crash_has_left_in_the_rejects_does_not_count(feed, crash_at):
    feed.upload("a", [1, 2**40, "bad"])
    feed.run()
    feed.set("source.schema = [{ name: id, type: bigint }]")
    crash_at("after_rows", feed, feed.retry)
    assert len(feed.rows("_rejects")) == 3
    assert kinds(feed) == [("id", "bad_value", 1)]
    feed.upload("b", [2, "bad"])
    crash_at("after_rejects", feed)
    assert len(feed.rows("_rejects")) == 2
    assert kinds(feed) == [("id", "bad_value", 1)]


def test_the_commands_that_it_gives_mend_the_rejects(many, icefeed):
    many.fixed("a", "b").set("destination.lineage = true")
    many.upload("b/1", [9])
    many.write("a/it's [1]", '{"id": 1}\n{"id": 2\n')
    many.upload("a/large", [3, 2**40, 2**41])
    many.run()
    found = map(json.loads, icefeed("rejects", many.conf, "--json")[1].splitlines())
    commands = {one["code"]: shlex.split(one["command"])[1:] for one in found}

    many.set("source.schema = [{ name: id, type: bigint }]")
    icefeed(*commands["out_of_range"])
    many.upload("a/it's [1]", [1, 2])
    assert icefeed(*commands["invalid_json"])[0] == 0
    assert many.ids("a") == [1, 2, 3, 2**40, 2**41]
    assert icefeed("rejects", many.conf)[1].count("No rejects.") == 2


def test_a_value_stays_text_on_the_terminal_or_hidden(feed, icefeed):
    feed.write("a", '{"id": 1}\n{"id": "\x9b2Jsecret"}\n')
    feed.run()
    out = icefeed("rejects", feed.conf)[1]
    assert ("2Jsecret" in out, "\x9b" in out) == (True, False)
    feed.set("destination { table = hidden, rejects.keep_text = false }").run()
    out = icefeed("rejects", feed.conf)[1]
    assert ("bad_value in the field id" in out, "secret" in out) == (True, False)


def test_a_notification_that_is_not_understood_is_a_kind_too(queue_feed, icefeed):
    queue_feed.send("not an event")
    queue_feed.run()
    out = icefeed("rejects", queue_feed.conf)[1]
    assert ("bad_message" in out, "a notification: " in out, "then run" in out) == (
        True,
        True,
        False,
    )
