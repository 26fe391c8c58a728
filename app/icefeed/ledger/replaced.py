"""The versions whose latest entry says that other content took their place."""

from typing import Any

import numpy as np

from icefeed.ledger.keyset import Keys


class Replaced:
    def __init__(self) -> None:
        self._keys: set[bytes] = set()

    def update(self, keys: Keys, is_replaced: Any, batches: Any) -> None:
        """Entries in any order, but none older than those of an earlier call."""
        if not (self._keys or is_replaced.any()):
            return
        order = np.argsort(batches, kind="stable")
        for key, replaced in zip(_as_bytes(keys[order]), is_replaced[order].tolist(), strict=True):
            if replaced:
                self._keys.add(key)
            else:
                self._keys.discard(key)

    def contains(self, keys: Keys) -> list[bool]:
        if not self._keys:
            return [False] * len(keys)
        return [key in self._keys for key in _as_bytes(keys)]


def _as_bytes(keys: Keys) -> list[bytes]:
    return list(np.ascontiguousarray(keys).view("V16").ravel().tolist())
