"""Finds the records in JSON that is not one object a line, holding one record at a time.

Only quotes and brackets are looked at, so a record that is not valid JSON is still found.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.plan import Record, Reject
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.json_text import MOST_VALUES, TOO_MANY_VALUES, outside_strings
from icefeed.schema.types import fold_name

HEAD_BYTES = 4 * 1024**2
NOT_AN_OBJECT = BadRow(None, "it is not a JSON object", RejectCode.INVALID_JSON)

_SEPARATORS = b" \t\r\n,\x1e"
_KEY = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*\Z')
_LONGEST_KEY_BYTES = 1024
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[(\s*[{\]]|[ \t\r]*\n)")
_PRETTY_OBJECT = re.compile(rb'\n\{\r?\n\s*"')
_ARRAY_AFTER_A_REMARK = re.compile(rb"\s*[^\s{\[][^\n]*\n\[\r?\n")
_RUN_TOGETHER = re.compile(rb"\}[\s,]*\{")
# Matches an unindented object on a line of its own, which neither a comma nor a bracket follows.
_RECORD_LINE = re.compile(rb"\n\{[^\n]*\}\r?\n\s*[^\s,\]}]")
_PROBED_BYTES = 64 * 1024
_LINES_THAT_PROVE = 4

_Role = str | int
"""What an array or object is to the splitter. A number is an object on the way to the rows, which
is searched for the step of `records_path` with that index."""
_TOP = "top"
"""The file itself, or an array in it whose objects each hold rows at `records_path`."""
_ITEMS = "items"
"""The array of rows."""
_RECORD = "record"
_SKIPPED = "skipped"
"""A value that is not on the way to the rows."""


class Brackets(NamedTuple):
    """The brackets and braces of a text that stand outside strings, as three NumPy arrays."""

    positions: Any
    is_opening: Any
    depths: Any
    """The depth just outside each: before an opening one, and after a closing one."""


class _Wrapper(NamedTuple):
    """An object in which the rows are still sought. If it has none, it becomes a reject."""

    line: int
    start: int
    """Its offset in the splitter's present text."""
    earlier_text: bytes
    """Its part in the blocks before that text."""


def no_array_cause(path: Sequence[str]) -> BadRow:
    reason = f"it has no array of objects at {'.'.join(path)} (source.file.json.records_path)"
    return BadRow(None, reason, RejectCode.NO_ARRAY)


def is_document(head: bytes, has_path: bool) -> bool:
    """Whether a file that starts like this must be split by its brackets, and not by its lines.

    Either mistake is costly. Read by lines, a document would give up its inner objects as rows.
    Read as a document, JSON Lines would lose all that follows one bad line.
    """
    first, _, rest = head.lstrip().partition(b"\n")
    first = first.rstrip()
    is_one_line = not rest or rest.isspace()
    if is_one_line and (has_path or len(head) >= HEAD_BYTES):
        return True
    # No document has a line with a whole record. If this file does, an odd first line is only bad.
    has_record_lines = bool(_RECORD_LINE.search(head, 0, _PROBED_BYTES))
    if first.startswith(b"["):
        is_line_of_several = first.endswith(b"]") and not is_one_line
        return bool(_ARRAY_OF_RECORDS.match(head)) and not (is_line_of_several or has_record_lines)
    if is_one_line:
        return first.startswith(b"{") and bool(_RUN_TOGETHER.search(first))
    if _ARRAY_AFTER_A_REMARK.match(head) and not has_record_lines:
        return True
    if first == b"{" and not (has_record_lines or rest.lstrip().startswith(b"{")):
        return True
    if _has_one_byte_line(head) and _PRETTY_OBJECT.search(head):
        return True
    return (
        first.startswith(b"{")
        and not first.endswith(b"}")
        and _first_value_spans_lines(head, has_record_lines)
    )


def _has_one_byte_line(head: bytes) -> bool:
    """Whether some line's second byte is a line end. Much faster to rule out than a pattern."""
    data = np.frombuffer(head, np.uint8)
    seconds = data[2:][np.flatnonzero(data[:-2] == ord("\n"))]
    return bool(((seconds == ord("\n")) | (seconds == ord("\r"))).any())


def _first_value_spans_lines(head: bytes, has_record_lines: bool) -> bool:
    """Whether the first value has several lines, or stays valid JSON for the first few."""
    text = head.decode(errors="replace").lstrip()
    try:
        return "\n" in text[: json.JSONDecoder().raw_decode(text)[1]]
    except json.JSONDecodeError as error:
        return error.lineno >= _LINES_THAT_PROVE and not has_record_lines
    except (RecursionError, ValueError):
        return False


def find_brackets(text: bytes | memoryview) -> Brackets:
    data, is_outside = outside_strings(text)
    braces = data | 0x20  # It turns [ and ] into { and }.
    positions = np.flatnonzero(((braces == ord("{")) | (braces == ord("}"))) & is_outside)
    is_opening = braces[positions] == ord("{")
    depths = np.cumsum(np.where(is_opening, 1, -1)) - is_opening
    return Brackets(positions, is_opening, depths)


class Splitter:
    """Cuts a document into records as its blocks are fed to it.

    The records are the objects of the array at `path`. Without a path, they are the objects at the
    top, or in an array there.
    """

    def __init__(self, path: Sequence[str], first_line: int = 1) -> None:
        self._path = [fold_name(step) for step in path]
        self._no_array_cause = no_array_cause(path)
        # A path may start inside a top array. No bracket deeper than a record's own is looked at.
        self._record_depth = len(path) + 2 if path else 1
        self._open: list[_Role] = []
        self._text = b""
        self._done = 0  # The offset up to which the text has been dealt with.
        self._line = first_line
        self._line_offset = 0  # The offset that `_line` is the line of.
        self._wrapper: _Wrapper | None = None

    def feed(self, data: bytes) -> Iterator[Record | Reject]:
        """Yields the records that this block completes, and a reject for anything between them."""
        self._carry_over(data)
        positions, is_opening, depths = find_brackets(self._text)
        depths += len(self._open)
        carried_brackets = np.searchsorted(positions, len(self._text) - len(data))
        if carried_brackets > 2 * MOST_VALUES:
            raise BrokenFile(
                f"in line {self._line:,}, {TOO_MANY_VALUES}; check its brackets, or set "
                "source.file.json.records_path to the array of rows"
            )
        is_shallow = depths <= self._record_depth
        shallow = (part[is_shallow].tolist() for part in (positions, is_opening, depths))
        # The role of the record, or the skipped value, whose closing bracket is awaited.
        awaited: _Role | None = None
        for position, opens, depth in zip(*shallow, strict=True):
            if awaited is None:
                yield from self._junk_before(position)
                if opens:
                    awaited = self._enter(position)
                else:
                    yield from self._leave(position)
            elif not opens and depth == len(self._open):
                if awaited == _RECORD:
                    yield Record(self._line_at(self._done), self._text[self._done : position + 1])
                self._done = position + 1
                awaited = None

    def end(self) -> Iterator[Record | Reject]:
        """Yields what is left after the last block. Raises if an outer bracket is still open."""
        if self._open:
            raise BrokenFile("the JSON is cut off, or lacks a bracket; upload the whole file again")
        # After an object that never closed, a brace at the start of a line is the next one.
        for rest in self._junk_before(len(self._text)):
            line = rest.record.line
            for text in re.split(rb"\n(?=\{)", rest.record.text):
                yield Record(line, text)
                line += text.count(b"\n") + 1

    def _carry_over(self, data: bytes) -> None:
        """Drops the text that has been dealt with, and appends a new block to the rest."""
        self._line_at(self._done)  # The dropped lines must be counted first.
        if self._wrapper:
            earlier_text = self._wrapper_text(self._wrapper)
            self._wrapper = _Wrapper(self._wrapper.line, start=0, earlier_text=earlier_text)
            streams.check_record_size(earlier_text, streams.JSON_ADVICE)
        rest = self._text[self._done :]
        streams.check_record_size(rest, streams.JSON_ADVICE)
        self._text = rest + data
        self._done = 0
        self._line_offset = 0

    def _wrapper_text(self, wrapper: _Wrapper) -> bytes:
        return wrapper.earlier_text + self._text[wrapper.start : self._done]

    def _junk_before(self, position: int) -> Iterator[Reject]:
        """Yields a reject if more than commas and space stand where a record should begin."""
        gap = self._text[self._done : position]
        junk = gap.strip(_SEPARATORS)
        if junk and not isinstance(self._role, int):
            yield Reject(Record(self._line_at(self._done + gap.index(junk)), junk), NOT_AN_OBJECT)

    def _enter(self, position: int) -> _Role | None:
        """Handles an opening bracket. Returns the value's role if it is taken or skipped whole."""
        role = self._role_at(position)
        self._done = position
        if role in (_RECORD, _SKIPPED):
            return role
        if role == 0:
            self._wrapper = _Wrapper(self._line_at(position), start=position, earlier_text=b"")
        elif role == _ITEMS:
            self._wrapper = None
        self._open.append(role)
        self._done += 1
        return None

    def _leave(self, position: int) -> Iterator[Reject]:
        """Handles a closing bracket. Yields a reject if it ends a wrapper that had no rows."""
        is_brace = self._text[position] == ord("}")
        is_in_object = isinstance(self._role, int)
        if not self._open or is_brace != is_in_object:
            raise BrokenFile(
                f"the JSON's brackets or quotes do not match by line {self._line_at(position)}; "
                "correct it, or write one object a line"
            )
        self._done = position + 1
        role = self._open.pop()
        if role == 0 and self._wrapper:
            record = Record(self._wrapper.line, self._wrapper_text(self._wrapper))
            self._wrapper = None
            yield Reject(record, self._no_array_cause)

    def _role_at(self, position: int) -> _Role:
        """Returns the role of the array or object that opens at this position."""
        parent = self._role
        is_array = self._text[position] == ord("[")
        if isinstance(parent, int):
            is_last_step = parent == len(self._path) - 1
            if is_array != is_last_step or self._key_before(position) != self._path[parent]:
                return _SKIPPED
            return _ITEMS if is_last_step else parent + 1
        if parent == _ITEMS or (is_array and self._open):
            return _RECORD
        if self._path:
            return _TOP if is_array else 0
        return _ITEMS if is_array else _RECORD

    def _key_before(self, position: int) -> str | None:
        match = _KEY.search(self._text, max(self._done, position - _LONGEST_KEY_BYTES), position)
        try:
            return fold_name(json.loads(match[1])) if match else None
        except ValueError:
            return None

    @property
    def _role(self) -> _Role:
        return self._open[-1] if self._open else _TOP

    def _line_at(self, position: int) -> int:
        """Returns the line of a position. Positions must be asked for in order."""
        self._line += self._text.count(b"\n", self._line_offset, position)
        self._line_offset = position
        return self._line


def may_hold_records(line: bytes) -> bool:
    """Whether a line is empty or in brackets. This spares most bad lines a `split_line`."""
    text = line.strip(_SEPARATORS)
    return not text or (text[:1] in b"{[" and text[-1:] in b"}]")


def split_line(line: Record, path: Sequence[str]) -> list[Record | Reject] | None:
    """Cuts one line into the records at `path`.

    Returns None unless the line is nothing but whole objects, or arrays of them.
    """
    splitter = Splitter(path, line.line)
    items: list[Record | Reject] = []
    try:
        for start in range(0, len(line.text), HEAD_BYTES):
            items += splitter.feed(line.text[start : start + HEAD_BYTES])
        leftovers = list(splitter.end())
    except BrokenFile:
        return None
    has_junk = any(isinstance(item, Reject) and item.cause is NOT_AN_OBJECT for item in items)
    return None if leftovers or has_junk else items
