"""What the driver remembers of the ledger: enough to say whether a file is new."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import Keys, KeySet
from icefeed.staging.receipts import Outcome
from icefeed.storage.files import SourceFile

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
        self._recorded = KeySet()
        self._held = KeySet()

    def add(self, rows: pa.Table) -> None:
        """`rows` are ledger rows of batches that landed: their outcome and keys."""
        # A file that was gone may come back unchanged, and must then load.
        rows = rows.filter(pc.field("outcome") != Outcome.GONE.value)
        keys = FileKeys.stored(rows)
        self._recorded.add(keys.file)
        held = pc.is_in(rows["outcome"], pa.array(map(str, _HELD_OUTCOMES))).to_numpy()
        for identity in self._identities(keys).values():
            self._held.add(identity[held])

    def unrecorded(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        recorded = self._recorded.contains(FileKeys.of(files).file)
        return [file for file, known in zip(files, recorded, strict=True) if not known]

    def choose(self, files: Sequence[SourceFile]) -> Choice:
        files = self.unrecorded(list(dict.fromkeys(files)))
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

    def _identities(self, keys: FileKeys) -> dict[str, Keys]:
        """What makes a file one that was loaded before, by the reason given for skipping it."""
        if self._append_overwrites:
            return {SAME_NAME: keys.name ^ keys.version} if self._filename_only else {}
        return {OVERWRITTEN: keys.path} | ({SAME_NAME: keys.name} if self._filename_only else {})
