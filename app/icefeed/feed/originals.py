"""Finds the very content that an entry of the ledger was read from, to read it again."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from icefeed.feed.archive import PARALLEL_REQUESTS, Archive
from icefeed.ledger.entries import Entry
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store
from icefeed.worker.receipts import FILE_FAULTS, FileResult, unreadable_result


def has_content_of(entry: Entry, file: SourceFile, store: Store) -> bool:
    """Whether the file holds what the entry was read from, though it was touched or copied."""
    checksum = entry.result.checksum if entry.file.size == file.size else None
    # Two local files may well have one time and size, as when an archive was unpacked.
    version_is_proof = file.etag or file.url == entry.file.url or checksum is None
    if file.version == entry.file.version and version_is_proof:
        return True
    return checksum is not None and checksum == store.checksum(file)


def look_at(known: SourceFile, store: Store) -> SourceFile | FileResult:
    """Returns the file that is at this one's path now, or a result that says why there is none."""
    try:
        return store.describe(known.url)
    except FILE_FAULTS as fault:
        return unreadable_result(known, fault)


class Originals:
    """Finds loaded content at its own path, in a source that has moved, or in the archives."""

    def __init__(self, store: Store, archive: Archive, moved_to: Callable[[str], str]) -> None:
        self._store = store
        self._archive = archive
        self._moved_to = moved_to

    def find(self, entries: Sequence[Entry]) -> dict[SourceFile, SourceFile]:
        """Maps each entry's file to the file that has its content now, where there is any."""
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            looks = zip(entries, pool.map(self._find_in_source, entries), strict=True)
            in_source = {entry.file: present for entry, present in looks if present}
        others = [entry for entry in entries if entry.file not in in_source]
        return in_source | self._archive.copies(others)

    def _find_in_source(self, entry: Entry) -> SourceFile | None:
        for url in dict.fromkeys([entry.file.url, self._moved_to(entry.file.url)]):
            present = look_at(SourceFile(url, 0, 0), self._store)
            if isinstance(present, SourceFile) and has_content_of(entry, present, self._store):
                return present
        return None
