"""A queue's inbox without Spark: every offer counts as recorded once the test says so."""

import contextlib
import math

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.s3 import S3Store
from icefeed.clouds.aws.sqs import Sqs
from icefeed.config.settings import File, Queue
from icefeed.discovery.candidates import BatchLimit
from icefeed.discovery.inbox import POLL_SECONDS, Inbox
from icefeed.discovery.selection import Selection
from icefeed.retry import Retry


class Intake(contextlib.AbstractContextManager):
    def __init__(self, url, s3_endpoint=None, file=None, queue=None, once=True, give_up=60):
        self.file = File.model_validate({"format": "json", **(file or {})})
        queue = Queue.model_validate(
            {"URL": url, "long_polling_wait_time_seconds": "1", **(queue or {})}
        )
        self.retry = Retry(give_up, first_pause_seconds=0.01)
        self.known = set()
        self.inbox = Inbox(
            Sqs(queue.url, AwsAccess(queue.url.own_endpoint)),
            Selection(self.file, queue),
            S3Store(AwsAccess(s3_endpoint)),
            self.file,
            queue,
            self.retry,
            once,
        )

    def take(self):
        self.inbox.check()
        room = BatchLimit(self.file.max_files_per_trigger, self.file.max_bytes_per_trigger)
        return self.inbox.pending.take(room, self._unknown, -math.inf)

    def record(self, candidates):
        self.known.update(file.identity for file in candidates.files)
        self.inbox.recorded(candidates)

    def drain(self):
        all_candidates = []
        while not self.inbox.is_drained():
            self.inbox.gather()
            if candidates := self.take():
                self.record(candidates)
                all_candidates.append(candidates)
            self.retry.pause(0 if candidates else POLL_SECONDS)
        return all_candidates

    def _unknown(self, files):
        return [file for file in files if file.identity not in self.known]

    def __exit__(self, *_):
        self.inbox.close()


def names(*all_candidates):
    return [file.name for candidates in all_candidates for file in candidates.files]
