"""Which fields have gone missing or appeared, and since which file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.survey import Records
from icefeed.config.settings import Settings
from icefeed.formats.notes import Note, NoteKind
from icefeed.ledger.entries import arrivals, is_one_of
from icefeed.ledger.keys import key_of
from icefeed.schema.text import moment
from icefeed.schema.types import Struct
from icefeed.worker.receipts import Outcome

_MOST_LISTED = 20


@dataclass(frozen=True)
class FieldChange:
    """`missing` from every file since this one; first seen in it, `new` or `added` to the table."""

    field: str
    change: str
    path: str
    since: datetime


def field_changes(settings: Settings, records: Records, rows: pa.Table) -> list[FieldChange]:
    """The latest first. `rows` are the files that were read, with their lists."""
    rows = rows.filter(is_one_of("outcome", Outcome.LOADED))
    rows = rows.append_column("came", arrivals(rows)).sort_by([("came", "ascending")])
    if not rows:
        return []
    declared, overlay = settings.source.declared, settings.source.overlay or Struct(())
    schema = declared if isinstance(declared, Struct) else records.tables.destination.info().schema

    def is_unread(name: str) -> bool:
        return not any(one.reads(name) or one.path_to(name) for one in (schema, overlay))

    found = [
        *(
            (at, "missing", name)
            for at, name in _missing(rows["missing_fields"])
            if schema is not declared or schema.find(name)
        ),
        *((at, "new", name) for at, name in _first(rows["unknown_fields"], is_unread)),
        *(
            (at, "added", Note.parse(note).detail)
            for at, note in _first(rows["notes"], _tells_of_added_field)
        ),
    ]
    found = sorted(found, key=lambda one: (-one[0], *one[1:]))[:_MOST_LISTED]
    if not found:
        return []
    rows = rows.take([at for at, _, _ in found])
    paths = {key_of(e.file.url): e.file.url for e in records.ledger.entries().collected(rows)}
    return [
        FieldChange(name, change, paths[row["path_key"]], moment(row["came"]))
        for row, (_, change, name) in zip(rows.to_pylist(), found, strict=True)
    ]


def _tells_of_added_field(stored: str) -> bool:
    return Note.parse(stored).kind == NoteKind.ADDED_FIELD


def _missing(lists: pa.ChunkedArray) -> Iterator[tuple[int, str]]:
    """What the last file lacks, and the first of the files that all do."""
    names, places = pc.list_flatten(lists), pc.list_parent_indices(lists)
    for name in lists[-1].as_py() or ():
        has_it = np.ones(len(lists), bool)
        has_it[places.filter(pc.equal(names, name)).to_numpy()] = False
        yield int(np.flatnonzero(has_it).max(initial=-1)) + 1, name


def _first(lists: pa.ChunkedArray, counts: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    items = pa.table({"item": pc.list_flatten(lists), "at": pc.list_parent_indices(lists)})
    for first in items.group_by("item").aggregate([("at", "min")]).to_pylist():
        if counts(first["item"]):
            yield first["at_min"], first["item"]
