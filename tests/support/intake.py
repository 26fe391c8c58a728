"""A queue's inbox without Spark: every offer counts as recorded once the test says so."""

import contextlib
import math

from icefeed.config.settings import File, Queue
from icefeed.discovery.inbox import POLL_SECONDS, Inbox
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.offer import Room
from icefeed.discovery.sqs import Sqs
from icefeed.retry import Patience
from icefeed.storage.access import AwsAccess
from icefeed.storage.s3 import S3Store


class Intake(contextlib.AbstractContextManager):
    def __init__(self, url, s3_endpoint=None, file=None, queue=None, once=True, give_up=60):
        self.file = File.model_validate({"format": "json", **(file or {})})
        queue = Queue.model_validate(
            {"URL": url, "long_polling_wait_time_seconds": "1", **(queue or {})}
        )
        self.patience = Patience(give_up, first_pause_seconds=0.01)
        self.known = set()
        self.inbox = Inbox(
            Sqs(queue.url, AwsAccess(queue.url.own_endpoint)),
            Inclusion(self.file, queue),
            S3Store(AwsAccess(s3_endpoint)),
            self.file,
            queue,
            self.patience,
            once,
        )

    def take(self):
        self.inbox.check()
        room = Room(self.file.max_files_per_trigger, self.file.max_bytes_per_trigger)
        return self.inbox.announced.take(room, self._unknown, -math.inf)

    def record(self, offer):
        self.known.update(file.identity for file in offer.files)
        self.inbox.recorded(offer)

    def drain(self):
        offers = []
        while not self.inbox.is_drained():
            self.inbox.gather()
            if offer := self.take():
                self.record(offer)
                offers.append(offer)
            self.patience.pause(0 if offer else POLL_SECONDS)
        return offers

    def _unknown(self, files):
        return [file for file in files if file.identity not in self.known]

    def __exit__(self, *_):
        self.inbox.close()


def names(*offers):
    return [file.name for offer in offers for file in offer.files]
