"""Says which feeds take an event. It goes by the config, so a feed that is down misses none."""

from collections.abc import Callable
from itertools import accumulate

from icefeed.config.settings import DEFAULT_EXCLUDE, FileSettings
from icefeed.discovery.paths.folder import NOT_DATA, OUTSIDE
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection, whole_bucket
from icefeed.discovery.queue.announcement import spellings
from icefeed.discovery.queue.pending import PendingFiles
from icefeed.discovery.queue.queue import Event
from icefeed.discovery.queue.tally import OTHER_TYPE, Tally

Taker = PendingFiles | None
"""Where a feed's events go; None for a feed that this process does not load."""


class Router:
    """Finds the feeds whose paths take an announced file. For any thread."""

    def __init__(
        self, tally: Tally, places: Places, lacks_feed: Callable[[str], bool] = lambda _url: False
    ) -> None:
        """`lacks_feed` waits for the feed of a file's new folder, and says if there is none."""
        self.tally = tally
        self.subscribers: list[PendingFiles] = []
        self._places = places
        self._lacks_feed = lacks_feed
        self._by_root: dict[str, list[tuple[Selection, Taker]]] = {}

    def add(self, selection: Selection, file: FileSettings) -> PendingFiles:
        """Adds a feed of this process, and returns where its files will wait."""
        pending = PendingFiles(selection, file, self.tally)
        self.subscribers.append(pending)
        self._route(selection, pending)
        return pending

    def add_foreign(self, selection: Selection) -> None:
        """Adds a feed that another process loads, so that its messages are not deleted."""
        self._route(selection, None)

    def _route(self, selection: Selection, taker: Taker) -> None:
        for root in selection.roots:
            self._by_root.setdefault(root, []).append((selection, taker))

    def takers(self, event: Event) -> list[Taker]:
        """Returns the feeds that take an event. If none does, it counts the reason."""
        if event.kind != "created":
            self.tally.count(OTHER_TYPE, event.name)
            return []
        urls = spellings(event)
        found: dict[Taker, None] = {}
        if self._lacks_feed(urls[0]):
            found[None] = None
        reasons: set[str] = set()
        for url in urls:
            for root in accumulate(url.split("/"), "{}/{}".format):
                for selection, taker in self._by_root.get(root, ()):
                    reason = selection.skip_reason(url, event.size)
                    if reason and not selection.is_success_file(url):
                        reasons.add(reason)
                    else:
                        found[taker] = None
        if not found:
            self.tally.count(
                min(reasons - {OUTSIDE}, default=self._reason_outside_all_feeds(urls[0])), urls[0]
            )
        return list(found)

    def _reason_outside_all_feeds(self, url: str) -> str:
        if url.endswith("/") or self._places.is_written(url):
            return NOT_DATA
        return whole_bucket(url, DEFAULT_EXCLUDE).skip_reason(url) or OUTSIDE
