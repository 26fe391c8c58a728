"""Lines of text: whole, cut by a pattern's groups, or cut at fixed widths."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.encodings import HOLE, NOT_TEXT, utf_8_blocks
from icefeed.formats.csv.conventions import Conventions, with_nulls
from icefeed.formats.csv.header import (
    HeaderColumns,
    Names,
    by_name,
    by_position,
    is_header,
    note_unused_header,
)
from icefeed.formats.csv.records import without_trailer
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record, Reject
from icefeed.formats.rows.cells import (
    TextTable,
    chunk_of,
    named_columns,
    settled_chunks,
)
from icefeed.formats.rows.years import with_years
from icefeed.formats.text.fixed_width import CUT_SHORT, Cutter, LineEnds
from icefeed.schema.text import BadRow, Code
from icefeed.schema.types import Field, Struct

_RULE = re.compile(rb"[-=][-=+| ]*")
_BLANK_END = re.compile(rb"(?<!\n)\n\s*+\Z")
_HOLE_TEXT = HOLE.decode()
_MULTILINE_ADVICE = "make source.file.text.pattern match the first line of each record"
_NO_MATCH = BadRow(None, "it does not match source.file.text.pattern", Code.NO_MATCH)
_ENDS_IN_A_HOLE = BadRow(
    None, "it breaks off in NUL bytes, as a crash leaves a log; its rest is lost", Code.FRAGMENT
)


class TextReader:
    def __init__(self, options: FormatOptions, schema: Struct | None) -> None:
        self._options = options
        self._schema = schema
        self._pattern = re.compile(options.pattern) if options.pattern else None
        self._widths = options.widths

    def chunks(
        self, member: FileMember, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        options = self._options
        blocks = utf_8_blocks(member.source, options.encoding, found, is_padded=bool(self._widths))
        cutter = self._cutter(found.detected.get(found.member or "", {}))
        ends = LineEnds(cutter) if self._widths else None
        blocks = without_trailer(blocks, options.trailer, found) if options.trailer else blocks
        lines = self._lines(ends.watching(blocks) if ends else blocks)
        top = next((some for some in lines if any(one.text.strip() for one in some)), [])
        first = next((at for at, one in enumerate(top) if one.text.strip()), None)
        underline = None
        if first is not None and self._is_header(top[first], cutter, from_path):
            found.header, top = top[first].text, top[first + 1 :]
            if top and _RULE.fullmatch(top[0].text):
                underline = top.pop(0).text
            if self._widths:
                note_unused_header(cutter.names(found.header), self._known(from_path), found)
        page_top = {line.rstrip() for line in (found.header, underline) if line}
        found.settings |= {"header": found.header is not None} if self._widths else {}
        names = self._names(cutter, from_path, found)
        lines = chain([top], lines)
        if ends:
            lines = ends.marking(lines, [self._fields(names).get(name) for name in names])
        yield from settled_chunks(
            self._joined(lines) if options.multiline else lines,
            partial(self._table, names, cutter, found, page_top, ends),
            self._conventions(names),
            found,
        )

    def again(
        self, records: list[Record], detected: Detected, from_path: Collection[str], found: Findings
    ) -> Chunk:
        cutter = self._cutter(detected)
        names = self._names(cutter, from_path, found)
        table = self._table(names, cutter, found, (), None, records)
        return chunk_of(table, self._conventions(names), detected.get("ways", {}))

    def _cutter(self, detected: Detected) -> Cutter:
        encoding = detected.get("encoding") or self._options.encoding
        return Cutter(self._widths, self._options.widths_in, encoding)

    def _lines(self, blocks: Iterator[bytes]) -> Iterator[list[Record]]:
        first, skipped, comment = (
            1,
            self._options.skip_rows or 0,
            (self._options.comment or "").encode(),
        )
        for block in streams.whole_lines(blocks):
            texts = block.splitlines()
            if self._widths and b"\f" in block:  # It starts a page, and takes no place in the line.
                texts = [text.lstrip(b"\f") for text in texts]
            records = [
                Record(line, text)
                for line, text in enumerate(texts, first)
                if line > skipped and not (comment and text.startswith(comment))
            ]
            has_holes = not self._widths and b"\0" in block
            yield list(_cut_at_holes(records)) if has_holes else records
            first += len(texts)

    def _joined(self, lines: Iterator[list[Record]]) -> Iterator[list[Record]]:
        """A line that does not match continues the record above it."""
        assert self._pattern
        held: list[Record] = []

        def whole() -> list[Record]:
            return (
                [Record(held[0].line, _BLANK_END.sub(b"", b"\n".join(one.text for one in held)))]
                if held
                else []
            )

        for some in lines:
            records: list[Record] = []
            for one in some:
                if self._pattern.fullmatch(one.text.decode(errors="replace")):
                    records += whole()
                    held.clear()
                held.append(one)
            streams.check_record_size(b"".join(one.text for one in held), _MULTILINE_ADVICE)
            yield from filter(None, [records])
        yield whole()

    def _is_header(self, first: Record, cutter: Cutter, from_path: Collection[str]) -> bool:
        if self._options.header is not None or not self._widths:
            return bool(self._options.header)
        return is_header(cutter.names(first.text), self._known(from_path), self._options)

    def _known(self, from_path: Collection[str]) -> Names | None:
        return Names(self._schema, from_path) if self._schema else None

    def _names(self, cutter: Cutter, from_path: Collection[str], found: Findings) -> list[str]:
        """Widths go with the schema's fields in order, unless the header names them all."""
        known, header = self._known(from_path), found.header and cutter.names(found.header)
        if not self._widths:
            names = list(self._pattern.groupindex) if self._pattern else ["value"]
        elif header and (not known or (known.are_all(header) and not self._options.by_position)):
            names = by_name(header, known).names
        elif len(names := by_position(len(self._widths), known).names) != len(self._widths):
            raise BrokenFile(
                f"source.file.text.widths has {len(self._widths)} fields and the schema "
                f"{len(names)}; give each field one width"
            )
        found.columns = named_columns(names, self._schema)
        if not (self._widths or self._pattern):
            found.own_schema = found.columns
        return names

    def _table(
        self,
        names: list[str],
        cutter: Cutter,
        found: Findings,
        page_top: Collection[bytes],
        ends: LineEnds | None,
        block: Sequence[Record],
    ) -> TextTable:
        records, rows, refused, passed_over = [], [], [], []
        for record in block:
            trimmed = record.text.rstrip()
            if not trimmed or trimmed in page_top:
                passed_over.append(
                    (NoteKind.REPEATED_HEADERS if trimmed else NoteKind.EMPTY_ROWS, record.line)
                )
                continue
            try:
                if ends and record.line == ends.cut_line:
                    raise CUT_SHORT
                text = record.text.decode()
                rows.append(cutter.cells(text) if self._widths else self._cells(text))
                records.append(record)
            except UnicodeDecodeError:
                refused.append(Reject(record, BadRow(None, NOT_TEXT, Code.ENCODING)))
            except BadRow as cause:
                refused.append(Reject(record, cause))
        columns = zip(*rows, strict=True) if rows else [()] * len(names)
        batch = pa.record_batch([pa.array(cells, pa.string()) for cells in columns], names)
        fields = self._fields(names)
        batch = with_years(with_nulls(batch, fields, self._options), fields, found)
        return TextTable(batch, records.__getitem__, refused, passed_over)

    def _cells(self, text: str) -> Sequence[str | None]:
        if _HOLE_TEXT in text:
            raise _ENDS_IN_A_HOLE
        if self._pattern:
            first, feed, rest = text.partition("\n")
            if not (match := self._pattern.fullmatch(first)):
                raise _NO_MATCH
            groups = match.groupdict()
            if feed:
                last = max(reversed(groups), key=match.end)
                groups[last] = (groups[last] or "") + feed + rest
            return list(groups.values())
        return [text]

    def _fields(self, names: list[str]) -> dict[str, Field]:
        return HeaderColumns(names, 0).fields(self._schema)

    def _conventions(self, names: list[str]) -> Conventions:
        return Conventions(self._fields(names), self._options, has_commas=False)


def _cut_at_holes(records: list[Record]) -> Iterator[Record]:
    """Starts a new record after each hole. The one that broke off keeps the hole."""
    for record in records:
        *broken, last = record.text.split(HOLE)
        yield from (Record(record.line, text + HOLE) for text in broken)
        if last or not broken:
            yield Record(record.line, last)
