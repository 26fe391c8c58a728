"""Receiving, holding and deleting, against a queue that has SQS's limits and vices."""

from contextlib import closing
from functools import partial

import pytest

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.sqs import Sqs
from icefeed.config.queue_url import QueueUrl
from icefeed.discovery.queue import inbox
from icefeed.discovery.queue.leases import Leases
from icefeed.errors import AccessDenied, IcefeedError
from icefeed.retry import Retry
from tests.support import notifications as n
from tests.support.faults import on_log
from tests.support.intake import Intake, names
from tests.support.processes import wait_for
from tests.support.strict_queue import TWELVE_HOURS, StrictQueue

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("brief_polls")]


def until(condition):
    return wait_for(condition, "the queue", seconds=30)


def announce(queue, count):
    keys = [f"{number:05}" for number in range(count)]
    queue.send(*map(n.direct, keys))
    return keys


def deliveries(queue):
    return [message.deliveries for message in queue.messages.values()]


def test_a_long_queue_is_drained_in_parallel_while_few_messages_are_held():
    with StrictQueue(latency_seconds=0.02) as queue:
        keys = announce(queue, 1503)
        with Intake(queue.url, file={"max_files_per_trigger": "100"}) as intake:
            all_candidates = intake.drain()
    assert sorted(names(*all_candidates)) == keys
    assert max(len(candidates.files) for candidates in all_candidates) <= 100
    assert (queue.messages, queue.violations) == ({}, [])
    assert queue.most_in_flight <= 200
    assert min(queue.most_at_once[call] for call in ("ReceiveMessage", "DeleteMessageBatch")) > 1


def test_large_files_are_not_held_by_the_thousand(strict_queue):
    strict_queue.send(*(n.direct(str(number), size=10 * 1024**3) for number in range(1000)))
    with Intake(strict_queue.url) as intake:
        intake.gather()
        assert len(intake.take().files) == 1
    assert strict_queue.most_in_flight <= 160


def test_more_is_held_once_the_engine_takes_larger_batches(strict_queue):
    strict_queue.send(*(n.direct(str(number), size=10 * 1024**3) for number in range(1000)))
    with Intake(strict_queue.url) as intake:
        intake.engine.default_batch_bytes = 300 * 10 * 1024**3
        intake.gather()
        intake.record(intake.take())
        until(lambda: intake.pending.waiting >= 300)
        assert len(intake.take().files) == 300


def test_a_message_is_deleted_only_after_its_last_file(strict_queue):
    strict_queue.send(n.records(*map(n.record, "abc")), n.direct("d"))
    with Intake(strict_queue.url, file={"max_files_per_trigger": "2"}) as intake:
        intake.gather()
        first = intake.take()
        intake.record(first)
        second = intake.take()
        strict_queue.send(n.TEST_EVENT)  # Its deletion shows that the deleter has had its turn.
        until(lambda: len(strict_queue.messages) <= 2)
        assert len(strict_queue.messages) == 2
        intake.record(second)
        until(lambda: not strict_queue.messages)
    assert (names(first), names(second)) == (["a", "b"], ["c", "d"])


def test_what_gives_nothing_to_load_is_counted_and_deleted(strict_queue, caplog):
    keys = ["out/a", "in/_SUCCESS", "in/a.tmp", "in/folder/", "in/a", "in/a"]
    strict_queue.send(*map(n.direct, keys), n.TEST_EVENT, n.direct("in/b", name="ObjectAcl:Put"))
    with Intake(strict_queue.url, queue={"include": "s3://b/in"}) as intake:
        intake.gather()
        assert names(*intake.drain()) == ["a"]
        strict_queue.send(n.direct("in/a"))
        assert names(*intake.drain()) == []
    assert not strict_queue.messages
    labels = {"name": "", "kind": "outside_include"}
    assert (
        intake.retry.events.metrics.registry.get_sample_value("icefeed_errors_total", labels) == 1
    )
    for text in (
        "1 sent as a test",
        "1 of another type (ObjectAcl:Put)",
        "outside source.queue.include: 1 in s3://b/out/",
        "1 left out by source.file.exclude (s3://b/in/a.tmp)",
        "2 for a hidden name, a folder or the job's own files",
        "1 for a file that is recorded already (s3://b/in/a)",
    ):
        assert text in caplog.text


def test_a_message_that_is_not_understood_stays_until_it_is_kept(strict_queue):
    strict_queue.send("hello", n.records(n.record("a"), {}))
    with Intake(strict_queue.url) as intake:
        intake.gather()
        candidates = intake.take()
    assert (names(candidates), len(candidates.bad_messages)) == (["a"], 2)
    assert len(strict_queue.visible()) == 2


def test_held_messages_stay_invisible_and_a_stop_gives_back_the_unfinished(
    strict_queue, monkeypatch, caplog
):
    # Time is moved by hand: a lease of real seconds would lapse whenever the machine stalls.
    monkeypatch.setattr(inbox, "Leases", partial(Leases, clock=strict_queue.now))
    strict_queue.attributes["VisibilityTimeout"] = "300"
    announce(strict_queue, 25)
    held = list(strict_queue.messages.values())
    with Intake(strict_queue.url, file={"max_files_per_trigger": "4"}, once=False) as intake:
        until(lambda: intake.pending.waiting == 25)
        candidates = intake.take()
        for _ in range(3):
            strict_queue.skew_seconds += 160
            until(lambda: min(message.visible_at for message in held) > strict_queue.now() + 200)
        assert deliveries(strict_queue) == [1] * 25
        intake.record(candidates)
    assert len(strict_queue.messages) == len(strict_queue.visible()) == 21
    assert "Gave 21 messages back" in caplog.text


def test_a_message_that_comes_again_while_held_is_deleted_by_its_new_handle(strict_queue):
    announce(strict_queue, 3)
    with Intake(strict_queue.url) as intake:
        intake.gather()
        candidates = intake.take()
        strict_queue.lapse_all()
        until(lambda: deliveries(strict_queue) == [2] * 3)
        polls = strict_queue.calls["ReceiveMessage"]
        until(lambda: strict_queue.calls["ReceiveMessage"] > polls)  # So the reply is taken in.
        intake.record(candidates)
        until(lambda: not strict_queue.messages)
        assert not intake.take()


def test_a_delete_with_a_stale_handle_only_costs_another_delivery(strict_queue):
    strict_queue.send(n.direct("a"))
    with Intake(strict_queue.url) as intake:
        intake.gather()
        candidates = intake.take()
        (message,) = strict_queue.messages.values()
        message.deliveries += 1  # Another consumer has had it meanwhile.
        intake.record(candidates)
        until(lambda: strict_queue.calls["DeleteMessageBatch"])
        strict_queue.lapse_all()
        assert intake.drain() == []
    assert not strict_queue.messages


def test_failures_inside_a_200_are_tried_again(strict_queue, caplog):
    announce(strict_queue, 30)
    strict_queue.failing_entries = 45
    with Intake(strict_queue.url) as intake:
        intake.drain()
    assert (strict_queue.messages, strict_queue.failing_entries) == ({}, 0)
    assert "queue did not delete" in caplog.text


def test_neither_false_empties_nor_a_delay_end_a_drain(strict_queue):
    strict_queue.false_empties = 12
    strict_queue.send(n.direct("a"))
    strict_queue.send(n.direct("late"), delay_seconds=2)
    with Intake(strict_queue.url) as intake:
        assert sorted(names(*intake.drain())) == ["a", "late"]


def test_counts_that_lag_do_not_end_a_drain_either(strict_queue, monkeypatch):
    monkeypatch.setattr(
        strict_queue, "GetQueueAttributes", lambda **_: {"Attributes": strict_queue.attributes}
    )
    strict_queue.false_empties = 2
    strict_queue.send(n.direct("a"))
    with Intake(strict_queue.url) as intake:
        assert names(*intake.drain()) == ["a"]


def test_a_drain_ends_on_a_queue_that_never_rests(strict_queue, monkeypatch, caplog):
    monkeypatch.setattr(inbox, "COUNTS_LAG_SECONDS", 0)
    strict_queue.attributes["VisibilityTimeout"] = "2"
    strict_queue.send(n.direct("old"))
    with Intake(strict_queue.url) as intake:
        record = intake.record

        def record_and_send(candidates):
            strict_queue.send(n.direct(candidates.id))
            record(candidates)

        intake.record = record_and_send
        assert names(*intake.drain())[0] == "old"
    assert "Left for the next run" in caplog.text


def test_an_outage_is_logged_and_ridden_out(strict_queue, caplog):
    with Intake(strict_queue.url) as intake:
        strict_queue.is_down = True
        with on_log("Cannot receive from", lambda: strict_queue.send(n.direct("a"))):
            until(lambda: strict_queue.messages)
        strict_queue.is_down = False
        candidates = until(intake.take)
        strict_queue.is_down = True
        with on_log("Cannot delete from", lambda: setattr(strict_queue, "is_down", False)):
            intake.record(candidates)
            intake.drain()
    assert (strict_queue.messages, names(candidates)) == ({}, ["a"])
    assert "It works again" in caplog.text


def test_once_gives_up_on_an_outage_that_lasts(strict_queue):
    with Intake(strict_queue.url, give_up=0) as intake:
        strict_queue.is_down = True
        with pytest.raises(IcefeedError, match=r"Gave up after .* Nothing is lost"):
            intake.drain()


@pytest.mark.parametrize("call", ["ReceiveMessage", "DeleteMessageBatch"])
def test_a_missing_permission_stops_the_job_and_is_named(strict_queue, call):
    strict_queue.send(n.direct("a"))
    strict_queue.denied = {call}
    permission = f"Grant sqs:{call.removesuffix('Batch')}"
    with Intake(strict_queue.url) as intake, pytest.raises(AccessDenied, match=permission):
        intake.drain()


def test_no_extension_is_asked_past_the_twelfth_hour(strict_queue):
    strict_queue.attributes["VisibilityTimeout"] = "2"
    strict_queue.send(n.direct("a"))
    sqs = Sqs(QueueUrl(strict_queue.url), AwsAccess(strict_queue.endpoint))
    with closing(Leases(sqs, 2, Retry(), strict_queue.now)) as leases:
        leases.hold(sqs.receive(0, TWELVE_HOURS))
        strict_queue.skew_seconds = TWELVE_HOURS - 200
        (message,) = strict_queue.messages.values()
        until(lambda: message.visible_at < message.received_at + TWELVE_HOURS)
    assert strict_queue.violations == []


def test_a_young_file_waits_for_min_file_age(strict_queue):
    strict_queue.send(n.direct("young"), n.direct("old", time="2020-01-01T00:00:00Z"))
    with Intake(strict_queue.url, file={"min_file_age": "1h"}) as intake:
        intake.gather()
        assert names(intake.take()) == ["old"]
