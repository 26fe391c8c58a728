"""Reads JSON. Arrow takes what it can read exactly; the rest goes a record at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from icefeed.formats.bytes import streams
from icefeed.formats.bytes.encodings import NOT_TEXT
from icefeed.formats.increments import skips_lines_before
from icefeed.formats.json.reshaping import fast_parser
from icefeed.formats.json.split import (
    HEAD_BYTES,
    NOT_AN_OBJECT,
    Splitter,
    is_document,
    may_hold_records,
    no_array_cause,
    split_line,
)
from icefeed.formats.plan import MOST_COLUMNS, Chunk, Findings, Record, Reject
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.json_text import MOST_VALUES, json_text, parse_json
from icefeed.schema.names import match_members
from icefeed.schema.types import STRING, Field, Struct

# A run of lines that the fast parser refuses is cut into this many parts, again and again, until
# few enough lines are left to read them carefully.
_FAN_OUT = 8
_CAREFUL_LINES = 16
_PART_OF_ANOTHER = BadRow(
    None, "it continues the line before, which is not valid JSON", RejectCode.FRAGMENT
)


class EventLineParser(Protocol):
    """A fast parser for a stream of events, which passes over the lines that are just `null`."""

    @property
    def is_usable(self) -> bool: ...

    def parse(self, text: memoryview, line_count: int) -> pa.RecordBatch | None:
        """Returns a row for each of the `line_count` other lines, or None if any is in doubt."""


class _Run(NamedTuple):
    """Consecutive lines of a block, with their rows if the fast parser could read them."""

    start: int
    stop: int
    batch: pa.RecordBatch | None


class _LineBlock:
    """A block of whole lines, which can be taken by their index."""

    def __init__(
        self, block: bytes, first_line: int, originals: Sequence[Record] = (), before: bytes = b""
    ) -> None:
        """`before` is the last character above the block that is not space."""
        self._before = before
        self.originals = originals
        """The records that the lines were made from, if the file has another layout."""
        self._block = block
        self._first_line = first_line
        self._bytes = np.frombuffer(block, np.uint8)
        self._ends = np.flatnonzero(self._bytes == ord("\n"))
        self._starts = np.concatenate(([0], self._ends + 1))

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> "_LineBlock":
        """Puts each record on a line of its own."""
        # A tab is space between values, and as invalid inside a string as the line feed was.
        lines = [record.text.replace(b"\n", b"\t") + b"\n" for record in records]
        return cls(b"".join(lines), first_line=0, originals=records)

    def __len__(self) -> int:
        return len(self._ends)

    @cached_property
    def _is_braced(self) -> Any:
        """A mask of the lines that start with `{`, end with `}` and are not very long."""
        last = self._ends - 1
        last -= self._bytes[last] == ord("\r")  # Step back over the CR of a CRLF.
        # A longer line may have too many values, which only the careful path counts.
        is_short = np.diff(self._starts) <= MOST_VALUES
        return (
            is_short
            & (self._bytes[self._starts[:-1]] == ord("{"))
            & (self._bytes[last] == ord("}"))
        )

    def all_braced(self, start: int, stop: int) -> bool:
        """Whether each of these lines looks like one object.

        Then no object spans two lines, so as many rows as lines means one row on each.
        """
        return bool(self._is_braced[start:stop].all())

    def unbraced(self, start: int, stop: int) -> list[int]:
        """Returns the indexes of those of these lines that do not look like one object."""
        return list((np.flatnonzero(~self._is_braced[start:stop]) + start).tolist())

    def view(self, start: int, stop: int) -> memoryview:
        return memoryview(self._block)[self._starts[start] : self._starts[stop]]

    def record(self, index: int) -> Record:
        if self.originals:
            return self.originals[index]
        text = self._block[self._starts[index] : self._ends[index]]
        return Record(self._first_line + index, text.removesuffix(b"\r"))

    def line_numbers(self, indexes: np.ndarray) -> Sequence[int]:
        """Returns the numbers of these lines in their file, unless only the originals have them."""
        return () if self.originals else (indexes + self._first_line).tolist()

    def is_continuation(self, index: int) -> bool:
        """Whether a line is indented, and the line above it breaks off inside a value.

        Such a line may be a whole object, but it is another record's member and no row.
        """
        if self.originals or self._block[self._starts[index]] not in b" \t":
            return False
        return self.last_character_above(index) in (b"{", b"[", b",", b":")

    def last_character_above(self, index: int) -> bytes:
        """Returns the last character above this line that is not space."""
        above = (self.record(earlier).text.rstrip() for earlier in reversed(range(index)))
        return next(filter(None, above), self._before)[-1:]


class JsonReader:
    """Reads `format: json`, in whichever layout each file has."""

    def __init__(
        self,
        schema: Struct | None,
        records_path: Sequence[str],
        keeps_unknown: bool,
        event_parser: EventLineParser | None = None,
    ) -> None:
        """Sets up the fast parsers. Without a schema or an `event_parser`, there is none."""
        self._outer_fields = _outer_fields(schema)
        self._fast_parser = fast_parser(schema, keeps_unknown) if schema else None
        self._event_parser = event_parser
        self._records_path = records_path

    def chunks(self, blocks: Iterator[bytes], findings: Findings) -> Iterator[Chunk]:
        """Reads a whole file from its blocks of UTF-8."""
        head, blocks = streams.with_head(blocks, HEAD_BYTES)
        if b"\n" not in head and b"\r" in head:  # CR ends the lines, as no string can hold one.
            head = head.replace(b"\r", b"\n")
            blocks = (block.replace(b"\r", b"\n") for block in blocks)
        if not is_document(head, has_path=bool(self._records_path)):
            lines = streams.whole_lines(blocks, streams.JSON_ADVICE)
            yield from self.line_chunks(lines, first_line=1, findings=findings)
            return
        # An outer value may follow the rows, so the object around them must then be held whole.
        holds_wrappers = bool(self._outer_fields.fields)
        splitter = Splitter(() if holds_wrappers else self._records_path)
        for records in chain(map(splitter.feed, blocks), [splitter.end()]):
            yield from self._record_chunks(self._unwrapped(records) if holds_wrappers else records)

    def line_chunks(
        self, blocks: Iterator[bytes], first_line: int, findings: Findings
    ) -> Iterator[Chunk]:
        """Reads JSON Lines from blocks of whole lines, which may be only a range of their file."""
        before = b""
        for block in blocks:
            lines = _LineBlock(block, first_line, before=before)
            before = lines.last_character_above(len(lines))
            first_line += len(lines)
            findings.lines += len(lines)
            if skips_lines_before(first_line, findings):
                continue
            if self._records_path:
                wrappers = map(lines.record, range(len(lines)))
                yield from self._record_chunks(self._unwrapped(wrappers))
            else:
                yield from self._block_chunks(lines)

    def exact_batch(self, text: bytes) -> pa.RecordBatch | None:
        """Returns a row for each line, or None unless the fast parser can read every one."""
        lines = _LineBlock(text, first_line=1)
        return self._parse_fast(lines, 0, len(lines))

    def parse_rejects(self, rejects: Sequence[Reject]) -> Iterator[Chunk]:
        """Reads rejects again. One that lacked the array of rows is searched for it again."""
        runs = groupby(rejects, lambda reject: reject.cause.code == RejectCode.NO_ARRAY)
        for lacked_array, run in runs:
            records = [reject.record for reject in run]
            if lacked_array and self._records_path:
                yield from self._record_chunks(self._unwrapped(records))
            else:
                yield from self._record_chunks(records)

    def _unwrapped(self, wrappers: Iterable[Record | Reject]) -> Iterator[Record | Reject]:
        """Yields the rows that each object holds at `records_path`."""
        for wrapper in wrappers:
            if isinstance(wrapper, Reject):
                yield wrapper
                continue
            rows = split_line(wrapper, self._records_path)
            if rows is None:
                yield Reject(wrapper, no_array_cause(self._records_path))
                continue
            if not self._outer_fields.fields:
                yield from rows
                continue
            objects = split_line(wrapper, path=()) or []
            if objects == [wrapper]:
                yield from self._with_outer_values(wrapper, rows)
            else:  # Several share the line, and each has outer values of its own.
                yield from self._unwrapped(objects)

    def _with_outer_values(
        self, wrapper: Record, rows: list[Record | Reject]
    ) -> Iterator[Record | Reject]:
        """Writes the wrapper's outer values into each row's text, so that a reject has them too."""
        try:
            values, _ = match_members({"$": parse_record(wrapper.text)}, self._outer_fields, "")
        except BadRow as cause:
            yield Reject(wrapper, BadRow(None, cause.reason, RejectCode.NO_ARRAY))
            return
        unclosed_values = json_text(values).encode(errors="backslashreplace")[:-1]
        for row in rows:
            if values and isinstance(row, Record) and row.text.startswith(b"{"):
                comma = b"," if row.text[1:-1].strip() else b""
                yield Record(row.line, unclosed_values + comma + row.text[1:])
            else:
                yield row

    def _record_chunks(self, items: Iterable[Record | Reject]) -> Iterator[Chunk]:
        items = iter(items)
        while group := list(islice(items, streams.MOST_ROWS)):
            records = [item for item in group if isinstance(item, Record)]
            refused = [item for item in group if isinstance(item, Reject)]
            if records:
                yield from self._block_chunks(_LineBlock.from_records(records))
            if refused:
                yield Chunk.from_rejects(refused)

    def _block_chunks(self, lines: _LineBlock) -> Iterator[Chunk]:
        """Yields a chunk for each run that the fast parser read, and for the lines in between."""
        all_runs = self._runs(lines, 0, len(lines))
        for is_fast, group in groupby(all_runs, lambda run: run.batch is not None):
            runs = list(group)
            if is_fast:
                yield from (_fast_chunk(lines, run) for run in runs)
            else:
                yield _careful_chunk(lines, runs[0].start, runs[-1].stop)

    def _parse_fast(self, lines: _LineBlock, start: int, stop: int) -> pa.RecordBatch | None:
        parser = self._fast_parser
        if parser and parser.is_usable and lines.all_braced(start, stop):
            return parser.parse(lines.view(start, stop), stop - start)
        if self._event_parser and self._event_parser.is_usable:
            others = lines.unbraced(start, stop)
            if all(lines.record(index).text == b"null" for index in others):
                return self._event_parser.parse(lines.view(start, stop), stop - start - len(others))
        return None

    def _runs(self, lines: _LineBlock, start: int, stop: int) -> Iterator[_Run]:
        """Cuts the lines into runs, so that the fast parser reads those around a line it cannot."""
        batch = self._parse_fast(lines, start, stop)
        is_short = stop - start <= _CAREFUL_LINES
        if batch is not None or is_short or not self._is_worth_cutting(lines, start, stop):
            yield _Run(start, stop, batch)
            return
        step = max(math.ceil((stop - start) / _FAN_OUT), _CAREFUL_LINES)
        for part_start in range(start, stop, step):
            yield from self._runs(lines, part_start, min(part_start + step, stop))

    def _is_worth_cutting(self, lines: _LineBlock, start: int, stop: int) -> bool:
        """Whether the fast parser reads the first, the middle or the last line by itself.

        If it refuses all three, it would refuse most, and cutting would only cost time.
        """
        probes = (start, (start + stop) // 2, stop - 1)
        return any(self._parse_fast(lines, index, index + 1) is not None for index in probes)


def _outer_fields(schema: Struct | None) -> Struct:
    """Returns a field for each `from` that starts with `$.`, at the object around the rows."""
    fields = schema.with_sources if schema else ()
    sources = dict.fromkeys(source for field in fields for source in field.sources)
    outer = (source for source in sources if source.startswith("$."))
    return Struct(tuple(Field(source, STRING, sources=(source,)) for source in outer))


def parse_record(text: bytes) -> dict[str, Any]:
    """Parses one JSON object on the careful path. Raises BadRow."""
    try:
        value = parse_json(text.decode())
    except UnicodeDecodeError as error:
        raise BadRow(None, f"at byte {error.start + 1}, {NOT_TEXT}", RejectCode.ENCODING) from error
    if not isinstance(value, dict):
        raise BadRow(*NOT_AN_OBJECT.args)
    if len(value) > MOST_COLUMNS:
        raise BadRow(
            None, f"it has over {MOST_COLUMNS:,} keys; put them in a map", RejectCode.TOO_LARGE
        )
    return value


def _fast_chunk(lines: _LineBlock, run: _Run) -> Chunk:
    nulls = lines.unbraced(run.start, run.stop)
    indexes = np.delete(np.arange(run.start, run.stop), [index - run.start for index in nulls])

    def record(position: int) -> Record:
        return lines.record(int(indexes[position]))

    def values(position: int) -> dict[str, Any]:
        return parse_record(record(position).text)

    refused = [Reject(lines.record(index), NOT_AN_OBJECT) for index in nulls]
    return Chunk(len(indexes), run.batch, record, values, refused, lines.line_numbers(indexes))


def _careful_chunk(lines: _LineBlock, start: int, stop: int) -> Chunk:
    """Parses lines one at a time. A line that holds several objects gives a row for each."""
    rows = []
    records = []
    refused = []

    def take(record: Record, may_split: bool) -> None:
        try:
            rows.append(parse_record(record.text))
            records.append(record)
        except BadRow as cause:
            parts = None
            if may_split and may_hold_records(record.text):
                parts = split_line(record, path=())
            if parts is None or parts == [record]:
                refused.append(Reject(record, cause))
                return
            for part in parts:
                take(part if isinstance(part, Record) else part.record, may_split=False)

    for index in range(start, stop):
        record = lines.record(index)
        if not record.text.strip():
            continue
        if lines.is_continuation(index):
            refused.append(Reject(record, _PART_OF_ANOTHER))
        else:
            take(record, may_split=not lines.originals)
    return Chunk.from_rows(rows, records.__getitem__, refused)
