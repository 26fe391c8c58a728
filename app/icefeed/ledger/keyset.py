"""A set of 128-bit hashes: the latest in memory, at 16 bytes each, and the rest in sorted files."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
"""Two columns: the high and the low half."""

_KEY_BYTES = 16
_PAGE_KEYS = 256
_MERGED_AT_ONCE = 2**18
# A merge holds up its batch, for about a second for every ten million keys.
_LARGEST_RUN = 2**28


def keys_from_bytes(data: bytes | memoryview) -> Keys:
    return np.frombuffer(data, np.uint64).reshape(-1, 2)


def _sorted(*parts: Keys) -> Keys:
    keys = np.concatenate(parts)
    return keys[np.argsort(keys[:, 0], kind="stable")]


class Run:
    """A file that never changes: sorted keys, and then the first high half of each page."""

    def __init__(self, file: BinaryIO, count: int) -> None:
        self.name, self.count = file.name, count
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)
        pages = -(-count // _PAGE_KEYS)
        self._firsts = np.frombuffer(self._bytes(count * _KEY_BYTES, pages * 8), np.uint64)

    @classmethod
    def merged(cls, file: BinaryIO, keys: Keys, runs: Sequence["Run"]) -> "Run":
        """Of sorted keys and other runs, a part of the range at a time."""
        count = len(keys) + sum(run.count for run in runs)
        parts, firsts, written = count // _MERGED_AT_ONCE + 1, [], 0
        for part in range(parts):
            low, high = (part << 64) // parts, ((part + 1) << 64) // parts - 1
            found = (keys, *(run.around(low, high) for run in runs))
            merged = _sorted(*(one[(one[:, 0] >= low) & (one[:, 0] <= high)] for one in found))
            firsts.append(merged[-written % _PAGE_KEYS :: _PAGE_KEYS, 0].copy())
            written += file.write(merged.tobytes()) // _KEY_BYTES
        file.write(np.concatenate(firsts).tobytes())
        file.flush()
        os.fsync(file.fileno())
        return cls(file, count)

    def around(self, low: int, high: int) -> Keys:
        """The pages that may hold these high halves."""
        ((start, size),) = self._spans(*np.array([[low], [high]], np.uint64))
        return keys_from_bytes(self._bytes(start, size))

    def contains(self, keys: Keys) -> list[bool]:
        """A match across two keys is as unlikely as one of two hashes."""
        spans = self._spans(keys[:, 0], keys[:, 0])
        return [key in self._bytes(*at) for key, at in zip(as_bytes(keys), spans, strict=True)]

    def _spans(self, lows: Keys, highs: Keys) -> list[list[int]]:
        starts = np.maximum(np.searchsorted(self._firsts, lows) - 1, 0) * _PAGE_KEYS
        ends = np.minimum(np.searchsorted(self._firsts, highs, "right") * _PAGE_KEYS, self.count)
        return list((np.column_stack([starts, ends - starts]) * _KEY_BYTES).tolist())

    def _bytes(self, start: int, size: int) -> bytes:
        if len(data := os.pread(self._descriptor, size, start)) < size:
            raise OSError(f"{self.name} is cut off")
        return data


class KeySet:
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
        """Runs of about one size are merged, so that there are few to ask."""
        count, kept = self.in_memory, list(self.runs)
        while kept and kept[-1].count <= min(2 * count, _LARGEST_RUN - count):
            count += kept.pop().count
        if count:
            keys = np.column_stack([self._high, self._low])
            self.runs = [*kept, Run.merged(new_file(), keys, self.runs[len(kept) :])]
            self._high = self._low = np.zeros(0, np.uint64)

    def contains(self, keys: Keys) -> Sequence[bool]:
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


def as_bytes(keys: Keys) -> list[bytes]:
    return list(np.ascontiguousarray(keys).view("V16").ravel().tolist())
