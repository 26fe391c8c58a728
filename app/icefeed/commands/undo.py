"""`undo`: removes the rows of named files, or puts failed ones aside. See also `rollback.py`."""

from collections.abc import Sequence

from icefeed.commands.named_files import NamedFiles, check_can_take_rows_back, prove_rows
from icefeed.discovery.paths.folder import is_in
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.report import Result
from icefeed.ledger.entries import READ, Entry
from icefeed.ledger.skips import PUT_ASIDE
from icefeed.logs import log
from icefeed.worker.receipts import Outcome


class Undoer:
    """Takes named files out of a feed, so that they stay out."""

    def __init__(self, feed: OpenFeed) -> None:
        self._feed = feed

    def undo(self, globs: Sequence[str], keeps_rows: bool) -> Result:
        """Removes the files' rows, and puts aside those that have failed or were skipped.

        With `keeps_rows`, it only does the latter.
        """
        return self._feed.correct(lambda: self._plan(globs, keeps_rows))

    def _plan(self, globs: Sequence[str], keeps_rows: bool) -> Plan:
        named = NamedFiles(self._feed, globs)
        unresolved = self._feed.trouble.unresolved(named.urls)
        loaded = [entry for entry in named.amendable if entry.result.outcome in READ]
        put_aside = [entry.amended_to(Outcome.SKIPPED, PUT_ASIDE) for entry in unresolved]

        if keeps_rows or (unresolved and self._are_earlier_versions(loaded, unresolved)):
            if not named.recorded:
                raise named.no_such_file()
            if loaded and not keeps_rows:
                log.warning(
                    "Only what has not loaded is put aside. The earlier rows of %s stay; to "
                    "remove them too, run this command again.",
                    loaded[0].file.url,
                )
            return Plan("undo", lambda _: Outcomes(put_aside, put_aside))

        if named.amendable or not named.recorded:
            check_can_take_rows_back("undo", self._feed.settings.destination)
        was_put_aside = any(entry.result.reason == PUT_ASIDE for entry in named.recorded)
        if not (named.amendable or was_put_aside):
            raise named.no_such_file()
        rows = [entry.amended_to(Outcome.UNDONE) for entry in loaded] + put_aside
        removal = prove_rows(self._feed, named.amendable).removal({})
        return Plan("undo", lambda _: Outcomes(rows, rows), removal=removal)

    def _are_earlier_versions(self, loaded: list[Entry], unresolved: list[Entry]) -> bool:
        """Whether each loaded entry is an earlier version of an unresolved file or delivery."""
        urls = {entry.file.url for entry in unresolved}
        if not self._feed.settings.source.delivery.has_folders:
            return all(entry.file.url in urls for entry in loaded)
        folders = {url.rpartition("/")[0] for url in urls}
        return all(any(is_in(entry.file.url, folder) for folder in folders) for entry in loaded)
