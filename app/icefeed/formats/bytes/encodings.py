"""Reads text as blocks of UTF-8. Its encoding is that of its byte order mark, or the config's."""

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
"""How the files of Office before 2007 start, such as those named `.xls`."""
NOT_TEXT = "not UTF-8 text, nor in a configured encoding; set source.file.encoding"
HOLE = bytes(8)
"""So many NUL bytes in a row are where a log was truncated, or where a crash lost its end."""
_HOLES = re.compile(HOLE + b"+")
# A few letters of a double-byte code page may be valid UTF-8 too.
_LETTERS_BEYOND_CHANCE = 4
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: UTF_8,
}
_TYPED_FORMAT_START = re.compile(
    rb"(?P<parquet>PAR[1E][\0-\x1f])|(?P<avro>Obj\x01)|(?P<orc>ORC[\s\S]*[\0-\x08])"
)


def detect_typed_format(head: bytes) -> str | None:
    """Returns "parquet", "avro" or "orc" if a file starts as one of those does."""
    match = _TYPED_FORMAT_START.match(head)
    return match.lastgroup if match else None


def is_text(data: bytes) -> bool:
    """Whether the bytes are valid UTF-8."""
    return data.isascii() or data.decode(errors="replace").encode() == data


def is_utf_8(encoding: str | None) -> bool:
    """Whether this names UTF-8. So does None, as that is the default."""
    return codecs.lookup(encoding or UTF_8).name.startswith(UTF_8)


def is_plain_utf_8(head: bytes) -> bool:
    """Whether a file's first bytes show no other encoding, by a byte order mark or a NUL."""
    return is_utf_8(_BYTE_ORDER_MARKS.get(_byte_order_mark(head))) and b"\0" not in head


def utf_8_blocks(
    source: streams.PeekedStream,
    encoding: str | None,
    findings: Findings,
    *,
    has_raw_bytes: bool = False,
    is_padded: bool = False,
) -> Iterator[bytes]:
    """Returns a file's text as blocks of UTF-8. Raises BrokenFile if it is no text.

    Bytes that the encoding lacks are passed on, to cost their own rows only. With `has_raw_bytes`,
    NUL and Ctrl-Z are data, as in a database's export. With `is_padded`, NUL bytes may fill a
    field, and stay.
    """
    if typed_format := detect_typed_format(source.head):
        raise BrokenFile(f"it is {typed_format}, not text; set source.file.format, or exclude it")
    if source.head.startswith(OLD_OFFICE):
        raise IsWorkbook
    drops_holes = not (has_raw_bytes or is_padded)
    mark = _byte_order_mark(source.head)
    blocks = streams.skip_bytes(streams.raw_blocks(source), len(mark))
    encoding = _BYTE_ORDER_MARKS.get(mark, encoding) or UTF_8
    if is_utf_8(encoding):
        head = source.head
        if head.startswith(HOLE) and drops_holes:
            head, blocks = streams.with_head(_without_holes(blocks, findings), len(head))
        if b"\0" in head.partition(b"\n")[0] and not has_raw_bytes:
            raise BrokenFile(
                "it is binary, or UTF-16 without a byte order mark; check source.file.format and "
                "source.file.encoding, or exclude it"
            )
    else:
        findings.detect(encoding=encoding)
        findings.note(NoteKind.ENCODING, encoding)
        if not mark:
            blocks = _refusing_utf_8(blocks, encoding)
        blocks = _decoded(blocks, encoding)
    if drops_holes:
        blocks = _without_holes(blocks, findings)
    if not has_raw_bytes:
        blocks = streams.without_end_mark(blocks)
    return streams.with_few_lines(blocks)


def redecoded(text: bytes, read_as: str, encoding: str | None) -> bytes:
    """Decodes a rejected record by the encoding that is now configured.

    Its file was decoded as `read_as`. A record that was all text that way is returned as it is.
    """
    if encoding is None or is_text(text):
        return text
    try:
        original = text.decode(errors="surrogateescape").encode(read_as, "surrogateescape")
        return original.decode(encoding).encode()
    except UnicodeError:
        return text  # It is rejected again.


def _without_holes(blocks: Iterator[bytes], findings: Findings) -> Iterator[bytes]:
    """Drops each hole that starts a line. One inside a line is only shortened."""
    before = b"\n"  # The last byte that was yielded.
    held = b""  # The NUL bytes at the end of the last block, which may go on in the next.
    for block in blocks:
        if held or b"\0" in block:
            text = held + block
            body = text.rstrip(b"\0")
            held = text[len(body) :][: len(HOLE)]
            short = _HOLES.sub(HOLE, before + body)
            if b"\n" + HOLE in short:
                findings.note(NoteKind.NUL_BYTES, "those between lines")
            block = short.replace(b"\n" + HOLE, b"\n")[1:]
        if block:
            before = block[-1:]
            yield block
    if before + held == b"\n" + HOLE:
        findings.note(NoteKind.NUL_BYTES, "those between lines")
    elif held:
        yield held


def _byte_order_mark(head: bytes) -> bytes:
    return next(filter(head.startswith, _BYTE_ORDER_MARKS), b"")


def _refusing_utf_8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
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
