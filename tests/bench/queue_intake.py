"""How fast messages are taken in and deleted, from a stand-in queue that takes 20 ms a call.

The peer is the loop that users write: receive ten, delete ten. Loading is left out on both sides.
The queue runs in another process on the same machine, so it competes for the cores.
"""

import multiprocessing
import os
import statistics

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.notifications import parse_notification
from icefeed.clouds.aws.sqs import Sqs
from icefeed.config.queue_url import QueueUrl
from tests.support import notifications
from tests.support.intake import Intake, names
from tests.support.strict_queue import StrictQueue

LATENCY_SECONDS = 0.02
RUNS = 3
TARGET = 1000


def keys(count):
    return [f"{number:08}.json" for number in range(count)]


def serve(count, pipe):
    with StrictQueue(latency_seconds=LATENCY_SECONDS) as queue:
        queue.send(*(notifications.as_s3_sends(f"in/{key}") for key in keys(count)))
        pipe.send(queue.url)
        pipe.recv()
        pipe.send(
            (len(queue.messages), queue.violations, queue.first_call_at, queue.last_delete_at)
        )


def with_icefeed(url):
    with Intake(url) as intake:
        return names(*intake.drain())


def with_a_plain_loop(url):
    sqs, found = Sqs(QueueUrl(url), AwsAccess(QueueUrl(url).own_endpoint)), []
    while messages := sqs.receive(0, 30):
        found += [parse_notification(message.body).events[0].key[3:] for message in messages]
        sqs.ack([message.handle for message in messages])
    return found


def messages_a_second(consume, count):
    """From the first call to the last delete, as the queue saw them."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(
        target=serve, args=(count, theirs), daemon=True
    )
    server.start()
    found = consume(ours.recv())
    ours.send("report")
    left, violations, began, ended = ours.recv()
    server.join()
    assert (sorted(found), left, violations) == (keys(count), 0, [])
    return count / (ended - began)


def main():
    os.environ.update(
        AWS_ACCESS_KEY_ID="bench",
        AWS_SECRET_ACCESS_KEY="bench",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_EC2_METADATA_DISABLED="true",
    )
    ours, plain = (
        statistics.median(messages_a_second(consume, count) for _ in range(RUNS))
        for consume, count in ((with_icefeed, 20_000), (with_a_plain_loop, 1_000))
    )
    print(f"Messages a second, the median of {RUNS} runs on {os.cpu_count()} cores:")
    print(f"  icefeed       {ours:6,.0f}  ({ours / TARGET:.2f} times the target of {TARGET:,})")
    print(f"  a plain loop  {plain:6,.0f}  (icefeed is {ours / plain:.1f} times as fast)")


if __name__ == "__main__":
    main()
