"""From a tool's records to changes of the table's rows."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.changes.debezium import Debezium, Tombstone
from icefeed.formats.changes.deletes import Blanker
from icefeed.formats.changes.dms import Dms
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import TYPED_FORMATS, Chunk, Findings, FormatOptions, Record, Reject
from icefeed.schema.text import BadRow
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile

_MOST_UNJUDGED = 10_000
"""So many tombstones may wait for an event that shows what they mean."""
_SIDE_FILE = re.compile(r"\d\.(keys|headers)\.(?:json|avro|(?:\w+\.)?parquet)(?:\.gz)?$")


class Tool(Protocol):
    """Reads the records of one file."""

    def describe(self) -> None:
        """Makes the columns that the file was found to have those of the table."""

    def batch(self, chunk: Chunk) -> pa.RecordBatch | None:
        """All the chunk's rows at once, if none needs a look of its own."""

    def row(self, record: dict[str, Any], line: int) -> dict[str, Any] | None:
        """None if it changes no row. May raise BadRow."""

    def tombstone_fault(self) -> BadRow | None:
        """Returns why the tombstones so far cannot be passed over, if they cannot."""

    def finish(self) -> None:
        """Notes what only the whole file has shown."""


def change_rows(
    chunks: Iterator[Chunk],
    options: FormatOptions,
    schema: Struct | None,
    file: SourceFile,
    found: Findings,
) -> Iterator[Chunk]:
    """Yields the chunks as changes, or as they are unless the files hold changes."""
    if options.changes is None:
        yield from chunks
        return
    if side := _SIDE_FILE.search(found.member or file.name):
        raise BrokenFile(
            f"it holds the {side[1]} that Kafka Connect's sink stores beside a file of changes; "
            'set source.file.exclude = ["*.keys.*", "*.headers.*"]'
        )
    blanker = Blanker(options.deletes, schema)
    tool: Tool
    if options.changes == "dms":
        tool = Dms(file, found, blanker)
    else:
        tool = Debezium(file, schema, found, blanker, is_typed=options.format in TYPED_FORMATS)
    passed_over = 0
    tombstones: list[Record] = []
    for chunk in chunks:
        tool.describe()
        changes = _changes(chunk, tool, tombstones)
        passed_over += chunk.length + len(chunk.refused) - changes.length - len(changes.refused)
        yield changes
        fault = tool.tombstone_fault()
        if fault is None:
            tombstones.clear()
        elif len(tombstones) >= _MOST_UNJUDGED:
            passed_over -= len(tombstones)
            yield Chunk.of_refused([Reject(record, fault) for record in tombstones])
            tombstones.clear()
    if tombstones and (fault := tool.tombstone_fault()):
        passed_over -= len(tombstones)
        yield Chunk.of_refused([Reject(record, fault) for record in tombstones])
    tool.describe()
    tool.finish()
    if passed_over:
        found.note(NoteKind.NO_CHANGE, f"{passed_over:,}")


def _changes(chunk: Chunk, tool: Tool, tombstones: list[Record]) -> Chunk:
    """Returns the chunk's changes, and adds its records without a value to `tombstones`."""
    refused = []
    for reject in chunk.refused:
        if reject.record.text.strip() == b"null":
            tombstones.append(reject.record)
        else:
            refused.append(reject)

    def row(position: int) -> Any:
        return tool.row(chunk.values(position), chunk.line(position))

    if (batch := tool.batch(chunk)) is not None:
        return Chunk(chunk.length, batch, chunk.record, row, refused, chunk.lines)
    rows = []
    positions = []
    for position in range(chunk.length):
        try:
            if (one := row(position)) is not None:
                rows.append(one)
                positions.append(position)
        except Tombstone:
            tombstones.append(chunk.record(position))
        except BadRow as cause:
            refused.append(Reject(chunk.record(position), cause))
    return Chunk.of_rows(rows, lambda index: chunk.record(positions[index]), refused)
