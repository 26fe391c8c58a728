"""JSON. Arrow's parser takes what it can read exactly; the rest goes a record at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.formats.bytes import streams
from icefeed.formats.bytes.encodings import NOT_TEXT
from icefeed.formats.json.reshaping import fast_parser
from icefeed.formats.json.split import (
    HEAD_BYTES,
    NOT_AN_OBJECT,
    Splitter,
    is_document,
    may_hold_records,
    no_array,
    records_of_line,
)
from icefeed.formats.plan import MOST_COLUMNS, Chunk, Findings, Record, Reject
from icefeed.schema.json_text import MOST_VALUES, json_text, parse_json
from icefeed.schema.names import matched
from icefeed.schema.text import BadRow, Code
from icefeed.schema.types import STRING, Field, Struct

# A refused run of lines is cut in this many parts, until few enough are left to read carefully.
_FAN_OUT = 8
_CAREFUL_LINES = 16
PART_OF_ANOTHER = BadRow(
    None, "it continues the line before, which is not valid JSON", Code.FRAGMENT
)

_Run = tuple[int, int, pa.RecordBatch | None]


class _Lines:
    def __init__(
        self, block: bytes, first_line: int, originals: Sequence[Record] = (), before: bytes = b""
    ) -> None:
        """`before` is the last character above the block that is not space."""
        self._before = before
        self.originals = originals
        """If the lines were made from records that had another layout."""
        self._block = block
        self._first_line = first_line
        self._bytes = np.frombuffer(block, np.uint8)
        self._ends = np.flatnonzero(self._bytes == ord("\n"))
        self._starts = np.concatenate(([0], self._ends + 1))

    @classmethod
    def of(cls, records: Sequence[Record]) -> "_Lines":
        # A tab is space between values, and as invalid inside a string as the line feed was.
        return cls(b"".join([r.text.replace(b"\n", b"\t") + b"\n" for r in records]), 0, records)

    def __len__(self) -> int:
        return len(self._ends)

    @cached_property
    def _braced(self) -> Any:
        last = self._ends - 1
        last -= self._bytes[last] == ord("\r")
        is_short = np.diff(self._starts) <= MOST_VALUES  # A longer one has its values counted.
        return (
            is_short
            & (self._bytes[self._starts[:-1]] == ord("{"))
            & (self._bytes[last] == ord("}"))
        )

    def all_braced(self, start: int, stop: int) -> bool:
        """If so no object spans two lines, and as many rows as lines means one on each."""
        return bool(self._braced[start:stop].all())

    def view(self, start: int, stop: int) -> memoryview:
        return memoryview(self._block)[self._starts[start] : self._starts[stop]]

    def record(self, index: int) -> Record:
        if self.originals:
            return self.originals[index]
        text = self._block[self._starts[index] : self._ends[index]]
        return Record(self._first_line + index, text.removesuffix(b"\r"))

    def is_continuation(self, index: int) -> bool:
        """Such a line may be a whole object, but it is another record's member and no row."""
        if self.originals or self._block[self._starts[index]] not in b" \t":
            return False
        return self.last_character(index) in (b"{", b"[", b",", b":")

    def last_character(self, index: int) -> bytes:
        """Above this line."""
        above = (self.record(earlier).text.rstrip() for earlier in reversed(range(index)))
        return next(filter(None, above), self._before)[-1:]


class JsonReader:
    def __init__(
        self, schema: Struct | None, records_path: Sequence[str], keeps_unknown: bool
    ) -> None:
        """Without a schema, all goes a record at a time."""
        sources = (s for field in (schema.with_sources if schema else ()) for s in field.sources)
        self._outer = Struct(
            tuple(Field(s, STRING, sources=(s,)) for s in dict.fromkeys(sources) if s[:2] == "$.")
        )
        self._fast = fast_parser(schema, keeps_unknown) if schema else None
        self._path = records_path

    def chunks(self, blocks: Iterator[bytes], found: Findings) -> Iterator[Chunk]:
        head, blocks = streams.with_head(blocks, HEAD_BYTES)
        if b"\n" not in head and b"\r" in head:  # No string can hold a bare CR.
            head, blocks = head.replace(b"\r", b"\n"), (b.replace(b"\r", b"\n") for b in blocks)
        if not is_document(head, bool(self._path)):
            yield from self.line_chunks(streams.whole_lines(blocks, streams.JSON_ADVICE), 1, found)
            return
        # What stands around the rows may follow them, so each such object is then held whole.
        splitter = Splitter(() if self._outer.fields else self._path)
        for records in chain(map(splitter.feed, blocks), [splitter.end()]):
            yield from self._of_records(self._unwrapped(records) if self._outer.fields else records)

    def line_chunks(
        self, blocks: Iterator[bytes], first_line: int, found: Findings
    ) -> Iterator[Chunk]:
        """`blocks` hold whole lines."""
        before = b""
        for block in blocks:
            lines = _Lines(block, first_line, before=before)
            before = lines.last_character(len(lines))
            first_line += len(lines)
            found.lines += len(lines)
            if self._path:
                yield from self._of_records(self._unwrapped(map(lines.record, range(len(lines)))))
            else:
                yield from self._of_lines(lines)

    def exact_batch(self, text: bytes) -> pa.RecordBatch | None:
        """A row for each line, if Arrow can read every one of them."""
        lines = _Lines(text, 1)
        return self._parsed(lines, 0, len(lines))

    def chunks_again(self, rejects: Sequence[Reject]) -> Iterator[Chunk]:
        """One that lacked the array of rows is searched for it again."""
        for lacked_array, run in groupby(rejects, lambda one: one.cause.code == Code.NO_ARRAY):
            records = [reject.record for reject in run]
            yield from self._of_records(
                self._unwrapped(records) if lacked_array and self._path else records
            )

    def _unwrapped(self, lines: Iterable[Record | Reject]) -> Iterator[Record | Reject]:
        for line in lines:
            if isinstance(line, Reject):
                yield line
            elif (found := records_of_line(line, self._path)) is None:
                yield Reject(line, no_array(self._path))
            elif not self._outer.fields:
                yield from found
            elif (each := records_of_line(line, ()) or []) != [line]:  # Several may share a line.
                yield from self._unwrapped(each)
            else:
                yield from self._with_outer(line, found)

    def _with_outer(self, whole: Record, found: list[Record | Reject]) -> Iterator[Record | Reject]:
        """The values go into each row's text, so that a reject has them too."""
        try:
            values, _ = matched({"$": parse_record(whole.text)}, self._outer, "")
        except BadRow as cause:
            yield Reject(whole, BadRow(None, cause.reason, Code.NO_ARRAY))
            return
        start = json_text(values).encode(errors="backslashreplace")[:-1]
        for one in found:
            if values and isinstance(one, Record) and one.text.startswith(b"{"):
                comma = b"," * bool(one.text[1:-1].strip())
                one = Record(one.line, start + comma + one.text[1:])
            yield one

    def _of_records(self, found: Iterable[Record | Reject]) -> Iterator[Chunk]:
        found = iter(found)
        while some := list(islice(found, streams.MOST_ROWS)):
            if records := [one for one in some if isinstance(one, Record)]:
                yield from self._of_lines(_Lines.of(records))
            if refused := [one for one in some if isinstance(one, Reject)]:
                yield Chunk.of_refused(refused)

    def _of_lines(self, lines: _Lines) -> Iterator[Chunk]:
        for is_fast, group in groupby(self._runs(lines, 0, len(lines)), lambda r: bool(r[2])):
            runs = list(group)
            if is_fast:
                yield from (_fast_chunk(lines, start, batch) for start, _, batch in runs)
            else:
                yield _careful_chunk(lines, runs[0][0], runs[-1][1])

    def _parsed(self, lines: _Lines, start: int, stop: int) -> pa.RecordBatch | None:
        if self._fast and self._fast.is_usable and lines.all_braced(start, stop):
            return self._fast.parse(lines.view(start, stop), stop - start)
        return None

    def _runs(self, lines: _Lines, start: int, stop: int) -> Iterator[_Run]:
        batch = self._parsed(lines, start, stop)
        # If three single lines are refused too, so are most, and cutting would only cost time.
        probes = (self._parsed(lines, n, n + 1) for n in (start, (start + stop) // 2, stop - 1))
        if batch is not None or stop - start <= _CAREFUL_LINES or not any(probes):
            yield start, stop, batch
            return
        step = max(-(-(stop - start) // _FAN_OUT), _CAREFUL_LINES)
        for part in range(start, stop, step):
            yield from self._runs(lines, part, min(part + step, stop))


def parse_record(text: bytes) -> dict[str, Any]:
    try:
        value = parse_json(text.decode())
    except UnicodeDecodeError as error:
        raise BadRow(None, f"at byte {error.start + 1}, {NOT_TEXT}", Code.ENCODING) from error
    if not isinstance(value, dict):
        raise BadRow(*NOT_AN_OBJECT.args)
    if len(value) > MOST_COLUMNS:
        raise BadRow(None, f"it has over {MOST_COLUMNS:,} keys; put them in a map", Code.TOO_LARGE)
    return value


def _fast_chunk(lines: _Lines, start: int, batch: pa.RecordBatch) -> Chunk:
    def record(position: int) -> Record:
        return lines.record(start + position)

    return Chunk(batch.num_rows, batch, record, lambda p: parse_record(record(p).text))


def _careful_chunk(lines: _Lines, start: int, stop: int) -> Chunk:
    rows, records, refused = [], [], []

    def take(record: Record, may_split: bool) -> None:
        try:
            rows.append(parse_record(record.text))
            records.append(record)
        except BadRow as cause:
            several = (
                records_of_line(record, ()) if may_split and may_hold_records(record.text) else None
            )
            if several is None or several == [record]:
                refused.append(Reject(record, cause))
            for one in several if several and several != [record] else ():
                take(one if isinstance(one, Record) else one.record, may_split=False)

    for index in range(start, stop):
        record = lines.record(index)
        if not record.text.strip():
            continue
        if lines.is_continuation(index):
            refused.append(Reject(record, PART_OF_ANOTHER))
        else:
            take(record, may_split=not lines.originals)
    return Chunk.of_rows(rows, records.__getitem__, refused)
