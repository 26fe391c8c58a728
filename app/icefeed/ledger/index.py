"""What the driver remembers of the ledger: enough to say whether a file is new."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.config.settings import Settings
from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import Keys, KeySet, Run
from icefeed.ledger.replaced import Replaced, Rewritten
from icefeed.ledger.skips import EXISTING, MOVED, OVERWRITTEN, SAME_NAME, UNCOMMITTED
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import DENIED, Outcome

# The rows of these files are in the table, or are meant to stay out of it.
_HELD_OUTCOMES = (Outcome.LOADED, Outcome.ADOPTED, Outcome.REPLACED, Outcome.UNDONE)


@dataclass
class FileDecision:
    """What is to become of some new files."""

    load: list[SourceFile] = field(default_factory=list)
    skip: dict[SourceFile, str] = field(default_factory=dict)
    later: list[SourceFile] = field(default_factory=list)
    """Their fate depends on that of a file in `load`."""
    replacing: list[SourceFile] = field(default_factory=list)
    """Those of `load` whose path has had other content."""


@dataclass
class Spilled:
    """All of an index."""

    runs: list[list[tuple[str, str]]]
    """Of each set: its files, each with its checksum."""
    has_uncommitted: bool
    replaced: set[bytes]
    rewritten: dict[bytes, tuple[int, bytes]]


class Index:
    """The versions and paths that the ledger has, as hashes. For any thread."""

    def __init__(self, filename_only: bool, on_overwrite: str, keeps_order: bool = False) -> None:
        """With `keeps_order`, no file overtakes one that has to wait."""
        self._filename_only = filename_only
        self._on_overwrite = on_overwrite
        self._keeps_order = keeps_order
        self.has_uncommitted = False
        self._replaced = Replaced()
        self._rewritten = Rewritten() if keeps_order and on_overwrite == "append" else None
        self._settled = KeySet()
        self._existing = KeySet()
        self._denied = KeySet()
        self._held = KeySet()
        self._sets = self._settled, self._existing, self._denied, self._held
        self._lock = threading.Lock()  # A backfill asks from a thread of its own.

    @classmethod
    def of(cls, settings: Settings) -> "Index":
        file = settings.source.file
        return cls(file.filename_only, file.on_overwrite, settings.destination.mode != "append")

    @property
    def kind(self) -> tuple[object, ...]:
        """What decides which keys it holds."""
        return self._filename_only, self._on_overwrite, self._keeps_order

    @property
    def in_memory(self) -> int:
        return max(keys.in_memory for keys in self._sets)

    @property
    def has_entries(self) -> bool:
        return any(keys.in_memory or keys.runs for keys in self._sets)

    def spill(self, new_file: Callable[[], BinaryIO]) -> Spilled:
        with self._lock:
            for keys in self._sets:
                keys.spill(new_file)
            return Spilled(
                runs=[[(str(run.name), run.checksum) for run in keys.runs] for keys in self._sets],
                has_uncommitted=bool(self.has_uncommitted),
                replaced=self._replaced.keys,
                rewritten=self._rewritten.newest if self._rewritten else {},
            )

    def restore(self, spilled: Spilled) -> None:
        """Fills a new index. If it raises OSError or DamagedIndex, the index is still new."""
        opened = [
            [Run(open(name, "rb"), checksum) for name, checksum in runs]  # noqa: SIM115
            for runs in spilled.runs
        ]
        for keys, runs in zip(self._sets, opened, strict=True):
            keys.runs = runs
        self.has_uncommitted, self._replaced.keys = spilled.has_uncommitted, spilled.replaced
        if self._rewritten:
            self._rewritten.newest = spilled.rewritten

    def add(self, rows: pa.Table) -> None:
        """`rows` are ledger rows of batches that landed: their batch, outcome, time and keys.
        None may be older than those of an earlier call."""
        # A file that was gone may come back unchanged, and must then load.
        rows = rows.filter(pc.not_equal(rows["outcome"], Outcome.GONE.value))
        keys = FileKeys.stored(rows)
        versions = keys.file
        existing = _among(rows["reason"], EXISTING, UNCOMMITTED)
        denied = _among(rows["reason"], DENIED)
        held = _among(rows["outcome"], *_HELD_OUTCOMES) | _among(rows["reason"], MOVED)
        with self._lock:
            self.has_uncommitted |= _among(rows["reason"], UNCOMMITTED).any()
            if self._rewritten and (loaded := _among(rows["outcome"], Outcome.LOADED)).any():
                paths, times = keys.path[loaded], rows["modified_at"].cast(pa.int64()).to_numpy()
                self._rewritten.update(
                    paths, versions[loaded], times[loaded], self._held.contains(paths)
                )
            if self._on_overwrite == "replace":
                replaced = _among(rows["outcome"], Outcome.REPLACED)
                self._replaced.update(versions, replaced, rows["batch"].to_numpy())
                self._held.add(keys.path[_among(rows["outcome"], Outcome.EMPTY)])
            self._settled.add(versions[~existing & ~denied])
            self._existing.add(versions[existing])
            self._denied.add(versions[denied])
            for identity in ({OVERWRITTEN: keys.path} | self._identities(keys)).values():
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

    def at_known_paths(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Those at whose path some version has loaded."""
        with self._lock:
            return list(compress(files, self._held.contains(FileKeys.of(files).path)))

    def new_among(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Each once. In a merge, content that follows other content at its path may be back."""
        distinct: dict[tuple[str, str], SourceFile] = {}
        for file in files:
            distinct.setdefault(file.identity, file)
        new, paths, found = set(self.unsettled(list(distinct.values()))), set(), []
        for file in distinct.values():
            if file in new or (self._rewritten and file.url in paths):
                paths.add(file.url)
                found.append(file)
        return found

    def returning(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Of new files, those that a merge has loaded before."""
        if self._rewritten is None:
            return []
        with self._lock:
            return list(compress(files, self._settled.contains(FileKeys.of(files).file)))

    def choose(self, files: Sequence[SourceFile]) -> FileDecision:
        return self.by_path(self.new_among(files))

    def by_path(self, files: Sequence[SourceFile]) -> FileDecision:
        """What other content under their paths or names means for files that are not loaded."""
        if self._on_overwrite == "replace":  # Without its id, an old version cannot be read.
            files = [replace(file, version_id=None) for file in files]
        identities = self._identities(FileKeys.of(files))
        with self._lock:
            held = {reason: self._held.contains(keys) for reason, keys in identities.items()}
        choice = FileDecision()
        taken: set[str] = set()
        for position, file in enumerate(files):
            identity = file.name if self._filename_only else file.url
            reason = next((reason for reason in held if held[reason][position]), None)
            replaces = reason == OVERWRITTEN and self._on_overwrite == "replace"
            if reason and not replaces:
                choice.skip[file] = reason
            elif identity in taken or (self._keeps_order and choice.later):
                choice.later.append(file)
            else:
                taken.add(identity)
                choice.load.append(file)
                choice.replacing += [file] * replaces
        return choice

    def _in_none(self, files: Sequence[SourceFile], *sets: KeySet) -> list[SourceFile]:
        keys = FileKeys.of(files)
        versions = keys.file
        with self._lock:
            answers = [known.contains(versions) for known in sets]
            # Content that was replaced may come back, and is then the object's present one.
            back = (
                self._rewritten.are_back(keys.path, versions, files)
                if self._rewritten
                else self._replaced.contains(versions)
            )
        return [
            file
            for file, is_back, *found in zip(files, back, *answers, strict=True)
            if is_back or not any(found)
        ]

    def _identities(self, keys: FileKeys) -> dict[str, Keys]:
        """What makes a file one that was loaded before, by the reason given for skipping it."""
        if self._on_overwrite == "append":
            return {SAME_NAME: keys.name ^ keys.version} if self._filename_only else {}
        return {OVERWRITTEN: keys.path} | ({SAME_NAME: keys.name} if self._filename_only else {})


def _among(column: pa.ChunkedArray, *values: str) -> Any:
    return pc.is_in(column.cast(pa.string()), pa.array(map(str, values))).to_numpy()
