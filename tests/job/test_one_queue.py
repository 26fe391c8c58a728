"""Several feeds on one queue."""

import pytest

import icefeed
from tests.support import notifications as n
from tests.support.processes import wait_for


@pytest.fixture
def many(many_on_a_queue):
    return many_on_a_queue.set("source.queue.long_polling_wait_time_seconds = 1")


def until(condition):
    return wait_for(condition, "the feeds", seconds=120)


@pytest.mark.both_engines
def test_each_event_goes_to_every_feed_that_takes_it(many, caplog):
    many.fixed("a", "b").set('feeds.copy { source.file.path = "$in/a", destination.table = copy }')
    with many.feed.unannounced():
        both = [many.upload("a/1", [1]), many.upload("b/1", [2])]
    many.feed.send(n.records(*(n.record(**one) for one in both)), "not a notification")
    many.upload("a/2", [3])
    many.upload("nobodys/1", [4])
    assert many.run() == {"a": 2, "b": 1, "copy": 2}
    assert [many.ids(name) for name in ("a", "b", "copy")] == [[1, 3], [2], [1, 3]]
    kept = [row for name in ("a", "b", "copy") for row in many.table(name).rejects("record")]
    assert kept == [("not a notification",)]
    assert many.feed.is_done()
    assert f"include: 1 in {many.root}/nobodys/" in caplog.text


@pytest.mark.parametrize("why", ["fails", "is not run"])
def test_a_message_stays_until_its_last_feed_has_recorded_it(many, why):
    many.fixed("a").set('feeds.copy { source.file.path = "$in/a", destination.table = copy }')
    many.upload("a/1", [1, "bad"])
    if why == "fails":
        with pytest.raises(icefeed.FeedsFailed):
            many.api("feeds.copy.source.bad_rows=fail").run_once()
    else:
        assert many.run("a") == {"a": 1}
    assert (many.ids("a"), many.feed.counts()) == ([1], (1, 0))
    assert many.run() == {"a": 0, "copy": 1}
    assert many.feed.is_done()


def test_an_event_brings_the_feed_of_a_new_folder(many, caplog):
    many.folders("source.schema = infer")
    with many.start():
        until(lambda: many.feed.send(n.TEST_EVENT) or "sent as a test" in caplog.text)
        many.upload("New Table/1", [1])
        many.write("marker_only/_SUCCESS", "")
        until(lambda: many.ids("new_table") == [1])
        many.upload("new-table/1", [2])
        until(lambda: "new-table would be the feed default.new_table" in caplog.text)
        many.upload("New Table/2", [3])
        until(lambda: many.ids("new_table") == [1, 3])
    assert sum(many.feed.counts()) == 1
    assert "marker_only" not in caplog.text.replace("marker_only/_SUCCESS", "")


def test_one_run_loads_the_folders_that_are_there_and_those_that_events_name(many):
    many.folders("source.schema = infer", "source.queue.backfill.interval = 24h")
    many.feed.upload_unannounced("old/1", [1])
    many.upload("new/1", [2])
    assert many.run() == {"new": 1, "old": 1}
    assert many.feed.is_done()


def test_a_feed_that_is_down_leaves_the_room_to_the_others_and_loses_nothing(
    many, monkeypatch, caplog
):
    monkeypatch.setattr("icefeed.discovery.queue.inbox.MOST_HELD_FOR_MANY", 30)
    monkeypatch.setattr("icefeed.discovery.queue.inbox.LONGEST_SECONDS", 2)
    many.fixed("a", "b").set("source.bad_rows = fail")
    many.upload("a/0", [0, "bad"])
    for id_ in range(1, 60):
        many.upload(f"a/{id_}", [id_])
    with many.start():
        until(lambda: "default.a: The feed has failed" in caplog.text)
        many.upload("b/1", [100])
        until(lambda: many.ids("b") == [100])
        assert 0 not in many.ids("a")
        many.upload("a/0", [0])
        until(many.feed.is_done)
    assert many.ids("a") == list(range(60))


@pytest.mark.long
def test_a_file_behind_the_backlog_of_another_feed_does_not_wait_for_it(many):
    many.fixed("a", "b").set("source.file.max_files_per_trigger = 1")
    many.set("feeds.a.processing_time.interval = 3600")
    with many.feed.unannounced():
        found = many.upload("a/0", [0])
    many.feed.send(
        n.direct(**found), *(n.direct(f"in/a/{i}x", many.feed.bucket) for i in range(150))
    )
    many.upload("b/1", [1])
    with many.start():
        until(lambda: many.ids("b") == [1])
    assert many.feed.counts()[0] >= 149


def test_the_feeds_of_a_queue_that_was_refused_start_again(many, gateway, caplog):
    many.fixed("a").set(f'source.queue.endpoint = "{gateway.endpoint}"')
    many.upload("a/1", [1])
    with many.start():
        until(lambda: many.ids("a") == [1])
        gateway.refuse = lambda _request: "AccessDenied"
        until(lambda: "default.a: The feed has failed" in caplog.text)
        many.upload("a/2", [2])
        gateway.refuse = lambda _request: None
        until(lambda: many.ids("a") == [1, 2] and many.feed.is_done())
