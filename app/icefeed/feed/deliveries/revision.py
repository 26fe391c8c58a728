"""Compares a delivery, as it is now, with what has loaded of it."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from icefeed.config.settings import Settings
from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.discovery.paths.folder import is_in
from icefeed.feed.file_filter import FileFilter, repeat_row
from icefeed.feed.originals import has_content_of, look_at
from icefeed.feed.recorder import Recorder
from icefeed.feed.source import Source
from icefeed.ledger.entries import READ, Entry, is_one_of
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING, REPEATS, ROLLED_BACK
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


@dataclass
class Revision:
    """What has become of each part that has loaded, and which parts are new."""

    new: list[SourceFile] = field(default_factory=list)
    """The parts whose content has not loaded."""
    repeats: list[FileResult] = field(default_factory=list)
    """The ledger's rows for parts that were only touched, or have moved with the source."""
    present: list[Entry] = field(default_factory=list)
    """The entries of what has loaded under the names that its parts have now."""
    changed: list[Entry] = field(default_factory=list)
    """Those of `present` that other content has taken the place of."""
    withdrawn: list[Entry] = field(default_factory=list)
    """The entries of the parts that the producer has taken out of the delivery."""
    cleared: list[Entry] = field(default_factory=list)
    """The entries of parts that `after_load` may have taken, so they may still belong to it."""
    has_renamed_part: bool = False
    """Whether a new part has the content of a cleared one."""
    has_landed: bool = False
    """Whether the delivery has landed before, under any of the source's paths."""
    has_landed_here: bool = False
    """Whether it has landed under the source's present path."""
    was_existing: bool = False
    """Whether it was there before the job's first start, so an earlier job may have loaded it."""

    @property
    def is_unchanged(self) -> bool:
        """Whether no part is new, and none that has rows was withdrawn."""
        return not (self.new or any(map(holds_rows, self.withdrawn)))

    @property
    def may_repeat_rows(self) -> bool:
        """Whether its new parts may hold rows that have loaded, under this name or another."""
        # Spark writes part-00000 again under a name that differs only in a UUID.
        cleared = {_UUID.sub("", entry.file.name) for entry in self.cleared}
        has_rewritten_part = any(
            _UUID.search(part.name) and _UUID.sub("", part.name) in cleared for part in self.new
        )
        has_lost_part = self.has_renamed_part or any(map(holds_rows, self.withdrawn))
        return bool(self.changed) or has_lost_part or has_rewritten_part or self.was_existing


def holds_rows(entry: Entry) -> bool:
    """Whether a part that has loaded has rows in the table: it was neither empty nor undone."""
    return entry.result.outcome not in (Outcome.EMPTY, Outcome.UNDONE)


class Revisions:
    """Works out a delivery's `Revision` from the ledger and the source.

    Parts are compared by their place, which is their path below the source, since the source may
    have moved.
    """

    def __init__(
        self,
        settings: Settings,
        source: Source,
        ledger: Ledger,
        recorder: Recorder,
        file_filter: FileFilter,
    ) -> None:
        self._settings = settings
        self._source = source
        self._ledger = ledger
        self._recorder = recorder
        self._file_filter = file_filter
        self._root = source.selection.root.rstrip("/")

    def compare(self, delivery: Delivery, parts: Collection[SourceFile]) -> Revision:
        """Compares the delivery with what has loaded of it.

        `parts` are those that count: without what their writer has not committed.
        """
        recorded = self.recorded_at(delivery.url)
        landings = [entry for entry in recorded if entry.result.outcome == Outcome.DELIVERED]
        known = self._entries_of_all_parts(delivery, landings)
        may_be_skipped = not self._settings.source.file.include_existing and not landings
        revision = Revision(
            has_landed=bool(landings),
            has_landed_here=any(entry.file.url == delivery.url for entry in landings),
            was_existing=may_be_skipped and any(e.result.reason == EXISTING for e in known),
        )
        loaded = self._loaded_by_place(known, landings)
        for part in parts:
            versions = loaded.pop(self._place(part.url), [])
            self._add_part(revision, part, versions, known)
        for place, versions in loaded.items():
            self._add_missing_part(revision, delivery, self._root + place, versions)
        revision.has_renamed_part = self._has_content_of_any(revision.new, revision.cleared)
        return revision

    def recorded_at(self, url: str) -> list[Entry]:
        """Returns the entries at this place, under any of the source's paths, the oldest first."""
        entries = self._ledger.entries()
        return entries.in_order_of_arrival(entries.unreplaced_at(self._under_each_root([url])))

    def _has_content_of_any(self, parts: list[SourceFile], entries: list[Entry]) -> bool:
        sizes = {entry.file.size for entry in entries}
        checksums = {entry.result.checksum for entry in entries} - {None}
        store = self._source.store
        return any(part.size in sizes and store.checksum(part) in checksums for part in parts)

    def _add_part(
        self, revision: Revision, part: SourceFile, versions: list[Entry], known: list[Entry]
    ) -> None:
        """Notes whether a part is new, changed or only touched, given the versions that loaded."""
        revision.present += versions
        # What a rollback has removed loads if it is sent again.
        last = next((e for e in reversed(versions) if e.result.reason != ROLLED_BACK), None)
        if last and has_content_of(last, part, self._source.store):
            if self._ledger.index.new_if_listed([part]):
                revision.repeats.append(repeat_row(part, last))
            return
        if any(e.file.identity == part.identity and e.result.reason == EXISTING for e in known):
            return
        revision.new.append(part)
        if last and holds_rows(last):
            revision.changed.append(last)

    def _add_missing_part(
        self, revision: Revision, delivery: Delivery, url: str, versions: list[Entry]
    ) -> None:
        """Notes whether a part that has loaded, and is no longer one, was cleared or withdrawn.

        It has been withdrawn only if nothing else explains its absence.
        """
        if url in delivery.named_by_others:
            return
        is_optional = any(url in missing.places for missing in delivery.missing_optional)
        has_left_manifest = bool(self._settings.source.delivery.manifest) and not is_optional
        if url in delivery.cleared_sizes:
            revision.cleared += versions
        elif has_left_manifest or url in {part.url for part in delivery.parts}:
            revision.withdrawn += versions  # The manifest says so, or the writer's own log.
        elif isinstance(look_at(SourceFile(url, 0, 0), self._source.store), SourceFile):
            return  # It is still there, and the config excludes it.
        elif any(holds_rows(entry) and self._may_be_cleared(entry) for entry in versions):
            revision.cleared += versions
        else:
            revision.withdrawn += versions

    def _may_be_cleared(self, entry: Entry) -> bool:
        """Whether the time has come at which `after_load` may have taken the entry's file."""
        cleared_before_micros = self._recorder.state().cleared_before_micros
        if cleared_before_micros is None:
            return False
        # A reload records a version again, long after it may have been cleared.
        history = self._ledger.entries().history([entry.file.url])
        times = (e.recorded_micros for e in history if e.file.identity == entry.file.identity)
        # With no time to wait, it does not matter what the clock has done since.
        waits = self._ledger.state.cleared_after_seconds, self._settings.cleared_after_seconds
        return 0 in waits or min(times) <= cleared_before_micros

    def _loaded_by_place(self, known: list[Entry], landings: list[Entry]) -> dict[str, list[Entry]]:
        """Returns the versions that have loaded at each place, the oldest first."""
        entries = self._ledger.entries()
        loaded: dict[str, list[Entry]] = {}
        for entry in entries.in_order_of_arrival([e for e in known if e.is_current]):
            loaded.setdefault(self._place(entry.file.url), []).append(entry)
        batches = [entry.batch for entry in landings if entry.result.reason not in REPEATS]
        if self._settings.destination.takes_snapshots and batches:
            # A newer snapshot may have replaced its rows, and its content is known all the same.
            last_load = entries.rows_in_batches([max(batches)]).filter(is_one_of("outcome", *READ))
            for entry in entries.to_entries(last_load):
                loaded.setdefault(self._place(entry.file.url), [entry])
        return loaded

    def _entries_of_all_parts(self, delivery: Delivery, landings: list[Entry]) -> list[Entry]:
        """Returns the entries of all that it ever held, even before a move or before deliveries."""
        entries = self._ledger.entries()
        folders = self._under_each_root([delivery.url])

        def in_its_folders(urls: Collection[str]) -> set[str]:
            return {url for url in urls if any(is_in(url, folder) for folder in folders)}

        # The ledger may spell a name that is not ASCII in another way, so the search ends there.
        hint = self._place(delivery.url).encode("ascii", "replace").decode().partition("?")[0]
        urls = entries.matching_urls([hint], in_its_folders)
        urls.update(self._under_each_root(part.url for part in delivery.parts))
        urls.update(self._under_each_root(delivery.cleared_sizes))
        if self._settings.source.delivery.manifest:  # Its parts may be anywhere.
            urls |= entries.paths_read_in({entry.batch for entry in landings})
        return entries.latest_at(urls)

    def _roots(self) -> list[str]:
        return [self._root, *self._file_filter.former_roots()]

    def _under_each_root(self, urls: Iterable[str]) -> list[str]:
        """Returns the URLs as they are under the source's present path and each earlier one."""
        roots = self._roots()
        return [root + url[len(self._root) :] for url in urls for root in roots]

    def _place(self, url: str) -> str:
        """Returns the URL's path below the source, be that the present or an earlier one."""
        roots = [root for root in self._roots() if is_in(url, root)]
        return url[len(max(roots, key=len)) :] if roots else url
