"""Text as blocks of UTF-8. Its encoding is that of its byte order mark or the config."""

import codecs
import re
from collections.abc import Iterator

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import IsWorkbook
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings

UTF_8 = "utf-8"
OLD_OFFICE = b"\xd0\xcf\x11\xe0"
NOT_TEXT = "not UTF-8 text, nor in a configured encoding; set source.file.encoding"
HOLE = bytes(8)
"""So many NUL bytes in a row are where a log was truncated, or where a crash lost its end."""
_HOLES = re.compile(HOLE + b"+")
# A few letters of a double-byte code page may be valid UTF-8 too.
_LETTERS_BEYOND_CHANCE = 4
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: UTF_8,
}
_OTHER_FORMATS = re.compile(
    rb"(?P<parquet>PAR[1E][\0-\x1f])|(?P<avro>Obj\x01)|(?P<orc>ORC[\s\S]*[\0-\x08])"
)


def detect_typed_format(head: bytes) -> str | None:
    match = _OTHER_FORMATS.match(head)
    return match.lastgroup if match else None


def is_text(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="replace").encode() == data


def is_utf_8(encoding: str | None) -> bool:
    return codecs.lookup(encoding or UTF_8).name.startswith(UTF_8)


def is_plain_utf_8(head: bytes) -> bool:
    return is_utf_8(_MARKS.get(_mark_of(head))) and b"\0" not in head


def utf_8_blocks(
    source: streams.Peeked,
    encoding: str | None,
    found: Findings,
    has_raw_bytes: bool = False,
    is_padded: bool = False,
) -> Iterator[bytes]:
    """The text in UTF-8. Bytes that the encoding lacks are passed on, to cost their own rows only.

    With `has_raw_bytes`, NUL and Ctrl-Z are data, as in a database's export. With `is_padded`,
    NUL bytes may fill a field, and stay.
    """
    if other := detect_typed_format(source.head):
        raise BrokenFile(f"it is {other}, not text; set source.file.format, or exclude it")
    if source.head.startswith(OLD_OFFICE):
        raise IsWorkbook
    drops_holes = not (has_raw_bytes or is_padded)
    mark = _mark_of(source.head)
    blocks = streams.after(streams.raw_blocks(source), len(mark))
    encoding = _MARKS.get(mark, encoding) or UTF_8
    if is_utf_8(encoding):
        head = source.head
        if head.startswith(HOLE) and drops_holes:
            head, blocks = streams.with_head(_without_holes(blocks, found), len(head))
        if b"\0" in head.partition(b"\n")[0] and not has_raw_bytes:
            raise BrokenFile(
                "it is binary, or UTF-16 without a byte order mark; check source.file.format and "
                "source.file.encoding, or exclude it"
            )
    else:
        found.detect(encoding=encoding)
        found.note(NoteKind.ENCODING, encoding)
        blocks = _decoded(blocks if mark else _unless_utf_8(blocks, encoding), encoding)
    if drops_holes:
        blocks = _without_holes(blocks, found)
    if not has_raw_bytes:
        blocks = streams.without_end_mark(blocks)
    return streams.with_few_lines(blocks)


def redecoded(text: bytes, read_as: str, encoding: str | None) -> bytes:
    """A record that was not all text as it was read, in the encoding that is now configured."""
    if encoding is None or is_text(text):
        return text
    try:
        original = text.decode(errors="surrogateescape").encode(read_as, "surrogateescape")
        return original.decode(encoding).encode()
    except UnicodeError:
        return text  # It is rejected again.


def _without_holes(blocks: Iterator[bytes], found: Findings) -> Iterator[bytes]:
    """Drops each hole that starts a line. One inside a line is only shortened."""
    before = b"\n"
    held = b""
    for block in blocks:
        if held or b"\0" in block:
            text = held + block
            body = text.rstrip(b"\0")
            held = text[len(body) :][: len(HOLE)]
            short = _HOLES.sub(HOLE, before + body)
            if b"\n" + HOLE in short:
                found.note(NoteKind.NUL_BYTES, "those between lines")
            block = short.replace(b"\n" + HOLE, b"\n")[1:]
        if block:
            before = block[-1:]
            yield block
    if before + held == b"\n" + HOLE:
        found.note(NoteKind.NUL_BYTES, "those between lines")
    elif held:
        yield held


def _mark_of(head: bytes) -> bytes:
    return next(filter(head.startswith, _MARKS), b"")


def _unless_utf_8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Passes the blocks on, and raises at their end if they were UTF-8 and not only ASCII."""
    upper_half = bytes(range(128, 256))
    is_single_byte = len(upper_half.decode(encoding, "replace")) == len(upper_half)
    enough = 1 if is_single_byte else _LETTERS_BEYOND_CHANCE
    decoder = codecs.getincrementaldecoder(UTF_8)()
    letters: set[str] = set()
    for block in blocks:
        yield block
        try:
            text = decoder.decode(block)
        except UnicodeDecodeError:
            yield from blocks
            return
        if len(letters) < enough and not text.isascii():
            letters.update(letter for letter in set(text) if not letter.isascii())
    is_whole = not decoder.getstate()[0]
    if is_whole and len(letters) >= enough:
        raise BrokenFile(
            f"it is UTF-8, so reading it as {encoding} would garble its letters; set "
            "source.file.encoding to utf-8, or have the file saved with a byte order mark"
        )


def _decoded(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise BrokenFile(
            f"it is not {encoding} text throughout, or is cut off; check source.file.encoding"
        ) from error
