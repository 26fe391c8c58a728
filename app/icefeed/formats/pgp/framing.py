"""Recognises a PGP message, and checks that its file holds nothing else.

gpg passes over text around an armoured message, and over some bytes after a binary one. Those may
be rows, which would be lost in silence. The layout of packets is that of RFC 9580, section 4.2.
"""

import os
import re
from collections.abc import Iterator
from typing import IO

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.damage import BrokenPacking
from icefeed.formats.bytes.streams import PeekedStream, raw_blocks, skip_bytes
from icefeed.storage.store import Readable

NOT_ENCRYPTED = (
    "it is a PGP message that is not encrypted, and icefeed checks no signature; have the sender "
    "encrypt it, or unpack it with gpg"
)
_CUT_OFF = "the PGP message is cut off; upload the whole file again"
_NOT_ALONE = (
    "it has other content beside its PGP message; have the sender encrypt all of it as one message"
)
_ARMOUR_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(-----BEGIN PGP (SIGNED )?MESSAGE-----)")
_ARMOUR_LINE = b"\n-----BEGIN PGP MESSAGE-----"
_ARMOUR_END = b"-----END PGP MESSAGE-----"
_FIRST_PACKET = re.compile(
    rb"""
    # A session key for a public key: the packet's tag and length, its version, an id and a method.
    (?: \x84. | \x85.. | \x86.... | \xc1 (?: [\0-\xbf] | [\xc0-\xdf]. | \xff.... ) )
        (?: \x03 .{8} [\x01\x02\x10\x12\x14\x19\x1a] | \x06 [\0\x15\x21] )
    # A session key for a passphrase: the tag and length, the version and a cipher.
    | [\x8c\xc3] . (?: \x04 [\x01-\x0d] [\0\x01\x03\x04] | \x05 [\x07-\x0d] | \x06 . [\x07-\x0d] )
    # The marker with which old programs start.
    | [\xa8\xca] \x03 PGP
    # A message that is only signed, or compressed and signed.
    | [\x90\xc4] \x0d \x03 | \xa3 [\x01-\x03]
    """,
    re.DOTALL | re.VERBOSE,
)
# The tags of packets.
_BEFORE_THE_DATA = (1, 3, 10)
_ENCRYPTED_DATA = (9, 18, 20)
_PADDING = b" \t\r\n\0\x1a"
"""What a transfer may add to the end of a file."""


def is_message(start: bytes) -> bool:
    """Whether a file starts as a PGP message does, binary or armoured."""
    return bool(_ARMOUR_START.match(start) or _FIRST_PACKET.match(start))


def copy_message(source: PeekedStream, copy: IO[bytes]) -> None:
    """Copies a message without any padding. Raises BrokenFile if it is cut off, or not alone."""
    armour = _ARMOUR_START.match(source.start)
    if armour and armour[2]:
        raise BrokenFile(NOT_ENCRYPTED)
    if armour:
        _copy_armoured(skip_bytes(raw_blocks(source), armour.start(1)), copy)
    else:
        copy.writelines(raw_blocks(source))
        end = _end_of_packets(copy)
        _check_only_padding(raw_blocks(copy))
        copy.truncate(end)
    copy.flush()


class TextWithoutMessage:
    """Wraps a stream of plain text, and raises if one of its lines starts an armoured message."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._tail = b""

    def read(self, size: int, /) -> bytes:
        data = self._stream.read(size)
        text = self._tail + data
        if _ARMOUR_LINE in text:
            raise BrokenPacking(_NOT_ALONE)
        self._tail = text[-len(_ARMOUR_LINE) :]
        return data


def _copy_armoured(blocks: Iterator[bytes], copy: IO[bytes]) -> None:
    tail = b""  # The last line may begin in one block, and end in the next.
    for block in blocks:
        text, end, rest = (tail + block).partition(_ARMOUR_END)
        if end:
            copy.write(text + end + b"\n")
            _check_only_padding(iter([rest]))
            _check_only_padding(blocks)
            return
        copy.write(text[: -len(_ARMOUR_END)])
        tail = text[-len(_ARMOUR_END) :]
    raise BrokenPacking(_CUT_OFF)


def _check_only_padding(blocks: Iterator[bytes]) -> None:
    if any(block.strip(_PADDING) for block in blocks):
        raise BrokenPacking(_NOT_ALONE)


def _end_of_packets(file: IO[bytes]) -> int:
    """Moves to the end of the packet with the encrypted data, and returns that position."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    tag = _skip_packet(file)
    if tag not in _BEFORE_THE_DATA:
        raise BrokenFile(NOT_ENCRYPTED)
    while tag in _BEFORE_THE_DATA:
        tag = _skip_packet(file)
    if tag not in _ENCRYPTED_DATA:
        raise BrokenPacking("the PGP message is damaged or not encrypted; have it sent again")
    if file.tell() > size:
        raise BrokenPacking(_CUT_OFF)
    return file.tell()


def _skip_packet(file: IO[bytes]) -> int:
    """Moves past the next packet, and returns its tag."""
    header = _read_number(file, 1)
    if header & 0x40:
        while _skip_piece(file):
            pass
        return header & 0x3F
    # In the old format, the last two bits say how the length is written. 3 means "all the rest".
    if header & 3 == 3:
        file.seek(0, os.SEEK_END)
    else:
        file.seek(_read_number(file, 1 << (header & 3)), os.SEEK_CUR)
    return header >> 2 & 0x0F


def _skip_piece(file: IO[bytes]) -> bool:
    """Moves past one piece of a packet's body, and returns whether another follows."""
    first = _read_number(file, 1)
    if first < 192:
        length = first
    elif first < 224:
        length = (first - 192 << 8) + _read_number(file, 1) + 192
    elif first < 255:
        length = 1 << (first & 0x1F)
    else:
        length = _read_number(file, 4)
    file.seek(length, os.SEEK_CUR)
    return 224 <= first < 255


def _read_number(file: IO[bytes], size: int) -> int:
    data = file.read(size)
    if len(data) < size:
        raise BrokenPacking(_CUT_OFF)
    return int.from_bytes(data)
