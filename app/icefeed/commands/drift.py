"""Finds, for `status`, the fields that have gone missing or appeared, and since which file."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.survey import StoredJob
from icefeed.config.settings import Settings
from icefeed.formats.notes import Note, NoteKind
from icefeed.ledger.entries import arrivals, is_one_of
from icefeed.ledger.keys import hash_key
from icefeed.schema.times import micros_to_datetime
from icefeed.schema.types import Struct
from icefeed.worker.receipts import Outcome

_MOST_LISTED = 20


@dataclass(frozen=True)
class FieldChange:
    """A field that the files have lost or gained, and the first file in which that showed."""

    field: str
    change: str
    """`missing` from each file since, `new` and not in the schema, or `added` to the table."""
    path: str
    since: datetime


class _Change(NamedTuple):
    file_index: int
    change: str
    field: str


def field_changes(settings: Settings, stored: StoredJob, rows: pa.Table) -> list[FieldChange]:
    """Returns the changes, the latest first.

    `rows` are the ledger's rows of the files that were read, with their lists of fields and notes.
    """
    rows = rows.filter(is_one_of("outcome", Outcome.LOADED))
    rows = rows.append_column("arrived", arrivals(rows)).sort_by([("arrived", "ascending")])
    if not rows:
        return []
    changes = sorted(
        _all_changes(settings, stored, rows), key=lambda c: (-c.file_index, c.change, c.field)
    )[:_MOST_LISTED]
    if not changes:
        return []
    rows = rows.take([change.file_index for change in changes])
    paths = {hash_key(e.file.url): e.file.url for e in stored.ledger.entries().to_entries(rows)}
    return [
        FieldChange(
            change.field, change.change, paths[row["path_key"]], micros_to_datetime(row["arrived"])
        )
        for row, change in zip(rows.to_pylist(), changes, strict=True)
    ]


def _all_changes(settings: Settings, stored: StoredJob, rows: pa.Table) -> Iterator[_Change]:
    """Yields the changes that the config has not caught up with. `rows` are oldest first."""
    declared = settings.source.declared
    overlay = settings.source.overlay or Struct(())
    schema = declared if isinstance(declared, Struct) else stored.tables.destination.info().schema
    for index, name in _missing_since(rows["missing_fields"]):
        if schema is not declared or schema.find(name):
            yield _Change(index, "missing", name)
    for index, name in _first_mentions(rows["unknown_fields"]):
        if not any(fields.reads(name) or fields.path_to(name) for fields in (schema, overlay)):
            yield _Change(index, "new", name)
    for index, text in _first_mentions(rows["notes"]):
        note = Note.parse(text)
        if note.kind == NoteKind.ADDED_FIELD:
            yield _Change(index, "added", note.detail)


def _missing_since(lists: pa.ChunkedArray) -> Iterator[tuple[int, str]]:
    """Yields each field that the last file lacks, with the index from which all files lack it."""
    names = pc.list_flatten(lists)
    file_indexes = pc.list_parent_indices(lists)
    for name in lists[-1].as_py() or ():
        has_field = np.ones(len(lists), bool)
        has_field[file_indexes.filter(pc.equal(names, name)).to_numpy()] = False
        yield int(np.flatnonzero(has_field).max(initial=-1)) + 1, name


def _first_mentions(lists: pa.ChunkedArray) -> Iterator[tuple[int, str]]:
    """Yields each distinct item of the lists, with the index of the first list that has it."""
    items = pa.table({"item": pc.list_flatten(lists), "index": pc.list_parent_indices(lists)})
    for first in items.group_by("item").aggregate([("index", "min")]).to_pylist():
        yield first["index_min"], first["item"]
