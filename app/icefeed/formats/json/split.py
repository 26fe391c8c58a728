"""Finds the records in JSON that is not one object a line, holding one record at a time.

Only quotes and brackets are looked at, so a record that is not valid JSON is still found.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.plan import Record, Reject
from icefeed.schema.json_text import MOST_VALUES, TOO_MANY_VALUES, outside_strings
from icefeed.schema.text import BadRow, Code
from icefeed.schema.types import folded

HEAD_BYTES = 4 * 1024**2
NOT_AN_OBJECT = BadRow(None, "it is not a JSON object", Code.INVALID_JSON)

_BETWEEN = b" \t\r\n,\x1e"
_KEY = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*\Z')
_LONGEST_KEY_BYTES = 1024
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[(\s*[{\]]|[ \t\r]*\n)")
_PRETTY_OBJECT = re.compile(rb'\n\{\r?\n\s*"')
_ARRAY_AFTER_A_REMARK = re.compile(rb"\s*[^\s{\[][^\n]*\n\[\r?\n")
_RUN_TOGETHER = re.compile(rb"\}[\s,]*\{")
_RECORD_LINE = re.compile(rb"\n\{[^\n]*\}\r?\n\s*[^\s,\]}]")
_PROBED_BYTES = 64 * 1024
_LINES_THAT_PROVE = 4
# What an open bracket is. A number stands for an object that holds that step of records_path.
_TOP, _ITEMS, _RECORD, _SKIPPED = "top", "items", "record", "skipped"
_Role = str | int


def no_array(path: Sequence[str]) -> BadRow:
    reason = f"it has no array of objects at {'.'.join(path)} (source.file.json.records_path)"
    return BadRow(None, reason, Code.NO_ARRAY)


def is_document(head: bytes, has_path: bool) -> bool:
    """Read by lines, a document would give up its inner objects as rows. Read as a document,
    lines would lose all that follows one bad line."""
    first, _, rest = head.lstrip().partition(b"\n")
    first = first.rstrip()
    is_one_line = not rest or rest.isspace()
    if is_one_line and (has_path or len(head) >= HEAD_BYTES):
        return True
    # No document has such a line, so then the first is only a bad one.
    has_lines = bool(_RECORD_LINE.search(head, 0, _PROBED_BYTES))
    if first.startswith(b"["):
        is_line_of_several = first.endswith(b"]") and not is_one_line
        return bool(_ARRAY_OF_RECORDS.match(head)) and not (is_line_of_several or has_lines)
    if is_one_line:
        return first.startswith(b"{") and bool(_RUN_TOGETHER.search(first))
    if _ARRAY_AFTER_A_REMARK.match(head) and not has_lines:
        return True
    if (first == b"{" and not (has_lines or rest.lstrip().startswith(b"{"))) or (
        _has_short_line(head) and _PRETTY_OBJECT.search(head)
    ):
        return True
    return first.startswith(b"{") and not first.endswith(b"}") and _spans_lines(head, has_lines)


def _has_short_line(head: bytes) -> bool:
    """A line end as a line's second byte. Much faster to rule out than a pattern."""
    data = np.frombuffer(head, np.uint8)
    seconds = data[2:][np.flatnonzero(data[:-2] == ord("\n"))]
    return bool(((seconds == ord("\n")) | (seconds == ord("\r"))).any())


def _spans_lines(head: bytes, has_lines: bool) -> bool:
    text = head.decode(errors="replace").lstrip()
    try:
        return "\n" in text[: json.JSONDecoder().raw_decode(text)[1]]
    except json.JSONDecodeError as error:
        return error.lineno >= _LINES_THAT_PROVE and not has_lines
    except (RecursionError, ValueError):
        return False


def brackets(text: bytes | memoryview) -> tuple[Any, Any, Any]:
    """Outside strings: their positions, whether each opens, and the depth just outside it."""
    data, is_outside = outside_strings(text)
    braces = data | 0x20  # It turns [ and ] into { and }.
    found = np.flatnonzero(((braces == ord("{")) | (braces == ord("}"))) & is_outside)
    opens = braces[found] == ord("{")
    return found, opens, np.cumsum(np.where(opens, 1, -1)) - opens


class Splitter:
    def __init__(self, path: Sequence[str], line: int = 1) -> None:
        self._path = [folded(step) for step in path]
        self._no_array = no_array(path)
        self._open: list[_Role] = []
        self._text = b""
        self._done = 0
        self._line, self._counted = line, 0
        # The object in which the path is still sought: its line, its start, and its earlier text.
        self._wrapper: tuple[int, int, bytes] | None = None

    def feed(self, data: bytes) -> Iterator[Record | Reject]:
        self._carry_over(data)
        positions, opens, depths = brackets(self._text)
        depths += len(self._open)
        if np.searchsorted(positions, len(self._text) - len(data)) > 2 * MOST_VALUES:
            raise BrokenFile(
                f"in line {self._line:,}, {TOO_MANY_VALUES}; check its brackets, or set "
                "source.file.json.records_path to the array of rows"
            )
        is_shallow = depths <= len(self._path) + 1 + bool(self._path)
        events = zip(
            *(part[is_shallow].tolist() for part in (positions, opens, depths)), strict=True
        )
        whole: _Role | None = None
        for position, is_open, depth in events:
            if whole is None:
                yield from self._before(position)
                whole = self._enter(position) if is_open else None
                yield from () if is_open else self._leave(position)
            elif not is_open and depth == len(self._open):
                if whole == _RECORD:
                    yield Record(self._line_at(self._done), self._text[self._done : position + 1])
                self._done, whole = position + 1, None

    def end(self) -> Iterator[Record | Reject]:
        if self._open:
            raise BrokenFile("the JSON is cut off, or lacks a bracket; upload the whole file again")
        # After an object that never closed, a brace at the start of a line is the next one.
        for rest in self._before(len(self._text)):
            line = rest.record.line
            for text in re.split(rb"\n(?=\{)", rest.record.text):
                yield Record(line, text)
                line += text.count(b"\n") + 1

    def _carry_over(self, data: bytes) -> None:
        self._line_at(self._done)
        if self._wrapper:
            line, start, earlier = self._wrapper
            self._wrapper = line, 0, earlier + self._text[start : self._done]
            streams.check_record_size(self._wrapper[2], streams.JSON_ADVICE)
        rest = self._text[self._done :]
        streams.check_record_size(rest, streams.JSON_ADVICE)
        self._text, self._done, self._counted = rest + data, 0, 0

    def _before(self, position: int) -> Iterator[Reject]:
        """Where records stand, only commas and space may stand between them."""
        gap = self._text[self._done : position]
        if (junk := gap.strip(_BETWEEN)) and not isinstance(self._role, int):
            yield Reject(Record(self._line_at(self._done + gap.index(junk)), junk), NOT_AN_OBJECT)

    def _enter(self, position: int) -> _Role | None:
        """Returns the role of a value that is taken or passed over whole."""
        role = self._role_at(position)
        self._done = position
        if role in (_RECORD, _SKIPPED):
            return role
        if role == 0:
            self._wrapper = self._line_at(position), position, b""
        elif role == _ITEMS:
            self._wrapper = None
        self._open.append(role)
        self._done += 1
        return None

    def _leave(self, position: int) -> Iterator[Reject]:
        is_brace = self._text[position] == ord("}")
        if not self._open or is_brace != isinstance(self._role, int):
            raise BrokenFile(
                f"the JSON's brackets or quotes do not match by line {self._line_at(position)}; "
                "correct it, or write one object a line"
            )
        self._done = position + 1
        if self._open.pop() == 0 and self._wrapper:
            (line, start, earlier), self._wrapper = self._wrapper, None
            yield Reject(Record(line, earlier + self._text[start : self._done]), self._no_array)

    def _role_at(self, position: int) -> _Role:
        parent, is_array = self._role, self._text[position] == ord("[")
        if isinstance(parent, int):
            is_last = parent == len(self._path) - 1
            if is_array != is_last or self._key_before(position) != self._path[parent]:
                return _SKIPPED
            return _ITEMS if is_last else parent + 1
        if parent == _ITEMS or (is_array and self._open):
            return _RECORD
        if self._path:
            return _TOP if is_array else 0
        return _ITEMS if is_array else _RECORD

    def _key_before(self, position: int) -> str | None:
        found = _KEY.search(self._text, max(self._done, position - _LONGEST_KEY_BYTES), position)
        try:
            return folded(json.loads(found[1])) if found else None
        except ValueError:
            return None

    @property
    def _role(self) -> _Role:
        return self._open[-1] if self._open else _TOP

    def _line_at(self, position: int) -> int:
        """Positions must be asked for in order."""
        self._line += self._text.count(b"\n", self._counted, position)
        self._counted = position
        return self._line


def may_hold_records(line: bytes) -> bool:
    """It spares most bad lines the cost of `records_of_line`."""
    text = line.strip(_BETWEEN)
    return not text or (text[:1] in b"{[" and text[-1:] in b"}]")


def records_of_line(line: Record, path: Sequence[str]) -> list[Record | Reject] | None:
    """None unless the line is nothing but whole objects, or arrays of them."""
    splitter = Splitter(path, line.line)
    try:
        starts = range(0, len(line.text), HEAD_BYTES)
        found = [one for at in starts for one in splitter.feed(line.text[at : at + HEAD_BYTES])]
        is_whole = not list(splitter.end())
    except BrokenFile:
        return None
    has_junk = any(isinstance(one, Reject) and one.cause is NOT_AN_OBJECT for one in found)
    return found if is_whole and not has_junk else None
