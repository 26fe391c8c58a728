"""Which announced objects are data."""

from collections.abc import Iterator
from functools import lru_cache

from icefeed.config.settings import File, Queue
from icefeed.discovery.selection import ANY_BUCKET, EXCLUDED, NOT_DATA, OUTSIDE, Selection
from icefeed.errors import ConfigError
from icefeed.storage.files import SourceFile, bucket_and_key, canonical
from icefeed.storage.store import Store


class Inclusion:
    root = ANY_BUCKET
    """A queue has no folder to start from, so every `key=value` folder of a key fills a field."""

    def __init__(self, file: File, queue: Queue) -> None:
        self.source = queue.url.text if queue.url else "the queue"
        self.backfill = Selection(queue.backfill.path, file.exclude) if queue.backfill else None
        self._exclude = file.exclude
        self._included = [Selection(pattern, file.exclude) for pattern in queue.include]
        # Hidden names and `exclude` count from these, as in a listing.
        path = Selection(file.path, file.exclude) if file.path else None
        self._listed = [selection for selection in (self.backfill, path) if selection]
        self.path = None if queue.include else path
        """Unless it is a placeholder, the rest of its bucket is skipped."""
        self.takes_hidden_names = any(one.takes_hidden_names for one in self._included)
        self._own: tuple[str, ...] = ()
        named = [selection for selection in self._included if selection.root != ANY_BUCKET]
        self.folders = named or self._listed[:1]
        """Where files are expected, as far as the config says."""
        self.is_guessing = not (named or self.backfill)
        """Only source.file.path says so, which may be left over from an example."""

    def leave_out(self, *locations: str) -> None:
        self._own += tuple(canonical(location).rstrip("/") + "/" for location in locations)

    def is_own(self, url: str) -> bool:
        return url.startswith(self._own)

    def objection(self, url: str) -> str | None:
        if url.endswith("/") or self.is_own(url):
            return NOT_DATA
        included = {selection: selection.objection(url) for selection in self._included}
        found = {verdict for s, verdict in included.items() if s.root != ANY_BUCKET}
        found |= {selection.objection(url) for selection in self._listed}
        found.discard(OUTSIDE)
        found = found or {_whole_bucket(bucket_and_key(url)[0], self._exclude).objection(url)}
        if EXCLUDED in found:
            return EXCLUDED
        if None not in found:
            return NOT_DATA
        return OUTSIDE if set(included.values()) == {OUTSIDE} else None

    def is_beside_path(self, url: str) -> bool:
        if self.path is None or bucket_and_key(url)[0] != bucket_and_key(self.path.root)[0]:
            return False
        return all(selection.objection(url) == OUTSIDE for selection in self._listed)

    def files(self, store: Store, with_hidden_names: bool = False) -> Iterator[SourceFile]:
        """What is there now, for commands that must not take messages off the queue."""
        if not self.folders:
            raise ConfigError(
                "The config names a queue, but no folder to look in. Name the files, or set "
                "source.queue.include."
            )
        seen: set[str] = set()
        for folder in self.folders:
            for file in folder.files(store, with_hidden_names):
                if file.url not in seen and not self.objection(file.url):
                    seen.add(file.url)
                    yield file


@lru_cache(maxsize=64)
def _whole_bucket(bucket: str, exclude: tuple[str, ...]) -> Selection:
    return Selection(f"s3://{bucket}/", exclude)
