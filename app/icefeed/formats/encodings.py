"""Text in any encoding as blocks of UTF-8."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.plan import Findings

WESTERN = "cp1252"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = re.compile(
    rb"(?P<parquet>PAR[1E][\0-\x1f])|(?P<avro>Obj\x01)|(?P<orc>ORC[\s\S]*[\0-\x08])"
)
_UTF_8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")
# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]"  # No character.
    rb"|[\xc0-\xff]{4}"  # A whole word of accents: Cyrillic, Greek, Hebrew or Chinese.
    rb"|[a-z][\x8a\x8c\x8e\x9f\xc0-\xd6\xd8-\xde]"  # A capital inside a word.
    rb"|[A-Za-z][\xa1\xa3\xa5\xa6\xac\xb1\xb3\xb6\xbc][A-Za-z\xc0-\xff]"  # A symbol inside one.
    rb"|[a-z][\x83\x87\x88\x98\xaf\xb8\xb9\xbe\xbf]"
    rb"|[\x82\x83][^ ][\x82\x83]"  # Japanese.
)
# No text in a code page has these and no other accents.
_BYTES_OF_DAMAGE = b"\x81\x8d\x8f\x90\x9d\xfe\xff"
_JUDGED_BYTES = 256 * 1024


class UnknownEncoding(BrokenFile):
    def __init__(self, sample: bytes) -> None:
        from charset_normalizer import from_bytes  # It is slow to import, and seldom needed.

        best = from_bytes(sample).best()
        self.guess = best.encoding if best else None
        hint = f", perhaps to {self.guess}" if self.guess else ""
        super().__init__(
            f"it is neither UTF-8 nor Western text; set source.file.csv.encoding{hint}"
        )


def typed_format_of(head: bytes) -> str | None:
    match = _OTHER_FORMATS.match(head)
    return match.lastgroup if match else None


def is_plain_utf_8(head: bytes) -> bool:
    return _announced(head)[0] in (None, "utf-8") and b"\0" not in head


def utf_8_blocks(
    source: streams.Peeked, encoding: str | None, found: Findings, allows_code_pages: bool
) -> Iterator[bytes]:
    """Bytes of a UTF-8 file that are not UTF-8 are passed on, to cost their own rows only."""
    if other := typed_format_of(source.head):
        raise BrokenFile(f"it is {other}, not text; set source.file.format, or exclude it")
    announced, mark_bytes = _announced(source.head)
    blocks = streams.after(streams.raw_blocks(source), mark_bytes)
    encoding = announced or encoding
    if encoding is None and b"\0" in source.head.partition(b"\n")[0]:
        raise BrokenFile("it is binary, not text; check source.file.format, or exclude it")
    if encoding is None:
        return _by_content(blocks, found) if allows_code_pages else blocks
    return (
        blocks if codecs.lookup(encoding).name.startswith("utf-8") else _decoded(blocks, encoding)
    )


def _announced(head: bytes) -> tuple[str | None, int]:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    for encoding, text, zeros in (("utf-16-le", 0, 1), ("utf-16-be", 1, 0)):
        if len(head) >= 4 and all(head[text::2]) and not any(head[zeros::2][:2]):
            return encoding, 0
    return None, 0


def _by_content(blocks: Iterator[bytes], found: Findings) -> Iterator[bytes]:
    """ASCII is the same in all of them, so the first other bytes decide."""
    for block in blocks:
        if block.isascii():
            yield block
            continue
        first = re.search(rb"[\x80-\xff]", block)
        start = max(first.start() - 1000, 0) if first else 0
        head, rest = streams.with_head(chain([block], blocks), start + _JUDGED_BYTES)
        if _is_utf_8(head[start:]):
            yield from rest
            return
        if _NOT_WESTERN.search(head, start):
            raise UnknownEncoding(head[start:])
        found.settings["csv.encoding"] = WESTERN
        found.notes.add("is not UTF-8, and was read as Windows-1252 (source.file.csv.encoding)")
        yield from _decoded(rest, WESTERN)


def _is_utf_8(sample: bytes) -> bool:
    """Or UTF-8 with a few damaged bytes."""
    if sample.translate(None, _BYTES_OF_DAMAGE).isascii():
        return True
    faults = codecs.utf_8_decode(sample, "replace", False)[0].count("\ufffd")
    if len(sample) < _JUDGED_BYTES:  # The end of the file, where nothing is still to come.
        faults = sample.decode(errors="replace").count("\ufffd")
    return faults == 0 or faults <= len(_UTF_8_CHARACTER.findall(sample))


def _decoded(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield from filter(None, (decoder.decode(block).encode() for block in blocks))
        yield from filter(None, [decoder.decode(b"", final=True).encode()])
    except UnicodeError as error:
        raise BrokenFile(
            f"it is not {encoding} text throughout, or is cut off; check source.file.csv.encoding"
        ) from error
