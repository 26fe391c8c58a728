"""Finds the very content that an entry of the ledger was read from, to read it again."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from icefeed.feed.archive import PARALLEL_REQUESTS, Archive
from icefeed.feed.source import Source
from icefeed.formats.increments import can_grow
from icefeed.ledger.entries import Entry
from icefeed.ledger.increments import relatives
from icefeed.ledger.ledger import Ledger
from icefeed.storage.contents import Content
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store
from icefeed.worker.contents import Excerpt, Measurement, measure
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
    """Finds loaded content at its own path, in a source that has moved, or in the archives.

    The content of a file that has grown since is the start of a longer one.
    """

    def __init__(self, source: Source, ledger: Ledger, moved_to: Callable[[str], str]) -> None:
        self._store = source.store
        self._options = source.options
        self._ledger = ledger
        self.archive = Archive(source, ledger)
        self._moved_to = moved_to

    def find(self, entries: Sequence[Entry]) -> dict[SourceFile, SourceFile | Excerpt]:
        """Maps each entry's file to where its content is now, if it is anywhere."""
        found: dict[SourceFile, SourceFile | Excerpt] = {}
        # What was read up to its last whole line is less than its file had.
        whole = [entry for entry in entries if entry.result.checksum or not entry.file.content]
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            looks = zip(whole, pool.map(self._find_in_source, whole), strict=True)
            found |= {entry.file: present for entry, present in looks if present}
        found |= self.archive.copies([entry for entry in whole if entry.file not in found])
        return found | self._find_in_relatives([e for e in entries if e.file not in found])

    def begins(self, entry: Entry, content: Content) -> bool | None:
        """Whether the entry's content begins with this one. None if it is nowhere to be read."""
        copy = self.find([entry]).get(entry.file)
        if copy is None:
            return None
        file = copy.file if isinstance(copy, Excerpt) else copy
        measurement = self._measure(file, [content.size], unpacks=bool(content.key))
        return measurement.starts_with(content) if measurement else None

    def _find_in_source(self, entry: Entry) -> SourceFile | None:
        for present in self._present(entry.file.url):
            if has_content_of(entry, present, self._store):
                return present
        return None

    def _present(self, url: str) -> Iterator[SourceFile]:
        """Yields the file that is at this URL now, and at its place below a new source path."""
        for each_url in dict.fromkeys([url, self._moved_to(url)]):
            present = look_at(SourceFile(each_url, 0, 0), self._store)
            if isinstance(present, SourceFile):
                yield present

    def _find_in_relatives(self, entries: list[Entry]) -> dict[SourceFile, SourceFile | Excerpt]:
        """Finds content in the files that have grown from it, or that have it under a new name."""
        entries = [e for e in entries if e.content and (e.content.key or can_grow(self._options))]
        if not entries:
            return {}
        related = relatives(self._ledger.entries(), entries)
        # Only the ends of chains can have left the source.
        continued = {entry.continues for entry in related if entry.is_current}
        ends = [e for e in related if e.content and e.content.checksum not in continued]
        copies = self.archive.copies(ends)
        files_by_family: dict[bytes | str, list[SourceFile]] = defaultdict(list)
        for family, url in dict.fromkeys((_family(e), e.file.url) for e in reversed(related)):
            files_by_family[family] += self._present(url)
        for entry in ends:
            if entry.file in copies:
                files_by_family[_family(entry)].append(copies[entry.file])

        families = _families(related)
        wanted: dict[tuple[SourceFile, bool], dict[Entry, Content]] = defaultdict(dict)
        for entry in entries:
            assert entry.content
            for family in {_family(entry), *families.get(entry.content.checksum, ())}:
                unpacks = isinstance(family, bytes)
                for file in files_by_family[family]:
                    wanted[file, unpacks][entry] = entry.content

        found: dict[SourceFile, SourceFile | Excerpt] = {}
        for (file, unpacks), contents in wanted.items():
            contents = {e: content for e, content in contents.items() if e.file not in found}
            found |= self._find_in_file(file, contents, unpacks)
        return found

    def _find_in_file(
        self, file: SourceFile, contents: dict[Entry, Content], unpacks: bool
    ) -> dict[SourceFile, SourceFile | Excerpt]:
        """Returns the file's excerpt for each entry whose content it starts with."""
        sizes = [content.size for content in contents.values()]
        measurement = self._measure(file, sizes, unpacks=unpacks) if sizes else None
        if measurement is None:
            return {}
        found: dict[SourceFile, SourceFile | Excerpt] = {}
        for entry, content in contents.items():
            if measurement.can_grow and measurement.starts_with(content):
                found[entry.file] = Excerpt(file, content, unpacks, entry.result.checksum)
            elif has_content_of(entry, file, self._store):
                found[entry.file] = file
        return found

    def _measure(self, file: SourceFile, sizes: list[int], *, unpacks: bool) -> Measurement | None:
        try:
            return measure(self._store, file, self._options, sizes, unpacks=unpacks)
        except FILE_FAULTS:
            return None  # The caller reports the content as not found.


def _family(entry: Entry) -> bytes | str:
    """Returns what the entry shares with the others of its file: a content's key, or a path."""
    return entry.content.key if entry.content and entry.content.key else entry.file.url


def _families(entries: Sequence[Entry]) -> dict[str | None, set[bytes | str]]:
    """Returns for each content's checksum the families of the increments that continue it."""
    families = defaultdict(set)
    for entry in entries:
        families[entry.continues].add(_family(entry))
    return families
