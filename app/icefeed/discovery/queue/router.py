"""Says which feeds take an event. It goes by the config, so a feed that is down misses none."""

from collections.abc import Callable
from itertools import accumulate

from icefeed.config.settings import EXCLUDE, FileSettings
from icefeed.discovery.paths.folder import NOT_DATA, OUTSIDE
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection, whole_bucket
from icefeed.discovery.queue.announcement import spellings
from icefeed.discovery.queue.pending import PendingFiles
from icefeed.discovery.queue.queue import Event
from icefeed.discovery.queue.tally import OTHER_TYPE, Tally

Taker = PendingFiles | None
"""None for a feed that this process does not load."""


class Router:
    """For any thread."""

    def __init__(
        self, tally: Tally, places: Places, lacks_feed: Callable[[str], bool] = lambda _url: False
    ) -> None:
        """`lacks_feed` may add the feed of a new folder, and says if that cannot be."""
        self.tally = tally
        self.shares: list[PendingFiles] = []
        self._places = places
        self._lacks_feed = lacks_feed
        self._by_root: dict[str, list[tuple[Selection, Taker]]] = {}

    def add(self, selection: Selection, file: FileSettings) -> PendingFiles:
        self.shares.append(pending := PendingFiles(selection, file, self.tally))
        self.add_foreign(selection, pending)
        return pending

    def add_foreign(self, selection: Selection, taker: Taker = None) -> None:
        for root in selection.roots:
            self._by_root.setdefault(root, []).append((selection, taker))

    def takers(self, event: Event) -> list[Taker]:
        """An event that has none is counted."""
        if event.kind != "created":
            self.tally.count(OTHER_TYPE, event.name)
            return []
        urls = spellings(event)
        found: dict[Taker, None] = dict.fromkeys([None] * self._lacks_feed(urls[0]))
        reasons: set[str] = set()
        for url in urls:
            for root in accumulate(url.split("/"), "{}/{}".format):
                for selection, taker in self._by_root.get(root, ()):
                    reason = selection.skip_reason(url, event.size)
                    if reason and not selection.is_marker(url):
                        reasons.add(reason)
                    else:
                        found[taker] = None
        if not found:
            self.tally.count(min(reasons - {OUTSIDE}, default=self._of_none(urls[0])), urls[0])
        return list(found)

    def _of_none(self, url: str) -> str:
        if url.endswith("/") or self._places.is_written(url):
            return NOT_DATA
        return whole_bucket(url, EXCLUDE).skip_reason(url) or OUTSIDE
