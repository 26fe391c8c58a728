import pytest

from icefeed.errors import TransientError
from icefeed.events import Events
from icefeed.health import Health
from icefeed.retry import Retry


class Clock:
    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def test_silence_is_stuck_but_a_long_interval_is_not(clock):
    health = Health(clock)
    clock.now = 61
    assert health.stuck_on(60) == "No progress for 61 s."
    health.beat(idle_seconds=3600)
    clock.now += 3650
    assert health.stuck_on(60) is None
    clock.now += 20
    assert health.stuck_on(60) == "No progress for 70 s."


def test_a_lasting_fault_is_stuck_even_while_the_loop_turns(clock):
    events, seen = Events("job", health := Health(clock)), []

    def metric(name, **labels):
        return events.metrics.registry.get_sample_value(
            f"icefeed_{name}", {"name": "job", **labels}
        )

    def receive():
        clock.now += 40
        health.beat()
        events.trigger_ended()
        seen.append((health.stuck_on(60), metric("last_success_timestamp_seconds")))
        if len(seen) < 3:
            raise TransientError("SQS is down.", "sqs")

    Retry(first_pause_seconds=0, events=events).call(receive)
    causes, successes = zip(*seen, strict=True)
    assert causes == (None, None, "Failing for 80 s: sqs. The log has the cause.")
    assert len(set(successes)) == 1
    assert (health.stuck_on(60), metric("retries_total", kind="sqs")) == (None, 2)
