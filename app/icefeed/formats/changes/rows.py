"""From a tool's records to changes of the table's rows."""

from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa

from icefeed.formats.changes.debezium import Debezium
from icefeed.formats.changes.dms import Dms
from icefeed.formats.plan import Chunk, Findings, FormatOptions, Reject
from icefeed.schema.text import BadRow
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile


class Tool(Protocol):
    """Reads the records of one file."""

    def describe(self) -> None:
        """Makes the columns that the file was found to have those of the table."""

    def batch(self, chunk: Chunk) -> pa.RecordBatch | None:
        """All the chunk's rows at once, if none needs a look of its own."""

    def row(self, record: dict[str, Any], line: int) -> dict[str, Any] | None:
        """None if it changes no row. May raise BadRow."""


def change_rows(
    chunks: Iterator[Chunk],
    options: FormatOptions,
    schema: Struct | None,
    file: SourceFile,
    found: Findings,
) -> Iterator[Chunk]:
    """The chunks as they are, unless the files hold changes."""
    if options.changes is None:
        yield from chunks
        return
    tool: Tool = Dms(file, found) if options.changes == "dms" else Debezium(file, schema, found)
    passed_over = 0
    for chunk in chunks:
        tool.describe()
        changes = _changes(chunk, tool)
        passed_over += chunk.length + len(chunk.refused) - changes.length - len(changes.refused)
        yield changes
    tool.describe()
    if passed_over:
        found.note("tombstones and messages, which change no row", f"{passed_over:,}")


def _changes(chunk: Chunk, tool: Tool) -> Chunk:
    refused = [one for one in chunk.refused if one.record.text.strip() != b"null"]

    def row(position: int) -> Any:
        return tool.row(chunk.values(position), chunk.line(position))

    if (batch := tool.batch(chunk)) is not None:
        return Chunk(chunk.length, batch, chunk.record, row, refused, chunk.lines)
    rows, positions = [], []
    for position in range(chunk.length):
        try:
            if (one := row(position)) is not None:
                rows.append(one)
                positions.append(position)
        except BadRow as cause:
            refused.append(Reject(chunk.record(position), cause))
    return Chunk.of_rows(rows, lambda index: chunk.record(positions[index]), refused)
