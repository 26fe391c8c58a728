"""Chooses the reader of a file's format, which parses one member of the file into chunks."""

import codecs
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Protocol

from icefeed.errors import BrokenFile
from icefeed.formats.binary import whole_file_chunks
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember, detect_compression
from icefeed.formats.bytes.encodings import detect_typed_format, is_plain_utf_8, utf_8_blocks
from icefeed.formats.changes import dms
from icefeed.formats.changes.bulk import EventParser
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.declared import DeclaredFile, declared_csv_reader
from icefeed.formats.json.lines import JsonReader
from icefeed.formats.json.split import HEAD_BYTES, is_document
from icefeed.formats.plan import TYPED_FORMATS, Chunk, Detected, Findings, FormatOptions, Record
from icefeed.formats.text.reader import TextReader
from icefeed.schema.own_columns import CHANGE_COLUMN_NAMES, CHANGE_OP
from icefeed.schema.types import Struct
from icefeed.storage.store import Readable

FRAMING_OPTIONS = ("skip_rows", "comment", "trailer", "records_path")
"""The settings that, with encoding and dialect, say where a file's records begin and end."""
OTHER_FRAMING_OPTIONS = ("pattern", "multiline", "sheet", "row_tag")
"""The settings that say the same for text, workbooks and XML."""


class FormatReader(Protocol):
    """The interface of the readers of text, workbooks and XML."""

    def chunks(
        self, member: FileMember, from_path: Collection[str], findings: Findings
    ) -> Iterator[Chunk]:
        """Parses a member. `from_path` names the fields that its path fills."""

    def parse_rejects(
        self,
        records: list[Record],
        detected: Detected,
        from_path: Collection[str],
        findings: Findings,
    ) -> Chunk:
        """Parses rejected records again, as their file was read. `findings` has its header."""


class Parser:
    """Parses files of one format into chunks. Its readers learn from one file to the next.

    It reads every column if it has no schema, as in sampling, or if `keeps_unknown`.
    """

    def __init__(
        self, options: FormatOptions, schema: Struct | None, *, keeps_unknown: bool
    ) -> None:
        if options.changes:  # Their records are not yet the table's rows.
            keeps_unknown = True
            if schema:
                schema = Struct(
                    tuple(f for f in schema.fields if f.name not in CHANGE_COLUMN_NAMES)
                )
        is_json = options.format == "json" and not options.changes
        events = EventParser(schema, options.deletes) if options.changes == "debezium" else None
        self.json_reader = JsonReader(
            schema if is_json else None, options.records_path or (), keeps_unknown, events
        )
        self._csv_reader = CsvReader(options, schema, keeps_unknown)
        self._schema = schema
        self._reads_all_columns = keeps_unknown or schema is None
        self._options = options

    def chunks(
        self, member: FileMember, from_path: Collection[str], findings: Findings
    ) -> Iterator[Chunk]:
        """Parses a member. `from_path` names the fields that its path fills."""
        if findings.file.declared is None or member.name is not None:
            return self._member_chunks(member, from_path, findings, declared=None)
        declared = DeclaredFile(findings.file.declared, findings)
        chunks = self._member_chunks(member, from_path, findings, declared)
        return chunks if self._schema is None else declared.counted(chunks)

    def _member_chunks(
        self,
        member: FileMember,
        from_path: Collection[str],
        findings: Findings,
        declared: DeclaredFile | None,
    ) -> Iterator[Chunk]:
        format_ = self._options.format
        if format_ == "binary":
            yield from whole_file_chunks(member, findings)
            return
        if format_ in TYPED_FORMATS:
            if member.source.head:
                schema = None if self._reads_all_columns else self._schema
                yield from _typed_chunks(format_, member, schema, findings)
            return
        findings.detect(**self._framing())
        if format_ == "json":
            blocks = utf_8_blocks(member.source, self._options.encoding, findings)
            yield from self.json_reader.chunks(blocks, findings)
        elif format_ == "csv":
            yield from self._csv_chunks(member, from_path, findings, declared)
        else:
            findings.detect(format=format_)
            yield from self.format_reader.chunks(member, from_path, findings)

    def _framing(self) -> Detected:
        """Returns those of the framing options that are set."""
        keys = (*FRAMING_OPTIONS, *OTHER_FRAMING_OPTIONS)
        values = {key: getattr(self._options, key) for key in keys}
        return {key: value for key, value in values.items() if value}

    def _csv_chunks(
        self,
        member: FileMember,
        from_path: Collection[str],
        findings: Findings,
        declared: DeclaredFile | None,
    ) -> Iterator[Chunk]:
        options = self._options
        is_export = options.dialect is not None
        blocks = utf_8_blocks(member.source, options.encoding, findings, has_raw_bytes=is_export)
        if options.changes == "dms":
            head, blocks = streams.with_head(blocks, dms.HEAD_BYTES)
            names = self._csv_reader.names(frozenset(from_path))
            file_name = (member.name or findings.file.name).rpartition("/")[2]
            op = dms.op_column_name(head, file_name, options, names)
            findings.detect(op=op)
            if op == dms.OP:  # The table may have a column `op` of its own.
                blocks = chain([next(blocks).replace(b"Op", CHANGE_OP.name.encode(), 1)], blocks)
        elif declared:
            blocks = declared.csv_blocks(blocks, is_sample=self._schema is None)
        reader = self.csv_reader(findings.detected[findings.member or ""])
        yield from reader.chunks(blocks, from_path, findings)

    @cached_property
    def format_reader(self) -> FormatReader:
        """The reader of text, workbooks or XML. Two are imported late, as they need extras."""
        if self._options.format == "xml":
            from icefeed.formats.xml import XmlReader

            return XmlReader(self._options, self._schema)
        if self._options.format == "xlsx":
            from icefeed.formats.workbooks.reader import WorkbookReader

            return WorkbookReader(self._options, self._schema)
        return TextReader(self._options, self._schema)

    def csv_reader(self, detected: Detected) -> CsvReader:
        """Returns the reader for a CSV file: one of a manifest, one of DMS, or an ordinary one."""
        if "columns" in detected:
            return declared_csv_reader(
                self._options, self._schema, detected, keeps_unknown=self._reads_all_columns
            )
        op = detected.get("op")
        if op is None:
            return self._csv_reader
        schema = self._schema
        if schema and op == dms.UNNAMED_OP:
            schema = Struct((CHANGE_OP, *schema.fields))
        return CsvReader(replace(self._options, header=op == dms.OP), schema, keeps_unknown=True)


def can_be_split(stream: Readable) -> bool:
    """Whether the file can be read in ranges, which only plain JSON Lines can.

    In CSV, a line end may lie inside quotes.
    """
    head = streams.read_fully(stream, HEAD_BYTES)
    if detect_compression(head) or detect_typed_format(head) or not is_plain_utf_8(head[:16]):
        return False
    return b"\n" in head and not is_document(head.removeprefix(codecs.BOM_UTF8), has_path=False)


def _typed_chunks(
    format_: str, member: FileMember, schema: Struct | None, findings: Findings
) -> Iterator[Chunk]:
    """Parses Parquet, ORC or Avro. With a schema, only the columns that it reads are needed."""
    actual = detect_typed_format(member.source.head)
    if actual not in (None, format_):
        raise BrokenFile(f"it is {actual}, not {format_}; set source.file.format, or exclude it")
    # These take a while to import.
    if format_ == "avro":
        from icefeed.formats.avro.reader import avro_chunks

        yield from avro_chunks(member.source, findings)
        return
    from icefeed.formats.orc import orc_chunks
    from icefeed.formats.parquet import parquet_chunks

    with streams.seekable(member.source, member.is_whole_file) as file:
        read = orc_chunks if format_ == "orc" else parquet_chunks
        yield from read(file, schema, findings)
