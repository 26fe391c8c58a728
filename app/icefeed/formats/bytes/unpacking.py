"""Streams of what a compressed one holds, for the kinds that have no reader which is both
streaming and strict."""

import bz2
import io
import lzma
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cramjam
import pyarrow as pa

from icefeed.formats.bytes.streams import LONGEST_RECORD_BYTES, read_fully
from icefeed.storage.store import Readable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LARGEST_WINDOW_BYTES = 128 * 1024**2
"""It is zstd's own default limit, and twice what `xz -9` takes."""
SNAPPY_START = b"\xff\x06\x00\x00sNaPpY"
_INPUT_BYTES = 128 * 1024
# Deflate64 may expand 30,000 times, and its library takes no limit.
_DEFLATE64_INPUT_BYTES = 1024


class FrameStream:
    """Python's own readers stop without a word at a later frame whose start is damaged."""

    def __init__(self, new_decompressor: Callable[[], Any], source: Readable) -> None:
        self._source = source
        self._new = new_decompressor
        self._frame = new_decompressor()

    def read(self, size: int, /) -> bytes:
        while True:
            data = b""
            if self._frame.eof:
                data = self._frame.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._source.read(_INPUT_BYTES)):
                        return b""
                    data = data.lstrip(b"\0")
                self._frame = self._new()
            elif self._frame.needs_input and not (data := self._source.read(_INPUT_BYTES)):
                raise EOFError
            try:
                if unpacked := self._frame.decompress(data, size):
                    return bytes(unpacked)
            except OSError as error:  # That is bz2's word for damage.
                raise zlib.error(error) from error


class Inflater:
    """zlib's decompressor, with the manners of the others."""

    def __init__(self) -> None:
        self._inner = zlib.decompressobj()
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, size: int) -> bytes:
        unpacked = self._inner.decompress(self._inner.unconsumed_tail + data, size)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        self.needs_input = len(unpacked) < size
        return unpacked


DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "xz": partial(lzma.LZMADecompressor, memlimit=LARGEST_WINDOW_BYTES + 1024**2),
    "bzip2": bz2.BZ2Decompressor,
    "deflate": Inflater,
}


class BlockStream:
    """A stream of what `unpack` gives, block by block."""

    def __init__(self, unpack: Callable[[Readable], Iterator[Any]], source: Readable) -> None:
        self._blocks = unpack(source)
        self._held = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        while not (data := self._held.read(size)):
            if (block := next(self._blocks, None)) is None:
                break
            self._held = io.BytesIO(block)
        return data


class AsFile(io.RawIOBase):
    """For a library that wants a whole file's manners."""

    def __init__(self, source: Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._source.read(size)


def lz4_frames(source: Readable) -> Readable:
    stream: Readable = pa.CompressedInputStream(pa.PythonFile(AsFile(source), "r"), "lz4")
    return stream


def deflate64(source: Readable) -> Iterator[bytes]:
    import inflate64

    inflater = inflate64.Inflater()
    # The library never lets go of what it is given, so it gets one buffer again and again.
    buffer = bytearray(_DEFLATE64_INPUT_BYTES)
    while data := read_fully(source, len(buffer)):
        if len(data) < len(buffer):
            yield inflater.inflate(data)
        else:
            buffer[:] = data
            yield inflater.inflate(buffer)


def snappy_frames(source: Readable) -> Iterator[Any]:
    while header := read_fully(source, 4):
        chunk = _exactly(source, int.from_bytes(header[1:], "little") if header[3:] else 1)
        yield cramjam.snappy.decompress(SNAPPY_START + header + chunk)


def java_snappy(source: Readable) -> Iterator[Any]:
    """As snappy-java's own stream writes, and so Kafka Connect and older Spark."""
    while size := read_fully(source, 4):
        if size == b"\x82SNA":
            _exactly(source, 12)
        else:
            yield _raw_snappy(_exactly(source, _number(size)))


def hadoop_blocks(source: Readable) -> Iterator[Any]:
    """Of Snappy or LZ4, which only their content tells apart."""
    while size := read_fully(source, 4):
        left = _number(size)
        while left > 0:
            data = _exactly(source, _number(_exactly(source, 4)))
            try:
                block = _raw_snappy(data)
            except (cramjam.DecompressionError, ValueError):
                block = bytearray(min(left, 256 * len(data), LONGEST_RECORD_BYTES))
                del block[cramjam.lz4.decompress_block_into(data, block, len(block)) :]
            if not 0 < len(block) <= left:
                raise ValueError("a block has another size than it states")
            left -= len(block)
            yield block


def is_hadoop_blocks(start: bytes) -> bool:
    """It has no mark, but no text begins with two such sizes."""
    if len(start) < 9 or start[0] > 7 or start[4]:
        return start == bytes(4)
    whole, first = struct.unpack(">II", start[:8])
    length = next((at for at, byte in enumerate(start[8:13]) if byte < 0x80), 5) + 1
    stated = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(start[8 : 8 + length]))
    return 0 < first <= whole * 7 // 6 + 32 and start[8] > 0 and (start[5] < 9 or stated == whole)


def _raw_snappy(data: bytes) -> Any:
    if cramjam.snappy.decompress_raw_len(data) > LONGEST_RECORD_BYTES:
        raise ValueError("a block is too large")
    return cramjam.snappy.decompress_raw(data)


def _number(data: bytes) -> int:
    if len(data) < 4:
        raise EOFError
    return int.from_bytes(data)


def _exactly(source: Readable, size: int) -> bytes:
    if size > LONGEST_RECORD_BYTES:
        raise ValueError("a block is too large")
    if len(data := read_fully(source, size)) < size:
        raise EOFError
    return data
