"""Turns the records that DMS or Debezium wrote into changes of the table's rows."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.changes.debezium import DebeziumDecoder, Tombstone
from icefeed.formats.changes.deletes import DeleteBlanker
from icefeed.formats.changes.dms import DmsDecoder
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import TYPED_FORMATS, Chunk, Findings, FormatOptions, Record, Reject
from icefeed.schema.causes import BadRow
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile

_MOST_WAITING_TOMBSTONES = 10_000
"""How many tombstones (records without a value) may wait for an event that explains them."""
_SIDE_FILE = re.compile(r"\d\.(keys|headers)\.(?:json|avro|(?:\w+\.)?parquet)(?:\.gz)?$")


class ChangeDecoder(Protocol):
    """Turns the records of one file into the table's rows, with CHANGE_OP and CHANGE_ORDER."""

    def update_columns(self) -> None:
        """Replaces the file's columns, in its findings, by the table's columns among them."""

    def batch(self, chunk: Chunk) -> pa.RecordBatch | None:
        """Decodes a whole chunk at once. Returns None if its records must go through `row`."""

    def row(self, record: dict[str, Any], line: int) -> dict[str, Any] | None:
        """Decodes one record. Returns None if it changes no row. May raise BadRow."""

    def tombstone_fault(self) -> BadRow | None:
        """Returns why the tombstones so far cannot be passed over, if they cannot."""

    def finish(self) -> None:
        """Notes what only the whole file has shown."""


def change_rows(
    chunks: Iterator[Chunk],
    options: FormatOptions,
    schema: Struct | None,
    file: SourceFile,
    findings: Findings,
) -> Iterator[Chunk]:
    """Yields a file's chunks as changes or, without `source.changes`, as they are."""
    if options.changes is None:
        yield from chunks
        return
    decoder = _decoder_for(options, schema, file, findings)
    passed_over = 0
    tombstones: list[Record] = []
    for chunk in chunks:
        decoder.update_columns()
        changes = _decoded_chunk(chunk, decoder, tombstones)
        passed_over += chunk.length + len(chunk.refused) - changes.length - len(changes.refused)
        yield changes
        fault = decoder.tombstone_fault()
        if fault is None:
            tombstones.clear()
        elif len(tombstones) >= _MOST_WAITING_TOMBSTONES:
            passed_over -= len(tombstones)
            yield Chunk.from_rejects([Reject(record, fault) for record in tombstones])
            tombstones.clear()
    if tombstones and (fault := decoder.tombstone_fault()):
        passed_over -= len(tombstones)
        yield Chunk.from_rejects([Reject(record, fault) for record in tombstones])
    decoder.update_columns()
    decoder.finish()
    if passed_over:
        findings.note(NoteKind.NO_CHANGE, f"{passed_over:,}")


def _decoder_for(
    options: FormatOptions, schema: Struct | None, file: SourceFile, findings: Findings
) -> ChangeDecoder:
    """Returns a decoder for the file. Raises if its name shows that it holds no changes."""
    if side_file := _SIDE_FILE.search(findings.member or file.name):
        raise BrokenFile(
            f"it holds the {side_file[1]} that Kafka Connect's sink stores beside a file of "
            'changes; set source.file.exclude = ["*.keys.*", "*.headers.*"]'
        )
    blanker = DeleteBlanker(options.deletes, schema)
    if options.changes == "dms":
        return DmsDecoder(file, findings, blanker)
    return DebeziumDecoder(
        file, schema, findings, blanker, is_typed=options.format in TYPED_FORMATS
    )


def _decoded_chunk(chunk: Chunk, decoder: ChangeDecoder, tombstones: list[Record]) -> Chunk:
    """Returns the chunk's changes, and adds its records without a value to `tombstones`."""
    refused = []
    for reject in chunk.refused:
        if reject.record.text.strip() == b"null":
            tombstones.append(reject.record)
        else:
            refused.append(reject)

    def row(position: int) -> Any:
        return decoder.row(chunk.values(position), chunk.line(position))

    batch = decoder.batch(chunk)
    if batch is not None:
        return Chunk(chunk.length, batch, chunk.record, row, refused, chunk.lines)
    rows = []
    positions = []
    for position in range(chunk.length):
        try:
            change = row(position)
            if change is not None:
                rows.append(change)
                positions.append(position)
        except Tombstone:
            tombstones.append(chunk.record(position))
        except BadRow as cause:
            refused.append(Reject(chunk.record(position), cause))
    return Chunk.from_rows(rows, lambda index: chunk.record(positions[index]), refused)
