"""The files and deliveries that have not loaded, and that nobody has dealt with yet."""

from collections.abc import Collection

from icefeed.config.settings import Settings
from icefeed.discovery.deliveries.grouping import natural_order
from icefeed.discovery.paths.folder import EXCLUDED, LITTER, OUTSIDE
from icefeed.feed.originals import look_at
from icefeed.feed.source import Source
from icefeed.ledger.entries import IS_LOST, Entry, is_one_of
from icefeed.ledger.keys import hash_key
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import HIDDEN_NAME, LATE, LOSSES
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

_IS_TROUBLE = is_one_of("outcome", Outcome.FAILED) | is_one_of("reason", *LOSSES) | IS_LOST
# A newer snapshot or a rename resolves a path without a word about it in the ledger.
_MOST_COUNTED_EACH_BATCH = 1000


class Trouble:
    """Finds and counts the unresolved paths in a job's ledger.

    A path is unresolved while the last file that came there has failed, was skipped or is lost.
    That ends when it loads, is excluded, is put aside, or a newer snapshot takes its place.
    """

    def __init__(self, settings: Settings, source: Source, ledger: Ledger) -> None:
        self.count: int | None = None
        """The number of unresolved paths, as of the last `look`. Any thread may read it."""
        self._settings = settings
        self._source = source
        self._ledger = ledger
        self._seen_batch = 0
        self._path_keys: set[bytes] = set()

    def unresolved(self, among: Collection[str] | None = None) -> list[Entry]:
        """Returns the last entry of each unresolved path, the oldest first."""
        entries = self._ledger.entries()
        urls = entries.paths_where(outcome=[Outcome.FAILED.value])
        urls |= entries.paths_where(reason=LOSSES)
        urls |= entries.paths_where(outcome=[Outcome.GONE.value], action=["reload"])
        if among is not None:
            urls.intersection_update(among)
        if not urls:
            return []
        recorded = entries.unreplaced_at(urls)
        loaded = {e.file.identity for e in recorded if e.result.outcome == Outcome.LOADED}
        recorded = [e for e in recorded if e.is_lost or e.result.outcome != Outcome.GONE]
        last = {entry.file.url: entry for entry in entries.in_order_of_arrival(recorded)}
        unresolved = [entry for entry in last.values() if self._is_unresolved(entry)]
        restored = self._restored_urls(loaded, {entry.file.url for entry in unresolved})
        unresolved = [entry for entry in unresolved if entry.file.url not in restored]
        return sorted(unresolved, key=lambda entry: (entry.batch, entry.file.url))

    def look(self) -> None:
        """Brings `count` up to date. It counts only if the new batches can have changed it."""
        if self._seen_batch == self._ledger.last_batch:
            return
        if self.count is None or self._may_have_changed():
            self._path_keys = {hash_key(entry.file.url) for entry in self.unresolved()}
            self.count = len(self._path_keys)
        self._seen_batch = self._ledger.last_batch

    def _may_have_changed(self) -> bool:
        """Whether the batches since the last look may have changed the count."""
        rows = self._ledger.entries().rows(after=self._seen_batch)
        is_few = 0 < len(self._path_keys) <= _MOST_COUNTED_EACH_BATCH
        is_touched = not self._path_keys.isdisjoint(rows["path_key"].to_pylist())
        return is_few or is_touched or bool(rows.filter(_IS_TROUBLE))

    def _is_unresolved(self, entry: Entry) -> bool:
        result = entry.result
        if not (result.outcome == Outcome.FAILED or result.reason in LOSSES or entry.is_lost):
            return False
        if self._is_excluded(entry.file):
            return False
        if result.reason == HIDDEN_NAME:  # Once it is renamed, it loads as another file.
            return not isinstance(look_at(entry.file, self._source.store), FileResult)
        return not self._is_superseded(entry)

    def _restored_urls(self, loaded: set[tuple[str, str]], urls: set[str]) -> set[str]:
        """Returns the URLs that hold a loaded version again. No batch tells of that."""
        restored = set()
        for url in urls.intersection(url for url, _ in loaded):
            present = look_at(SourceFile(url, 0, 0), self._source.store)
            if isinstance(present, SourceFile) and present.identity in loaded:
                restored.add(present.url)
        return restored

    def _is_excluded(self, file: SourceFile) -> bool:
        """Whether the present config no longer takes this file or delivery."""
        selection = self._source.selection
        if selection.layout and self._settings.source.delivery.has_folders:
            return not selection.layout.reaches(file.url)
        return selection.skip_reason(file.url, file.size) in (EXCLUDED, LITTER, OUTSIDE)

    def _is_superseded(self, entry: Entry) -> bool:
        """Whether a newer snapshot has landed in the place of the entry's."""
        delivery = self._settings.source.delivery
        newest = self._ledger.state.newest_in(delivery.layout)
        if newest is None or not self._settings.destination.takes_snapshots:
            return False
        if entry.result.reason == LATE:
            return newest.batch > entry.batch
        name = str(entry.file.modified_micros)
        if delivery.has_folders:
            name = entry.file.url.removeprefix(self._source.selection.root.rstrip("/")).strip("/")
        return natural_order(name) < natural_order(newest.name)
