import pytest

from icefeed.errors import PassingFault
from icefeed.metrics import Metrics
from icefeed.retry import Patience


class Clock:
    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def test_silence_is_stuck_but_a_long_interval_is_not(clock):
    metrics = Metrics(clock)
    clock.now = 61
    assert metrics.stuck_on(60) == "No progress for 61 s."
    metrics.beat(idle_seconds=3600)
    clock.now += 3650
    assert metrics.stuck_on(60) is None
    clock.now += 20
    assert metrics.stuck_on(60) == "No progress for 70 s."


def test_a_lasting_fault_is_stuck_even_while_the_loop_turns(clock):
    metrics, seen = Metrics(clock), []

    def receive():
        clock.now += 40
        metrics.beat()
        metrics.succeeded()
        seen.append((metrics.stuck_on(60), metrics.counts().last_success))
        if len(seen) < 3:
            raise PassingFault("SQS is down.", "sqs")

    Patience(first_pause_seconds=0, metrics=metrics).retry(receive)
    assert [cause for cause, _ in seen] == [
        None,
        None,
        "Failing for 80 s: sqs. The log has the cause.",
    ]
    assert len({success for _, success in seen}) == 1
    assert (metrics.stuck_on(60), metrics.counts().retries) == (None, {"sqs": 2})
