"""Finds the very content that an entry of the ledger was read from, to read it again."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from icefeed.feed.archive import PARALLEL_REQUESTS, Archive
from icefeed.ledger.entries import Entry
from icefeed.staging.receipts import FILE_FAULTS, FileResult, result_of
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store


def has_content_of(entry: Entry, file: SourceFile, store: Store) -> bool:
    """Whether the file holds what the entry was read from, though it was touched or copied."""
    if file.version == entry.file.version:
        return True
    checksum = entry.result.checksum if entry.file.size == file.size else None
    return checksum is not None and checksum == store.checksum(file)


def look_at(known: SourceFile, store: Store) -> SourceFile | FileResult:
    """What is at the file's path now, or why there is nothing to read."""
    try:
        return store.describe(known.url)
    except FILE_FAULTS as fault:
        return result_of(known, fault)


def originals(
    entries: Sequence[Entry], store: Store, archive: Archive
) -> dict[SourceFile, SourceFile]:
    """Where each entry's content is now, if it is in the source or in an archive."""

    def in_source(entry: Entry) -> SourceFile | None:
        present = look_at(entry.file, store)
        if isinstance(present, SourceFile) and has_content_of(entry, present, store):
            return present
        return None

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        looks = zip(entries, pool.map(in_source, entries), strict=True)
        found = {entry.file: present for entry, present in looks if present}
    return found | archive.copies([entry for entry in entries if entry.file not in found])
