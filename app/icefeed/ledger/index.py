"""What the driver remembers of the ledger: enough to say whether a file is new."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import Keys, KeySet
from icefeed.staging.receipts import DENIED, Outcome
from icefeed.storage.files import SourceFile

EXISTING = "existing"
OVERWRITTEN = "overwritten"
SAME_NAME = "same_name"

# The rows of these files are in the table, or are meant to stay out of it.
_HELD_OUTCOMES = (Outcome.LOADED, "adopted", "replaced", "undone")


@dataclass
class Choice:
    load: list[SourceFile] = field(default_factory=list)
    skip: dict[SourceFile, str] = field(default_factory=dict)
    later: list[SourceFile] = field(default_factory=list)
    """Their fate depends on that of a file in `load`."""


class Index:
    def __init__(self, filename_only: bool, append_overwrites: bool) -> None:
        self._filename_only = filename_only
        self._append_overwrites = append_overwrites
        self._settled = KeySet()
        self._existing = KeySet()
        self._denied = KeySet()
        self._held = KeySet()
        self._lock = threading.Lock()  # A backfill asks from a thread of its own.

    def add(self, rows: pa.Table) -> None:
        """`rows` are ledger rows of batches that landed: their outcome and keys."""
        # A file that was gone may come back unchanged, and must then load.
        rows = rows.filter(pc.field("outcome") != Outcome.GONE.value)
        keys = FileKeys.stored(rows)
        existing, denied = _among(rows["reason"], EXISTING), _among(rows["reason"], DENIED)
        held = _among(rows["outcome"], *_HELD_OUTCOMES)
        with self._lock:
            self._settled.add(keys.file[~existing & ~denied])
            self._existing.add(keys.file[existing])
            self._denied.add(keys.file[denied])
            for identity in self._identities(keys).values():
                self._held.add(identity[held])

    def unrecorded(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Those that a listing should offer. A denied file is tried again: access may change."""
        return self._in_none(files, self._settled, self._existing)

    def unsettled(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Those that a notification should offer. One that waited in the queue was loaded by no
        earlier job, even if the backfill got there first and skipped its file as existing."""
        return self._in_none(files, self._settled)

    def not_denied_before(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        return self._in_none(files, self._denied)

    def choose(self, files: Sequence[SourceFile]) -> Choice:
        distinct: dict[tuple[str, str], SourceFile] = {}
        for file in files:
            distinct.setdefault(file.identity, file)
        files = self.unsettled(list(distinct.values()))
        identities = self._identities(FileKeys.of(files))
        held = {reason: self._held.contains(keys) for reason, keys in identities.items()}
        choice = Choice()
        taken: set[str] = set()
        for position, file in enumerate(files):
            identity = file.name if self._filename_only else file.url
            if reason := next((reason for reason in held if held[reason][position]), None):
                choice.skip[file] = reason
            elif identity in taken:
                choice.later.append(file)
            else:
                taken.add(identity)
                choice.load.append(file)
        return choice

    def _in_none(self, files: Sequence[SourceFile], *sets: KeySet) -> list[SourceFile]:
        keys = FileKeys.of(files).file
        with self._lock:
            answers = [known.contains(keys) for known in sets]
        return [file for file, *found in zip(files, *answers, strict=True) if not any(found)]

    def _identities(self, keys: FileKeys) -> dict[str, Keys]:
        """What makes a file one that was loaded before, by the reason given for skipping it."""
        if self._append_overwrites:
            return {SAME_NAME: keys.name ^ keys.version} if self._filename_only else {}
        return {OVERWRITTEN: keys.path} | ({SAME_NAME: keys.name} if self._filename_only else {})


def _among(column: pa.ChunkedArray, *values: str) -> Any:
    return pc.is_in(column.cast(pa.string()), pa.array(map(str, values))).to_numpy()
