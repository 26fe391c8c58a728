"""Where a listing may start, if names sort by time."""

from collections.abc import Sequence
from heapq import nlargest
from os.path import commonprefix

from icefeed.storage.files import SourceFile

# Writers are not in step, so a name may come after later ones.
FILES_BEFORE = 1000


class ListingCursor:
    """The last folder whole, and some files before it. Now and then, everything."""

    def __init__(self, root: str, full_every_seconds: float) -> None:
        self._root = root.rstrip("/")
        self._every_seconds = full_every_seconds
        self._full_at = 0.0
        self._after = self._start = ""
        self._last: list[str] = []
        self._before_last_folder: list[str] = []

    def begin(self, now: float) -> str | None:
        """The URL to list after, or None for a full listing."""
        self._last, self._before_last_folder = [], []
        return self._start if self._start and now < self._full_at else None

    def note(self, files: Sequence[SourceFile]) -> None:
        """In any order."""
        urls = {*self._last, *self._before_last_folder, *(file.url for file in files)}
        self._last = nlargest(FILES_BEFORE + 1, urls)
        folder = self._last[0].rpartition("/")[0]
        before = (url for url in urls if folder == self._root or url < f"{folder}/")
        self._before_last_folder = nlargest(FILES_BEFORE + 1, before)

    def end(self, now: float, new: Sequence[SourceFile]) -> None:
        """The `new` ones are listed again until they are recorded."""
        if now >= self._full_at:
            self._full_at, self._after = now + self._every_seconds, ""
        if len(self._before_last_folder) > FILES_BEFORE:
            self._after = self._before_last_folder[-1]
        start = min([self._after, *(file.url[:-1] for file in new)])
        wanted = [*self._last, *self._before_last_folder, *(file.url for file in new)]
        self._start = _in_either_order(start, wanted)


def _in_either_order(start: str, urls: Sequence[str]) -> str:
    """Shortens `start` until the URLs that follow it also do so where `/` sorts lowest.

    Azure's hierarchical namespace has that order: `day/a` comes before `day-old/a` there.
    """
    for url in urls:
        if url > start and url.replace("/", "\0") < start.replace("/", "\0"):
            start = commonprefix([start, url])  # noqa: RUF071 - by characters, not folders
    return start
