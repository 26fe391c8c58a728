"""The choice of a reader for one member of a file."""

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
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.declared import DeclaredFile, declared_csv_reader
from icefeed.formats.json.lines import JsonReader
from icefeed.formats.json.split import HEAD_BYTES, is_document
from icefeed.formats.plan import TYPED_FORMATS, Chunk, Detected, Findings, FormatOptions, Record
from icefeed.formats.text.reader import TextReader
from icefeed.schema.own_columns import CHANGE_OP, OF_CHANGES
from icefeed.schema.types import Struct
from icefeed.storage.store import Readable

FRAMING_OPTIONS = ("skip_rows", "comment", "trailer", "records_path")
"""The settings that, with encoding and dialect, say where a file's records begin and end."""
OTHER_FRAMING_OPTIONS = ("pattern", "multiline", "sheet", "row_tag")
"""Those of the other formats."""


class FormatReader(Protocol):
    """Of text, workbooks or XML."""

    def chunks(
        self, member: FileMember, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]: ...

    def again(
        self, records: list[Record], detected: Detected, from_path: Collection[str], found: Findings
    ) -> Chunk:
        """Rejects, read as their file was. `found` has its header."""


class Parser:
    def __init__(self, options: FormatOptions, schema: Struct | None, keeps_unknown: bool) -> None:
        """Without a schema, every column is read. A parser learns from one file to the next."""
        if options.changes:  # Their records are not yet the table's rows.
            keeps_unknown = True
            schema = schema and Struct(tuple(f for f in schema.fields if f.name not in OF_CHANGES))
        is_json = options.format == "json" and not options.changes
        self.json = JsonReader(
            schema if is_json else None, options.records_path or (), keeps_unknown
        )
        self._csv = CsvReader(options, schema, keeps_unknown)
        self._of_rows = schema
        self._schema = None if keeps_unknown else schema
        self._options = options

    def chunks(
        self, member: FileMember, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        if found.file.declared is None or member.name is not None:
            return self._chunks(member, from_path, found, None)
        declared = DeclaredFile(found.file.declared, found)
        chunks = self._chunks(member, from_path, found, declared)
        return chunks if self._of_rows is None else declared.counted(chunks)

    def _chunks(
        self,
        member: FileMember,
        from_path: Collection[str],
        found: Findings,
        declared: DeclaredFile | None,
    ) -> Iterator[Chunk]:
        format_, source = self._options.format, member.source
        if format_ == "binary":
            yield from whole_file_chunks(source, found)
            return
        if format_ in TYPED_FORMATS:
            yield from _typed(format_, member, self._schema, found) if source.head else ()
            return
        found.detect(
            **{
                key: value
                for key in (*FRAMING_OPTIONS, *OTHER_FRAMING_OPTIONS)
                if (value := getattr(self._options, key))
            }
        )
        if format_ not in ("csv", "json"):
            found.detect(format=format_)
            yield from self.other.chunks(member, from_path, found)
            return
        is_export = self._options.dialect is not None and format_ == "csv"
        blocks = utf_8_blocks(source, self._options.encoding, found, has_raw_bytes=is_export)
        if format_ == "json":
            yield from self.json.chunks(blocks, found)
            return
        if self._options.changes == "dms":
            head, blocks = streams.with_head(blocks, dms.HEAD_BYTES)
            names = self._csv.names(frozenset(from_path))
            name = (member.name or found.file.name).rpartition("/")[2]
            op = dms.op_cell(head, name, self._options, names)
            found.detect(op=op)
            if op == dms.OP:  # The table may have a column `op` of its own.
                blocks = chain([next(blocks).replace(b"Op", CHANGE_OP.name.encode(), 1)], blocks)
        elif declared:
            blocks = declared.csv_blocks(blocks, is_sample=self._of_rows is None)
        yield from self.csv(found.detected[found.member or ""]).chunks(blocks, from_path, found)

    @cached_property
    def other(self) -> FormatReader:
        """Two of them need an extra."""
        options, schema = self._options, self._of_rows
        if options.format == "xml":
            from icefeed.formats.xml import XmlReader

            return XmlReader(options, schema)
        if options.format == "xlsx":
            from icefeed.formats.workbooks.reader import WorkbookReader

            return WorkbookReader(options, schema)
        return TextReader(options, schema)

    def csv(self, detected: Detected) -> CsvReader:
        if "columns" in detected:
            return declared_csv_reader(self._options, self._of_rows, detected, self._schema is None)
        if (op := detected.get("op")) is None:
            return self._csv
        schema = self._of_rows
        if schema and op == dms.UNNAMED_OP:
            schema = Struct((CHANGE_OP, *schema.fields))
        return CsvReader(replace(self._options, header=op == dms.OP), schema, True)


def can_be_split(stream: Readable) -> bool:
    """Only plain JSON Lines: in CSV a line end may lie inside quotes."""
    head = streams.read_fully(stream, HEAD_BYTES)
    if detect_compression(head) or detect_typed_format(head) or not is_plain_utf_8(head[:16]):
        return False
    return b"\n" in head and not is_document(head.removeprefix(b"\xef\xbb\xbf"), has_path=False)


def _typed(
    format_: str, member: FileMember, schema: Struct | None, found: Findings
) -> Iterator[Chunk]:
    """With a schema, only the columns that it reads are needed."""
    other = detect_typed_format(member.source.head)
    if other not in (None, format_):
        raise BrokenFile(f"it is {other}, not {format_}; set source.file.format, or exclude it")
    # These take a while to import.
    if format_ == "avro":
        from icefeed.formats.avro.reader import avro_chunks

        yield from avro_chunks(member.source, found)
        return
    from icefeed.formats.orc import orc_chunks
    from icefeed.formats.parquet import parquet_chunks

    with streams.seekable(member.source, member.is_whole_file) as file:
        yield from (orc_chunks if format_ == "orc" else parquet_chunks)(file, schema, found)
