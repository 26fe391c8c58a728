"""What the driver remembers of the ledger: enough to say whether a file is new."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.config.settings import Settings
from icefeed.ledger.keys import FileKeys, hash_keys
from icefeed.ledger.keyset import Keys, KeySet, Run, as_bytes
from icefeed.ledger.skips import (
    EXISTING,
    MOVED,
    OVERWRITTEN,
    SAME_CONTENT,
    SAME_NAME,
    UNCHANGED,
    UNCOMMITTED,
)
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import DENIED, Outcome

# The rows of these files are in the table, or are meant to stay out of it.
_HELD_OUTCOMES = (Outcome.LOADED, Outcome.ADOPTED, Outcome.REPLACED, Outcome.UNDONE)


@dataclass
class FileDecision:
    """What is to become of some new files."""

    load: list[SourceFile] = field(default_factory=list)
    skip: dict[SourceFile, str] = field(default_factory=dict)
    """Each file with the reason for which it is skipped."""
    later: list[SourceFile] = field(default_factory=list)
    """The files that wait for a later batch, as their fate depends on that of one in `load`."""
    replacing: list[SourceFile] = field(default_factory=list)
    """The files of `load` whose path has had other content."""


@dataclass
class Spilled:
    """All that is needed to restore an index, once its keys are in files."""

    runs: list[list[tuple[str, str]]]
    """For each set of keys, the path and the checksum of each of its files."""
    has_uncommitted: bool
    replaced: set[bytes]
    rewritten: dict[bytes, tuple[int, bytes]]


class Index:
    """The versions and paths that the ledger has, as hashes. Any thread may use it."""

    def __init__(
        self,
        filename_only: bool,
        on_overwrite: str,
        keeps_order: bool = False,
        by_content: bool = False,
    ) -> None:
        """Starts empty. With `keeps_order`, as in a merge, no file overtakes one that must wait.

        With `by_content`, a version that has loaded never comes back.
        """
        self._filename_only = filename_only
        self._on_overwrite = on_overwrite
        self._keeps_order = keeps_order
        self._by_content = by_content
        self.has_uncommitted = False
        """Whether any file was ever skipped because its writer had not committed it."""
        self._replaced = _ReplacedVersions()
        may_come_back = keeps_order and on_overwrite == "append" and not by_content
        self._rewritten = _RewrittenPaths() if may_come_back else None
        self._settled = KeySet()
        """The recorded versions that are in neither of the next two sets."""
        self._existing = KeySet()
        """The versions that were skipped as existing or as uncommitted."""
        self._denied = KeySet()
        """The versions that could not be read, as access was denied."""
        self._held = KeySet()
        """The paths, and any `_identities`, of the files whose rows the table holds."""
        self._sets = self._settled, self._existing, self._denied, self._held
        self._lock = threading.Lock()  # A backfill asks from a thread of its own.

    @classmethod
    def of(cls, settings: Settings) -> "Index":
        file = settings.source.file
        keeps_order = settings.destination.mode != "append"
        return cls(file.filename_only, file.on_overwrite, keeps_order, file.identity == "content")

    @property
    def kind(self) -> tuple[object, ...]:
        """The settings that decide which keys it holds. A cache fits only an index of its kind."""
        on_overwrite = "by content" if self._by_content else self._on_overwrite
        return self._filename_only, on_overwrite, self._keeps_order

    @property
    def in_memory(self) -> int:
        """The number of keys that its largest set has in memory."""
        return max(keys.in_memory for keys in self._sets)

    @property
    def has_entries(self) -> bool:
        return any(keys.in_memory or keys.runs for keys in self._sets)

    def spill(self, new_file: Callable[[], BinaryIO]) -> Spilled:
        """Moves the keys from memory into files, and returns what `restore` needs."""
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
        self.has_uncommitted = spilled.has_uncommitted
        self._replaced.keys = spilled.replaced
        if self._rewritten:
            self._rewritten.newest = spilled.rewritten

    def add(self, rows: pa.Table) -> None:
        """Takes in ledger rows of batches that have landed.

        They need their batch, outcome, reason, time and keys. No row may be older than those of an
        earlier call.
        """
        # A file that was gone may come back unchanged, and must then load.
        rows = rows.filter(pc.not_equal(rows["outcome"], Outcome.GONE.value))
        keys = FileKeys.stored(rows)
        versions = keys.file
        existing = _among(rows["reason"], EXISTING, UNCOMMITTED)
        denied = _among(rows["reason"], DENIED)
        held = _among(rows["outcome"], *_HELD_OUTCOMES) | _among(rows["reason"], MOVED)
        with self._lock:
            self.has_uncommitted |= _among(rows["reason"], UNCOMMITTED).any()
            self._note_rewritten(rows, keys)
            if self._on_overwrite == "replace":
                replaced = _among(rows["outcome"], Outcome.REPLACED)
                self._replaced.update(versions, replaced, rows["batch"].to_numpy())
                self._held.add(keys.path[_among(rows["outcome"], Outcome.EMPTY)])
            self._settled.add(versions[~existing & ~denied])
            self._existing.add(versions[existing])
            self._denied.add(versions[denied])
            # Paths are held under any settings, for `at_known_paths`.
            identities = {OVERWRITTEN: keys.path} | self._identities(keys)
            for identity in identities.values():
                self._held.add(identity[held])

    def new_if_listed(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns the files that a listing should offer for loading.

        A denied file is among them, since access may change.
        """
        return self._in_none(files, self._settled, self._existing)

    def new_if_announced(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns the files that a notification should offer for loading.

        A file that waited in the queue was loaded by no earlier job. So it is among them even if
        the backfill got there first, and skipped it as existing.
        """
        return self._in_none(files, self._settled)

    def not_denied_before(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns the files that the ledger has not already recorded as denied."""
        return self._in_none(files, self._denied)

    def at_known_paths(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns the files at whose path some version has loaded."""
        paths = hash_keys([file.url for file in files])
        with self._lock:
            return list(compress(files, self._held.contains(paths)))

    def new_among(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns the files that are new, each version once and in the order given.

        In a merge, a known version is new too if it follows a new one at its path: it is back.
        """
        distinct: dict[tuple[str, str], SourceFile] = {}
        for file in files:
            distinct.setdefault(file.identity, file)
        unknown = set(self.new_if_announced(list(distinct.values())))
        new_files = []
        new_urls = set()
        for file in distinct.values():
            if file in unknown or (self._rewritten and file.url in new_urls):
                new_urls.add(file.url)
                new_files.append(file)
        return new_files

    def returning(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Returns those of the new files that have come back: a merge has loaded them before."""
        if self._rewritten is None:
            return []
        with self._lock:
            return list(compress(files, self._settled.contains(FileKeys.of(files).file)))

    def choose(self, files: Sequence[SourceFile]) -> FileDecision:
        """Decides what becomes of those of the files that are new."""
        return self.by_path(self.new_among(files))

    def by_path(
        self,
        files: Sequence[SourceFile],
        grown: Collection[SourceFile] = (),
        waiting: Collection[SourceFile] = (),
    ) -> FileDecision:
        """Decides what becomes of new files, by what has loaded under their paths or names.

        The `grown` ones load whatever has, and the `waiting` ones are left for a later batch.
        """
        if self._on_overwrite == "replace":  # Without its id, an old version cannot be read.
            files = [replace(file, version_id=None) for file in files]
        identities = self._identities(FileKeys.of(files))
        with self._lock:
            held = {reason: self._held.contains(keys) for reason, keys in identities.items()}
        decision = FileDecision()
        taken: set[str] = set()
        for position, file in enumerate(files):
            identity = file.name if self._filename_only else file.url
            reason = next((reason for reason in held if held[reason][position]), None)
            replaces = reason == OVERWRITTEN and self._on_overwrite == "replace"
            if reason and not (replaces or file in grown or file in waiting):
                decision.skip[file] = reason
            elif identity in taken or file in waiting or (self._keeps_order and decision.later):
                decision.later.append(file)
            else:
                taken.add(identity)
                decision.load.append(file)
                if replaces:
                    decision.replacing.append(file)
        return decision

    def _note_rewritten(self, rows: pa.Table, keys: FileKeys) -> None:
        """Notes a merge's paths that have loaded again. `_held` must not have these rows yet."""
        if self._rewritten is None:
            return
        loaded = _among(rows["outcome"], Outcome.LOADED)
        micros = rows["modified_at"].cast(pa.int64()).fill_null(0).to_numpy()
        if loaded.any():
            paths = keys.path[loaded]
            is_known = self._held.contains(paths)
            self._rewritten.update(paths, keys.file[loaded], micros[loaded], is_known)
        # A version that has had its turn without loading must not seem to be back ever after.
        passed = _among(rows["outcome"], Outcome.EMPTY, Outcome.FAILED)
        passed = passed | _among(rows["reason"], UNCHANGED, SAME_CONTENT)
        self._rewritten.advance(keys.path[passed], keys.file[passed], micros[passed])

    def _in_none(self, files: Sequence[SourceFile], *sets: KeySet) -> list[SourceFile]:
        """Returns the files whose version is in none of the sets, or has come back."""
        paths = hash_keys([file.url for file in files])
        versions = paths ^ hash_keys([file.version for file in files])
        with self._lock:
            answers = [known.contains(versions) for known in sets]
            # Content that was replaced may come back, and is then the object's present one.
            if self._rewritten:
                back = self._rewritten.are_back(paths, versions, files)
            else:
                back = self._replaced.contains(versions)
        is_known = np.array(answers, bool).any(axis=0)
        return list(compress(files, (np.array(back, bool) | ~is_known).tolist()))

    def _identities(self, keys: FileKeys) -> dict[str, Keys]:
        """Returns the keys by which a file counts as loaded before, by the reason to skip it."""
        if self._on_overwrite == "append":
            return {SAME_NAME: keys.name ^ keys.version} if self._filename_only else {}
        if self._filename_only:
            return {OVERWRITTEN: keys.path, SAME_NAME: keys.name}
        return {OVERWRITTEN: keys.path}


class _ReplacedVersions:
    """Under `on_overwrite = replace`, the versions whose latest entry says `replaced`."""

    def __init__(self) -> None:
        self.keys: set[bytes] = set()

    def update(self, keys: Keys, is_replaced: Any, batches: Any) -> None:
        """Takes in entries in any order. None may be older than those of an earlier call."""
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


class _RewrittenPaths:
    """In a merge, the paths that have loaded in several versions, of which any may come back."""

    def __init__(self) -> None:
        self.newest: dict[bytes, tuple[int, bytes]] = {}
        """The time and the key of each such path's newest version."""

    def update(self, paths: Keys, versions: Keys, micros: Any, is_known: Sequence[bool]) -> None:
        """Takes in loaded versions. `is_known` says of each whether its path had loaded before."""
        _, path_of_row, counts = np.unique(paths[:, 0], return_inverse=True, return_counts=True)
        again = np.array(is_known, bool) | (counts[path_of_row] > 1)
        rows = zip(
            as_bytes(paths[again]), micros[again].tolist(), as_bytes(versions[again]), strict=True
        )
        for path, time, version in rows:
            if path not in self.newest or time >= self.newest[path][0]:
                self.newest[path] = time, version

    def advance(self, paths: Keys, versions: Keys, micros: Any) -> None:
        """Takes in versions that have not loaded. They count only at a path that is rewritten."""
        rows = zip(as_bytes(paths), micros.tolist(), as_bytes(versions), strict=True)
        for path, time, version in rows:
            if path in self.newest and time >= self.newest[path][0]:
                self.newest[path] = time, version

    def are_back(self, paths: Keys, versions: Keys, files: Sequence[SourceFile]) -> list[bool]:
        """Returns for each file whether it has been written over its path's newest version.

        An event that is merely delivered again has its old time, and so does not count.
        """
        back = []
        for path, version, file in zip(as_bytes(paths), as_bytes(versions), files, strict=True):
            newest_micros, newest_version = self.newest.get(path, (0, version))
            latest_micros = file.modified_micros
            if latest_micros % 10**6 == 0:  # A listing of S3 has whole seconds.
                latest_micros += 10**6
            back.append(version != newest_version and latest_micros > newest_micros)
        return back


def _among(column: pa.ChunkedArray, *values: str) -> Any:
    """Returns a NumPy mask of the rows that have one of these values."""
    return pc.is_in(column.cast(pa.string()), pa.array(map(str, values))).to_numpy()
