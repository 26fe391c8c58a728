"""A set of 128-bit keys at 16 bytes each, where a Python set would take about 100."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
"""Two columns: the high and the low half."""

# Merging copies the whole set, so recent keys wait in a small one of their own.
_MOST_RECENT = 100_000
_RECENT_SHARE = 16
_MOVED_AT_ONCE = 65_536


def keys_from_bytes(data: bytes | memoryview) -> Keys:
    return np.frombuffer(data, np.uint64).reshape(-1, 2)


class _Sorted:
    def __init__(self, keys: Keys) -> None:
        order = np.argsort(keys[:, 0])
        self.high, self.low = keys[order, 0], keys[order, 1]

    def merge(self, other: "_Sorted") -> None:
        """In place and from the end, since a copy would double the memory for a moment."""
        places, size = np.searchsorted(self.high, other.high), len(self.high)
        for own, new in ((self.high, other.high), (self.low, other.low)):
            own.resize(size + len(new), refcheck=False)
            last = len(new)
            for start in reversed(range(0, size + 1, _MOVED_AT_ONCE)):
                stop, first = min(start + _MOVED_AT_ONCE, size), np.searchsorted(places, start)
                merged = np.insert(own[start:stop], places[first:last] - start, new[first:last])
                own[start + first : stop + last] = merged
                last = int(first)

    def contains(self, keys: Keys) -> NDArray[np.bool_]:
        found = np.zeros(len(keys), dtype=bool)
        places = np.searchsorted(self.high, keys[:, 0])
        pending = np.arange(len(keys))
        while len(pending):  # More than once only for keys that share their high half.
            pending = pending[places[pending] < len(self.high)]
            pending = pending[self.high[places[pending]] == keys[pending, 0]]
            found[pending] = self.low[places[pending]] == keys[pending, 1]
            pending = pending[~found[pending]]
            places[pending] += 1
        return found


class KeySet:
    def __init__(self) -> None:
        self._settled = _Sorted(keys_from_bytes(b""))
        self._recent = _Sorted(keys_from_bytes(b""))

    def add(self, keys: Keys) -> None:
        if not len(keys):
            return
        self._recent.merge(_Sorted(keys))
        if len(self._recent.high) > max(_MOST_RECENT, len(self._settled.high) // _RECENT_SHARE):
            self._settled.merge(self._recent)
            self._recent = _Sorted(keys_from_bytes(b""))

    def contains(self, keys: Keys) -> Sequence[bool]:
        return list((self._settled.contains(keys) | self._recent.contains(keys)).tolist())
