"""A set of 128-bit hashes: the latest in memory, at 16 bytes each, and the rest in sorted files."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from icefeed.errors import IcefeedError

Keys = NDArray[np.uint64]
"""An array with a row for each key, and two columns: its high and its low half."""

_KEY_BYTES = 16
_PAGE_KEYS = 256
_PAGES_CHECKED_AT_ONCE = 256
_MERGED_AT_ONCE = 2**18
# A merge holds up its batch, for about a second for every ten million keys.
_LARGEST_RUN = 2**28


def keys_from_bytes(data: bytes | memoryview) -> Keys:
    return np.frombuffer(data, np.uint64).reshape(-1, 2)


def as_bytes(keys: Keys) -> list[bytes]:
    return list(np.ascontiguousarray(keys).view("V16").ravel().tolist())


def _between(keys: Keys, low: int, high: int) -> Keys:
    """Returns the keys whose high halves are in this range, which includes both ends."""
    return keys[(keys[:, 0] >= low) & (keys[:, 0] <= high)]


def _sorted(*parts: Keys) -> Keys:
    """Returns the keys of all the parts, sorted by their high halves."""
    keys = np.concatenate(parts)
    return keys[np.argsort(keys[:, 0], kind="stable")]


class DamagedIndex(IcefeedError):
    """A file of the index does not hold what was written to it."""

    def __init__(self, name: object) -> None:
        super().__init__(
            f"The ledger's index is damaged, in the file {name}. Start the job again: it then "
            "makes the index anew from the ledger."
        )


class Run:
    """A file of sorted keys that never changes.

    No key is believed unchecked. Opening compares the whole file with its checksum, and notes one
    for each page, with which every later read is compared. A mismatch raises DamagedIndex.
    """

    def __init__(self, file: BinaryIO, checksum: str) -> None:
        self.name = file.name
        self.checksum = checksum
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)
        self._page_bytes = _PAGE_KEYS * _KEY_BYTES
        self.count = os.fstat(self._descriptor).st_size // _KEY_BYTES
        pages = -(-self.count // _PAGE_KEYS)
        self._firsts = np.zeros(pages, np.uint64)
        """The first high half of each page."""
        self._page_checksums = np.zeros(pages, np.uint32)
        self._check_whole()

    @classmethod
    def merged(cls, file: BinaryIO, keys: Keys, runs: Sequence["Run"]) -> "Run":
        """Writes sorted keys and other runs into one, a part of the range at a time."""
        count = len(keys) + sum(run.count for run in runs)
        parts = count // _MERGED_AT_ONCE + 1
        digest = xxhash.xxh3_128()
        for part in range(parts):
            low = (part << 64) // parts
            high = ((part + 1) << 64) // parts - 1
            sources = (keys, *(run.around(low, high) for run in runs))
            merged = _sorted(*(_between(source, low, high) for source in sources))
            data = merged.tobytes()
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return cls(file, digest.hexdigest())

    def around(self, low: int, high: int) -> Keys:
        """Returns all keys of the pages that may hold high halves in this range."""
        ((first, end),) = self._spans(*np.array([[low], [high]], np.uint64))
        return keys_from_bytes(self._pages(first, end))

    def contains(self, keys: Keys) -> list[bool]:
        """Returns for each key whether it is in the file.

        It searches the pages' bytes. A match that spans two keys is as unlikely as a collision.
        """
        spans = self._spans(keys[:, 0], keys[:, 0])
        return [key in self._pages(*span) for key, span in zip(as_bytes(keys), spans, strict=True)]

    def _spans(self, lows: Keys, highs: Keys) -> list[list[int]]:
        """Returns for each range of high halves its first page and the page after its last."""
        firsts = np.maximum(np.searchsorted(self._firsts, lows) - 1, 0)
        ends = np.searchsorted(self._firsts, highs, "right")
        return list(np.column_stack([firsts, ends]).tolist())

    def _check_whole(self) -> None:
        """Checks the file against its checksum, and notes each page's first key and checksum."""
        digest = xxhash.xxh3_128()
        for first in range(0, len(self._firsts), _PAGES_CHECKED_AT_ONCE):
            end = first + _PAGES_CHECKED_AT_ONCE
            data = self._unchecked_pages(first, end)
            if len(data) % _KEY_BYTES:
                raise DamagedIndex(self.name)
            digest.update(data)
            self._firsts[first:end] = keys_from_bytes(data)[::_PAGE_KEYS, 0]
            self._page_checksums[first:end] = self._checksums(data)
        if digest.hexdigest() != self.checksum:
            raise DamagedIndex(self.name)

    def _pages(self, first: int, end: int) -> bytes:
        data = self._unchecked_pages(first, end)
        if self._checksums(data) != self._page_checksums[first:end].tolist():
            raise DamagedIndex(self.name)
        return data

    def _unchecked_pages(self, first: int, end: int) -> bytes:
        size = self._page_bytes
        return os.pread(self._descriptor, (end - first) * size, first * size)

    def _checksums(self, pages: bytes) -> list[int]:
        size = self._page_bytes
        starts = range(0, len(pages), size)
        return [xxhash.xxh32_intdigest(pages[start : start + size]) for start in starts]


class KeySet:
    """A set of keys that only grows. They stay in memory until `spill` moves them into runs."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._high = self._low = np.zeros(0, np.uint64)

    @property
    def in_memory(self) -> int:
        return len(self._high)

    def add(self, keys: Keys) -> None:
        if len(keys):
            keys = _sorted(keys)
            places = np.searchsorted(self._high, keys[:, 0])
            self._high = np.insert(self._high, places, keys[:, 0])
            self._low = np.insert(self._low, places, keys[:, 1])

    def spill(self, new_file: Callable[[], BinaryIO]) -> None:
        """Moves the keys from memory into a new run.

        The latest runs of about its size are merged into it, so that there are few to ask.
        """
        count = self.in_memory
        kept = list(self.runs)
        while kept and kept[-1].count <= min(2 * count, _LARGEST_RUN - count):
            count += kept.pop().count
        if count:
            keys = np.column_stack([self._high, self._low])
            self.runs = [*kept, Run.merged(new_file(), keys, self.runs[len(kept) :])]
            self._high = self._low = np.zeros(0, np.uint64)

    def contains(self, keys: Keys) -> Sequence[bool]:
        """Returns for each key whether it is in the set."""
        found = np.zeros(len(keys), dtype=bool)
        places = np.searchsorted(self._high, keys[:, 0])
        pending = np.arange(len(keys))
        while len(pending):  # More than once only for keys that share their high half.
            pending = pending[places[pending] < len(self._high)]
            pending = pending[self._high[places[pending]] == keys[pending, 0]]
            found[pending] = self._low[places[pending]] == keys[pending, 1]
            pending = pending[~found[pending]]
            places[pending] += 1
        for run in self.runs:
            found[~found] = run.contains(keys[~found])
        return list(found.tolist())
