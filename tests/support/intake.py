"""A queue's inbox without Spark: every offer counts as recorded once the test says so."""

import contextlib
from functools import partial
from types import SimpleNamespace

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.s3 import S3Store
from icefeed.clouds.aws.sqs import Sqs
from icefeed.config.settings import FileSettings, QueueSettings
from icefeed.discovery.candidates import DEFAULT_BATCH_BYTES
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.finder import QueueFinder, Subscription
from icefeed.discovery.queue.inbox import POLL_SECONDS, Inbox
from icefeed.discovery.queue.router import Router
from icefeed.discovery.queue.tally import Tally
from icefeed.feed.engine import batch_limit
from icefeed.ledger.state import State
from icefeed.retry import Retry


def share_of(selection, file, queue, retry, once=True):
    router = Router(Tally(retry.events), selection.places)
    return Subscription(
        Inbox(router, queue, retry, once, is_shared=False), router.add(selection, file)
    )


class Intake(contextlib.AbstractContextManager):
    def __init__(self, url, s3_endpoint=None, file=None, queue=None, once=True, give_up=60):
        self.file = FileSettings.model_validate({"format": "json", **(file or {})})
        queue = QueueSettings.model_validate(
            {"URL": url, "long_polling_wait_time_seconds": "1", **(queue or {})}
        )
        self.retry = Retry(give_up, first_pause_seconds=0.01)
        self.known = set()
        sqs, selection = (
            Sqs(queue.url, AwsAccess(queue.url.own_endpoint)),
            Selection(self.file, queue),
        )
        share = share_of(selection, self.file, queue, self.retry, once)
        self.inbox, self.pending = share.inbox, share.pending
        settings = SimpleNamespace(
            source=SimpleNamespace(file=self.file, queue=queue),
            processing_time=SimpleNamespace(seconds=0),
        )
        store = S3Store(AwsAccess(s3_endpoint))
        self.engine = SimpleNamespace(default_batch_bytes=DEFAULT_BATCH_BYTES)
        limit = partial(batch_limit, self.file, self.engine)
        self._finder = QueueFinder(
            settings, share, self.inbox.open(lambda: sqs), selection, store, limit, self.retry, once
        )
        self._finder._ledger = SimpleNamespace(
            index=SimpleNamespace(new_if_announced=self._unknown), state=State()
        )
        self.take, self.gather = self._finder.next_candidates, self._finder._gather

    def record(self, candidates):
        self.known.update(file.identity for file in candidates.files)
        self._finder.recorded(candidates, 0)

    def drain(self):
        all_candidates = []
        while not self.inbox.is_drained():
            self.gather()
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
