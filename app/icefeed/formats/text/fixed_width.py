"""Cuts lines at fixed widths, and tells a last line that was cut off from one that is trimmed."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from icefeed.formats.bytes.encodings import UTF_8, is_utf_8
from icefeed.formats.plan import Record
from icefeed.schema.text import BadRow, Code
from icefeed.schema.types import STRING, Field

CUT_SHORT = BadRow(
    None,
    "it is short and has no line end, so the file seems to be cut off; upload the whole file, "
    "with a line end after its last line",
    Code.FRAGMENT,
)
_IN_BYTES = BadRow(
    None,
    "it seems to be padded in bytes; set source.file.text.widths_in to bytes or characters",
    Code.AMBIGUOUS,
)
_ON_SCREEN = BadRow(
    None,
    "it seems to be padded for a screen, where some characters take two places; cut it with "
    "source.file.text.pattern, or set text.widths_in to characters",
    Code.AMBIGUOUS,
)
_SPLITS_A_CHARACTER = BadRow(
    None,
    "a field ends inside a character; check source.file.text.widths and widths_in",
    Code.ENCODING,
)
# So many lines that all fill the last field show that it is never shorter.
_LINES_THAT_PROVE = 10


class Cutter:
    """Cuts a line into the fields of fixed width."""

    def __init__(self, widths: Sequence[int], unit: str | None, encoding: str | None) -> None:
        """Without a `unit`, it counts characters, and refuses a line that speaks against that."""
        self.spans = list(pairwise(accumulate(widths, initial=0)))
        self.width = sum(widths)
        self._unit = unit
        self._encoding = UTF_8 if is_utf_8(encoding) else str(encoding)
        self._is_ascii_plain = len("a".encode(self._encoding)) == 1

    def cells(self, text: str) -> list[str | None]:
        """The fields without their padding. Raises BadRow."""
        if self._unit == "bytes" and not (self._is_ascii_plain and text.isascii()):
            self._check_length(self.length(text.rstrip()))
            try:
                return self._by_bytes(self._encoded(text))
            except UnicodeDecodeError:
                raise _SPLITS_A_CHARACTER from None
        if len(text) > self.width:
            self._check_length(len(text.rstrip()))
        cells = [text[start:end].strip() or None for start, end in self.spans]
        if self._unit is None and len(text) < self.width and not text.isascii():
            self._check_is_in_characters(text, cells)
        return cells

    def names(self, line: bytes) -> list[bytes | None]:
        """The cells of a line that may be a header, whatever is wrong with it."""
        text = line.decode(errors="replace")
        if self._unit == "bytes":
            cells = self._by_bytes(text.encode(self._encoding, "replace"), "replace")
        else:
            cells = [text[start:end].strip() for start, end in self.spans]
        return [(cell or "").encode() for cell in cells]

    def length(self, text: str) -> int:
        return len(self._encoded(text)) if self._unit == "bytes" else len(text)

    def _encoded(self, text: str) -> bytes:
        """Encodes the text, without the byte order mark that some encodings put first."""
        return text.encode(self._encoding, "replace").removeprefix("".encode(self._encoding))

    def _by_bytes(self, data: bytes, errors: str = "strict") -> list[str | None]:
        cut = (data[start:end].decode(self._encoding, errors) for start, end in self.spans)
        return [cell.strip() or None for cell in cut]

    def _check_length(self, length: int) -> None:
        if length > self.width:
            unit = self._unit or "characters"
            reason = f"it has {length:,} {unit}, not {self.width:,} (source.file.text.widths)"
            raise BadRow(None, reason, Code.CELL_COUNT)

    def _check_is_in_characters(self, text: str, cells: list[str | None]) -> None:
        """Raises if a short line may be padded in another unit, which gives it other values."""
        data = self._encoded(text)
        if self._is_ascii_plain and len(data.rstrip()) <= self.width:
            try:
                in_bytes = self._by_bytes(data)
            except UnicodeDecodeError:
                in_bytes = cells
            # The double-byte code pages are nearly always padded in bytes.
            is_usual = self._encoding != UTF_8 or len(data) == self.width
            is_as_likely = is_usual or _words(in_bytes) <= _words(cells)
            if in_bytes != cells and is_as_likely:
                raise _IN_BYTES
        # An empty string stands for the second place of a wide character.
        places = [p for c in text for p in ((c, "") if _is_wide(c) else (c,))]
        if len(places) == self.width:
            on_screen = ["".join(places[start:end]).strip() or None for start, end in self.spans]
            if on_screen != cells:
                raise _ON_SCREEN


class LineEnds:
    """Finds out whether a file's last line was cut off: it is, if it has no line end and stops
    where none of the other lines does."""

    def __init__(self, cutter: Cutter) -> None:
        self.cut_line: int | None = None
        self._cutter = cutter
        self._is_ended = True

    def watching(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        last = b"\n"
        for block in blocks:
            last = block[-1:] or last
            yield block
        self._is_ended = last in b"\r\n"

    def marking(
        self, lines: Iterator[list[Record]], fields: Sequence[Field | None]
    ) -> Iterator[list[Record]]:
        """Passes the lines on, and sets `cut_line` before the last of them."""
        earlier: list[Record] = []
        held: list[Record] = []
        for some in filter(None, lines):
            if held:
                earlier = held
                yield held
            held = some
        if held and not self._is_ended:
            others = [one.text.decode(errors="replace") for one in (*earlier, *held[:-1])]
            last = held[-1].text.decode(errors="replace")
            if self._is_cut(last, [text for text in others if text.strip()], fields):
                self.cut_line = held[-1].line
        yield held

    def _is_cut(self, last: str, others: list[str], fields: Sequence[Field | None]) -> bool:
        spans = self._cutter.spans
        length = self._cutter.length(last)
        if length >= self._cutter.width:
            return False
        position = next(at for at, (_, end) in enumerate(spans) if length < end)
        start, end = spans[position]
        field = fields[position]
        cell = last[len(last) - (length - start) :]
        is_text = field.type == STRING if field else not cell.strip().isdigit()
        if not others:  # Only a value that is filled up from the left shows that it had more.
            return not is_text and len(cell) > 1 and cell[0] in " 0" and cell[1] not in ".,"
        short = {n for n in map(self._cutter.length, others) if n < self._cutter.width}
        if short:
            return not (is_text or length == start or any(start < n < end for n in short))
        # The other lines may fill their last field by chance.
        is_padded = any(text.endswith(" ") for text in (*others, last))
        may_be_trimmed = is_text and not is_padded and len(others) < _LINES_THAT_PROVE
        return not (may_be_trimmed and position == len(spans) - 1)


def _words(cells: Sequence[str | None]) -> int:
    """A cut through a word makes one more."""
    return sum(len(cell.split()) for cell in cells if cell)


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"
