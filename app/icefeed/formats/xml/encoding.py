"""Decodes a file of XML. What the file declares comes before the config."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.encodings import UTF_8, is_utf_8, utf_8_blocks
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings
from icefeed.schema.text import shown

_ENCODING = re.compile(rb"""(?:\s|\xef\xbb\xbf)*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_REPLACEMENT = "\ufffd"


def decoded(source: streams.Peeked, configured: str | None, found: Findings) -> Iterator[bytes]:
    """Returns the file as blocks of UTF-8.

    The configured encoding serves where the file declares none. Where only one of the two says
    UTF-8, the bytes show which is right.
    """
    for wide in _WIDE_ENCODINGS:
        if source.start.startswith("<".encode(wide)):
            return utf_8_blocks(source, wide, found)
    declared = declared_encoding(source.start)
    if declared and not _is_known(declared):
        if not configured:
            raise BrokenFile(
                f"its encoding {shown(declared)} is not known; set source.file.encoding"
            )
        declared = None
    has_mark = source.start.startswith(codecs.BOM_UTF8)
    if declared and configured and not has_mark and is_utf_8(declared) != is_utf_8(configured):
        other = configured if is_utf_8(declared) else declared
        return _utf_8_or_else(utf_8_blocks(source, UTF_8, found), other, found)
    return utf_8_blocks(source, declared or configured, found)


def declared_encoding(start: bytes) -> str | None:
    """Returns the encoding in the declaration that the text starts with, by Python's name."""
    if not (declared := _ENCODING.match(start)):
        return None
    name = declared[1].decode()
    return usual_name(name) if _is_known(name) else name


def usual_name(encoding: str) -> str:
    name = codecs.lookup(encoding).name
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    return UTF_8 if name.startswith("utf") or name == "ascii" else name


def _is_known(encoding: str) -> bool:
    try:
        b"\0\0\0\0".decode(encoding)
    except LookupError:
        return False
    return True


def _utf_8_or_else(blocks: Iterator[bytes], encoding: str, found: Findings) -> Iterator[bytes]:
    """Lets the first two blocks that are not plain ASCII decide for the rest of the file."""
    for block in blocks:
        if block.isascii():
            yield block
            continue
        sample = block + next(blocks, b"")
        rest = chain([sample], blocks)
        if _is_mostly_utf_8(sample):
            yield from rest
            return
        found.detect(encoding=encoding)
        found.note(NoteKind.ENCODING, encoding)
        try:
            for text in codecs.iterdecode(rest, encoding):
                yield text.encode()
        except UnicodeError as error:
            raise BrokenFile(
                f"it is neither UTF-8 nor {encoding}; check source.file.encoding"
            ) from error


def _is_mostly_utf_8(sample: bytes) -> bool:
    """A stray byte among UTF-8 is damage, and no reason to read the rest in another way."""
    text = sample.decode(errors="replace")
    invalid = text.count(_REPLACEMENT) - sample.count(_REPLACEMENT.encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return invalid <= beyond_ascii - invalid
