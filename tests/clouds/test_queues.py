"""What a feed needs of any queue."""

from dataclasses import dataclass
from functools import partial

import pytest

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.sqs import Sqs
from icefeed.config.queue_url import QueueUrl
from icefeed.discovery.queue.leases import LONGEST_SECONDS, Leases
from icefeed.retry import Retry
from tests.support.processes import wait_for


@dataclass
class Rig:
    """A queue of one cloud, with ways to open a client, send a message and read its text."""

    open: object
    send: object
    text_of: object = lambda message: message.body

    def take(self, queue, count, hide_seconds):
        """Receives until at least `count` messages have come, and returns them."""
        messages = []

        def receive_more():
            messages.extend(queue.receive(1, hide_seconds))
            return len(messages) >= count

        wait_for(receive_more, "all")
        return messages


@pytest.fixture(
    params=[
        pytest.param("sqs", marks=pytest.mark.slow),
        *(pytest.param(cloud, marks=pytest.mark.long) for cloud in ("gcs", "azure")),
    ]
)
def rig(request):
    if request.param == "sqs":
        strict = request.getfixturevalue("strict_queue")
        return Rig(lambda: Sqs(QueueUrl(strict.url), AwsAccess(strict.endpoint)), strict.send)
    from icefeed.clouds.azure.queue import StorageQueue
    from icefeed.clouds.gcs.access import from_config
    from icefeed.clouds.gcs.pubsub import PubSub

    cloud = request.getfixturevalue(request.param)
    url = cloud.new_queue()
    if request.param == "gcs":
        open_queue = partial(PubSub, url, from_config(cloud.queue_endpoint, {}))
    else:
        open_queue = partial(StorageQueue, url, cloud.access)
    return Rig(open_queue, partial(cloud.send, url), cloud.text_of)


def test_a_message_comes_again_until_it_is_deleted(rig):
    queue = rig.open()
    for body in ("lapses", "given back", "deleted", "held"):
        rig.send(body)
    handles = {rig.text_of(message): message.handle for message in rig.take(queue, 4, 2)}
    assert queue.extend([(handles["held"], LONGEST_SECONDS), (handles["deleted"], 1)]) == {}
    assert queue.extend([(handles["given back"], 0)]) == {}
    assert queue.ack([handles["deleted"]]) == {}
    other = rig.open()
    again = rig.take(other, 2, LONGEST_SECONDS)
    assert sorted(map(rig.text_of, again + other.receive(1, 1))) == ["given back", "lapses"]
    depth = other.depth()
    assert depth is None or depth.total == 3


def test_many_are_held_beyond_their_timeout_and_only_the_unfinished_come_back(rig, caplog):
    for number in range(250):
        rig.send(str(number))
    queue = rig.open()
    leases = Leases(queue, 2, Retry(20))
    held = []

    def hold_more():
        held.extend(leases.hold(queue.receive(1, 2)))
        return len(held) == 250

    wait_for(hold_more, "all")
    rig.send("clock")
    other = rig.open()
    for _ in range(2):  # By its second lapse, the others' timeout is over too.
        assert list(map(rig.text_of, rig.take(other, 1, 2))) == ["clock"]
    for message in held[3:]:
        leases.finish(message.id)
    leases.close()
    back = {
        rig.text_of(message)
        for message in rig.take(other, 4, LONGEST_SECONDS) + other.receive(1, 1)
    }
    assert back == {"clock", *map(rig.text_of, held[:3])}
    assert "did not" not in caplog.text
