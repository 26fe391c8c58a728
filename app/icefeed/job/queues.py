"""The queues of a process: one inbox for each, however many feeds take its messages."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from icefeed.config.settings import QueueSettings, Settings
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.finder import Subscription
from icefeed.discovery.queue.inbox import Inbox
from icefeed.discovery.queue.router import Router
from icefeed.discovery.queue.tally import Tally
from icefeed.events import Events, Metrics
from icefeed.job.registry import FeedRegistry, FeedSpec
from icefeed.job.templates import FeedTemplate
from icefeed.retry import GIVES_UP_SECONDS, Retry

_STOP_CHECK_SECONDS = 0.2


@dataclass(frozen=True)
class AnnouncedFolder:
    """A folder without a feed, in which a queue has announced a file."""

    template: FeedTemplate
    folder: str
    decided: threading.Event = field(default_factory=threading.Event)


class Queues:
    """Routes each queue's events to the feeds, and hands new folders to the supervisor's loop."""

    def __init__(
        self, registry: FeedRegistry, metrics: Metrics, stop: threading.Event, once: bool
    ) -> None:
        self.inboxes: dict[str, Inbox] = {}
        """By the queue's URL."""
        self._registry = registry
        self._metrics = metrics
        self._stop = stop
        self._once = once
        self._routed_folders: set[tuple[str, str | None]] = set()
        """The entry's key and the folder of each feed that events can reach."""
        self._announced: SimpleQueue[AnnouncedFolder] = SimpleQueue()

    def inbox_for(self, settings: Settings, only_feed: Events | None = None) -> Inbox:
        """Returns the inbox of a feed's queue.

        The inbox counts its errors under the queue's name, or as those of its `only_feed`.
        """
        queue = settings.source.queue
        assert queue
        assert queue.url
        if queue.url.text not in self.inboxes:
            name = f"queue:{queue.url.name}"
            events = only_feed or Events(name, metrics=self._metrics, loads_files=False)
            give_up_after_seconds = GIVES_UP_SECONDS if self._once else None
            retry = Retry(give_up_after_seconds, stop=self._stop, events=events)
            lacks_feed = partial(self._lacks_feed, self._templates_on(queue))
            router = Router(Tally(events), self._registry.places, lacks_feed)
            inbox = Inbox(router, queue, retry, self._once, is_shared=only_feed is None)
            self.inboxes[queue.url.text] = inbox
        return self.inboxes[queue.url.text]

    def subscribe(self, spec: FeedSpec, only_feed: Events | None) -> Subscription:
        """Routes a feed's events to it from now on."""
        inbox = self.inbox_for(spec.settings, only_feed)
        selection = Selection.of(spec.settings, self._registry.places)
        pending = inbox.router.add(selection, spec.settings.source.file)
        self._routed_folders.add((spec.key, spec.folder))
        return Subscription(inbox, pending)

    def leave_to_others(self, spec: FeedSpec) -> None:
        """Keeps on the queue the messages of a feed that another process is to load."""
        selection = Selection.of(spec.settings, self._registry.places)
        self.inbox_for(spec.settings).router.add_foreign(selection)
        self._routed_folders.add((spec.key, spec.folder))

    def announced_folders(self, wait_seconds: float) -> Iterator[AnnouncedFolder]:
        """Yields the folders that receivers wait on, after waiting so long for the first."""
        try:
            yield self._announced.get(timeout=wait_seconds)
            while True:
                yield self._announced.get_nowait()
        except Empty:
            return

    def close(self) -> None:
        for inbox in self.inboxes.values():
            inbox.close()

    def _templates_on(self, queue: QueueSettings) -> list[FeedTemplate]:
        return [
            template
            for template in self._registry.templates
            if template.settings.source.queue and template.settings.source.queue.url == queue.url
        ]

    def _lacks_feed(self, templates: list[FeedTemplate], url: str) -> bool:
        """Whether a file's folder should have a feed and has none. Its message then goes back.

        A receiver's thread calls this, and waits while the supervisor decides on a new folder.
        """
        lacks = False
        for template in templates:
            folder = template.folder_of(url)
            if not folder or (template.entry.key, folder) in self._routed_folders:
                continue
            # Before a listing, it cannot be known whether another folder has its table.
            if template.is_listed and not self._registry.is_refused(template, folder):
                self._await_decision(AnnouncedFolder(template, folder))
            if (template.entry.key, folder) not in self._routed_folders:
                lacks = True
        return lacks

    def _await_decision(self, announced: AnnouncedFolder) -> None:
        self._announced.put(announced)
        while not announced.decided.wait(_STOP_CHECK_SECONDS):
            if self._stop.is_set():
                return
