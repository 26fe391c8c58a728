"""Reads a file as its manifest describes it, and checks its count of records and its checksum."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import unquote_plus

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.csv.header import SchemaNames
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Findings, FormatOptions
from icefeed.logs import counted
from icefeed.schema.causes import quote_content
from icefeed.schema.text import Cell
from icefeed.schema.types import STRING, Field, Struct, fold_name
from icefeed.storage.declared import Column, Declared
from icefeed.storage.store import Readable

_HEADER_MOST_BYTES = 1024**2
_NOT_A_LETTER = re.compile(r"[\W_]+")
_LINE_WITHOUT_A_VALUE = re.compile(rb'\n[^\w\n"\x80-\xff]*(?=\n)')


class DeclaredFile:
    """Checks a file against its manifest's entry while it is read."""

    def __init__(self, declared: Declared, findings: Findings) -> None:
        self._declared = declared
        self._findings = findings
        self._has_header = False
        self._empty_lines = 0

    def csv_blocks(self, blocks: Iterator[bytes], is_sample: bool) -> Iterator[bytes]:
        """Passes on a CSV file's blocks, and records how its manifest says that they are read.

        That is the names of its columns, and whether the file has them as a header too.
        """
        columns = self._declared.columns
        if columns:
            head, blocks = streams.with_head(blocks, _HEADER_MOST_BYTES)
            self._has_header = _starts_with_names(head, columns)
            self._findings.detect(
                columns=[column.name for column in columns],
                url_encoded=[at for at, column in enumerate(columns) if column.is_url_encoded],
                has_header=self._has_header,
            )
        if is_sample or columns or self._declared.records is None:
            return blocks
        return self._counting_empty_lines(blocks)

    def counted(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Passes on the chunks, and then raises BrokenFile if the manifest gives another count."""
        records = 0
        for chunk in chunks:
            records += chunk.length + len(chunk.refused)
            yield chunk
        stated = self._declared.records
        if stated is None:
            return
        has_header = self._has_header or self._findings.header is not None
        # Only a manifest with columns is surely Redshift's own. Another may not count the header.
        fewest = records + 1 if self._has_header else records
        most = records + self._empty_lines + (1 if has_header else 0)
        if not fewest <= stated <= most:
            read = counted(records, "record") + (" and a header" if has_header else "")
            raise BrokenFile(f"it has {read}, but its manifest counts {stated:,}")

    def _counting_empty_lines(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Passes on the blocks, and counts the lines that have no value.

        Such a row of nulls is a record to the manifest. But where that names no columns, the reader
        passes the row over.
        """
        for lines in streams.whole_lines(blocks):
            self._empty_lines += len(_LINE_WITHOUT_A_VALUE.findall(b"\n" + lines))
            yield lines


def declared_csv_reader(
    options: FormatOptions, schema: Struct | None, detected: dict[str, Any], keeps_unknown: bool
) -> CsvReader:
    """Returns the reader for a CSV file of which `DeclaredFile.csv_blocks` has taken note."""
    named = None
    if not (schema and options.by_position):
        named = _manifest_fields(detected["columns"], schema)
    options = replace(options, has_only_rows=True)
    if detected["has_header"]:
        if options.header is None and not options.skip_rows:
            options = replace(options, header=True)
        return _DeclaredReader(options, schema, keeps_unknown=keeps_unknown, named=named)
    return _DeclaredReader(
        replace(options, header=False),
        named or schema,
        keeps_unknown=True,
        named=named,
        url_encoded=detected["url_encoded"],
    )


def _manifest_fields(columns: Sequence[str], schema: Struct | None) -> Struct | None:
    """Returns a field for each column, in order, or None if the schema names none of them."""
    names = SchemaNames(schema, ()) if schema else None
    spellings = [names.spelling(column) if names else None for column in columns]
    if schema and not any(spellings):
        return None
    fields: dict[str, Field] = {}
    for position, (column, spelling) in enumerate(zip(columns, spellings, strict=True)):
        field = Field(column, STRING)
        if fold_name(spelling or column) in fields:
            field = Field(f"{column}_{position}", STRING)
        elif schema and spelling:
            field = replace(schema.field_for(spelling), name=spelling, sources=())
        fields[fold_name(field.name)] = field
    return Struct(tuple(fields.values()))


def _starts_with_names(head: bytes, columns: Sequence[Column]) -> bool:
    """Whether the first line has the columns' names, by its letters and digits alone."""
    line = head.partition(b"\n")[0].decode(errors="replace")
    names = "".join(column.name for column in columns)
    return _NOT_A_LETTER.sub("", line).lower() == _NOT_A_LETTER.sub("", names).lower()


class _DeclaredReader(CsvReader):
    """Gives the `named` columns their manifest's types, and decodes those that are URL-encoded."""

    def __init__(
        self,
        options: FormatOptions,
        schema: Struct | None,
        *,
        keeps_unknown: bool,
        named: Struct | None,
        url_encoded: Sequence[int] = (),
    ) -> None:
        super().__init__(options, schema, keeps_unknown)
        self._manifest_fields = named
        fields = schema.fed if schema else ()
        self._encoded = [fields[index].spellings[0] for index in url_encoded if index < len(fields)]

    def chunks(
        self, blocks: Iterator[bytes], from_path: Collection[str], findings: Findings
    ) -> Iterator[Chunk]:
        if self._manifest_fields and findings.file.declared:
            pairs = zip(self._manifest_fields.fields, findings.file.declared.columns, strict=True)
            findings.stated_schema = Struct(
                tuple(Field(field.name, column.type) for field, column in pairs)
            )
        for chunk in super().chunks(blocks, from_path, findings):
            for name in self._encoded:
                findings.note(NoteKind.URL_DECODED, name)
            yield self._decoded(chunk)

    def parse_rejects(self, *args: Any, **kwargs: Any) -> Chunk:
        return self._decoded(super().parse_rejects(*args, **kwargs))

    def _decoded(self, chunk: Chunk) -> Chunk:
        if not self._encoded:
            return chunk
        batch = chunk.batch
        for name in self._encoded:
            if batch is not None and name in batch.schema.names:
                index = batch.schema.get_field_index(name)
                batch = batch.set_column(index, name, _url_decoded_column(batch[index]))

        def values(position: int) -> dict[str, Any]:
            row = chunk.values(position)
            filled = (name for name in self._encoded if row.get(name))
            return row | {name: Cell(_url_decoded(row[name])) for name in filled}

        return replace(chunk, batch=batch, values=values)


def _url_decoded_column(column: pa.Array) -> pa.Array:
    is_encoded = pc.match_substring_regex(column, "[%+]").fill_null(False)
    texts = [_url_decoded(text) for text in column.filter(is_encoded).to_pylist()]
    return pc.replace_with_mask(column, is_encoded, pa.array(texts, column.type))


def _url_decoded(text: str) -> str:
    try:
        return unquote_plus(text, errors="strict")
    except UnicodeDecodeError as error:
        raise BrokenFile(f"its key {quote_content(text)} is not URL-encoded UTF-8") from error


@contextmanager
def checking_md5(
    opener: Callable[[], AbstractContextManager[Readable]], stated: str
) -> Iterator[Readable]:
    """Opens a file, and raises BrokenFile at the exit if its MD5 is not the stated one."""
    with opener() as stream:
        hashing = _HashingStream(stream)
        yield hashing
        while hashing.read(streams.BLOCK_BYTES):  # The reader may have left some unread.
            pass
        actual = hashing.digest.hexdigest()
        if actual != stated:
            raise BrokenFile(f"its MD5 is {actual}, but its manifest says {stated}")


class _HashingStream:
    """A file's bytes, of which the checksum is taken as they are read."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self.digest = hashlib.md5(usedforsecurity=False)

    def read(self, size: int, /) -> bytes:
        block = self._stream.read(size)
        self.digest.update(block)
        return block
