"""Keeps a large index on the driver's disk, so that a restart need read only the latest batches.

The ledger stays the only truth: a cache that is missing, damaged or does not fit it is made again.
"""

import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError

from icefeed.errors import IcefeedError
from icefeed.ledger.index import Index, Spilled
from icefeed.ledger.keys import hash_key
from icefeed.ledger.keyset import DamagedIndex
from icefeed.logs import log
from icefeed.storage.files import cache_folder

MOST_IN_MEMORY = 250_000
"""When one set of the index has this many keys in memory, the index is spilled to disk."""
_LAYOUT = 1


class SavedIndex(BaseModel):
    """An index as of one batch, with the void batches before it."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    batch: int
    attempt: str
    """Tells this batch from one that took its number after a rollback of the ledger."""
    void: set[int]
    index: Spilled


class _Sealed(BaseModel):
    """What `index.json` holds: the JSON of a `SavedIndex`, and its checksum."""

    content: str
    checksum: str


def _write(saved: SavedIndex, file: BinaryIO) -> None:
    content = saved.model_dump_json()
    sealed = _Sealed(content=content, checksum=xxhash.xxh3_128_hexdigest(content.encode()))
    file.write(sealed.model_dump_json().encode())


def _read(path: Path) -> SavedIndex:
    sealed = _Sealed.model_validate_json(path.read_bytes())
    if xxhash.xxh3_128_hexdigest(sealed.content.encode()) != sealed.checksum:
        raise DamagedIndex(path)
    return SavedIndex.model_validate_json(sealed.content)


class IndexCache:
    """Bounds an index's memory by spilling it into files, and keeps those for the next start."""

    def __init__(self, index: Index, ledger_uuid: str, job: str) -> None:
        self._index = index
        name = hash_key(repr((_LAYOUT, ledger_uuid, job, index.kind))).hex()
        self._folder = cache_folder() / "index" / name
        self._keeps_files = True
        """If not, the index spills into temporary files, and nothing is saved."""
        self._has_unsaved_spill = False

    def load(self, last_batch: int, attempt_of: Callable[[int], str]) -> SavedIndex | None:
        """Fills an empty index from the cache, and returns what was saved, or None if it did not.

        The cache fits the ledger only if `attempt_of` gives the saved attempt for the saved batch.
        """
        path = self._folder / "index.json"
        if self._index.has_entries or not path.is_file():
            return None
        try:
            saved = _read(path)
            if saved.batch > last_batch or attempt_of(saved.batch) != saved.attempt:
                return None
            self._index.restore(saved.index)
        except (DamagedIndex, ValidationError):
            log.info(
                "The whole ledger is read, as its index in %s is damaged or from another release.",
                self._folder,
            )
            return None
        except OSError as error:
            log.info("The whole ledger is read, as %s is of no use: %s", path, error)
            return None
        return saved

    def spill_if_large(self, is_writer: bool) -> None:
        """Moves the index to disk if it holds too many keys. Only a writer leaves files behind."""
        if not is_writer:
            self._keeps_files = False
        if self._index.in_memory >= MOST_IN_MEMORY:
            self._spill()
            self._has_unsaved_spill = True

    def save(self, batch: int, attempt: str, void: set[int]) -> None:
        """Saves the index for the next start, if it has been spilled since the last save.

        The index must hold everything up to this batch, which must have landed.
        """
        if not (self._has_unsaved_spill and self._keeps_files):
            return
        saved = SavedIndex(batch=batch, attempt=attempt, void=void, index=self._spill())
        used = {name for runs in saved.index.runs for name, _ in runs}
        self._has_unsaved_spill = False
        try:
            with self._new_file() as draft:
                _write(saved, draft)
            if self._keeps_files:  # Making the draft may just have failed.
                Path(draft.name).replace(self._folder / "index.json")
                for path in self._folder.glob("*.keys"):
                    if str(path) not in used:
                        path.unlink(missing_ok=True)
        except OSError as error:
            self._give_up(error)

    def _spill(self) -> Spilled:
        try:
            return self._index.spill(self._new_file)
        except OSError as error:
            raise IcefeedError(
                f"Cannot write the ledger's index: {error}. Free some space in {self._folder}, or "
                "set XDG_CACHE_HOME to another disk."
            ) from error

    def _new_file(self) -> BinaryIO:
        if self._keeps_files:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                return (self._folder / f"{uuid.uuid4().hex}.keys").open("x+b")
            except OSError as error:
                self._give_up(error)
        return tempfile.TemporaryFile()

    def _give_up(self, error: OSError) -> None:
        self._keeps_files = False
        log.warning(
            "Each start will read the whole ledger, as its index cannot be kept: %s. Set "
            "XDG_CACHE_HOME to a folder that can be written.",
            error,
        )
