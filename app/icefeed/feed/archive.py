"""Moves loaded files, and finds them again. Nothing in an archive is ever overwritten."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from icefeed import hooks
from icefeed.config.schemes import cloud_of
from icefeed.discovery.folder import is_in
from icefeed.errors import FileGone, IcefeedError
from icefeed.ledger.entries import Entry
from icefeed.ledger.keys import key_of
from icefeed.ledger.ledger import Ledger
from icefeed.storage.files import SourceFile, local_path
from icefeed.storage.store import Store

PARALLEL_REQUESTS = 32


class Archive:
    """The ledger names the folders. A copy's place in them follows from its entry."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger

    @property
    def folders(self) -> list[str]:
        return sorted({to for _, to in self._ledger.state.archives})

    def move(self, entry: Entry, base: str, to: str) -> None:
        """Safe to repeat. Raises FileGone if the source no longer has this version."""
        file, places = entry.file, _places(entry, base, to)
        for url in places:
            if (copy := self._at(url)) is None:
                self._store.copy(file, url)
                hooks.reach("after_copy")
                copy = self._at(url)
            if copy and self._is_same(entry, copy):
                self._store.remove(file)
                return
        raise IcefeedError(
            f"{places[-1]} is not a true copy of {file.url}. Move it out of the way."
        )

    def copies(self, entries: Sequence[Entry]) -> dict[SourceFile, SourceFile]:
        """Of those that have one."""

        def find(entry: Entry) -> SourceFile | None:
            there = filter(None, map(self._at, self._all_places(entry)))
            if entry.result.checksum is None:  # Then the name tells the version.
                return next((copy for copy in there if copy.size == entry.file.size), None)
            return next((copy for copy in there if self._is_same(entry, copy)), None)

        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            found = list(pool.map(find, entries))
        return {entry.file: copy for entry, copy in zip(entries, found, strict=True) if copy}

    def listed(self, entries: Sequence[Entry]) -> set[SourceFile]:
        """Those that have a copy by its name and size, which takes no request for each."""
        sizes = {
            file.url: file.size
            for folder in self.folders
            if cloud_of(folder) or os.path.isdir(local_path(folder))
            for file in self._store.list(folder, lambda _folder: True)
        }
        return {e.file for e in entries if e.file.size in map(sizes.get, self._all_places(e))}

    def _all_places(self, entry: Entry) -> list[str]:
        return [url for pair in self._ledger.state.archives for url in _places(entry, *pair)]

    def _at(self, url: str) -> SourceFile | None:
        with suppress(FileGone):
            return self._store.describe(url)
        return None

    def _is_same(self, entry: Entry, copy: SourceFile) -> bool:
        file = entry.file
        if copy.size != file.size:
            return False
        if not file.size or (file.etag and copy.etag == file.etag):
            return True
        checksum = entry.result.checksum or self._store.checksum(file)
        return checksum is not None and self._store.checksum(copy) == checksum


def _places(entry: Entry, base: str, to: str) -> list[str]:
    """Its own path, if the ledger can tell it from other content there; then with its version."""
    file = entry.file
    below = file.url[len(base) :] if is_in(file.url, base) else file.url.partition("://")[2]
    folder, _, name = f"{to}/{below.lstrip('/') or file.name}".rpartition("/")
    stem, dot, extensions = name.partition(".")
    version = key_of(file.version).hex()[:12]
    is_told = entry.result.checksum is not None or not file.size
    return [*[f"{folder}/{name}"] * is_told, f"{folder}/{stem}~{version}{dot}{extensions}"]
