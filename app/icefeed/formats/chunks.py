"""The choice of a reader for one member of a file."""

from collections.abc import Collection, Iterator

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.compression import Member, compression_of
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.encodings import is_plain_utf_8, typed_format_of, utf_8_blocks
from icefeed.formats.json.lines import JsonReader
from icefeed.formats.json.split import HEAD_BYTES, is_document
from icefeed.formats.plan import TYPED_FORMATS, Chunk, Findings, FormatOptions
from icefeed.schema.types import Struct
from icefeed.storage.store import Readable

FRAMING = ("skip_rows", "comment", "trailer", "records_path")
"""The settings that, with encoding and dialect, say where a file's records begin and end."""


class Parser:
    def __init__(self, options: FormatOptions, schema: Struct | None, keeps_unknown: bool) -> None:
        """Without a schema, every column is read. A parser learns from one file to the next."""
        self.json = JsonReader(
            schema if options.format == "json" else None, options.records_path or ()
        )
        self.csv = CsvReader(options, schema, keeps_unknown)
        self._schema = None if keeps_unknown else schema
        self._options = options

    def chunks(
        self, member: Member, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        format_, source = self._options.format, member.source
        if format_ in TYPED_FORMATS:
            yield from _typed(format_, member, self._schema, found) if source.head else ()
            return
        found.detect(**{key: value for key in FRAMING if (value := getattr(self._options, key))})
        blocks = utf_8_blocks(source, self._options.encoding, found)
        if format_ == "json":
            yield from self.json.chunks(blocks, found)
        else:
            yield from self.csv.chunks(blocks, from_path, found)


def can_be_split(stream: Readable) -> bool:
    """Only plain JSON Lines: in CSV a line end may lie inside quotes."""
    head = streams.read_fully(stream, HEAD_BYTES)
    if compression_of(head) or typed_format_of(head) or not is_plain_utf_8(head[:16]):
        return False
    return b"\n" in head and not is_document(head.removeprefix(b"\xef\xbb\xbf"), has_path=False)


def _typed(format_: str, member: Member, schema: Struct | None, found: Findings) -> Iterator[Chunk]:
    """With a schema, only the columns that it reads are needed."""
    other = typed_format_of(member.source.head)
    if other not in (None, format_):
        raise BrokenFile(f"it is {other}, not {format_}; set source.file.format, or exclude it")
    # These take a while to import.
    if format_ == "avro":
        from icefeed.formats.avro import avro_chunks

        yield from avro_chunks(member.source, found)
        return
    from icefeed.formats.orc import orc_chunks
    from icefeed.formats.parquet import parquet_chunks

    with streams.seekable(member.source, member.is_whole_file) as file:
        yield from (orc_chunks if format_ == "orc" else parquet_chunks)(file, schema, found)
