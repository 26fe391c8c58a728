"""Decides when a feed's webhook hears of what."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.feed.expectations import overdue_reasons
from icefeed.feed.feed import OpenFeed
from icefeed.job.failures import cause_without_values
from icefeed.job.notify.memory import Memory, MemoryStore
from icefeed.job.notify.news import NEWS_KINDS, News
from icefeed.job.notify.posts import Kind, Post
from icefeed.job.notify.webhook import NoReply, NotPosted, post_json
from icefeed.logs import log
from icefeed.tables.table import Table

QUIET_SECONDS = 15 * 60
RETRY_SECONDS = 60.0


class Notifier:
    """Tells a feed's webhook of each trouble once, and of one kind at most every 15 minutes.

    A post that cannot be made now is made by a later call, or a later process. Without a webhook,
    it does nothing. Any thread may call it.
    """

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings = settings
        self._url = settings.notify.webhook
        self._name = name
        self._store = MemoryStore(settings, name)
        self._lock = threading.RLock()
        self._news: News | None = None
        self._retry_at = 0.0

    def failed(
        self, failure: Exception, find_ledger: Callable[[], Table | None] = lambda: None
    ) -> None:
        """Notes that the feed fails. Only the first of several failures in a row is news."""
        if not self._url:
            return
        try:
            ledger = find_ledger()
        except (IcefeedError, NeedsSpark):
            ledger = None  # That is often the very failure.
        with self._changing(ledger) as memory:
            if Kind.FEED_FAILED in memory.ongoing:
                return
            memory.ongoing.append(Kind.FEED_FAILED)
            # If the recovery was never posted, the earlier failure is still the last word.
            if not memory.waiting.pop(Kind.FEED_RECOVERED, None):
                cause = cause_without_values(failure)
                text = f"failed at {_now()}: {cause}. The job's log has the error."
                _add(memory, Post(Kind.FEED_FAILED, text, {"cause": cause}))

    def worked(self, ledger: Table | None = None) -> None:
        """Notes that the feed has done a run or a trigger without a failure."""
        if not self._url:
            return
        with self._changing(ledger) as memory:
            if Kind.FEED_FAILED in memory.ongoing:
                memory.ongoing.remove(Kind.FEED_FAILED)
                _add(memory, Post(Kind.FEED_RECOVERED, f"works again, since {_now()}."))

    def messages_rejected(self, ledger: Table) -> None:
        """Notes that some of a queue's messages were kept as rejects."""
        if not self._url:
            return
        text = "rejected messages of its queue. `icefeed rejects` says why."
        with self._changing(ledger) as memory:
            _add(memory, Post(Kind.MESSAGES_REJECTED, text))

    def follow(self, feed: OpenFeed) -> None:
        """Starts to follow the ledger of a feed that has just opened, for `look`."""
        if not self._url:
            return
        with feed.tables.explaining_errors(feed.ledger.job):
            feed.retry.call(feed.ledger.catch_up)
        self._news = News(feed)

    def look(self, ledger: Table | None, newest_micros: int | None) -> None:
        """Posts the trouble in the ledger's new batches, and that a file is overdue.

        `newest_micros` is the time of the newest file that has loaded.
        """
        if not self._url:
            return
        with self._changing(ledger) as memory:
            self._note_overdue(memory, overdue_reasons(self._settings, newest_micros))
            if not (ledger and self._news):
                return
            due = [kind for kind in NEWS_KINDS if self._may_post(memory, kind)]
            try:
                self._news.tell(due, partial(self._post, memory))
            except (IcefeedError, NeedsSpark) as fault:
                log.warning("notify.webhook is told later, as the ledger is not read: %s", fault)

    def _note_overdue(self, memory: Memory, causes: list[str]) -> None:
        was_overdue = Kind.FILE_OVERDUE in memory.ongoing
        if causes and not was_overdue:
            memory.ongoing.append(Kind.FILE_OVERDUE)
            text = f"`expect.file_every` is not met at {_now()}: {causes[0]}."
            _add(memory, Post(Kind.FILE_OVERDUE, text, {"causes": causes}))
        elif was_overdue and not causes:
            memory.ongoing.remove(Kind.FILE_OVERDUE)

    @contextmanager
    def _changing(self, ledger: Table | None) -> Iterator[Memory]:
        """Yields the memory to be changed. Then makes the posts that are due, and stores it."""
        with self._lock:
            memory = self._store.read(ledger)
            yield memory
            for kind, post in list(memory.waiting.items()):
                if kind == Kind.FEED_RECOVERED and Kind.FEED_FAILED in memory.waiting:
                    continue
                if self._post(memory, post):
                    del memory.waiting[kind]
            self._store.write(memory, ledger)

    def _may_post(self, memory: Memory, kind: str) -> bool:
        is_quiet = abs(time.time() - memory.posted_at.get(kind, 0)) < QUIET_SECONDS
        return not is_quiet and time.monotonic() >= self._retry_at

    def _post(self, memory: Memory, post: Post) -> bool:
        """Makes the post if it is due, and returns whether the webhook has taken it."""
        assert self._url
        if not self._may_post(memory, post.kind):
            return False
        try:
            post_json(self._url, post.body(self._name))
        except NotPosted as why:
            log.warning("notify.webhook will be told of %s later, as %s.", post.kind, why)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            if isinstance(why, NoReply):  # It may have been heard, so it is not repeated soon.
                memory.posted_at[post.kind] = time.time()
            return False
        memory.posted_at[post.kind] = time.time()
        return True


def _add(memory: Memory, post: Post) -> None:
    """Has the post made as soon as it may be, unless one of its kind waits already."""
    memory.waiting.setdefault(post.kind, post)


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
