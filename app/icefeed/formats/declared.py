"""Reads a file as its manifest describes it, and holds it against its count and its checksum."""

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
from icefeed.formats.csv.header import Names
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Findings, FormatOptions
from icefeed.logs import counted
from icefeed.schema.causes import quote_content
from icefeed.schema.text import Cell
from icefeed.schema.types import STRING, Field, Struct, folded
from icefeed.storage.declared import Column, Declared
from icefeed.storage.store import Readable

_HEADER_MOST_BYTES = 1024**2
_NOT_A_LETTER = re.compile(r"[\W_]+")
_LINE_WITHOUT_A_VALUE = re.compile(rb'\n[^\w\n"\x80-\xff]*(?=\n)')


class DeclaredFile:
    """One reading of a file that a manifest describes."""

    def __init__(self, declared: Declared, found: Findings) -> None:
        self._declared = declared
        self._found = found
        self._has_header = False
        self._idle_lines = 0

    def csv_blocks(self, blocks: Iterator[bytes], is_sample: bool) -> Iterator[bytes]:
        """Looks at the start of a CSV file, and notes the names of its columns if it lacks them."""
        columns = self._declared.columns
        if columns:
            head, blocks = streams.with_head(blocks, _HEADER_MOST_BYTES)
            self._has_header = _starts_with_names(head, columns)
            self._found.detect(
                columns=[one.name for one in columns],
                url_encoded=[at for at, one in enumerate(columns) if one.is_url_encoded],
                has_header=self._has_header,
            )
        if is_sample or columns or self._declared.records is None:
            return blocks
        return self._counting_idle_lines(blocks)

    def counted(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Raises BrokenFile after the last chunk if the manifest gives another count."""
        records = 0
        for chunk in chunks:
            records += chunk.length + len(chunk.refused)
            yield chunk
        if (stated := self._declared.records) is None:
            return
        has_header = self._has_header or self._found.header is not None
        # Only a manifest with columns is surely Redshift's own. Another may not count the header.
        fewest = records + 1 if self._has_header else records
        most = records + self._idle_lines + (1 if has_header else 0)
        if not fewest <= stated <= most:
            read = counted(records, "record") + (" and a header" if has_header else "")
            raise BrokenFile(f"it has {read}, but its manifest counts {stated:,}")

    def _counting_idle_lines(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """A row of nulls is a record to the manifest, but without columns it is passed over."""
        for lines in streams.whole_lines(blocks):
            self._idle_lines += len(_LINE_WITHOUT_A_VALUE.findall(b"\n" + lines))
            yield lines


def declared_csv_reader(
    options: FormatOptions, schema: Struct | None, detected: dict[str, Any], keeps_unknown: bool
) -> CsvReader:
    """Returns the reader for a CSV file of which `DeclaredFile.csv_blocks` has taken note."""
    named = None if schema and options.by_position else _named(detected["columns"], schema)
    options = replace(options, has_only_rows=True)
    if detected["has_header"]:
        if options.header is None and not options.skip_rows:
            options = replace(options, header=True)
        return _DeclaredReader(options, schema, keeps_unknown, named, [])
    options = replace(options, header=False)
    return _DeclaredReader(options, named or schema, True, named, detected["url_encoded"])


def _named(columns: Sequence[str], schema: Struct | None) -> Struct | None:
    """Returns a field for each column, in order, or None if the schema names none of them."""
    names = Names(schema, ()) if schema else None
    spellings = [names.spelling(column) if names else None for column in columns]
    if schema and not any(spellings):
        return None
    fields: dict[str, Field] = {}
    for position, (column, spelling) in enumerate(zip(columns, spellings, strict=True)):
        field = Field(column, STRING)
        if folded(spelling or column) in fields:
            field = Field(f"{column}_{position}", STRING)
        elif schema and spelling:
            field = replace(schema.field_for(spelling), name=spelling, sources=())
        fields[folded(field.name)] = field
    return Struct(tuple(fields.values()))


def _starts_with_names(head: bytes, columns: Sequence[Column]) -> bool:
    line = head.partition(b"\n")[0].decode(errors="replace")
    names = "".join(column.name for column in columns)
    return _NOT_A_LETTER.sub("", line).lower() == _NOT_A_LETTER.sub("", names).lower()


class _DeclaredReader(CsvReader):
    """Gives the `named` columns their manifest's types, and decodes those that are URL-encoded."""

    def __init__(
        self,
        options: FormatOptions,
        schema: Struct | None,
        keeps_unknown: bool,
        named: Struct | None,
        encoded: list[int],
    ) -> None:
        super().__init__(options, schema, keeps_unknown)
        self._named = named
        fields = schema.fed if schema else ()
        self._encoded = [fields[at].spellings[0] for at in encoded if at < len(fields)]

    def chunks(
        self, blocks: Iterator[bytes], from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        if self._named and found.file.declared:
            pairs = zip(self._named.fields, found.file.declared.columns, strict=True)
            found.own_schema = Struct(tuple(Field(one.name, column.type) for one, column in pairs))
        for chunk in super().chunks(blocks, from_path, found):
            for name in self._encoded:
                found.note(NoteKind.URL_DECODED, name)
            yield self._decoded(chunk)

    def chunk_as_before(self, *arguments: Any, **named: Any) -> Chunk:
        return self._decoded(super().chunk_as_before(*arguments, **named))

    def _decoded(self, chunk: Chunk) -> Chunk:
        if not self._encoded:
            return chunk
        batch = chunk.batch
        for name in self._encoded:
            if batch is not None and name in batch.schema.names:
                at = batch.schema.get_field_index(name)
                batch = batch.set_column(at, name, _unquoted_column(batch[at]))

        def values(position: int) -> dict[str, Any]:
            row = chunk.values(position)
            return row | {n: Cell(_unquoted(row[n])) for n in self._encoded if row.get(n)}

        return replace(chunk, batch=batch, values=values)


def _unquoted_column(column: pa.Array) -> pa.Array:
    is_encoded = pc.match_substring_regex(column, "[%+]").fill_null(False)
    texts = [_unquoted(text) for text in column.filter(is_encoded).to_pylist()]
    return pc.replace_with_mask(column, is_encoded, pa.array(texts, column.type))


def _unquoted(text: str) -> str:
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
        yield (hashed := _Hashed(stream))
        while hashed.read(streams.BLOCK_BYTES):
            pass
        if (found := hashed.digest.hexdigest()) != stated:
            raise BrokenFile(f"its MD5 is {found}, but its manifest says {stated}")


class _Hashed:
    """A file's bytes, of which the checksum is taken as they are read."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self.digest = hashlib.md5(usedforsecurity=False)

    def read(self, size: int, /) -> bytes:
        block = self._stream.read(size)
        self.digest.update(block)
        return block
