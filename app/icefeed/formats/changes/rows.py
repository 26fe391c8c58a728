"""Turns the records that DMS or Debezium wrote into changes of the table's rows."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from icefeed.errors import BrokenFile
from icefeed.formats.changes.debezium import DebeziumDecoder, Tombstone, Truncation
from icefeed.formats.changes.dms import DmsDecoder
from icefeed.formats.changes.key_changes import ImpliedDelete
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Findings, FormatOptions, Record, Reject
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

    def whole_chunk(self, chunk: Chunk) -> Chunk | None:
        """Decodes all of a chunk's rows at once. Returns None if they must go through `rows`."""

    def rows(self, record: dict[str, Any], line: int) -> list[dict[str, Any]]:
        """Decodes one record. May raise BadRow.

        Most give one row, and some none. An update that changes the key gives a delete first.
        """

    def truncation_fault(self) -> BadRow | None:
        """Returns why the file's truncations cannot be applied, if they cannot."""

    def tombstone_fault(self) -> BadRow | None:
        """Returns why the tombstones so far cannot be passed over, if they cannot."""

    def finish(self) -> None:
        """Notes what only the whole file has shown."""


class _RowlessRecords:
    """The records of a file that give no row. What becomes of them depends on its other records."""

    def __init__(self) -> None:
        self.passed_over = 0
        """How many are known to change nothing."""
        self.tombstones: list[Record] = []
        self.truncations: list[tuple[Record, str]] = []
        """Each truncation, with its order."""

    def settle_tombstones(self, fault: BadRow | None) -> Iterator[Chunk]:
        """Rejects the tombstones so far if there is a fault, and otherwise passes them over."""
        if fault is None:
            self.passed_over += len(self.tombstones)
        elif self.tombstones:
            yield Chunk.from_rejects([Reject(record, fault) for record in self.tombstones])
        self.tombstones = []

    def settle_truncations(self, fault: BadRow | None, findings: Findings) -> Iterator[Chunk]:
        """Rejects the truncations if there is a fault, and otherwise reports them for the merge."""
        if fault is None:
            for record, order in self.truncations:
                findings.truncated_at = max(order, findings.truncated_at or "")
                findings.note(NoteKind.TRUNCATION, f"line {record.line}")
        elif self.truncations:
            yield Chunk.from_rejects([Reject(record, fault) for record, _ in self.truncations])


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
    rowless = _RowlessRecords()
    for chunk in chunks:
        decoder.update_columns()
        yield _decoded_chunk(chunk, decoder, rowless)
        fault = decoder.tombstone_fault()
        if fault is None or len(rowless.tombstones) >= _MOST_WAITING_TOMBSTONES:
            yield from rowless.settle_tombstones(fault)
    yield from rowless.settle_tombstones(decoder.tombstone_fault())
    yield from rowless.settle_truncations(decoder.truncation_fault(), findings)
    decoder.update_columns()
    decoder.finish()
    if rowless.passed_over:
        findings.note(NoteKind.NO_CHANGE, f"{rowless.passed_over:,}")


def _decoder_for(
    options: FormatOptions, schema: Struct | None, file: SourceFile, findings: Findings
) -> ChangeDecoder:
    """Returns a decoder for the file. Raises if its name shows that it holds no changes."""
    if side_file := _SIDE_FILE.search(findings.member or file.name):
        raise BrokenFile(
            f"it holds the {side_file[1]} that Kafka Connect's sink stores beside a file of "
            'changes; set source.file.exclude = ["*.keys.*", "*.headers.*"]'
        )
    if options.changes == "dms":
        return DmsDecoder(file, schema, findings, options.deletes)
    return DebeziumDecoder(file, schema, findings, options)


def _decoded_chunk(chunk: Chunk, decoder: ChangeDecoder, rowless: _RowlessRecords) -> Chunk:
    """Returns the chunk's changes, and adds its other records to `rowless`."""
    refused = []
    for reject in chunk.refused:
        if reject.record.text.strip() == b"null":
            rowless.tombstones.append(reject.record)
        else:
            refused.append(reject)
    if whole := decoder.whole_chunk(chunk):
        return replace(whole, refused=refused)

    rows: list[dict[str, Any]] = []
    positions: list[int] = []
    for position in range(chunk.length):
        try:
            changes = decoder.rows(chunk.values(position), chunk.line(position))
        except Tombstone:
            rowless.tombstones.append(chunk.record(position))
        except Truncation as truncation:
            rowless.truncations.append((chunk.record(position), truncation.order))
        except BadRow as cause:
            refused.append(Reject(chunk.record(position), cause))
        else:
            rows += changes
            positions += [position] * len(changes)
            if not changes:
                rowless.passed_over += 1

    def record(index: int) -> Record:
        original = chunk.record(positions[index])
        is_implied = index + 1 < len(positions) and positions[index + 1] == positions[index]
        return ImpliedDelete(original.line, original.text) if is_implied else original

    return Chunk.from_rows(rows, record, refused)
