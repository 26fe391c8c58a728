"""JSON Lines. Arrow's parser takes what it can read exactly; the rest goes a line at a time."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.json_fast import FastParser
from icefeed.formats.plan import Chunk, Findings, Record, Reject
from icefeed.schema.records import Misfit, parse_json, shaped, text_type
from icefeed.schema.types import Struct

# A refused run of lines is cut in this many parts, until few enough are left to read carefully.
_FAN_OUT = 8
_CAREFUL_LINES = 16

_Run = tuple[int, int, pa.RecordBatch | None]


class _Lines:
    def __init__(self, block: bytes, first_line: int) -> None:
        self._block = block
        self._first_line = first_line
        self._bytes = np.frombuffer(block, np.uint8)
        self._ends = np.flatnonzero(self._bytes == ord("\n"))
        self._starts = np.concatenate(([0], self._ends + 1))

    def __len__(self) -> int:
        return len(self._ends)

    @cached_property
    def _braced(self) -> Any:
        last = self._ends - 1
        last -= self._bytes[last] == ord("\r")
        return (self._bytes[self._starts[:-1]] == ord("{")) & (self._bytes[last] == ord("}"))

    def all_braced(self, start: int, stop: int) -> bool:
        """If so no object spans two lines, and as many rows as lines means one on each."""
        return bool(self._braced[start:stop].all())

    def view(self, start: int, stop: int) -> memoryview:
        return memoryview(self._block)[self._starts[start] : self._starts[stop]]

    def record(self, index: int) -> Record:
        text = self._block[self._starts[index] : self._ends[index]]
        return Record(self._first_line + index, text.removesuffix(b"\r"))


class JsonReader:
    def __init__(self, schema: Struct) -> None:
        self._schema = schema
        self._text_schema = pa.schema(text_type(schema))
        self._fast = FastParser(schema)

    def chunks(self, blocks: Iterator[bytes], first_line: int, found: Findings) -> Iterator[Chunk]:
        """`blocks` hold whole lines."""
        for block in blocks:
            lines = _Lines(block, first_line + found.lines)
            found.lines += len(lines)
            for is_fast, group in groupby(self._runs(lines, 0, len(lines)), lambda r: bool(r[2])):
                runs = list(group)
                if is_fast:
                    chunks = [_fast_chunk(lines, start, batch) for start, _, batch in runs]
                else:
                    chunks = [self._careful_chunk(lines, runs[0][0], runs[-1][1], found)]
                for chunk in chunks:
                    found.present_fields.update(_with_values(chunk.batch))
                    yield chunk

    def _runs(self, lines: _Lines, start: int, stop: int) -> Iterator[_Run]:
        batch = None
        if lines.all_braced(start, stop):
            batch = self._fast.parse(lines.view(start, stop), stop - start)
        if batch is not None or stop - start <= _CAREFUL_LINES:
            yield start, stop, batch
            return
        step = max(-(-(stop - start) // _FAN_OUT), _CAREFUL_LINES)
        for part in range(start, stop, step):
            yield from self._runs(lines, part, min(part + step, stop))

    def _careful_chunk(self, lines: _Lines, start: int, stop: int, found: Findings) -> Chunk:
        rows, records, refused = [], [], []
        for record in map(lines.record, range(start, stop)):
            if not record.text.strip():
                continue
            try:
                row = shaped(parse_record(record.text), self._schema, "", found.unknown_fields)
                if not row:
                    raise Misfit(None, "the record has none of the schema's fields")
            except Misfit as misfit:
                refused.append(Reject(record, misfit))
            else:
                rows.append(row)
                records.append(record)
        batch = pa.RecordBatch.from_pylist(rows, self._text_schema)
        return Chunk(batch, lambda positions: [records[p] for p in positions], refused)


def parse_record(line: bytes) -> dict[str, Any]:
    try:
        value = parse_json(line.decode())
    except UnicodeDecodeError as error:
        raise Misfit(None, f"not UTF-8 text (byte {error.start + 1})") from error
    if not isinstance(value, dict):
        raise Misfit(None, "the line is not a JSON object")
    return value


def only_json_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Read by lines, a document would give up its inner objects as rows. Refuse it whole."""
    for index, block in enumerate(blocks):
        if index == 0:
            opening = block[:4096].lstrip().partition(b"\n")[0].rstrip()
            if opening in (b"{", b"[") or opening.replace(b" ", b"").startswith(b"[{"):
                raise BrokenFile(
                    "it is a JSON array or is pretty-printed; write it as one object a line"
                )
        yield block


def _fast_chunk(lines: _Lines, start: int, batch: pa.RecordBatch) -> Chunk:
    return Chunk(batch, lambda positions: [lines.record(start + p) for p in positions])


def _with_values(batch: pa.RecordBatch) -> Iterator[str]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.null_count < len(column):
            yield name
