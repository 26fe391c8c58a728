"""Decodes a file of XML. Its declared encoding takes precedence over the config."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.encodings import UTF_8, is_utf_8, utf_8_blocks
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings
from icefeed.schema.causes import quote_content

_ENCODING = re.compile(rb"""(?:\s|\xef\xbb\xbf)*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_REPLACEMENT = "\ufffd"


def decoded_blocks(
    source: streams.PeekedStream, configured: str | None, findings: Findings
) -> Iterator[bytes]:
    """Returns the file as blocks of UTF-8.

    The configured encoding serves where the file declares none. Where only one of the two says
    UTF-8, the bytes show which is right.
    """
    for wide in _WIDE_ENCODINGS:
        if source.start.startswith("<".encode(wide)):
            return utf_8_blocks(source, wide, findings)
    declared = declared_encoding(source.start)
    if declared and not _is_known(declared):
        if not configured:
            raise BrokenFile(
                f"its encoding {quote_content(declared)} is not known; set source.file.encoding"
            )
        declared = None
    has_byte_order_mark = source.start.startswith(codecs.BOM_UTF8)
    if (
        declared
        and configured
        and not has_byte_order_mark
        and is_utf_8(declared) != is_utf_8(configured)
    ):
        other = configured if is_utf_8(declared) else declared
        return _utf_8_or_else(utf_8_blocks(source, UTF_8, findings), other, findings)
    return utf_8_blocks(source, declared or configured, findings)


def declared_encoding(start: bytes) -> str | None:
    """Returns the encoding in the declaration that the text starts with, by Python's name."""
    match = _ENCODING.match(start)
    if not match:
        return None
    name = match[1].decode()
    return canonical_encoding(name) if _is_known(name) else name


def canonical_encoding(encoding: str) -> str:
    """Returns Python's name for an encoding, with UTF-8 in place of ASCII and any other UTF."""
    name = codecs.lookup(encoding).name
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    return UTF_8 if name.startswith("utf") or name == "ascii" else name


def _is_known(encoding: str) -> bool:
    try:
        b"\0\0\0\0".decode(encoding)
    except LookupError:
        return False
    return True


def _utf_8_or_else(blocks: Iterator[bytes], encoding: str, findings: Findings) -> Iterator[bytes]:
    """Passes the blocks on if they are UTF-8, and else decodes them from `encoding`.

    The first block that is not plain ASCII, with the one after it, decides for the whole file.
    """
    for block in blocks:
        if block.isascii():
            yield block
            continue
        sample = block + next(blocks, b"")
        rest = chain([sample], blocks)
        if _is_mostly_utf_8(sample):
            yield from rest
            return
        findings.detect(encoding=encoding)
        findings.note(NoteKind.ENCODING, encoding)
        try:
            for text in codecs.iterdecode(rest, encoding):
                yield text.encode()
        except UnicodeError as error:
            raise BrokenFile(
                f"it is neither UTF-8 nor {encoding}; check source.file.encoding"
            ) from error


def _is_mostly_utf_8(sample: bytes) -> bool:
    """Whether at least half of the characters beyond ASCII are valid UTF-8.

    A stray byte among UTF-8 is damage, and no reason to read the rest in another way.
    """
    text = sample.decode(errors="replace")
    invalid = text.count(_REPLACEMENT) - sample.count(_REPLACEMENT.encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return invalid <= beyond_ascii - invalid
