"""Versions that other content has followed at their path, and that may come back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from icefeed.ledger.keyset import Keys, as_bytes
from icefeed.storage.files import SourceFile


class Replaced:
    """Under `replace`: those whose latest entry says so."""

    def __init__(self) -> None:
        self.keys: set[bytes] = set()

    def update(self, keys: Keys, is_replaced: Any, batches: Any) -> None:
        """Entries in any order, but none older than those of an earlier call."""
        if not (self.keys or is_replaced.any()):
            return
        order = np.argsort(batches, kind="stable")
        for key, replaced in zip(as_bytes(keys[order]), is_replaced[order].tolist(), strict=True):
            if replaced:
                self.keys.add(key)
            else:
                self.keys.discard(key)

    def contains(self, keys: Keys) -> list[bool]:
        if not self.keys:
            return [False] * len(keys)
        return [key in self.keys for key in as_bytes(keys)]


class Rewritten:
    """In a merge: the newest version of each path that has had several, and its time."""

    def __init__(self) -> None:
        self.newest: dict[bytes, tuple[int, bytes]] = {}

    def update(self, paths: Keys, versions: Keys, micros: Any, is_known: Sequence[bool]) -> None:
        _, path_of_row, counts = np.unique(paths[:, 0], return_inverse=True, return_counts=True)
        again = np.array(is_known, bool) | (counts[path_of_row] > 1)
        rows = zip(
            as_bytes(paths[again]), micros[again].tolist(), as_bytes(versions[again]), strict=True
        )
        for path, time, version in rows:
            if time >= self.newest.get(path, (time,))[0]:
                self.newest[path] = time, version

    def are_back(self, paths: Keys, versions: Keys, files: Sequence[SourceFile]) -> list[bool]:
        """An event that is merely delivered again has its old time."""
        back = []
        for path, version, file in zip(as_bytes(paths), as_bytes(versions), files, strict=True):
            time, newest = self.newest.get(path, (0, version))
            # A listing of S3 has whole seconds.
            latest = file.modified_micros + (0 if file.modified_micros % 10**6 else 10**6)
            back.append(version != newest and latest > time)
        return back
